"""Projections of a few rows, all in one launch. The weights' bytes set the time.

A unit of work, usually a block, multiplies one to three tiles (16 rows of a weight each) by up to 16 rows of x:

1. A warpgroup takes 1024 columns a turn, 256 in each warp. A warp loads them straight into registers,
   unpacks them to 16 bits there, and multiplies on the tensor cores, with the weight as the 16-row
   operand and 8 rows of x as the other. x comes through L1, where it stays.
2. Split-K: the even turns and the odd ones are two splits, each with float32 sums of its own. One warpgroup
   runs both, or two run them side by side.
3. The splits and then the warps are added up through shared memory, and each thread finishes one output.

A sum's order depends on K alone, so its bits do not depend on the other projections, on the number of
rows, or on the plan. Tiles this thin give even a small weight a block on every SM. No weight is used
twice, so none need be staged in shared memory: the other warps of the SM hide a warp's waits. Where
they do not suffice, `queued` stands in for step 1. With a prologue, x comes through `staging`.
Projections that are `alike` share their code.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import cp_async, lane_floats, lanes, launch, roles, warps
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import TILE
from jaxkern._weights.mosaic import alike, queued, staging, warp_product
from jaxkern._weights.mosaic import plan as plans
from jaxkern._weights.mosaic.plan import PANEL, SPAN, Plan
from jaxkern._weights.projection import OPERANDS, Projection, finish, result_count, softplus_without_log1p, weights_of
from jaxkern._weights.prologue import Prologue
from jaxkern._weights.weight import QuantizedWeight, Weight


def project(
    x: jax.Array, prologue: Prologue, projections: Sequence[Projection], config: ProjectionConfig
) -> list[jax.Array]:
    """All results of all projections of `x [M, K]`. A prologue has to be one that `staging` has no obstacle to."""
    plan = plans.plan(len(x), x.shape[1], projections, config)
    starts = [0, *itertools.accumulate(map(plan.units, projections))]
    names = [[f"result_{i}_{n}" for n in range(result_count(p))] for i, p in enumerate(projections)]

    def body(refs: launch.Refs, block: jax.Array, pass_: jax.Array) -> None:
        unit = block * plan.block_units + _unit_and_group(plan)[0]

        def run(members: list[int]) -> None:
            firsts, results = [starts[i] for i in members], [[getattr(refs, n) for n in names[i]] for i in members]
            which = alike.last_reached(unit, firsts)
            projection = alike.pick([refs.projections[i] for i in members], which)
            outputs = alike.pick(results, which, writable=True)
            _block(plan, refs, projection, outputs, unit - alike.select(firsts, which), pass_)

        for members in alike.groups(projections):
            inside = functools.reduce(jnp.logical_or, [(unit >= starts[i]) & (unit < starts[i + 1]) for i in members])
            pl.when(inside)(functools.partial(run, members))

    products = max(plan.tiles(p) * len(weights_of(p)) for p in projections) * plan.panels
    sums = products + (prologue.norm is not None)
    bits = [w.codec.bits for p in projections for w in weights_of(p) if isinstance(w, QuantizedWeight)]
    if plan.queued:
        words = queued.scratch_words(len(x), max(bits), staging.factor_pieces(len(x), prologue))
    else:
        words = len(x) * staging.X_PITCH if prologue else 0
    results = launch.launch(
        "few_row_projections",
        body,
        grid=(pl.cdiv(starts[-1], plan.block_units), plan.passes),
        inputs={"x": x, "projections": list(projections), "prologue": prologue or None},
        outputs={
            name: jax.ShapeDtypeStruct((len(x), p.weight.shape[0]), p.dtype)
            for p, own in zip(projections, names, strict=True)
            for name in own
        },
        scratch={
            "shares": plgpu.SMEM((plan.block_units, sums, plan.warpgroups, warp_product.SHARE), jnp.float32),
            "queue": plgpu.SMEM((plan.block_units * plan.warpgroups, words), jnp.uint32) if words else None,
            "summed": plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=plan.block_units)
            if plan.warpgroups > 1
            else None,
        },
        warpgroups=plan.block_units * plan.warpgroups,
    )
    return list(results.values())


def _unit_and_group(plan: Plan) -> tuple[Any, Any]:
    """The calling warpgroup's unit within the block, and its place within the unit."""
    own_unit, group = launch.divide(launch.warpgroup(), plan.warpgroups)
    return own_unit if plan.block_units > 1 else 0, group if plan.warpgroups > 1 else 0


