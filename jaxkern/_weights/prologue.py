"""What `fused_projections` does to `x` before it multiplies: an RMS norm, a gate, or both."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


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
        y = x.astype(jnp.promote_types(x.dtype, jnp.float32))
        if self.norm is not None:
            y = y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + self.eps)
            y = y * lax.broadcast_to_rank(self.norm, y.ndim).astype(y.dtype)
        if self.gate is not None:
            y = y * jax.nn.sigmoid(self.gate.astype(y.dtype))
        return y.astype(x.dtype)
