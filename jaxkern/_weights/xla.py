"""Projections as one XLA product for each weight: the portable form, and the path for many rows."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._weights.projection import Projection, finish, weights_of
from jaxkern._weights.weight import QuantizedWeight, Weight

type Unpack = Callable[[QuantizedWeight, DTypeLike], jax.Array]


def dequantize(weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    return weight.dequantize().astype(dtype)


def project(x: jax.Array, projections: Sequence[Projection], unpack: Unpack = dequantize) -> list[jax.Array]:
    """All results of all projections of `x [M, K]`."""
    return [result for projection in projections for result in _project(x, projection, unpack)]


def _project(x: jax.Array, projection: Projection, unpack: Unpack) -> list[jax.Array]:
    wide = jnp.promote_types(x.dtype, jnp.float32)
    # A bare product is rounded as it leaves the accumulators, which saves a pass over it.
    bare = projection.up is None and projection.epilogue is None and projection.dtype == x.dtype

    # Or the gradient would keep every unpacked weight until its backward pass.
    @jax.checkpoint
    def product(x: jax.Array, weight: Weight) -> jax.Array:
        matrix = unpack(weight, x.dtype) if isinstance(weight, QuantizedWeight) else weight.astype(x.dtype)
        # XLA merges products that share an operand, and the merged one may round differently.
        x, matrix = lax.optimization_barrier((x, matrix))
        precision = "highest" if x.dtype == wide else "default"
        return jnp.einsum("mk,nk->mn", x, matrix, precision=precision, preferred_element_type=x.dtype if bare else wide)

    products = [product(x, weight) for weight in weights_of(projection)]
    results = finish(projection.epilogue, products, [operand.astype(wide) for operand in projection.operands])
    return [result.astype(projection.dtype) for result in results]
