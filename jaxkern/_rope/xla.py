"""The portable form of `qk_norm_rope`."""

import jax
import jax.numpy as jnp
from jax import lax


def norm_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    q_weight: jax.Array | None,
    k_weight: jax.Array | None,
    inv_freq: jax.Array,
    *,
    interleaved: bool,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    """For q, k `[tokens, H, D]` and positions `[tokens]`."""
    wide = jnp.result_type(q.dtype, k.dtype, jnp.float32)
    angles = positions.astype(wide)[:, None, None] * inv_freq.astype(wide)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotary = 2 * len(inv_freq)

    def one(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        y = x.astype(wide)
        if weight is not None:
            y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + eps) * weight.astype(wide)
        head, axis = y.shape[:2], -1 if interleaved else -2
        a, b = jnp.unstack(y[..., :rotary].reshape(*head, *((-1, 2) if interleaved else (2, -1))), axis=axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(*head, rotary)
        return jnp.concatenate([turned, y[..., rotary:]], -1).astype(x.dtype)

    return one(q, q_weight), one(k, k_weight)
