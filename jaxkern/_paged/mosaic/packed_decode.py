"""Decode and short drafts over a quantised cache: `out = softmax(logits(Q Kᵀ)) V`, one item of the plan a warpgroup.

Unpacking is the work here, so codes are unpacked in registers and go straight to the warp-level tensor-core
instruction, as `packed_math` describes. The four warps split the keys. Each has one stage of its own in shared memory
and a softmax of its own, so the loop has no barrier, and they merge at the end. A warp starts to copy the next step's
K, or V, as soon as it has this step's in registers. A second stage measures slower. A turbo format's rotations, of Q
and of the output, happen here too.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._flash.softmax import FLOOR
from jaxkern._gpu import cp_async, lane_floats, lanes, smem, warps
from jaxkern._gpu.launch import Refs, divide, warpgroup
from jaxkern._paged.batch import Batch, pool_head
from jaxkern._paged.formats.base import GROUP
from jaxkern._paged.formats.rotation import rotate_parts
from jaxkern._paged.mosaic import packed_math, packed_pool
from jaxkern._paged.mosaic.packed_math import Queries, Sums
from jaxkern._paged.mosaic.packed_stage import Stage, run_bytes
from jaxkern._paged.mosaic.work import Work
from jaxkern._paged.packed import BLOCK
from jaxkern._paged.plan import Item

ROWS = lanes.WARPS  # In a tile. Before the loop and after it, each warp looks after one.
STARTUP_KEYS = 256  # The steps before and after the loop take about as long as this many keys in it.


class Schedule(NamedTuple):
    tiles: int  # Of rows, which share one unpacking. It is 1 or even.
    blocks: int  # Of keys, in a warp's step: 2 or 4.
    warpgroups: int  # In a thread block. They fill an SM, and so set the compiler's limit on registers.

    @property
    def rows(self) -> int:
        return self.tiles * ROWS

    @property
    def keys(self) -> int:
        return self.blocks * BLOCK * lanes.WARPS

    def chunk(self, page_size: int) -> int:
        """How many of a warp's keys lie in one page."""
        return math.gcd(page_size, self.blocks * BLOCK)


class _Bytes(NamedTuple):
    """A warp's stage holds a step's K, its V, and the table's entries for the step after it."""

    values: int
    entries: int
    size: int

    @staticmethod
    def of(batch: Batch, schedule: Schedule) -> "_Bytes":
        keys, values = (schedule.blocks * run_bytes(pages) for pages in (batch.k_pages, batch.v_pages))
        return _Bytes(keys, keys + values, keys + values + 32)


