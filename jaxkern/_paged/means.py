"""The mean of each page's stored keys, by which MoBA routes.

A mean is always taken afresh from its whole page, and never updated by a difference. So it depends on the page's bytes
alone, and not on the drafts or the NaN that the page once held.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common.floats import wide_dtype
from jaxkern._common.transforms import vary_like
from jaxkern._paged.formats.rotation import rotate
from jaxkern._paged.indexing import inside, take
from jaxkern._paged.packed import PackedPages, Pages, is_rotated

STEP_ELEMENTS = 2**24  # A bound on the keys that one step reads.


def zeros(k_pages: Pages) -> jax.Array:
    """`[num_pages, 1, Hkv, D]`, which has its heads where the pages do, and so is sharded as they are."""
    pages, _, *heads = k_pages.shape
    dtype = jnp.float32 if isinstance(k_pages, PackedPages) else wide_dtype(k_pages.dtype)
    return jnp.zeros((pages, 1, *heads), dtype)


def _of_pages(k_pages: Pages, pages: jax.Array, dtype: jnp.dtype) -> jax.Array:
    if not isinstance(k_pages, PackedPages):
        return take(k_pages, pages).mean(axis=1, dtype=dtype, keepdims=True)
    means = k_pages.read(pages[:, None], jnp.arange(k_pages.page_size, dtype=jnp.int32)).mean(axis=1, keepdims=True)
    return (rotate(means, back=True) if is_rotated(k_pages) else means).astype(dtype)


def refreshed(means: jax.Array, k_pages: Pages, pages: jax.Array) -> jax.Array:
    """`means` with those of `pages` taken again. A page may come many times, or lie outside the pool."""
    pages, total = pages.reshape(-1), k_pages.shape[0]
    step = max(STEP_ELEMENTS // math.prod(k_pages.shape[1:]), 1)

    def write(means: jax.Array, pages: jax.Array) -> jax.Array:
        return means.at[pages].set(_of_pages(k_pages, pages, means.dtype), mode="drop", wrap_negative_indices=False)

    if len(pages) > total:
        named = jnp.zeros(total, bool).at[pages].set(True, mode="drop", wrap_negative_indices=False)
        pages = jnp.where(named, jnp.arange(total, dtype=jnp.int32), -1)
    if len(pages) <= step:
        return write(means, pages)
    # A prefill names each page once for every token in it, so the steps go through only the first of each run.
    wanted = inside(pages, total) & (pages != jnp.pad(pages[:-1], (1, 0), constant_values=-1))
    counts = jnp.cumsum(wanted, dtype=jnp.int32)
    listed = jnp.full(len(pages) + step, -1, jnp.int32)
    listed = listed.at[jnp.where(wanted, counts - 1, len(listed))].set(pages, mode="drop")
    some = lambda n, means: write(means, lax.dynamic_slice_in_dim(listed, n * step, step))
    return lax.fori_loop(jnp.int32(0), -(-counts[-1] // step), some, vary_like(means, pages))
