"""Routed experts and the grouped matmul, on dense matrices. Every row meets every expert, and a mask picks."""

import jax
import jax.numpy as jnp


def _own_product(x: jax.Array, w: jax.Array, member: jax.Array) -> jax.Array:
    """x `[M, K]`, w `[E, N, K]`, member `[M, E]`. A row or an expert that takes no part may hold NaN."""
    x = jnp.where(member.any(1)[:, None], x, 0)
    w = jnp.where(member.any(0)[:, None, None], w, 0)
    return jnp.where(member[..., None], jnp.einsum("mk,enk->men", x, w, precision="highest"), 0).sum(1)


def grouped_matmul(x: jax.Array, w: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """x `[M, K]`, w `[E, N, K]`, group_sizes `[E]`."""
    ends, rows = jnp.cumsum(group_sizes), jnp.arange(len(x))[:, None]
    return _own_product(x, w, (rows >= ends - group_sizes) & (rows < ends))


def routed_experts(
    x: jax.Array, experts: jax.Array, weights: jax.Array, w_gate: jax.Array, w_up: jax.Array, w_down: jax.Array
) -> jax.Array:
    """x `[T, hidden]`, experts and weights `[T, k]`, w_gate and w_up `[E, inner, hidden]`, w_down their transpose."""
    member = experts.reshape(-1, 1) == jnp.arange(len(w_gate))
    rows = jnp.repeat(x, experts.shape[1], 0)
    inner = jax.nn.silu(_own_product(rows, w_gate, member)) * _own_product(rows, w_up, member)
    terms = jnp.where(member.any(1), weights.reshape(-1), 0)[:, None] * _own_product(inner, w_down, member)
    return terms.reshape(*experts.shape, -1).sum(1)
