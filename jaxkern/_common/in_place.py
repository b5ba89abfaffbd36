"""Arrays that a kernel updates in place.

XLA merges a kernel with the dynamic slices around it, as in the body of a `lax.scan`, and then gives an updated operand
and its result different buffers: the kernel's writes are lost. A barrier on each side keeps the slices apart.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def new_ref(x: jax.Array) -> Any:
    return jax.new_ref(lax.optimization_barrier(x))


def new_zeros(shape: tuple[int, ...], after: jax.Array) -> Any:
    """A float32 reference of zeros, which XLA takes to depend on the float array `after`.

    XLA would make plain zeros once for all of a program's calls, keep them, and copy them for each.
    """
    return new_ref(jnp.full(shape, after[(0,) * after.ndim] > jnp.inf, jnp.float32))


def freeze(ref: Any) -> jax.Array:
    return lax.optimization_barrier(jax.freeze(ref))
