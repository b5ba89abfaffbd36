import os
import re
import shutil
import struct
import sys
import tracemalloc
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight, load_gguf
from jaxkern._checkpoints import gguf_header
from jaxkern._weights import samples
from tests.helpers import assert_same_bits
from tests.weights.cases import normal, values

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType
LLAMA_CPP = Path(__file__).parent / "data/gguf"  # From make_gguf.py.

PACKED = {"attn": samples.sources("Q4_K", 24, 1280), "experts": samples.sources("Q8_0", 2, 16, 32)}
PLAIN = {
    "norm": normal(0, 5, dtype="float32"),
    "half": normal(1, 3, 4, dtype="float16"),
    "brain": normal(2, 3, 4),
    "ids": np.array([2**40, -1]),
}
OTHER = {
    "old": (gguf.quantize(normal(3, 2, 64, dtype="float32"), Type.Q4_0), Type.Q4_0),
    "small": (np.random.default_rng(0).integers(0, 60, (2, 136), np.uint8), Type.IQ4_XS),
    "vector": (gguf.quantize(normal(4, 64, dtype="float32"), Type.Q8_0), Type.Q8_0),
}


def save(path, tensors, **metadata):
    """`tensors` has arrays, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_custom_alignment(64)
    for key, value in metadata.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(key, value)
    for name, data in tensors.items():
        writer.add_tensor(name, *((data[0], None, data[1]) if isinstance(data, tuple) else (data,)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write(path, extra=()):
    tensors = {name: (data, Type[format]) for name, (data, format) in PACKED.items()}
    tensors |= PLAIN | {"brain": (PLAIN["brain"].view(np.uint8), Type.BF16)} | OTHER | dict(extra)
    return save(path, tensors, layers=3, tokens=["a", "{b}", "é"], sizes=[1, 2, 3])


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.gguf")


def overwrite(path, after, skip, new):
    """Replaces the bytes that start `skip` past the end of the first `after`."""
    data = path.read_bytes()
    start = data.index(after) + len(after) + skip
    path.write_bytes(data[:start] + new + data[start + len(new) :])


def test_loads_every_kind_of_tensor(path, capsys):
    with pytest.warns(UserWarning, match=r"Q4_0 \('old'\); IQ4_XS \('small'\); Q8_0 \('vector'\)") as caught:
        tensors, metadata = load_gguf(path)
    path.write_bytes(bytes(path.stat().st_size))  # Nothing still points into the file.
    assert len(caught) == 1 and not capsys.readouterr().err
    assert list(tensors) == [*PACKED, *PLAIN, *OTHER]
    for name, (data, format) in PACKED.items():
        assert isinstance(tensors[name], QuantizedWeight)
        np.testing.assert_array_equal(tensors[name].dequantize(), values(format, data))
    assert_same_bits({name: tensors[name] for name in PLAIN}, PLAIN)
    assert_same_bits([tensors[name] for name in OTHER], [gguf.dequantize(*item) for item in OTHER.values()])
    assert isinstance(tensors["brain"], jax.Array)
    assert metadata == {
        "general.architecture": "qwen35",
        "general.alignment": 64,
        "layers": 3,
        "tokens": ["a", "{b}", "é"],
        "sizes": [1, 2, 3],
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("names", "want"), [(["half", "norm"], ["norm", "half"]), ("norm", ["norm"]), ([], []), ("ids".__eq__, ["ids"])]
)
def test_loads_only_some(path, names, want):
    assert list(load_gguf(str(path), names=names)[0]) == want


def test_dense_dtype_and_progress(path, capsys):
    with pytest.warns(UserWarning, match="bfloat16"):
        tensors, _ = load_gguf(path, names=["old", "norm"], dense_dtype=jnp.bfloat16, progress=True)
    assert (tensors["old"].dtype, tensors["norm"].dtype) == (jnp.bfloat16, jnp.float32)
    assert "model.gguf: 100%" in capsys.readouterr().err


def test_a_token_that_is_not_utf8_keeps_its_bytes(path):
    overwrite(path, b"{", 0, b"\xff")
    assert load_gguf(path, names=[])[1]["tokens"][1].encode(errors="surrogateescape") == b"{\xff}"


def raises(path, cause):
    return pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}")


def test_a_missing_tensor(path):
    with raises(path, "no tensor called 'nrom'"):
        load_gguf(path, names=["norm", "nrom"])


@pytest.mark.parametrize("content", [b"", b"GG", b"PK\x03\x04" + bytes(99)])
def test_not_gguf(path, content):
    path.write_bytes(content)
    with raises(path, "not (a )?GGUF"):
        load_gguf(path)


def test_truncated_anywhere(path):
    data, last = path.read_bytes(), gguf.GGUFReader(path).tensors[-1]
    for size in [*range(4, 700), 5000, last.data_offset + last.n_bytes - 1]:
        path.write_bytes(data[:size])
        with raises(path, "truncated"):
            load_gguf(path, names=[])


HUGE = struct.pack("<Q", 2**60)


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("after", "skip", "new", "cause"),
    [
        (b"GGUF", 0, struct.pack("<I", 7), "version 7"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, HUGE, "claims .* tensors"),
        (b"GGUF", 12, HUGE, "claims .* metadata keys"),
        (b"GGUF", 20, HUGE, "claims .* a metadata key"),
        (b"tokens", 8, HUGE, "claims .* 'tokens'"),
        (b"sizes", 8, HUGE, "claims .* 'sizes'"),
        (b"sizes", 0, struct.pack("<I", 77), "unknown value type 77"),
        (b"general.alignment", 4, bytes(4), "alignment"),
        (b"attn", 0, struct.pack("<I", 2**30), "axes"),
        (b"attn", 4, struct.pack("<Q", 1281), "not whole blocks"),
        (b"attn", 12, HUGE, "claims .* 'attn'"),
        (b"attn", 20, struct.pack("<I", 999), "'attn' has type 999"),
        (b"attn", 24, HUGE, "claims .* 'attn'"),
        (b"layers", 16, b"layers", "'layers', appears twice"),
        (b"half", -4, b"norm", "'norm', appears twice"),
        (b"attn", 24, struct.pack("<Q", 64), "'attn' and 'experts' overlap"),
        (b"attn", 4, bytes(8) + HUGE, "'attn' has the shape"),
    ],
)
def test_a_damaged_header(path, after, skip, new, cause):
    overwrite(path, after, skip, new)
    with raises(path, cause):
        load_gguf(path)


def test_a_type_that_cannot_be_decoded(tmp_path):
    path = write(tmp_path / "model.gguf", [("odd", (np.zeros((1, 292), np.uint8), Type.Q8_K))])
    with raises(path, "'odd' has type Q8_K"):
        load_gguf(path)
    assert list(load_gguf(path, names=["norm"])[0]) == ["norm"]


def test_without_the_package(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        load_gguf(path)


def test_metadata_is_what_the_gguf_package_reads(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "qwen35")
    for kind in list(gguf.GGUFValueType)[:8] + list(gguf.GGUFValueType)[10:]:
        value = {"F": 0.1, "I": -100, "U": 200, "B": True}[kind.name[0]]
        writer.add_key_value(kind.name, value, kind)
        writer.add_key_value(f"{kind.name}s", [value] * 2, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [["a", ""], ["c"]])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    want = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if "GGUF." not in key}
    assert repr(load_gguf(path)) == repr(({}, want))


def test_a_vocabulary_as_large_as_qwens_with_its_merges(tmp_path):
    tokens = [f"Ġ{i}" for i in range(248_320)]
    strings = b"".join(struct.pack("<Q", len(data)) + data for data in map(str.encode, tokens))
    entries = (struct.pack("<Q6sIIQ", 6, key, 9, 8, len(tokens)) + strings for key in (b"tokens", b"merges"))
    (path := tmp_path / "model.gguf").write_bytes(struct.pack("<4sIQQ", b"GGUF", 3, 0, 2) + b"".join(entries))
    assert load_gguf(path)[1] == {"tokens": tokens, "merges": tokens}


@pytest.mark.filterwarnings("ignore:.*decoded to dense")
def test_tensors_of_rank_0_and_without_elements(tmp_path):
    empty = {"rows": (np.zeros((0, 144), np.uint8), Type.Q4_K), "columns": (np.zeros((3, 0), np.uint8), Type.Q4_0)}
    path = save(tmp_path / "model.gguf", {"number": np.array(2.5, np.float32), "none": np.zeros(0, np.int32), **empty})
    want = {"number": np.float32(2.5), "none": np.zeros(0, np.int32)}
    want |= {"rows": np.zeros((0, 256), np.float32), "columns": np.zeros((3, 0), np.float32)}
    assert_same_bits(load_gguf(path, keep_packed=True)[0], want)


@pytest.mark.parametrize("count", [2**23, 2**30])
def test_a_damaged_count_that_fits_a_large_file_costs_little_memory(path, count):
    overwrite(path, b"sizes", 8, struct.pack("<Q", count))
    os.truncate(path, 2**33)  # Sparse.
    tracemalloc.start()
    try:
        with raises(path, "'sizes' would take the header past"):
            load_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_any_damage_to_the_header_gives_a_value_error_or_tensors_inside_the_file(path):
    rng, data, outcomes = np.random.default_rng(0), path.read_bytes(), set()
    header_bytes = gguf.GGUFReader(path).data_offset
    numbers = [0, 1, 8, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1, len(data)]
    for _ in range(600):
        damaged = bytearray(data)
        for start in rng.integers(4, header_bytes, rng.integers(1, 4)):
            new = [rng.bytes(1), numbers[rng.integers(len(numbers))].to_bytes(8, "little"), b""][rng.integers(3)]
            damaged[start : start + (len(new) or 1)] = new
        path.write_bytes(damaged)
        try:
            tensors = gguf_header.read(path).tensors.values()
        except ValueError as error:
            assert type(error) is ValueError and re.match("it is|tensor", str(error)), error
            outcomes.add("refused")
        else:
            assert all(tensor.read().size == tensor.nbytes for tensor in tensors)
            outcomes.add("read")
    assert outcomes == {"refused", "read"}


def dense(weight):
    return np.asarray(weight.dequantize() if isinstance(weight, QuantizedWeight) else weight, np.float32)


@pytest.mark.filterwarnings("ignore:.*decoded to dense")
@pytest.mark.parametrize("factors", [[0.5], [0.5, -3]])
def test_a_scale_multiplies_its_weight_packed_or_not(tmp_path, factors):
    floats, factors = normal(0, 2, 16, 32, dtype="float16"), np.float32(factors)
    stored = {"packed": (PACKED["experts"][0], Type.Q8_0), "decoded": (gguf.quantize(floats, Type.Q4_0), Type.Q4_0)}
    want = {name: gguf.dequantize(*item) for name, item in stored.items()} | {"half": floats.astype(np.float32)}
    stored = {f"{name}.weight": item for name, item in (stored | {"half": floats}).items()}
    path = save(tmp_path / "model.gguf", stored | {f"{name}.scale": factors for name in want})
    for names in (None, list(stored)):
        tensors, _ = load_gguf(path, names=names)
        assert list(tensors) == list(stored) and isinstance(tensors["packed.weight"], QuantizedWeight)
        for name, unscaled in want.items():
            np.testing.assert_array_equal(dense(tensors[f"{name}.weight"]), unscaled * factors[:, None, None])
    assert_same_bits(load_gguf(path, names=["half.scale"])[0], {"half.scale": factors})


@pytest.mark.parametrize(
    ("scale", "cause"),
    [
        (np.ones(16, np.float32), r"'w.scale' is F32 of shape \(16,\).*one for each matrix, \[2\]"),
        (np.ones(1, np.int32), "'w.scale' is I32"),
        (np.float32([np.nan]), "'w.scale' is not finite"),
    ],
)
def test_a_scale_that_does_not_fit(tmp_path, scale, cause):
    path = save(tmp_path / "model.gguf", {"w.weight": (PACKED["experts"][0], Type.Q8_0), "w.scale": scale})
    with raises(path, cause):
        load_gguf(path)


def test_a_vector_called_scale_beside_a_float_weight_is_a_parameter_of_its_own(tmp_path):
    stored = {"router.weight": normal(0, 3, 4, dtype="float32"), "router.scale": normal(1, 4, dtype="float32")}
    assert_same_bits(load_gguf(save(tmp_path / "model.gguf", stored))[0], stored)


@pytest.fixture
def parts(tmp_path):
    """A model that llama.cpp quantised and split. The scale of layer 13's NVFP4 is in the part before its weight."""
    return sorted(shutil.copytree(LLAMA_CPP, tmp_path / "model").glob("*.gguf"))


