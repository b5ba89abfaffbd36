"""The cross entropy and its gradients, from a product whose epilogue is the softmax. No logit is ever written.

    odds = exp(h·headᵀ − shift), with 0 at each row's target        rest = Σ odds        total = rest + the target's own

With `−rest` at the target, `odds / total` is the logits' gradient. The division moves to the narrow side of the two
products that follow, which are XLA's. bfloat16 has the range of float32, so the shift need not be the row's maximum,
and the target's logit serves. If another logit is far above it, a second launch does the work again from the maxima.
Otherwise that launch returns at once.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._common.floats import LOG2_E
from jaxkern._gpu import fragments, masks
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import tiles
from jaxkern._weights import dense_product

HEADROOM = 40.0  # How far a logit may exceed its shift. The odds' products, and `h / total`, then stay well in range.


def fits(head: Array, h: Array) -> bool:
    """float16 lacks the range for the odds."""
    return h.dtype == jnp.bfloat16 and dense_product.fits(head)


def loss(head: Array, h: Array, targets: Array) -> tuple[Array]:
    """The summed loss of `h [N, hidden]`. It writes no odds."""
    return _softmax(head.astype(h.dtype), h, targets, keep=False)[:1]


def loss_and_gradients(head: Array, h: Array, targets: Array) -> tuple[Array, Array, Array]:
    """`loss`, and its gradients: for `head` in float32, and for `h`."""
    head, counts = head.astype(h.dtype), targets[:, None] >= 0
    value, odds, total = _softmax(head, h, targets, keep=True)
    scale = jnp.where(counts, 1 / total[:, None], 0)
    scaled = lax.optimization_barrier(jnp.where(counts, h.astype(scale.dtype) * scale, 0).astype(h.dtype))
    d_head = jnp.einsum("tn,tk->nk", odds, scaled, precision="default", preferred_element_type=jnp.float32)
    d_h = jnp.einsum("tn,nk->tk", odds, head, precision="default", preferred_element_type=jnp.float32) * scale
    return value, d_head, d_h.astype(h.dtype)


def _softmax(head: Array, h: Array, targets: Array, keep: bool) -> tuple[Array, Any, Array]:
    """The summed loss; if `keep`, the odds with `−rest` at the targets; and each row's total."""
    counts, exists = targets >= 0, (targets >= 0) & (targets < len(head))
    h, column = jnp.where(counts[:, None], h, 0), jnp.where(exists, targets, len(head))
    picked = (h.astype(jnp.float32) * head[targets.clip(0, len(head) - 1)].astype(jnp.float32)).sum(-1)
    odds, rest, shift = _odds(head, h, column, picked, keep)
    total = rest + jnp.where(exists, jnp.exp(picked - shift), 0)
    losses = jnp.where(exists, jnp.log(total) + (shift - picked), jnp.inf)
    if keep:
        odds = odds.at[jnp.arange(len(h), dtype=column.dtype), column].set(-rest.astype(h.dtype), mode="drop")
    return jnp.where(counts, losses, 0).sum(), odds, total


def _odds(head: Array, h: Array, column: Array, shift: Array, keep: bool) -> tuple[Any, Array, Array]:
    """The odds of all words but each row's `column`, their sums, and the shift that they ended up with."""
    down, across = dense_product.grid(len(h), [head])
    whole = lambda x: jnp.pad(x, (0, down * dense_product.ROWS - len(h)))
    by_tile = jax.ShapeDtypeStruct((across, down * dense_product.ROWS), jnp.float32)
    run = functools.partial(dense_product.multiply, "loss_odds", _epilogue, h, [head])
    inputs = {"column": whole(column.astype(jnp.int32)), "shift": whole(shift)}
    kept = jax.ShapeDtypeStruct((len(h), len(head)), h.dtype) if keep else None
    first = run(inputs, {"odds": kept, "sums": by_tile, "peaks": by_tile})

    peak = first["peaks"].max(0)[: len(h)]
    again = jnp.any(peak > shift + HEADROOM)
    shift = jnp.where(again, jnp.maximum(peak, shift), shift)
    odds = in_place.new_ref(first["odds"]) if keep else None
    second = run(inputs | {"shift": whole(shift), "odds": odds}, {"sums": by_tile, "peaks": None}, wanted=again)
    rest = jnp.where(again, second["sums"], first["sums"]).sum(0)[: len(h)]
    return in_place.freeze(odds) if keep else None, rest, shift


def _epilogue(refs: Refs, place: dense_product.Place) -> Callable[[list[Array]], None]:
    shift, column = tiles.row_vector(refs.shift.at[place.rows]), tiles.row_vector(refs.column.at[place.rows])
    vocabulary = refs.weights[0].shape[0]

    def finish(logits: list[Array]) -> None:
        sums, peaks = [], []
        for n, scores in enumerate(logits):
            first = place.first + n * tiles.SIZE
            scores = _without(scores, column - first)
            if vocabulary % dense_product.SUMS:
                end = plgpu.layout_cast(jnp.full(tiles.SIZE, vocabulary - first), fragments.ROW)
                scores = masks.keep_columns(scores, None, end, -math.inf)
            odds = jnp.exp2(scores * LOG2_E - tiles.by_row(shift * LOG2_E))
            sums.append(odds.sum(1))
            peaks.append(scores.max(1))
            if refs.odds is not None:
                place.store(refs.odds, n, odds)
        refs.sums[place.across, place.rows] = functools.reduce(jnp.add, sums)
        if refs.peaks is not None:
            refs.peaks[place.across, place.rows] = functools.reduce(jnp.maximum, peaks)

    return finish


def _without(scores: Array, column: Array) -> Array:
    """−∞ in one column of each row. As in `masks.keep_columns`, each test is of one register against a constant."""
    own = plgpu.broadcasted_iota(jnp.int32, (len(scores), 8), 1, layout=fragments.MATRIX)
    left = fragments.per_row(column, own) - own
    kept = jnp.concatenate([left != start for start in range(0, scores.shape[1], 8)], axis=1)
    return jnp.where(kept, scores, -math.inf)
