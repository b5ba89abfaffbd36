"""Paged attention in `python -m jaxkern`: decode steps and, on a GPU, a prefill with its gradients."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._paged.api import paged_attention
from jaxkern._paged.append import append_kv
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.pages import gather_kv

PAGE_SIZE = 16


def inputs(batch: int, tokens: int, keys: int, q_heads: int, kv_heads: int, size: int) -> tuple[np.ndarray, ...]:
    rng, pages = np.random.default_rng(0), batch * keys // PAGE_SIZE
    normal = lambda *shape: np.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16)
    k, v = (normal(pages, PAGE_SIZE, kv_heads, size) for _ in "kv")
    lengths = rng.integers(keys // 2, keys, batch)
    return normal(batch, tokens, q_heads, size), k, v, rng.permutation(pages).reshape(batch, -1), lengths


def _paged(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    return paged_attention(q, PagedKVCache.from_arrays(k, v), table, lengths)


def _dense(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    """JAX's own attention, in float32, over a contiguous copy."""
    k, v = (x.astype(jnp.float32)[table].reshape(len(table), -1, *x.shape[2:]) for x in (k, v))
    position = lengths[:, None] - q.shape[1] + jnp.arange(q.shape[1])
    sees = jnp.arange(k.shape[1]) <= position[:, None, :, None]
    return jax.nn.dot_product_attention(q.astype(jnp.float32), k, v, mask=sees)


def _quantized(k: Array, v: Array) -> PagedKVCache:
    slots = jnp.arange(len(k) * PAGE_SIZE).reshape(-1, PAGE_SIZE)
    return append_kv(PagedKVCache.create(*k.shape, k_format="fp8", v_format="turbo4"), k, v, slots)


def _paged_quantized(q: Array, k: Array, v: Array, *indices: Array) -> Array:
    return paged_attention(q, _quantized(k, v), *indices)


def _dense_decoded(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> Array:
    return _dense(q, *gather_kv(_quantized(k, v), jnp.arange(len(k))[:, None]), table, lengths)


def _with_gradients(f: Callable[..., Array], q: Array, k: Array, v: Array, *indices: Array) -> tuple:
    out, pull_back = jax.vjp(lambda *floats: f(*floats, *indices), q, k, v)
    return out, pull_back(q.astype(out.dtype))


def demos(on_gpu: bool) -> Iterator[Demo]:
    sequences, keys, *heads = (16, 2048, 16, 4, 128) if on_gpu else (4, 256, 4, 2, 64)
    shape = f"up to {keys} keys, {heads[0]}/{heads[1]} heads of {heads[2]}, bfloat16"
    if on_gpu:  # A CPU would spend a quarter of the command's time compiling it.
        yield Demo(
            f"paged_attention with its gradients: {keys // 2} tokens, {shape}",
            functools.partial(_with_gradients, _paged),
            functools.partial(_with_gradients, _dense),
            inputs(1, keys // 2, keys, *heads),
            limit(jnp.bfloat16, gradient=True),
        )
    yield Demo(
        f"paged_attention, decoding: {sequences} sequences of {shape}",
        _paged,
        _dense,
        inputs(sequences, 1, keys, *heads),
        limit(jnp.bfloat16),
    )
    yield Demo(
        f"paged_attention, decoding from fp8 K and turbo4 V: {sequences} sequences of {shape}",
        _paged_quantized,
        _dense_decoded,
        inputs(sequences, 1, keys, *heads),
        limit(jnp.bfloat16),
    )
