"""The band of tiles that a tile of rows meets. Rows are queries in the forward kernel and keys in the backward."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.spans import Ranges, library_of, pad_tokens
from jaxkern._gpu import fragments
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.masks import keep_columns


class Bands(NamedTuple):
    """For a batch, or for one row that stands for all, as arrays or as a kernel's references."""

    ranges: Ranges  # [B, rows]: the columns that each row meets.
    steps: Any  # [B, tiles, 2]: the first tile of columns that any of a tile's rows meets, and how many there are.
    common: Any  # [B, rows / 64, 2]: the columns that all of a warpgroup's rows meet.

    @staticmethod
    def of(ranges: Ranges, rows: int, columns: int) -> "Bands":
        """For tiles of `rows` by `columns`."""
        xp = library_of(ranges.low)
        ranges = Ranges(*(pad_tokens(xp.where(ranges.any, x, 0), rows) for x in ranges))
        cut = lambda x, size: x.reshape(len(x), -1, size)
        end = (cut(ranges.high, rows).max(2) + (columns - 1)) // columns
        first = xp.minimum(cut(xp.where(ranges.any, ranges.low, 2**31 - 1), rows).min(2) // columns, end)
        common = cut(ranges.low, fragments.ROWS).max(2), cut(ranges.high, fragments.ROWS).min(2)
        return Bands(ranges, xp.stack([first, end - first], 2), xp.stack(common, 2))

    def steps_of(self, batch: jax.Array, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        """In a kernel: a tile's two `steps`."""
        return self.steps[self._row(batch), tile, 0], self.steps[self._row(batch), tile, 1]

    def _row(self, batch: jax.Array) -> jax.Array | int:
        return batch if self.steps.shape[0] > 1 else 0

    def mask(self, batch: jax.Array, first_row: jax.Array) -> "Mask":
        """In a kernel: for the 64 rows from `first_row`."""
        row = self._row(batch)
        ranges = Ranges(*(by_row.gather(ref.at[row], fragments.numbers(first_row)) for ref in self.ranges))
        group = lax.div(first_row, jnp.int32(fragments.ROWS))
        return Mask(ranges, Ranges(self.common[row, group, 0], self.common[row, group, 1]))


class Mask(NamedTuple):
    rows: Ranges
    common: Ranges

    def __call__(self, values: jax.Array, first_column: jax.Array, fill: float) -> jax.Array:
        """`fill` outside each row's range. Most tiles lie inside all of them, and skip the work."""
        begun = first_column >= self.common.low

        def masked() -> jax.Array:
            low, high = (x - first_column for x in self.rows)
            ends = lambda: keep_columns(values, None, high, fill)  # Half the work, on a query's diagonal.
            return lax.cond(begun, ends, lambda: keep_columns(values, low, high, fill))

        return lax.cond(begun & (first_column + values.shape[1] <= self.common.high), lambda: values, masked)


def rows_of(batch: jax.Array, first_token: jax.Array, head: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """In a kernel: 64 tokens' rows of an array `[B, T, H, D]` seen as `[B · T · H, D]`; −1 past the last token."""
    token = fragments.numbers(first_token)
    return jnp.where(token < shape[1], (batch * shape[1] + token) * shape[2] + head, -1)
