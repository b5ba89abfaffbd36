"""Brings tiles of K and V from their pages into shared memory, and masks the scores computed from them.

`copy_tile` is the only code that knows how pages are stored: what follows it sees 16-bit swizzled tiles.
A tile of keys is made of chunks, each inside one page and moved by one TMA copy. Nothing outside the pool is read:
a chunk in the sequence's padding repeats a real one, and one on a page outside the pool, a hole, reads page 0.
Scratch that holds its pages in order takes one copy for a whole tile, padding and holes included.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row
from jaxkern._gpu.masks import keep_columns
from jaxkern._gpu.ring import Ring
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.plan import Item, div

MAX_KEYS = 128  # In a tile.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The shape of a kernel that streams K and V past its rows of queries."""

    consumers: int
    keys: int  # In a tile.
    k_stages: int
    v_stages: int
    k_width: int  # Columns in a stage.
    v_width: int
    overlap: bool = True  # See `Mainloop`.
    ping_pong: bool = True  # Where the softmax is short, waiting for a turn costs more than it saves.

    @property
    def rows(self) -> int:
        return self.consumers * fragments.ROWS


class Chunks(NamedTuple):
    """Where one tile of keys lies."""

    first_key: jax.Array
    slots: list[jax.Array]  # Each copy's first row in the pool.
    holes: jax.Array  # A bit for each chunk.


