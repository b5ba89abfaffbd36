"""Paged attention in `jax.numpy`: an online softmax over blocks of keys, for a group of query tiles at a time.

Both loops have static lengths and are rematerialised, so JAX differentiates them to any order in memory linear in the
sequence lengths. Blocks that no tile of a group needs are skipped at run time, in the backward pass too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._common import promotion
from jaxkern._common.floats import wide_dtype
from jaxkern._common.transforms import largest, vary_like
from jaxkern._paged import pools
from jaxkern._paged.batch import Batch, Options, owners
from jaxkern._paged.formats.rotation import rotate
from jaxkern._paged.indexing import put, take
from jaxkern._paged.packed import is_rotated
from jaxkern._paged.pools import Carrier

TILE_TOKENS, BLOCK_KEYS = 128, 256
GROUP_ELEMENTS = 2**24  # A bound on a step's scores and on its gathered keys.
FLOOR = -1e30  # Where a row's maximum starts: finite, so that a row of masked scores makes no NaN.


def attend(batch: Batch, options: Options) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`, `[tokens, Hq, D]` and `[tokens, Hq]`."""
    return _attend(options, pools.widened(batch))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(options: Options, batch: Batch) -> tuple[jax.Array, jax.Array]:
    return _attend_groups(options, batch, [None, None])