def _block(
    plan: Plan, refs: launch.Refs, projection: Projection, out_refs: list[Any], unit: jax.Array, pass_: jax.Array
) -> None:
    weights, first_row = weights_of(projection), pass_ * (plan.panels * PANEL)
    tiles = [unit * plan.tiles(projection) + n for n in range(plan.tiles(projection))]
    operands = [(weight, tile) for tile in tiles for weight in weights]
    own_unit, group = _unit_and_group(plan)
    products, has_norm = len(operands) * plan.panels, refs.prologue is not None and refs.prologue.norm is not None
    shares = [refs.shares.at[own_unit, n, group] for n in range(products + has_norm)]
    stage = refs.prologue and staging.Stage(refs.x, refs.prologue, refs.queue.at[own_unit * plan.warpgroups + group])
    packed = [(weight, tile) for weight, tile in operands if isinstance(weight, QuantizedWeight)]
    outputs = list(itertools.product(enumerate(tiles), range(plan.panels)))
    # A small weight's time is a chain of latencies, and this takes one out. More outputs would hold too many registers.
    early = _operands(projection, out_refs, tiles[0], first_row) if len(outputs) == 1 else None
    if plan.serial_splits:
        _add_splits(plan, refs.x, operands, first_row, shares)
    else:
        if plan.queued and len(packed) == 2:
            accs = queued.multiply(plan, refs.x, packed, refs.queue.at[own_unit], stage)
        else:
            accs = _multiply(plan, refs.x, operands, first_row, group, plan.warpgroups, stage)
        for share, acc in zip(shares, accs, strict=True):
            share[...] = acc.reshape(-1)
    if plan.warpgroups > 1:
        plgpu.barrier_arrive(refs.summed.at[own_unit])
        plgpu.barrier_wait(refs.summed.at[own_unit])
    else:
        roles.synchronize()

    def finish_part(part: int) -> None:
        for (n, tile), panel in outputs[part :: plan.warpgroups]:
            own = range(n * len(weights), (n + 1) * len(weights))
            totals = [warp_product.total(refs.shares.at[own_unit, i * plan.panels + panel]) for i in own]
            if has_norm:
                squares = warp_product.total(refs.shares.at[own_unit, products])
                factor = staging.inverse_root(squares, refs.x.shape[1], refs.prologue.eps)
                totals = [total * factor for total in totals]
            place = out_refs, tile, first_row + panel * PANEL
            words = zip(_operands(projection, *place) if early is None else early, projection.operands, strict=True)
            given = [lane_floats.widen([word], ref.dtype)[0] for word, ref in words]
            indices, exists = _indices(*place)
            for ref, y in zip(
                out_refs, finish(projection.epilogue, totals, given, softplus_without_log1p), strict=True
            ):
                lane_floats.store(ref, indices["B N"], [y], exists)

    for part in range(plan.warpgroups):
        pl.when(group == part)(functools.partial(finish_part, part))


def _add_splits(
    plan: Plan, x_ref: Any, operands: Sequence[tuple[Weight, jax.Array]], first_row: jax.Array, shares: list[Any]
) -> None:
    """Runs the splits one after the other, and adds them up in `shares`."""
    for share in shares:
        share[...] = lanes.full(0, jnp.float32, 4).reshape(-1)

    @pl.loop(0, plan.splits)
    def _(split: jax.Array) -> None:
        for share, acc in zip(shares, _multiply(plan, x_ref, operands, first_row, split, plan.splits), strict=True):
            share[...] = plgpu.load(share, layout=plgpu.Layout.WG_STRIDED(share.shape, vec_size=4)) + acc.reshape(-1)


