"""Masks on a tile in registers that depend on each element's row `i` and column `j`.

Written with iotas, the compiler would hoist all 32 of a thread's indices out of the kernel's loop and spill them. Here
each mask is a comparison of one register with a constant.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._hopper import ptx, tiles
from jaxkern._hopper.ptx import Fragments


def select(relation: str, offset: Any, x: jax.Array, otherwise: jax.Array) -> jax.Array:
    """`x` where `i − j` is at least (`"ge"`) or equal to (`"eq"`) `offset`, for float32 tiles."""
    result = tiles.in_registers(jnp.float32)

    def body(offset: Fragments, x: Fragments, otherwise: Fragments) -> Fragments:
        warp, lane = ptx.warp_and_lane()
        i, j = warp * 16 + (lane >> 2), (lane & 3) * 2
        distance = ptx.raw(i - j - ptx.scalar(ptx.raw(offset)))
        bounds = [8 * group + pair - half for group in range(8) for half in (0, 8) for pair in (0, 1)]
        words = []
        for bound, a, b in zip(bounds, ptx.words(x), ptx.words(otherwise), strict=True):
            text = f"{{ .reg .pred p; setp.{relation}.s32 p, $3, {bound}; selp.f32 $0, $1, $2, p; }}"
            words += ptx.asm(text, [a, b, distance], [ptx.f32()])
        return ptx.from_words(words, result)

    return ptx.inline(
        body, (jnp.int32(offset), ptx.SCALAR), (x, tiles.LAYOUT), (otherwise, tiles.LAYOUT), returns=result
    )


def lower(x: jax.Array, *, strict: Any = False) -> jax.Array:
    """The lower triangle, without the diagonal if `strict`."""
    return select("ge", strict, x, tiles.zeros())


def diagonal(x: jax.Array) -> jax.Array:
    """The diagonal, as a row vector."""
    return select("eq", 0, x, tiles.zeros()).sum(1)
