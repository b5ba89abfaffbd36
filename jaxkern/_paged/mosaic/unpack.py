"""Unpacks the pages that some sequences' queries see into 16-bit scratch, for the kernels that read a key many times.

A warp takes a block of 8 tokens of one KV head, and each thread a quarter of a token. Turbo formats are
rotated back here, so the float kernels need to know nothing of them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import lanes, warps
from jaxkern._gpu.launch import Refs, launch
from jaxkern._paged.batch import Batch, Options, pool_head
from jaxkern._paged.formats.base import GROUP
from jaxkern._paged.formats.rotation import rotate_parts
from jaxkern._paged.mosaic import packed_pool
from jaxkern._paged.mosaic.packed_pool import Reader
from jaxkern._paged.mosaic.tiles import MAX_KEYS
from jaxkern._paged.packed import BLOCK
from jaxkern._paged.plan import cdiv

KEYS = lanes.WARPS * BLOCK  # For a thread block.


def over_floats(run: Callable[[Batch], Any], batch: Batch, options: Options, scratch_bytes: int) -> None:
    """Calls `run`, which writes to references, on the batch with float pages.

    A quantised batch goes a few sequences at a time: as many as fit `scratch_bytes` at the table's full length, and
    at least one.
    """
    if not batch.quantized:
        run(batch)
        return
    sequences, each = len(batch.table), 2 * batch.capacity * batch.kv_heads * batch.q.shape[2] * batch.q.dtype.itemsize
    count = max(min(scratch_bytes // each, (2**31 - 1) // batch.capacity), 1)
    if count >= sequences:
        run(_unpack(batch, options))
        return
    # Most sequences of a mixed batch have no queries here, and get no turn.
    turns = jnp.cumsum(batch.sequences.q_len > 0, dtype=jnp.int32)

    def one_pass(i: jax.Array, _: None) -> None:
        chosen = jnp.searchsorted(turns, i * count + jnp.arange(count, dtype=jnp.int32), "right", method="compare_all")
        pick = lambda x: x.at[chosen].get(mode="fill", fill_value=0)  # Past the end: sequences without queries.
        own = {name: getattr(batch, name) for name in ("sinks", "table", "sequences", "heads", "scale")}
        run(_unpack(batch._replace(**jax.tree.map(pick, own)), options))

    lax.fori_loop(0, cdiv(turns[-1], count), one_pass, None)


def _store_quarters(ref: Any, row: jax.Array, column: jax.Array, words: list[jax.Array], where: jax.Array) -> None:
    """Four threads write a head from `column` on. They trade pieces in pairs, so that each store fills its sectors."""
    t, quarter = lanes.thread_ids() & 3, 2 * len(words)
    odd, first = lanes.stack([t & 1] * 4) != 0, column + (t & 2) * quarter + (t & 1) * 8
    for i in range(0, len(words), 8):
        low, high = lanes.stack(words[i : i + 4]), lanes.stack(words[i + 4 : i + 8])
        other = warps.shuffle_xor(jnp.where(odd, low, high), 1)
        lanes.store(ref, (row, first, 2 * i), jnp.where(odd, other, low), 16, where)
        lanes.store(ref, (row, first, 2 * i + quarter), jnp.where(odd, high, other), 16, where)


def _unpack(batch: Batch, options: Options) -> Batch:
    """The same call over float pages, with a page for each entry of the table. Only keys that are seen are written."""
    (sequences, entries), (pages, page_size, _, dim) = batch.table.shape, batch.k_pages.shape
    dtype, groups, kv_heads = batch.q.dtype, dim // (4 * GROUP), batch.kv_heads

    def body(refs: Refs, sequence: jax.Array, span: jax.Array, kv_head: jax.Array) -> None:
        low, high = refs.low[sequence], refs.high[sequence]
        start = span * KEYS

        @pl.when((start < high) & (start + KEYS > low))
        def _() -> None:
            warp, lane = lanes.warp_and_lane()
            g, t = lane >> 2, lane & 3
            key = start + warp * BLOCK + g
            seen = (key >= low) & (key < high)
            page = packed_pool.look_up(refs.table, sequence, key, page_size, seen)
            block, real = packed_pool.block_of(page, key, page_size), seen & (page < pages)
            sides = (batch.k_pages, refs.k), (batch.v_pages, refs.v)
            head = pool_head(refs.heads, sequence, kv_head)
            readers = [Reader.of(*side, head, g, t * groups, groups) for side in sides]
            loaded = [reader.load(block, real) for reader in readers]
            row = sequence * batch.capacity + key
            for reader, raw, out_ref in zip(readers, loaded, (refs.k_out, refs.v_out), strict=True):
                pairs = [lanes.columns(pair) for pair in reader.unpack([raw], range(groups))]
                words = lanes.stack([pair[group] for group in range(groups) for pair in pairs])
                values = packed_pool.to_floats(words, reader.format.dtype) * reader.scale
                if reader.format.rotated:
                    values = rotate_parts(values, 4, back=True)
                _store_quarters(out_ref, row, kv_head * dim, packed_pool.to_words(values, dtype), real)

    low, high = batch.sequences.keys_seen(options)
    spare = pl.cdiv(MAX_KEYS, page_size) * page_size
    scratch = jax.ShapeDtypeStruct((sequences * batch.capacity + spare, kv_heads * dim), dtype)
    written = launch(
        "paged_attention_unpack",
        body,
        grid=(sequences, pl.cdiv(batch.capacity, KEYS), kv_heads),
        inputs={
            "low": low,
            "high": high,
            "table": batch.table,
            "k": packed_pool.arrays(batch.k_pages),
            "v": packed_pool.arrays(batch.v_pages),
            "heads": batch.heads,
        },
        outputs={"k_out": scratch, "v_out": scratch},
    )
    k_pages, v_pages = (x.reshape(-1, page_size, kv_heads, dim) for x in written.values())
    own = jnp.arange(sequences * entries, dtype=jnp.int32).reshape(sequences, entries)
    table = jnp.where((batch.table >= 0) & (batch.table < pages), own, -1)
    return batch._replace(k_pages=k_pages, v_pages=v_pages, table=table, in_order=True, heads=None)
