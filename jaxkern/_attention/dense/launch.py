"""Prepares the dense kernels' inputs: only the keys in reach, and no NaN in padding, since zero times NaN is NaN."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.dense.backward import backward
from jaxkern._attention.dense.forward import TILES, forward
from jaxkern._attention.spans import Ranges, Spans, take_runs
from jaxkern._common.dispatch import Choice
from jaxkern._common.masking import only
from jaxkern._flash.backward import Queries


def obstacle(q: jax.Array) -> str | None:
    """Why the kernels cannot take this 16-bit `q`, if they cannot."""
    if q.shape[-1] not in TILES:
        return f"the head size is {q.shape[-1]}, and the kernels take {', '.join(map(str, TILES))}"
    return None


def _kernels(choice: Choice) -> tuple[Callable[..., tuple], Callable[..., tuple]]:
    if choice.implementation == "triton":
        from jaxkern._attention.dense import triton  # It may not be installed.

        return triton.forward, triton.backward
    return forward, backward


def _in_reach(spans: Spans, x: jax.Array) -> jax.Array:
    return take_runs(x, spans.first_in_reach(0, spans.queries), spans.reach(spans.queries))


def _cleaned(spans: Spans, x: jax.Array) -> jax.Array:
    x = _in_reach(spans, x)
    return only(_in_reach(spans, spans.end > 0), x) if spans.padded else x


def attend(
    choice: Choice, q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`."""
    first = spans.first_in_reach(0, spans.queries)[:, None]
    seen = Ranges(*(x - first for x in spans.keys_seen()))
    return _kernels(choice)[0](q, _in_reach(spans, k), _cleaned(spans, v), seen, scale)


def gradients(
    choice: Choice, queries: Queries, k: jax.Array, v: jax.Array, spans: Spans, scale: float
) -> tuple[jax.Array, ...]:
    """`(dq, dk, dv)`."""
    if spans.padded:
        real = spans.keys_seen().any
        queries = queries._replace(q=only(real, queries.q), d_out=only(real, queries.d_out))
    seen_by = Ranges(*(_in_reach(spans, x) for x in spans.seen_by()))
    dq, dk, dv = _kernels(choice)[1](queries, _cleaned(spans, k), _cleaned(spans, v), seen_by, scale)
    if dk.shape != k.shape:
        place = jax.vmap(lambda row, run, at: lax.dynamic_update_slice_in_dim(row, run, at, 0))
        dk, dv = (place(jnp.zeros_like(k), x, spans.first_in_reach(0, spans.queries)) for x in (dk, dv))
    return dq, dk, dv
