"""Brings a warp's blocks of tokens from a pool of any format to shared memory, a step before it unpacks them.

A run is one KV head's bytes of a block. Each half of the warp copies a run, 16 bytes a thread and instruction.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxkern._gpu import cp_async, lanes, smem
from jaxkern._gpu.launch import divide
from jaxkern._paged.formats.base import GROUP
from jaxkern._paged.mosaic.packed_pool import Raw, Reader
from jaxkern._paged.packed import BLOCK, PackedPages, Pages

PIECE = 16 * 16  # The bytes that half a warp copies at once.


def run_bytes(pages: Pages) -> int:
    return pages.data.shape[-1] if isinstance(pages, PackedPages) else BLOCK * pages.shape[3] * pages.dtype.itemsize


class Stage(NamedTuple):
    """One side's part of a warp's stage, in which its runs lie end to end."""

    reader: Reader
    scratch: Any
    address: jax.Array  # Of the whole stage.
    start: int  # In the stage.
    run: int
    source: jax.Array  # The first element that the thread copies from a block's row.
    pieces: list[int]  # And how many elements later each piece starts.
    offsets: list[jax.Array]  # For each plane, the thread's first byte in a run.

    @staticmethod
    def of(
        pages: Pages, refs: tuple, scratch: Any, address: jax.Array, start: int, head: jax.Array, token: jax.Array,
        group: jax.Array, groups: int,
    ) -> "Stage":  # fmt: skip
        """The other arguments are those of `Reader.of`."""
        reader, (heads, dim), run = (
            Reader.of(pages, refs, head, token, group, groups),
            pages.shape[2:],
            run_bytes(pages),
        )
        byte, sizes = (lanes.thread_ids() & 15) * 16, reader.format.planes
        offsets = [(BLOCK * sum(sizes[:i]) + token * x) * (dim // GROUP) + group * x for i, x in enumerate(sizes)]
        if isinstance(pages, PackedPages):
            return Stage(reader, scratch, address, start, run, head * run + byte, list(range(0, run, PIECE)), offsets)
        row, column = divide(byte >> 1, dim)
        pieces = [n // dim * heads * dim + n % dim for n in range(0, BLOCK * dim, PIECE // 2)]
        return Stage(reader, scratch, address, start, run, (row * heads + head) * dim + column, pieces, offsets)

    def fetch(self, blocks: Sequence[jax.Array], wanted: Sequence[jax.Array]) -> None:
        """Starts to copy pairs of blocks. Each half of the warp names its own block of a pair, and if it is wanted."""
        lane = lanes.warp_and_lane()[1]
        byte = (lane & 15) * 16
        target = self.address + ((lane >> 4) * self.run + byte)
        for pair, (block, on) in enumerate(zip(blocks, wanted, strict=True)):
            for n, piece in enumerate(self.pieces):
                left, place = self.run - n * PIECE, (target, self.start + 2 * pair * self.run + n * PIECE)
                where = on if left >= PIECE else on & (byte < left)
                cp_async.copy(self.reader.ref, (block, self.source, piece), self.scratch, place, 16, where)

    def load(self, block: int, where: jax.Array | None = None, *, later: int = 0) -> Raw:
        """`Reader.load`, for the stage's block number `block`. Groups under a word come singly, to need no shifts."""
        raw, sizes = [], self.reader.format.planes
        for size, offset in zip(sizes, self.offsets, strict=True):
            total, pitch = size * self.reader.groups, size * self.run // (BLOCK * sum(sizes))
            first, each = self.start + block * self.run + later * pitch, min(total, 16) if size >= 4 else size
            places = [(self.address + offset, first + i) for i in range(0, total, each)]
            raw.append([smem.load(self.scratch, place, each, where) for place in places])
        return raw
