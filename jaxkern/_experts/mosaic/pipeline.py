"""What the two persistent kernels share: their shape, the producer's gather of rows, and the way out for results.

A block has a producer and two consumer warpgroups. A stage is 64 deep, and holds four left operands of 64 × 64, two
for each consumer, and one right operand that all four multiply.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxkern._gpu import cp_async, fragments, launch, roles, rows
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles

CONSUMERS = 2
BANDS = 2  # A consumer's left operands: each is 64 rows of the product, the height of a wgmma.
_BARRIER_BYTES = 2048
_MOST_LAG = 3


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Source:
    """An operand whose row `r` is `x[order[r] // top]`, or without an `order` just `x[r]`."""

    x: Any
    order: Any = None
    top: int = dataclasses.field(default=1, metadata={"static": True})

    def look_up(self, start: jax.Array, count: jax.Array) -> jax.Array:
        """Starts to find the 64 rows from `start`, of which `count` exist. `rows` completes it."""
        wanted = jnp.where(fragments.numbers() < count, fragments.numbers(start), -1)
        return wanted if self.order is None else rows.gather(self.order, wanted)

    def rows(self, found: jax.Array, count: jax.Array) -> jax.Array:
        """The rows of `x`, and −1 for those that do not exist."""
        return jnp.where(fragments.numbers() < count, launch.divide(found, self.top)[0], -1)


def turns(items: jax.Array | int, worker: jax.Array, workers: int) -> jax.Array:
    """How many of `items` fall to a worker, which takes every `workers`th."""
    return launch.divide(items - worker + (workers - 1), workers)[0]


def room(height: int) -> int:
    """The bytes of shared memory for the stages, beside results of this many rows."""
    return launch.SHARED_BYTES - _BARRIER_BYTES - CONSUMERS * _staged_tiles(height) * tiles.BYTES


def _lag(ring: Ring, batch: int) -> int:
    """A consumer holds one stage while it waits for the next `batch`, and the producer must be able to reach those."""
    assert ring.stages > batch
    return min(ring.stages - batch - 1, _MOST_LAG)


def publish(ring: Ring, item: jax.Array, batch: int = 1) -> None:
    """Producer: has started the item's `cp_async` copies. Hands over an earlier item, once its copies are in.

    A consumer calls `cp_async.show_to_wgmma` when it has waited for `batch` items.
    """
    lag = _lag(ring, batch)
    cp_async.commit()
    cp_async.wait(lag)
    pl.when(item >= lag)(lambda: plgpu.barrier_arrive(ring.full.at[ring.stage(item - lag)]))


def publish_last(ring: Ring, items: jax.Array, batch: int = 1) -> None:
    cp_async.wait(0)
    first = jnp.maximum(items - _lag(ring, batch), 0)
    pl.loop(first, items)(lambda item: plgpu.barrier_arrive(ring.full.at[ring.stage(item)]))


def _staged_tiles(height: int) -> int:
    return max(height // tiles.SIZE, BANDS)


def staging(height: int, dtype: DTypeLike) -> Any:
    """The scratch for `store`."""
    return tiles.shared(CONSUMERS, _staged_tiles(height), dtype=dtype)


class Piece(NamedTuple):
    """A tile of results, and where its first `height` rows go. A height of 0 or less drops it."""

    values: jax.Array
    target: Any
    row: jax.Array
    column: jax.Array
    height: jax.Array


def store(staged: Any, pieces: Iterable[Piece], *, transposed: bool, whole: bool = False) -> None:
    """Consumer: sends results out through its own staged tiles. With `whole`, each has all its rows or none.

    TMA takes whole tiles, in the background. It would overwrite the next group, so threads copy a group's last rows.
    """

    def send(tile: Any, piece: Piece) -> None:
        columns = pl.ds(piece.column, tiles.SIZE)

        @pl.when(piece.height >= tiles.SIZE)
        def _() -> None:
            plgpu.copy_smem_to_gmem(tile, piece.target.at[pl.ds(piece.row, tiles.SIZE), columns])

        if not whole:
            copy = functools.partial(tiles.copy_rows, tile, piece.target.at[:, columns], piece.row, piece.height)
            pl.when((piece.height > 0) & (piece.height < tiles.SIZE))(copy)

    for batch in itertools.batched(pieces, staged.shape[0]):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        roles.synchronize()
        for n, piece in enumerate(batch):
            tiles.store(staged.at[n], piece.values, transposed=transposed)
        plgpu.commit_smem()
        for n, piece in enumerate(batch):
            send(staged.at[n], piece)
