"""What `fused_projections` does to `x` before it multiplies: an RMS norm, a gate, or both."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common.floats import widened


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prologue:
    """`x·rsqrt(mean(x²) + eps)·norm·sigmoid(gate)`, for `norm [K]` and `gate [..., K]`. None leaves a step out."""

    norm: Any = None
    gate: Any = None
    eps: float = dataclasses.field(default=0.0, metadata={"static": True})

    def __bool__(self) -> bool:
        return self.norm is not None or self.gate is not None

    def apply(self, x: jax.Array) -> jax.Array:
        """In XLA, and in at least float32 until the result is rounded to the dtype of `x`."""
        if not self:
            return x
        y = widened(x)
        if self.norm is not None:
            y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.eps)
            y = y * lax.broadcast_to_rank(self.norm, y.ndim).astype(y.dtype)
        if self.gate is not None:
            y = y * jax.nn.sigmoid(self.gate.astype(y.dtype))
        return y.astype(x.dtype)

    def vjp(self, x: jax.Array) -> tuple[jax.Array, Callable[[jax.Array], tuple]]:
        """`apply(x)`, and the function from its cotangent to those of `x` and of the prologue."""
        changed, pull_back = jax.vjp(lambda x, own: own.apply(x), x, self)
        # XLA makes a norm in one launch, but in three if it sees that the gradient has the same mean square.
        return changed if self.norm is None else self.apply(lax.optimization_barrier((x, self.norm))[0]), pull_back
