"""Softmax over tiles of scores in a warpgroup's registers, forward and backward. Exponents are kept in base 2."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._common.floats import LOG2_E
from jaxkern._flash.scale import Scale
from jaxkern._gpu.fragments import per_row, zeros

# Where a row's maximum starts. It is finite so that a row of masked scores gives exp2(−inf), not exp2(NaN).
FLOOR = -1e30


@dataclasses.dataclass(frozen=True)
class Logits:
    """Turns `q·k` into a logit: `scale·x`, or `cap·tanh(scale·x / cap)`. The scale has to be positive.

    The last factor is left to the exponent's multiply-add: a logit in base 2 is `gain · squash(x)`.
    """

    scale: Scale  # An array is a scalar that the kernel has read.
    cap: float | None = None

    @property
    def gain(self) -> Any:
        """Of the scale's type, or a float with a cap."""
        return (self.scale if self.cap is None else self.cap) * LOG2_E

    def squash(self, products: jax.Array) -> jax.Array:
        return products if self.cap is None else jnp.tanh(products * (self.scale / self.cap))

    def pull_back(self, gradient: jax.Array, squashed: jax.Array) -> jax.Array:
        """From a logit's gradient to that of `scale·x`."""
        return gradient if self.cap is None else gradient * (1 - squashed * squashed)


class Softmax(NamedTuple):
    """Per row, the largest logit so far and the sum of `exp2(logit − peak)`."""

    peak: jax.Array
    total: jax.Array

    @staticmethod
    def empty(rows: int) -> "Softmax":
        return Softmax(zeros(rows) + FLOOR, zeros(rows))

    @staticmethod
    def of(logits: jax.Array) -> "Softmax":
        """After one natural logit a row, such as a sink."""
        peak = jnp.maximum(logits * LOG2_E, FLOOR)
        return Softmax(peak, jnp.exp2(logits * LOG2_E - peak))

    def update(self, scores: jax.Array, gain: Scale) -> tuple["Softmax", jax.Array, jax.Array]:
        """Takes in `gain·scores`. Also returns their weights, and the factor by which earlier weights shrink."""
        peak = jnp.maximum(self.peak, scores.max(axis=1) * gain)
        shrink = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * gain - per_row(peak, scores))
        return Softmax(peak, self.total * shrink + weights.sum(axis=1)), weights, shrink

    def normalize(self, weighted: jax.Array) -> jax.Array:
        return weighted * per_row(jnp.where(self.total == 0, 0.0, 1 / self.total), weighted)

    def lse(self) -> jax.Array:
        """The natural log of the sum; −inf for a row that saw nothing."""
        return self.peak / LOG2_E + jnp.log(self.total)
