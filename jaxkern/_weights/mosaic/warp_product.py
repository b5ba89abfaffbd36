"""The steps of a product with few rows: each warp multiplies blocks of 16 × 256 weights, and the warps are added up."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import cp_async, lanes, warps
from jaxkern._weights.formats.base import Cursor, Format
from jaxkern._weights.formats.layout import PAIRS, STEP, STEPS, TILE
from jaxkern._weights.weight import Weight, stored

SHARE = 4 * lanes.THREADS  # The floats in a warpgroup's accumulator.


def accumulate(
    accs: Sequence[jax.Array],
    blocks: Sequence[tuple[Weight, Cursor]],
    x_ref: Any,
    x_rows: Sequence[jax.Array],
    *,
    eager: bool = False,
) -> list[jax.Array]:
    """Adds each weight's block times each panel of x to an accumulator, weight by weight.

    The cursors differ only in their tiles. A panel is given as the row that each thread reads.
    `eager` starts every load before any arithmetic. Left to itself, ptxas saves registers by starting some late.
    """
    fetched, at = fetch(blocks), blocks[0][1]
    column = at.column
    xs = [[lanes.load(x_ref, (row, column, s * STEP), 16, at.has_step(s)) for row in x_rows] for s in range(STEPS)]
    if eager:
        cp_async.hold_order()
    return multiply(*fetched, accs, xs, x_ref.dtype)


def fetch(blocks: Sequence[tuple[Weight, Cursor]]) -> tuple[tuple[Format, ...], list[Any]]:
    """Starts the loads of each weight's block. Returns the formats, and what each will unpack."""
    formats = [stored(weight) for weight, _ in blocks]
    held = [codec.fetch(refs, at) for (codec, refs), (_, at) in zip(formats, blocks, strict=True)]
    return tuple(codec for codec, _ in formats), held


# A kernel repeats this long step. Later calls copy its equations, which is far quicker than tracing it again.
@functools.partial(jax.jit, static_argnames=("codecs", "dtype", "shrunk"), inline=jax.Inline.JAX_EARLY)
def multiply(
    codecs: tuple[Any, ...],
    held: Sequence[Any],
    accs: Sequence[jax.Array],
    xs: Sequence,
    dtype: Any,
    shrunk: bool = False,
) -> list[jax.Array]:
    """The arithmetic of `accumulate`, given each step's operand for each panel. `shrunk` picks `unpack_shrunk`."""
    unpackers = [codec.unpack_shrunk if shrunk else codec.unpack for codec in codecs]
    for x, *weights in zip(xs, *(unpack(own, dtype) for unpack, own in zip(unpackers, held, strict=True)), strict=True):
        operands = zip(accs, itertools.product(weights, x), strict=True)
        accs = [warps.mma(acc, top, bottom, panel, dtype) for acc, ((top, bottom), panel) in operands]
    return list(accs)


def total(shares: Any) -> jax.Array:
    """Adds up every warp's share of one accumulator, from a shared `[warpgroups, SHARE]`, in a fixed order."""

    def of_warp(warp: int) -> jax.Array:
        parts = (shares.at[group, pl.ds(warp * lanes.THREADS, lanes.THREADS)] for group in range(shares.shape[0]))
        return functools.reduce(jnp.add, (plgpu.load(part, layout=lanes.layout(part.shape)) for part in parts))

    return functools.reduce(jnp.add, map(of_warp, range(lanes.WARPS)))


def place_of_total(first_row: Any, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The row of x and the row of the weight for which `total` gives each thread the sum."""
    thread = lanes.thread_ids()
    return first_row + (thread >> 1 & 6) + (thread & 1), tile * TILE + (thread >> 4) + (thread >> 1 & 1) * PAIRS
