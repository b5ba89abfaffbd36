"""The few-row kernel's prologue: x passes through shared memory, and is normalised or gated on its way in.

    staged = x ⊙ norm ⊙ sigmoid(gate), rounded to 16 bits        y = (W·staged)·rsqrt(mean(x²) + eps)

In a turn, each thread makes 8 adjacent columns of every row, and its warp then reads its 256 as the tensor cores want
them. Done on those operands instead, the work would be repeated by eight lanes. The root is left to the epilogue, so
no load of a weight waits for a pass over x, and no warp for another. The squares are summed as the products are, in an
order that depends on K alone.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import lane_floats, lanes, smem, warps
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import BLOCK, STEP, STEPS
from jaxkern._weights.mosaic.plan import SPAN
from jaxkern._weights.prologue import Prologue

MAX_ROWS = 4  # Every block repeats the prologue, so with more rows a launch of its own takes fewer instructions.
PIECE = 4 * lanes.THREADS  # The words that a warpgroup moves with one instruction.
X_PITCH = PIECE + STEP // 2  # It puts adjacent rows of x in different banks.
_OWN = SPAN // lanes.THREADS  # A thread's columns in a turn.


def obstacle(x: jax.Array, prologue: Prologue, config: ProjectionConfig) -> str | None:
    """Why the kernel does not apply it."""
    if config.prologue is False:
        return "the config has prologue=False"
    if len(x) > MAX_ROWS:
        return f"the kernel applies it to at most {MAX_ROWS} rows"
    if prologue.norm is not None and x.dtype != jnp.bfloat16:
        return "the kernel divides by the root last, which float16 lacks the range for"
    return None


def _pieces(array: Any) -> int:
    """How many loads of 16 bytes hold a thread's columns of a row."""
    return 0 if array is None else _OWN * array.dtype.itemsize // 16


def factor_pieces(rows: int, prologue: Prologue) -> int:
    """How many `sources` there are besides those of x."""
    return _pieces(prologue.norm) + rows * _pieces(prologue.gate)


@dataclasses.dataclass(frozen=True)
class Stage:
    """A warpgroup's view of the references. Row `r` of a turn is staged from word `r·X_PITCH` of `scratch`."""

    x: Any
    prologue: Prologue
    scratch: Any

    def no_squares(self) -> list[jax.Array]:
        """A thread's sum for each row, before the first turn."""
        return [] if self.prologue.norm is None else [lanes.full(0, jnp.float32)] * self.x.shape[0]

    def sources(self, turn: jax.Array | int) -> tuple[list[tuple[Any, lanes.Index]], jax.Array]:
        """The pieces of 16 bytes that a thread needs, those of x first, and whether its columns exist."""
        (rows, columns), norm, gate = self.x.shape, self.prologue.norm, self.prologue.gate
        column, numbers = turn * SPAN + lanes.thread_ids() * _OWN, [lanes.full(r, jnp.int32) for r in range(rows)]
        starts = lambda ref: [piece * 16 // ref.dtype.itemsize for piece in range(_pieces(ref))]
        found = [(self.x, (row, column, 0)) for row in numbers]
        found += [(norm, (column, numbers[0], start)) for start in starts(norm)]
        found += [(gate, (row, column, start)) for row in numbers for start in starts(gate)]
        return found, column < columns

    def write(self, pieces: Sequence[jax.Array], squares: Sequence[jax.Array]) -> list[jax.Array]:
        """Stages a turn from its `sources`, which are zero past the last column. Returns `squares` with the turn's."""
        norm, gate, rest, sums = self.prologue.norm, self.prologue.gate, iter(pieces), list(squares)

        def take(ref: Any) -> list[jax.Array]:
            return lane_floats.widen(
                [word for _ in range(_pieces(ref)) for word in lanes.columns(next(rest))], ref.dtype
            )

        xs = [take(self.x) for _ in range(self.x.shape[0])]
        weights = [] if norm is None else take(norm)
        for row, x in enumerate(xs):
            if norm is not None:
                sums[row] = functools.reduce(lambda total, a: lanes.fused_multiply_add(a, a, total), x, sums[row])
                x = [a * weight for a, weight in zip(x, weights, strict=True)]
            if gate is not None:
                x = [a * jax.nn.sigmoid(logit) for a, logit in zip(x, take(gate), strict=True)]
            words = [lanes.pack(a, b, self.x.dtype) for a, b in zip(x[::2], x[1::2], strict=True)]
            self.scratch[pl.ds(row * X_PITCH, PIECE)] = lanes.stack(words).reshape(-1)
        warps.synchronize()
        return sums

    def read(self, x_rows: Sequence[jax.Array]) -> list[list[jax.Array]]:
        """The warp's operand for each step and panel. A panel is given as the row that each thread reads."""
        warp, lane = lanes.warp_and_lane()
        starts = [
            smem.address(self.scratch) + row * (4 * X_PITCH) + warp * (2 * BLOCK) + (lane & 3) * 16 for row in x_rows
        ]
        return [[smem.load(self.scratch, (start, 2 * s * STEP), 16) for start in starts] for s in range(STEPS)]


def as_accumulators(squares: Sequence[jax.Array]) -> list[jax.Array]:
    """The warp's sums, laid out as an accumulator of `warps.mma` in which every output holds its row's; or none."""
    if not squares:
        return []
    quad, halves = lanes.thread_ids() & 3, [lanes.full(0, jnp.float32)] * 2
    for row, total in enumerate(squares):
        halves[row % 2] = jnp.where(quad == row // 2, warps.sums(total), halves[row % 2])
    return [lanes.stack(halves * 2)]


def inverse_root(total: jax.Array, columns: int, eps: float) -> jax.Array:
    return lax.rsqrt(total * (1 / columns) + eps)
