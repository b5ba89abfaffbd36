"""The producer of a grouped product: it fills the stages with rows of x, and with weights or their codes."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.grouped.plan import PARTS, Plan, Tile
from jaxkern._experts.mosaic.pipeline import CONSUMERS, Source
from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._gpu import lanes, launch, roles, rows
from jaxkern._gpu.sm90 import tiles
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, TILE


def produce(plan: Plan, refs: launch.Refs, worker: jax.Array) -> None:
    turns, gathers = plan.turns(refs.table, worker), refs.terms[0][0].order is not None

    def one_tile(turn: jax.Array, tile: Tile) -> Tile:
        following = plan.tile(refs.table, worker, turn + 1)
        for n, (source, stacks) in enumerate(refs.terms):
            _produce_term(plan, refs, tile, source, [stacks[0], stacks[-1]], (turn * plan.terms + n) * plan.steps)
        return following

    lax.fori_loop(0, turns, one_tile, plan.tile(refs.table, worker, 0))
    steps = turns * (plan.terms * plan.steps)
    if gathers:
        pipeline.publish_last(refs.ring, steps * plan.parts, plan.batch)
    if plan.packed:
        refs.code_ring.drain(steps)
    refs.ring.drain(steps * plan.parts)


def _produce_term(
    plan: Plan, refs: launch.Refs, tile: Tile, source: Source, stacks: list[Stack], first_step: jax.Array
) -> None:
    """What lies past the last column, of x or of the weights, arrives as zeros."""
    ring, unpacks = refs.ring, plan.transposed and stacks[0].is_packed
    firsts = range(0, plan.height, SIZE) if source.order is not None else ()
    found = [source.look_up(tile.start + first, tile.height - first) for first in firsts]
    gathered = [source.rows(own, tile.height - first) for own, first in zip(found, firsts, strict=True)]

    def copy_codes(step: jax.Array, stage: jax.Array, n: int) -> None:
        index, consumer = divmod(n, CONSUMERS)
        band, target = plan.packed[index], refs.code_ring.buffers[index].at[stage, consumer]
        own = pl.ds(launch.divide(plan.weight_row(tile, consumer, band), TILE)[0], SIZE // TILE)
        codes = stacks[band].matrix.arrays[0].at[own, pl.ds(step * plan.bits[band], plan.bits[band])]
        plgpu.copy_gmem_to_smem(codes, target, refs.code_ring.full.at[stage])

    def copy_dense(column: jax.Array, stage: jax.Array, n: int) -> None:
        consumer, index = divmod(n, len(plan.dense))
        band = plan.dense[index]
        if plan.transposed:
            corner = (
                tile.expert * plan.depth + column,
                jnp.minimum(plan.output(tile, consumer, band), plan.outputs - SIZE),
            )
        else:
            corner = plan.weight_row(tile, consumer, band), column
        weights = stacks[band].matrix.at[pl.ds(corner[0], SIZE), pl.ds(corner[1], SIZE)]
        plgpu.copy_gmem_to_smem(weights, ring.buffers[1].at[stage, n], ring.full.at[stage])

    def fetch_block(step: jax.Array | int) -> Any:
        """For a transposed product: a stage's 64 rows and 256 columns of packed weights, 16 rows in each warp."""
        (warp, lane), matrix = lanes.warp_and_lane(), stacks[0].matrix
        own = warp + tile.expert * (plan.depth // TILE) + jnp.minimum(step, plan.steps - 1) * lanes.WARPS
        at = Cursor(own, lanes.full(tile.part, jnp.int32), lane, plan.outputs, plan.outputs % BLOCK > 0)
        return matrix.codec.fetch(matrix.arrays, at)

    def unpack_block(stage: jax.Array, fetched: Any) -> None:
        steps = stacks[0].matrix.codec.unpack(fetched, source.x.dtype)
        for n in range(PARTS):
            tiles.store_steps(ring.buffers[1].at[stage, n], list(itertools.islice(steps, 2)))
        plgpu.commit_smem()
        for _ in range(PARTS):  # In place of the four copies.
            plgpu.barrier_arrive(ring.full.at[stage])

    def copy_x(item: jax.Array, column: jax.Array, stage: jax.Array) -> None:
        target = ring.buffers[0].at[stage]
        if source.order is None:
            part = source.x.at[pl.ds(tile.start, plan.height), pl.ds(column, SIZE)]
            plgpu.copy_gmem_to_smem(part, target, ring.full.at[stage])
            return
        columns = source.x.at[:, pl.ds(jnp.minimum(column, plan.depth - SIZE), SIZE)]
        for own, first in zip(gathered, firsts, strict=True):
            own = jnp.where(column < plan.depth, own, -1) if plan.depth % (plan.parts * SIZE) else own
            rows.fetch(columns, own, target.at[pl.ds(first, SIZE)])
        pipeline.publish(ring, item, plan.batch)

    def one_stage(n: jax.Array, fetched: Any) -> Any:
        item, column, following = first_step * plan.parts + n, n * SIZE, fetch_block(n + 1) if unpacks else None
        if plan.packed:
            step, part = launch.divide(n, PARTS)

            @pl.when(part == 0)
            def _() -> None:
                copy = functools.partial(copy_codes, step, refs.code_ring.reserve(first_step + step))
                roles.share_among_warps(CONSUMERS * len(plan.packed), copy)

        stage = ring.reserve(item)
        if unpacks:
            unpack_block(stage, fetched)
        elif plan.dense:
            roles.share_among_warps(CONSUMERS * len(plan.dense), functools.partial(copy_dense, column, stage))
        copy_x(item, column, stage)
        return following

    lax.fori_loop(0, plan.steps * plan.parts, one_stage, fetch_block(0) if unpacks else None)
