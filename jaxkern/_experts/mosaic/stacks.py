"""A stack of experts as the kernels address it: one tall matrix."""

import dataclasses
from typing import Any

import jax

from jaxkern._weights.weight import QuantizedWeight, Weight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """`[E, N, K]` as `[E·N, K]`, which copies nothing since N is whole tiles. In a kernel, its leaves are refs."""

    matrix: Any  # A `Weight`.
    experts: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, w: Weight) -> "Stack":
        return cls(jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), w), w.shape[0])

    @property
    def is_packed(self) -> bool:
        return isinstance(self.matrix, QuantizedWeight)

    @property
    def rows(self) -> int:
        """Of one expert."""
        return self.matrix.shape[0] // self.experts

    @property
    def columns(self) -> int:
        return self.matrix.shape[1]
