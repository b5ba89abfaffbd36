"""The consumers of a backward kernel that keeps a tile of keys and streams their queries past, 64 at a time.

    Pᵀ = exp(logits(K Qᵀ) − lse)      dSᵀ = Pᵀ ⊙ (V dOᵀ − delta)
    dV += Pᵀ dO      dK += scale · dSᵀ Q      dQ = scale · dS K

Keys are the rows of the first four products, so Pᵀ and dSᵀ feed dV and dK from registers. A consumer's registers hold
those two for 64 keys and 128 columns: two consumers split the keys up to head size 128, and the columns at 256.
dQ sums over both consumers' keys, so dSᵀ also goes to shared memory, and each takes half of dQ's columns. It does so
a step late, which leaves the two free to run half a step apart, one's softmax beside the other's products.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.roles import WARPGROUP_ROWS
from jaxkern._attention.softmax import LOG2_E, Logits, per_column, zeros
from jaxkern._hopper import async_mma
from jaxkern._hopper.launch import Refs
from jaxkern._hopper.ring import Ring
from jaxkern._hopper.rows import MATRIX

STEP_ROWS = PANEL = 64
MAX_WIDTH = 128


class Queries(NamedTuple):
    """What the backward needs of each query row."""

    q: Any
    d_out: Any
    lse: Any  # In base 2.
    delta: Any  # Σ out·d_out − d_lse.

    @staticmethod
    def of(q: jax.Array, out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array) -> "Queries":
        delta = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1) - d_lse
        empty = lse == -jnp.inf
        return Queries(q, d_out, jnp.where(empty, 0, lse * LOG2_E), jnp.where(empty, 0, delta))


@dataclasses.dataclass(frozen=True)
class KeyTile:
    """A block's keys, and how its consumers share them."""

    keys: int
    dim: int

    @staticmethod
    def widest(dim: int) -> "KeyTile":
        return KeyTile(2 * WARPGROUP_ROWS if dim <= MAX_WIDTH else WARPGROUP_ROWS, dim)

    @staticmethod
    def dividing(keys: int, dim: int) -> "KeyTile":
        """The widest that divides a multiple of 64 keys."""
        return KeyTile(math.gcd(keys, KeyTile.widest(dim).keys), dim)

    @property
    def width(self) -> int:
        return min(self.dim, MAX_WIDTH)

    @property
    def consumers(self) -> int:
        return self.keys // WARPGROUP_ROWS * (self.dim // self.width)

    @property
    def slots(self) -> int:
        """Steps of queries that shared memory has room for."""
        return 3 if self.dim <= MAX_WIDTH else 2

    def share(self, warpgroup: jax.Array) -> tuple[Any, Any]:
        """A consumer's first key and first column."""
        if self.dim > self.width:
            return 0, pl.multiple_of(warpgroup * self.width, self.width)
        return pl.multiple_of(warpgroup * WARPGROUP_ROWS, WARPGROUP_ROWS), 0

    def scratch(self, dtype: Any, *, key_arrivals: int, query_arrivals: int) -> dict[str, Any]:
        """The producer fills `k_tile` and `v_tile`, which arrive on `keys_ready`, and then the ring `steps`."""
        tile = lambda *shape: plgpu.SMEM(shape, dtype, transforms=async_mma.SWIZZLED)
        rows, values = tile(self.slots, STEP_ROWS, self.dim), plgpu.SMEM((self.slots, STEP_ROWS), jnp.float32)
        both = self.consumers
        return {
            "k_tile": tile(self.keys, self.dim),
            "v_tile": tile(self.keys, self.dim),
            "d_scores": Ring.allocate(tile(2, self.keys, STEP_ROWS), 2, copies=both, consumers=both),
            "steps": Ring.allocate(
                Queries(rows, rows, values, values), self.slots, copies=query_arrivals, consumers=both
            ),
            "keys_ready": plgpu.Barrier(num_arrivals=key_arrivals),
        }


def accumulate(
    refs: Refs,
    tile: KeyTile,
    scale: float,
    warpgroup: jax.Array,
    steps: jax.Array,
    *,
    mask: Callable[[jax.Array, jax.Array], jax.Array],
    locate: Callable[[jax.Array], Any],
    emit: Callable[[Any, Any, jax.Array], None],
) -> tuple[jax.Array, jax.Array]:
    """A consumer's share of dK and dV, over at least one step.

    `mask(step, weights)` zeroes what is not seen. `emit(locate(step), columns, dq)` takes a panel of a step's dQ,
    without the scale.
    """
    ring, shared, dtype, gain = refs.steps, refs.d_scores, refs.k_tile.dtype, Logits(scale).gain
    first_key, first_column = tile.share(warpgroup)
    keys, columns = pl.ds(first_key, WARPGROUP_ROWS), pl.ds(first_column, tile.width)
    across = lambda ref, like: per_column(plgpu.load(ref, layout=MATRIX.reduce(0)), like)

    def share_scores(step: jax.Array, d_scores: jax.Array) -> None:
        slot = shared.reserve(step)

        @pl.when(tile.dim == tile.width or warpgroup == 0)
        def _() -> None:
            shared.buffers[slot, keys] = d_scores

        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.full.at[slot])

    def query_gradient(step: jax.Array) -> None:
        place = locate(step)
        d_scores, each = shared.buffers.at[shared.wait(step)], tile.dim // PANEL // tile.consumers

        def panel(first: Any) -> None:
            part = pl.ds(first, PANEL)
            emit(place, part, async_mma.finish(async_mma.start(d_scores, refs.k_tile.at[:, part], transpose_a=True)))

        for i in range(each):
            panel(pl.multiple_of((warpgroup * each + i) * PANEL, PANEL))
        if not each:  # One panel for two consumers, who take it in turn.
            pl.when(step & 1 == warpgroup)(lambda: panel(0))
        shared.release(step)

    def add_step(step: jax.Array, carry: tuple) -> tuple:
        slot = ring.wait(step)
        q_tile, do_tile, lse, delta = (buffer.at[slot] for buffer in ring.buffers)
        scores = async_mma.start(refs.k_tile.at[keys], q_tile, transpose_b=True)
        d_weights = async_mma.start(refs.v_tile.at[keys], do_tile, transpose_b=True)
        products = async_mma.finish(scores, later=1)
        weights = mask(step, jnp.exp2(products * gain - across(lse, products)))
        d_scores = weights * (async_mma.finish(d_weights) - across(delta, weights))
        weights, d_scores = lax.optimization_barrier((weights.astype(dtype), d_scores.astype(dtype)))
        dk = async_mma.start(d_scores, q_tile.at[:, columns], carry[0])
        dv = async_mma.start(weights, do_tile.at[:, columns], carry[1])
        share_scores(step, d_scores)
        results = async_mma.finish(dk), async_mma.finish(dv)
        ring.release(step)
        pl.when(step > 0)(lambda: query_gradient(step - 1))
        return results

    plgpu.barrier_wait(refs.keys_ready)
    dk, dv = lax.fori_loop(0, steps, add_step, (zeros(WARPGROUP_ROWS, tile.width), zeros(WARPGROUP_ROWS, tile.width)))
    query_gradient(steps - 1)
    shared.drain(steps)
    return dk * scale, dv