def _sum_words(dim: int) -> int:
    """Of the scratch in which a tile's warps merge."""
    return smem.share_words(max(dim // 8, GROUP) + 2)


def packed_decode(work: Work, schedule: Schedule, results: tuple) -> tuple[jax.Array, ...]:
    """See `Work.launch`."""
    batch, dim = work.batch, work.batch.q.shape[2]

    def body(refs: Refs, position: jax.Array) -> None:
        index, kv_head = divide(position * schedule.warpgroups + warpgroup(), batch.kv_heads)
        item = work.item(refs, index, kv_head == 0)
        pl.when(item.rows > 0)(lambda: _Warp(work, schedule, refs, item, index, kv_head).attend())

    stage_words = max(lanes.WARPS * _Bytes.of(batch, schedule).size // 4, schedule.tiles * _sum_words(dim))
    query_words = smem.share_words(schedule.tiles * (dim // lanes.WARP // 2 + 1))
    return work.launch(
        "paged_attention_packed_decode",
        body,
        results,
        {"k": packed_pool.arrays(batch.k_pages), "v": packed_pool.arrays(batch.v_pages), "table": batch.table},
        grid=(pl.cdiv(work.items * batch.kv_heads, schedule.warpgroups),),
        scratch={
            "stages": plgpu.SMEM((schedule.warpgroups, stage_words), jnp.uint32),
            "queries": plgpu.SMEM((schedule.warpgroups, query_words), jnp.uint32),
        },
        warpgroups=schedule.warpgroups,
    )


class _Warp:
    """A warp's way through one item, for one KV head."""

    def __init__(
        self, work: Work, schedule: Schedule, refs: Refs, item: Item, index: jax.Array, kv_head: jax.Array
    ) -> None:
        self.work, self.schedule, self.refs = work, schedule, refs
        self.item, self.index, self.kv_head = item, index, kv_head
        batch, dim = work.batch, work.batch.q.shape[2]
        self.logits = work.options.logits(refs.scale, item.sequence)
        self.dim, (self.pages, self.page_size) = dim, batch.k_pages.shape[:2]
        self.keys, self.chunk = schedule.blocks * BLOCK, schedule.chunk(self.page_size)
        self.warp, self.lane = lanes.warp_and_lane()
        self.g, self.t = g, t = self.lane >> 2, self.lane & 3
        self.scratch, self.bytes = refs.stages.at[warpgroup()], _Bytes.of(batch, schedule)
        self.address = smem.address(self.scratch) + self.warp * self.bytes.size
        own, v_groups = (self.scratch, self.address), (g * (dim // GROUP) >> 3, max(dim // 128, 1))
        head = pool_head(refs.heads, item.sequence, kv_head)
        self.k = Stage.of(batch.k_pages, refs.k, *own, 0, head, g, t * (dim // 64), dim // 64)
        self.v = Stage.of(batch.v_pages, refs.v, *own, self.bytes.values, head, t, *v_groups)
        # Not a scalar: Mosaic takes `where(vector, scalar, 0)` to be unsigned.
        self.high = lanes.full(jnp.minimum(item.high, item.first_key + item.steps * schedule.keys), jnp.int32)

    def attend(self) -> None:
        refs, item, tiles, count = self.refs, self.item, self.schedule.tiles, self.dim // lanes.WARP
        # Prologue. Q goes first, or it would queue behind every warp's first keys.
        rows = [self._locate_rows(tile)[0] for tile in range(tiles)]
        q = [lane_floats.load(refs.q, (jnp.maximum(row, 0), self.lane * count, 0), count, row >= 0) for row in rows]
        starts = [self._first_key(0) + i for i in range(0, self.keys, self.chunk)]
        pages = [packed_pool.look_up(refs.table, item.sequence, x, self.page_size, x < self.high) for x in starts]
        blocks, ends = self._locate(0, pages)
        self.k.fetch(*blocks)
        self._fetch_entries(1)
        cp_async.commit()
        self.v.fetch(*blocks)
        cp_async.commit()
        zeros = [lanes.full(0, jnp.float32, 4)] * (self.v.reader.groups * GROUP // 4)
        empty = [Sums(zeros, lanes.full(FLOOR, jnp.float32), lanes.full(0, jnp.float32))] * tiles
        operands, factors = packed_math.share_queries(q, self.k.reader, refs.queries.at[warpgroup()])
        position = lambda tile: item.position(item.first_row + tile * ROWS + self.t, self.work.batch.group)
        queries = [Queries(x, *self.work.options.visible(position(tile), item.high)) for tile, x in enumerate(factors)]

        sums = lax.fori_loop(0, item.steps, functools.partial(self._step, operands, queries), (empty, ends))[0]

        cp_async.wait()
        plgpu.commit_smem()  # Every warp is done with its stage, and the stages now serve for the merge.
        for tile in range(tiles):
            self._epilogue(tile, sums[tile])

    def _step(self, operands: list, queries: list[Queries], step: jax.Array, carry: tuple) -> tuple:
        (sums, ends), logits = carry, self.logits
        # Take this step's K, and start to copy the next.
        cp_async.wait(later=1)
        entries = range(self.bytes.entries, self.bytes.entries + 4 * self.keys // self.chunk, 4)
        pages = [smem.load(self.scratch, (self.address, entry), 4) for entry in entries]
        k_raw = [self.k.load(block) for block in range(self.schedule.blocks)]
        warps.synchronize()
        blocks, next_ends = self._locate(step + 1, pages)
        self.k.fetch(*blocks)
        self._fetch_entries(step + 2)
        cp_async.commit()

        scores = []
        for tile, row in zip(queries, packed_math.products(operands, self.k.reader, k_raw), strict=False):
            sees = self._within(step, tile.low, [jnp.minimum(end, tile.high) for end in ends], self.g, BLOCK)
            row = [logits.squash(x * tile.factor) * logits.gain for x in row]
            scores.append([jnp.where(on, x, -jnp.inf) for on, x in zip(sees, row, strict=True)])
        sums, weights = packed_math.weigh(sums, scores)

        # The same for V. Padding is read as zeros: a weight of zero would not hide a NaN.
        cp_async.wait(later=1)
        real = self._within(step, self.item.low, ends, self.t, 4)
        v_raw = [self.v.load(n // 2, on, later=n % 2 * 4) for n, on in enumerate(real)]
        warps.synchronize()
        self.v.fetch(*blocks)
        cp_async.commit()
        return packed_math.add_values(sums, weights, self.v.reader, v_raw), next_ends

    def _epilogue(self, tile: int, sums: Sums) -> None:
        refs, item, values, count = self.refs, self.item, self.v.reader, self.dim // lanes.WARP
        (row, head), zero, words = self._locate_rows(tile), 0 * self.t, _sum_words(self.dim)
        sink = lanes.full(-jnp.inf, jnp.float32)
        if refs.sinks is not None:  # The sink counts once, in a tile's first run.
            at = item.sequence * self.work.batch.q.shape[1] + head, zero, 0
            sink = lane_floats.load(refs.sinks, at, 1, row >= 0)[0] * LOG2_E
            sink += jnp.where(item.split == 0, jnp.float32(0), -jnp.inf)
        out, softmax = packed_math.merge(sums, sink, self.dim, self.scratch.at[pl.ds(tile * words, words)])
        out *= lanes.stack([jnp.where(softmax.total == 0, 0.0, values.scale / softmax.total)] * count)
        channels = lanes.columns(rotate_parts(out, lanes.WARP, back=True) if values.format.rotated else out)

        def write(out_ref: Any, lse_ref: Any, place: jax.Array) -> None:
            each = 16 // out_ref.dtype.itemsize
            for i in range(0, len(channels), each):
                lane_floats.store(out_ref, (place, self.lane * count, i), channels[i : i + each], row >= 0)
            lane_floats.store(lse_ref, (place, zero, 0), [softmax.lse()], (row >= 0) & (self.lane == 0))

        if self.work.tiling.max_runs:
            in_part = self.work.part_row(self.index, self.kv_head) + tile * ROWS + self.warp
            pl.when(item.splits > 1)(lambda: write(refs.part, refs.part_lse, in_part))
        pl.when(item.splits == 1)(lambda: write(refs.results[0], refs.results[1], row))

    def _first_key(self, step: Any) -> jax.Array:
        return self.item.first_key + step * self.schedule.keys + self.warp * self.keys

    def _locate_rows(self, tile: int) -> tuple[jax.Array, jax.Array]:
        return self.item.locate(self.item.first_row + tile * ROWS + self.warp, self.kv_head, self.work.batch)

    def _fetch_entries(self, step: Any) -> None:
        key = self._first_key(step) + self.lane * self.chunk
        entry = lanes.full(self.item.sequence, jnp.int32), divide(key.astype(jnp.uint32), self.page_size)[0], 0
        wanted = (key < self.high) & (self.lane < self.keys // self.chunk)
        place = self.address + 4 * self.lane, self.bytes.entries
        cp_async.copy(self.refs.table, entry, self.scratch, place, 4, wanted)

    def _locate(self, step: Any, pages: Sequence[jax.Array]) -> tuple[tuple[list, list], list[jax.Array]]:
        """From each chunk's page: what to fetch, and the end of its real keys. A page outside the pool has none."""
        blocks, wanted = [], []
        for first in range(0, self.keys, 2 * BLOCK):
            key = self._first_key(step) + first + (self.lane >> 4) * BLOCK
            page = pages[first // self.chunk]
            if self.chunk == BLOCK:
                page = jnp.where(self.lane < 16, page, pages[first // self.chunk + 1])
            blocks.append(packed_pool.block_of(page, key, self.page_size))
            wanted.append((page < self.pages) & (key < self.high))
        return (blocks, wanted), [jnp.where(page < self.pages, self.high, 0) for page in pages]

    def _within(self, step: Any, low: jax.Array, ends: Sequence, own: jax.Array, apart: int) -> list[jax.Array]:
        """Whether the warp's keys `own`, `own + apart` and so on lie from `low` up to their chunk's end."""
        first, places = self._first_key(step) + own, [(n, ends[n // self.chunk]) for n in range(0, self.keys, apart)]
        if self.work.options.window is None:
            return [end - first > place for place, end in places]
        return [(end - first > place) & (low - first <= place) for place, end in places]
