"""`load_hf` on sound and damaged folders."""

import json
import re
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import load_hf
from tests.checkpoints import files
from tests.checkpoints.files import INDEX

SECOND = files.shard_name(2, 3)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4967215360\n"


def tensors():
    values = np.random.default_rng(0).standard_normal((6, 10))
    kinds = "bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "int32", "uint8", "bool"
    found = {f"{kind}.weight": abs(values * 9).astype(jnp.dtype(kind)) for kind in kinds}
    return found | {
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 3), np.float16),
        "wide": np.array([2**40]),
    }


def assert_loads(source, want, **options):
    got, _ = load_hf(source, **options)
    bits = lambda found: {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in found.items()}
    assert bits(got) == bits(want)
    assert all(isinstance(x, jax.Array) == (name != "wide") for name, x in got.items())


@pytest.fixture
def folder(tmp_path):
    return files.write(tmp_path / "model", tensors(), {"model_type": "é"}, shards=3)


def edit_header(path, change):
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    change(header)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[start:])


def test_every_dtype_keeps_its_bits(folder, tmp_path):
    assert_loads(folder, tensors())
    assert_loads(str(files.write(tmp_path / "single", tensors())), tensors())
    assert load_hf(folder, names=[]) == ({}, {"model_type": "é"})


def test_names_and_progress(folder, capsys):
    assert_loads(folder, {"scalar": tensors()["scalar"]}, names="scalar")
    assert not capsys.readouterr().err
    assert_loads(folder, {"wide": tensors()["wide"]}, names=lambda name: name[0] == "w", progress=True)
    assert "model: 100%" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no tensor called 'other'"):
        load_hf(folder, names=["scalar", "other"])


def test_the_host_holds_one_tensor_at_a_time(tmp_path):
    size = 1 << 20
    files.write(tmp_path, {str(n): np.full(size, n, np.uint8) for n in range(12)})
    load_hf(tmp_path, names="0")  # Imports are not counted.
    tracemalloc.start()
    try:
        loaded = load_hf(tmp_path)
        kept, peak = tracemalloc.get_traced_memory()  # A CPU device may keep NumPy's memory as its own.
    finally:
        tracemalloc.stop()
    assert len(loaded[0]) == 12 and peak - kept < 4 * size


def test_an_index_may_be_absent_or_stale(folder):
    index = (folder / INDEX).read_bytes()
    (folder / INDEX).unlink()
    (folder / f"._{SECOND}").write_bytes(b"macOS leaves these")
    assert_loads(folder, tensors())
    (folder / SECOND).unlink()
    with pytest.raises(ValueError, match=f"{SECOND} is missing"):
        load_hf(folder)
    (folder / INDEX).write_bytes(index)
    assert_loads(files.write(folder, tensors()), tensors())


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    """The real client, offline, on a cache that holds one model."""
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--owner--model", "c" * 40
    files.write(repository / "snapshots" / commit, tensors(), shards=3)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert_loads("owner/model", tensors())
    with pytest.raises(ValueError, match="owner/other: there is no such folder, and fetching it from the hub failed"):
        load_hf("owner/other")


def test_only_absent_shards_are_asked_of_the_hub(folder, tmp_path_factory, monkeypatch):
    remote = (folder / SECOND).rename(tmp_path_factory.mktemp("hub") / SECOND)
    asked = []

    def download(name, *, allow_patterns, revision=None):
        if revision is not None:
            asked.append((revision, allow_patterns))
            remote.rename(folder / SECOND)
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for _ in range(2):
        assert_loads("owner/model", tensors())
    assert asked == [(folder.name, [SECOND])]


def test_a_source_that_is_no_checkpoint(folder):
    for source, cause in ((folder / "absent", "no such folder$"), (folder / SECOND, "give the folder")):
        with pytest.raises(ValueError, match=cause):
            load_hf(str(source))
    for path in folder.glob("model*"):
        path.unlink()
    with pytest.raises(ValueError, match="no safetensors file"):
        load_hf(folder)


