"""Each query's `top_k` largest `q · mean(block's keys)`, as an unordered list that stays in registers.

While a tile's best gate beats the worst of the list in any row, the two trade places. Of equal gates, the lowest slot
is the first in and the last out.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._attention.dense.triton import query_tile, sizes
from jaxkern._attention.spans import Ranges
from jaxkern._moba.blocks import as_terms
from jaxkern._triton import rows, softmax
from jaxkern._triton.launch import Tile, launch
from jaxkern._triton.products import dot
from jaxkern._triton.softmax import HIDDEN

_FAR = tl.constexpr(2**30)


@triton.jit
def moba_route(q: tensor, means: tensor, low: tensor, high: tensor, picks: tensor, c: constexpr) -> None:
    batch, kv_head, own, lows, highs = query_tile(low, high, c)
    start, end = softmax.band(lows, highs)
    channels, place = tl.arange(0, c.width), tl.arange(0, c.places)
    q_tile = rows.load(q, own, channels, c.dim)
    # A free place has the gate −inf and a negative slot of its own. One past `top_k` has +inf, and so stays empty.
    best = tl.zeros((c.tile_rows, c.places), tl.float32) + tl.where(place < c.top_k, HIDDEN, -HIDDEN)[None, :]
    slots = tl.zeros((c.tile_rows, c.places), tl.int32) - 1 - place[None, :]

    for first in range(start, end, c.tile_keys):
        slot, gates = first + tl.arange(0, c.tile_keys), tl.zeros((c.tile_rows, c.tile_keys), tl.float32)
        for term in range(c.terms):
            block = ((c.terms - 1 - term) * c.batch + batch) * c.keys + slot  # The small terms first.
            mean_rows = tl.where(slot < end, rows.of_head(block, kv_head, c.kv_heads), -1)
            gates = dot(q_tile, tl.trans(rows.load(means, mean_rows, channels, c.dim)), gates)
        gates = tl.where(softmax.within(slot, lows, highs) & (gates > HIDDEN), gates, HIDDEN)  # NaN is never picked.
        top, worst = tl.max(gates, 1), tl.min(best, 1)
        while tl.max((top > worst).to(tl.int32), 0) > 0:
            entrant = tl.min(tl.where(gates == top[:, None], slot[None, :], _FAR), 1)
            leaver = tl.max(tl.where(best == worst[:, None], slots, -_FAR), 1)
            replaced = slots == tl.where(top > worst, leaver, -_FAR)[:, None]
            best, slots = tl.where(replaced, top[:, None], best), tl.where(replaced, entrant[:, None], slots)
            gates = tl.where(slot[None, :] == entrant[:, None], HIDDEN, gates)
            top, worst = tl.max(gates, 1), tl.min(best, 1)

    rows.store(picks, own, place, c.top_k, tl.maximum(slots - lows[:, None], -1))


def route(q: jax.Array, means: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
    """`[B, Tq, Hq, top_k]`: blocks counted from each query's first earlier one, and −1 where there are fewer."""
    wide, kv_heads = q.dtype == jnp.float32, means.shape[2]
    tile, terms = (
        Tile(rows=64, keys=32 if wide else 64, warps=4, stages=1),
        means[None] if wide else as_terms(means, q.dtype),
    )
    tiles = -(-q.shape[1] * q.shape[2] // (kv_heads * tile.rows))
    return launch(
        moba_route,
        len(q) * kv_heads * tiles,
        {"q": q, "means": terms, **earlier._asdict()},
        {"picks": jax.ShapeDtypeStruct((*q.shape[:3], top_k), jnp.int32)},
        **sizes(q, means, tile),
        tiles=tiles,
        batch=len(q),
        terms=len(terms),
        top_k=top_k,
        places=max(triton.next_power_of_2(top_k), 8),
    )["picks"]
