"""Steps that the 32 threads of a warp take together, on the values of `lanes`: shuffles, votes and `mma.sync`.

Some give a scalar, which can steer a branch or a loop. Warps with different scalars must not meet at a barrier in it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith

from jaxkern._gpu import instructions, lanes, ptx
from jaxkern._gpu.ptx import Register


def shuffle_xor(x: jax.Array, distance: int) -> jax.Array:
    """The value that thread `i ^ distance` holds."""
    return lanes.elementwise(lambda value: instructions.shuffle("bfly", value, distance), x.dtype, x)


def sums(x: jax.Array, width: int = lanes.WARP) -> jax.Array:
    """The sum over each run of `width` threads, a power of two, in all of them."""
    for level in range(width.bit_length() - 1):
        x += shuffle_xor(x, 1 << level)
    return x


def from_lane(x: jax.Array, lane: jax.Array | int, width: int = lanes.WARP) -> jax.Array:
    """The value that the named thread of the same run of `width` holds: thread `i - i % width + lane`."""
    if isinstance(lane, int):
        return lanes.elementwise(lambda value: instructions.shuffle("idx", value, lane, width), x.dtype, x)
    return lanes.elementwise(functools.partial(instructions.shuffle, "idx", width=width), x.dtype, x, lane)


def held(word: int) -> jax.Array:
    """A constant that stays in a register. One that ptxas knows to be alike in all threads is moved for every use."""
    thread = lanes.thread_ids().astype(jnp.uint32)
    return shuffle_xor(thread + np.uint32(word), 1) - (thread ^ 1)


def _scalar(text: str, x: jax.Array, layout: Any = None) -> jax.Array:
    """What PTX makes of one word in each thread. A thread with several gives their bitwise or."""
    body = lambda x: ptx.scalar(*ptx.asm(text, [functools.reduce(arith.ori, ptx.words(x))], [ptx.i32()]), signed=True)
    result = ptx.array_type((), jnp.int32, ptx.SCALAR)
    return ptx.inline(body, (x.astype(jnp.int32), layout or lanes.layout(x.shape)), returns=result)


def any_of(flags: jax.Array, layout: Any = None) -> jax.Array:
    """Whether any thread holds a flag that is set, as a scalar. The flags may have a `layout` of their own."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.any.pred p, p, -1; selp.b32 $0, 1, 0, p; }"
    return _scalar(text, flags, layout) != 0


def total(x: jax.Array) -> jax.Array:
    """The sum of int32 values, as a scalar."""
    return _scalar("redux.sync.add.s32 $0, $1, -1;", x)


def least(x: jax.Array) -> jax.Array:
    """The smallest of int32 values, as a scalar."""
    return _scalar("redux.sync.min.s32 $0, $1, -1;", x)


def running_total(x: jax.Array) -> jax.Array:
    """The sum of int32 values over each thread and those before it."""

    def scan(value: Register) -> Register:
        for bit in range(5):
            below = f".reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $1, {1 << bit}, 0, -1; selp.b32 t, t, 0, p;"
            (value,) = ptx.asm(f"{{ {below} add.s32 $0, $1, t; }}", [value], [ptx.i32()])
        return value

    return lanes.elementwise(scan, jnp.int32, x)


def mma(acc: jax.Array, top: jax.Array, bottom: jax.Array, x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`acc + W·Xᵀ` in each warp on its own, for W `[16, 32]` and X `[8, 32]`. All are `[128, 4]`.

    Thread `4g + t` of the warp holds columns `8t` to `8t + 7` of W's row `g` (`top`), of its row
    `g + 8` (`bottom`) and of X's row `g`. Its `acc` is rows `g`, `g + 8` by columns `2t`, `2t + 1`.
    """

    def emit(sums: list, a0: list, a1: list, b: list) -> list:
        # The instruction numbers the columns differently, but alike in both operands, so the sum is the same.
        for i in (0, 2):
            sums = instructions.mma(sums, [a0[i], a1[i], a0[i + 1], a1[i + 1]], b[i : i + 2], dtype)
        return [sums]

    return lanes.inline(emit, [acc, top, bottom, x], [(jnp.float32, 4)])[0]


def synchronize() -> None:
    """The warp's accesses to shared memory so far come before its later ones."""
    ptx.statement("bar.warp.sync -1;")
