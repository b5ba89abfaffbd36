"""One description of a call, whether it came padded or ragged: every implementation starts from it."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._flash.scale import read_scale
from jaxkern._flash.softmax import Logits
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.packed import is_packed

# Positions and windows are clipped to this, so that their sums and differences fit in int32.
FAR = 2**29


@dataclasses.dataclass(frozen=True)
class Options:
    """What is known at trace time."""

    causal: bool
    window: int | None
    scale: float  # 1 if it is traced: see `Batch.scale`.
    soft_cap: float | None
    max_q_len: int
    ragged: bool  # If not, every sequence has `max_q_len` queries and every token belongs to one.

    def visible(self, position: jax.Array, kv_len: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The query at `position` sees the keys from the first result up to, but without, the second."""
        low = position * 0 if self.window is None else jnp.maximum(position - (self.window - 1), 0)
        return low, jnp.minimum(position + 1, kv_len) if self.causal else position * 0 + kv_len

    def logits(self, scale_ref: Any, sequence: jax.Array) -> Logits:
        """In a Mosaic kernel, where `scale_ref` holds `Batch.scale`."""
        return Logits(read_scale(self.scale, scale_ref, sequence), self.soft_cap)

    def tile_bound(self, sequences: int, tokens: int, rows_per_token: int, tile_rows: int) -> int:
        """The most tiles that a batch can need, if each sequence starts a new one."""
        each = -(-self.max_q_len * rows_per_token // tile_rows)
        return min(sequences * each, (tokens * rows_per_token + sequences * (tile_rows - 1)) // tile_rows)


class Sequences(NamedTuple):
    """`[S]` each. The queries of different sequences never overlap, and all lie inside `q`."""

    q_start: jax.Array
    q_len: jax.Array
    q_offset: jax.Array
    kv_len: jax.Array

    @staticmethod
    def of(
        q_start: jax.Array, q_len: jax.Array, kv_lens: jax.Array, q_offsets: jax.Array | None, capacity: int
    ) -> "Sequences":
        kv_len = jnp.clip(kv_lens, 0, capacity)
        return Sequences(
            q_start, q_len, kv_len - q_len if q_offsets is None else jnp.clip(q_offsets, -FAR, FAR), kv_len
        )

    def keys_seen(self, options: Options) -> tuple[jax.Array, jax.Array]:
        """The range of keys that any of a sequence's queries sees. Whatever lies outside it is padding."""
        low = options.visible(self.q_offset, self.kv_len)[0]
        high = options.visible(self.q_offset + self.q_len - 1, self.kv_len)[1]
        return low, jnp.where(self.q_len > 0, jnp.maximum(low, high), low)


class Batch(NamedTuple):
    q: jax.Array  # [tokens, Hq, D]
    k_pages: Any  # An array, or `PackedPages`.
    v_pages: Any
    sinks: jax.Array | None  # [S, Hq]
    table: jax.Array  # [S, pages]
    sequences: Sequences
    given: tuple  # `kv_lens` and `q_offsets`, flat, as they came. A kernel can read these with no launch before it.
    # Static. Whether the table's real entries count up from 0, in a pool with a tile of keys to spare after them.
    in_order: bool | None = None
    # [S], in range. If given, each sequence has only this KV head of the pool, which all the heads of `q` read.
    heads: jax.Array | None = None
    scale: jax.Array | None = None  # [S], positive, if it is traced.

    @staticmethod
    def of(
        options: Options,
        q: jax.Array,
        cache: PagedKVCache,
        sinks: jax.Array | None,
        table: jax.Array,
        kv_lens: jax.Array,
        cu_q_lens: jax.Array | None,
        q_offsets: jax.Array | None,
        scale: jax.Array | None = None,
    ) -> "Batch":
        """Lays B rows of sequences end to end: `q [B, N, Hq, D]`, `sinks [B, Hq]`, `table [B, S, pages]` and so on."""
        tokens, (_, per_row, pages) = q.shape[1], table.shape
        q_start, q_len = tokens * lax.broadcasted_iota(jnp.int32, kv_lens.shape, 0), jnp.full_like(kv_lens, tokens)
        if cu_q_lens is not None:
            bounds = lax.cummax(jnp.clip(cu_q_lens, 0, tokens), axis=1)
            q_start, q_len = q_start + bounds[:, :-1], jnp.minimum(jnp.diff(bounds), options.max_q_len)
        given = kv_lens.reshape(-1), None if q_offsets is None else q_offsets.reshape(-1)
        sequences = Sequences.of(q_start.reshape(-1), q_len.reshape(-1), *given, pages * cache.page_size)
        sinks, scale = (None if x is None else jnp.repeat(x, per_row, axis=0) for x in (sinks, scale))
        q, table = q.reshape(-1, *q.shape[2:]), table.reshape(-1, pages)
        return Batch(q, cache.k_pages, cache.v_pages, sinks, table, sequences, given, scale=scale)

    def only(self, chosen: jax.Array) -> "Batch":
        """Without the queries of the other sequences."""
        return self._replace(sequences=self.sequences._replace(q_len=jnp.where(chosen, self.sequences.q_len, 0)))

    @property
    def quantized(self) -> bool:
        return is_packed(self.k_pages) or is_packed(self.v_pages)

    @property
    def kv_heads(self) -> int:
        """Of each sequence."""
        return self.k_pages.shape[2] if self.heads is None else 1

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.q.shape[1] // self.kv_heads

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.table.shape[1] * self.k_pages.shape[1]


def pool_head(heads_ref: Any, sequence: jax.Array, kv_head: jax.Array) -> jax.Array:
    """In a kernel: where a sequence's KV head lies in the pool. `heads_ref` holds `Batch.heads`."""
    return kv_head if heads_ref is None else heads_ref[sequence]


def owners(counts: jax.Array, items: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Deals out `items` in order, `counts[i]` to owner `i`: each one's owner, its rank there, and if it has one."""
    item, index = jnp.arange(items, dtype=jnp.int32), jnp.arange(counts.size, dtype=jnp.int32)
    # Launches are what this costs. A few owners unroll into the caller's kernel, and comparing all pairs takes two.
    if counts.size <= 4:
        ends = jnp.stack(list(itertools.accumulate(counts)))
        owner = sum(((end <= item).astype(jnp.int32) for end in ends[:-1]), jnp.zeros_like(item))
    elif counts.size * max(items, counts.size) <= 2**22:
        ends = jnp.sum(jnp.where(index[None] <= index[:, None], counts[None], 0), axis=1, dtype=jnp.int32)
        owner = jnp.sum((ends[None] <= item[:, None]) & (index[None] < counts.size - 1), axis=1, dtype=jnp.int32)
    else:
        ends = jnp.cumsum(counts, dtype=jnp.int32)
        owner = jnp.searchsorted(ends[:-1], item, side="right", method="scan_unrolled").astype(jnp.int32)
    return owner, item - pick(jnp.pad(ends, (1, 0)), owner), item < ends[-1]


def pick(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for an index known to be in range. XLA would give the usual corrections a kernel of their own."""
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
