"""Dense attention in `jax.numpy`, a chunk of queries at a time, and the pieces that MoBA's form shares with it.

A chunk meets a run of keys whose length, its reach, has to be static: reverse mode cannot follow a loop of unknown
length. So with documents the form is traced for several reaches, and each stretch of chunks takes the shortest that
holds what they see. A stretch first slices out its own keys, since a slice's gradient is as large as its source.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.scoring import Scoring, scaled
from jaxkern._attention.spans import Ranges, Spans, pad_tokens, take_runs
from jaxkern._common.floats import wide_dtype, widened
from jaxkern._common.masking import only
from jaxkern._common.transforms import largest

CHUNK = 256
STRETCH = 8  # The most chunks in one.

# For the queries `[t]` and each row's keys `[B, s]`: values that broadcast to `[B, Hkv, group, t, s]`.
type Pairs = Callable[[jax.Array, jax.Array], jax.Array]


def product(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An `einsum` at full precision, with at least float32 operands."""
    return jnp.einsum(pattern, widened(a), b.astype(wide_dtype(a.dtype)), precision=lax.Precision.HIGHEST)


def by_kv_head(x: jax.Array, k: jax.Array) -> jax.Array:
    """`[B, T, Hq, ...]` as `[B, T, Hkv, group, ...]`."""
    return x.reshape(*x.shape[:2], k.shape[2], x.shape[2] // k.shape[2], *x.shape[3:])


def softmax(logits: jax.Array, seen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Weights and LSE over the last axis; zeros and −inf where nothing is seen."""
    some = seen.any(-1, keepdims=True)
    logits = jnp.where(seen, logits, jnp.where(some, -jnp.inf, 0))
    return jnp.where(some, jax.nn.softmax(logits), 0), jnp.where(some[..., 0], jax.nn.logsumexp(logits, -1), -jnp.inf)


def in_chunks(f: Callable[..., Any], size: int, *arrays: jax.Array) -> Any:
    """Joins `f(first token, *chunks)` over chunks of `[B, T, ...]`, padded with zeros. The backward recomputes each."""
    batch, tokens = arrays[0].shape[:2]
    if tokens <= size:
        return f(0, *arrays)
    chunks = [pad_tokens(x, size).reshape(batch, -(-tokens // size), size, *x.shape[2:]).swapaxes(0, 1) for x in arrays]
    results = lax.map(jax.checkpoint(lambda args: f(*args)), (jnp.arange(0, tokens, size, jnp.int32), *chunks))
    join = lambda x: x.swapaxes(0, 1).reshape(batch, len(x) * size, *x.shape[3:])[:, :tokens]
    return jax.tree.map(join, results)


def _hull(seen: Ranges) -> Ranges:
    """The range that holds all those along the last axis."""
    end = seen.high.max(-1)
    return Ranges(jnp.where(seen.any, seen.low, end[..., None]).min(-1), end)


def _reach_needed(seen: Ranges) -> jax.Array:
    """So that it holds each chunk's keys, and a stretch's lie within one reach on either side of its length."""
    chunks = _hull(Ranges(*(pad_tokens(x, CHUNK).reshape(len(x), -1, CHUNK) for x in seen)))
    whole = _hull(seen)
    overhang = whole.high - whole.low - seen.low.shape[1]
    return largest(jnp.maximum((chunks.high - chunks.low).max(1), (overhang + 1) // 2))


def _with_sinks(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    both = jnp.stack([lse, sinks], -1)
    shares, lse = softmax(both, both != -jnp.inf)
    return out * shares[..., :1], lse


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scoring: Scoring,
    mask: Pairs | None = None, bias: Pairs | None = None, *, skip: bool = True,
) -> tuple[jax.Array, jax.Array]:  # fmt: skip
    """`(out, lse)`. A chunk meets only the keys that its window reaches, and with `skip` its documents."""

    def weigh(query: jax.Array, key: jax.Array, q: jax.Array, keys: jax.Array, ranges: Ranges) -> tuple:
        seen = ((key[:, None] >= ranges.low[..., None]) & (key[:, None] < ranges.high[..., None]))[:, None, None]
        logits = scaled(product("bthgd,bshd->bhgts", by_kv_head(only(ranges.any, q), k), keys), scoring.scale)
        if scoring.cap is not None:
            logits = scoring.cap * jnp.tanh(logits / scoring.cap)
        if mask is not None:
            seen &= mask(query, key)
        if bias is not None:
            added = bias(query, key).astype(logits.dtype)
            logits, seen = logits + added, seen & (added != -jnp.inf)
        return softmax(logits, seen)

    def stretch(reach: int, first_query: Any, q: jax.Array, low: jax.Array, high: jax.Array, *sinks: Any) -> tuple:
        length = min(k.shape[1], q.shape[1] + 2 * reach)
        origin = jnp.minimum(_hull(Ranges(low, high)).low, k.shape[1] - length)
        real = take_runs(spans.real_keys, origin, length)
        near = [widened(only(real, take_runs(x, origin, length))) for x in (k, v)]

        def chunk(offset: Any, q: jax.Array, low: jax.Array, high: jax.Array, *sinks: Any) -> tuple:
            ranges, query = Ranges(low, high), first_query + offset + jnp.arange(q.shape[1])
            first = (_hull(ranges).low - origin).clip(0, length - reach)
            keys, values = (take_runs(x, first, reach) for x in near)
            weights, lse = weigh(query, (origin + first)[:, None] + jnp.arange(reach), q, keys, ranges)
            out = product("bhgts,bshd->bthgd", weights, values).reshape(*q.shape[:-1], -1)
            lse = jnp.moveaxis(lse, 3, 1).reshape(q.shape[:-1])
            if sinks:
                out, lse = _with_sinks(out, lse, *sinks)
            return only(ranges.any, out.astype(q.dtype)), lse

        return in_chunks(chunk, CHUNK, q, low, high, *sinks)

    rows = q, *spans.keys_seen(), *([] if scoring.sinks is None else [scoring.sinks])
    longest = spans.reach(min(q.shape[1], CHUNK))
    shorter = [CHUNK << n for n in range(1, (longest // CHUNK).bit_length() - 1)]
    if not (skip and shorter and (spans.padded or spans.packed)):
        return stretch(longest, 0, *rows)
    # Without the checkpoints, every branch would return the residuals of all.
    branches = [jax.checkpoint(functools.partial(stretch, reach)) for reach in (*shorter, longest)]

    def shortest(first_query: Any, q: jax.Array, low: jax.Array, high: jax.Array, *sinks: Any) -> tuple:
        index = jnp.sum(_reach_needed(Ranges(low, high)) > jnp.array(shorter, jnp.int32), dtype=jnp.int32)
        return lax.switch(index, branches, first_query, q, low, high, *sinks)

    chunks = -(-q.shape[1] // CHUNK)
    stretches = -(-chunks // STRETCH)
    return in_chunks(shortest, -(-chunks // stretches) * CHUNK, *rows)
