"""The paged KV cache, its checks and its saved form."""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._common import checks, promotion, pytrees
from jaxkern._paged import means
from jaxkern._paged.formats import QUANTIZED
from jaxkern._paged.packed import PackedPages, Pages, is_packed

FORMATS = {"bf16": jnp.bfloat16, "fp16": jnp.float16, "fp32": jnp.float32, "fp64": jnp.float64}
LAYOUT_VERSION = 1
PAGES = ". . h ."  # Only heads can be sharded.
_MEANS = "float32", "float64"


@pytrees.register
@dataclasses.dataclass(frozen=True)
class PagedKVCache:
    """A pool of pages of keys and values. It is a pytree; make one with `create`, `from_arrays` or `from_dict`.

    Attributes:
        k_pages: `[num_pages, page_size, num_kv_heads, head_dim]`. Slot `s` is `[s // page_size, s % page_size]`.
            In a quantised format it is an opaque pytree: read it with `gather_kv`, or as bytes with `to_dict`.
        v_pages: likewise.
        key_means: `None`, unless `create` was asked for them: `[num_pages, 1, num_kv_heads, head_dim]` in at least
            float32, the mean of each page's stored keys.
    """

    k_pages: Any
    v_pages: Any
    key_means = cast(Any, None)  # A field only of `CacheWithMeans`.

    @classmethod
    @promotion.standard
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
        key_means: bool = False,
    ) -> "PagedKVCache":
        """A cache of zeros.

        Args:
            k_format: `bf16`, `fp16`, `fp32`, or the quantised `fp8`, `nvfp4`, `turbo8`, `turbo4`, `turbo3`, `turbo2`.
            v_format: by default the same.
            k_scale: for `fp8` and `nvfp4`, which store `k / k_scale`: a positive number, or one for each KV head.
                The other formats take only 1.
            v_scale: likewise.
            key_means: also hold the mean of each page's keys, so that `paged_moba_attention` routes without reading
                the keys. `append_kv` and `copy_pages` keep them up to date.
        """
        sizes = {"num_pages": num_pages, "page_size": page_size, "num_kv_heads": num_kv_heads, "head_dim": head_dim}
        shape = tuple(checks.integer(name, size) for name, size in sizes.items())
        _check_slots("the cache", shape)
        formats = _known("k_format", k_format), _known("v_format", k_format if v_format is None else v_format)
        sides = _zeros("k", formats[0], shape, k_scale), _zeros("v", formats[1], shape, v_scale)
        return CacheWithMeans(*sides, means.zeros(sides[0])) if checks.flag("key_means", key_means) else cls(*sides)

    @classmethod
    def from_arrays(cls, k_pages: ArrayLike, v_pages: ArrayLike) -> "PagedKVCache":
        """Wraps two float arrays `[num_pages, page_size, num_kv_heads, head_dim]` without copying them."""
        return _checked(checks.Shapes(), k_pages, v_pages, prefix="")

    @property
    def num_pages(self) -> int:
        """How many pages the pool has."""
        return self.k_pages.shape[-4]

    @property
    def page_size(self) -> int:
        """How many tokens a page holds."""
        return self.k_pages.shape[-3]

    @property
    def num_kv_heads(self) -> int:
        """How many heads K and V have."""
        return self.k_pages.shape[-2]

    @property
    def head_dim(self) -> int:
        """How many channels a head has."""
        return self.k_pages.shape[-1]

    @property
    def k_format(self) -> str:
        """The name of K's format, as `create` takes it."""
        return _format(self.k_pages)

    @property
    def v_format(self) -> str:
        """The name of V's format, as `create` takes it."""
        return _format(self.v_pages)

    @property
    def quantized(self) -> bool:
        """Whether K or V is in a quantised format."""
        return is_packed(self.k_pages) or is_packed(self.v_pages)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self))

    def to_dict(self) -> dict[str, np.ndarray]:
        """The cache as plain NumPy arrays, which `np.savez` keeps bit for bit: pages go as unsigned integers."""
        saved = {"version": np.array(LAYOUT_VERSION)}
        for side, pages in (("k", self.k_pages), ("v", self.v_pages)):
            saved[f"{side}_format"] = np.array(_format(pages))
            if not is_packed(pages):
                saved[f"{side}_pages"] = np.asarray(pages).view(f"u{pages.dtype.itemsize}")
                continue
            saved[f"{side}_pages"], saved[f"{side}_shape"] = np.asarray(pages.data), np.array(pages.shape)
            if pages.scale is not None:
                saved[f"{side}_scale"] = np.asarray(pages.scale)[..., 0, 0, :, 0]
        if self.key_means is not None:
            saved["key_means"] = np.asarray(self.key_means)
        return saved

    @classmethod
    @promotion.standard
    def from_dict(cls, saved: Mapping[str, Any]) -> "PagedKVCache":
        """The inverse of `to_dict`. It also takes what `np.load` returns, and caches stacked over layers."""
        checks.instance("saved", saved, Mapping)  # type: ignore[type-abstract]

        def entry(key: str) -> np.ndarray:
            if key not in saved:
                raise ValueError(f"saved has no {key!r}; it should be a result of PagedKVCache.to_dict")
            return np.asarray(saved[key])

        def pages(side: str) -> np.ndarray | PackedPages:
            format, bits = _known(f"{side}_format", entry(f"{side}_format").tolist()), entry(f"{side}_pages")
            dtype = np.dtype(FORMATS.get(format, np.uint8))
            if bits.dtype.kind != "u" or bits.itemsize != dtype.itemsize:
                raise TypeError(f"{side}_pages has dtype {bits.dtype}; it should be uint{8 * dtype.itemsize}")
            if format in FORMATS:
                return bits.astype(bits.dtype.newbyteorder("="), copy=False).view(dtype)
            sizes = checks.Shapes().integers(f"{side}_shape", entry(f"{side}_shape"), f"{max(bits.ndim, 4)}").tolist()
            whole = tuple(checks.integer(f"an entry of {side}_shape", size) for size in sizes)
            lead, shape = whole[:-4], whole[-4:]
            wanted = *lead, *_data_shape(side, format, shape)
            checks.Shapes().match(f"{side}_pages", bits.shape, " ".join(map(str, wanted)))
            scale = (
                _stacked_scale(side, format, lead, shape, entry(f"{side}_scale")) if QUANTIZED[format].scaled else None
            )
            return PackedPages(jnp.asarray(bits), scale, format, shape[1], shape[3])

        if (version := entry("version").tolist()) != LAYOUT_VERSION:
            raise ValueError(f"the saved cache has layout version {version!r}; this release reads {LAYOUT_VERSION}")
        shapes, pattern = checks.Shapes(), "num_pages page_size Hkv D"
        sides: dict[str, Any] = {"k_pages": pages("k"), "v_pages": pages("v")}
        if len(sides["k_pages"].shape) > 4:
            pattern = f"*layers {pattern}"
        for name, x in sides.items():
            shapes.match(name, x.shape, pattern)
        _check_slots("k_pages", sides["k_pages"].shape[-4:])
        k_pages, v_pages = (x if is_packed(x) else shapes.floats(name, x, pattern) for name, x in sides.items())
        if "key_means" not in saved:
            return cls(k_pages, v_pages)
        key_means = shapes.floats("key_means", entry("key_means"), pattern.replace("page_size", "1"), _MEANS)
        return CacheWithMeans(k_pages, v_pages, key_means)


