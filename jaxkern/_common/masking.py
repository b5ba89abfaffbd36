"""Clears padding. It may hold NaN, so a product with zero would not do."""

import jax
import jax.numpy as jnp
from jax import Array


def only(live: Array, x: Array) -> Array:
    """`x` where `live`, which covers its leading axes, and zero elsewhere."""
    return jnp.where(jnp.expand_dims(live, range(live.ndim, x.ndim)), x, 0)


def covered(tokens: int, start: Array, length: Array) -> Array:
    """Which tokens lie in one of the runs. It compares all pairs, which is one launch, and suits a few tokens."""
    offset = jnp.arange(tokens, dtype=start.dtype)[:, None] - start[None]
    return ((offset >= 0) & (offset < length[None])).any(1)


@jax.custom_jvp
def for_gradients(live: Array, x: Array) -> Array:
    """`only(live, x)` under differentiation, where padding would reach the weights' gradients, and otherwise `x`."""
    return x


for_gradients.defjvp(lambda primals, tangents: (only(*primals), only(primals[0], tangents[1])))
