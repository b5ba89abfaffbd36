"""The static options of `qk_norm_rope`, which both of its forms take."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Options:
    interleaved: bool
    eps: float
    mrope_section: tuple[int, ...] | None
    attention_factor: float


def mrope_position(section: tuple[int, ...], pair: jax.Array, positions: Any) -> jax.Array:
    """Which of three `positions` turns a rotary pair. The axes take turns, and the first takes all that are left."""
    turn, position = jax.lax.rem(pair, jnp.int32(3)), positions[0]
    for axis in (1, 2):
        position = jnp.where((turn == axis) & (pair < 3 * section[axis]), positions[axis], position)
    return position
