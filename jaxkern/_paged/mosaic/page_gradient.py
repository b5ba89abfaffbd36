"""The second backward kernel: the gradients of the pages, one tile of one sequence's keys a block.

The tile's K and V stay in shared memory while the producer streams the packed query rows that see them, and two
consumers run `_flash.backward`'s step on each 64. Keys are the rows of every product, so padding among the keys spoils
only rows that are never written.

The rows go from last to first, so that the blocks of a KV head read the same ones at about the same time.

Sequences may share pages, so the results are added atomically to float32 pools. Where long blocks make few waves, and
the last would leave many SMs idle, two blocks take a tile's steps alternately. Only a lone sequence is cut in that way:
two terms have one sum in either order, but a page that two sequences share would get four.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._common import in_place
from jaxkern._flash.backward import Consumer
from jaxkern._flash.key_tile import STEP_ROWS, KeyTile, Queries
from jaxkern._gpu import fragments, roles
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.masks import keep_columns
from jaxkern._gpu.ptx import Ref
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.mosaic.tiles import Paging
from jaxkern._paged.plan import cdiv, div

_STEPS_FOR_EACH_WAVE = 64  # From here on, half of the last wave is worth more than each tile's second start and end.


def page_gradient(
    batch: Batch, options: Options, packed: Queries, first_packed: jax.Array, blocks: int
) -> tuple[jax.Array, jax.Array]:
    """dK and dV in float32, shaped like the pages. `blocks` run at once; the rest is as in `query_gradient`."""
    dim, dtype, group, sequences = batch.q.shape[2], batch.q.dtype, batch.group, batch.sequences
    key_tile, head_rows = KeyTile.widest(dim), len(packed.q) // batch.kv_heads
    paging = Paging.of(batch, key_tile.keys)
    facts = jnp.stack([sequences.q_len, sequences.q_offset, *sequences.keys_seen(options), first_packed], axis=1)
    grid = len(batch.table), pl.cdiv(batch.capacity, paging.keys), batch.kv_heads  # Early keys take longest.
    longest = min(options.max_q_len, (options.window or options.max_q_len) + paging.keys) * group // STEP_ROWS
    few_waves = longest >= _STEPS_FOR_EACH_WAVE * pl.cdiv(math.prod(grid), blocks)
    parts = 2 if few_waves and len(batch.table) == 1 and blocks > 1 else 1

    def body(refs: Refs, sequence: jax.Array, tile: jax.Array, kv_head: jax.Array, part: jax.Array) -> None:
        first_key = tile * paging.keys
        q_len, q_offset, low, high, first_packed = (refs.facts[sequence, i] for i in range(facts.shape[1]))

        def seen_by(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            """The range of packed rows that see a key."""
            row = lambda position: jnp.minimum(jnp.maximum(position - q_offset, 0), q_len) * group
            first = row(key) if options.causal else key * 0
            return first, key * 0 + q_len * group if options.window is None else row(key + options.window)

        end = cdiv(seen_by(first_key + paging.keys - 1)[1], STEP_ROWS) - part
        steps = cdiv(end - div(seen_by(first_key)[0], STEP_ROWS), parts)
        row_of = lambda step: (end - 1 - step * parts) * STEP_ROWS

        def produce() -> None:
            chunks = paging.find(refs.table, sequence, first_key, low, high)
            paging.copy_tile(refs.k, chunks, kv_head * dim, refs.k_tile, refs.keys_ready)
            paging.copy_tile(refs.v, chunks, kv_head * dim, refs.v_tile, refs.keys_ready)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                start = pl.multiple_of(kv_head * head_rows + first_packed + row_of(step), STEP_ROWS)
                refs.steps.fill(step, *(source.at[pl.ds(start, STEP_ROWS)] for source in refs.packed))

            refs.steps.drain(steps)

        def consume(warpgroup: jax.Array) -> None:
            logits, key = options.logits(refs.scale, sequence), first_key + key_tile.first_key(warpgroup)
            whole_from, whole_until = seen_by(key + fragments.ROWS - 1)[0], seen_by(key)[1]

            def mask(step: jax.Array, weights: jax.Array) -> jax.Array:
                first_row = row_of(step)

                def masked() -> jax.Array:
                    first, until = seen_by(fragments.numbers(key))
                    return keep_columns(weights, first - first_row, until - first_row, 0.0)

                whole = (first_row >= whole_from) & (first_row + STEP_ROWS <= whole_until)
                return lax.cond(~whole, masked, lambda: weights)

            def write(ref: Ref, sums: jax.Array) -> None:
                rows = paging.slots_of(refs.table.at[sequence], fragments.numbers(key), low, high)
                by_row.scatter(ref.at[:, pl.ds(kv_head * dim, dim)], rows, sums, add=True)

            Consumer(refs, key_tile, logits, warpgroup, steps, mask).run((refs.dk, refs.dv), write)

        needed = jnp.maximum(first_key, low) < jnp.minimum(first_key + paging.keys, high)
        pl.when(needed)(lambda: roles.specialize(key_tile.consumers, consume, produce))

    pages = paging.inputs(batch)
    dk, dv = (in_place.new_zeros(pages[side].shape, x) for side, x in zip("kv", packed, strict=False))
    launch(
        "paged_attention_dkv",
        body,
        grid=(*grid, parts),
        inputs={"facts": facts, "packed": packed, "dk": dk, "dv": dv, **pages, "scale": batch.scale},
        outputs={},
        scratch=key_tile.scratch(dtype, key_copies=2 * paging.copies, query_copies=len(packed), with_dq=False),
        warpgroups=key_tile.consumers + 1,
    )
    return in_place.freeze(dk).reshape(batch.k_pages.shape), in_place.freeze(dv).reshape(batch.v_pages.shape)
