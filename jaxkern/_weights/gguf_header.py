"""Checks a GGUF header against the size of its file.

The `gguf` package trusts every count that it reads. Given a damaged file it fails with a message about
array shapes, or spends hours on a list that is said to have 2⁶⁰ items.
"""

import math
import mmap
import struct
from collections.abc import Mapping

_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_UINT32, _STRING, _ARRAY = 4, 8, 9
_LEAST_BYTES = {**_SCALAR_BYTES, _STRING: 8, _ARRAY: 12}
_MAX_NESTING = 8
_MAX_AXES = 8


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.offset = data, 0

    def need(self, size: int, what: str) -> None:
        if size > len(self.data) - self.offset:
            raise ValueError(
                f"it is truncated or damaged: the header claims {size:,} bytes for {what} at byte {self.offset:,}, "
                f"but the file has {len(self.data):,} in all"
            )

    def skip(self, size: int, what: str) -> None:
        self.need(size, what)
        self.offset += size

    def integer(self, code: str, what: str) -> int:
        start = self.offset
        self.skip(struct.calcsize(code), what)
        return struct.unpack_from(code, self.data, start)[0]

    def name(self, what: str) -> str:
        size = self.integer("<Q", what)
        self.skip(size, what)
        if not 0 < size < 2**16:  # Also stops a walk through a run of zeros.
            raise ValueError(f"it is damaged: {what} at byte {self.offset - size:,} is {size:,} bytes long")
        return self.data[self.offset - size : self.offset].decode(errors="replace")

    def values(self, kind: int, count: int, what: str, depth: int = 0) -> None:
        if kind not in _LEAST_BYTES or depth > _MAX_NESTING:
            raise ValueError(f"it is damaged: {what} has the unknown value type {kind}, or is nested too deeply")
        self.need(count * _LEAST_BYTES[kind], what)
        if kind in _SCALAR_BYTES:
            self.skip(count * _SCALAR_BYTES[kind], what)
            return
        for _ in range(count):
            if kind == _STRING:
                self.skip(self.integer("<Q", what), what)
            else:
                self.values(self.integer("<I", what), self.integer("<Q", what), what, depth + 1)


def check(path: str, block_sizes: Mapping[int, tuple[int, int]]) -> None:
    """Raises a ValueError that gives the cause. `block_sizes` has each tensor type's weights and bytes a block."""
    with open(path, "rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"it is not a GGUF file: it starts with {magic!r}" if magic else "it is empty, not GGUF")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _walk(_Cursor(data), block_sizes)


def _walk(at: _Cursor, block_sizes: Mapping[int, tuple[int, int]]) -> None:
    at.skip(4, "the magic number")
    if (version := at.integer("<I", "the version")) not in (2, 3):
        found = f"version {version}" if version & 0xFFFF else "big-endian"
        raise ValueError(f"it is {found}; only little-endian GGUF of versions 2 and 3 is supported")
    tensors, keys = at.integer("<Q", "the tensor count"), at.integer("<Q", "the metadata count")
    at.need(24 * tensors + 13 * keys, f"{tensors:,} tensors and {keys:,} metadata keys")

    alignment = 32
    for _ in range(keys):
        key = at.name("a metadata key")
        what = f"metadata {key!r}"
        kind = at.integer("<I", what)
        if key == "general.alignment" and kind == _UINT32:
            alignment = at.integer("<I", what) or 1  # The package rejects a bad one.
        else:
            at.values(kind, 1, what)

    extents = [_tensor(at, block_sizes) for _ in range(tensors)]
    start = at.offset + -at.offset % alignment
    for what, offset, size in extents:
        at.offset = start + offset
        at.need(size, what)


def _tensor(at: _Cursor, block_sizes: Mapping[int, tuple[int, int]]) -> tuple[str, int, int]:
    what = f"tensor {at.name('a tensor name')!r}"
    if (rank := at.integer("<I", what)) > _MAX_AXES:
        raise ValueError(f"it is damaged: {what} has {rank:,} axes")
    sizes = [at.integer("<Q", what) for _ in range(rank)]
    kind, offset = at.integer("<I", what), at.integer("<Q", what)
    if kind not in block_sizes:
        raise ValueError(f"{what} has type {kind}, which the installed gguf package does not know")
    weights, size = block_sizes[kind]
    if (columns := math.prod(sizes[:1])) % weights:
        raise ValueError(f"it is damaged: {what} has rows of {columns}, which are not whole blocks of {weights}")
    return what, offset, math.prod(sizes) // weights * size
