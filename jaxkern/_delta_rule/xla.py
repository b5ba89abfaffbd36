"""The gated delta rule in `jax.numpy`, a chunk of tokens at a time.

With `γ = cumsum(g)` over the chunk and `D[i,j] = exp(γi − γj)` for `i ≥ j`, else 0:

    T = (I + strict_lower(diag(β)·K Kᵀ ⊙ D))⁻¹·diag(β)       P = Q Kᵀ ⊙ D
    U = T·(V − e^γ ⊙ K S)      O = scale·(e^γ ⊙ Q S + P U)      S ← e^γlast·S + Kᵀ(e^(γlast−γ) ⊙ U)

The first line does not depend on `S`, so `_prepare` computes it for many chunks at once, and `_advance` is the serial
rest. Value heads are held as `[Hk, G]`, so that q and k are never repeated.

Where each key channel has its own γ, the decays go inside the sums over channels.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._common import promotion
from jaxkern._common.masking import only
from jaxkern._common.transforms import vary_like
from jaxkern._flash.scale import Scale

CHUNK = 64
# Chunks prepared at once. The backward pass keeps one state for each such span, and recomputes the rest.
SPAN = 16
# A log decay whose exponential is zero in every dtype. It stands for −inf, which could not be multiplied by a mask.
WIPE = -1e4


class _Chunk(NamedTuple):
    q: Array  # [..., Hk, C, K], times scale
    k: Array  # [..., Hk, C, K]
    v: Array  # [..., Hk, G, C, V]
    solve: Array  # [..., Hk, G, C, C]: T
    scores: Array  # [..., Hk, G, C, C]: P
    since_start: Array  # [..., Hk, G, C, 1 or K]: e^γ
    until_end: Array  # [..., Hk, G, C, 1 or K]: e^(γlast − γ)


def _precision(dtype: jnp.dtype) -> lax.Precision:
    return lax.Precision.HIGH if dtype.itemsize == 2 else lax.Precision.HIGHEST


@jax.custom_jvp
def _invert(lower: Array) -> Array:
    """`(I + lower)⁻¹` for a strictly lower triangle, by substitution, which stays accurate when keys repeat."""
    eye = jnp.zeros_like(lower) + jnp.eye(lower.shape[-1], dtype=lower.dtype)
    return lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True, unit_diagonal=True)


@_invert.defjvp
@promotion.standard
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The solver's own rule solves again, and fails under a `vmap` over an explicitly sharded axis.
    inverse, matmul = _invert(*primals), functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    return inverse, -matmul(inverse, matmul(tangents[0], inverse))


def _prepare(q: Array, k: Array, v: Array, g: Array, beta: Array, *, scale: Scale, normalize_qk: bool) -> _Chunk:
    """From `[..., C, heads, ...]`. A token that is all zeros leaves the state as it is."""
    einsum = functools.partial(jnp.einsum, precision=_precision(q.dtype))
    *lead, size, key_heads, _ = q.shape
    q, k = (jnp.moveaxis(x.astype(g.dtype), -3, -2) for x in (q, k))
    v, g, beta = (
        jnp.moveaxis(x.reshape(*lead, size, key_heads, -1, x.shape[-1]), -4, -2)
        for x in (v.astype(g.dtype), g if g.ndim == v.ndim else g[..., None], beta[..., None])
    )
    if normalize_qk:
        q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q *= scale

    # Each γi − γj is summed on its own: as a difference it would lose its digits after one large g.
    lower, below = jnp.tri(size, dtype=g.dtype), jnp.tri(size, k=-1, dtype=g.dtype)
    sum_down = functools.partial(jnp.matmul, lower, precision=lax.Precision.HIGHEST)
    g = jnp.where(g < WIPE, WIPE, g)
    if g.shape[-1] == 1:
        decay = jnp.exp(sum_down(g * below)) * lower
        scores, gram = (einsum("...ik,...jk->...ij", x, k)[..., None, :, :] * decay for x in (q, k))
        until_end = decay[..., -1, :, None]
    else:
        scores, gram = _grams_by_channel(einsum, q, k, g)
        until_end = jnp.exp(jnp.matmul(below.T, g, precision=lax.Precision.HIGHEST))
    solve = beta if size == 1 else _invert(gram * beta * below) * beta.mT
    return _Chunk(q, k, v, solve, scores, jnp.exp(sum_down(g)), until_end)


def _grams_by_channel(einsum: Callable[..., Array], q: Array, k: Array, g: Array) -> tuple[Array, Array]:
    """The sums over channels of `x[i]·k[j]·exp(γi − γj)` for `i ≥ j`, with q and then k for x.

    Halving the chunk again and again parts each pair `i > j` once, after some token `m`. The pair's decay is then
    `exp(γi − γm)·exp(γm − γj)`: a factor for each token, and neither can overflow.
    """
    size, k = g.shape[-2], k[..., None, :, :]
    both, (i, j) = jnp.stack([q[..., None, :, :], k]), np.indices((size, size))
    grams = jnp.where(i == j, (both * k).sum(-1, keepdims=True), 0)
    for half in (1 << level for level in range((size - 1).bit_length())):
        m = (i & -2 * half) + half - 1
        between = ((j > np.minimum(i, m)) & (j <= np.maximum(i, m))).astype(g.dtype)
        factor = jnp.exp(jnp.matmul(between, g, precision=lax.Precision.HIGHEST))
        parted = (i > j) & ((i ^ j) // half == 1)
        grams = jnp.where(parted, einsum("x...ik,...jk->x...ij", both * factor, k * factor), grams)
    return grams[0], grams[1]


def _advance(dtype: jnp.dtype, state: Array, chunk: _Chunk) -> tuple[Array, Array]:
    """The state `[..., Hv, K, V]` after the chunk, and its output `[..., C, Hv, V]`."""
    einsum = functools.partial(jnp.einsum, precision=_precision(dtype))
    grouped = state.reshape(*chunk.v.shape[:-2], *state.shape[-2:])
    if chunk.since_start.shape[-1] == 1:
        read = lambda x: chunk.since_start * einsum("...ik,...gkv->...giv", x, grouped)
        write = lambda u: einsum("...ik,...giv->...gkv", chunk.k, chunk.until_end * u)
    else:
        read = lambda x: einsum("...ik,...kv->...iv", x[..., None, :, :] * chunk.since_start, grouped)
        write = lambda u: einsum("...ik,...iv->...kv", chunk.k[..., None, :, :] * chunk.until_end, u)
    u = einsum("...ij,...jv->...iv", chunk.solve, chunk.v - read(chunk.k))
    out = read(chunk.q) + einsum("...ij,...jv->...iv", chunk.scores, u)
    grouped = chunk.since_start[..., -1, :, None] * grouped + write(u)
    out = jnp.moveaxis(out.reshape(*state.shape[:-2], *out.shape[-2:]), -2, -3)
    return grouped.reshape(state.shape), out.astype(dtype)


def dense(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    segment_ids: Array | None,
    *,
    scale: Scale,
    normalize_qk: bool,
) -> tuple[Array, Array]:
    """`gated_delta_rule` with one batch axis. `g`, `beta` and `state` have the dtype to compute in."""
    batch, tokens, heads, value_size = v.shape
    if state is None:
        state = vary_like(jnp.zeros((batch, heads, q.shape[-1], value_size), g.dtype), q)
    if segment_ids is not None:
        live = segment_ids >= 0
        later_start = live & (segment_ids != jnp.roll(segment_ids, 1, axis=1)) & (live.cumsum(1) > 1)
        q, k, v, g, beta = (only(live, x) for x in (q, k, v, g, beta))
        g = jnp.where(jnp.expand_dims(later_start, range(2, g.ndim)), WIPE, g)

    size = min(CHUNK, tokens)
    spans = -(-tokens // (size * SPAN))
    chunks = -(-tokens // (size * spans))

    def split(x: Array) -> Array:  # To [spans, chunks, B, C, ...].
        x = jnp.pad(x, [(0, 0), (0, spans * chunks * size - tokens)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(batch, spans, chunks, size, *x.shape[2:]), 0, 2)

    def span(state: Array, inputs: list[Array]) -> tuple[Array, Array]:
        prepared = _prepare(*inputs, scale=scale, normalize_qk=normalize_qk)
        return lax.scan(functools.partial(_advance, q.dtype), state, prepared)

    body = jax.checkpoint(span, prevent_cse=False) if spans > 1 else span
    state, out = lax.scan(body, state, [split(x) for x in (q, k, v, g, beta)])
    out = jnp.moveaxis(out, 2, 0).reshape(batch, -1, heads, value_size)[:, :tokens]
    return (out if segment_ids is None else only(live, out)), state


def _without_overlap(starts: Array, lengths: Array, tokens: int) -> Array:
    """Cuts each sequence where the next one starts, so that bad offsets cannot use up the others' chunks."""
    order = jnp.argsort(jnp.where(lengths > 0, starts, tokens))
    ends = jnp.append(jnp.where(lengths > 0, starts, tokens)[order][1:], tokens)
    return jnp.minimum(lengths, ends[jnp.argsort(order)] - starts)


