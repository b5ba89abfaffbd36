"""Attends to the picked blocks, as ordinary paged attention over lists.

A list is some rows of Q, and a short page table in one KV head. A query is in several lists, each of which gives a part
of its result, and the parts merge by their LSEs. There are two ways to make the lists:

- By query, for decode. The blocks that all query heads of a KV head have picked make one list with their own block, and
  are loaded once. Each head has one more list for the rest of its picks.
- By block, for prefill. Each block has a list of all the queries that picked it, as in MoBA's own kernels, and one for
  each query head of those that lie in it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.xla import in_chunks, softmax
from jaxkern._common.floats import wide_dtype
from jaxkern._moba.paged.routing import share
from jaxkern._paged.batch import FAR, Batch, Options, Sequences
from jaxkern._paged.call import Results
from jaxkern._paged.indexing import put, take

# Sorting by block pays only once a sequence has many queries to share a load. This many rows fill a decode tile.
BY_QUERY_ROWS = 64
_NONE = jnp.iinfo(jnp.int32).max  # Sorts after every block and every list.

type Attend = Callable[[Batch, Options], Results]


class Tokens(NamedTuple):
    """Neighbouring queries."""

    q: jax.Array  # [n, Hq, D]
    picks: jax.Array  # [n, Hq, top_k]
    sequence: jax.Array  # [n]
    keys: jax.Array  # [n]: its position plus 1, or 0 for padding.


@dataclasses.dataclass(frozen=True)
class _Call:
    attend: Attend
    batch: Batch
    options: Options
    size: int

    def run(
        self, q: jax.Array, queries: Sequences, sequence: jax.Array, head: jax.Array, blocks: jax.Array, longest: int
    ) -> Results:
        """For the rows `q [rows, D]`, in lists of at most `longest`. List `i` sees `blocks[i]`, end to end."""
        batch, pages = self.batch, self.size // self.batch.k_pages.shape[1]
        last = batch.table.shape[1] - 1  # The entries past it are past a list's keys too.
        entries = jnp.minimum(blocks, last // pages)[..., None] * pages + jnp.arange(pages, dtype=jnp.int32)
        table = take(batch.table, sequence[:, None], jnp.minimum(entries, last).reshape(len(blocks), -1))
        scale = None if batch.scale is None else take(batch.scale, sequence)
        given = queries.kv_len, queries.q_offset
        lists = Batch(q[:, None], batch.k_pages, batch.v_pages, None, table, queries, given, heads=head, scale=scale)
        return self.attend(lists, dataclasses.replace(self.options, max_q_len=longest, ragged=True))

    def by_query(self, tokens: Tokens) -> Results:
        """The parts, `[n, Hq, parts, D]` and `[n, Hq, parts]`."""
        (count, q_heads, dim), kv_heads, group = tokens.q.shape, self.batch.kv_heads, self.batch.group
        picks = jnp.where(tokens.picks >= 0, tokens.picks, _NONE).reshape(count, kv_heads, group, -1)
        common = (picks[:, :, :, :, None, None] == picks[:, :, None, None]).any(-1).all(-1)
        # A head that is alone in its group needs only the first list.
        parts, lists = (2, 1 + group) if group > 1 else (1, 1)
        blocks = jnp.concatenate([jnp.where(common, picks, _NONE)[:, :, :1], jnp.where(common, _NONE, picks)], axis=2)
        blocks, shape = blocks[:, :, :lists], (count, kv_heads, lists)
        token, head, place = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
        position = tokens.keys[token] - 1
        has_own = (place == 0) & (position >= 0)
        kv_len = jnp.sum(blocks < _NONE, -1, dtype=jnp.int32) * self.size
        kv_len += jnp.where(has_own, position % self.size + 1, 0)
        own = jnp.where(has_own, position // self.size, _NONE)
        blocks = jnp.sort(jnp.concatenate([blocks, own[..., None]], axis=-1), axis=-1, stable=False)

        q_start = (token * kv_heads + head) * (parts * group) + jnp.where(place == 0, 0, group + place - 1)
        # The rows lie past all their keys, so that causality hides none.
        queries = Sequences(q_start, jnp.where(place == 0, jnp.int32(group), 1), jnp.full_like(kv_len, FAR), kv_len)
        q = jnp.broadcast_to(tokens.q.reshape(count, kv_heads, 1, group, dim), (count, kv_heads, parts, group, dim))
        flat = lambda x: lax.collapse(x, 0, 3)
        queries, sequence = jax.tree.map(flat, (queries, tokens.sequence[token]))
        out, lse = self.run(q.reshape(-1, dim), queries, sequence, flat(head), flat(blocks), longest=group)
        by_head = lambda x: (
            x.reshape(count, kv_heads, parts, group, -1).swapaxes(2, 3).reshape(count, q_heads, parts, -1)
        )
        return by_head(out), by_head(lse)[..., 0]

    def by_block(self, tokens: Tokens) -> Results:
        """Likewise."""
        batch, (count, q_heads, dim), size = self.batch, tokens.q.shape, self.size
        sequences, slots, kv_heads = len(batch.table), -(-batch.capacity // size), batch.kv_heads
        own = jnp.broadcast_to(((tokens.keys - 1) // size)[:, None, None], (count, q_heads, 1))
        blocks = jnp.concatenate([tokens.picks, own], axis=-1)
        (_, _, parts), entries = blocks.shape, blocks.size
        token, q_head, part = (lax.broadcasted_iota(jnp.int32, blocks.shape, axis) for axis in range(3))
        # A list is named by its sequence, its lane and its block. The lanes are the KV heads, and then the query heads.
        lane = jnp.where(part < parts - 1, q_head // batch.group, kv_heads + q_head)
        name = (tokens.sequence[token] * (kv_heads + q_heads) + lane) * slots + blocks
        numbers = jnp.arange(entries, dtype=jnp.int32)
        # The sort is stable, so the queries in a block stay in the order of their positions.
        name, entry = lax.sort((jnp.where(blocks >= 0, name, _NONE).reshape(-1), numbers), num_keys=1)

        lists = min(count * q_heads * (parts - 1), sequences * kv_heads * (slots - 1))
        lists += q_heads * min(count, 2 * sequences + count // size)
        listed = name < _NONE
        first = listed & (name != jnp.pad(name[:-1], (1, 0), constant_values=-1))
        bounds = jnp.full(lists + 1, jnp.sum(listed, dtype=jnp.int32))
        bounds = put(bounds, numbers, first, jnp.cumsum(first, dtype=jnp.int32) - 1)
        q_start, q_len = bounds[:-1], jnp.diff(bounds)
        rest, block = divmod(jnp.where(q_len > 0, take(name, q_start), 0), slots)
        sequence, lane = divmod(rest, kv_heads + q_heads)
        position = tokens.keys[take(entry, q_start) // (q_heads * parts)] - 1
        q_offset = jnp.where(lane < kv_heads, size, position % size)
        head = jnp.where(lane < kv_heads, lane, (lane - kv_heads) // batch.group)

        # Widened, because the gradients of a query's parts add up.
        q = take(tokens.q.reshape(-1, dim).astype(wide_dtype(tokens.q.dtype)), entry // parts).astype(tokens.q.dtype)
        queries = Sequences(q_start, q_len, q_offset, jnp.full_like(q_len, size))
        longest = min(count, self.options.max_q_len) * batch.group
        out, lse = self.run(q, queries, sequence, head, block[:, None], longest)
        row = jnp.zeros_like(numbers).at[entry].set(numbers, unique_indices=True).reshape(blocks.shape)
        return take(out.reshape(-1, dim), row), take(lse.reshape(-1), row)


def attend(run: Attend, batch: Batch, picks: jax.Array, *, options: Options, size: int, room: int) -> Results:
    """`(out, lse)`, for picks that are distinct earlier blocks or −1. Tokens take turns to fit about `room` bytes."""
    (count, q_heads, dim), top_k, call = batch.q.shape, picks.shape[-1], _Call(run, batch, options, size)
    q_start, q_len, q_offset, _ = batch.sequences
    token = jnp.arange(count, dtype=jnp.int32)
    sequence = jnp.sum((q_start + q_len)[None, :-1] <= token[:, None], axis=1, dtype=jnp.int32)
    row = token - q_start[sequence]
    keys = jnp.where((row >= 0) & (row < q_len[sequence]), jnp.maximum(q_offset[sequence] + row + 1, 0), 0)

    by_query = min(options.max_q_len, count // len(batch.table)) * batch.group <= BY_QUERY_ROWS
    names = len(batch.table) * (batch.kv_heads + q_heads) * -(-batch.capacity // size)
    by_query |= names >= _NONE  # The lists by block could not be named in 32 bits.
    # A part has its row of Q, its result and its indices. A list by query also has a table and compares its picks.
    part_bytes, pages = 2 * dim * batch.q.dtype.itemsize + 32, size // batch.k_pages.shape[1]
    head_bytes = 2 * part_bytes + (top_k + 1) * (8 * pages + batch.group) if by_query else (top_k + 1) * part_bytes

    def some_tokens(_: jax.Array, *arrays: jax.Array) -> Results:
        tokens = Tokens(*(x[0] for x in arrays))
        tokens = tokens._replace(picks=jnp.where(tokens.keys[:, None, None] > 0, tokens.picks, -1))
        outs, lses = call.by_query(tokens) if by_query else call.by_block(tokens)
        weights, lse = softmax(lses, lses != -jnp.inf)
        return jnp.sum(weights[..., None] * outs, axis=2).astype(outs.dtype)[None], lse[None]

    arrays = batch.q, picks.reshape(count, q_heads, top_k), sequence, keys
    out, lse = in_chunks(some_tokens, share(count, room // (q_heads * head_bytes)), *(x[None] for x in arrays))
    return out[0], lse[0]
