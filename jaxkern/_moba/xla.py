"""MoBA in `jax.numpy`. Each query gathers the keys of its own blocks, a chunk of queries at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention import xla as dense
from jaxkern._attention.scoring import Scoring, scaled
from jaxkern._attention.xla import by_kv_head, in_chunks, product, softmax
from jaxkern._common.floats import widened
from jaxkern._common.masking import only
from jaxkern._flash.scale import Scale
from jaxkern._moba.blocks import Blocks

CHUNK_ELEMENTS = 1 << 22


def _chunk(q: jax.Array, k: jax.Array, per_row: int) -> int:
    """Queries whose temporaries are about as large as K: each chunk's backward makes a whole gradient of it."""
    return max(max(CHUNK_ELEMENTS, k.size) // (len(q) * q.shape[2] * per_row), 1)


def route(q: jax.Array, k: jax.Array, blocks: Blocks, top_k: int) -> jax.Array:
    """`[B, Tq, Hq, top_k]`, where `top_k` is less than the number of slots."""
    means, slot = blocks.means(k), jnp.arange(blocks.slots)

    def chunk(_: Any, q: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        gates = product("bthgd,bnhd->bthgn", by_kv_head(q, k), means).reshape(*q.shape[:3], -1)
        low, high = low[..., None, None], high[..., None, None]
        gates = jnp.where(gates == 0, 0, gates)  # top_k puts −0 below 0.
        best, slots = lax.top_k(jnp.where((slot >= low) & (slot < high) & ~jnp.isnan(gates), gates, -jnp.inf), top_k)
        return jnp.where(best > -jnp.inf, slots - low, -1).astype(jnp.int32)

    return in_chunks(chunk, _chunk(q, k, blocks.slots), q, *blocks.earlier())


def _keys(picks: jax.Array, low: jax.Array, high: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    """`[B, Tq, Hq, (picks + 1) · size]`: the keys of each query's picks and of its own block, and which it sees."""
    low, high = low[..., None, None, None], high[..., None, None, None]
    own = jnp.broadcast_to((high - 1 - low) // size, (*picks.shape[:3], 1, 1))
    key = low + jnp.concatenate([picks[..., None], own], 3) * size + jnp.arange(size)
    return key.reshape(*picks.shape[:3], -1), ((key >= low) & (key < high)).reshape(*picks.shape[:3], -1)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, picks: jax.Array, blocks: Blocks, scale: Scale
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`, for picks that are distinct earlier blocks or −1."""
    batch, _, heads, dim = q.shape
    row, kv_head = jnp.arange(batch)[:, None, None, None], jnp.arange(heads)[:, None] // (heads // k.shape[2])
    # Many queries gather each key, and its gradient has to be summed in float32. A few must not read all of V.
    many = q.shape[1] * (picks.shape[3] + 1) * blocks.size >= k.shape[1]
    k, v = (widened(x) if many else x for x in (k, v))

    def chunk(_: Any, q: jax.Array, picks: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, seen = _keys(picks, low, high, blocks.size)
        keys, values = (jnp.where(seen[..., None], x[row, jnp.where(seen, key, 0), kv_head], 0) for x in (k, v))
        weights, lse = softmax(scaled(product("bthd,bthsd->bths", only(low < high, q), keys), scale), seen)
        return product("bths,bthsd->bthd", weights, values).astype(q.dtype), lse

    return in_chunks(chunk, _chunk(q, k, (picks.shape[3] + 1) * blocks.size * dim), q, picks, *blocks.spans.keys_seen())


def _chosen(picks: jax.Array, low: jax.Array, high: jax.Array, key: jax.Array, size: int) -> jax.Array:
    """`[B, Tq, Hq, keys]`: whether a key of the query's document lies in its own block or in one that it picks."""
    block = (key - low) // size
    return (block == (high - 1 - low) // size) | (block[..., None] == picks[..., None, :]).any(-1)


def attend_by_mask(
    q: jax.Array, k: jax.Array, v: jax.Array, picks: jax.Array, blocks: Blocks, scale: Scale
) -> tuple[jax.Array, jax.Array]:
    """`attend` in quadratic time, but without its gathers, whose gradients a GPU sums in no fixed order."""
    ranges = blocks.spans.keys_seen()

    def mask(query: jax.Array, key: jax.Array) -> jax.Array:
        own, low, high = (jnp.take(x, query, axis=1, mode="clip") for x in (picks, *ranges))
        chosen = _chosen(own, low[..., None, None], high[..., None, None], key[:, None, None], blocks.size)
        return jnp.moveaxis(by_kv_head(chosen, k), 1, 3)

    return dense.attend(q, k, v, blocks.spans, Scoring(scale), mask)


def weights(q: jax.Array, k: jax.Array, picks: jax.Array | None, blocks: Blocks, scale: Scale) -> jax.Array:
    """`[B, Tq, Hq, T]`. Without picks, every earlier block counts."""
    ranges, key = blocks.spans.keys_seen(), jnp.arange(k.shape[1])
    low, high = (x[..., None, None] for x in ranges)
    seen = (key >= low) & (key < high)
    if picks is not None:
        seen &= _chosen(picks, low, high, key, blocks.size)
    q, k = only(ranges.any, q), only(blocks.spans.end > 0, k)
    products = product("bthgd,bshd->bthgs", by_kv_head(q, k), k).reshape(*q.shape[:3], -1)
    return softmax(scaled(products, scale), seen)[0]
