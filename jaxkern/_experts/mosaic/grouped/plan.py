"""How a grouped product is divided into tiles and stages, and which tiles a block takes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._common import device
from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.pipeline import BANDS, CONSUMERS
from jaxkern._experts.schedule import Tiles
from jaxkern._gpu import launch
from jaxkern._gpu.sm90 import tiles
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.layout import BLOCK

PARTS = BLOCK // SIZE  # Stages of x for each stage of codes.
_MOST_CODE_STAGES = 3


class Tile(NamedTuple):
    expert: jax.Array
    start: jax.Array
    height: jax.Array
    part: jax.Array  # Which range of the outputs.


@dataclasses.dataclass(frozen=True)
class Plan:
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
        return PARTS if any(self.bits) else 1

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
        count = min(max(room // (PARTS * size + codes), 2), _MOST_CODE_STAGES)
        return min((room - count * codes) // size, count * PARTS), count

    def turns(self, table: Tiles, worker: jax.Array) -> jax.Array:
        return pipeline.turns(table.totals[table.totals.shape[0] - 1] * self.across, worker, self.workers)

    def tile(self, table: Tiles, worker: jax.Array, turn: jax.Array | int) -> Tile:
        """A turn too many gives a tile of some expert, which is good enough to prefetch from."""
        slot, part = launch.divide(worker + turn * self.workers, self.across)
        expert, start, count = (table.fields[n, jnp.minimum(slot, self.slots - 1)] for n in range(3))
        return Tile(expert, start, count, part)

    def output(self, tile: Tile, consumer: jax.Array | int, band: int) -> jax.Array:
        """A band's first output, which may be past the last."""
        pair = tile.part * CONSUMERS + consumer
        return (pair if self.gated else pair * BANDS + band) * SIZE

    def weight_row(self, tile: Tile, consumer: jax.Array | int, band: int) -> jax.Array:
        """Bands past the last output repeat the last band, and their results are dropped."""
        return tile.expert * self.outputs + jnp.minimum(self.output(tile, consumer, band), self.outputs - SIZE)
