"""In a kernel: from a run's entries to the rows of q, of k and of the partial results."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._flash.scale import Scale
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import fragments
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import divide
from jaxkern._moba.lists import Box, Lists, Pieces, Run


def entry_tile(lists: Lists, run: Run, index: jax.Array) -> jax.Array:
    """A run's `index`th 64 entries; −1 past its end."""
    place = fragments.numbers(index * 64)
    inside = place < run.count
    return jnp.where(inside, by_row.gather(lists.entries, jnp.where(inside, run.first + place, -1)), -1)


def first_query_row(lists: Lists, box: Box, shape: tuple[int, ...]) -> jax.Array:
    """The box's first row in `q [B, Tq, Hq, D]`, seen as a matrix."""
    return (lists.origin[0] * shape[1] + lists.origin[1]) * shape[2] + lists.origin[2] * box.group


def key_rows(lists: Lists, run: Run, first: Any, pieces: Pieces, shape: tuple[int, ...]) -> jax.Array:
    """The rows in `k [B, T, Hkv, D]` of 64 keys of a run's block, from its `first`."""
    token = fragments.numbers((lists.origin[0] + run.batch) * shape[1] + run.first_key + first)
    return in_block(token * shape[2] + lists.origin[2] + run.kv_head, first, pieces)


def in_block(rows: jax.Array, first: Any, pieces: Pieces) -> jax.Array:
    """The `rows` of 64 keys from a block's `first`, with −1 past its end."""
    return jnp.where(fragments.numbers(first) < pieces.size, rows, -1) if pieces.ragged else rows


def run_logits(lists: Lists, run: Run, scale: Scale, ref: Any) -> Logits:
    """For a kernel whose input `ref` holds the scales, if they are traced."""
    return Logits(scale if ref is None else ref[lists.origin[0] + run.batch])


def query_rows(entries: jax.Array, box: Box, first_row: jax.Array, heads: int) -> jax.Array:
    """Each entry's row in q."""
    token, head = divide(divide(entries.astype(jnp.uint32), box.picks)[0], box.shape[2])
    return jnp.where(entries >= 0, first_row + (token * heads + head).astype(jnp.int32), -1)


def part_rows(entries: jax.Array, piece: jax.Array, pieces: int) -> jax.Array:
    """Where the entries' results from one piece of their block go. Negative entries stay negative."""
    return entries * pieces + piece
