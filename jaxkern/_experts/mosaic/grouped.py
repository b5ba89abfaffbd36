"""The grouped product: each group's rows times its expert's matrix, `yᵀ = W[e]·xᵀ`.

A block stays on its SM and takes one tile after another from a table that is made on the device. A tile is up to 64,
128 or 192 rows of one group by 256 rows of weights. Tiles of the same rows or of the same expert run at the same
time, and can meet in L2.

1. The producer fills a ring of stages with 64 columns of x and of the dense weights. Rows that lie in order come by
   TMA, and a token's row by `cp.async`, so that no gathered copy of x exists. Packed codes have a ring of their own,
   256 columns a stage.
2. Each consumer owns two bands of 64 rows of weights, the left operands of wgmma. It unpacks packed ones in registers,
   one while the other's product runs. The two are either neighbours, or the same rows of a gate and an up matrix.
3. The epilogue applies SwiGLU to such a pair, and transposes the float32 sums on their way out.

The weights are the left operand because only that one can come from registers. For the backward pass, wgmma reads
them transposed from shared memory, and there it is the producer that unpacks them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.pipeline import BANDS, CONSUMERS, Piece, Source
from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._experts.schedule import Groups, Tiles
from jaxkern._gpu import cp_async, fragments, lanes, launch, roles, rows, smem
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.projection import swiglu
from jaxkern._weights.weight import QuantizedWeight

_PARTS = BLOCK // SIZE  # Stages of x for each stage of codes.
_MOST_CODE_STAGES = 3


class _Tile(NamedTuple):
    expert: jax.Array
    start: jax.Array
    height: jax.Array
    part: jax.Array  # Which range of the outputs.


@dataclasses.dataclass(frozen=True)
class _Plan:
    height: int
    outputs: int
    depth: int  # Of one term.
    terms: int
    gated: bool
    transposed: bool
    bits: tuple[int, ...]  # For each of a consumer's bands: of its codes, or 0 if it is read from the stage.
    slots: int

    @property
    def across(self) -> int:
        return pl.cdiv(self.outputs, CONSUMERS * SIZE * (1 if self.gated else BANDS))

    @property
    def workers(self) -> int:
        return min(self.slots * self.across, device.sm_count())

    @property
    def parts(self) -> int:
        """Stages of x in one step of the loop."""
        return _PARTS if any(self.bits) else 1

    @property
    def batch(self) -> int:
        """Stages of x that a consumer waits for together. Its fence also waits for scales, which then have longer."""
        return 2 if self.packed else 1

    @property
    def steps(self) -> int:
        return pl.cdiv(self.depth, self.parts * SIZE)

    @property
    def dense(self) -> list[int]:
        return [band for band, bits in enumerate(self.bits) if not bits]

    @property
    def packed(self) -> list[int]:
        return [band for band, bits in enumerate(self.bits) if bits]

    def stages(self) -> tuple[int, int]:
        """Of x and dense weights, and of codes."""
        size = self.height * SIZE * 2 + len(self.dense) * CONSUMERS * tiles.BYTES
        room = pipeline.room(self.height)
        if not self.packed:
            return room // size, 0
        codes = sum(self.bits) * CONSUMERS * SIZE * BLOCK // 8
        count = min(max(room // (_PARTS * size + codes), 2), _MOST_CODE_STAGES)
        return min((room - count * codes) // size, count * _PARTS), count

    def turns(self, table: Tiles, worker: jax.Array) -> jax.Array:
        return pipeline.turns(table.totals[table.totals.shape[0] - 1] * self.across, worker, self.workers)

    def tile(self, table: Tiles, worker: jax.Array, turn: jax.Array | int) -> _Tile:
        """A turn too many gives a tile of some expert, which is good enough to prefetch from."""
        slot, part = launch.divide(worker + turn * self.workers, self.across)
        expert, start, count = (table.fields[n, jnp.minimum(slot, self.slots - 1)] for n in range(3))
        return _Tile(expert, start, count, part)

    def output(self, tile: _Tile, consumer: jax.Array | int, band: int) -> jax.Array:
        """A band's first output, which may be past the last."""
        pair = tile.part * CONSUMERS + consumer
        return (pair if self.gated else pair * BANDS + band) * SIZE

    def weight_row(self, tile: _Tile, consumer: jax.Array | int, band: int) -> jax.Array:
        """Bands past the last output repeat the last band, and their results are dropped."""
        return tile.expert * self.outputs + jnp.minimum(self.output(tile, consumer, band), self.outputs - SIZE)


