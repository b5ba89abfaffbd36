"""Operations on whole pages: `copy_pages` and `gather_kv`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._common import checks, promotion, transforms
from jaxkern._common.layout import Layout
from jaxkern._paged.cache import PAGES, PagedKVCache, assemble, check_cache
from jaxkern._paged.formats.rotation import rotate
from jaxkern._paged.indexing import inside, put, take
from jaxkern._paged.packed import PackedPages, Pages, is_packed, is_rotated


@promotion.standard
def copy_pages(cache: PagedKVCache, src: ArrayLike, dst: ArrayLike) -> PagedKVCache:
    """Copies page `src[i]` to page `dst[i]`, to fork a page that is partly shared: in place, if the cache is donated.

    Every page is read before any is written. A pair with either page outside the pool is skipped.
    """
    shapes = checks.Shapes()
    return _copy(check_cache(shapes, cache), shapes.indices("src", src, "*N"), shapes.indices("dst", dst, "*N"))


@jax.jit
def _copy(cache: PagedKVCache, src: jax.Array, dst: jax.Array) -> PagedKVCache:
    def copy(cache: PagedKVCache, src: jax.Array, dst: jax.Array) -> tuple:
        wanted = inside(src, cache.num_pages) & inside(dst, cache.num_pages)
        move = lambda pool: put(pool, take(pool, src), wanted, dst)
        side = lambda pool: dataclasses.replace(pool, data=move(pool.data)) if is_packed(pool) else move(pool)
        return (assemble(side(cache.k_pages), side(cache.v_pages), jax.tree.map(move, cache.key_means)),)

    return transforms.portable(copy, Layout({"cache": PAGES, "src": "...", "dst": "..."}, (PAGES,)), cache, src, dst)[0]


@promotion.standard
def gather_kv(cache: PagedKVCache, page_table: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """A contiguous copy of each sequence, for inspection: `k` and `v`, `[B, pages · page_size, Hkv, D]`.

    `page_table` is `[B, pages]`. A page number outside the pool gives zeros. A quantised format comes decoded, in
    float32 and in the basis of what was appended.
    """
    shapes = checks.Shapes()
    return _gather(check_cache(shapes, cache), shapes.indices("page_table", page_table, "*B pages"))


def _decoded(pool: Pages, table: jax.Array) -> jax.Array:
    if not isinstance(pool, PackedPages):
        return take(pool, table)
    values = pool.read(table[..., None], jnp.arange(pool.page_size, dtype=jnp.int32))
    return rotate(values, back=True) if is_rotated(pool) else values


@jax.jit
def _gather(cache: PagedKVCache, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    def gather(table: jax.Array, cache: PagedKVCache) -> tuple:
        shape = len(table), table.shape[1] * cache.page_size, cache.num_kv_heads, cache.head_dim
        return tuple(_decoded(pool, table).reshape(shape) for pool in (cache.k_pages, cache.v_pages))

    k, v = transforms.portable(gather, Layout({"page_table": "B .", "cache": PAGES}, ("B . h .",) * 2), table, cache)
    return k, v
