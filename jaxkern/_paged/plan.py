"""Cuts a batch into one item of work for each block of a kernel's grid, by the sequences' real lengths.

The queries that read one KV head are packed as rows: with G query heads a KV head, row `r` of a sequence is
token `r // G`, head `r % G`. An item is a tile of those rows and a run of key tiles. When there are too few
tiles of rows to fill the GPU, each is split along its keys (split-KV) into several runs,
in proportion to its share of the keys.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._paged.batch import Batch, Options, Sequences, owners, pick
from jaxkern._paged.config import Tuning

# Each further wave of runs must bring every block this many keys, to pay for starting it.
MAX_WAVES, WAVE_KEYS = 4, 2048


def div(x: jax.Array, n: int | jax.Array) -> jax.Array:
    """`x // n` for `x ≥ 0`, without the instructions that negative numbers need."""
    return lax.div(x, jnp.int32(n))


def cdiv(x: jax.Array, n: int) -> jax.Array:
    return div(x + (n - 1), n)


class Item(NamedTuple):
    sequence: jax.Array
    q_start: jax.Array
    q_offset: jax.Array
    rows: jax.Array  # Of the whole sequence; 0 marks an item that is not needed.
    first_row: jax.Array
    low: jax.Array  # Keys outside [low, high) are the sequence's padding.
    high: jax.Array
    first_key: jax.Array
    steps: jax.Array
    split: jax.Array  # This is run number `split` of `splits`, which are neighbours in the plan.
    splits: jax.Array

    @staticmethod
    def load(plan_ref: Any, index: jax.Array) -> "Item":
        return Item(*(plan_ref[index, field] for field in range(len(Item._fields))))

    def position(self, row: jax.Array, group: int) -> jax.Array:
        """The position of a row's query. Rows past the last one borrow its position."""
        return self.q_offset + div(jnp.minimum(row, self.rows - 1), group)

    def locate(self, row: jax.Array, kv_head: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Each row's index in `[tokens · Hq]`, or −1 past the last one, and its query head."""
        token = div(row, batch.group)
        head = (kv_head - token) * batch.group + row
        return jnp.where(row < self.rows, (self.q_start + token) * batch.q.shape[1] + head, -1), head


class Tiling(NamedTuple):
    rows: int  # In a tile.
    keys: int  # In a tile.
    align: int  # A run starts at a multiple of this many keys.
    tiles: int  # A bound on the batch's tiles of rows.
    max_runs: int = 0  # The most runs that split tiles may have in all. They come first in the plan.
    min_steps: int = 1  # No run is cut shorter than this.
    waves: int = 1  # `max_runs` fills the GPU this many times.
    startup: int = 0  # For a kernel bound by arithmetic, the keys that a run could take in the time it needs to start.

    @staticmethod
    def of(
        batch: Batch,
        options: Options,
        tuning: Tuning,
        rows: int,
        keys: int,
        align: int,
        max_runs: int,
        longest: int,
        startup: int = 0,
    ) -> "Tiling":
        """For sequences of at most `longest` queries, where `max_runs` runs would fill the GPU."""
        # Splitting costs a launch, so it is left out where it cannot happen. A ragged batch may be mostly padding.
        fewest_tiles = 1 if options.ragged else -(-longest * batch.group // rows)
        if max_runs < 2 * fewest_tiles or batch.capacity < 2 * tuning.min_split_keys:
            max_runs = 0
        bounded = dataclasses.replace(options, max_q_len=longest)
        tiles = bounded.tile_bound(len(batch.table), len(batch.q), batch.group, rows)
        tiling = Tiling(rows, keys, align, tiles, max_runs, -(-tuning.min_split_keys // keys), startup=startup)
        return tiling.in_waves(batch.capacity) if startup or longest * batch.group <= rows else tiling

    def time(self, wave: int, waves: int, keys: Any) -> Any:
        """Of such a kernel, if the tiles share `keys` equally. A wave that is partly full takes as long as any."""
        runs = self.tiles * max(waves * wave // self.tiles, 1)
        return -(-runs // wave) * (keys / runs + self.startup)

    def runs(self, total: jax.Array) -> jax.Array:
        """How many runs, as a float, share a batch of `total` steps."""
        wave, keys = self.max_runs // self.waves, total * self.keys
        waves, best = jnp.float32(self.waves), jnp.float32(jnp.inf)
        for n in range(self.waves, 0, -1):  # The quickest, and then the fewest, of those that are not too few.
            time = self.time(wave, n, keys) if self.startup else jnp.float32(0)
            better = (time <= best) & (keys < float((n + 1) * wave * WAVE_KEYS) if n < self.waves else True)
            waves, best = jnp.where(better, jnp.float32(n), waves), jnp.where(better, time, best)
        return waves * wave

    def in_waves(self, capacity: int) -> "Tiling":
        """Lets a large batch be cut finer than one run a block: a long run that starts last finishes alone."""
        if not self.max_runs:
            return self
        waves = max(min(MAX_WAVES, self.tiles, self.tiles * capacity // (self.max_runs * WAVE_KEYS)), 1)
        if self.startup:
            waves = min(range(waves, MAX_WAVES + 1), key=lambda n: self.time(self.max_runs, n, self.tiles * capacity))
        return self._replace(max_runs=self.max_runs * waves, waves=waves)


class Workload(NamedTuple):
    """What some sequences need. Its methods are elementwise, so that a kernel can run them as well as XLA."""

    sequence: jax.Array
    q_start: jax.Array
    q_offset: jax.Array
    rows: jax.Array
    low: jax.Array
    high: jax.Array

    @staticmethod
    def of(number: jax.Array, sequences: Sequences, options: Options, group: int) -> "Workload":
        rows = sequences.q_len * group
        return Workload(number, sequences.q_start, sequences.q_offset, rows, *sequences.keys_seen(options))

    def tiles(self, tiling: Tiling) -> jax.Array:
        return cdiv(self.rows, tiling.rows)

    def steps(self, tiling: Tiling) -> jax.Array:
        return cdiv(self.high - self.low, tiling.keys)

    def work(self, tiling: Tiling) -> jax.Array:
        """The steps of all its tiles, in float32, which cannot overflow."""
        return self.tiles(tiling).astype(jnp.float32) * self.steps(tiling).astype(jnp.float32)

    def splits(self, tiling: Tiling, total: jax.Array) -> jax.Array:
        """Of each tile, if `total` is the sum of the batch's `work`."""
        total, steps = jnp.maximum(total, 1), self.steps(tiling)
        # Rounding down keeps the runs within `max_runs`.
        share = (steps.astype(jnp.float32) * (tiling.runs(total) + 0.25) / total).astype(jnp.int32)
        return jnp.maximum(jnp.minimum(share, div(steps, tiling.min_steps)), 1)

    def item(self, rank: jax.Array, splits: jax.Array, options: Options, group: int, tiling: Tiling) -> Item:
        """Number `rank` of a sequence's items."""
        # Later rows see more keys: starting them first leaves the short items to fill the last wave.
        first_row, split = (self.tiles(tiling) - 1 - lax.div(rank, splits)) * tiling.rows, lax.rem(rank, splits)
        last_row = jnp.minimum(first_row + tiling.rows, self.rows) - 1
        start = div(options.visible(self.q_offset + div(first_row, group), self.high)[0], tiling.align) * tiling.align
        end = options.visible(self.q_offset + div(last_row, group), self.high)[1]
        steps = jnp.where(end > self.low, cdiv(jnp.maximum(end - start, 0), tiling.keys), jnp.int32(0))
        skipped, until = lax.div(steps * split, splits), lax.div(steps * (split + 1), splits)
        return Item(
            self.sequence, self.q_start, self.q_offset, self.rows, first_row, self.low, self.high,
            start + skipped * tiling.keys, until - skipped, split, splits,
        )  # fmt: skip


def plan(sequences: Sequences, options: Options, group: int, tiling: Tiling) -> jax.Array:
    """`[tiles + max_runs, fields]`: an `Item` in each row."""
    workload = Workload.of(jnp.arange(sequences.q_len.size, dtype=jnp.int32), sequences, options, group)
    tiles = workload.tiles(tiling)
    splits, counts = jnp.ones_like(tiles), tiles
    if tiling.max_runs:
        splits = workload.splits(tiling, jnp.sum(workload.work(tiling)))
        counts = jnp.concatenate([jnp.where(splits > 1, tiles * splits, 0), jnp.where(splits > 1, 0, tiles)])

    owner, rank, needed = owners(counts, tiling.tiles + tiling.max_runs)
    workload, splits = jax.tree.map(lambda x: pick(jnp.concatenate([x, x]), owner), (workload, splits))
    item = workload.item(rank, splits, options, group, tiling)._replace(rows=jnp.where(needed, workload.rows, 0))
    # A stack would become a kernel that works out each field on a branch of its own, one after another.
    return lax.select_n(*jnp.broadcast_arrays(jnp.arange(len(item), dtype=jnp.int32), *(x[:, None] for x in item)))
