"""The gradient of a dense stack: `w[e] = Σ_r a[r]·b[r]ᵀ` over each group's rows, or its transpose.

A block stays on its SM and makes one tile after another, 256 columns of `a` by 128 of `b`, from all of a group's rows
in order: nothing is added across blocks, so the bits are the same on every run. A stage is 64 rows. Those of `a` lie in
order and come by TMA. Those of `b` may be tokens' rows, and come by `cp.async`. wgmma reads both transposed.

A group's last stage overhangs it. The rows there may hold NaN, so both operands are cleared: `b` as it is copied, and
`a` by the consumers.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.pipeline import BANDS, CONSUMERS, Piece, Source
from jaxkern._experts.schedule import Groups
from jaxkern._gpu import cp_async, fragments, launch, roles, rows, smem
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.tiles import SIZE

_LEFT = CONSUMERS * BANDS


class _Tile(NamedTuple):
    expert: jax.Array
    start: jax.Array
    end: jax.Array
    a_column: jax.Array
    b_column: jax.Array

    @property
    def steps(self) -> jax.Array:
        return launch.divide(self.end - self.start + (SIZE - 1), SIZE)[0]


@dataclasses.dataclass(frozen=True)
class _Plan:
    experts: int
    a_columns: int
    b_columns: int
    transposed: bool

    @property
    def width(self) -> int:
        return SIZE if self.b_columns % (2 * SIZE) else 2 * SIZE

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.experts, self.b_columns // self.width, pl.cdiv(self.a_columns, _LEFT * SIZE)

    @property
    def tiles(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def workers(self) -> int:
        return min(self.tiles, device.sm_count())

    def tile(self, groups: Groups, worker: jax.Array, turn: jax.Array | int) -> _Tile:
        """A turn too many gives the last tile of all."""
        expert, b, a = launch.unravel(jnp.minimum(worker + turn * self.workers, self.tiles - 1), self.grid)
        return _Tile(expert, groups.starts[expert], groups.ends[expert], a * (_LEFT * SIZE), b * self.width)


def multiply(a: jax.Array, b: Source, groups: Groups, *, transposed: bool = False) -> jax.Array:
    """`[E, columns of a, columns of b]`, or with the last two swapped. An empty group gets zeros."""
    plan = _Plan(len(groups.starts), a.shape[1], b.x.shape[1], transposed)
    height, width = (plan.a_columns, plan.b_columns)[:: -1 if transposed else 1]
    stages = pipeline.room(plan.width) // ((_LEFT + plan.width // SIZE) * tiles.BYTES)
    buffers = tiles.shared(stages, _LEFT, dtype=a.dtype), smem.tiled(stages, SIZE, plan.width, dtype=a.dtype)

    def body(refs: launch.Refs, worker: jax.Array) -> None:
        consume, produce = (functools.partial(role, plan, refs, worker) for role in (_consume, _produce))
        roles.specialize(CONSUMERS, consume, produce, producer_registers=56)

    return launch.launch(
        "grouped_outer",
        body,
        grid=(plan.workers,),
        inputs={"a": a, "b": b, "groups": groups},
        outputs={"w": jax.ShapeDtypeStruct((plan.experts * height, width), a.dtype)},
        scratch={
            "ring": Ring.allocate(buffers, stages, copies=_LEFT + 1, consumers=CONSUMERS),
            "staged": pipeline.staging(plan.width, a.dtype),
        },
        warpgroups=CONSUMERS + 1,
    )["w"].reshape(plan.experts, height, width)


def _produce(plan: _Plan, refs: launch.Refs, worker: jax.Array) -> None:
    ring, b = refs.ring, refs.b

    def one_tile(turn: jax.Array, carry: tuple[_Tile, jax.Array, jax.Array]) -> tuple[_Tile, jax.Array, jax.Array]:
        (tile, first_item, found), following = carry, plan.tile(refs.groups, worker, turn + 1)
        found_next = b.look_up(following.start, following.end - following.start)

        def one_stage(n: jax.Array, found: jax.Array) -> jax.Array:
            row, stage = tile.start + n * SIZE, ring.reserve(first_item + n)
            (left, right), ahead = ring.at(stage), b.look_up(row + SIZE, tile.end - row - SIZE)

            def copy(band: int) -> None:  # Bands past the last column repeat the last band, and are dropped.
                column = jnp.minimum(tile.a_column + band * SIZE, plan.a_columns - SIZE)
                part = refs.a.at[pl.ds(row, SIZE), pl.ds(column, SIZE)]
                plgpu.copy_gmem_to_smem(part, left.at[band], ring.full.at[stage])

            roles.share_among_warps(_LEFT, copy)
            rows.fetch(b.x.at[:, pl.ds(tile.b_column, plan.width)], b.rows(found, tile.end - row), right)
            pipeline.publish(ring, first_item + n)
            return ahead

        lax.fori_loop(0, tile.steps, one_stage, found)
        return following, first_item + tile.steps, found_next

    first = plan.tile(refs.groups, worker, 0)
    start = first, jnp.int32(0), b.look_up(first.start, first.end - first.start)
    _, items, _ = lax.fori_loop(0, pipeline.turns(plan.tiles, worker, plan.workers), one_tile, start)
    pipeline.publish_last(ring, items)
    ring.drain(items)


def _consume(plan: _Plan, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
    ring = refs.ring

    def one_tile(turn: jax.Array, carry: tuple[_Tile, jax.Array]) -> tuple[_Tile, jax.Array]:
        (tile, first_item), following = carry, plan.tile(refs.groups, worker, turn + 1)

        def one_stage(n: jax.Array, sums: list[wgmma.Pending]) -> list[wgmma.Pending]:
            (left, right), count = ring.at(ring.wait(first_item + n)), tile.end - tile.start - n * SIZE
            own = left.at[pl.ds(consumer * BANDS, BANDS)]
            cp_async.show_to_wgmma()

            @pl.when(count < SIZE)
            def _() -> None:
                tiles.keep_rows(own, (fragments.numbers() < count).astype(jnp.float32))
                plgpu.commit_smem()

            for band in range(BANDS):
                sums[band] = wgmma.start((wgmma.Tile(own.at[band]).T, wgmma.Shared(right)), onto=sums[band])
                if band == 0:  # The product before this one is done with its stage.
                    wgmma.wait(sums[1], later=1)
                    pl.when(n > 0)(lambda: ring.release(first_item + n - 1))
            return wgmma.carry(*sums)

        zeros = [wgmma.Pending(fragments.zeros(SIZE, plan.width))] * BANDS
        sums = wgmma.finish(*lax.fori_loop(0, tile.steps, one_stage, zeros))
        pl.when(tile.steps > 0)(lambda: ring.release(first_item + tile.steps - 1))

        def piece(band: int, first: int) -> Piece:
            a, b = tile.a_column + (consumer * BANDS + band) * SIZE, tile.b_column + first
            row, column, height = (b, a, plan.b_columns) if plan.transposed else (a, b, plan.a_columns)
            count = jnp.where(a < plan.a_columns, SIZE, 0)
            return Piece(sums[band][:, first : first + SIZE], refs.w, tile.expert * height + row, column, count)

        pieces = [piece(band, first) for band in range(BANDS) for first in range(0, plan.width, SIZE)]
        pipeline.store(refs.staged.at[consumer], pieces, transposed=plan.transposed, whole=True)
        return following, first_item + tile.steps

    start = plan.tile(refs.groups, worker, 0), jnp.int32(0)
    lax.fori_loop(0, pipeline.turns(plan.tiles, worker, plan.workers), one_tile, start)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