@dataclasses.dataclass(frozen=True)
class Paging:
    """A pool seen as `[pages · page_size, Hkv · D]`, and how tiles of `keys` keys are cut from it."""

    pages: int
    page_size: int
    keys: int
    in_order: bool

    @staticmethod
    def of(batch: Batch, keys: int) -> "Paging":
        return Paging(batch.k_pages.shape[0], batch.k_pages.shape[1], keys, bool(batch.in_order))

    def inputs(self, batch: Batch) -> dict[str, jax.Array]:
        """What a kernel needs to read its pages."""
        k, v = (x.reshape(self.pages * self.page_size, -1) for x in (batch.k_pages, batch.v_pages))
        return {"k": k, "v": v, "table": batch.table}

    @property
    def chunk(self) -> int:
        return math.gcd(self.page_size, self.keys)

    @property
    def chunks(self) -> int:
        return self.keys // self.chunk

    @property
    def copies(self) -> int:
        return 1 if self.in_order else self.chunks

    def find(
        self, table_ref: Any, sequence: jax.Array, first_key: jax.Array, low: jax.Array, high: jax.Array
    ) -> Chunks:
        """Looks a tile up in the table. The sequence's keys, `[low, high)`, must not be empty."""
        per_page = self.page_size // self.chunk
        first, lowest, highest = (div(key, self.chunk) for key in (first_key, low, high - 1))
        slots, holes = [], jnp.int32(0)
        for i in range(self.chunks):
            chunk = jnp.minimum(jnp.maximum(first + i, lowest), highest)
            entry = div(chunk, per_page)
            page = table_ref[sequence, entry]
            hole = (page < 0) | (page >= self.pages)
            slots.append((jnp.where(hole, 0, page) * per_page + chunk - entry * per_page) * self.chunk)
            holes |= jnp.where(hole, jnp.int32(1 << i), 0)
        if self.in_order:
            slots = [sequence * (table_ref.shape[1] * self.page_size) + first_key]
        return Chunks(first_key, slots, holes)

    def copy_tile(self, pool_ref: Any, chunks: Chunks, column: jax.Array, tile_ref: Any, barrier: Any) -> None:
        """Starts the copies of a tile's columns from `column` on. Each arrives on `barrier`."""
        rows = self.keys // self.copies

        def copy(i: int) -> None:
            source = pool_ref.at[pl.ds(chunks.slots[i], rows), pl.ds(column, tile_ref.shape[1])]
            plgpu.copy_gmem_to_smem(source, tile_ref.at[pl.ds(i * rows, rows)], barrier)

        roles.share_among_warps(self.copies, copy)

    def in_hole(self, holes: jax.Array, key: jax.Array) -> jax.Array:
        """For keys counted from the tile's first."""
        return (jnp.right_shift(holes + 0 * key, div(key, self.chunk)) & 1) != 0

    def is_real(self, chunks: Chunks, key: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """Whether keys, counted from the tile's first, are neither padding nor in a hole."""
        return (key >= low - chunks.first_key) & (key < high - chunks.first_key) & ~self.in_hole(chunks.holes, key)

    def slots_of(self, row_ref: Any, key: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """Each key's row in the pool, by its sequence's row of the table; −1 for padding and holes."""
        entry = div(key, self.page_size)
        inside = (key >= low) & (key < high)
        page = by_row.gather(row_ref, jnp.where(inside, entry, -1))
        return jnp.where(inside & (page >= 0) & (page < self.pages), key + (page - entry) * self.page_size, -1)

    def ring(self, stages: int, width: int, dtype: Any, consumers: int) -> tuple[Ring, Any]:
        """The scratch types for `send`: a ring of tiles, and each stage's holes."""
        tiles = smem.tiled(stages, self.keys, width, dtype=dtype)
        ring = Ring.allocate(tiles, stages, copies=self.copies, consumers=consumers, spare=1)
        return ring, plgpu.SMEM((stages,), jnp.int32)

    def send(
        self, scratch: tuple, n: jax.Array, pool_ref: Any, chunks: Chunks, column: jax.Array, item: Item, *, scrub: bool
    ) -> None:
        """Producer: fills the ring's item `n`.

        A masked score weighs its row by zero, and zero times NaN is NaN. So with `scrub`, a tile that holds
        padding lands on the ring's spare barrier, and is handed on once that padding is zero.
        """
        ring, holes = scratch
        stage = ring.reserve(n)
        holes[stage] = chunks.holes
        if not scrub:
            self.copy_tile(pool_ref, chunks, column, ring.at(stage), ring.full.at[stage])
            return
        padded = (chunks.first_key < item.low) | (chunks.first_key + self.keys > item.high) | (chunks.holes != 0)
        self.copy_tile(pool_ref, chunks, column, ring.at(stage), ring.full.at[jnp.where(padded, ring.stages, stage)])

        @pl.when(padded)
        def _() -> None:
            plgpu.barrier_wait(ring.full.at[ring.stages])
            self._zero_padding(ring.at(stage), chunks, item)
            plgpu.commit_smem()
            pl.loop(0, self.copies)(lambda _: plgpu.barrier_arrive(ring.full.at[stage]))

    def _zero_padding(self, tile_ref: Any, chunks: Chunks, item: Item) -> None:
        panels = tile_ref.shape[1] // 64

        @pl.loop(jnp.int32(0), jnp.int32(self.keys // 64 * panels))  # In small pieces: the producer has few registers.
        def _(i: jax.Array) -> None:
            row, column = div(i, panels) * 64, lax.rem(i, jnp.int32(panels)) * 64
            piece = tile_ref.at[pl.ds(pl.multiple_of(row, 64), 64), pl.ds(pl.multiple_of(column, 64), 64)]
            values = piece[...]
            real = self.is_real(chunks, fragments.numbers(row), item.low, item.high).astype(jnp.int32)
            piece[...] = jnp.where(per_row(real, values) != 0, values, jnp.zeros_like(values))

    def mask(
        self, values: jax.Array, fill: float, options: Options, item: Item, group: int, first_row: jax.Array,
        first_key: jax.Array, holes: jax.Array,
    ) -> jax.Array:  # fmt: skip
        """Consumer: `fill` where one of 64 rows does not see a key. Most tiles need no mask, and skip the work."""
        visible = lambda row: options.visible(item.position(row, group), item.high)
        key = lambda: plgpu.broadcasted_iota(jnp.int32, values.shape, 1, layout=fragments.MATRIX)

        def masked() -> jax.Array:
            low, high = visible(fragments.numbers(first_row))
            kept = keep_columns(values, None if options.window is None else low - first_key, high - first_key, fill)
            return lax.cond(holes != 0, lambda: jnp.where(self.in_hole(holes, key()), fill, kept), lambda: kept)

        whole = (first_key >= visible(first_row + 63)[0]) & (first_key + self.keys <= visible(first_row)[1])
        return lax.cond(~whole | (holes != 0), masked, lambda: values)