def _multiply(
    plan: Plan,
    x_ref: Any,
    operands: Sequence[tuple[Weight, jax.Array]],
    first_row: jax.Array,
    first: Any,
    stride: int,
    stage: staging.Stage | None = None,
) -> list[jax.Array]:
    """Each warp's share of the product of every operand, given as a weight and a tile of it, with every panel of x.

    It covers turn `first`, and every `stride`th from there. With a norm, the warp's share of the squares follows.
    """
    (rows, columns), products = x_ref.shape, len(operands) * plan.panels
    warp, lane = lanes.warp_and_lane()
    # Rows and tiles past the end repeat the last one, and their results are dropped.
    x_rows = [jnp.minimum(first_row + panel * PANEL + (lane >> 2), rows - 1) for panel in range(plan.panels)]
    tiles = [lanes.full(jnp.minimum(tile, pl.cdiv(w.shape[0], TILE) - 1), jnp.int32) for w, tile in operands]

    def turn(n: jax.Array, splits: list[list[jax.Array]]) -> list[list[jax.Array]]:
        accs, *waiting = splits  # A warpgroup that has both swaps them after every turn.
        block = (n * stride + first) * lanes.WARPS + warp
        cursors = [Cursor(tile, block, lane, columns, columns % SPAN > 0) for tile in tiles]
        blocks = [(weight, at) for (weight, _), at in zip(operands, cursors, strict=True)]
        if not stage:
            return [*waiting, warp_product.accumulate(accs, blocks, x_ref, x_rows)]
        sources, exists = stage.sources(n * stride + first)
        pieces, fetched = [lanes.load(ref, index, 16, exists) for ref, index in sources], warp_product.fetch(blocks)
        cp_async.hold_order()  # Or the weights' loads could start only once x has come.
        squares, xs = stage.write(pieces, accs[products:]), stage.read(x_rows)
        accs = warp_product.multiply(*fetched, accs[:products], xs, x_ref.dtype)
        warps.synchronize()  # Every lane has read x, which the next turn overwrites.
        return [*waiting, accs + squares]

    turns, _ = launch.divide(jnp.int32(pl.cdiv(columns, SPAN) + stride - 1) - first, stride)
    zeros = [lanes.full(0, jnp.float32, 4)] * products + (stage.no_squares() if stage else [])
    splits = lax.fori_loop(0, turns, turn, [zeros] * (plan.splits // stride))
    splits = [accs[:products] + staging.as_accumulators(accs[products:]) for accs in splits]
    return [functools.reduce(jnp.add, accs) for accs in zip(*splits, strict=True)]


def _indices(out_refs: list[Any], tile: jax.Array, first_row: jax.Array) -> tuple[dict[str, lanes.Index], jax.Array]:
    """Where the output that `warp_product.total` gives each thread lies, by an array's axes, and whether it exists."""
    (row, column), zero = warp_product.place_of_total(first_row, tile), lanes.full(0, jnp.int32)
    exists = (row < out_refs[0].shape[0]) & (column < out_refs[0].shape[1])
    return {"N": (column, zero, 0), "B N": (row, column, 0), "B 1": (row, zero, 0)}, exists


def _operands(projection: Projection, out_refs: list[Any], tile: jax.Array, first_row: jax.Array) -> list[jax.Array]:
    """Starts to load the word that holds each of the epilogue's operands."""
    indices, exists = _indices(out_refs, tile, first_row)
    refs = zip(projection.operands, OPERANDS[projection.epilogue].values(), strict=True)
    return [lane_floats.load_words(ref, indices[axes], 1, exists)[0] for ref, axes in refs]
