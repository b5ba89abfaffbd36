"""Quantises the problems of the float tests, NaN padding included, and compares over the decoded values."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from tests.helpers import assert_close, limit, on_hopper
from tests.paged.cases import exact, want

FORMATS = "fp8", "nvfp4", "turbo8", "turbo4", "turbo3", "turbo2"
SCALED = "fp8", "nvfp4"


@functools.partial(jax.jit, static_argnames=("k_format", "v_format", "implementation"))
def filled(k, v, k_format, v_format=None, implementation="xla", **scales):
    """A cache that holds the pages `k` and `v`, and those pages as it decodes them."""
    cache = jaxkern.PagedKVCache.create(*k.shape, k_format=k_format, v_format=v_format, **scales)
    slots = jnp.arange(k.shape[0] * k.shape[1]).reshape(k.shape[:2])
    cache = jaxkern.append_kv(cache, k, v, slots, implementation=implementation)
    return cache, *jaxkern.gather_kv(cache, jnp.arange(len(k))[:, None])


def quantize(p, k_format, v_format):
    """The cache of a problem, with a different scale for each head where there is one, and its decoded problem."""
    scales = np.linspace(0.3, 0.011, p.k.shape[2], dtype=np.float32)
    sides = {"k_scale": (k_format, scales), "v_scale": (v_format, scales[::-1])}
    given = {key: x for key, (name, x) in sides.items() if name in SCALED}
    by_kernel = on_hopper() and p.k.shape[3] in (64, 128, 256) and p.k.shape[1] % 8 == 0
    cache, k, v = filled(p.k, p.v, k_format, v_format, "mosaic" if by_kernel else "xla", **given)
    return cache, dataclasses.replace(p, k=np.asarray(k), v=np.asarray(v))


def attend(p, cache, q, sinks, **options):
    return jaxkern.paged_attention(q, cache, sinks=sinks, return_lse=True, **p.indices, **p.options, **options)


def check(p, k_format, v_format, implementation, **options):
    cache, decoded = quantize(p, k_format, v_format)
    got = attend(p, cache, p.q, p.sinks, implementation=implementation, **options)
    assert (got[0].dtype, got[1].dtype) == (p.q.dtype, jnp.float32)
    assert_close(got, want(decoded), limit(p.q.dtype))
    return tuple(np.asarray(x, np.float32) for x in got)


def check_gradients(p, k_format, v_format, implementation, **options):
    cache, decoded = quantize(p, k_format, v_format)
    rng = np.random.default_rng(1)
    d_out, d_lse = rng.standard_normal(p.q.shape, np.float32), rng.standard_normal(p.q.shape[:-1], np.float32)

    def pull_back(f, q):
        results, back = jax.vjp(f, q, p.sinks)
        return results, back((d_out.astype(p.q.dtype).astype(q.dtype), d_lse))

    ours = lambda cache, q, sinks: attend(p, cache, q, sinks, implementation=implementation, **options)
    theirs = lambda k, v, q, sinks: exact((q, k, v, sinks), p.indices, **p.options)
    got = jax.jit(lambda cache, q: pull_back(functools.partial(ours, cache), q))(cache, p.q)
    wanted = jax.jit(lambda k, v, q: pull_back(functools.partial(theirs, k, v), q))(
        decoded.k, decoded.v, p.q.astype(np.float32)
    )
    assert_close(got[0], wanted[0], limit(p.q.dtype))
    assert_close(got[1], wanted[1], limit(p.q.dtype, gradient=True))
