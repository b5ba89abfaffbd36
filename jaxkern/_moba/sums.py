"""Sums dK and dV in a fixed order, although several runs may share a block.

Atomic additions have no order, so no two runs may add to the same row. A list's first run adds to its block's rows of
the sums. Each further run gets a block of spare rows behind them for its partial sums, as in split-K, and XLA adds
a list's partial sums up afterwards.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._common.masking import only
from jaxkern._common.sorting import count_below
from jaxkern._moba.lists import Box, Lists, Run

# A run takes at least this many entries for each key of its block. The spare rows are then an eighth of dQ's parts.
ENTRIES_A_KEY = 32


class PartialSums(NamedTuple):
    """For sums of `[box.batch · keys · box.kv_heads + spare_rows, D]`, and runs of at most `run_length`."""

    box: Box
    keys: int
    size: int  # Of a block.
    run_length: int

    @property
    def number(self) -> int:
        """At least as many as there are runs that are not their list's first."""
        return self.box.entries // self.run_length if self._in_a_list else 0

    @property
    def spare_rows(self) -> int:
        return self.number * self.size

    @property
    def _in_a_list(self) -> int:
        """The most partial sums. A query picks a block at most once."""
        return (self.box.tokens * self.box.group - 1) // self.run_length

    @property
    def _first_spare(self) -> int:
        return self.box.batch * self.keys * self.box.kv_heads

    def _survey(self, lists: Lists) -> tuple[jax.Array, jax.Array]:
        """Each run's first row among its block's, and whether it is a further run."""
        run = Run(*lists.runs.T)
        home = (run.batch * self.keys + run.first_key) * self.box.kv_heads + run.kv_head
        return home, (run.count > 0) & jnp.pad(home[1:] == home[:-1], (1, 0))

    def targets(self, lists: Lists) -> jax.Array:
        """`[runs, 2]`: the row to which each run adds for its block's first key, and the step to the next key's."""
        home, further = self._survey(lists)
        spare = self._first_spare + (jnp.cumsum(further, dtype=jnp.int32) - 1) * self.size
        return jnp.stack(
            [jnp.where(further, spare, home), jnp.where(further, 1, self.box.kv_heads)], 1, dtype=jnp.int32
        )

    def fold(self, lists: Lists, sums: jax.Array) -> jax.Array:
        """`sums` with the partial sums added to their blocks, and cleared."""
        homes, further = self._survey(lists)
        run = count_below(jnp.cumsum(further, dtype=jnp.int32), jnp.arange(1, self.number + 1, dtype=jnp.int32))
        home = jnp.take(homes, run, fill_value=len(sums))  # Past the end, for spare rows that no run took.
        partials = sums[self._first_spare :].reshape(self.number, self.size, -1)
        for distance in (1 << n for n in range((self._in_a_list - 1).bit_length())):  # Running sums within each list.
            earlier = only(home[distance:] == home[:-distance], partials[:-distance])
            partials += jnp.pad(earlier, ((distance, 0), (0, 0), (0, 0)))
        last = jnp.pad(home[1:] != home[:-1], (0, 1), constant_values=True)
        rows = jnp.where(last, home, len(sums))[:, None] + jnp.arange(self.size, dtype=jnp.int32) * self.box.kv_heads
        return sums.at[rows].add(partials, mode="drop").at[self._first_spare :].set(0)