def llama_cpps_values():
    with np.load(LLAMA_CPP / "values.npz") as file:
        want = dict(file)
    want["blk.13.ffn_up.weight"] *= want.pop("blk.13.ffn_up.scale")
    return want


@pytest.mark.parametrize(("keep_packed", "packed"), [(False, [1, 2, 3, 4, 9]), (True, range(14))])
def test_the_first_part_gives_every_tensor_as_llama_cpp_decodes_it(parts, keep_packed, packed):
    with pytest.warns(UserWarning, match="IQ3_S.*TQ2_0") as caught:
        tensors, metadata = load_gguf(parts[0], keep_packed=keep_packed)
    assert ("keep_packed=True" in str(caught[0].message)) != keep_packed
    assert metadata["tokenizer.ggml.tokens"] == ["a", "é", "日本"]
    assert [i for i, w in enumerate(tensors.values()) if isinstance(w, QuantizedWeight)] == list(packed)
    np.testing.assert_equal({name: dense(w) for name, w in tensors.items()}, llama_cpps_values())


def test_a_later_part_loads_alone_with_its_scales(parts):
    names = list(want := llama_cpps_values())
    with warnings.catch_warnings(action="ignore"):
        second, third = (load_gguf(part)[0] for part in parts[1:])
        assert (list(second), list(third)) == (names[7:13], names[13:])
        np.testing.assert_array_equal(third[names[13]], want[names[13]])
    parts[1].unlink()
    assert list(load_gguf(parts[2], names=names[-2:])[0]) == names[-2:]
    with raises(parts[2], "scale of tensor 'blk.13.ffn_up.weight' may be in another part.*is missing"):
        load_gguf(parts[2])


