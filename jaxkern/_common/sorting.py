"""Searches in sorted arrays."""

import math

import jax
import jax.numpy as jnp


def count_below(ordered: jax.Array, values: jax.Array) -> jax.Array:
    """`searchsorted` in two fused steps, in place of a launch for each halving."""
    stride = 1 << math.isqrt(len(ordered)).bit_length()
    top = ordered.dtype.type(jnp.iinfo(ordered.dtype).max)
    table = jnp.pad(ordered, (0, -len(ordered) % stride), constant_values=top).reshape(-1, stride)
    row = jnp.sum(table[None, 1:, 0] < values[:, None], axis=1, dtype=jnp.int32)
    return row * stride + jnp.sum(table[row] < values[:, None], axis=1, dtype=jnp.int32)