def _write(data):
    return lambda path: path.write_bytes(data)


def _entry(**fields):
    return lambda path: edit_header(path, lambda header: header["float16.weight"].update(fields))


def _points_to(shard):
    return lambda path: path.write_text(json.dumps({"weight_map": {"scalar": shard}}))


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        (SECOND, Path.unlink, "should hold 'float16.weight', is missing"),
        (SECOND, lambda path: path.write_bytes(path.read_bytes()[:-70]), "cut off: the tensor 'float8_e5m2.weight'"),
        (SECOND, lambda path: path.write_bytes(path.read_bytes()[:30]), "cut off"),
        (SECOND, lambda path: path.write_bytes(path.read_bytes() + b"more"), "header is invalid"),
        (SECOND, _write(b""), "has 0 bytes"),
        (SECOND, _write(POINTER), "Git LFS pointer"),
        (SECOND, _write(b"<!DOCTYPE html><html>"), "not a safetensors file"),
        (SECOND, _write((2**26).to_bytes(8, "little") + b"{}"), "claims a header of 67108864"),
        (SECOND, _entry(shape=[2**20, 2**20]), "'float16.weight' has 120 bytes, which does not fit"),
        (SECOND, _entry(shape=[2**40], data_offsets=[0, 2**41]), "cut off: the tensor 'float16.weight'"),
        (SECOND, _entry(shape="wide"), "'float16.weight' is malformed"),
        (SECOND, _entry(dtype="F4", shape=[240]), "'float16.weight' .* has the type F4"),
        (INDEX, _write(b'{"weight_map": {'), "invalid JSON"),
        (INDEX, _write(b'{"weight_map": []}'), "no weight_map"),
        (INDEX, _points_to(SECOND), "'scalar' in .* does not hold it"),
        (INDEX, _points_to("../other.safetensors"), "should be a file in the folder"),
        (INDEX, _points_to(None), "should be a file in the folder"),
        ("config.json", Path.unlink, "has no config.json"),
        ("config.json", _write(POINTER), "Git LFS pointer"),
        ("config.json", _write(b"[]"), "JSON list"),
        ("config.json", _write(b"[" * 100_000), "invalid JSON"),
    ],
)
def test_damage_is_named_in_bounded_memory(folder, file, damage, cause):
    damage(folder / file)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause) as error:
            load_hf(folder)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert re.match(f"cannot load {re.escape(str(folder))}: .*{file}", str(error.value))


def test_a_fuzzed_header_loads_or_is_named(tmp_path):
    path = files.write(tmp_path, tensors()) / "model.safetensors"
    sound, rng, loaded = path.read_bytes(), np.random.default_rng(0), 0
    length = 8 + int.from_bytes(sound[:8], "little")
    odd = [None, True, -1, 0, 1.5, 2**63, 10**30, "F32", "", [], {}, [0, 0], [-1, 5], [2**32] * 3, [0, 2**63], [[1]]]
    odd += [[1] * 70, [60], {"F32": None}, ["F32", [], [0, 4]]]
    any_of = lambda items: list(items)[rng.integers(len(items))]

    def replace(header):
        name = any_of(header)
        holder, key = (header, name) if rng.random() < 0.2 else (header[name], any_of(header[name]))
        holder[key] = any_of(odd)

    for round in range(900):
        data = bytearray(sound)
        if round % 3 == 0:
            data[rng.integers(length)] = rng.integers(256)
        path.write_bytes(data[: rng.integers(len(data))] if round % 3 == 1 else data)
        if round % 3 == 2:
            edit_header(path, replace)
        try:
            got, _ = load_hf(tmp_path)
        except ValueError as error:
            assert path.name in str(error)
        else:
            loaded += 1
            assert sum(x.nbytes for x in got.values()) == len(sound) - length
    assert 0 < loaded < 200


def test_the_extra_is_named_when_it_is_missing(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        load_hf(folder)
