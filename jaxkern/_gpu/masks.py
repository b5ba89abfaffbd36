"""Masks on a float32 matrix of `fragments` that depend on each element's row `i` and column `j`.

Written with iotas, the compiler would hoist all of a thread's indices out of the kernel's loop and spill them. Here
each mask is a comparison of one register with a constant.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import ptx
from jaxkern._gpu.fragments import MATRIX, per_row, zeros
from jaxkern._gpu.ptx import Fragments


def select(relation: str, offset: Any, x: jax.Array, otherwise: jax.Array) -> jax.Array:
    """`x` where `i − j` is at least (`"ge"`) or equal to (`"eq"`) `offset`."""
    result = ptx.array_type(x.shape, jnp.float32, MATRIX)
    bounds = [column + pair - half for column in range(0, x.shape[1], 8) for half in (0, 8) for pair in (0, 1)]

    def body(offset: Fragments, x: Fragments, otherwise: Fragments) -> Fragments:
        warp, lane = ptx.warp_and_lane()
        i, j = warp * 16 + (lane >> 2), (lane & 3) * 2
        distance, words = ptx.raw(i - j - ptx.scalar(ptx.raw(offset))), []
        for bound, a, b in zip(bounds, ptx.words(x), ptx.words(otherwise), strict=True):
            text = f"{{ .reg .pred p; setp.{relation}.s32 p, $3, {bound}; selp.f32 $0, $1, $2, p; }}"
            words += ptx.asm(text, [a, b, distance], [ptx.f32()])
        return ptx.from_words(words, result)

    return ptx.inline(body, (jnp.int32(offset), ptx.SCALAR), (x, MATRIX), (otherwise, MATRIX), returns=result)


def lower(x: jax.Array, *, strict: Any = False) -> jax.Array:
    """The lower triangle, without the diagonal if `strict`."""
    return select("ge", strict, x, zeros(*x.shape))


def diagonal(x: jax.Array) -> jax.Array:
    """The diagonal, as a value for each row."""
    return select("eq", 0, x, zeros(*x.shape)).sum(1)


def keep_columns(values: jax.Array, first: jax.Array | None, end: jax.Array, fill: float) -> jax.Array:
    """`fill` outside each row's columns `[first, end)`."""
    # Each 8 columns lie alike in a thread. Moving the first 8 to the bounds leaves constants, which take no registers.
    column = plgpu.broadcasted_iota(jnp.int32, (len(values), 8), 1, layout=MATRIX)

    def before(bound: jax.Array) -> jax.Array:
        left = per_row(bound, column) - column
        return jnp.concatenate([left > start for start in range(0, values.shape[1], 8)], axis=1)

    return jnp.where(before(end) if first is None else before(end) & ~before(first), values, fill)
