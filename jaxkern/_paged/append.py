"""`append_kv`, which writes tokens into the cache, and `kv_slots`, which says where."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, device, dispatch, promotion, transforms
from jaxkern._common.layout import Layout
from jaxkern._paged import means
from jaxkern._paged.cache import PAGES, PagedKVCache, assemble, check_cache
from jaxkern._paged.indexing import inside, put
from jaxkern._paged.mosaic import append, packed_pool
from jaxkern._paged.packed import PackedPages, Pages, is_packed


@promotion.standard
def append_kv(
    cache: PagedKVCache,
    k: ArrayLike,
    v: ArrayLike,
    slots: ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
) -> PagedKVCache:
    """Writes keys and values into the cache: in place, if the cache is donated. Differentiable in a float format.

    If the cache has `key_means`, those of the pages written to are taken again.

    Args:
        cache: the pool.
        k: `[N, Hkv, D]`, where `N` may be any number of axes. It is cast or quantised to the cache's format.
        v: the same shape.
        slots: `[N]`, each `page · page_size + offset`, as from `kv_slots`. One outside the pool is skipped.
        implementation: what quantises: `"mosaic"` for one launch, `"xla"`, or `None` for the kernel where it applies.
    """
    shapes = checks.Shapes()
    cache = check_cache(shapes, cache)
    new = shapes.floats("k", k, "*N Hkv D"), shapes.floats("v", v, "*N Hkv D")
    return _append(cache, new, shapes.indices("slots", slots, "*N"), _choose(implementation, cache, new))


def _choose(implementation: dispatch.Implementation | None, cache: PagedKVCache, new: tuple) -> dispatch.Choice:
    """A call that has no kernel does not warn: attention over the same cache does, where that is a loss."""
    if cache.quantized:
        too_wide = any(x.dtype.itemsize > 4 for x in new) and "the kernel takes no float64"
        obstacle = packed_pool.obstacle(cache.k_pages) or too_wide or None
    else:
        obstacle = "a float cache needs only XLA's scatter"
    target = device.current()
    if implementation is None and (obstacle or (target.platform == "gpu" and not target.is_hopper)):
        return dispatch.choose("append_kv", "xla", why=obstacle or "it has no Triton kernel")
    return dispatch.choose("append_kv", implementation, obstacle)


@functools.partial(jax.jit, static_argnames="choice")
def _append(cache: PagedKVCache, new: tuple, slots: jax.Array, choice: dispatch.Choice) -> PagedKVCache:
    def scatter(pools: list[Pages], new: list[jax.Array], slots: jax.Array) -> tuple:
        if slots.size == 1:  # XLA would make a lone write a select and an update, which is one launch more.
            new = [jnp.broadcast_to(x.reshape(x.shape[-2:]), (2, *x.shape[-2:])) for x in new]
            slots = jnp.pad(slots.reshape(1), (0, 1), constant_values=-1)
        wanted, where = inside(slots, cache.num_pages * cache.page_size), divmod(slots, cache.page_size)
        write = lambda pool, x: pool.write(x, wanted, *where) if is_packed(pool) else put(pool, x, wanted, *where)
        return (tuple(map(write, pools, new)),)

    def portable(*args: Any) -> tuple:
        layout = Layout({"cache": PAGES, "k and v": ". " * slots.ndim + "h .", "slots": "..."}, (PAGES,))
        return transforms.portable(scatter, layout, *args)[0]

    def kernel(pools: list[PackedPages], new: list[jax.Array], slots: jax.Array) -> tuple:
        layout = Layout({"cache": f"B {PAGES}", "k and v": "B . h .", "slots": "B ."}, (f"B {PAGES}",))
        flat = [lax.collapse(x[None], 0, -2) for x in new], slots.reshape(-1)
        return transforms.kernel(append.append, layout, pools, *flat, name="append_kv")[0]

    pools = [cache.k_pages, cache.v_pages]
    floats, packed = ([i for i in range(2) if is_packed(pools[i]) == kind] for kind in (False, True))
    arguments = lambda sides: ([pools[i] for i in sides], [new[i] for i in sides], slots)
    if floats:
        if choice.implementation != "xla":
            dispatch.in_xla("append_kv", "float side of the cache", "it needs only XLA's scatter")
        for i, written in zip(floats, portable(*arguments(floats)), strict=True):
            pools[i] = written
    if packed and slots.size:
        results = dispatch.run(choice, kernel, portable, *lax.stop_gradient(arguments(packed)))
        for i, data in zip(packed, results, strict=True):
            pools[i] = dataclasses.replace(pools[i], data=data)
    key_means = cache.key_means
    if key_means is not None and slots.size:
        if choice.implementation != "xla":
            dispatch.in_xla("append_kv", "key means")
        layout = Layout({"cache.key_means": PAGES, "cache": PAGES, "slots": "..."}, (PAGES,))
        given = lax.stop_gradient((key_means, pools[0], slots // cache.page_size))
        (key_means,) = transforms.portable(lambda *args: (means.refreshed(*args),), layout, *given)
    return assemble(pools[0], pools[1], key_means)


@promotion.standard
def kv_slots(cache: PagedKVCache, page_table: ArrayLike, seq_ids: ArrayLike, positions: ArrayLike) -> jax.Array:
    """The slots of tokens, for `append_kv`: −1 for any that falls outside the table or the pool.

    Args:
        cache: the pool.
        page_table: `[B, pages]`.
        seq_ids: each token's row of the table.
        positions: each token's position in its sequence. The two broadcast against each other.

    Examples:
        >>> cache = jaxkern.PagedKVCache.create(num_pages=4, page_size=16, num_kv_heads=1, head_dim=64)
        >>> print(jaxkern.kv_slots(cache, jnp.array([[3, 1]]), 0, jnp.array([0, 15, 16, 32])))
        [48 63 16 -1]
    """
    shapes = checks.Shapes()
    cache = check_cache(shapes, cache)
    table = shapes.indices("page_table", page_table, "B pages")
    seq_ids, positions = (np.array(x) if type(x) is int else x for x in (seq_ids, positions))
    rows, keys = shapes.indices("seq_ids", seq_ids, "*S"), shapes.indices("positions", positions, "*P")
    try:
        shape = np.broadcast_shapes(rows.shape, keys.shape)
    except ValueError:
        raise ValueError(f"positions has shape {keys.shape}; it should broadcast with seq_ids, {rows.shape}") from None
    if not table.size:
        return jnp.full(shape, -1, jnp.int32)
    entry, offset = divmod(keys, cache.page_size)
    page = table.at[rows, entry].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where(inside(page, cache.num_pages), page * cache.page_size + offset, -1)
