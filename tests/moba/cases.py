"""Inputs with NaN in all their padding, and comparisons with the reference."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from reference import moba as reference
from tests.helpers import assert_close, limit, upcast


class Problem(NamedTuple):
    q: Any
    k: Any
    v: Any
    d_out: Any
    d_lse: Any
    indices: dict  # `segment_ids` and `kv_lens`, if given.
    floats: dict  # Further arguments that have gradients: `scale` and `sinks`, if given.


def documents(*rows):
    """Segment ids from each row's lengths. A negative length is padding, and ids recur."""
    return np.array([np.repeat([n % 2 if x > 0 else -1 for n, x in enumerate(row)], np.abs(row)) for row in rows])


def problem(
    tokens,
    *,
    queries=None,
    heads=(1, 1),
    dim=64,
    batch=1,
    dtype="bfloat16",
    seed=0,
    v_dim=None,
    causal=True,
    scale=None,
    sinks=None,
    **indices,
):
    floats = {name: np.asarray(x, np.float32) for name, x in (("scale", scale), ("sinks", sinks)) if x is not None}
    rng, queries = np.random.default_rng(seed), queries or tokens
    indices = {name: np.asarray(x) for name, x in indices.items()}
    batch = len(next(iter(indices.values()), range(batch)))
    length = indices.get("kv_lens", np.full(batch, tokens)).clip(0, tokens)[:, None]
    in_document = np.broadcast_to(indices.get("segment_ids", 0) >= 0, (batch, tokens))
    real = (np.arange(tokens) < length) & in_document
    position = (length if causal else np.full_like(length, tokens)) - queries + np.arange(queries)
    asks = ((position >= 0) | (not causal)) & np.take_along_axis(in_document, position.clip(0), 1)

    def normal(keep, count, dim=dim, dtype=dtype):
        x = rng.standard_normal((*keep.shape, count, dim), np.float32)
        return np.where(keep[..., None, None], x, np.nan).astype(jnp.dtype(dtype))

    q, k = normal(asks, heads[0]), normal(real, heads[1])
    v, d_out = normal(real, heads[1], v_dim or dim), normal(asks, heads[0], v_dim or dim)
    d_lse = normal(asks, heads[0], dtype="float32")[..., 0]
    # The gradients of `floats` are sums over all rows. With random signs they could cancel, and leave only rounding.
    return Problem(q, k, v, d_out, abs(d_lse) if floats else d_lse, indices, floats)


def random_blocks(p, block_size, top_k):
    """With repeats, and entries that are no earlier block."""
    return np.random.default_rng(1).integers(-1, p.k.shape[1] // block_size + 1, (*p.q.shape[:3], top_k))


def results(f, p, gradients):
    """`f(q, k, v, **indices, **floats)`, and the gradients from both its results."""

    def run(p):
        call = lambda q, k, v, *rest: f(q, k, v, **p.indices, **dict(zip(p.floats, rest, strict=True)))
        if not gradients:
            return call(*p[:3], *p.floats.values()), ()
        outputs, pull_back = jax.vjp(call, *p[:3], *p.floats.values())
        return outputs, pull_back((p.d_out, p.d_lse))

    return jax.jit(run)(p)


def compare(f, exact, p, gradients=True):
    got, want = results(f, p, gradients), results(exact, upcast(p), gradients)
    dtypes = [p.q.dtype, np.float32] + ([p.q.dtype] * 3 + [np.float32] * len(p.floats)) * gradients
    assert [x.dtype for x in jax.tree.leaves(got)] == dtypes
    assert_close(got[0], want[0], limit(p.q.dtype))
    assert_close(got[1], want[1], limit(p.q.dtype, gradient=True))
    return got


def check_dense(p, implementation, *, gradients=True, deterministic=False, **options):
    how = {"return_lse": True, "implementation": implementation, "deterministic": deterministic}
    f = functools.partial(jaxkern.attention, **how, **options)
    return compare(f, functools.partial(reference.attention, **options), p, gradients)


def check_moba(p, blocks, implementation, *, gradients=True, config=None, deterministic=False, **options):
    call = {"top_k": blocks.shape[-1], "return_lse": True, "implementation": implementation, "config": config}
    call["deterministic"] = deterministic
    f, exact = (functools.partial(f, **options) for f in (jaxkern.moba_attention, reference.moba_attention))
    return compare(functools.partial(f, **call), exact, p._replace(indices=p.indices | {"blocks": blocks}), gradients)


def select(p, implementation, **options):
    return np.asarray(jaxkern.moba_select(p.q, p.k, implementation=implementation, **p.indices, **options))


def check_routing(p, implementation, *, block_size, top_k):
    """The picks are distinct, and their gates are the best ones to float32 rounding."""
    picks = select(p, implementation, block_size=block_size, top_k=top_k)
    assert (picks.shape, picks.dtype) == ((*p.q.shape[:3], top_k), np.int32)
    gates = jax.jit(functools.partial(reference.moba_gates, block_size=block_size))(*upcast(p[:2]), **p.indices)
    gates = np.pad(gates, [(0, 0)] * 3 + [(0, top_k)], constant_values=-np.inf)
    ordered = np.sort(picks)
    assert not ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] != -1)).any()
    picked = np.take_along_axis(gates, picks, -1)
    np.testing.assert_array_equal(picked == -np.inf, picks == -1)
    size = np.abs(gates[np.isfinite(gates)]).max(initial=0)
    np.testing.assert_allclose(np.sort(picked), np.sort(gates)[..., -top_k:], rtol=0, atol=1e-6 * size)
    return picks
