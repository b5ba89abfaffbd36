"""Reads one GGUF file's header, and checks it against the size of the file.

The `gguf` package's reader takes seconds for each 100,000 tokens of vocabulary, and trusts every count: given a damaged
file it fails with a message about array shapes, or spends hours on a list that is said to have 2⁶⁰ items.
"""

import dataclasses
import itertools
import math
import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))  # As `struct` names them.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_LEAST_BYTES = {kind: struct.calcsize(code) for kind, code in _SCALARS.items()} | {_STRING: 8, _ARRAY: 12}
_LENGTH = struct.Struct("<Q")
_MAX_NESTING = 8
_MAX_AXES = 8
# A damaged count can fit a file of many gigabytes, so these bound the time and memory that it costs. A vocabulary of
# 250,000 tokens takes about 10 MB and a million items.
_MAX_BYTES = 256 << 20
_MAX_ITEMS = 1 << 23


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor lies. `shape` has its rows last, and `kind` is a `gguf.GGMLQuantizationType`."""

    path: Path
    name: str
    kind: Any
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    def read(self) -> np.ndarray:
        """Its bytes, flat."""
        return np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset) if self.nbytes else np.zeros(0, "u1")


@dataclasses.dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def _overrun(size: int, what: str, offset: int, file_size: int) -> ValueError:
    return ValueError(
        f"it is truncated or damaged: the header claims {size:,} bytes for {what} at byte {offset:,}, "
        f"but the file has {file_size:,} in all"
    )


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset, self.items = data, 0, 0

    def need(self, size: int, what: str, items: int = 0) -> None:
        self.items += items
        if self.offset + size > len(self.data):
            raise _overrun(size, what, self.offset, len(self.data))
        if self.offset + size > _MAX_BYTES or self.items > _MAX_ITEMS:
            limits = f"{_MAX_BYTES >> 20} MB or {_MAX_ITEMS:,} items"
            raise ValueError(f"it is damaged: {what} would take the header past {limits}")

    def unpack(self, codes: str, what: str) -> tuple:
        self.need(size := struct.calcsize(f"<{codes}"), what)
        self.offset += size
        return struct.unpack_from(f"<{codes}", self.data, self.offset - size)

    def strings(self, count: int, what: str) -> list[str]:
        """Some vocabularies hold tokens that are not UTF-8. Their bytes survive as surrogates."""
        data, limit, strings = self.data, min(len(self.data), _MAX_BYTES), []
        for _ in range(count):
            start = self.offset + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, self.offset)[0] if start <= limit else start
            if end > limit:
                self.need(end - self.offset, what)
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
            self.offset = end
        return strings

    def name(self, what: str, taken: dict[str, Any]) -> str:
        start, (name,) = self.offset, self.strings(1, what)
        if not 0 < len(name) < 2**16:  # Also stops a walk through a run of zeros.
            raise ValueError(f"it is damaged: {what} at byte {start:,} is {len(name):,} characters long")
        if name in taken:
            raise ValueError(f"it is damaged: {what}, {name!r}, appears twice")
        return name

    def values(self, kind: int, count: int, what: str, depth: int = 0) -> list[Any]:
        """Arrays of arrays come out flat."""
        if kind not in _LEAST_BYTES or depth > _MAX_NESTING:
            raise ValueError(f"it is damaged: {what} has the unknown value type {kind}, or is nested too deeply")
        self.need(count * _LEAST_BYTES[kind], what, count)
        if kind in _SCALARS:
            return list(self.unpack(f"{count}{_SCALARS[kind]}", what))
        if kind == _STRING:
            return self.strings(count, what)
        values: list[Any] = []
        for _ in range(count):
            inner, length = self.unpack("IQ", what)
            values += self.values(inner, length, what, depth + 1)
        return values


def read(path: Path) -> Header:
    """Raises a ValueError that gives the cause, but not the path."""
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer, not a GGUF file: run `git lfs pull` to fetch the file")
        if not start.startswith(b"GGUF"):
            raise ValueError(
                f"it is not a GGUF file: it starts with {start[:4]!r}" if start else "it is empty, not GGUF"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _header(_Cursor(data), path)


def _header(at: _Cursor, path: Path) -> Header:
    _, version = at.unpack("4sI", "the version")
    if version not in (2, 3):
        found = f"version {version}" if version & 0xFFFF or not version else "big-endian"
        raise ValueError(f"it is {found}; only little-endian GGUF of versions 2 and 3 is supported")
    count, keys = at.unpack("QQ", "the counts")
    at.need(24 * count + 13 * keys, f"{count:,} tensors and {keys:,} metadata keys", count)

    metadata: dict[str, Any] = {}
    for _ in range(keys):
        key = at.name("a metadata key", metadata)
        (kind,) = at.unpack("I", what := f"metadata {key!r}")
        values = at.values(kind, 1, what)
        metadata[key] = values if kind == _ARRAY else values[0]
        if key == "general.alignment" and (kind != _UINT32 or values[0].bit_count() != 1):
            raise ValueError("it is damaged: general.alignment should be a power of two, of type uint32")

    tensors: dict[str, Tensor] = {}
    for _ in range(count):
        name = at.name("a tensor name", tensors)
        tensors[name] = _tensor(at, path, name)
    start = at.offset + -at.offset % metadata.get("general.alignment", 32)
    tensors = {name: dataclasses.replace(tensor, offset=start + tensor.offset) for name, tensor in tensors.items()}
    _check_extents([tensor for tensor in tensors.values() if tensor.nbytes], len(at.data))
    return Header(metadata, tensors)


def _tensor(at: _Cursor, path: Path, name: str) -> Tensor:
    """With its offset from the start of the data."""
    import gguf

    (rank,) = at.unpack("I", what := f"tensor {name!r}")
    if rank > _MAX_AXES:
        raise ValueError(f"it is damaged: {what} has {rank:,} axes")
    *sizes, kind, offset = at.unpack(f"{rank}QIQ", what)
    if kind not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"{what} has type {kind}, which the installed gguf package does not know")
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    if (columns := math.prod(sizes[:1])) % weights:
        raise ValueError(f"it is damaged: {what} has rows of {columns}, which are not whole blocks of {weights}")
    if 0 in sizes and math.prod(filter(None, sizes)) >= 2**48:  # The size of the file does not bound these.
        raise ValueError(f"it is damaged: {what} has the shape {tuple(sizes[::-1])}")
    nbytes = math.prod(sizes) // weights * size
    return Tensor(path, name, gguf.GGMLQuantizationType(kind), tuple(sizes[::-1]), offset, nbytes)


def _check_extents(tensors: list[Tensor], file_size: int) -> None:
    for tensor in tensors:
        if tensor.offset + tensor.nbytes > file_size:
            raise _overrun(tensor.nbytes, f"tensor {tensor.name!r}", tensor.offset, file_size)
    for first, second in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
        if first.offset + first.nbytes > second.offset:
            raise ValueError(f"it is damaged: tensors {first.name!r} and {second.name!r} overlap")
