"""Cuts sequences into pieces, which are scanned side by side.

The pieces of all sequences are numbered together. Those of one sequence are neighbours, in the direction of travel.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.sequences import Span
from jaxkern._gpu import launch
from jaxkern._gpu.ptx import Ref


class Piece(NamedTuple):
    """Number `place` of a sequence's `parts` pieces."""

    span: Span[jax.Array]
    place: jax.Array
    parts: jax.Array | int

    @property
    def is_last(self) -> jax.Array:
        return self.place == self.parts - 1


@dataclasses.dataclass(frozen=True)
class Cuts:
    """How to read a table of spans as pieces."""

    total: int
    split: int  # Pieces from this number on are whole sequences.
    parts: int | None  # Of every sequence. With None, the table has a row for each piece: a span, place and parts.
    segments: int = 1  # Of each piece, which are summarised side by side.

    def read(self, table: Ref, number: jax.Array) -> Piece:
        if self.parts is not None:
            sequence, place = launch.divide(number, self.parts)
            return Piece(chunks.read_span(table, sequence), place, self.parts)
        *span, place, parts = lax.optimization_barrier([table[number, n] for n in range(table.shape[1])])
        return Piece(Span(*span), place, parts)


def alike(sequences: int, parts: int) -> Cuts:
    """Every sequence in as many pieces."""
    return Cuts(sequences * parts, sequences * parts if parts > 1 else 0, parts)


def share[T: (int, jax.Array)](length: T, of: T, room: int) -> T:
    """How many of `room` pieces a sequence gets. Rounding up only from ¾ mostly keeps them to one wave."""
    return (4 * room * length + of) // (4 * of)


def most_split(room: int) -> int:
    """How many pieces the split sequences can have in all. A share of 2 or more is at most a seventh too large."""
    return room + room // 7


def by_length(spans: jax.Array, room: int, most: int) -> tuple[Cuts, jax.Array]:
    """Each sequence in its `share` of pieces, from 1 to `most`, longest sequence first. Also returns their table."""
    total = len(spans) + room - 1  # A sequence's pieces after the first are fewer than its exact share.
    lengths = chunks.chunk_count(Span(*spans.T).length)
    parts = jnp.clip(share(lengths, jnp.maximum(lengths.sum(), 1), room), 1, most)
    order = jnp.arange(len(spans))
    before = (lengths > lengths[:, None]) | ((lengths == lengths[:, None]) & (order < order[:, None]))
    places = jnp.arange(total, dtype=jnp.int32)[:, None] - jnp.where(before, parts, 0).sum(1, dtype=jnp.int32)
    owns = (places >= 0) & (places < parts)

    # A number that no sequence owns is an empty sequence with no state.
    nothing = (*Span(row=0, start=0, length=0, chunk=0, read=-1, write=-1), 0, 1)
    columns = [
        jnp.where(owns, x - default, 0).sum(1, dtype=jnp.int32) + default
        for x, default in zip((*spans.T, places, parts), nothing, strict=True)
    ]
    return Cuts(total, min(total, most_split(room)), None), jnp.stack(columns, axis=1)
