"""Picks each query's earlier blocks from the means of their pages.

The queries are cut into tiles, each of one sequence. To MoBA's routing kernel a tile is a batch row, which has its
sequence's means beside it. Gathering those would be most of a decode step, which reads them where they lie instead.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxkern._attention.spans import Ranges
from jaxkern._attention.xla import by_kv_head, in_chunks, product
from jaxkern._common import dispatch
from jaxkern._common.dispatch import Choice
from jaxkern._moba import launch
from jaxkern._moba.blocks import MAX_TOP_K, TERMS, most_earlier
from jaxkern._moba.mosaic.routing import SHAPES
from jaxkern._moba.paged.gates import MAX_ROWS, gates
from jaxkern._paged import means
from jaxkern._paged.batch import Batch, Options, owners
from jaxkern._paged.indexing import put, take


class Rank(NamedTuple):
    """`best(q [tiles, T, Hq, D], the pages' means, table [tiles, blocks, pages], earlier, top_k)`.

    It gives blocks, or −1, in any order.
    """

    best: Callable[[jax.Array, jax.Array, jax.Array, Ranges, int], jax.Array]
    gate_bytes: int  # Of memory, for each query head and block.


def _largest(gates: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
    eligible = (jnp.arange(gates.shape[3]) < earlier.high[..., None, None]) & ~jnp.isnan(gates)
    best, blocks = lax.top_k(jnp.where(eligible, jnp.where(gates == 0, 0, gates), -jnp.inf), top_k)  # −0 ties with 0.
    return jnp.where(best > -jnp.inf, blocks, -1).astype(jnp.int32)


def _best(q: jax.Array, page_means: jax.Array, table: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
    block_means = take(page_means, table).mean(axis=2)
    gates = product("bthgd,bnhd->bthgn", by_kv_head(q, block_means), block_means)
    return _largest(gates.reshape(*q.shape[:3], -1), earlier, top_k)


XLA = Rank(_best, gate_bytes=12)  # A gate, and its place and itself again in a sort.


def obstacle(choice: Choice, head_size: int, top_k: int) -> str | None:
    """Why the routing kernel cannot take a call that the paged kernels take, if it cannot."""
    if top_k > MAX_TOP_K:
        return f"each query picks {top_k} blocks, and the kernel takes up to {MAX_TOP_K}"
    if choice.implementation == "mosaic" and head_size > max(SHAPES):
        return f"the head size is {head_size}, and the kernel takes up to {max(SHAPES)}"
    return None


def kernel(choice: Choice) -> Rank:
    def best(q: jax.Array, page_means: jax.Array, table: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
        if choice.implementation == "mosaic" and q.shape[1] * q.shape[2] // page_means.shape[1] <= MAX_ROWS:
            dispatch.in_xla(choice.operation, "top-k of the gates", "for a few queries, the kernel gives only gates")
            return _largest(gates(q, page_means, table), earlier, top_k)
        block_means = take(page_means, table).mean(axis=2)
        run = lambda *arrays: launch.kernels(choice).route(*arrays, top_k)
        # jax-triton has no rule for `vmap`, so mapped pools take turns.
        return (sequential_vmap(run) if choice.implementation == "triton" else run)(q, block_means, earlier)

    return Rank(best, gate_bytes=0)


def route(
    rank: Rank, batch: Batch, page_means: jax.Array | None, options: Options, size: int, top_k: int, room: int
) -> jax.Array:
    """`[..., Hq, top_k]` for the tokens in order, in about `room` bytes. Without `page_means`, it reads the keys."""
    (tokens, q_heads, dim), (count, _), page_size = batch.q.shape, batch.table.shape, batch.k_pages.shape[1]
    blocks, pages = most_earlier(batch.capacity, size), size // page_size
    q_start, q_len, q_offset, kv_len = batch.sequences
    # Only whole blocks before the last key's can be picked. What the other pages hold is padding.
    reached = jnp.arange(blocks * pages) // pages < jnp.where(q_len > 0, (kv_len - 1) // size, 0)[:, None]
    table = jnp.where(reached, batch.table[:, : blocks * pages], -1)
    stored = means.refreshed(means.zeros(batch.k_pages), batch.k_pages, table) if page_means is None else page_means

    # Tiles as long as the mean sequence waste at most half of their rows, and gather a sequence's means twice.
    token_bytes = q_heads * (blocks * rank.gate_bytes + 4 * (dim + top_k))
    tile = max(min(options.max_q_len, tokens // count, room // (2 * token_bytes)), 1)
    tile_bytes = tile * token_bytes + blocks * batch.kv_heads * dim * (4 * pages + 2 * TERMS)
    tiles = options.tile_bound(count, tokens, 1, tile)
    row = jnp.arange(tile, dtype=jnp.int32)

    def some_tiles(_: jax.Array, *arrays: jax.Array) -> jax.Array:
        q, table, position = (x[0] for x in arrays)
        earlier, table = jnp.maximum(position, 0) // size, table.reshape(len(q), blocks, pages)
        return rank.best(q, stored[:, 0], table, Ranges(jnp.zeros_like(earlier), earlier), top_k)[None]

    def of_tiles(*arrays: jax.Array) -> jax.Array:
        return in_chunks(some_tiles, share(tiles, room // tile_bytes), *(x[None] for x in arrays))[0]

    if not options.ragged and tile == options.max_q_len:  # Each sequence is a tile as it lies, which saves launches.
        return of_tiles(batch.q.reshape(count, tile, q_heads, dim), table, q_offset[:, None] + row)
    sequence, place, needed = owners(-(-q_len // tile), tiles)
    row += place[:, None] * tile
    real = needed[:, None] & (row < q_len[sequence, None])
    token, position = (jnp.where(real, first[sequence, None] + row, -1) for first in (q_start, q_offset))
    picks = of_tiles(take(batch.q, token), table[sequence], position)
    return put(jnp.full((tokens, q_heads, top_k), -1, jnp.int32), picks, real, token)


def share(total: int, most: int) -> int:
    """The size of the fewest equal chunks of at most `most`, and at least 1, that cover `total`."""
    return math.ceil(total / math.ceil(total / max(most, 1)))
