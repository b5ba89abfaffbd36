"""Paged attention, one query at a time."""

import jax
import jax.numpy as jnp
from jax import lax


def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    *,
    cu_q_lens: jax.Array | None = None,
    q_offsets: jax.Array | None = None,
    causal: bool = True,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)` for `q [B, T, Hq, D]`, or `[N, Hq, D]` with `cu_q_lens`, over pages `[pages, size, Hkv, D]`."""
    k_pages, v_pages, page_table = map(jnp.asarray, (k_pages, v_pages, page_table))
    pages, page_size, kv_heads, dim = k_pages.shape
    sequences, capacity = len(page_table), page_table.shape[1] * page_size
    bounds = jnp.arange(sequences + 1) * q.shape[1] if cu_q_lens is None else jnp.asarray(cu_q_lens)
    kv_lens = jnp.clip(kv_lens, 0, capacity)
    offsets = kv_lens - jnp.diff(bounds) if q_offsets is None else jnp.asarray(q_offsets)
    queries = q.reshape(-1, kv_heads, q.shape[-2] // kv_heads, dim)
    sink = (jnp.full(q.shape[-2], -jnp.inf, q.dtype) if sinks is None else sinks).reshape(kv_heads, -1, 1)
    key = jnp.arange(capacity)

    @jax.checkpoint
    def attend(token: jax.Array, query: jax.Array) -> tuple[jax.Array, jax.Array]:
        sequence = jnp.clip(jnp.sum(bounds <= token) - 1, 0, sequences - 1)
        exists = (bounds[0] <= token) & (token < bounds[-1])
        position = offsets[sequence] + token - bounds[sequence]
        page = page_table[sequence, key // page_size]

        sees = exists & (key < kv_lens[sequence]) & (page >= 0) & (page < pages)
        if causal:
            sees &= key <= position
        if window is not None:
            sees &= position - key < window
        k, v = (jnp.where(sees[:, None, None], x[page, key % page_size], 0) for x in (k_pages, v_pages))

        logits = jnp.einsum("hgd,jhd->hgj", jnp.where(sees.any(), query, 0), k, precision="highest")
        logits *= dim**-0.5 if scale is None else scale
        if soft_cap is not None:
            logits = soft_cap * jnp.tanh(logits / soft_cap)
        logits = jnp.concatenate([jnp.where(sees, logits, -jnp.inf), jnp.where(exists, sink, -jnp.inf)], axis=-1)

        empty = jnp.all(logits == -jnp.inf, axis=-1)
        logits = jnp.where(empty[..., None], 0, logits)
        out = jnp.einsum("hgj,jhd->hgd", jax.nn.softmax(logits)[..., :-1], v, precision="highest")
        return out, jnp.where(empty, -jnp.inf, jax.nn.logsumexp(logits, axis=-1))

    _, (out, lse) = lax.scan(lambda _, x: (None, attend(*x)), None, (jnp.arange(len(queries)), queries))
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])
