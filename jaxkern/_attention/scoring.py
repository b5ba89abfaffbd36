"""What turns the products `q·k` into weights, beside which keys are seen."""

from typing import NamedTuple

import jax

from jaxkern._flash.scale import Scale


class Scoring(NamedTuple):
    """For a form that sees one batch axis."""

    scale: Scale  # A number, or `[B]`. The kernels get a positive one.
    cap: float | None = None
    sinks: jax.Array | None = None  # [B, Tq, Hq], with −inf for padding.


def scaled(x: jax.Array, scale: Scale) -> jax.Array:
    """`x [B, ...]` times each row's scale."""
    return x * (scale if isinstance(scale, float) else scale.reshape(-1, *[1] * (x.ndim - 1)))
