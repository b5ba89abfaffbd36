"""Products of 16 × 16 float16 blocks by single warps, which need no barrier and no fence.

A strip is 16 columns of a tile in registers, so each warp holds one block of it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._hopper import ptx, tiles
from jaxkern._hopper.ptx import Fragments, Ref

WIDTH = 16
_HALF, _FLOAT = (
    plgpu.ShapeDtypeStruct((tiles.SIZE, WIDTH), jnp.dtype(t), tiles.LAYOUT) for t in ("float16", "float32")
)
_MMA = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {$0, $1, $2, $3}, {$8, $9, $10, $11}, {$12, $13}, {$4, $5, $6, $7};"""


def _multiply(a: Fragments, b: Sequence[Any], onto: Fragments | None) -> Fragments:
    """`b` is a block's four 8 × 8 quarters, column by column, each transposed."""
    sums = [mgpu.c(0, ptx.f32())] * 8 if onto is None else ptx.words(onto)
    halves = [
        ptx.asm(_MMA, [*sums[4 * n : 4 * n + 4], *ptx.words(a), *b[2 * n : 2 * n + 2]], [ptx.f32()] * 4) for n in (0, 1)
    ]
    return ptx.from_words(halves[0] + halves[1], _FLOAT)


def _block_address(tile: Any, row: Any, column: Any) -> Any:
    """This lane's address for a matrix load or store of the block in that row and column of blocks."""
    lane = ptx.warp_and_lane()[1]
    piece = ((lane >> 4) + 2 * column) ^ (lane & 7)
    return ptx.raw(ptx.shared_address(tile) + ((lane & 15) + WIDTH * row) * 128 + piece * 16)


def times_block(a: jax.Array, ref: Ref, row: int, column: int, onto: jax.Array | None = None) -> jax.Array:
    """`onto + a @ block`, for the block in that row and column of blocks of a shared tile."""

    def body(tile: Any, a: Fragments, onto: Fragments | None = None) -> Fragments:
        text = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {ptx.operands(0, 4)}, [$4];"
        return _multiply(a, ptx.asm(text, [_block_address(tile, row, column)], [ptx.i32()] * 4), onto)

    values = [(x, tiles.LAYOUT) for x in (a, onto) if x is not None]
    return ptx.inline(body, (ref, ptx.read_only(tiles.SWIZZLE)), *values, returns=_FLOAT)


def blockwise_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Each warp's block of `a` times its block of `b`."""

    def body(a: Fragments, b: Fragments) -> Fragments:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        return _multiply(a, [ptx.asm(text, [word], [ptx.i32()])[0] for word in ptx.words(b)], None)

    return ptx.inline(body, (a, tiles.LAYOUT), (b, tiles.LAYOUT), returns=_FLOAT)


def load_diagonal(ref: Ref) -> jax.Array:
    """The diagonal blocks of a shared tile. Each warp reads its own rows, so it may just have stored them."""

    def body(tile: Any) -> Fragments:
        warp = ptx.warp_and_lane()[0]
        text = f"bar.warp.sync -1; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {ptx.operands(0, 4)}, [$4];"
        return ptx.from_words(ptx.asm(text, [_block_address(tile, warp, warp)], [ptx.i32()] * 4), _HALF)

    return ptx.inline(body, (ref, ptx.read_only(tiles.SWIZZLE)), returns=_HALF)


def store_diagonal(ref: Ref, x: jax.Array) -> None:
    def body(tile: Any, x: Fragments) -> None:
        warp = ptx.warp_and_lane()[0]
        text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {ptx.operands(1, 4)};"
        ptx.asm(text, [_block_address(tile, warp, warp), *ptx.words(x)])

    ptx.inline(body, (ref, plgpu.RefType((tiles.SWIZZLE,))), (x, tiles.LAYOUT))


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

    return ptx.inline(body, (x, tiles.LAYOUT), returns=_HALF)
