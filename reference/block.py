"""The Gated DeltaNet block, one token at a time, in the dtype of `x` at full precision.

`params` is anything with the fields of `jaxkern.GatedDeltaNetParams` and dense matrices. A state is the tuple
`(q_conv, k_conv, v_conv, delta)`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from reference.delta_rule import gated_delta_rule


def _norm(x: Array, weight: Array, eps: float) -> Array:
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def _times(weight: Array, x: Array) -> Array:
    return (weight * x).sum(-1)


def _step(params: Any, state: tuple, x: Array) -> tuple[tuple, Array]:
    *histories, delta = state
    h = x if params.input_norm is None else _norm(x, params.input_norm, params.eps)
    mixed, kept = [], []
    for part, history in zip("qkv", histories, strict=True):
        weight, taps = getattr(params, f"{part}_proj"), getattr(params, f"{part}_conv")
        window = jnp.concatenate([history, _times(weight, h).reshape(1, *taps.shape[1:])])
        mixed.append(jax.nn.silu((taps * window).sum(0)))
        kept.append(window[1:])
    q, k, v = mixed
    g = -jnp.exp(params.a_log) * jax.nn.softplus(_times(params.a_proj, h) + params.dt_bias)
    beta = params.max_beta * jax.nn.sigmoid(_times(params.b_proj, h))
    (out,), delta = gated_delta_rule(q[None], k[None], v[None], g[None], beta[None], delta, normalize_qk=True)
    z = _times(params.z_proj, h).reshape(out.shape)
    gate = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}[getattr(params, "output_gate", "silu")]
    out = _norm(out, params.out_norm, params.out_eps or params.eps) * gate(z)
    if params.tiled_out:
        out = out.reshape(len(k), -1, out.shape[-1]).swapaxes(0, 1)
    return (*kept, delta), _times(params.out_proj, out.ravel())


def gated_delta_net(
    params: Any,
    x: Array,  # [*B, T, hidden]
    state: tuple,
    *,
    segment_ids: Array | None = None,  # [*B, T]
    residual: bool = True,
) -> tuple[Array, tuple]:
    def token(carry: tuple, inputs: tuple) -> tuple[tuple, Array]:
        (state, previous, started), (x, segment) = carry, inputs
        live = segment >= 0
        x = jnp.where(live, x, 0)  # Padding may hold NaN.
        after, y = _step(params, tuple(jnp.where(started & (segment != previous), 0, s) for s in state), x)
        state = tuple(jnp.where(live, new, old) for new, old in zip(after, state, strict=True))
        return (state, segment, started | live), jnp.where(live, x + y if residual else y, 0)

    def row(x: Array, state: tuple, ids: Array) -> tuple[Array, tuple]:
        carry, y = lax.scan(token, (state, ids[0], False), (x, ids))
        return y, carry[0]

    rows = row
    for _ in x.shape[:-2]:
        rows = jax.vmap(rows)
    return rows(x, state, jnp.zeros(x.shape[:-1], int) if segment_ids is None else segment_ids)
