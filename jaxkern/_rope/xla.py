"""The portable form of `qk_norm_rope`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._rope.options import Options, mrope_position


def norm_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    q_weight: jax.Array | None,
    k_weight: jax.Array | None,
    inv_freq: jax.Array,
    *,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """For q, k `[tokens, H, D]` and positions `[tokens]`, or `[tokens, 3]` for M-RoPE."""
    wide = jnp.result_type(q.dtype, k.dtype, jnp.float32)
    positions = positions[..., None]
    if options.mrope_section is not None:
        pairs = jnp.arange(len(inv_freq), dtype=jnp.int32)[None]
        positions = mrope_position(options.mrope_section, pairs, jnp.unstack(positions, axis=1))
    angles = (positions.astype(wide) * inv_freq.astype(wide)[None])[:, None]
    cos, sin = jnp.cos(angles) * options.attention_factor, jnp.sin(angles) * options.attention_factor
    rotary, interleaved = 2 * len(inv_freq), options.interleaved

    def one(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        y = x.astype(wide)
        if weight is not None:
            y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + options.eps) * weight.astype(wide)[None, None]
        head, axis = y.shape[:2], -1 if interleaved else -2
        a, b = jnp.unstack(y[..., :rotary].reshape(*head, *((-1, 2) if interleaved else (2, -1))), axis=axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(*head, rotary)
        return jnp.concatenate([turned, y[..., rotary:]], -1).astype(x.dtype)

    return one(q, q_weight), one(k, k_weight)
