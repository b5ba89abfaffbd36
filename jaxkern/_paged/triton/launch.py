"""Picks tile sizes, and runs the kernels of one call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct
from jax.custom_batching import sequential_vmap

from jaxkern._flash.softmax import Logits
from jaxkern._paged import plan
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.config import Tuning
from jaxkern._paged.triton.kernels import paged_attention_combine, paged_attention_forward
from jaxkern._triton.launch import Tile, launch, padded

_DECODE_ROWS = 64
_DECODE_PROGRAMS = 2  # For each SM: one alone keeps too few bytes in flight.


def attend(batch: Batch, options: Options, tuning: Tuning) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. jax-triton has no rule for `vmap`, so mapped pools take turns."""
    return sequential_vmap(functools.partial(_attend, options, tuning))(batch)


def _attend(options: Options, tuning: Tuning, batch: Batch) -> tuple[jax.Array, jax.Array]:
    q, q_len = batch.q, batch.sequences.q_len
    results: dict[str, Any] = {"out": ShapeDtypeStruct(q.shape, q.dtype), "lse": ShapeDtypeStruct(q.shape[:2], "f4")}
    if options.ragged:  # Only then can there be rows that the kernels leave alone.
        results = {"out": jnp.zeros_like(q), "lse": jnp.full(q.shape[:2], -jnp.inf, jnp.float32)}
    short = max(_DECODE_ROWS // batch.group, 1)
    if options.ragged or options.max_q_len <= short:
        programs = tuning.blocks * _DECODE_PROGRAMS if tuning.blocks > 1 else 0
        results = _run(batch.only(q_len <= short), options, tuning, min(short, options.max_q_len), programs, results)
    if options.max_q_len > short:
        results = _run(batch.only(q_len > short), options, tuning, options.max_q_len, tuning.blocks, results)
    return results["out"], results["lse"]


def _run(batch: Batch, options: Options, tuning: Tuning, longest: int, programs: int, results: dict) -> dict:
    """Adds to `results` the sequences of at most `longest` queries, split to fill `programs`."""
    (pool_pages, page_size, pool_heads, dim), kv_heads, cap = batch.k_pages.shape, batch.kv_heads, options.soft_cap
    tile = Tile.for_queries(longest * batch.group, dim, batch.q.dtype)
    tiling = plan.Tiling.of(batch, options, tuning, tile.rows, tile.keys, 1, programs // kv_heads, longest)
    items = plan.plan(batch.sequences, options, batch.group, tiling)
    sizes = {"kv_heads": kv_heads, "group": batch.group, "dim": dim, "width": padded(dim), "tile_rows": tile.rows}
    part_rows = tiling.max_runs * kv_heads * tile.rows
    shapes = {"part": (part_rows, dim), "part_lse": (part_rows,)}
    written = launch(
        paged_attention_forward,
        len(items) * kv_heads,
        {
            "q": batch.q,
            "k": batch.k_pages,
            "v": batch.v_pages,
            "sinks": batch.sinks,
            "table": batch.table,
            "heads": batch.heads,
            "scale": batch.scale,
            "plan": items,
        },
        results | {name: ShapeDtypeStruct(shape, jnp.float32) if part_rows else None for name, shape in shapes.items()},
        warps=tile.warps,
        stages=tile.stages,
        **sizes,
        tile_keys=tile.keys,
        pool_pages=pool_pages,
        pool_heads=pool_heads,
        page_size=page_size,
        table_width=batch.table.shape[1],
        causal=options.causal,
        window=options.window or 0,
        capped=cap is not None,
        into_cap=options.scale / (cap or 1),
        gain=Logits(options.scale, cap).gain,
    )
    results = {name: written.pop(name) for name in results}
    if not part_rows:
        return results
    used_rows = min(tile.rows, longest * batch.group)
    count = -(-tiling.max_runs // 2) * kv_heads * used_rows
    return launch(paged_attention_combine, count, {**written, "plan": items}, results, **sizes, used_rows=used_rows)
