"""Products of 16 × 16 float16 blocks by single warps, which need no barrier and no fence.

A strip is 16 columns of a tile in registers, so each warp holds one block of it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu

from jaxkern._gpu import instructions, ptx, warps
from jaxkern._gpu.fragments import MATRIX, ROWS
from jaxkern._gpu.ptx import Fragments, Ref
from jaxkern._gpu.smem import SWIZZLE

WIDTH = 16
_HALF, _FLOAT = (ptx.array_type((ROWS, WIDTH), dtype, MATRIX) for dtype in (jnp.float16, jnp.float32))


def _multiply(a: Fragments, b: Sequence[Any], onto: Fragments | None) -> Fragments:
    """`b` is a block's four 8 × 8 quarters, column by column, each transposed."""
    sums = [mgpu.c(0, ptx.f32())] * 8 if onto is None else ptx.words(onto)
    left, right = (instructions.mma(sums[2 * n :][:4], ptx.words(a), b[n : n + 2], jnp.float16) for n in (0, 2))
    return ptx.from_words(left + right, _FLOAT)


def _block_address(tile: Any, row: Any, column: Any) -> Any:
    """This lane's address for a matrix load or store of the block in that row and column of blocks."""
    lane = ptx.warp_and_lane()[1]
    piece = ((lane >> 4) + 2 * column) ^ (lane & 7)
    return ptx.raw(ptx.shared_address(tile) + ((lane & 15) + WIDTH * row) * 128 + piece * 16)


def times_block(a: jax.Array, ref: Ref, row: int, column: int, onto: jax.Array | None = None) -> jax.Array:
    """`onto + a @ block`, for the block in that row and column of blocks of a shared tile."""

    def body(tile: Any, a: Fragments, onto: Fragments | None = None) -> Fragments:
        return _multiply(a, instructions.load_matrices(_block_address(tile, row, column), transposed=True), onto)

    values = [(x, MATRIX) for x in (a, onto) if x is not None]
    return ptx.inline(body, (ref, ptx.read_only(SWIZZLE)), *values, returns=_FLOAT)


def blockwise_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Each warp's block of `a` times its block of `b`."""

    def body(a: Fragments, b: Fragments) -> Fragments:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        return _multiply(a, [ptx.asm(text, [word], [ptx.i32()])[0] for word in ptx.words(b)], None)

    return ptx.inline(body, (a, MATRIX), (b, MATRIX), returns=_FLOAT)


def load_diagonal(ref: Ref) -> jax.Array:
    """The diagonal blocks of a shared tile. Each warp reads its own rows, so it may just have stored them."""

    def body(tile: Any) -> Fragments:
        warp = ptx.warp_and_lane()[0]
        return ptx.from_words(instructions.load_matrices(_block_address(tile, warp, warp)), _HALF)

    warps.synchronize()
    return ptx.inline(body, (ref, ptx.read_only(SWIZZLE)), returns=_HALF)


def store_diagonal(ref: Ref, x: jax.Array) -> None:
    def body(tile: Any, x: Fragments) -> None:
        warp = ptx.warp_and_lane()[0]
        instructions.store_matrices(_block_address(tile, warp, warp), ptx.words(x))

    ptx.inline(body, (ref, ptx.writable(SWIZZLE)), (x, MATRIX))


def keep_squares(x: jax.Array, level: int, *, off_diagonal: bool) -> jax.Array:
    """Cuts each block into squares of `2 ** level ≥ 2`, and keeps those on the diagonal or those that pair them up."""

    def body(x: Fragments) -> Fragments:
        lane = ptx.warp_and_lane()[1]
        apart, words = ptx.raw(((lane >> 2) ^ (lane & 3) * 2) >> level), []
        for word, quarter_offset in zip(ptx.words(x), (0, 8, 8, 0), strict=True):
            wanted = (quarter_offset >> level) ^ off_diagonal
            text = f"{{ .reg .pred p; setp.eq.u32 p, $2, {wanted}; selp.b32 $0, $1, 0, p; }}"
            words += ptx.asm(text, [word, apart], [ptx.i32()])
        return ptx.from_words(words, _HALF)

    return ptx.inline(body, (x, MATRIX), returns=_HALF)
