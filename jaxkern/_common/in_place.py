"""Arrays that a kernel updates in place.

XLA merges a kernel with the dynamic slices around it, as in the body of a `lax.scan`, and then gives an updated operand
and its result different buffers: the kernel's writes are lost. A barrier on each side keeps the slices apart.
"""

from typing import Any

import jax
from jax import lax


def new_ref(x: jax.Array) -> Any:
    return jax.new_ref(lax.optimization_barrier(x))


def freeze(ref: Any) -> jax.Array:
    return lax.optimization_barrier(jax.freeze(ref))
