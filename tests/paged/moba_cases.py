"""Runs the problems of paged attention as MoBA, and compares with the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from reference import paged_moba as reference
from tests.helpers import assert_close, limit, upcast


@functools.partial(jax.jit, static_argnames=("k_format", "v_format", "key_means"))
def filled(k, v, k_format=None, v_format=None, key_means=True):
    """A cache that holds the pages `k` and `v`, with a different scale for each head where there is one."""
    k_format = k_format or jaxkern.PagedKVCache.from_arrays(k, v).k_format
    formats = {"k": k_format, "v": v_format or k_format}
    scales = {f"{x}_scale": np.linspace(0.3, 0.02, k.shape[2]) for x in "kv" if formats[x] in ("fp8", "nvfp4")}
    cache = jaxkern.PagedKVCache.create(*k.shape, k_format=k_format, v_format=v_format, key_means=key_means, **scales)
    slots = jnp.arange(k.shape[0] * k.shape[1]).reshape(k.shape[:2])
    return jaxkern.append_kv(cache, k, v, slots, implementation="xla")


def attend(q, cache, indices, **options):
    return jaxkern.paged_moba_attention(q, cache, return_lse=True, **indices, **options)


@functools.partial(jax.jit, static_argnames=("block_size", "top_k"))
def exact(q, cache, indices, **options):
    """Over the values that the cache holds."""
    k, v = jaxkern.gather_kv(cache, jnp.arange(cache.num_pages)[:, None])
    return reference.paged_moba_attention(*upcast((q, k, v)), **indices, **options)


def check(p, implementation, *formats, config=None, max_q_len=None):
    """Compares out and LSE with the reference, and returns them. The problem's options are MoBA's."""
    cache = filled(p.k, p.v, *formats)
    got = attend(p.q, cache, p.indices, implementation=implementation, config=config, max_q_len=max_q_len, **p.options)
    assert (got[0].dtype, got[1].dtype) == (p.q.dtype, jnp.float32)
    assert_close(got, exact(p.q, cache, p.indices, **p.options), limit(p.q.dtype))
    return got


def check_gradients(p, implementation, **options):
    """With cotangents on both outputs that are NaN for rows that see nothing."""

    @functools.partial(jax.jit, static_argnums=0)
    def pull_back(f, floats, cotangents):
        call = lambda q, k, v: f(q, filled(k, v), p.indices, **p.options)
        results, back = jax.vjp(call, *floats)
        return results, back(cotangents)

    rng = np.random.default_rng(1)
    d_out = rng.standard_normal(p.q.shape, np.float32).astype(p.q.dtype)
    d_lse = rng.standard_normal(p.q.shape[:-1], np.float32)
    want = jax.tree.map(np.asarray, pull_back(exact, *upcast((p.floats[:3], (d_out, d_lse)))))
    d_out[want[0][1] == -np.inf], d_lse[want[0][1] == -np.inf] = np.nan, np.nan
    ours = functools.partial(attend, implementation=implementation, **options)
    results, gradients = pull_back(ours, p.floats[:3], (d_out, d_lse))
    assert_close(results, want[0], limit(p.q.dtype))
    assert_close(gradients, want[1], limit(p.q.dtype, gradient=True))


def agreeing(p, share=0.5):
    """The same problem with queries that are alike, so that the heads of a group pick some blocks in common."""
    q = p.q.astype(np.float32)
    return dataclasses.replace(p, q=(share * q[..., :1, :] + (1 - share) * q).astype(p.q.dtype))