def multiply(x: Source, stack: Stack, table: Tiles, *, rest: Groups | None = None) -> jax.Array:
    """`w[e]·x[r]`. Rows outside the groups are not written, unless `rest` gives the groups: then they are zero."""
    return _launch([(x, [stack])], table, 1, rest, transposed=False)[0]


def activate(x: Source, gate: Stack, up: Stack, table: Tiles, *, keep: bool) -> list[jax.Array]:
    """`silu(gate[e]·x[r]) ⊙ (up[e]·x[r])`, and if `keep` also the two products."""
    return _launch([(x, [gate, up])], table, 3 if keep else 1, None, transposed=False)


def multiply_transposed(
    terms: Sequence[tuple[Source, Stack]], table: Tiles, *, rest: Groups | None = None
) -> jax.Array:
    """The sum of `w[e]ᵀ·y[r]` over terms of one shape."""
    return _launch([(y, [stack]) for y, stack in terms], table, 1, rest, transposed=True)[0]


def _is_packed(stack: Stack) -> bool:
    return isinstance(stack.matrix, QuantizedWeight)


def _launch(
    terms: list[tuple[Source, list[Stack]]], table: Tiles, results: int, rest: Groups | None, *, transposed: bool
) -> list[jax.Array]:
    (source, stacks), dtype = terms[0], terms[0][0].x.dtype
    outputs, depth = (stacks[0].rows, stacks[0].columns)[:: -1 if transposed else 1]
    bits = tuple(s.matrix.codec.bits if _is_packed(s) and not transposed else 0 for s in (stacks[0], stacks[-1]))
    plan = _Plan(table.height, outputs, depth, len(terms), len(stacks) == 2, transposed, bits, table.fields.shape[1])
    unpacks = transposed and any(_is_packed(stack) for _, (stack,) in terms)
    gathers, (stages, code_stages) = source.order is not None, plan.stages()

    shape = stages, plan.height, SIZE
    x_tiles = smem.tiled(*shape, dtype=dtype) if gathers else tiles.shared(stages, dtype=dtype, rows=plan.height)
    dense = tiles.shared(stages, CONSUMERS * len(plan.dense), dtype=dtype) if plan.dense else None
    codes = tuple(smem.word_matrices(code_stages, CONSUMERS, SIZE // TILE, bits[band]) for band in plan.packed)
    copies = 1 + CONSUMERS * len(plan.dense)
    producer_registers = 152 if unpacks else 56 if gathers and plan.height > 2 * SIZE else 40
    names = [f"result_{n}" for n in range(results)]

    def body(refs: launch.Refs, worker: jax.Array) -> None:
        refs.results = [getattr(refs, name) for name in names]
        consume, produce = (functools.partial(role, plan, refs, worker) for role in (_consume, _produce))
        roles.specialize(CONSUMERS, consume, produce, producer_registers)

    result = jax.ShapeDtypeStruct((len(source.order if gathers else source.x), outputs), dtype)
    launched = launch.launch(
        "grouped_transposed" if transposed else "grouped_swiglu" if plan.gated else "grouped_product",
        body,
        grid=(plan.workers,),
        inputs={"terms": terms, "table": table, "rest": rest},
        outputs=dict.fromkeys(names, result),
        scratch={
            "ring": Ring.allocate((x_tiles, dense), stages, copies=copies, consumers=CONSUMERS),
            "code_ring": Ring.allocate(codes, code_stages, copies=CONSUMERS * len(codes), consumers=CONSUMERS)
            if codes
            else None,
            "staged": pipeline.staging(plan.height, dtype),
        },
        warpgroups=CONSUMERS + 1,
    )
    return list(launched.values())


def _produce(plan: _Plan, refs: launch.Refs, worker: jax.Array) -> None:
    turns, gathers = plan.turns(refs.table, worker), refs.terms[0][0].order is not None

    def one_tile(turn: jax.Array, tile: _Tile) -> _Tile:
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
    plan: _Plan, refs: launch.Refs, tile: _Tile, source: Source, stacks: list[Stack], first_step: jax.Array
) -> None:
    """What lies past the last column, of x or of the weights, arrives as zeros."""
    ring, unpacks = refs.ring, plan.transposed and _is_packed(stacks[0])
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
        for n in range(_PARTS):
            tiles.store_steps(ring.buffers[1].at[stage, n], list(itertools.islice(steps, 2)))
        plgpu.commit_smem()
        for _ in range(_PARTS):  # In place of the four copies.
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
            step, part = launch.divide(n, _PARTS)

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


class _Words(Sequence):
    """A block's words of codes, each read from shared memory when it is first wanted. All at once would spill."""

    def __init__(self, codes: Any) -> None:
        self._count = codes.shape[1]
        self._load = functools.cache(lambda n: smem.load_word_matrices(codes.at[:, pl.ds(n, 1)])[0])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        return [self._load(n) for n in chosen] if isinstance(chosen, range) else self._load(chosen)


def _consume(plan: _Plan, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
    (source, stacks), ring, steps = refs.terms[0], refs.ring, plan.terms * plan.steps
    packed = [(stacks[0], stacks[-1])[band].matrix for band in plan.packed]
    first_dense, right = consumer * len(plan.dense), wgmma.Tile if source.order is None else wgmma.Shared

    def fetch_scales(tile: _Tile, block: jax.Array | int) -> list[Any]:
        def one(band: int, matrix: QuantizedWeight) -> Any:
            warp, lane = lanes.warp_and_lane()
            own = warp + launch.divide(plan.weight_row(tile, consumer, band), TILE)[0]
            at = Cursor(own, lanes.full(block, jnp.int32), lane, plan.depth, plan.depth % BLOCK > 0, for_wgmma=True)
            return matrix.codec.fetch_scales(matrix.arrays, at)

        return list(map(one, plan.packed, packed))

    def unpack(step: jax.Array, scales: list[Any]) -> dict[int, Any]:
        stage = refs.code_ring.wait(step)
        return {
            band: matrix.codec.unpack((_Words(codes.at[stage, consumer]), own), source.x.dtype)
            for band, matrix, codes, own in zip(plan.packed, packed, refs.code_ring.buffers, scales, strict=True)
        }

    def one_tile(turn: jax.Array, carry: tuple[_Tile, list[Any]]) -> tuple[_Tile, list[Any]]:
        (tile, scales), following = carry, plan.tile(refs.table, worker, turn + 1)

        def one_step(n: jax.Array, carry: tuple[list[wgmma.Pending], list[Any]]) -> tuple[list[wgmma.Pending], Any]:
            (sums, scales), step = carry, turn * steps + n
            unpacked = unpack(step, scales) if packed else {}
            for part, band in itertools.product(range(plan.parts), range(BANDS)):
                item = step * plan.parts + part
                words = wgmma.Words(list(itertools.islice(unpacked[band], 2))) if band in unpacked else None
                if band == 0 and part % plan.batch == 0:
                    stages = [ring.wait(item + later) for later in range(plan.batch)]
                    if source.order is not None:
                        cp_async.show_to_wgmma()
                x, dense = ring.at(stages[part % plan.batch])
                left = words or wgmma.Tile(dense.at[first_dense + plan.dense.index(band)], plan.transposed)
                sums[band] = wgmma.start((left, right(x).T), onto=sums[band])
                if packed and (part, band) == (0, 0):  # The next block's scales, from global memory.
                    ahead = jax.tree.map(functools.partial(jnp.where, n == steps - 1), following, tile)
                    scales = fetch_scales(ahead, jnp.where(n == steps - 1, 0, n + 1))
                    cp_async.hold_order()
                if packed or band == 0:  # The product before this one is done with its registers and its stage.
                    wgmma.wait(sums[1 - band], later=1)
                if band == 0:
                    pl.when(part > 0 or n > 0)(functools.partial(ring.release, item - 1))
            if packed:  # Every word of the codes has reached a product, so no read of them is under way.
                refs.code_ring.release(step)
            return wgmma.carry(*sums), scales

        zeros = [wgmma.Pending(fragments.zeros(SIZE, plan.height))] * BANDS
        sums, scales = lax.fori_loop(0, steps, one_step, (zeros, scales))
        results = wgmma.finish(*sums)
        ring.release((turn + 1) * steps * plan.parts - 1)
        _epilogue(plan, refs, tile, consumer, results)
        return following, scales

    first = plan.tile(refs.table, worker, 0)
    lax.fori_loop(0, plan.turns(refs.table, worker), one_tile, (first, fetch_scales(first, 0)))
    if refs.rest is not None:
        _clear_rest(plan, refs, worker, consumer)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _epilogue(plan: _Plan, refs: launch.Refs, tile: _Tile, consumer: jax.Array, sums: list[jax.Array]) -> None:
    def piece(values: jax.Array, target: Any, band: int, first: int) -> Piece:
        column = plan.output(tile, consumer, band)
        count = jnp.where(column < plan.outputs, tile.height - first, 0)
        return Piece(values, target, tile.start + first, column, count)

    # Rounding first frees half the registers, and gives SwiGLU the very values that the backward pass will see.
    firsts, (out, *kept) = range(0, plan.height, SIZE), refs.results
    rounded = [[values[:, first : first + SIZE].astype(out.dtype) for first in firsts] for values in sums]
    if plan.gated:
        rounded = [[lax.optimization_barrier(values) for values in row] for row in rounded]
        cp_async.hold_order()
        activated = (swiglu(tiles.widen(gate), tiles.widen(up)) for gate, up in zip(*rounded, strict=True))
        bands = [*zip(rounded, kept, (0, 0), strict=False), (activated, out, 0)]
    else:
        bands = [(row, out, band) for band, row in enumerate(rounded)]
    pieces = (piece(values, target, band, n * SIZE) for row, target, band in bands for n, values in enumerate(row))
    pipeline.store(refs.staged.at[consumer], pieces, transposed=True)


def _clear_rest(plan: _Plan, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
    """Zeroes the rows before the first group and after the last."""
    (target,), (starts, ends) = refs.results, refs.rest
    first, last, own = starts[0], ends[ends.shape[0] - 1], worker * CONSUMERS + consumer
    before, after = (launch.divide(count + (SIZE - 1), SIZE)[0] for count in (first, target.shape[0] - last))

    @pl.loop(0, pipeline.turns((before + after) * (plan.outputs // SIZE), own, plan.workers * CONSUMERS))
    def _(turn: jax.Array) -> None:
        down, across = launch.divide(own + turn * (plan.workers * CONSUMERS), plan.outputs // SIZE)
        row = jnp.where(down < before, down * SIZE, last + (down - before) * SIZE)
        count = jnp.where(down < before, first, target.shape[0]) - row
        piece = Piece(tiles.zeros(), target, row, across * SIZE, count)
        pipeline.store(refs.staged.at[consumer], [piece], transposed=False)
