"""Projections as one product for each weight and an epilogue in XLA: the portable form, and the path for many rows."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._weights.projection import Projection, finish, product_dtype, weights_of
from jaxkern._weights.weight import QuantizedWeight, Weight

type Unpack = Callable[[QuantizedWeight, DTypeLike], jax.Array]
type Multiply = Callable[[jax.Array, Weight, DTypeLike], jax.Array]


def dequantize(weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    return weight.dequantize().astype(dtype)


def multiply(x: jax.Array, weight: Weight, dtype: DTypeLike, unpack: Unpack = dequantize) -> jax.Array:
    """`x @ weight.T` in `dtype`."""

    # Or the gradient would keep every unpacked weight until its backward pass.
    @jax.checkpoint
    def product(x: jax.Array, weight: Weight) -> jax.Array:
        matrix = unpack(weight, x.dtype) if isinstance(weight, QuantizedWeight) else weight.astype(x.dtype)
        # XLA merges products that share an operand, and the merged one may round differently.
        x, matrix = lax.optimization_barrier((x, matrix))
        precision = "highest" if x.dtype == jnp.promote_types(x.dtype, jnp.float32) else "default"
        return jnp.einsum("mk,nk->mn", x, matrix, precision=precision, preferred_element_type=dtype)

    return product(x, weight)


def project(x: jax.Array, projections: Sequence[Projection], multiply: Multiply = multiply) -> list[jax.Array]:
    """All results of all projections of `x [M, K]`."""
    return [result for projection in projections for result in _project(x, projection, multiply)]


def _project(x: jax.Array, projection: Projection, multiply: Multiply) -> list[jax.Array]:
    products = [multiply(x, weight, product_dtype(projection, x.dtype)) for weight in weights_of(projection)]
    return epilogue(projection, products, x.dtype)


def epilogue(projection: Projection, products: Sequence[jax.Array], x_dtype: DTypeLike) -> list[jax.Array]:
    """A projection's results from its products, which have its `product_dtype`."""
    wide = jnp.promote_types(x_dtype, jnp.float32)
    results = finish(projection.epilogue, products, [operand.astype(wide) for operand in projection.operands])
    return [result.astype(projection.dtype) for result in results]