@functools.partial(_attend.defjvp, symbolic_zeros=True)
@promotion.standard
def _(options: Options, primals: tuple, tangents: tuple) -> tuple:
    """Only a pool that has a tangent gets a carrier: XLA would keep an idle one, at twice the pool's size."""

    def floats(x: Batch) -> dict[str, Any]:
        return {
            "q": x.q,
            "sinks": x.sinks,
            "k": getattr(x.k_pages, "wide", None),
            "v": getattr(x.v_pages, "wide", None),
        }

    def of_moved(moved: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
        own = batch._replace(q=moved.get("q", batch.q), sinks=moved.get("sinks", batch.sinks))
        return _attend_groups(options, own, [moved.get("k"), moved.get("v")])

    (batch,), moves = primals, {name: dx for name, dx in floats(*tangents).items() if not isinstance(dx, SymbolicZero)}
    return jax.jvp(of_moved, ({name: floats(batch)[name] for name in moves},), (moves,))


def _attend_groups(options: Options, batch: Batch, carriers: list[Carrier]) -> tuple[jax.Array, jax.Array]:
    q, sequences = batch.q, batch.sequences
    (tokens, q_heads, dim), kv_heads = q.shape, batch.kv_heads
    count, wide = len(batch.table), wide_dtype(q.dtype)

    # Tiles as long as the mean sequence waste at most half of their rows.
    tile = min(TILE_TOKENS, options.max_q_len, max(tokens // count, 1))
    tiles = options.tile_bound(count, tokens, 1, tile)
    reach = min(batch.capacity, options.window + tile if options.window and options.causal else 2**31)
    block = min(BLOCK_KEYS, reach)
    groups = -(-tiles // max(GROUP_ELEMENTS // (block * max(tile * q_heads, kv_heads * dim)), 1))
    per_group = -(-tiles // groups)

    sequence, rank, needed = owners(-(-sequences.q_len // tile), groups * per_group)
    row = rank[:, None] * tile + jnp.arange(tile, dtype=jnp.int32)[None]
    q_start, q_len, q_offset, kv_len = (x[sequence, None] for x in sequences)
    token = jnp.where(needed[:, None] & (row < q_len), q_start + row, -1)
    low, high = options.visible(q_offset + row, kv_len)
    high = jnp.where(token < 0, low, high)
    sinks = jnp.full((len(token), q_heads), -jnp.inf, wide) if batch.sinks is None else batch.sinks[sequence]
    queries = take(q, jnp.where(low < high, token, -1))  # A row that sees no key is padding, whatever it holds.

    attend_group = functools.partial(_attend_tiles, options, block, -(-reach // block), batch)
    by_group = lambda x: x.reshape(groups, per_group, *x.shape[1:])
    work = jax.tree.map(by_group, (queries, sinks.astype(wide), sequence, low, high))
    out, lse = lax.scan(jax.checkpoint(lambda held, x: attend_group(held, *x), prevent_cse=False), carriers, work)[1]

    token = token.reshape(-1)
    out = put(jnp.zeros_like(q), out.reshape(-1, q_heads, dim), token >= 0, token)
    return out, put(jnp.full((tokens, q_heads), -jnp.inf, wide), lse.reshape(-1, q_heads), token >= 0, token)


def _attend_tiles(
    options: Options,
    block: int,
    steps: int,
    batch: Batch,
    carriers: list[Carrier],
    q: jax.Array,
    sinks: jax.Array,
    sequence: jax.Array,
    low: jax.Array,
    high: jax.Array,
) -> tuple[list[Carrier], tuple[jax.Array, jax.Array]]:
    """For `q [tiles, tokens, Hq, D]`, each of whose rows sees the keys `[low, high)` of its tile's sequence."""
    k_pool, v_pool, table, kv_heads = batch.k_pages, batch.v_pages, batch.table, batch.kv_heads
    (pages, page_size, _, dim), head = k_pool.shape, None if batch.heads is None else batch.heads[sequence, None]
    dtype, wide, sees_any = q.dtype, sinks.dtype, low < high
    if is_rotated(k_pool):
        q = rotate(q)
    first, end = jnp.where(sees_any, low, 2**30).min(axis=1), jnp.where(sees_any, high, 0).max(axis=1)
    grouped = q.reshape(*q.shape[:2], kv_heads, -1, dim).astype(wide)  # Widened for the sake of its gradient, too.
    scale = options.scale if batch.scale is None else batch.scale[sequence].reshape(-1, 1, 1, 1, 1)
    product = functools.partial(jnp.einsum, precision="highest", preferred_element_type=wide)

    def add_block(state: tuple, step: jax.Array) -> tuple:
        out, peak, total, carriers = state
        key = first[:, None] + step * block + jnp.arange(block, dtype=jnp.int32)[None]
        page = jnp.where(key < end[:, None], take(table, sequence[:, None], key // page_size), -1)
        reads = [
            pools.read(*side, page, key % page_size, head) for side in zip((k_pool, v_pool), carriers, strict=True)
        ]
        k, v = (values.astype(dtype) for values, _ in reads)
        sees = (
            ((page >= 0) & (page < pages))[:, None]
            & (low[..., None] <= key[:, None])
            & (key[:, None] < high[..., None])
        )

        logits = product("ithgd,ijhd->ithgj", grouped.astype(dtype), k) * scale
        if options.soft_cap is not None:
            logits = options.soft_cap * jnp.tanh(logits / options.soft_cap)
        logits = jnp.where(sees[:, :, None, None], logits, -jnp.inf)
        new_peak = lax.stop_gradient(jnp.maximum(peak, logits.max(axis=-1)))
        weights, shrink = jnp.exp(logits - new_peak[..., None]), jnp.exp(peak - new_peak)
        out = out * shrink[..., None] + product("ithgj,ijhd->ithgd", weights.astype(dtype), v)
        return out, new_peak, total * shrink + weights.sum(axis=-1), [carrier for _, carrier in reads]

    longest = largest(end - first)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_if_needed(state: tuple, step: jax.Array) -> tuple[Any, None]:
        return lax.cond(step * block < longest, add_block, lambda state, _: state, state, step), None

    sinks = jnp.broadcast_to(sinks.reshape(len(q), 1, kv_heads, -1), grouped.shape[:-1])
    peak = lax.stop_gradient(jnp.maximum(sinks, FLOOR))
    state = vary_like((jnp.zeros_like(grouped), peak, jnp.exp(sinks - peak), carriers), q)
    out, peak, total, carriers = lax.scan(add_if_needed, state, jnp.arange(steps, dtype=jnp.int32))[0]
    empty = total == 0
    total = jnp.where(empty, 1, total)
    out = jnp.where((empty | ~sees_any[..., None, None])[..., None], 0, out / total[..., None])
    if is_rotated(v_pool):
        out = rotate(out, back=True)
    lse = jnp.where(empty, -jnp.inf, peak + jnp.log(total))
    return carriers, (out.reshape(q.shape).astype(dtype), lse.reshape(q.shape[:-1]))
