"""Merges the parts that the runs of a split tile wrote: `out = Σ exp(lse_i − lse)·out_i`.

The parts are few and lie in L2, so the time is that of a chain of loads, and each thread starts all of its loads at
once. A warp takes one row at a time. Where a tile has more runs than a thread can take, the warp's threads split
several ways by run, and that many warps share the row's columns.

The grid has some blocks for each pair of items, so a tile gets blocks in proportion to its runs.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._common.floats import LOG2_E
from jaxkern._flash.softmax import FLOOR, Softmax
from jaxkern._gpu import lane_floats, lanes, warps
from jaxkern._gpu.launch import Refs, divide, launch
from jaxkern._paged.batch import Batch
from jaxkern._paged.plan import Item, cdiv

RUNS_AT_ONCE, MAX_DOUBLINGS = 9, 4  # Enough for a run on each SM.
MAX_BLOCKS = 640  # About what runs at once. Further ones would take time even if they had nothing to do.


def _merge(
    parts: Any, first: jax.Array, pitch: int, column: jax.Array, splits: jax.Array, doublings: jax.Array
) -> tuple:
    """A row's channels from `column` on, and its LSE. Its parts are the rows `first + run · pitch`."""
    (parts_ref, lses_ref), lane = parts, lanes.warp_and_lane()[1]
    count, way, ways = _columns(parts_ref.shape[1]), lane >> 5 - doublings, 1 << doublings
    each, distances = lambda x: lanes.stack([x] * count), [16 >> n for n in range(MAX_DOUBLINGS)]

    def add_runs(step: jax.Array, carry: tuple) -> tuple:
        out, softmax = carry
        runs = [(step * RUNS_AT_ONCE + i) * ways + way for i in range(RUNS_AT_ONCE)]
        # Loads that are not wanted repeat the last one. Given conditions, ptxas would wait for some to start others.
        sources = [first + jnp.minimum(run, splits - 1) * pitch for run in runs]
        lses = [lane_floats.load(lses_ref, (source, 0 * lane, 0), 1, None)[0] for source in sources]
        values = [lane_floats.load(parts_ref, (source, column, 0), count, None) for source in sources]
        logits = [jnp.where(run < splits, x * LOG2_E, -jnp.inf) for run, x in zip(runs, lses, strict=True)]
        peak = functools.reduce(jnp.maximum, logits, softmax.peak)
        for distance in distances:
            peak = jnp.maximum(peak, warps.shuffle_xor(peak, distance))
        shrink = jnp.exp2(softmax.peak - peak)
        out, total = out * each(shrink), softmax.total * shrink
        for logit, value in zip(logits, values, strict=True):
            weight = jnp.exp2(logit - peak)
            out, total = out + lanes.stack(value) * each(weight), total + weight
        return out, Softmax(peak, total)

    empty = lanes.full(0, jnp.float32, count), Softmax(lanes.full(FLOOR, jnp.float32), lanes.full(0, jnp.float32))
    out, (peak, total) = lax.fori_loop(0, cdiv(splits + ways - 1 >> doublings, RUNS_AT_ONCE), add_runs, empty)
    for n, distance in enumerate(distances):
        out, total = (jnp.where(n < doublings, x + warps.shuffle_xor(x, distance), x) for x in (out, total))
    return lanes.columns(out * each(jnp.where(total == 0, 0.0, 1 / total))), Softmax(peak, total).lse()


def _columns(dim: int) -> int:
    """How many a thread takes."""
    return min(dim // lanes.WARP, 4)


def combine(plan: jax.Array, batch: Batch, parts: tuple, results: tuple, tile_rows: int, *, used_rows: int) -> None:
    """From what `forward` returned into its `results`. At most `used_rows` rows of a tile hold queries."""
    kv_heads, dim = batch.kv_heads, batch.q.shape[2]
    run_rows, count = kv_heads * tile_rows, _columns(dim)
    # Of each two runs of a split tile, one is at an even place.
    pairs, panels = pl.cdiv(len(parts[0]) // run_rows, 2), dim // (count * lanes.WARP)
    blocks = min(pl.cdiv(kv_heads * used_rows, lanes.WARPS), max(MAX_BLOCKS // (pairs * panels), 1))

    def body(refs: Refs, pair: jax.Array, block: jax.Array, panel: jax.Array) -> None:
        item = Item.load(refs.plan, 2 * pair)
        doublings = sum(
            ((item.splits > RUNS_AT_ONCE << n).astype(jnp.int32) for n in range(MAX_DOUBLINGS)), jnp.int32(0)
        )
        # The tile's pairs form groups, with a member for each way. The groups share out the rows.
        group, groups = item.split >> doublings + 1, item.splits >> doublings + 1
        member = item.split >> 1 & (1 << doublings) - 1
        rows = jnp.minimum(item.rows - item.first_row, tile_rows) * kv_heads

        def merge_rows(first: jax.Array) -> jax.Array:
            warp, lane = lanes.warp_and_lane()
            row, kv_head = divide(jnp.minimum(first + warp, rows - 1), kv_heads)
            width = lanes.WARP >> doublings
            column = (panel * lanes.WARP + member * width + (lane & width - 1)) * count
            source = (2 * pair - item.split) * run_rows + kv_head * tile_rows + row
            out, lse = _merge(refs.parts, source, run_rows, column, item.splits, doublings)
            target, writes = (
                item.locate(item.first_row + row, kv_head, batch)[0],
                (first + warp < rows) & (lane < width),
            )
            lane_floats.store(refs.results[0], (target, column, 0), out, writes)
            lane_floats.store(refs.results[1], (target, 0 * lane, 0), [lse], writes & (column == 0))
            return first + groups * (blocks * lanes.WARPS)

        @pl.when((item.rows > 0) & (group < groups))
        def _() -> None:
            lax.while_loop(lambda first: first < rows, merge_rows, (group * blocks + block) * lanes.WARPS)

    inputs = {"plan": plan, "parts": parts, "results": results}
    launch("paged_attention_combine", body, grid=(pairs, blocks, panels), inputs=inputs, outputs={})
