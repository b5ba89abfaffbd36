"""Scales for groups of 16 or 32 columns, which the four threads of a row pair (a quad) work out between them.

They are stored as `[tiles, blocks, 8, (thread, group, row of the pair)]`, with zeros to fill the last block. A thread
loads its quarter, turns it into 16-bit terms, and passes those to the others by shuffles. With groups of 32, thread `t`
has steps `2t` and `2t + 1`. With groups of 16, it has half `t // 2` of the four steps from `4·(t % 2)`, so that the
two threads that need a half are the two that hold it.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes, warps
from jaxkern._weights.formats import base, layout
from jaxkern._weights.formats.base import Cursor

_QUAD = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quarter:
    """A thread's quarter of a block's scales."""

    words: list[jax.Array]
    for_wgmma: bool = dataclasses.field(metadata={"static": True})


def store(scales: jax.Array, group: int) -> jax.Array:
    """`[N, groups]` to the stored form."""
    scales = jnp.pad(scales, ((0, 0), (0, -scales.shape[1] % (layout.BLOCK // group))))
    by_half = jnp.swapaxes(scales.reshape(len(scales), -1, layout.STEPS, layout.STEP // group), 2, 3)
    paired = jnp.moveaxis(layout.to_pairs(by_half), 3, 5)
    return paired.reshape(*paired.shape[:3], -1)


def restore(stored: jax.Array) -> jax.Array:
    """The inverse of `store`, with the fill still on."""
    halves = stored.shape[-1] // (2 * layout.STEPS)
    scales = layout.from_pairs(jnp.swapaxes(stored.reshape(*stored.shape[:3], halves, layout.STEPS, 2), 3, 5))
    return scales.reshape(len(scales), math.prod(scales.shape[1:]))


def fetch(ref: Any, at: Cursor) -> Quarter:
    """In a kernel: each thread's quarter, or zeros past the last column."""
    count = ref.shape[-1] // _QUAD
    index = at.tile, (at.block * lanes.WARP + at.lane) * count, 0
    return Quarter(lane_floats.load_words(ref, index, count, at.has_step(0)), at.for_wgmma)


def share(own: Sequence[Sequence[jax.Array]], for_wgmma: bool) -> Iterator[list[jax.Array]]:
    """From the terms of a thread's own two or four groups, those that it needs for each step."""

    def term_of(step: int, term: jax.Array) -> jax.Array:
        holder = step // len(own)
        if len(own) * _QUAD == layout.STEPS:
            return warps.from_lane(term, holder, 4)
        if not for_wgmma:
            return warps.from_lane(term, holder, 2)
        first, second = (warps.from_lane(term, 2 * half + holder, 4) for half in range(2))
        return lanes.stack([first, first, second, second])

    return ([term_of(step, term) for term in own[step % len(own)]] for step in range(layout.STEPS))


def narrow(values: Sequence[jax.Array], dtype: DTypeLike, gains: base.Gains = None) -> list[jax.Array]:
    """A quarter's float32 values as one word for each group, with the pair's first row in its low half."""
    values = base.gained(values, gains)
    return [lanes.pack(top, bottom, dtype) for top, bottom in zip(values[::2], values[1::2], strict=True)]