@pytrees.register
@dataclasses.dataclass(frozen=True)
class CacheWithMeans(PagedKVCache):
    """A class of its own, because Flax and orbax save a field even where it is `None`, and then demand it of a file."""

    key_means: Any = None


def assemble(k_pages: Pages, v_pages: Pages, key_means: jax.Array | None) -> PagedKVCache:
    return PagedKVCache(k_pages, v_pages) if key_means is None else CacheWithMeans(k_pages, v_pages, key_means)


def _known(name: str, format: Any) -> str:
    known = [key for key in (*FORMATS, *QUANTIZED) if key != "fp64" or jax.config.jax_enable_x64]
    if not isinstance(format, str) or format not in known:
        raise ValueError(f"{name} is {format!r}; it should be one of {', '.join(map(repr, known))}")
    return format


def _format(pages: Pages) -> str:
    if isinstance(pages, PackedPages):
        return pages.format_name
    return next(name for name, dtype in FORMATS.items() if pages.dtype == dtype)


def _data_shape(side: str, format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if needed := QUANTIZED[format].needs(shape[3]):
        fit = [name for name in (*FORMATS, *QUANTIZED) if name in FORMATS or not QUANTIZED[name].needs(shape[3])]
        raise ValueError(
            f"head_dim is {shape[3]}; for {side}_format {format!r} it should be {needed}."
            f" These formats hold {shape[3]}: {', '.join(repr(name) for name in fit if name != 'fp64')}"
        )
    return PackedPages.data_shape(QUANTIZED[format], shape)


def _scale(side: str, format: str, shape: tuple[int, ...], scale: Any) -> jax.Array | None:
    """`PackedPages.scale`. A traced scale's values cannot be checked."""
    name, traced = f"{side}_scale", isinstance(scale, jax.core.Tracer)
    given = scale if traced else np.asarray(scale)
    if not (jnp.issubdtype(given.dtype, jnp.floating) or jnp.issubdtype(given.dtype, jnp.integer)):
        raise TypeError(f"{name} is {scale!r}; it should be a number or an array of them")
    if format in FORMATS or not QUANTIZED[format].scaled:
        if traced or not np.all(given == 1):
            takers = " and ".join(key for key, known in QUANTIZED.items() if known.scaled)
            raise ValueError(f"{name} is {scale}; it should be 1 for {format}, since only {takers} take a scale")
        return None
    # compressed-tensors stores `[1]` or `[Hkv, 1, 1]`, and ModelOpt a scalar.
    if given.shape not in ((1,) * given.ndim, shape[2:3], (shape[2], 1, 1)):
        wanted = f"one number, [Hkv] or [Hkv, 1, 1], with Hkv = {shape[2]}"
        raise ValueError(f"{name} has shape {given.shape}; it should be {wanted}")
    limits = np.finfo(np.float32)
    if not (traced or np.all((given >= limits.tiny) & (given <= limits.max))):
        raise ValueError(f"{name} is {scale}; it should be positive and finite in float32")
    return jnp.ones((1, 1, shape[2], 1), jnp.float32) * given.astype(np.float32).reshape(1, 1, -1, 1)


def _stacked_scale(side: str, format: str, lead: tuple[int, ...], shape: tuple[int, ...], saved: np.ndarray) -> Any:
    """`_scale` for each of the caches that are stacked along the axes `lead`."""
    if saved.shape[: len(lead)] != lead:
        raise ValueError(f"{side}_scale has shape {saved.shape}; it should be {(*lead, shape[2])}")
    scales = [_scale(side, format, shape, saved[index]) for index in np.ndindex(lead)]
    return jnp.asarray(scales, jnp.float32).reshape(*lead, 1, 1, shape[2], 1)


def _zeros(side: str, format: str, shape: tuple[int, ...], scale: Any) -> Pages:
    scale = _scale(side, format, shape, scale)
    if format in FORMATS:
        return jnp.zeros(shape, FORMATS[format])
    return PackedPages(jnp.zeros(_data_shape(side, format, shape), jnp.uint8), scale, format, shape[1], shape[3])


def _check_slots(name: str, shape: tuple[int, ...]) -> None:
    if 0 in shape or shape[0] * shape[1] >= 2**31:
        raise ValueError(f"{name} has shape {shape}; it should not be empty, and should have under 2**31 slots")


def _checked(shapes: checks.Shapes, k_pages: Any, v_pages: Any, prefix: str) -> PagedKVCache:
    def side(name: str, pages: Any) -> Pages:
        if not is_packed(pages):
            return shapes.floats(name, pages, "num_pages page_size Hkv D")
        shapes.match(name, pages.shape, "num_pages page_size Hkv D")
        return pages.checked(name)

    k_pages, v_pages = side(f"{prefix}k_pages", k_pages), side(f"{prefix}v_pages", v_pages)
    _check_slots(f"{prefix}k_pages", k_pages.shape)
    return PagedKVCache(k_pages, v_pages)


def check_cache(shapes: checks.Shapes, cache: Any) -> PagedKVCache:
    """Checks a cache that has been through the caller's hands, and tells `shapes` its Hkv and D."""
    checks.instance("cache", cache, PagedKVCache)
    pages, key_means = _checked(shapes, cache.k_pages, cache.v_pages, prefix="cache."), cache.key_means
    if key_means is not None:
        key_means = shapes.floats("cache.key_means", key_means, "num_pages 1 Hkv D", _MEANS)
    return assemble(pages.k_pages, pages.v_pages, key_means)
