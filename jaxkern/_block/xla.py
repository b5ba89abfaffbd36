"""The block's norms, convolution and gates in `jax.numpy`.

A sequence is convolved as if zeros came before it (`convolve`), and its first `width − 1` outputs are then redone with
its history (`_resume`). So the pass over all tokens needs only to know where sequences start, and copies nothing.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._common.floats import wide_dtype, widened
from jaxkern._common.masking import only
from jaxkern._delta_rule.sequences import extents

type Parts = tuple[Array, ...]  # One array for each of Q, K and V.
_OUTPUT_GATES = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """In at least float32."""
    x = widened(x)
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + eps) * weight.astype(x.dtype)


@functools.partial(jax.checkpoint, static_argnums=(3, 4))  # Or the gradient keeps float32 copies of both.
def gated_norm(out: Array, z: Array, weight: Array, eps: float, gate: str) -> Array:
    return (rms_norm(out, weight, eps) * _OUTPUT_GATES[gate](widened(z))).astype(out.dtype)


def check_output_gate(name: str, gate: str) -> str:
    if not isinstance(gate, str) or gate not in _OUTPUT_GATES:
        raise ValueError(f"{name} is {gate!r}; it should be {' or '.join(map(repr, _OUTPUT_GATES))}")
    return gate


def gates(logits: Sequence[Array], decay: Sequence[Array], max_beta: float) -> tuple[Array, Array]:
    """`g` and `beta`, from `(a, b)` and `(a_log, dt_bias)`."""
    a, b = logits
    a_log, dt_bias = (x.astype(a.dtype) for x in decay)
    return -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), max_beta * jax.nn.sigmoid(b)


def _filter(window: Sequence[Array], taps: Array) -> Array:
    terms = (widened(x) * tap.astype(wide_dtype(x.dtype)) for x, tap in zip(window, taps, strict=True))
    return jax.nn.silu(functools.reduce(jnp.add, terms))


def _delay(x: Array, lag: int) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), (lag, -lag, 0)] + [(0, 0, 0)] * (x.ndim - 2))


@jax.checkpoint  # Or the gradient keeps a float32 copy of `x` for each tap.
def convolve(x: Array, taps: Array, starts: Array | None) -> Array:
    """`x [B, T, H, D]` through `taps [width, H, D]` and SiLU. No token before one of `starts [B, T]` is seen after."""
    window, cut = [x], starts
    for lag in range(1, len(taps)):
        if starts is None or cut is None:
            window.append(_delay(x, lag))
        else:
            window.append(only(~cut, _delay(x, lag)))
            cut |= _delay(starts, lag)
    return _filter(window[::-1], taps).astype(x.dtype)


def _resume(out: Array, x: Array, taps: Array, history: Array, start: Array, length: Array) -> Array:
    """Redoes the first outputs of sequences that have a `history [S, width − 1, H, D]`. `x` is `[N, H, D]`."""
    kept = history.shape[1]
    offset = jnp.arange(kept, dtype=jnp.int32)
    index = jnp.where(offset < length[:, None], start[:, None] + offset, len(x))
    joined = jnp.concatenate([history.astype(x.dtype), x.at[index].get(mode="fill", fill_value=0)], axis=1)
    first = _filter([joined[:, i : i + kept] for i in range(len(taps))], taps)
    return out.at[index].set(first.astype(out.dtype), mode="drop")


def _advance(x: Array, history: Array, start: Array, length: Array) -> Array:
    """Each history after its sequence's first `length` tokens."""
    kept = history.shape[1]
    offset = length[:, None] - kept + jnp.arange(kept, dtype=jnp.int32)
    old = history[jnp.arange(len(history))[:, None], (offset + kept).clip(0, kept - 1)]
    new = x[(start[:, None] + offset).clip(0, len(x) - 1)].astype(history.dtype)
    return jnp.where((offset < 0)[..., None, None], old, new)


def document_starts(segment_ids: Array) -> Array:
    return segment_ids != jnp.concatenate([segment_ids[..., :1], segment_ids[..., :-1]], axis=-1)


def _outer_documents(tokens: int, ids: Array | None) -> tuple[Array, ...]:
    """The start and length of a row's first document, and of its last, each `[1]`. The lengths are 0 if it has none."""
    if ids is None:
        return (jnp.zeros(1, jnp.int32), jnp.full(1, tokens, jnp.int32)) * 2
    at, live, starts = jnp.arange(tokens, dtype=jnp.int32), ids >= 0, document_starts(ids)
    first, end = jnp.where(live, at, tokens).min(), jnp.where(live, at + 1, 0).max()
    first_end = jnp.where(starts & (at > first), at, tokens).min()
    last = jnp.maximum(jnp.where(starts & live, at, 0).max(), first)
    return first[None], (first_end - first)[None], last[None], jnp.maximum(end - last, 0)[None]


@jax.vmap
def last_inputs(x: Array, history: Array, ids: Array | None) -> Array:
    """Each row's history after its last document."""
    first, _, last, length = _outer_documents(len(x), ids)
    return _advance(x, only(first == last, history[None]), last, length)[0]


def join_rows(outs: Parts, xs: Parts, taps: Parts, history: Parts | None, ids: Array | None) -> tuple[Parts, Parts]:
    """Corrects `convolve`'s results for the rows' histories, and returns the new ones."""

    def resume(out: Array, x: Array, taps: Array, history: Array, ids: Array | None) -> Array:
        return _resume(out, x, taps, history[None], *_outer_documents(len(x), ids)[:2])

    if history is None:
        history = tuple(jnp.zeros((len(x), len(w) - 1, *x.shape[2:]), x.dtype) for x, w in zip(xs, taps, strict=True))
    else:
        outs = tuple(jax.vmap(resume, (0, 0, None, 0, 0))(*p, ids) for p in zip(outs, xs, taps, history, strict=True))
    return outs, tuple(last_inputs(x, old, ids) for x, old in zip(xs, history, strict=True))


def join_pool(
    out: Array, x: Array, taps: Array, pool: Array, cu_seqlens: Array, reads: Array, writes: Array, saves: Array | None
) -> tuple[Array, Array]:
    """`join_rows` for one part of one ragged batch, whose histories are in `pool [slots, width − 1, H, D]`."""
    tokens, count = len(x), len(pool)
    inside = lambda slot: (slot >= 0) & (slot < count)
    start, length = extents(tokens, count, cu_seqlens, writes)
    history = only(inside(reads) & (length > 0), pool[reads.clip(0, count - 1)])
    if saves is not None:
        at, numbers = jnp.arange(tokens, dtype=jnp.int32), jnp.arange(len(start), dtype=jnp.int32)
        beginner = jnp.full(tokens, -1, jnp.int32).at[start].set(numbers, mode="drop")
        owner = beginner[lax.cummax(jnp.where(beginner >= 0, at, 0))]
        seen = at + 1 - start[owner]
        wanted = inside(saves) & (owner >= 0) & (seen <= length[owner])
        pool = pool.at[jnp.where(wanted, saves, count)].set(
            _advance(x, history[owner], start[owner], seen), mode="drop"
        )
    pool = pool.at[jnp.where(length > 0, writes, count)].set(_advance(x, history, start, length), mode="drop")
    return _resume(out, x, taps, history, start, length), pool
