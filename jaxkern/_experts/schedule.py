"""From routing to work: sorts the picks by expert, and cuts each expert's rows into tiles.

A pick is one of a token's k choices, numbered `token·k + j`. Sorted, pick `order[r]` is row `r`, and each expert has
a group of consecutive rows. All shapes follow from the number of picks, so routing is data and never recompiles.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common.sorting import count_below


class Groups(NamedTuple):
    """Expert `e` has the rows from `starts[e]` to `ends[e]`. Each group starts where the one before it ends."""

    starts: jax.Array
    ends: jax.Array


class Routing(NamedTuple):
    order: jax.Array  # [picks]: each row's pick. Those that name no expert come last.
    rows: jax.Array  # [tokens, k]: each pick's row, or −1 if it names no expert.
    groups: Groups


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tiles:
    """Up to `height` consecutive rows of one group each. The tiles that a routing does not need come last, empty."""

    fields: jax.Array  # [3, slots]: each tile's group, first row and number of rows.
    totals: jax.Array  # [E]: the number of tiles up to and including each group.
    height: int = dataclasses.field(metadata={"static": True})


def groups_of(sizes: jax.Array, rows: int) -> Groups:
    """A negative size counts as 0, and the groups stop at the last row."""
    sizes = sizes.clip(0, rows)
    if rows * len(sizes) < 2**31:
        ends = jnp.minimum(_running_total(sizes), rows)
    else:
        ends = lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes)
    return Groups(jnp.pad(ends[:-1], (1, 0)), ends)


def route(experts: jax.Array, count: int) -> Routing:
    """Sorts `experts [tokens, k]` among `count` experts. The sort is stable, so it is the same on every run."""
    named, picks = (experts >= 0) & (experts < count), jnp.arange(experts.size, dtype=jnp.int32)
    narrow = jnp.uint16 if count < 2**16 else jnp.uint32  # A radix sort takes a pass for each byte.
    keys, order = lax.sort_key_val(jnp.where(named, experts, count).astype(narrow).reshape(-1), picks)
    bounds = count_below(keys, jnp.arange(count + 1, dtype=narrow))
    rows = jnp.zeros_like(order).at[order].set(picks, unique_indices=True, mode="promise_in_bounds")
    # Or XLA hands a kernel both as views of one array, and the second is not aligned.
    groups = lax.optimization_barrier(Groups(bounds[:-1], bounds[1:]))
    return Routing(order, jnp.where(named, rows.reshape(experts.shape), -1), groups)


def most_tiles(rows: int, groups: int, height: int) -> int:
    """Every tile has a row, and every tile but a group's last is full."""
    begun = min(rows, groups)
    return begun + (rows - begun) // height


def tiles_of(groups: Groups, slots: int, height: int) -> Tiles:
    """`slots` tiles, which is at least `most_tiles`."""
    counts = lax.div(groups.ends - groups.starts + (height - 1), jnp.int32(height))
    totals = _running_total(counts)
    place = jnp.arange(slots, dtype=jnp.int32)[:, None] - (totals - counts)[None]
    own, start = (place >= 0) & (place < counts[None]), groups.starts[None] + place * height
    fields = lax.broadcasted_iota(jnp.int32, own.shape, 1), start, jnp.minimum(groups.ends[None] - start, height)
    return Tiles(jnp.sum(jnp.where(own[None], jnp.stack(fields), 0), 2, jnp.int32), totals, height)


def _running_total(x: jax.Array) -> jax.Array:
    """`cumsum` of a short vector, as one fused reduction. On a GPU, XLA's own takes several launches."""
    return jnp.sum(jnp.where(jnp.tri(len(x), dtype=bool), x[None], 0), 1, jnp.int32)
