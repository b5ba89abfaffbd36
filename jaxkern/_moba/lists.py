"""Inverts a selection: from each query's blocks to each block's queries, cut into runs of bounded length.

An entry is one pick of one query, numbered by its place in a box of the array of picks. A stable sort by block lines
the entries up, so the lists take the same memory however skewed the routing is, and come out the same every time.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._common.sorting import count_below


@dataclasses.dataclass(frozen=True)
class Box:
    """The extent of the queries that one launch takes. It spans several batch rows only if it has all of each."""

    batch: int
    tokens: int
    kv_heads: int
    group: int
    picks: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.batch, self.tokens, self.kv_heads * self.group

    @property
    def entries(self) -> int:
        return math.prod(self.shape) * self.picks


class Pieces(NamedTuple):
    """How a kernel cuts a block. The last piece may reach past it, and those rows are neither read nor written."""

    size: int  # Of the block.
    keys: int  # In a piece.

    @property
    def number(self) -> int:
        return pl.cdiv(self.size, self.keys)

    @property
    def ragged(self) -> bool:
        return self.size % self.keys != 0


class Run(NamedTuple):
    """Some of one block's list: the work of one block of a kernel's grid."""

    first: Any  # Its place among the sorted entries.
    count: Any  # Zero for the runs that a selection does not need.
    batch: Any  # Within the box, as is `kv_head`.
    kv_head: Any
    first_key: Any


class Lists(NamedTuple):
    """As arrays, or as a kernel's references."""

    entries: Any
    runs: Any  # [runs, fields of `Run`].
    origin: Any  # [3]: the box's first batch row, token and KV head.

    def run(self, index: jax.Array) -> Run:
        return Run(*(self.runs[index, i] for i in range(len(Run._fields))))


def invert(picked: jax.Array, first_keys: jax.Array, box: Box, origin: tuple, longest: int) -> Lists:
    """For the slots `picked [*box.shape, picks]`, negative for none, and the rows' `first_keys [batch, slots]`."""
    slots = first_keys.shape[1]
    lists = box.batch * box.kv_heads * slots
    batch, head = (lax.broadcasted_iota(jnp.int32, picked.shape, axis) for axis in (0, 2))
    narrow = jnp.uint16 if lists < 2**16 else jnp.uint32  # A radix sort takes a pass for each byte.
    keys = jnp.where(picked < 0, lists, (batch * box.kv_heads + head // box.group) * slots + picked).astype(narrow)
    keys, entries = lax.sort_key_val(keys.reshape(-1), jnp.arange(box.entries, dtype=jnp.int32))
    bounds = count_below(keys, jnp.arange(lists + 1, dtype=narrow))

    runs = pl.cdiv(jnp.diff(bounds), jnp.int32(longest))
    ends = jnp.cumsum(runs, dtype=jnp.int32)
    run = jnp.arange(min(lists, box.entries) + box.entries // longest, dtype=jnp.int32)
    owner = jnp.minimum(count_below(ends, run + 1), lists - 1)
    first = bounds[owner] + (run - (ends - runs)[owner]) * longest
    batch, kv_head, slot = jnp.unravel_index(owner, (box.batch, box.kv_heads, slots))
    table = Run(first, (bounds[owner + 1] - first).clip(0, longest), batch, kv_head, first_keys[batch, slot])
    return Lists(entries, jnp.stack(table, axis=1, dtype=jnp.int32), jnp.array(origin, jnp.int32))
