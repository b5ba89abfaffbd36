"""Projections by dense matrices, and the values of the weight formats that the `gguf` package does not define."""

import jax
import jax.numpy as jnp
import numpy as np


def fp8_values(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """codes `[N, K]`, scales `[N]` or `[N, 1]`."""
    return codes.astype(np.float32) * scales.astype(np.float32).reshape(-1, 1)


def fp8_block_values(codes: np.ndarray, scales: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """codes `[N, K]`, scales `[⌈N/rows⌉, ⌈K/columns⌉]`, block `(rows, columns)`."""
    n, k = np.indices(codes.shape)
    return codes.astype(np.float32) * scales[n // block[0], k // block[1]].astype(np.float32)


def nvfp4_values(packed: np.ndarray, scales: np.ndarray, global_scale: np.ndarray) -> np.ndarray:
    """packed `[N, K/2]`, scales `[N, K/16]`, global_scale `[]`."""
    n, k = np.indices((len(packed), 2 * packed.shape[1]))
    code = packed[n, k // 2] >> 4 * (k % 2) & 15
    value = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[code & 7] * np.where(code & 8, -1, 1).astype(np.float32)
    return value * scales[n, k // 16].astype(np.float32) * np.float32(global_scale)


def integer_values(
    codes: np.ndarray,
    scales: np.ndarray,
    zero_points: np.ndarray | None,
    bits: int,
    group_size: int,
    group_index: np.ndarray | None,
) -> np.ndarray:
    """codes `[N, K]`, scales and zero_points `[N, groups]`, group_index `[K]`."""
    group = np.arange(codes.shape[1]) // group_size if group_index is None else group_index
    zero = 2 ** (bits - 1) if zero_points is None else zero_points[:, group].astype(np.int32)
    return (codes.astype(np.int32) - zero).astype(np.float32) * scales[:, group].astype(np.float32)


def int4_values(packed: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | None = None) -> np.ndarray:
    """packed `[N, K/8]`, scales `[N, K/group]`, zero_points `[⌈N/8⌉, K/group]`."""
    n, k = np.indices((len(packed), 8 * packed.shape[1]))
    group = k // (k.shape[1] // scales.shape[1])
    value = (packed[n, k // 8] >> 4 * (k % 8) & 15) - 8
    zero = 0 if zero_points is None else (zero_points[n // 8, group] >> 4 * (n % 8) & 15) - 8
    return (value - zero).astype(np.float32) * scales[n, group].astype(np.float32)


def input_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """x `[..., K]`, weight `[K]`."""
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + eps) * weight


def input_gate(x: jax.Array, gate: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(gate)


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
