"""Projections as one product for each weight and an epilogue in XLA: the portable form, and the path for many rows."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxkern._common import promotion
from jaxkern._common.floats import wide_dtype
from jaxkern._weights.projection import Projection, finish, product_dtype, weights_of
from jaxkern._weights.weight import QuantizedWeight, Weight

type Unpack = Callable[[QuantizedWeight, DTypeLike], jax.Array]
type Multiply = Callable[[jax.Array, Projection, Weight], jax.Array]

_WIDE_ROWS = 16


def dequantize(weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    return weight.dequantize().astype(dtype)


def _times(x: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    precision = "highest" if x.dtype == wide_dtype(x.dtype) else "default"
    return jnp.einsum("...k,nk->...n", x, matrix, precision=precision, preferred_element_type=dtype)


@jax.custom_jvp
def _widening(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """A float32 product of bfloat16 factors, whose derivatives are bfloat16 products.

    JAX's own rule would multiply by the float32 cotangent, at half the tensor cores' rate or less.
    """
    return _times(x, matrix, jnp.float32)


@functools.partial(_widening.defjvp, symbolic_zeros=True)
@promotion.standard
def _(primals: tuple, tangents: tuple) -> tuple:
    (x, matrix), (dx, dmatrix) = primals, tangents
    pairs = [pair for pair in ((dx, matrix), (x, dmatrix)) if not any(isinstance(a, SymbolicZero) for a in pair)]
    terms = [_times(a, b, x.dtype).astype(jnp.float32) for a, b in pairs]
    return _widening(x, matrix), functools.reduce(jnp.add, terms)


def times(x: jax.Array, matrix: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x @ matrix.T` in `dtype`, for factors of one dtype. float16 lacks the range to hold a float32 cotangent."""
    return _widening(x, matrix) if (x.dtype, dtype) == (jnp.bfloat16, jnp.float32) else _times(x, matrix, dtype)


def _stored_dtype(projection: Projection, x: jax.Array) -> DTypeLike:
    """That in which XLA writes a projection's products out, for its epilogue to read.

    With many rows that traffic counts, so a bfloat16 result is made from bfloat16 products. The gates' epilogues would
    magnify the rounding, and a float16 product could overflow where the result does not.
    """
    is_gate = projection.epilogue in ("sigmoid", "decay_gate")
    narrow = len(x) > _WIDE_ROWS and x.dtype == projection.dtype == jnp.bfloat16 and not is_gate
    return x.dtype if narrow else product_dtype(projection, x.dtype)


def multiply(
    x: jax.Array, projection: Projection, weight: Weight, unpack: Unpack = dequantize, *, apart: bool = True
) -> jax.Array:
    """`x @ weight.T`, for one of a projection's weights."""
    matrix = unpack(weight, x.dtype) if isinstance(weight, QuantizedWeight) else weight.astype(x.dtype)
    # XLA merges products that share an operand, and the merged one may round differently. One barrier for both factors
    # keeps them `apart`. With one for each, XLA still fuses nothing into the product.
    x, matrix = lax.optimization_barrier((x, matrix)) if apart else map(lax.optimization_barrier, (x, matrix))
    return times(x, matrix, _stored_dtype(projection, x))


def _keeping_no_copy(x: jax.Array, projection: Projection, weight: Weight) -> jax.Array:
    """`multiply`, whose gradient converts the weight again instead of keeping it until the backward pass."""
    product = lambda x, weight: multiply(x, projection, weight)
    is_ready = not isinstance(weight, QuantizedWeight) and weight.dtype == x.dtype
    return (product if is_ready else jax.checkpoint(product))(x, weight)


def project(x: jax.Array, projections: Sequence[Projection], multiply: Multiply = _keeping_no_copy) -> list[jax.Array]:
    """All results of all projections of `x [M, K]`."""
    return [y for p in projections for y in epilogue(p, [multiply(x, p, w) for w in weights_of(p)], x.dtype)]


def epilogue(projection: Projection, products: Sequence[jax.Array], x_dtype: DTypeLike) -> list[jax.Array]:
    """A projection's results from its products."""
    widen = lambda arrays: [array.astype(wide_dtype(x_dtype)) for array in arrays]
    is_bare = projection.up is None and projection.epilogue is None
    results = products if is_bare else finish(projection.epilogue, widen(products), widen(projection.operands))
    return [result.astype(projection.dtype) for result in results]
