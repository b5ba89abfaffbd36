"""Moves a window of a matrix between global memory and float32 registers, leaving out what overhangs the matrix."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import instructions, ptx
from jaxkern._gpu.fragments import MATRIX
from jaxkern._gpu.ptx import Fragments, Ref
from jaxkern._gpu.sm90 import tiles


@dataclasses.dataclass(frozen=True)
class Tile:
    """A 64 × 64 window, held as a tile of the matrix or of its transpose."""

    transposed: bool = False
    shape = tiles.SHAPE
    layout = MATRIX

    @property
    def run(self) -> int:
        return 1 if self.transposed else 2

    def _placed(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    def first(self, warp: Fragments, lane: Fragments) -> tuple[Fragments, Fragments]:
        return self._placed(warp * 16 + (lane >> 2), (lane & 3) * 2)

    def offsets(self) -> list[tuple[int, int]]:
        return [self._placed(half, 8 * group + pair) for group in range(8) for half in (0, 8) for pair in (0, 1)]


@dataclasses.dataclass(frozen=True)
class Rows:
    """A window whose rows are dealt out to the warps whole, so that each load or store moves adjacent memory."""

    shape: tuple[int, int]
    transposed = False
    run = 4

    @property
    def _lanes(self) -> tuple[int, int]:
        across = self.shape[1] // 4
        return 32 // across, across

    @property
    def layout(self) -> Any:
        down, width = self._lanes[0], self.shape[1]
        if down == 1:
            return plgpu.Layout.TILED(plgpu.Tiling(((4, width), (4,))), (-3,), (-2,), -1)
        return plgpu.Layout.TILED(plgpu.Tiling(((4 * down, width), (down, width), (4,))), (-5,), (-3, -2), -1)

    def first(self, warp: Fragments, lane: Fragments) -> tuple[Fragments, Fragments]:
        down, across = self._lanes
        return warp * down + lane // across, lane % across * 4

    def offsets(self) -> list[tuple[int, int]]:
        return [(row, column) for row in range(0, self.shape[0], 4 * self._lanes[0]) for column in range(4)]


type Window = Tile | Rows
"""Which elements each thread holds: `offsets` from its `first`. Each `run` of them are neighbours in a row."""


def _accesses(window: Window, matrix: Any, row: Fragments, column: Fragments, enabled: Fragments) -> Iterator[Any]:
    """For each load or store: which registers it moves, its address and offset, and its predicate."""
    (rows, columns), size = matrix.type.shape, matrix.type.element_type.width // 8
    run = window.run if columns % window.run == 0 else 1
    down, across = window.first(*ptx.warp_and_lane())
    down, across = down + ptx.scalar(ptx.raw(row)), across + ptx.scalar(ptx.raw(column))
    address = ptx.global_address(matrix, (ptx.raw((down * columns + across) * size), 1))
    for n, (i, j) in list(enumerate(window.offsets()))[::run]:
        inside = enabled
        if rows % window.shape[0]:
            inside &= down + i < rows
        if columns % window.shape[1]:
            inside &= across + j < columns
        yield slice(n, n + run), address, size * (i * columns + j), ptx.raw(inside)


def _placement(matrix: Ref, row: Any, column: Any, enabled: Any) -> list[tuple[jax.Array, Any]]:
    """The scalar arguments of an access. A window starts at a multiple of its size, maybe beyond the matrix."""
    enabled = jnp.logical_and(enabled, jnp.logical_and(row < matrix.shape[0], column < matrix.shape[1]))
    return [(x, ptx.SCALAR) for x in (jnp.int32(row), jnp.int32(column), enabled)]


def prefetch(matrix: Ref) -> None:
    """Starts to bring a whole matrix to L2, if TMA can take it as one box of at most 64 KB, the most tried."""
    rows, columns = matrix.shape
    if columns % 4 == 0 and max(rows, columns) <= 256 and rows * columns <= 2**14:
        plgpu.async_prefetch(matrix)


def load(matrix: Ref, window: Window, row: Any, column: Any, enabled: Any = True) -> jax.Array:
    """A float32 matrix's window at `(row, column)`: zero where it overhangs. Unless `enabled`, it reads nothing."""
    result = ptx.array_type(window.shape, jnp.float32, window.layout)

    def body(matrix: Any, *placement: Fragments) -> Fragments:
        words = []
        for part, address, offset, inside in _accesses(window, matrix, *placement):
            words += instructions.load("global", address, offset, 4 * (part.stop - part.start), inside, ptx.f32())
        return ptx.from_words(words, result)

    placement = _placement(matrix, row, column, enabled)
    return ptx.inline(body, (matrix, ptx.read_only()), *placement, returns=result)


def store(matrix: Ref, window: Window, row: Any, column: Any, x: jax.Array, enabled: Any = True) -> None:
    """Writes the part of `x` that falls inside the matrix to the window at `(row, column)`, if `enabled`.

    It rounds for a 16-bit matrix, whose rows must be whole runs of at least two elements.
    """
    packed = 4 // matrix.dtype.itemsize
    assert packed == 1 or matrix.shape[1] % window.run == window.run % packed == 0

    def body(matrix: Any, value: Fragments, *placement: Fragments) -> None:
        words = ptx.words(value)
        for part, address, offset, inside in _accesses(window, matrix, *placement):
            instructions.store("global", address, offset, words[part.start // packed : part.stop // packed], inside)

    *corner, (enabled, _) = _placement(matrix, row, column, enabled)
    always = (jnp.bool_(True), ptx.SCALAR)  # One branch around all the stores is cheaper than one around each.
    write = lambda: ptx.inline(body, (matrix, ptx.writable()), (x.astype(matrix.dtype), window.layout), *corner, always)
    pl.when(enabled)(write)


def store_row(target: Ref, window: Rows, x: jax.Array) -> None:
    """Writes a value for each of the window's columns to a 16-bit vector in global memory.

    JAX 0.12 refuses a plain store of which a warp's share is under 32 bytes.
    """

    def body(target: Any, value: Fragments) -> None:
        down, across = window.first(*ptx.warp_and_lane())
        words = ptx.words(value)
        instructions.store("global", ptx.global_address(target, (ptx.raw(across * 2), 1)), 0, words, ptx.raw(down == 0))

    ptx.inline(body, (target, ptx.writable()), (x.astype(target.dtype), window.layout.reduce(0)))
