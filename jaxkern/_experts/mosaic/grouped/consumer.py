"""The consumers of a grouped product: the loop of wgmma, which unpacks as it goes, and the epilogue."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.grouped.plan import Plan, Tile
from jaxkern._experts.mosaic.pipeline import BANDS, CONSUMERS, Piece
from jaxkern._gpu import cp_async, fragments, lanes, launch, smem
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.projection import swiglu
from jaxkern._weights.weight import QuantizedWeight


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


def consume(plan: Plan, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
    (source, stacks), ring, steps = refs.terms[0], refs.ring, plan.terms * plan.steps
    packed = [(stacks[0], stacks[-1])[band].matrix for band in plan.packed]
    first_dense, right = consumer * len(plan.dense), wgmma.Tile if source.order is None else wgmma.Shared

    def fetch_scales(tile: Tile, block: jax.Array | int) -> list[Any]:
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

    def one_tile(turn: jax.Array, carry: tuple[Tile, list[Any]]) -> tuple[Tile, list[Any]]:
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


def _epilogue(plan: Plan, refs: launch.Refs, tile: Tile, consumer: jax.Array, sums: list[jax.Array]) -> None:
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


def _clear_rest(plan: Plan, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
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
