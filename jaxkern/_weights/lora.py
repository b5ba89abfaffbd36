"""A low-rank adapter over a weight, and which leaves of a model an optimiser may change."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._common import checks, promotion, pytrees
from jaxkern._weights.weight import QuantizedWeight, Weight, index_leading, row_indices


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False)
class LoraWeight:
    """`base + b @ a`, as a pytree. The sum is never formed, so a packed base stays packed.

    There is no `alpha`: fold any factor into `b`.

    Attributes:
        base: `[..., N, K]`, a `QuantizedWeight` or a dense array.
        a: `[..., r, K]`.
        b: `[..., N, r]`.
    """

    base: Weight
    a: jax.Array
    b: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., N, K)`."""
        return self.base.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @promotion.standard
    def dequantize(self) -> jax.Array:
        """float32 `[..., N, K]`: the base's values with the adapter merged in."""
        a, b = (x.astype(jnp.float32) for x in self.checked_factors("the weight"))
        base = self.base.dequantize() if isinstance(self.base, QuantizedWeight) else jnp.asarray(self.base, jnp.float32)
        return base + jnp.matmul(b, a, precision="highest")

    @promotion.standard
    def take(self, rows: ArrayLike) -> jax.Array:
        """Only these rows: float32 `[..., *rows.shape, K]`. A row outside `[0, N)` gives zeros."""
        (a, b), wanted = self.checked_factors("the weight"), row_indices(rows)
        flat = wanted.reshape(-1)

        def pick(x: jax.Array) -> jax.Array:
            picked = jnp.asarray(x).at[..., flat, :].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return picked.astype(jnp.float32)

        base = self.base.take(flat) if isinstance(self.base, QuantizedWeight) else pick(self.base)
        values = base + jnp.matmul(pick(b), a.astype(jnp.float32), precision="highest")
        return values.reshape(*self.shape[:-2], *wanted.shape, self.shape[-1])

    def __getitem__(self, index: Any) -> Self:
        """Indexes the leading axes, with integers, slices or integer arrays."""
        self.checked_factors("the weight")
        return index_leading(self, self.shape, index)

    def checked_factors(self, name: str) -> tuple[jax.Array, jax.Array]:
        """`a` and `b`, once they are known to fit the base. Errors call the weight `name`."""
        if not isinstance(self.base, QuantizedWeight | jax.Array | np.ndarray):
            raise TypeError(f"{name}.base is {type(self.base).__name__}; it should be a QuantizedWeight or an array")
        shapes = checks.Shapes()
        shapes.match(f"{name}.base", self.base.shape, "*B N K")
        a = shapes.floats(f"{name}.a", self.a, "*B r K")
        if shapes["r"] == 0:
            raise ValueError(f"{name}.a has shape {a.shape}; its rank r should be at least 1")
        return a, shapes.floats(f"{name}.b", self.b, "*B N r")


type AnyWeight = Weight | LoraWeight


def trainable[T](tree: T) -> T:
    """The same tree of bools: False for every leaf of a `QuantizedWeight`, and True for all others.

    A quantised weight has no gradient, but its scales are floats, which weight decay would shrink.
    """
    is_frozen = lambda node: isinstance(node, QuantizedWeight)
    mark = lambda node: jax.tree.map(lambda _: not is_frozen(node), node)
    return jax.tree.map(mark, tree, is_leaf=is_frozen)
