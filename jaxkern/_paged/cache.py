"""The paged KV cache, and the functions that write and read it outside attention."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._common import checks, transforms
from jaxkern._common.layout import Layout

FORMATS = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32, "fp64": jnp.float64}
LAYOUT_VERSION = 1
PAGES = ". . h ."  # Only heads can be sharded.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKVCache:
    """A pool of pages of keys and values. It is a pytree; make one with `create`, `from_arrays` or `from_dict`.

    Attributes:
        k_pages: `[num_pages, page_size, num_kv_heads, head_dim]`. Slot `s` is `[s // page_size, s % page_size]`.
        v_pages: the same shape.
    """

    k_pages: jax.Array
    v_pages: jax.Array

    @classmethod
    def create(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        k_format: str = "bf16",
        v_format: str | None = None,
        k_scale: ArrayLike = 1.0,
        v_scale: ArrayLike = 1.0,
    ) -> "PagedKVCache":
        """A cache of zeros. `v_format` defaults to `k_format`. A float format has no scale, so it takes only 1."""
        sizes = {"num_pages": num_pages, "page_size": page_size, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        shape = tuple(checks.integer(name, size) for name, size in sizes.items())
        _check_slots("the cache", shape)
        dtypes = _dtype("k_format", k_format), _dtype("v_format", k_format if v_format is None else v_format)
        for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
            if isinstance(scale, jax.core.Tracer) or not np.all(np.asarray(scale) == 1):
                raise ValueError(f"{name} is {scale}; it should be 1, since a float format stores values as they are")
        return cls(*(jnp.zeros(shape, dtype) for dtype in dtypes))

    @classmethod
    def from_arrays(cls, k_pages: ArrayLike, v_pages: ArrayLike) -> "PagedKVCache":
        """Wraps two float arrays `[num_pages, page_size, num_kv_heads, head_dim]` without copying them."""
        return _checked(checks.Shapes(), k_pages, v_pages, prefix="")

    @property
    def num_pages(self) -> int:
        return self.k_pages.shape[-4]

    @property
    def page_size(self) -> int:
        return self.k_pages.shape[-3]

    @property
    def num_kv_heads(self) -> int:
        return self.k_pages.shape[-2]

    @property
    def head_dim(self) -> int:
        return self.k_pages.shape[-1]

    @property
    def k_format(self) -> str:
        return _format(self.k_pages)

    @property
    def v_format(self) -> str:
        return _format(self.v_pages)

    @property
    def nbytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def to_dict(self) -> dict[str, np.ndarray]:
        """The cache as plain NumPy arrays, which `np.savez` keeps bit for bit: pages go as unsigned integers."""
        saved = {"version": np.array(LAYOUT_VERSION)}
        for side, pages in (("k", self.k_pages), ("v", self.v_pages)):
            saved[f"{side}_format"] = np.array(_format(pages))
            saved[f"{side}_pages"] = np.asarray(pages).view(f"u{pages.dtype.itemsize}")
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "PagedKVCache":
        """The inverse of `to_dict`. It also takes what `np.load` returns."""
        checks.instance("saved", saved, Mapping)  # type: ignore[type-abstract]

        def entry(key: str) -> np.ndarray:
            if key not in saved:
                raise ValueError(f"saved has no {key!r}; it should be a result of PagedKVCache.to_dict")
            return np.asarray(saved[key])

        def pages(side: str) -> np.ndarray:
            dtype, bits = _dtype(f"{side}_format", entry(f"{side}_format").tolist()), entry(f"{side}_pages")
            if bits.dtype.kind != "u" or bits.itemsize != dtype.itemsize:
                raise TypeError(f"{side}_pages has dtype {bits.dtype}; it should be uint{8 * dtype.itemsize}")
            return bits.astype(bits.dtype.newbyteorder("="), copy=False).view(dtype)

        if (version := entry("version").tolist()) != LAYOUT_VERSION:
            raise ValueError(f"the saved cache has layout version {version!r}; this release reads {LAYOUT_VERSION}")
        return cls.from_arrays(pages("k"), pages("v"))


def _dtype(name: str, format: Any) -> np.dtype:
    known = {key: np.dtype(dtype) for key, dtype in FORMATS.items() if key != "fp64" or jax.config.jax_enable_x64}
    if not isinstance(format, str) or format not in known:
        raise ValueError(f"{name} is {format!r}; it should be one of {', '.join(map(repr, known))}")
    return known[format]


def _format(pages: jax.Array) -> str:
    return next(name for name, dtype in FORMATS.items() if pages.dtype == dtype)


def _check_slots(name: str, shape: tuple[int, ...]) -> None:
    if 0 in shape or shape[0] * shape[1] >= 2**31:
        raise ValueError(f"{name} has shape {shape}; it should not be empty, and should have under 2**31 slots")


def _checked(shapes: checks.Shapes, k_pages: Any, v_pages: Any, prefix: str) -> PagedKVCache:
    k_pages = shapes.floats(f"{prefix}k_pages", k_pages, "num_pages page_size Hkv D")
    v_pages = shapes.floats(f"{prefix}v_pages", v_pages, "num_pages page_size Hkv D")
    _check_slots(f"{prefix}k_pages", k_pages.shape)
    return PagedKVCache(k_pages, v_pages)


def check_cache(shapes: checks.Shapes, cache: Any) -> PagedKVCache:
    """Checks a cache that has been through the caller's hands, and tells `shapes` its Hkv and D."""
    checks.instance("cache", cache, PagedKVCache)
    return _checked(shapes, cache.k_pages, cache.v_pages, prefix="cache.")


