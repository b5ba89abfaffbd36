"""Merges the parts that the runs of a split tile wrote: `out = Σ exp(lse_i − lse)·out_i`.

The parts are few and lie in L2, so the time is that of a chain of loads. Each block therefore takes only 16
columns of 64 rows, and loads several parts before it uses any.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._attention.roles import WARPGROUP_ROWS
from jaxkern._attention.softmax import LOG2_E, Softmax, per_row, zeros
from jaxkern._hopper import rows as by_row
from jaxkern._hopper import scattered
from jaxkern._hopper.launch import Refs, launch
from jaxkern._paged.batch import Batch
from jaxkern._paged.plan import Item, cdiv, div

COLUMNS, RUNS_AT_ONCE = 16, 9


def combine(plan: jax.Array, batch: Batch, parts: tuple, results: tuple, tile_rows: int, *, used_rows: int) -> None:
    """From what `forward` returned into its `results`. At most `used_rows` rows of a tile hold queries."""
    kv_heads = batch.kv_heads
    run_rows = kv_heads * tile_rows

    def body(refs: Refs, pair: jax.Array, row_block: jax.Array, panel: jax.Array) -> None:
        item, columns = Item.load(refs.plan, 2 * pair), pl.ds(panel * COLUMNS, COLUMNS)
        index = 2 * pair - item.split
        (parts_ref, lses_ref), (out_ref, lse_ref) = refs.parts, refs.results

        @pl.when((item.rows > 0) & (item.splits > 1) & (item.split < 2))
        def _() -> None:
            number = scattered.numbers(row_block * WARPGROUP_ROWS)
            kv_head = div(number, used_rows)
            row = number - kv_head * used_rows
            rows = item.locate(item.first_row + row, kv_head, batch)[0]
            rows = jnp.where(kv_head < kv_heads, rows, -1)

            def add_runs(step: jax.Array, carry: tuple) -> tuple:
                out, softmax = carry
                logits, values = [], []
                for i in range(RUNS_AT_ONCE):
                    run = step * RUNS_AT_ONCE + i
                    source = (index + jnp.minimum(run, item.splits - 1)) * run_rows + kv_head * tile_rows + row
                    source = jnp.where(rows < 0, -1, source)
                    past_end = jnp.where(run < item.splits, jnp.float32(0), -jnp.inf)
                    logits.append(by_row.gather(lses_ref, source) * LOG2_E + past_end)
                    values.append(by_row.gather(parts_ref.at[:, columns], source))
                peak = functools.reduce(jnp.maximum, logits, softmax.peak)
                shrink = jnp.exp2(softmax.peak - peak)
                out, total = out * per_row(shrink, out), softmax.total * shrink
                for logit, value in zip(logits, values, strict=True):
                    weight = jnp.exp2(logit - peak)
                    out, total = out + value * per_row(weight, out), total + weight
                return out, Softmax(peak, total)

            empty = zeros(WARPGROUP_ROWS, COLUMNS), Softmax.empty(WARPGROUP_ROWS)
            out, softmax = lax.fori_loop(0, cdiv(item.splits, RUNS_AT_ONCE), add_runs, empty)
            by_row.scatter(out_ref.at[:, columns], rows, softmax.normalize(out).astype(out_ref.dtype))
            pl.when(panel == 0)(lambda: by_row.scatter(lse_ref, rows, softmax.lse()))

    # A split tile has at least two runs, and exactly one of its first two is at an even place.
    pairs = pl.cdiv(len(parts[0]) // run_rows, 2)
    grid = pairs, pl.cdiv(kv_heads * used_rows, WARPGROUP_ROWS), batch.q.shape[2] // COLUMNS
    inputs = {"plan": plan, "parts": parts, "results": results}
    launch("paged_attention_combine", body, grid=grid, inputs=inputs, outputs={})
