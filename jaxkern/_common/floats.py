"""The dtype in which to accumulate, and the factor that takes an exponent to base 2."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

LOG2_E = math.log2(math.e)


def wide_dtype(dtype: DTypeLike) -> jnp.dtype:
    """At least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def widened(x: jax.Array) -> jax.Array:
    """`x` in at least float32."""
    return x.astype(wide_dtype(x.dtype))
