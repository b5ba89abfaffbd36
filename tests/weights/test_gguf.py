import re
import struct
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight, load_gguf
from jaxkern._weights import samples
from tests.helpers import assert_same_bits
from tests.weights.cases import normal, values

gguf = pytest.importorskip("gguf")
Type = gguf.GGMLQuantizationType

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


def write(path, extra=()):
    writer = gguf.GGUFWriter(path, "qwen35")
    writer.add_custom_alignment(64)
    writer.add_uint32("layers", 3)
    writer.add_array("tokens", ["a", "{b}", "é"])
    writer.add_array("sizes", [1, 2, 3])
    for name, (data, format) in PACKED.items():
        writer.add_tensor(name, data, raw_dtype=Type[format])
    for name, data in PLAIN.items():
        writer.add_tensor(name, *((data.view(np.uint8), None, Type.BF16) if name == "brain" else (data,)))
    for name, (data, kind) in [*OTHER.items(), *extra]:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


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


@pytest.mark.parametrize("content", [b"", b"GG", b"version https://git-lfs", b"PK\x03\x04" + bytes(99)])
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
        (b"layers", 16, b"layers", "Duplicate layers"),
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
