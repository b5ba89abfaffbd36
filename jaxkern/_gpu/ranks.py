"""A step of a top-k search along the rows of a float32 matrix of `fragments`."""

import struct

import jax
import jax.numpy as jnp
from jaxlib.mlir.dialects import arith

from jaxkern._gpu import ptx
from jaxkern._gpu.fragments import MATRIX, ROW
from jaxkern._gpu.ptx import Fragments


def _literal(x: float) -> str:
    return "0f" + struct.pack(">f", x).hex()


def _strike(count: int) -> str:
    """PTX for a thread's `count` values of one row, in place. Then come the column found, the target and its own first.

    Selections and comparisons share one half-rate unit. Predicated arithmetic runs on another, idle one, and
    reading its own result keeps the compiler from turning it back into a selection.
    """
    found, target, own = (f"${n}" for n in (count, 2 * count + 1, 2 * count + 2))
    columns = [(f"${n}", _literal(n // 2 * 8 + n % 2)) for n in range(count)]
    lines = [f"{{ .reg .pred p; .reg .f32 c, t; mov.f32 c, {_literal(4 * count)};"]
    lines += [f"setp.eq.ftz.f32 p, {x}, {target}; @p fma.rn.f32 c, c, 0.0, {column};" for x, column in columns[::-1]]
    lines += [f"add.f32 c, c, {own};"]
    lines += [f"shfl.sync.bfly.b32 t, c, {bit}, 31, -1; min.f32 c, c, t;" for bit in (1, 2)]
    lines += [f"sub.f32 t, c, {own};"]
    lines += [f"setp.eq.f32 p, t, {column}; @p add.f32 {x}, {x}, {_literal(-jnp.inf)};" for x, column in columns]
    return "\n".join([*lines, f"mov.f32 {found}, c; }}"])


def strike_first(values: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`values` with −inf in each row's first column that equals its target; and that column, or else the width."""
    tile = ptx.array_type(values.shape, values.dtype, MATRIX)
    vector = ptx.array_type(targets.shape, targets.dtype, ROW)

    def body(values: Fragments, targets: Fragments) -> list[Fragments]:
        words, columns = ptx.words(values), []
        own = arith.uitofp(ptx.f32(), ptx.raw((ptx.warp_and_lane()[1] & 3) * 2))
        for half, target in enumerate(ptx.words(targets)):
            places = [n for n in range(len(words)) if n // 2 % 2 == half]
            inputs = [*(words[n] for n in places), target, own]
            *struck, column = ptx.asm(
                _strike(len(places)), inputs, [ptx.f32()] * (len(places) + 1), in_place=len(places)
            )
            columns.append(column)
            for n, word in zip(places, struck, strict=True):
                words[n] = word
        return [ptx.from_words(words, tile), ptx.from_words(columns, vector)]

    struck, columns = ptx.inline(body, (values, MATRIX), (targets, ROW), returns=[tile, vector])
    return struck, columns.astype(jnp.int32)
