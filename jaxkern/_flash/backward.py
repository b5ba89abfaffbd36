"""The consumers of a backward kernel that keeps a tile of keys and streams their queries past, 64 at a time.

    Pᵀ = exp(logits(K Qᵀ) − lse)      dSᵀ = Pᵀ ⊙ (V dOᵀ − delta)
    dV += Pᵀ dO      dK += scale · dSᵀ Q      dQ = scale · dS K

Keys are the rows of the first four products, so Pᵀ and dSᵀ feed dV and dK from registers. A consumer's registers hold
those two for 64 keys and 128 columns: two consumers split the keys up to head size 128, and the columns at 256.
dQ sums over both consumers' keys, so dSᵀ also goes to shared memory, and each takes half of dQ's columns. It does so
a step late, which leaves the two free to run half a step apart, one's softmax beside the other's products.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._flash.softmax import LOG2_E, Logits
from jaxkern._gpu import fragments, smem
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.roles import PingPong
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared

STEP_ROWS = PANEL = 64
MAX_WIDTH = 128
NO_TURNS = PingPong()

type Sums = tuple[jax.Array, ...]  # A consumer's share of dK and dV.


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
        return KeyTile(2 * fragments.ROWS if dim <= MAX_WIDTH else fragments.ROWS, dim)

    @staticmethod
    def dividing(keys: int, dim: int) -> "KeyTile":
        """The widest that divides a multiple of 64 keys."""
        return KeyTile(math.gcd(keys, KeyTile.widest(dim).keys), dim)

    @property
    def width(self) -> int:
        return min(self.dim, MAX_WIDTH)

    @property
    def consumers(self) -> int:
        return self.keys // fragments.ROWS * (self.dim // self.width)

    @property
    def stages(self) -> int:
        """Steps of queries that shared memory has room for beside dSᵀ."""
        return 3 if self.dim <= MAX_WIDTH else 2

    def share(self, warpgroup: jax.Array) -> tuple[Any, Any]:
        """A consumer's first key and first column."""
        if self.dim > self.width:
            return 0, pl.multiple_of(warpgroup * self.width, self.width)
        return pl.multiple_of(warpgroup * fragments.ROWS, fragments.ROWS), 0

    def scratch(self, dtype: Any, *, key_copies: int, query_copies: int, spare_stages: int = 0) -> dict[str, Any]:
        """The producer fills `k_tile` and `v_tile`, which arrive on `keys_ready`, and then the ring `steps`."""
        stages = self.stages + spare_stages
        rows, values = (
            smem.tiled(stages, STEP_ROWS, self.dim, dtype=dtype),
            plgpu.SMEM((stages, STEP_ROWS), jnp.float32),
        )
        buffers = Queries(rows, rows, values, values)
        return dict.fromkeys(("k_tile", "v_tile"), smem.tiled(self.keys, self.dim, dtype=dtype)) | {
            "steps": Ring.allocate(buffers, stages, copies=query_copies, consumers=self.consumers),
            "keys_ready": plgpu.Barrier(num_arrivals=key_copies),
        }

    def dq_scratch(self, dtype: Any) -> dict[str, Any]:
        """The ring through which the consumers show each other dSᵀ."""
        buffers = smem.tiled(2, self.keys, STEP_ROWS, dtype=dtype)
        return {"d_scores": Ring.allocate(buffers, 2, copies=self.consumers, consumers=self.consumers)}


