"""The order in which the dense kernels take their tiles.

The tiles of one KV head read the same rows, so they go together and find those in L2. Within a head the longest go
first. That alone would start the last head's longest tile when the GPU is about to run out of work, so the last few
heads take turns. If there are too many of those, the tiles that run together share little, and wait for memory.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._common import device
from jaxkern._gpu.launch import divide

LAST_WAVES = 3  # The tiles of those last heads are enough to fill every SM this many times.
# But their rows have to fit in half of L2, or else this many tiles of each head have to run at once and share them.
LAST_BYTES, SHARING_TILES = 20 * 2**20, 8


@dataclasses.dataclass(frozen=True)
class Order:
    batch: int
    kv_heads: int
    tiles: int  # For each KV head of each batch row.
    head_bytes: int  # What those tiles stream.

    @property
    def count(self) -> int:
        return self.batch * self.kv_heads * self.tiles

    def locate(self, job: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """In a kernel: a job's batch row, its KV head, and its place among that head's tiles."""
        heads = self.batch * self.kv_heads
        most = max(LAST_BYTES // self.head_bytes, device.sm_count() // SHARING_TILES)
        last = max(1, min(heads, most, pl.cdiv(LAST_WAVES * device.sm_count(), self.tiles)))
        late = job - (heads - last) * self.tiles
        (head, place), (late_place, turn) = divide(job, self.tiles), divide(jnp.maximum(late, 0), last)
        head, place = jnp.where(late < 0, head, heads - last + turn), jnp.where(late < 0, place, late_place)
        return *divide(head, self.kv_heads), place