def test_parts_that_are_links_are_found_by_their_own_names(parts):
    for number, part in enumerate(parts):  # As in the Hugging Face cache.
        part.symlink_to(part.rename(part.with_name(f"blob{number}")))
    assert list(load_gguf(parts[0], names=["blk.17.ffn_up.weight"])[0]) == ["blk.17.ffn_up.weight"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda part: part.unlink(), "part 2 of 3, model-00002-of-00003.gguf, is missing"),
        (lambda part: os.truncate(part, 2000), "00002-of-00003.gguf: it is truncated.* tensor 'blk.10.ffn_up.weight'"),
        (lambda part: part.write_text("version https://git-lfs.github.com/spec/v1\n"), "00002.*Git LFS pointer"),
        (lambda part: overwrite(part, b"split.no", 4, b"\2"), "00002.*says that it is part 3 of 3"),
        (lambda part: overwrite(part, b"split.no", 4, b"\3"), "00002.*split.no and split.count"),
        (lambda part: overwrite(part, b"blk.", 0, b"0"), "'blk.0.ffn_up.weight' is in both model-00001.*model-00002"),
        (lambda part: overwrite(part, b"GGUF", 4, b"\6"), "hold 18 tensors"),
    ],
)
def test_a_bad_part_is_named(parts, damage, cause):
    damage(parts[1])
    with raises(parts[0], cause):
        load_gguf(parts[0])


def test_a_renamed_first_part(parts):
    with raises(path := parts[0].rename(parts[0].with_name("model.gguf")), "has to end in -00001-of-00003.gguf"):
        load_gguf(path)
