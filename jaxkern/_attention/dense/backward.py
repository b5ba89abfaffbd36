"""The dense backward kernel: one tile of one KV head's keys a block, computed as `_flash.backward` describes.

The producer streams the band of queries that see the tile, for each query head of the group. dK and dV are complete
when it ends, and dQ is left to `query_gradient`. Or else, as `sums` explains, a block takes one query head and adds to
all three in float32, in an order that varies. Each step's dQ then goes through shared memory, from where TMA adds it.

The queries go from last to first. Causal bands all end at the same query, so the blocks of a KV head then read and add
to the same rows at about the same time, and find them in L2.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.dense.loading import Gathered, Head, Padding, by_token
from jaxkern._attention.dense.order import Order
from jaxkern._attention.heads import tile_widths
from jaxkern._attention.scoring import Scoring, scaled
from jaxkern._attention.spans import Ranges, Real, pad_tokens
from jaxkern._common import in_place
from jaxkern._flash.backward import Consumer
from jaxkern._flash.key_tile import STEP_ROWS, KeyTile, Queries
from jaxkern._flash.late_dq import PANEL, Emitter
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import Refs, divide, launch
from jaxkern._gpu.sm90 import tiles


def backward(
    queries: Queries, k: jax.Array, v: jax.Array, real: Real, seen_by: Ranges, scoring: Scoring, *, with_dq: bool
) -> tuple:
    """`(dq or None, dk, dv)`."""
    (batch_size, tokens, heads, dim), dtype, kv_heads = queries.q.shape, k.dtype, k.shape[2]
    parts = heads // kv_heads if with_dq else 1
    group, tile = heads // kv_heads // parts, KeyTile.widest(tile_widths(dim, v.shape[3], backward=True)[0])
    k_columns, v_columns = (fragments.columns_for(x.shape[3]) for x in (k, v))
    # Narrow heads come row by row. With three stages, the producer need not wait for each step's before the next.
    lags = min(dim, v.shape[3]) < tile.dim and tile.stages(with_dq) > 2
    bands = Bands.of(seen_by, tile.keys, STEP_ROWS)
    staged_width = PANEL // 2 if k_columns % PANEL else PANEL
    order = Order(
        batch_size, kv_heads * parts, bands.steps.shape[1], group * tokens * (dim + v.shape[3]) * dtype.itemsize
    )

    def body(refs: Refs, block: jax.Array) -> None:
        batch, part, index = order.locate(block)
        kv_head = divide(part, parts)[0]
        refs.steps = Gathered(*refs.steps) if lags else refs.steps
        first_step, count = refs.bands.steps_of(batch, index)
        steps, last_step = count * group, first_step + count - 1

        def locate(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            """A step's first query, and its head."""
            along, member = divide(jnp.int32(step), group)
            return pl.multiple_of((last_step - along) * STEP_ROWS, STEP_ROWS), part * group + member

        def produce() -> None:
            ring, first_key = refs.steps, pl.multiple_of(index * tile.keys, tile.keys)
            sides = (refs.k, refs.k_tile), (refs.v, refs.v_tile)
            Head(batch, kv_head, kv_heads, refs.key_padding).load(first_key, refs.keys_ready, *sides)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                (first, head), stage = locate(step), ring.reserve(step)
                pairs, full = list(zip(refs.queries, ring.at(stage), strict=True)), ring.full.at[stage]
                for source, target in pairs[2:]:
                    plgpu.copy_gmem_to_smem(source.at[batch, head, pl.ds(first, STEP_ROWS)], target, full)
                own = Head(batch, head, heads, refs.query_padding)
                if lags:
                    own.start(first, *pairs[:2])
                    pl.when(step > 0)(lambda: ring.hand_over(step - 1, 2, later=1))
                else:
                    own.load(first, full, *pairs[:2])

            if lags:
                pl.when(steps > 0)(lambda: ring.hand_over(steps - 1, 2, later=0))
            ring.drain(steps)

        def consume(warpgroup: jax.Array) -> None:
            first_key = index * tile.keys + tile.first_key(warpgroup)
            mask = refs.bands.mask(batch, first_key)
            masked = lambda step, weights: mask(weights, locate(step)[0], 0.0)
            logits = Logits(read_scale(scoring.scale, refs.scale, batch), scoring.cap)

            def emit(place: tuple, columns: Any, dq: jax.Array) -> None:
                (first, head), staged = place, refs.staged.at[warpgroup]

                def add(left: int) -> None:
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    staged[...] = dq[:, left : left + staged_width]
                    plgpu.commit_smem()
                    target = refs.dq.at[batch, :, pl.ds(head * k_columns + columns.start + left, staged_width)]
                    tiles.add_rows(staged, target, first)

                for left in range(0, PANEL, staged_width):
                    pl.when(k_columns == tile.dim or columns.start + left < k_columns)(functools.partial(add, left))

            put = by_row.store if parts == 1 else functools.partial(by_row.scatter, add=True)
            write = lambda ref, values: put(ref, rows_of(batch, first_key, kv_head, k.shape), values)
            emitter = Emitter(locate, emit) if with_dq else None
            Consumer(refs, tile, logits, warpgroup, steps, masked, emitter, k_columns, v_columns).run(
                (refs.dk, refs.dv), write
            )
            if with_dq:
                plgpu.wait_smem_to_gmem(0)

        # Narrower sums leave the producer more registers, which it needs to load row by row.
        roles.specialize(tile.consumers, consume, produce, 40 if max(k_columns, v_columns) < tile.dim else 24)

    matrices = [by_token(x, STEP_ROWS) for x in queries[:2]]
    vectors = [pad_tokens(x, STEP_ROWS).mT for x in queries[2:]]
    dq = in_place.new_zeros((*matrices[0].shape[:2], heads * k_columns), queries.delta) if with_dq else None
    rows, sides = k.size // dim, {"dk": dim, "dv": v.shape[3]}
    shared = {}
    if parts > 1:
        shared["dk"] = in_place.new_zeros((rows, k_columns), queries.delta)
        shared["dv"] = in_place.new_zeros((rows, v_columns), queries.lse)
    results = launch(
        "attention_backward",
        body,
        grid=(order.count,),
        inputs={
            "queries": Queries(*matrices, *vectors),
            "k": by_token(k, tile.keys),
            "v": by_token(v, tile.keys),
            "bands": bands,
            "query_padding": Padding.of(real.queries, STEP_ROWS),
            "key_padding": Padding.of(real.keys, tile.keys),
            "dq": dq,
            "scale": scale_input(scoring.scale),
            **shared,
        },
        outputs={name: jax.ShapeDtypeStruct((rows, size), dtype) for name, size in sides.items() if parts == 1},
        scratch={
            "staged": smem.tiled_float32(tile.consumers, STEP_ROWS, staged_width) if with_dq else None,
            **tile.scratch(dtype, key_copies=2, query_copies=len(queries), with_dq=with_dq),
        },
        warpgroups=tile.consumers + 1,
    )
    if with_dq:
        dq = in_place.freeze(dq).reshape(batch_size, -1, heads, k_columns)[:, :tokens, :, :dim]
        dq = scaled(dq, scoring.scale).astype(dtype)
    results |= {name: in_place.freeze(ref)[:, : sides[name]].astype(dtype) for name, ref in shared.items()}
    return dq, results["dk"].reshape(k.shape), results["dv"].reshape(v.shape)