def ragged(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    pool: Array,
    starts: Array,
    lengths: Array,
    read_slots: Array,
    write_slots: Array,
    save_slots: Array | None,
    *,
    max_seqlen: int | None,
    scale: Scale,
    normalize_qk: bool,
) -> tuple[Array, Array]:
    """`ragged_gated_delta_rule`. Each sequence lies within the tokens, and gets chunks of its own."""
    tokens, sequences, slots = len(q), len(starts), len(pool)
    longest = min(max_seqlen or tokens, tokens)
    inside = lambda slot: (slot >= 0) & (slot < slots)
    # Scatters drop an index past the end, but would wrap a negative one.
    target = lambda slot, wanted: jnp.where(wanted & inside(slot), slot, slots)
    lengths = _without_overlap(starts, jnp.where(inside(write_slots), lengths.clip(0, longest), 0), tokens)
    first_states = only(inside(read_slots) & (lengths > 0), pool[read_slots.clip(0, slots - 1)]).astype(g.dtype)

    def gather(owner: Array, offset: Array, size: int) -> tuple[Array, _Chunk]:
        within = offset[:, None] + jnp.arange(size, dtype=jnp.int32)
        index = jnp.where(within < lengths[owner, None], starts[owner, None] + within, tokens)
        inputs = (x.at[index].get(mode="fill", fill_value=0) for x in (q, k, v, g, beta))
        return index, _prepare(*inputs, scale=scale, normalize_qk=normalize_qk)

    if longest <= CHUNK and save_slots is None:  # One chunk each, all at once.
        index, prepared = gather(jnp.arange(sequences), jnp.zeros_like(starts), longest)
        states, out = _advance(q.dtype, first_states, prepared)
        pool = pool.at[target(write_slots, lengths > 0)].set(states.astype(pool.dtype), mode="drop")
        return jnp.zeros_like(v).at[index].set(out, mode="drop"), pool

    # One scan over all sequences' chunks. Each wastes part of its last, so short sequences get short chunks.
    size = 1 if save_slots is not None else min(CHUNK, max(8, 1 << (tokens // sequences).bit_length()))
    steps = jnp.arange(min(tokens, tokens // size + sequences), dtype=jnp.int32)
    counts = -(-lengths // size)
    ends = counts.cumsum()
    owner = jnp.searchsorted(ends, steps, side="right").clip(max=sequences - 1)
    number = steps - (ends - counts)[owner]
    index, prepared = gather(owner, number * size, size)
    targets = [target(write_slots[owner], number == counts[owner] - 1)]
    if save_slots is not None:
        targets.insert(0, target(save_slots.at[index[:, 0]].get(mode="fill", fill_value=-1), True))

    def step(carry: tuple[Array, Array], inputs: tuple) -> tuple[tuple[Array, Array], Array]:
        (state, pool), (chunk, owner, number, targets) = carry, inputs
        state, out = _advance(q.dtype, jnp.where(number == 0, first_states[owner], state), chunk)
        for slot in targets:
            pool = pool.at[slot].set(state.astype(pool.dtype), mode="drop")
        return (state, pool), out

    (_, pool), out = lax.scan(step, (first_states[0], pool), (prepared, owner, number, targets))
    return jnp.zeros_like(v).at[index].set(out, mode="drop"), pool
