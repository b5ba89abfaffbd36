"""Matrices of 64 rows in a warpgroup's registers, as the tensor cores leave them, and the vectors along them.

Lane `l` of warp `w` holds rows `16w + l // 4 + {0, 8}` and columns `8c + 2(l % 4) + {0, 1}`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64
MATRIX = plgpu.Layout.WGMMA
ROW, COLUMN = MATRIX.reduce(1), MATRIX.reduce(0)  # A value for each row, and one for each column.


def columns_for(size: int) -> int:
    """How many columns a matrix needs to hold `size`, and to be stored by `rows.store`."""
    return -(-size // 32) * 32


def zeros(*shape: int) -> jax.Array:
    """A float32 matrix, or a value for each row."""
    return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX if len(shape) == 2 else ROW)


def numbers(first: Any = 0) -> jax.Array:
    """`first + arange(64)`, one for each row."""
    return first + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=ROW)


def per_row(x: jax.Array, like: Any) -> jax.Array:
    """The matrix whose row `i` is all `x[i]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, like.shape, [0]), MATRIX)


def per_column(x: jax.Array, like: Any) -> jax.Array:
    """The matrix whose column `j` is all `x[j]`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(x, like.shape, [1]), MATRIX)
