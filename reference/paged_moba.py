"""MoBA over a paged cache: MoBA itself, on a contiguous copy of each sequence."""

import jax
import jax.numpy as jnp

from reference import moba


def paged_moba_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    page_table: jax.Array,
    kv_lens: jax.Array,
    *,
    block_size: int,
    top_k: int,
    cu_q_lens: jax.Array | None = None,
    scale: float | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)` for `q [B, T, Hq, D]`, or `[N, Hq, D]` with `cu_q_lens`. Every real key's page is in the pool."""
    k, v = (jnp.asarray(x)[page_table].reshape(len(page_table), -1, *x.shape[2:]) for x in (k_pages, v_pages))
    bounds = jnp.arange(len(k) + 1) * q.shape[1] if cu_q_lens is None else jnp.asarray(cu_q_lens)
    kv_lens, queries = jnp.clip(kv_lens, 0, k.shape[1]), q.reshape(-1, 1, 1, *q.shape[-2:])

    @jax.checkpoint
    def attend(token: jax.Array, query: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As the last token of a sequence that ends with it."""
        sequence = jnp.clip(jnp.sum(bounds <= token) - 1, 0, len(k) - 1)
        exists = (bounds[0] <= token) & (token < bounds[-1])
        length = jnp.where(exists, kv_lens[sequence] - (bounds[sequence + 1] - 1 - token), 0)[None]
        keys, values = k[sequence][None], v[sequence][None]
        blocks = moba.moba_select(query, keys, block_size=block_size, top_k=top_k, kv_lens=length)
        return moba.moba_attention(query, keys, values, blocks, block_size=block_size, scale=scale, kv_lens=length)

    out, lse = jax.lax.map(lambda x: attend(*x), (jnp.arange(len(queries)), queries))
    return out.reshape(q.shape), lse.reshape(q.shape[:-1])
