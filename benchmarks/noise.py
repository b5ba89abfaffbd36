"""Random inputs that compile quickly: `jax.random` takes most of a second for each array on a GPU."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

_TABLE = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
_TABLE -= _TABLE.mean()  # Or long sums would share a bias.


def normal(seed: int, *shape: int, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Up to 2³² draws from N(0, 1). A hash of the seed and the position picks each from a table."""
    x = jnp.arange(math.prod(shape), dtype=jnp.uint32)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ x >> 15 ^ np.uint32(seed * 0x632BE5AB % 2**32)) * np.uint32(factor)
    return jnp.asarray(_TABLE).at[x >> 16].get(mode="promise_in_bounds").astype(dtype).reshape(shape)
