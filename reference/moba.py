"""MoBA and dense attention, one query at a time. Arrays have one batch axis, and float32 is computed in full."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

HIGHEST = lax.Precision.HIGHEST


def _documents(ids: Array, length: Array) -> tuple:
    """Each key's document, or −1 for padding, and its position within it."""

    def step(before: tuple, token: Array) -> tuple:
        last_id, document, position = before
        same = token == last_id
        now = token, jnp.where(same, document, document + 1), jnp.where(same, position + 1, 0)
        return now, now[1:]

    numbers: tuple[Array, Array] = lax.scan(step, (ids[0], 0, -1), ids)[1]
    document, position = numbers
    return jnp.where((ids >= 0) & (jnp.arange(len(ids)) < length), document, -1), position


def _each_query(
    visit: Callable[..., Any],
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array | None,
    kv_lens: Array | None,
    extra: Any = None,
    causal: bool = True,
) -> Any:
    """Calls `visit(q [H, D], k, v [T, H, D], p, keys in p's document [T], positions within documents [T], extra)`.

    A query before the first key is padding if `causal`.
    """
    batch, keys = k.shape[:2]

    def row(q: Array, k: Array, v: Array, ids: Array, length: Array, extra: Any) -> Any:
        document, position = _documents(ids, length)
        k, v = (jnp.repeat(jnp.where(document[:, None, None] < 0, 0, x), q.shape[1] // x.shape[1], 1) for x in (k, v))

        @jax.checkpoint
        def step(p: Array, inputs: tuple) -> tuple:
            query, more = inputs
            own = (document == document[jnp.maximum(p, 0)]) & (document >= 0) & ((p >= 0) | (not causal))
            return p + 1, visit(jnp.where(own.any(), query, 0), k, v, p, own, position, more)

        return lax.scan(step, length - len(q), (q, extra))[1]

    ids = jnp.zeros((batch, keys), int) if segment_ids is None else jnp.asarray(segment_ids)
    lengths = jnp.full(batch, keys) if kv_lens is None else jnp.clip(kv_lens, 0, keys)
    return jax.vmap(row)(q, k, v, ids, lengths, extra)


def _attend(q: Array, k: Array, v: Array, seen: Array, scale: Any, cap: Any = None, sinks: Any = None) -> tuple:
    """`(out, lse)` over the keys `seen [H, T]`. A sink is one more key, whose value is zero."""
    logits = jnp.einsum("hd,thd->ht", q, k, precision=HIGHEST) * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = jnp.where(seen, logits if cap is None else cap * jnp.tanh(logits / cap), -jnp.inf)
    if sinks is not None:
        logits, v = jnp.concatenate([logits, sinks[:, None]], 1), jnp.pad(v, ((0, 1), (0, 0), (0, 0)))
    some = (logits != -jnp.inf).any(1, keepdims=True)
    logits = jnp.where(some, logits, 0)
    out = jnp.einsum("ht,thd->hd", jax.nn.softmax(logits), v, precision=HIGHEST)
    return jnp.where(some, out, 0), jnp.where(some[:, 0], jax.nn.logsumexp(logits, 1), -jnp.inf)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = True,
    window: int | None = None,
    scale: Any = None,
    segment_ids: Array | None = None,
    kv_lens: Array | None = None,
    soft_cap: float | None = None,
    sinks: Array | None = None,
) -> tuple:
    """`(out, lse)`. If `causal` the queries end at `kv_lens`, which otherwise only hides keys."""
    lengths = jnp.full(len(k), k.shape[1]) if kv_lens is None else jnp.asarray(kv_lens)
    k, v = (jnp.where((jnp.arange(k.shape[1]) < lengths[:, None])[..., None, None], x, 0) for x in (k, v))

    def visit(q: Array, k: Array, v: Array, p: Array, own: Array, position: Array, length: Array) -> Any:
        key = jnp.arange(len(k))
        seen = own & (key < length) & ((key <= p) | (not causal)) & (p - key < (len(k) if window is None else window))
        sink = None if sinks is None else jnp.where(own.any(), sinks, -jnp.inf)
        return _attend(q, k, v, seen[None], scale, soft_cap, sink)

    each = jnp.broadcast_to(lengths[:, None], q.shape[:2])
    return _each_query(visit, q, k, v, segment_ids, kv_lens if causal else None, each, causal)


def moba_gates(
    q: Array, k: Array, *, block_size: int, segment_ids: Array | None = None, kv_lens: Array | None = None
) -> Array:
    """`[B, Tq, Hq, blocks]`: `q · mean(keys)` for each earlier block of the query's document, and −inf for the rest."""

    def visit(q: Array, k: Array, _: Any, p: Array, own: Array, position: Array, __: Any) -> Any:
        count, block = -(-len(k) // block_size), position // block_size
        means = jax.ops.segment_sum(k, jnp.where(own, block, count), count) / block_size
        gates = jnp.einsum("hd,nhd->hn", q, means, precision=HIGHEST)
        return jnp.where(own.any() & (jnp.arange(count) < block[p]), gates, -jnp.inf)

    return _each_query(visit, q, k, k, segment_ids, kv_lens)


def moba_select(q: Array, k: Array, *, top_k: int, **options: Any) -> Array:
    """The best block first."""
    gates = jnp.pad(moba_gates(q, k, **options), [(0, 0)] * 3 + [(0, top_k)], constant_values=-jnp.inf)
    order = jnp.argsort(-gates, stable=True)[..., :top_k]
    return jnp.where(jnp.take_along_axis(gates, order, -1) > -jnp.inf, order, -1)


def moba_attention(
    q: Array,
    k: Array,
    v: Array,
    blocks: Array,
    *,
    block_size: int,
    scale: Any = None,
    segment_ids: Array | None = None,
    kv_lens: Array | None = None,
) -> tuple:
    """`(out, lse)` for the selection `blocks`."""

    def visit(q: Array, k: Array, v: Array, p: Array, own: Array, position: Array, picks: Array) -> Any:
        block = position // block_size
        chosen = (block == block[p]) | (block == picks[..., None]).any(1)
        return _attend(q, k, v, own & (jnp.arange(len(k)) <= p) & chosen, scale)

    return _each_query(visit, q, k, v, segment_ids, kv_lens, blocks)
