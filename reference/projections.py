"""Projections by dense matrices, and the values of the weight formats that the `gguf` package does not define."""

import jax
import jax.numpy as jnp
import numpy as np


def fp8_values(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """codes `[N, K]`, scales `[N]` or `[N, 1]`."""
    return codes.astype(np.float32) * scales.astype(np.float32).reshape(-1, 1)


def int4_values(packed: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
    """packed `[N, K/8]`, scales `[N, K/group]`, zero_points `[⌈N/8⌉, K/group]`."""
    n, k = np.indices((len(packed), 8 * packed.shape[1]))
    group = k // (k.shape[1] // scales.shape[1])
    value = (packed[n, k // 8] >> 4 * (k % 8) & 15) - 8
    zero = 0 if zero_points is None else (zero_points[n // 8, group] >> 4 * (n % 8) & 15) - 8
    return (value - zero).astype(np.float32) * scales[n, group].astype(np.float32)


def project(x: jax.Array, weight: jax.Array, up: jax.Array | None = None) -> jax.Array:
    """x `[..., K]`, weight and up `[N, K]`."""
    y = jnp.matmul(x, weight.T, precision="highest")
    return y if up is None else jax.nn.silu(y) * project(x, up)


def decay_gate(y: jax.Array, a: jax.Array, dt: jax.Array) -> jax.Array:
    return a * jax.nn.softplus(y + dt)


def residual(y: jax.Array, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
    return hidden + y, y


def shared_expert(y: jax.Array, hidden: jax.Array, moe: jax.Array, gate: jax.Array) -> tuple[jax.Array, jax.Array]:
    """gate `[...]`."""
    return residual(moe + gate[..., None] * y, hidden)
