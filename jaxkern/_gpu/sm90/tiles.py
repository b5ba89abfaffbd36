"""64 × 64 tiles of 16-bit values, in shared memory and as `fragments` in a warpgroup's registers.

In shared memory a tile is 64 swizzled rows of 128 bytes. The tensor cores read that as it is or transposed. Unlike an
`smem.tiled` matrix, TMA fills it from any row of an array.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from jaxkern._gpu import fragments, instructions, lanes, ptx
from jaxkern._gpu.fragments import COLUMN, MATRIX, ROW
from jaxkern._gpu.ptx import Fragments, Ref, Register
from jaxkern._gpu.smem import SWIZZLE

SIZE = 64
SHAPE = (SIZE, SIZE)
BYTES = 2 * SIZE * SIZE
_FLOATS = ptx.array_type(SHAPE, jnp.float32, MATRIX)


def shared(*leading: int, dtype: Any, rows: int = SIZE) -> Any:
    """Scratch for an array of tiles, which may have other than 64 `rows`."""
    return plgpu.SMEM((*leading, rows, SIZE), dtype, transforms=(SWIZZLE,))


def full(value: Any, dtype: Any = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.full(SHAPE, value, dtype), MATRIX)


def zeros(dtype: Any = jnp.float32) -> jax.Array:
    return full(0, dtype)


def row_vector(ref: Ref) -> jax.Array:
    """Loads 64 values, one for each row of a tile."""
    return plgpu.load(ref, layout=ROW, optimized=False)


def column_vector(ref: Ref) -> jax.Array:
    """Loads 64 values, one for each column of a tile."""
    return plgpu.load(ref, layout=COLUMN, optimized=False)


def by_row(x: jax.Array) -> jax.Array:
    return fragments.per_row(x, _FLOATS)


def by_column(x: jax.Array) -> jax.Array:
    return fragments.per_column(x, _FLOATS)


def _matrix_addresses(tile: Any, transposed: bool) -> list[Register]:
    """This lane's row address for each of the four `ldmatrix.x4` or `stmatrix.x4` that cover a tile."""
    warp, lane = ptx.warp_and_lane()
    line, lower, right = lane & 7, (lane >> 3) & 1, lane >> 4
    base = ptx.shared_address(tile)
    if transposed:
        first = base + (right * 8 + line) * 128 + ((warp * 2 + lower) ^ line) * 16
        return [ptx.raw(first + 2048 * step) for step in range(4)]
    first = base + (warp * 16 + lower * 8 + line) * 128
    return [ptx.raw(first + ((right + 2 * step) ^ line) * 16) for step in range(4)]


def load(ref: Ref, *, transposed: bool = False) -> jax.Array:
    """A shared tile, or its transpose, in registers."""
    result = ptx.array_type(SHAPE, ref.dtype, MATRIX)

    def body(tile: Any) -> Fragments:
        parts = [instructions.load_matrices(at, transposed=transposed) for at in _matrix_addresses(tile, transposed)]
        return ptx.from_words([word for part in parts for word in part], result)

    return ptx.inline(body, (ref, ptx.read_only(SWIZZLE)), returns=result)


def store(ref: Ref, x: jax.Array, *, transposed: bool = False) -> None:
    """Writes `x`, or its transpose, to a shared tile. Nothing waits: `commit_smem` before another warp reads it."""

    def body(tile: Any, value: Fragments) -> None:
        words = ptx.words(value)
        for step, at in enumerate(_matrix_addresses(tile, transposed)):
            instructions.store_matrices(at, words[4 * step : 4 * step + 4], transposed=transposed)

    ptx.inline(body, (ref, ptx.writable(SWIZZLE)), (x.astype(ref.dtype), MATRIX))


