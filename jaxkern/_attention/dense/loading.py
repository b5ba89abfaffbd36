"""How the dense kernels' producers load a tile of one head's tokens.

TMA is quickest, but it can leave out neither rows nor columns. So two kinds of tile come row by row instead, with zeros
for what is missing: those that have padding, which may hold NaN; and those of heads narrower than the tile.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.spans import pad_tokens
from jaxkern._gpu import cp_async, fragments
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring


def by_token(x: jax.Array, multiple: int) -> jax.Array:
    """`[B, T, H, D]` as the producers read it: a row for each token, in whole tiles."""
    return pad_tokens(x.reshape(*x.shape[:2], -1), multiple)


class Padding(NamedTuple):
    """For a batch, as arrays or as a kernel's references."""

    rows: Any  # [B, T]: each token's number, or −1 if it is padding.
    in_tile: Any  # [B, tiles]: whether a tile has any.

    @staticmethod
    def of(real: jax.Array | None, tile: int) -> "Padding | None":
        if real is None:
            return None
        absent = pad_tokens(~real, tile)
        rows = jnp.where(absent, -1, lax.broadcasted_iota(jnp.int32, absent.shape, 1))
        return Padding(rows, absent.reshape(len(real), -1, tile).any(2).astype(jnp.int32))


class Gathered(Ring):
    """A ring whose items come by `Head.start` and `hand_over`, which leave the fence to the consumers."""

    def wait(self, item: jax.Array | int) -> jax.Array:
        stage = super().wait(item)
        cp_async.show_to_wgmma()
        return stage

    def hand_over(self, item: jax.Array, tiles: int, *, later: int) -> None:
        """Waits for the item's copies, but not for `later` ones."""
        cp_async.wait(later)
        for _ in range(tiles):
            plgpu.barrier_arrive(self.full.at[self.stage(item)])


@dataclasses.dataclass(frozen=True)
class Head:
    """In a producer: one of the `heads` of a batch row, in arrays from `by_token`. A pair is an array and a tile."""

    batch: jax.Array
    number: jax.Array
    heads: int
    padding: Padding | None

    def start(self, first: jax.Array, *pairs: tuple[Ref, Ref]) -> None:
        """Starts to fill the tiles row by row from token `first` on, as one group of `cp_async`."""
        for start in range(0, pairs[0][1].shape[0], fragments.ROWS):
            rows = fragments.numbers(first + start)
            if self.padding is not None:
                rows = by_row.gather(self.padding.rows.at[self.batch], rows)
            for source, tile in pairs:
                own = source.at[self.batch, :, self._columns(source)]
                by_row.fetch(own, rows, tile.at[pl.ds(start, fragments.ROWS)])
        cp_async.commit()

    def load(self, first: jax.Array, barrier: Ref, *pairs: tuple[Ref, Ref]) -> None:
        """Fills the tiles in the quickest way. Each arrives on the barrier once."""
        tokens = pairs[0][1].shape[0]

        def whole() -> None:
            for source, tile in pairs:
                plgpu.copy_gmem_to_smem(
                    source.at[self.batch, pl.ds(first, tokens), self._columns(source)], tile, barrier
                )

        def row_by_row() -> None:
            self.start(first, *pairs)
            cp_async.wait(warpgroup=True)
            for _ in pairs:
                plgpu.barrier_arrive(barrier)

        if any(self._columns(source).size < tile.shape[1] for source, tile in pairs):
            row_by_row()
        elif self.padding is None:
            whole()
        else:
            lax.cond(self.padding.in_tile[self.batch, lax.div(first, jnp.int32(tokens))] != 0, row_by_row, whole)

    def _columns(self, source: Ref) -> Any:
        dim = source.shape[2] // self.heads
        return pl.ds(self.number * dim, dim)
