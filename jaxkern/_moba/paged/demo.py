"""Paged MoBA in `python -m jaxkern`: a decode step and, on a GPU, a chunk of a prefill."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._moba.api import moba_weights
from jaxkern._moba.paged.api import paged_moba_attention
from jaxkern._paged.append import append_kv
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.demo import PAGE_SIZE, inputs

BLOCK_SIZE, TOP_K = 64, 2


def _paged(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    slots = jnp.arange(len(k) * PAGE_SIZE).reshape(-1, PAGE_SIZE)
    cache = append_kv(PagedKVCache.create(*k.shape, key_means=True), k, v, slots)
    return paged_moba_attention(q, cache, table, lengths, block_size=BLOCK_SIZE, top_k=TOP_K)


def _masked(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    """JAX's own attention, in float32, over those keys of a contiguous copy that have a weight."""
    q, (k, v) = q.astype(jnp.float32), (x.astype(jnp.float32)[table].reshape(len(q), -1, *x.shape[2:]) for x in (k, v))
    sees = moba_weights(q, k, block_size=BLOCK_SIZE, top_k=TOP_K, kv_lens=lengths) > 0
    return jax.nn.dot_product_attention(q, k, v, mask=sees.swapaxes(1, 2))


def demos(on_gpu: bool) -> Iterator[Demo]:
    sequences, keys, *heads = (16, 2048, 16, 4, 128) if on_gpu else (4, 512, 4, 2, 64)
    shape = f"up to {keys} keys, {TOP_K} blocks of {BLOCK_SIZE}, {heads[0]}/{heads[1]} heads of {heads[2]}, bfloat16"

    def demo(title: str, batch: int, tokens: int) -> Demo:
        args = inputs(batch, tokens, keys, *heads)
        return Demo(f"paged_moba_attention, {title} {shape}", _paged, _masked, args, limit(jnp.bfloat16))

    yield demo(f"decoding: {sequences} sequences of", sequences, 1)
    if on_gpu:
        yield demo("prefill: 128 tokens,", 1, 128)