def store_steps(ref: Ref, steps: Sequence[tuple[jax.Array, jax.Array]]) -> None:
    """Like `store`, from the `top` and `bottom` of `warps.mma` for each 32 columns. Warp `w` has rows `16w` onwards."""

    def emit(tile: Any, *halves: list[Register]) -> None:
        warp, lane = ptx.warp_and_lane()
        line = lane >> 2
        for n, words in enumerate(halves):
            address = ptx.shared_address(tile) + (warp * 16 + line) * 128 + ((lane & 3 | n // 2 * 4) ^ line) * 16
            instructions.store("shared", ptx.raw(address), n % 2 * 8 * 128, words)

    lanes.inline(emit, [half for step in steps for half in step], refs=[(ref, ptx.writable(SWIZZLE))])


def widen(x: jax.Array) -> jax.Array:
    """A 16-bit tile in float32. For bfloat16 this takes one instruction an element, where a cast takes nearly two."""
    if x.dtype != jnp.bfloat16:
        return x.astype(jnp.float32)
    both = lambda word: ptx.asm("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", [word], [ptx.f32()] * 2)
    body = lambda x: ptx.from_words([y for word in ptx.words(x) for y in both(word)], _FLOATS)
    return ptx.inline(body, (x, MATRIX), returns=_FLOATS)


def row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """The float32 row sums of `a * b`, for 16-bit tiles: the diagonal of each warp's `a @ b.T`."""
    result, dtype = ptx.array_type((SIZE,), jnp.float32, ROW), a.dtype

    def body(a: Fragments, b: Fragments) -> Fragments:
        left, right, dots = ptx.words(a), ptx.words(b), []
        row = ptx.warp_and_lane()[1] >> 2
        for half in range(2):
            sums = [mgpu.c(0, ptx.f32())] * 4
            for n in range(0, len(left), 4):
                sums = instructions.mma(sums, left[n : n + 4], right[n + half : n + 4 : 2], dtype)
            own = arith.select(ptx.raw((row & 1) == 0), *sums[2 * half : 2 * half + 2])
            dots.append(instructions.shuffle("idx", own, ptx.raw(row * 4 + (row >> 1))))
        return ptx.from_words(dots, result)

    return ptx.inline(body, (a, MATRIX), (b, MATRIX), returns=result)


def keep_rows(ref: Ref, keep: jax.Array) -> None:
    """In a row of shared tiles, zeroes the rows where `keep` is 0, whatever they hold."""

    @pl.loop(0, ref.shape[0])
    def _(n: jax.Array) -> None:
        store(ref.at[n], jnp.where(by_row(keep) != 0, load(ref.at[n]).astype(jnp.float32), 0))


def copy_rows(ref: Ref, target: Ref, row: jax.Array, count: jax.Array) -> None:
    """Copies a shared tile's first `count` rows to `target[row : row + count]` in global memory, and no others."""

    def body(tile: Any, rows: Any, count: Fragments) -> None:
        warp, lane = ptx.warp_and_lane()
        for step in range(4):
            line, piece = warp * 16 + (lane >> 3) + 4 * step, lane & 7
            source = ptx.shared_address(tile) + line * 128 + (piece ^ (line & 7)) * 16
            address = ptx.global_address(rows, (ptx.raw(line * ptx.strides(rows)[0] + piece * 16), 1))
            words = instructions.load("shared", ptx.raw(source), 0, 16)
            instructions.store("global", address, 0, words, ptx.raw(line < ptx.scalar(ptx.raw(count))))

    ptx.inline(body, (ref, ptx.read_only(SWIZZLE)), (target.at[pl.ds(row, 1)], ptx.writable()), (count, ptx.SCALAR))


def add_rows(ref: Ref, target: Ref, row: jax.Array) -> None:
    """Starts an atomic `target[row : row + 64] += ref` by TMA. It may pass the end if `row` is a multiple of 64."""
    plgpu.copy_smem_to_gmem(ref, target.at[pl.ds(row, SIZE)], reduction_op="add")


def store_column_sums(ref: Ref, x: jax.Array) -> None:
    """Sets row `w` of the shared float32 `[4, 64]` to the column sums of warp `w`'s 16 rows of `x`.

    Pallas's own reduction across warps uses scratch that all of a block's warpgroups share.
    """

    def body(sums: Any, value: Fragments) -> None:
        warp, lane = ptx.warp_and_lane()
        words = ptx.words(value)
        held = [arith.addf(words[4 * c + e], words[4 * c + 2 + e]) for c in range(8) for e in range(2)]
        for bit in (16, 8, 4):  # Two lanes swap halves, so each round halves what a lane holds.
            upper, half = ptx.raw((lane & bit) != 0), len(held) // 2
            held = [
                arith.addf(arith.select(upper, b, a), instructions.shuffle("bfly", arith.select(upper, a, b), bit))
                for a, b in zip(held[:half], held[half:], strict=True)
            ]
        instructions.store("shared", ptx.raw(ptx.shared_address(sums) + warp * 256 + lane * 8), 0, held)

    ptx.inline(body, (ref, ptx.writable()), (x, MATRIX))
