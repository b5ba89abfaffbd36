"""Builds paged-attention problems, with NaN wherever nothing should be read, and compares with the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from reference import paged_attention as reference
from tests.helpers import assert_close, limit, upcast


@dataclasses.dataclass
class Problem:
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    sinks: np.ndarray | None
    table: np.ndarray
    kv_lens: np.ndarray
    arrays: dict  # cu_q_lens and q_offsets.
    options: dict  # The static ones that the reference takes too.

    @property
    def cache(self):
        return jaxkern.PagedKVCache.from_arrays(self.k, self.v)

    @property
    def floats(self):
        return self.q, self.k, self.v, self.sinks

    @property
    def indices(self):
        return {"page_table": self.table, "kv_lens": self.kv_lens, **self.arrays}


def problem(
    q_lens, kv_lens, *, heads=(4, 2), dim=64, page=16, dtype="bfloat16", sinks=False, q_offsets=None, pages=None,
    tokens=None, seed=0, **options,
):  # fmt: skip
    """`q_lens` is a list for a ragged batch of `tokens` rows, or T. Tables have `pages` entries, padded with junk."""
    rng, kv_lens, ragged = np.random.default_rng(seed), np.array(kv_lens, np.int32), isinstance(q_lens, list)
    normal = lambda *shape: rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype))
    pages = pages or -(-int(kv_lens.max()) // page) + 1
    count = len(kv_lens) * pages + 1
    table = (1 + rng.permutation(count - 1).astype(np.int32)).reshape(-1, pages)
    k, v = (np.full((count, page, heads[1], dim), np.nan, jnp.dtype(dtype)) for _ in "kv")

    lengths = q_lens if ragged else [q_lens] * len(kv_lens)
    bounds = np.cumsum([0, *lengths], dtype=np.int32)
    q = normal(tokens or bounds[-1], heads[0], dim)
    q[bounds[-1] :] = np.nan
    for row, length in enumerate(np.clip(kv_lens, 0, pages * page)):
        offset = length - lengths[row] if q_offsets is None else q_offsets[row]
        key = np.arange(max(offset - options.get("window", 2**30) + 1, 0), length)
        for pool in (k, v):
            pool[table[row, key // page], key % page] = normal(len(key), heads[1], dim)
        junk = table[row, -(-length // page) :]
        junk[:] = rng.choice([-1, 2**31 - 1, -(2**31), count, 0], len(junk))

    arrays = {"cu_q_lens": bounds} if ragged else {}
    if q_offsets is not None:
        arrays["q_offsets"] = np.array(q_offsets, np.int32)
    q = q if ragged else q.reshape(-1, q_lens, heads[0], dim)
    sinks = 2 + rng.standard_normal(heads[0], np.float32) if sinks else None
    return Problem(q, k, v, sinks, table, kv_lens, arrays, options)


def attend(floats, indices, **options):
    q, k, v, sinks = floats
    cache = jaxkern.PagedKVCache.from_arrays(k, v)
    return jaxkern.paged_attention(q, cache, sinks=sinks, return_lse=True, **indices, **options)


def exact(floats, indices, **options):
    q, k, v, sinks = upcast(floats)
    return reference.paged_attention(q, k, v, sinks=sinks, **indices, **options)


@functools.cache
def _jitted(f, gradients=False, **options):
    """One program for all problems with the same shapes and options: compiling is most of a test's time."""

    def with_gradients(floats, indices, cotangents):
        results, pull_back = jax.vjp(lambda floats: f(floats, indices, **options), floats)
        return results, pull_back(cotangents)[0]

    return jax.jit(with_gradients if gradients else functools.partial(f, **options))


def want(p):
    return _jitted(exact, **p.options)(p.floats, p.indices)


def check(p, implementation, **options):
    """Compares out and LSE with the reference, and returns them."""
    got = attend(p.floats, p.indices, implementation=implementation, **p.options, **options)
    assert (got[0].dtype, got[1].dtype) == (p.q.dtype, jnp.float32)
    assert_close(got, want(p), limit(p.q.dtype))
    return tuple(np.asarray(x, np.float32) for x in got)


def check_gradients(p, implementation, **options):
    """Compares results and gradients, with cotangents on both outputs that are NaN for rows that see nothing."""
    rng = np.random.default_rng(1)
    d_out = rng.standard_normal(p.q.shape, np.float32).astype(p.q.dtype)
    d_lse = rng.standard_normal(p.q.shape[:-1], np.float32)
    wanted = _jitted(exact, True, **p.options)(upcast(p.floats), p.indices, upcast((d_out, d_lse)))
    unseen = np.asarray(wanted[0][1]) == -np.inf
    d_out[unseen], d_lse[unseen] = np.nan, np.nan
    ours = _jitted(attend, True, implementation=implementation, **p.options, **options)
    results, gradients = ours(p.floats, p.indices, (d_out, d_lse))
    assert [x.dtype for x in jax.tree.leaves(gradients)] == [x.dtype for x in jax.tree.leaves(p.floats)]
    assert_close(results, wanted[0], limit(p.q.dtype))
    assert_close(gradients, wanted[1], limit(p.q.dtype, gradient=True))
    return [None if x is None else np.asarray(x, np.float32) for x in gradients]
