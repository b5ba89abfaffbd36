"""Dense attention in `jax.numpy`, a chunk of queries at a time, and the pieces that MoBA's form shares with it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention import pairs
from jaxkern._attention.spans import Spans, pad_tokens, take_runs
from jaxkern._common.masking import only

CHUNK = 256


def wide(x: jax.Array) -> Any:
    """The dtype in which to accumulate."""
    return jnp.promote_types(x.dtype, jnp.float32)


def product(pattern: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An `einsum` at full precision, with at least float32 operands."""
    return jnp.einsum(pattern, a.astype(wide(a)), b.astype(wide(a)), precision=lax.Precision.HIGHEST)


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


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, scale: float, mask: Any = None, bias: Any = None
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. A chunk meets only the keys that its window reaches."""

    def chunk(first_query: Any, q: jax.Array, low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
        first, reach = spans.first_in_reach(first_query, q.shape[1]), spans.reach(q.shape[1])
        real = take_runs(spans.end, first, reach) > 0
        keys, values = (only(real, take_runs(x, first, reach)) for x in (k, v))
        key = first[:, None, None] + jnp.arange(reach)
        seen = ((key >= low[..., None]) & (key < high[..., None]))[:, None, None]
        logits = product("bthgd,bshd->bhgts", by_kv_head(only(low < high, q), k), keys) * scale
        own = lambda x: pairs.window(x, first_query + jnp.arange(q.shape[1]), key[:, 0], k.shape[2])
        if mask is not None:
            seen &= own(mask)
        if bias is not None:
            added = own(bias).astype(logits.dtype)
            logits, seen = logits + added, seen & (added != -jnp.inf)
        weights, lse = softmax(logits, seen)
        out = product("bhgts,bshd->bthgd", weights, values).astype(q.dtype)
        return only(low < high, out.reshape(q.shape)), jnp.moveaxis(lse, 3, 1).reshape(q.shape[:-1])

    return in_chunks(chunk, CHUNK, q, *spans.keys_seen())
