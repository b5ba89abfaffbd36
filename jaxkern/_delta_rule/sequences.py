"""How tokens form sequences, documents and chunks. Plain JAX, for the Mosaic and the Triton kernels."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._common.masking import only
from jaxkern._delta_rule.config import DeltaRuleConfig

_MOST_RECURRENT_TOKENS = 8
CHUNK = 64
# The kernels' log decay is in base 2, and this is its floor. 2^WIPE is exactly 0 in float32, so a wipe (g = −inf, or a
# document's start) needs no mask, and differences of γ stay finite and accurate.
WIPE = -160.0


class Span[T](NamedTuple):
    """Where a sequence lies. A table of spans is int32 `[sequences, 6]`."""

    row: T
    start: T  # Its first token in that row.
    length: T
    chunk: T  # Its first chunk in that row.
    read: T  # The state it starts from; −1 is a zero state.
    write: T  # Where its last state goes; −1 is nowhere.


def is_recurrent(config: DeltaRuleConfig, longest: int) -> bool:
    """Whether sequences of at most `longest` tokens take the recurrent form."""
    return longest <= _MOST_RECURRENT_TOKENS if config.form is None else config.form == "recurrent"


def whole_rows(rows: int, length: int) -> jax.Array:
    """The table of spans for a batch in which each row is a sequence, with a state of its own."""
    row, zero = np.arange(rows), np.zeros(rows)
    return jnp.asarray(np.stack(Span(row, zero, zero + length, zero, row, row), axis=1).astype(np.int32))


def with_documents(g: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
    """The log decay that wipes the state where a document follows another, and keeps it across padding."""
    if segment_ids is None:
        return g
    live = segment_ids >= 0
    after_first = lax.broadcasted_iota(jnp.int32, live.shape, 1) > jnp.argmax(live, axis=1, keepdims=True)
    starts = after_first & (segment_ids != jnp.roll(segment_ids, 1, axis=1))
    return only(live, jnp.where(jnp.expand_dims(starts, range(2, g.ndim)), -jnp.inf, g))


def in_pool(slots: jax.Array, size: int) -> jax.Array:
    return jnp.where((slots >= 0) & (slots < size), slots, -1)


def in_bounds(
    starts: jax.Array, lengths: jax.Array, read_slots: jax.Array, write_slots: jax.Array, total: int, slots: int
) -> Span[jax.Array]:
    """Spans within one row of `total` tokens and a pool of `slots`, whatever the indices hold."""
    starts = jnp.clip(starts, 0, total)
    lengths = jnp.where(in_pool(write_slots, slots) >= 0, jnp.clip(lengths, 0, total - starts), 0)
    reads, writes = (jnp.where(lengths > 0, in_pool(x, slots), -1) for x in (read_slots, write_slots))
    return Span(jnp.zeros_like(starts), starts, lengths, jnp.zeros_like(starts), reads, writes)


def cut_into_chunks(span: Span[jax.Array], total: int, rows: int) -> tuple[Span[jax.Array], jax.Array, jax.Array]:
    """Gives each sequence chunks of its own. Also returns each chunk's first token, and which of its 64 are live.

    Sequence `i` starts at chunk `start // 64 + i`, which leaves room for all the earlier ones if no two overlap. So a
    sequence first loses any tokens that an earlier one has. The tokens and sequences are those of `rows` equal batches,
    end to end, and so are the chunks.
    """
    sequences, each = len(span.start), total // rows
    row = np.arange(sequences, dtype=np.int32) // (sequences // rows)
    ends = lax.cummax(jnp.where(span.length > 0, span.start + span.length, row * each))
    taken = jnp.maximum(jnp.pad(ends[:-1], (1, 0)), row * each)
    starts = jnp.where(span.length > 0, jnp.maximum(span.start, taken), taken)
    first = (starts - row * (each % CHUNK)) // CHUNK + jnp.arange(sequences, dtype=jnp.int32)
    chunk = jnp.arange(rows * (each // CHUNK) + sequences, dtype=jnp.int32)
    owner = jnp.maximum(jnp.searchsorted(first, chunk, side="right", method="scan_unrolled") - 1, 0)
    origins = starts[owner] + (chunk - first[owner]) * CHUNK
    positions = origins[:, None] + jnp.arange(CHUNK, dtype=jnp.int32)
    live = (positions >= starts[owner, None]) & (positions < ends[owner, None])
    return span._replace(start=starts, length=ends - starts, chunk=first), jnp.clip(origins, 0, total - 1), live


def places(origins: jax.Array, live: jax.Array, total: int) -> jax.Array:
    """Each token's place among the rows of all chunks. One in no sequence has a place past the last."""
    tokens = jnp.where(live, origins[:, None] + jnp.arange(CHUNK, dtype=jnp.int32), total).ravel()
    return jnp.full(total, live.size, jnp.int32).at[tokens].set(jnp.arange(live.size, dtype=jnp.int32), mode="drop")


def with_own_states(span: Span[jax.Array]) -> Span[jax.Array]:
    """Sequence `i` reads and writes state `i`, if it runs."""
    own = jnp.where(span.write >= 0, jnp.arange(len(span.write), dtype=jnp.int32), -1)
    return span._replace(read=own, write=own)


def extents(tokens: int, count: int, cu_seqlens: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each sequence's start and length. One that is skipped is empty, and an empty one starts past the last token."""
    offsets = cu_seqlens.clip(0, tokens)
    length = jnp.where((slots >= 0) & (slots < count), jnp.diff(offsets).clip(0), 0)
    return jnp.where(length > 0, offsets[:-1], tokens), length


def live_and_starts(tokens: int, count: int, cu_seqlens: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which tokens belong to a sequence with one of the `count` slots, and which begin one."""
    start, length = extents(tokens, count, cu_seqlens, slots)
    ends = jnp.zeros(tokens, jnp.int32).at[start].max(start + length, mode="drop")
    return jnp.arange(tokens) < lax.cummax(ends), ends > 0


def in_whole_windows(pool: jax.Array) -> bool:
    """Whether Mosaic's recurrent kernel can use this pool. It has no predicated access to 16-bit values."""
    return pool.dtype.itemsize > 2 or (pool.shape[-2] in (64, 128, 256) and pool.shape[-1] % 64 == 0)