@dataclasses.dataclass(frozen=True)
class Step:
    """What a consumer does with each 64 queries, in a kernel that has the scratch of a `KeyTile`."""

    refs: Refs
    tile: KeyTile
    logits: Logits
    warpgroup: jax.Array
    ping_pong: PingPong = NO_TURNS
    narrow_slope: bool = False  # Keeps a cap's derivative in float16, which saves the registers that would spill.

    def zeros(self) -> Sums:
        return (fragments.zeros(fragments.ROWS, self.tile.width),) * 2

    def __call__(
        self, step: jax.Array, sums: Sums, mask: Callable[[jax.Array], jax.Array],
        share: Callable[[jax.Array], None] | None = None,
    ) -> Sums:  # fmt: skip
        """Adds a step to dK, without the scale, and to dV. `mask` zeroes the weights that are not seen.

        `share` takes dSᵀ while those two products run. Without it, dV's can start before dSᵀ is computed.
        """
        refs, logits, dtype = self.refs, self.logits, self.refs.k_tile.dtype
        first_key, first_column = self.tile.share(self.warpgroup)
        keys, columns = pl.ds(first_key, fragments.ROWS), pl.ds(first_column, self.tile.width)
        across = lambda ref, like: fragments.per_column(plgpu.load(ref, layout=fragments.COLUMN), like)
        add = lambda x, rows, onto: wgmma.start((x, Shared(rows.at[:, columns])), onto=onto)
        q_tile, do_tile, lse, delta = refs.steps.at(refs.steps.wait(step))

        self.ping_pong.take(self.warpgroup)
        scores = wgmma.start((Shared(refs.k_tile.at[keys]), Shared(q_tile).T))
        d_weights = wgmma.start((Shared(refs.v_tile.at[keys]), Shared(do_tile).T))
        self.ping_pong.give(self.warpgroup)
        squashed = logits.squash(wgmma.finish(scores, later=1)[0])
        pull_back = lambda gradient: logits.pull_back(gradient, squashed)
        if self.narrow_slope and logits.cap is not None:
            slope, squashed = lax.optimization_barrier(((1 - squashed * squashed).astype(jnp.float16), squashed))
            pull_back = lambda gradient: gradient * slope.astype(jnp.float32)
        weights = mask(jnp.exp2(squashed * logits.gain - across(lse, squashed)))
        (products,) = wgmma.finish(d_weights)
        d_scores = lambda: pull_back(weights * (products - across(delta, weights))).astype(dtype)
        if share is None:
            dv = add(lax.optimization_barrier(weights.astype(dtype)), do_tile, sums[1])
            dk = add(lax.optimization_barrier(d_scores()), q_tile, sums[0])
        else:
            narrow_d_scores, narrow_weights = lax.optimization_barrier((d_scores(), weights.astype(dtype)))
            dk, dv = add(narrow_d_scores, q_tile, sums[0]), add(narrow_weights, do_tile, sums[1])
            share(narrow_d_scores)
        sums = tuple(wgmma.finish(dk, dv))
        refs.steps.release(step)
        return sums


def accumulate(
    refs: Refs,
    tile: KeyTile,
    logits: Logits,
    warpgroup: jax.Array,
    steps: jax.Array,
    *,
    mask: Callable[[jax.Array, jax.Array], jax.Array],
    locate: Callable[[jax.Array], Any],
    emit: Callable[[Any, Any, jax.Array], None],
) -> Sums:
    """A consumer's share of dK and dV, over at least one step, with dQ along the way. It needs `tile.dq_scratch`.

    `mask(step, weights)` zeroes what is not seen. `emit(locate(step), columns, dq)` takes a panel of a step's dQ,
    without the scale.
    """
    shared, advance = refs.d_scores, Step(refs, tile, logits, warpgroup, narrow_slope=True)

    def share_scores(step: jax.Array, d_scores: jax.Array) -> None:
        stage = shared.reserve(step)

        @pl.when(tile.dim == tile.width or warpgroup == 0)
        def _() -> None:
            shared.buffers[stage, pl.ds(tile.share(warpgroup)[0], fragments.ROWS)] = d_scores

        plgpu.commit_smem()
        plgpu.barrier_arrive(shared.full.at[stage])

    def query_gradient(step: jax.Array) -> None:
        place = locate(step)
        d_scores, each = Shared(shared.at(shared.wait(step))), tile.dim // PANEL // tile.consumers

        def panel(first: Any) -> None:
            part = pl.ds(first, PANEL)
            emit(place, part, wgmma.product((d_scores.T, Shared(refs.k_tile.at[:, part]))))

        for i in range(each):
            panel(pl.multiple_of((warpgroup * each + i) * PANEL, PANEL))
        if not each:  # One panel for two consumers, who take it in turn.
            pl.when(step & 1 == warpgroup)(lambda: panel(0))
        shared.release(step)

    def add_step(step: jax.Array, sums: Sums) -> Sums:
        sums = advance(step, sums, functools.partial(mask, step), functools.partial(share_scores, step))
        pl.when(step > 0)(lambda: query_gradient(step - 1))
        return sums

    plgpu.barrier_wait(refs.keys_ready)
    dk, dv = lax.fori_loop(0, steps, add_step, advance.zeros())
    query_gradient(steps - 1)
    shared.drain(steps)
    return dk * logits.scale, dv