def take(pool: jax.Array, *index: jax.Array) -> jax.Array:
    """`pool[index]`, with zeros for any index outside it."""
    return pool.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(pool: jax.Array, values: jax.Array, wanted: jax.Array, first: jax.Array, *rest: jax.Array) -> jax.Array:
    """`pool[first, *rest] = values` where `wanted`."""
    # Each skipped write gets an index of its own, so that the scatter can promise unique ones. Without that
    # promise, its derivative builds pool-sized arrays to find which write won.
    skipped = -1 - jnp.arange(first.size, dtype=jnp.int32).reshape(first.shape)
    place = pool.at[jnp.where(wanted, first, skipped), *rest]
    return place.set(values.astype(pool.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)


def _inside(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)


def append_kv(cache: PagedKVCache, k: ArrayLike, v: ArrayLike, slots: ArrayLike) -> PagedKVCache:
    """Writes keys and values into the cache: in place, if the cache is donated. Differentiable.

    Args:
        cache: the pool.
        k: `[N, Hkv, D]`, where `N` may be any number of axes. It is cast to the cache's format.
        v: the same shape.
        slots: `[N]`, each `page · page_size + offset`, as from `kv_slots`. One outside the pool is skipped.
    """
    shapes = checks.Shapes()
    cache = check_cache(shapes, cache)
    new = PagedKVCache(shapes.floats("k", k, "*N Hkv D"), shapes.floats("v", v, "*N Hkv D"))
    return _append(cache, new, shapes.indices("slots", slots, "*N"))


@jax.jit
def _append(cache: PagedKVCache, new: PagedKVCache, slots: jax.Array) -> PagedKVCache:
    def append(cache: PagedKVCache, new: PagedKVCache, slots: jax.Array) -> tuple:
        wanted, where = _inside(slots, cache.num_pages * cache.page_size), divmod(slots, cache.page_size)
        return (jax.tree.map(lambda pool, values: put(pool, values, wanted, *where), cache, new),)

    layout = Layout({"cache": PAGES, "k and v": ". " * slots.ndim + "h .", "slots": "..."}, (PAGES,))
    return transforms.portable(append, layout, cache, new, slots)[0]


def kv_slots(cache: PagedKVCache, page_table: ArrayLike, seq_ids: ArrayLike, positions: ArrayLike) -> jax.Array:
    """The slots of tokens, for `append_kv`: −1 for any that falls outside the table or the pool.

    Args:
        cache: the pool.
        page_table: `[B, pages]`.
        seq_ids: each token's row of the table.
        positions: each token's position in its sequence. The two broadcast against each other.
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
    return jnp.where(_inside(page, cache.num_pages), page * cache.page_size + offset, -1)


def copy_pages(cache: PagedKVCache, src: ArrayLike, dst: ArrayLike) -> PagedKVCache:
    """Copies page `src[i]` to page `dst[i]`, to fork a page that is partly shared: in place, if the cache is donated.

    Every page is read before any is written. A pair with either page outside the pool is skipped.
    """
    shapes = checks.Shapes()
    return _copy(check_cache(shapes, cache), shapes.indices("src", src, "*N"), shapes.indices("dst", dst, "*N"))


@jax.jit
def _copy(cache: PagedKVCache, src: jax.Array, dst: jax.Array) -> PagedKVCache:
    def copy(cache: PagedKVCache, src: jax.Array, dst: jax.Array) -> tuple:
        wanted = _inside(src, cache.num_pages) & _inside(dst, cache.num_pages)
        return (jax.tree.map(lambda pool: put(pool, take(pool, src), wanted, dst), cache),)

    return transforms.portable(copy, Layout({"cache": PAGES, "src": "...", "dst": "..."}, (PAGES,)), cache, src, dst)[0]


def gather_kv(cache: PagedKVCache, page_table: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """A contiguous copy of each sequence, for inspection: `k` and `v`, `[B, pages · page_size, Hkv, D]`.

    `page_table` is `[B, pages]`. A page number outside the pool gives zeros.
    """
    shapes = checks.Shapes()
    return _gather(check_cache(shapes, cache), shapes.indices("page_table", page_table, "*B pages"))


@jax.jit
def _gather(cache: PagedKVCache, table: jax.Array) -> tuple[jax.Array, jax.Array]:
    def gather(table: jax.Array, cache: PagedKVCache) -> tuple:
        shape = len(table), table.shape[1] * cache.page_size, cache.num_kv_heads, cache.head_dim
        return tuple(take(pool, table).reshape(shape) for pool in (cache.k_pages, cache.v_pages))

    k, v = transforms.portable(gather, Layout({"page_table": "B .", "cache": PAGES}, ("B . h .",) * 2), table, cache)
    return k, v
