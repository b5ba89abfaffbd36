"""Masks on a tile in registers that depend on each element's row `i` and column `j`.

Written with iotas, the compiler would hoist all 32 of a thread's indices out of the kernel's loop and spill them. Here
each mask is a comparison of one register with a constant.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu

from jaxkern._hopper import ptx, tiles
from jaxkern._hopper.ptx import Fragments


def _first_element() -> tuple[Fragments, Fragments]:
    warp, lane = ptx.warp_and_lane()
    return warp * 16 + (lane >> 2), (lane & 3) * 2


def select(relation: str, offset: Any, x: jax.Array, otherwise: jax.Array) -> jax.Array:
    """`x` where `i − j` is at least (`"ge"`) or equal to (`"eq"`) `offset`, for float32 tiles."""
    result = tiles.in_registers(jnp.float32)

    def body(offset: Fragments, x: Fragments, otherwise: Fragments) -> Fragments:
        i, j = _first_element()
        distance = ptx.raw(i - j - ptx.scalar(ptx.raw(offset)))
        bounds = [8 * group + pair - half for group in range(8) for half in (0, 8) for pair in (0, 1)]
        words = []
        for bound, a, b in zip(bounds, ptx.words(x), ptx.words(otherwise), strict=True):
            text = f"{{ .reg .pred p; setp.{relation}.s32 p, $3, {bound}; selp.f32 $0, $1, $2, p; }}"
            words += ptx.asm(text, [a, b, distance], [ptx.f32()])
        return ptx.from_words(words, result)

    return ptx.inline(body, (jnp.int32(offset), ptx.SCALAR), (x, tiles.LAYOUT), (otherwise, tiles.LAYOUT), returns=result)


def lower(x: jax.Array, *, strict: Any = False) -> jax.Array:
    """The lower triangle, without the diagonal if `strict`."""
    return select("ge", strict, x, tiles.zeros())


def diagonal(x: jax.Array) -> jax.Array:
    """The diagonal, as a row vector."""
    return select("eq", 0, x, tiles.zeros()).sum(1)


def blocks(x: jax.Array, level: int, *, off_diagonal: bool) -> jax.Array:
    """Of a 16-bit tile cut into blocks of `2 ** level ≥ 2`, those on the diagonal, or those that join them in pairs."""
    result = tiles.in_registers(x.dtype)

    def body(x: Fragments) -> Fragments:
        i, j = _first_element()
        apart, words = ptx.raw((i ^ j) >> level), []
        for n, word in enumerate(ptx.words(x)):
            wanted = ((8 * (n // 2) ^ 8 * (n % 2)) >> level) ^ off_diagonal
            if (wanted << level) & 8:  # No thread's first element has that bit.
                words.append(mgpu.c(0, ptx.i32()))
                continue
            text = f"{{ .reg .pred p; setp.eq.u32 p, $2, {wanted}; selp.b32 $0, $1, 0, p; }}"
            words += ptx.asm(text, [word, apart], [ptx.i32()])
        return ptx.from_words(words, result)

    return ptx.inline(body, (x, tiles.LAYOUT), returns=result)
