"""RMS norm and rotary embedding of one array of heads, as a rotation of complex numbers."""

import jax
import jax.numpy as jnp
import numpy as np


def norm_rope(
    x: jax.Array,
    positions: jax.Array,
    weight: jax.Array | None = None,
    *,
    rotary_dim: int | None = None,
    theta: float = 10000.0,
    inv_freq: jax.Array | None = None,
    interleaved: bool = False,
    eps: float = 1e-6,
) -> jax.Array:
    """x `[..., T, H, D]` in float32 or float64, positions `[..., T]`, weight `[D]`."""
    if weight is not None:
        x = x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + eps) * weight
    r = rotary_dim or (x.shape[-1] if inv_freq is None else 2 * len(inv_freq))
    j = np.arange(r // 2)
    frequencies = jnp.asarray(theta ** (-2 * j / r) if inv_freq is None else inv_freq, x.dtype)
    real, imaginary = (2 * j, 2 * j + 1) if interleaved else (j, j + r // 2)
    angles = positions[..., None, None].astype(x.dtype) * frequencies
    z = (x[..., real] + 1j * x[..., imaginary]) * jnp.exp(1j * angles)
    return x.at[..., real].set(z.real).at[..., imaginary].set(z.imag)
