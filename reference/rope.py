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
    mrope_section: tuple[int, int, int] | None = None,
    attention_factor: float = 1.0,
) -> jax.Array:
    """x `[..., T, H, D]` in float32 or float64, positions `[..., T]` (`[3, ..., T]` for M-RoPE), weight `[D]`."""
    if weight is not None:
        x = x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + eps) * weight
    r = rotary_dim or (x.shape[-1] if inv_freq is None else 2 * len(inv_freq))
    j = np.arange(r // 2)
    frequencies = jnp.asarray(theta ** (-2 * j / r) if inv_freq is None else inv_freq, x.dtype)
    real, imaginary = (2 * j, 2 * j + 1) if interleaved else (j, j + r // 2)
    by_pair = positions[..., None]
    if mrope_section is not None:
        axis = np.zeros(r // 2, int)
        axis[1 : 3 * mrope_section[1] : 3], axis[2 : 3 * mrope_section[2] : 3] = 1, 2
        by_pair = jnp.moveaxis(positions, 0, -1)[..., axis]
    angles = by_pair[..., None, :].astype(x.dtype) * frequencies
    z = (x[..., real] + 1j * x[..., imaginary]) * jnp.exp(1j * angles) * attention_factor
    return x.at[..., real].set(z.real).at[..., imaginary].set(z.imag)
