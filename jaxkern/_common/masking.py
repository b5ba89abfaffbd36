"""Clears padding. It may hold NaN, so a product with zero would not do."""

import jax.numpy as jnp
from jax import Array


def only(live: Array, x: Array) -> Array:
    """`x` where `live`, which covers its leading axes, and zero elsewhere."""
    return jnp.where(jnp.expand_dims(live, range(live.ndim, x.ndim)), x, 0)
