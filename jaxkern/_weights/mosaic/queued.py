"""The few-row kernel's loop for two quantised tiles, with its loads queued ahead of the arithmetic.

With narrow codes, unpacking takes half as long as loading, and too few warps fit on an SM to hide that. So each warp
has one tile's codes on their way to shared memory while it multiplies the other's. Its 256 columns of x travel with the
first tile's codes: a plain load would wait behind them. The scales come to registers a turn ahead. A deeper queue is
slower. The sums, and their order, are those of the plain loop. A prologue's factors travel with x, which it then
rewrites in place.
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
from jaxkern._weights.mosaic import staging, warp_product
from jaxkern._weights.mosaic.plan import PANEL, SPAN, Plan
from jaxkern._weights.mosaic.staging import PIECE, X_PITCH, Stage
from jaxkern._weights.weight import QuantizedWeight


def scratch_words(rows: int, bits: int, factor_pieces: int) -> int:
    """A turn's columns of x, the codes of both tiles, and at the end a prologue's factors."""
    return rows * X_PITCH + (2 * bits + factor_pieces) * PIECE


def multiply(
    plan: Plan, x_ref: Any, operands: Sequence[tuple[QuantizedWeight, jax.Array]], scratch: Any, stage: Stage | None
) -> list[jax.Array]:
    """Each warp's share of the product of both tiles, given as a weight and a tile of it, with every panel of x.

    With a norm, its share of the squares follows.
    """
    (rows, columns), thread = x_ref.shape, lanes.thread_ids()
    warp, lane = lanes.warp_and_lane()
    turns, weights, products = pl.cdiv(columns, SPAN), [weight for weight, _ in operands], 2 * plan.panels
    # Rows and tiles past the end repeat the last one, and their results are dropped.
    tiles = [lanes.full(jnp.minimum(tile, pl.cdiv(w.shape[0], TILE) - 1), jnp.int32) for w, tile in operands]
    x_rows = [jnp.minimum(panel * PANEL + (lane >> 2), rows - 1) for panel in range(plan.panels)]
    x_words = [row * X_PITCH + warp * (BLOCK // 2) + (lane & 3) * 4 for row in x_rows]

    own_start, *x_starts = (smem.address(scratch) + own * 4 for own in (thread * 4, *x_words))

    def place(words: int) -> smem.Place:
        return own_start, 4 * words

    def code_place(which: int, word: int) -> smem.Place:
        return place(rows * X_PITCH + (which * weights[0].codec.bits + word) * PIECE)

    def source_places(prologue: Any) -> list[smem.Place]:
        factors = range(scratch.shape[0] - staging.factor_pieces(rows, prologue) * PIECE, scratch.shape[0], PIECE)
        return [place(word) for word in (*range(0, rows * X_PITCH, X_PITCH), *factors)]

    def start(which: int, n: jax.Array | int) -> None:
        """A turn past the last one copies zeros."""
        at = Cursor(tiles[which], n * lanes.WARPS + warp, lane, columns, True)
        for word, (index, step) in enumerate(base.code_chunks(weights[which].codec.bits, at)):
            exists = at.column < columns - (step * STEP if columns % BLOCK else 0)
            cp_async.copy(weights[which].arrays[0], index, scratch, code_place(which, word), 16, exists, fill=True)
        if stage and which == 0:
            sources, exists = stage.sources(n)
            for (ref, index), target in zip(sources, source_places(stage.prologue), strict=True):
                cp_async.copy(ref, index, scratch, target, 16, exists, fill=True, l1=True)
        for row in range(rows if which == 0 and not stage else 0):
            column = n * SPAN + thread * 8
            index = lanes.full(row, jnp.int32), column, 0
            cp_async.copy(x_ref, index, scratch, place(row * X_PITCH), 16, column < columns, fill=True, l1=True)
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
                if stage:
                    pieces = [smem.load(scratch, source, 16) for source in source_places(stage.prologue)]
                    accs[products:] = stage.write(pieces, accs[products:])
                xs = [[smem.load(scratch, (own, 2 * s * STEP), 16) for own in x_starts] for s in range(STEPS)]
            words = [smem.load(scratch, code_place(which, word), 16) for word in range(weight.codec.bits)]
            held, own = [(words, scales[which])], slice(which * plan.panels, (which + 1) * plan.panels)
            accs[own] = warp_product.multiply((weight.codec,), held, accs[own], xs, x_ref.dtype, shrunk=True)
            if which == 0:
                warps.synchronize()  # Every lane has read x, which the next copies overwrite.
                cp_async.hold_order()
        return next_scales, [*waiting, accs]

    scales = [fetch_scales(which, 0) for which in range(2)]
    start(0, 0)
    zeros = [lanes.full(0, jnp.float32, 4)] * products + (stage.no_squares() if stage else [])
    _, splits = lax.fori_loop(0, turns, turn, (scales, [zeros] * plan.splits))
    cp_async.wait(0)
    factors = [weight.codec.shrinkage(x_ref.dtype) for weight in weights for _ in range(plan.panels)]
    sums = zip(factors, *(accs[:products] for accs in splits), strict=True)
    squares = zip(*(staging.as_accumulators(accs[products:]) for accs in splits), strict=True)
    return [sum(rest, first) * factor for factor, first, *rest in sums] + [sum(rest, first) for first, *rest in squares]
