"""The few-row kernel's loop for two quantised tiles, with its loads queued ahead of the arithmetic.

With narrow codes, unpacking takes half as long as loading, and too few warps fit on an SM to hide that. So each warp
has one tile's codes on their way to shared memory while it multiplies the other's. Its 256 columns of x travel with the
first tile's codes: a plain load would wait behind them. The scales come to registers a turn ahead. A deeper queue is
slower. The sums, and their order, are those of the plain loop.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import cp_async, lanes, smem, warps
from jaxkern._weights.formats import base
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, STEP, STEPS, TILE
from jaxkern._weights.mosaic.plan import PANEL, SPAN, Plan
from jaxkern._weights.weight import QuantizedWeight

_PIECE = 4 * lanes.THREADS  # The words that a warpgroup copies with one instruction.
_X_PITCH = _PIECE + STEP // 2  # It puts adjacent rows of x in different banks.


def scratch_words(rows: int, bits: int) -> int:
    """A turn's columns of x, and then the codes of both tiles."""
    return rows * _X_PITCH + 2 * bits * _PIECE


def multiply(
    plan: Plan, x_ref: Any, operands: Sequence[tuple[QuantizedWeight, jax.Array]], scratch: Any
) -> list[jax.Array]:
    """Each warp's share of the product of both tiles, given as a weight and a tile of it, with every panel of x."""
    (rows, columns), thread = x_ref.shape, lanes.thread_ids()
    warp, lane = lanes.warp_and_lane()
    turns, weights = pl.cdiv(columns, SPAN), [weight for weight, _ in operands]
    # Rows and tiles past the end repeat the last one, and their results are dropped.
    tiles = [lanes.full(jnp.minimum(tile, pl.cdiv(w.shape[0], TILE) - 1), jnp.int32) for w, tile in operands]
    x_rows = [jnp.minimum(panel * PANEL + (lane >> 2), rows - 1) for panel in range(plan.panels)]
    x_words = [row * _X_PITCH + warp * (BLOCK // 2) + (lane & 3) * 4 for row in x_rows]

    def place(own: jax.Array, words: int) -> smem.Place:
        return smem.address(scratch) + own * 4, 4 * words

    def code_place(which: int, word: int) -> smem.Place:
        return place(thread * 4, rows * _X_PITCH + (which * weights[0].codec.bits + word) * _PIECE)

    def start(which: int, n: jax.Array | int) -> None:
        """A turn past the last one copies zeros."""
        at = Cursor(tiles[which], n * lanes.WARPS + warp, lane, columns, True)
        for word, (index, step) in enumerate(base.code_chunks(weights[which].codec.bits, at)):
            exists = at.column < columns - (step * STEP if columns % BLOCK else 0)
            cp_async.copy(weights[which].arrays[0], index, scratch, code_place(which, word), 16, exists, fill=True)
        for row in range(rows if which == 0 else 0):
            column = n * SPAN + thread * 8
            index = lanes.full(row, jnp.int32), column, 0
            cp_async.copy(
                x_ref, index, scratch, place(thread * 4, row * _X_PITCH), 16, column < columns, fill=True, l1=True
            )
        cp_async.commit()

    def fetch_scales(which: int, n: jax.Array | int) -> Any:
        at = Cursor(tiles[which], n * lanes.WARPS + warp, lane, columns, columns % SPAN > 0)
        return weights[which].codec.fetch_scales(weights[which].arrays, at)

    def turn(n: jax.Array, carry: tuple[list[Any], list[list[jax.Array]]]) -> tuple[list[Any], list[list[jax.Array]]]:
        scales, (accs, *waiting) = carry
        next_scales = [fetch_scales(which, jnp.minimum(n + 1, turns - 1)) for which in range(2)]
        for which, weight in enumerate(weights):
            start(1 - which, n + which)
            cp_async.wait(1)
            if which == 0:
                xs = [[smem.load(scratch, place(own, s * STEP // 2), 16) for own in x_words] for s in range(STEPS)]
            words = [smem.load(scratch, code_place(which, word), 16) for word in range(weight.codec.bits)]
            fragments = weight.codec.unpack_shrunk((words, scales[which]), x_ref.dtype)
            for x, (top, bottom) in zip(xs, fragments, strict=True):
                for i, panel in enumerate(x, which * plan.panels):
                    accs[i] = warps.mma(accs[i], top, bottom, panel, x_ref.dtype)
            if which == 0:
                warps.synchronize()  # Every lane has read x, which the next copies overwrite.
                cp_async.hold_order()
        return next_scales, [*waiting, accs]

    scales = [fetch_scales(which, 0) for which in range(2)]
    start(0, 0)
    zeros = [lanes.full(0, jnp.float32, 4)] * (2 * plan.panels)
    _, splits = lax.fori_loop(0, turns, turn, (scales, [zeros] * plan.splits))
    cp_async.wait(0)
    factors = [weight.codec.shrinkage(x_ref.dtype) for weight in weights for _ in range(plan.panels)]
    return [sum(rest, first) * factor for factor, first, *rest in zip(factors, *splits, strict=True)]
