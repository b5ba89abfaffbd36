"""Inputs for the delta rule's tests, and their comparison with the reference.

Compiling takes most of a test's time. So the functions here are jitted once, and tests vary values before shapes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from reference import delta_rule as reference
from tests.helpers import assert_close, limit, upcast

TOKENS = 130  # Two chunks and a bit.
STATIC = ("implementation", "config", "scale", "normalize_qk")


class Inputs(NamedTuple):
    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    state: Any

    def tokens(self, where):
        """The same state, with `x[where]` of each per-token array."""
        return Inputs(*(x[where] for x in self[:5]), self.state)


def inputs(
    lead=(1, TOKENS),
    heads=(1, 1),
    sizes=(128, 128),
    dtype="bfloat16",
    *,
    slots=None,
    decay=16,
    unit=True,
    seed=0,
    by_channel=False,
):
    """Writable NumPy arrays. `lead` is `(*B, T)`; with `slots`, it is `(N,)` and `state` is a pool."""
    normal = functools.partial(np.random.default_rng(seed).standard_normal, dtype=np.float32)
    q, k = normal((2, *lead, heads[0], sizes[0]))
    if unit:
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v = normal((*lead, heads[1], sizes[1]))
    g = -np.logaddexp(0, normal((*lead, heads[1]))) / decay
    beta = 1 / (1 + np.exp(normal((*lead, heads[1]))))
    state = normal((*(lead[:-1] if slots is None else (slots,)), heads[1], *sizes))
    if by_channel:
        g = -np.logaddexp(0, normal((*g.shape, sizes[0]))) * np.geomspace(1 / 16, 4, sizes[0], dtype=np.float32) / decay
    return Inputs(*(x.astype(jnp.dtype(dtype)) for x in (q, k, v)), g, beta, state)


def ids(*runs):
    """One row of segment ids from `(id, length)` pairs."""
    return np.repeat(*np.array(runs, np.int32).T)[None]


def _call(x, segment_ids=None, *, implementation, config=None, **options):
    if implementation == "reference":
        return reference.gated_delta_rule(*upcast(x), segment_ids=segment_ids, **options)
    return jaxkern.gated_delta_rule(
        *x, segment_ids=segment_ids, implementation=implementation, config=config, **options
    )


forward = jax.jit(_call, static_argnames=STATIC)


@functools.partial(jax.jit, static_argnames=STATIC)
def _pull_back(x, cotangents, segment_ids, **options):
    results, pull_back = jax.vjp(lambda x: _call(x, segment_ids, **options), x)
    return results, pull_back(cotangents)[0]


def with_gradients(x, segment_ids=None, *, implementation, **options):
    """`((out, state), gradients)`, for fixed random cotangents. These are NaN on padding."""
    normal = functools.partial(np.random.default_rng(99).standard_normal, dtype=np.float32)
    *batch, _, heads, size = x.v.shape
    cotangents = normal(x.v.shape).astype(x.v.dtype), normal((*batch, heads, x.q.shape[-1], size))
    if implementation == "reference":
        x, cotangents = upcast((x, cotangents))
        options.pop("config", None)
    elif segment_ids is not None:
        cotangents[0][segment_ids < 0] = np.nan
    return _pull_back(x, cotangents, segment_ids, implementation=implementation, **options)


def check_forward(implementation, x, segment_ids=None, *, config=None, **options):
    out, state = forward(x, segment_ids, implementation=implementation, config=config, **options)
    assert (out.dtype, state.dtype) == (x.q.dtype, jnp.float32)
    assert_close((out, state), forward(x, segment_ids, implementation="reference", **options), limit(x.q.dtype))
    return out, state


def check(implementation, x, segment_ids=None, *, limits=None, strong_decay=False, **options):
    """Holds the results and every gradient to the error limits, and returns them."""
    results, gradients = with_gradients(x, segment_ids, implementation=implementation, **options)
    want, want_gradients = with_gradients(x, segment_ids, implementation="reference", **options)
    value_limit, gradient_limit = limits or (limit(x.q.dtype), limit(x.q.dtype, gradient=True))
    dtypes = lambda tree: jax.tree.map(lambda a: a.dtype, tree)
    assert dtypes((results, gradients)) == ((x.q.dtype, jnp.float32), dtypes(x))
    assert_close(results, want, value_limit)
    assert_close(gradients._replace(g=None), want_gradients._replace(g=None), gradient_limit)
    floor = float(np.linalg.norm(want_gradients.beta)) if strong_decay else 0.0  # There the true dg vanishes.
    assert_close({"g": gradients.g}, {"g": want_gradients.g}, gradient_limit, floor=floor)
    return results, gradients
