"""The gated delta rule, one token at a time. Everything is computed in the dtype of `q`, at full precision."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def gated_delta_rule(
    q: Array,  # [*B, T, Hk, K]
    k: Array,  # [*B, T, Hk, K]
    v: Array,  # [*B, T, Hv, V]
    g: Array,  # [*B, T, Hv], or [*B, T, Hv, K] for a decay on each key channel
    beta: Array,  # [*B, T, Hv]
    state: Array | None = None,  # [*B, Hv, K, V]
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    segment_ids: Array | None = None,  # [*B, T]
) -> tuple[Array, Array]:
    *batch, tokens, key_heads, key_size = q.shape
    heads, value_size = v.shape[-2:]
    scale = key_size**-0.5 if scale is None else scale
    state = jnp.zeros((*batch, heads, key_size, value_size), q.dtype) if state is None else state
    ids = jnp.zeros((*batch, tokens), int) if segment_ids is None else segment_ids

    @jax.checkpoint  # So that a gradient keeps one state for each token, not several.
    def token(carry: tuple, inputs: tuple) -> tuple[tuple, Array]:
        state, previous, started = carry
        *values, segment = inputs
        live = segment >= 0
        q, k, v, g, beta = (jnp.where(live, x, 0) for x in values)  # Padding may hold NaN.
        if normalize_qk:
            q, k = (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
        q, k = (jnp.repeat(x, heads // key_heads, axis=0)[:, :, None] for x in (q, k))

        state = jnp.where(live & started & (segment != previous), 0, state)
        state = jnp.exp(g).reshape(heads, -1, 1) * state
        u = beta[:, None] * (v - (k * state).sum(1))
        state = state + k * u[:, None, :]
        return (state, segment, started | live), scale * (q * state).sum(1)

    def row(state: Array, *inputs: Array) -> tuple[Array, Array]:
        carry, out = lax.scan(token, (state, inputs[-1][0], False), inputs)
        return out, carry[0]

    rows = row
    for _ in batch:
        rows = jax.vmap(rows)
    return rows(state, q, k, v, g, beta, ids)


_sequence = jax.jit(gated_delta_rule, static_argnames=("scale", "normalize_qk"))


def ragged_gated_delta_rule(
    q: Array,  # [N, Hk, K]
    k: Array,  # [N, Hk, K]
    v: Array,  # [N, Hv, V]
    g: Array,  # [N, Hv] or [N, Hv, K]
    beta: Array,  # [N, Hv]
    pool: Array,  # [slots, Hv, K, V]
    cu_seqlens: np.ndarray,  # [S + 1]
    slots: np.ndarray,  # [S]
    *,
    read_slots: np.ndarray | None = None,  # [S]
    save_slots: np.ndarray | None = None,  # [N]
    scale: float | None = None,
    normalize_qk: bool = False,
) -> tuple[Array, Array]:
    """The indices steer a Python loop, so they cannot be traced."""
    before = pool = jnp.asarray(pool)
    out, positions = jnp.zeros_like(v), np.arange(len(q))
    in_pool = lambda slot: 0 <= slot < len(before)

    for i, slot in enumerate(slots):
        own = (cu_seqlens[i] <= positions) & (positions < cu_seqlens[i + 1])
        if not (in_pool(slot) and own.any()):
            continue
        source = slot if read_slots is None else read_slots[i]
        start = before[source] if in_pool(source) else jnp.zeros_like(before[0])

        def run(chosen: np.ndarray, start: Array = start) -> tuple[Array, Array]:
            ids = np.where(chosen, 0, -1)  # All other tokens are padding.
            return _sequence(q, k, v, g, beta, start, scale=scale, normalize_qk=normalize_qk, segment_ids=ids)

        for n in positions[own]:
            if save_slots is not None and in_pool(save_slots[n]):
                pool = pool.at[save_slots[n]].set(run(own & (positions <= n))[1])
        own_out, end = run(own)
        out, pool = out + own_out, pool.at[slot].set(end)
    return out, pool
