"""Prepares the dense kernels' inputs: only the keys in reach, and which tokens are padding."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.dense import sums
from jaxkern._attention.dense.backward import backward
from jaxkern._attention.dense.forward import forward
from jaxkern._attention.dense.query_gradient import query_gradient
from jaxkern._attention.heads import tile_widths
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Ranges, Real, Spans, take_runs
from jaxkern._common.dispatch import Choice
from jaxkern._flash.key_tile import Queries

_DOCUMENT = 2048  # The length that packed documents are taken to have.
_MOST_CONSTANTS = 2**14  # In tokens. Beyond, the launches that compute a table of ranges count for nothing.


class _Kernels(NamedTuple):
    forward: Callable[..., tuple]
    backward: Callable[..., tuple]
    query_gradient: Callable[..., jax.Array]


def _kernels(choice: Choice) -> _Kernels:
    if choice.implementation == "triton":
        from jaxkern._attention.dense import triton  # It may not be installed.

        return _Kernels(triton.forward, triton.backward, triton.query_gradient)
    return _Kernels(forward, backward, query_gradient)


def _in_reach(spans: Spans, x: jax.Array) -> jax.Array:
    return take_runs(x, spans.first_in_reach(0, spans.queries), spans.reach(spans.queries))


def _real(spans: Spans) -> Real:
    return Real(spans.keys_seen().any, _in_reach(spans, spans.real_keys)) if spans.padded else Real()


def _is_constant(choice: Choice, spans: Spans) -> bool:
    """Whether the ranges are one row of constants. The Triton kernels read a row for each of the batch."""
    is_short = max(spans.queries, spans.start.shape[1]) <= _MOST_CONSTANTS
    return choice.implementation == "mosaic" and spans.whole and is_short


def _seen_by(choice: Choice, spans: Spans) -> Ranges:
    if _is_constant(choice, spans):
        return Ranges(*(x[:, -spans.reach(spans.queries) :] for x in spans.in_numpy().seen_by()))
    return Ranges(*(_in_reach(spans, x) for x in spans.seen_by()))


def _seen(choice: Choice, spans: Spans) -> Ranges:
    spans = spans.in_numpy() if _is_constant(choice, spans) else spans
    first = spans.first_in_reach(0, spans.queries)[:, None]
    return Ranges(*(x - first for x in spans.keys_seen()))


def _prefers_atomic(choice: Choice, q: jax.Array, v: jax.Array, spans: Spans) -> bool:
    if choice.implementation == "triton":
        return q.dtype != jnp.float32  # Its products leave registers for one gradient at a time.
    seen = min(spans.reach(1), spans.queries, _DOCUMENT if spans.packed else spans.queries)
    width = tile_widths(q.shape[3], v.shape[3], backward=True)[0]
    return sums.atomic_is_faster(width, min(q.shape[3], v.shape[3]), q.shape[2] // v.shape[2], seen)


def attend(
    choice: Choice, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`."""
    k, v = _in_reach(spans, k), _in_reach(spans, v)
    return _kernels(choice).forward(q, k, v, _real(spans), _seen(choice, spans), scoring)


def gradients(
    choice: Choice, queries: Queries, k: jax.Array, v: jax.Array, spans: Spans, scoring: Scoring, deterministic: bool
) -> tuple[jax.Array, ...]:
    """`(dq, dk, dv)`. One kernel gives all three and sums dq atomically, or else dq has a kernel of its own."""
    kernels, operands = _kernels(choice), (queries, _in_reach(spans, k), _in_reach(spans, v), _real(spans))
    with_dq = not deterministic and _prefers_atomic(choice, queries.q, v, spans)
    dq, dk, dv = kernels.backward(*operands, _seen_by(choice, spans), scoring, with_dq=with_dq)
    if not with_dq:
        dq = kernels.query_gradient(*operands, _seen(choice, spans), scoring)
    if dk.shape != k.shape:
        place = jax.vmap(lambda row, run, at: lax.dynamic_update_slice_in_dim(row, run, at, 0))
        first = spans.first_in_reach(0, spans.queries)
        dk, dv = place(jnp.zeros_like(k), dk, first), place(jnp.zeros_like(v), dv, first)
    return dq, dk, dv
