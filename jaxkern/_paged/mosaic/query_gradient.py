"""The first backward kernel: the gradient of q, by the same items and rings as the forward.

    P = exp(logits(Q Kᵀ) − lse)      dS = P ⊙ (dO Vᵀ − delta)      dQ = scale · dS K

Each of two consumer warpgroups keeps 64 packed rows of Q and dO in shared memory, and their dQ in registers.
Having gathered those rows, it also writes them out as they lie, with zeros for padding, so that the kernel for the
pages can stream them as aligned tiles however ragged the batch is.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._flash.key_tile import Queries
from jaxkern._gpu import cp_async, fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row, zeros
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.mosaic.tiles import Paging, Schedule
from jaxkern._paged.plan import Item


def query_gradient(
    plan: jax.Array,
    batch: Batch,
    options: Options,
    schedule: Schedule,
    queries: Queries,
    first_packed: jax.Array,
    dq_ref: Any,
) -> Queries:
    """Writes the plan's rows of `dq_ref`, and returns the queries packed by KV head, then by sequence.

    A head has a tile of rows for each item of the plan, and a sequence's rows start at `first_packed`. `lse` comes in
    natural, and goes out in base 2, with +inf for a row that has no weights.
    """
    dim, dtype, group, head_rows = batch.q.shape[2], batch.q.dtype, batch.group, len(plan) * schedule.rows
    paging = Paging.of(batch, schedule.keys)

    def body(refs: Refs, index: jax.Array, kv_head: jax.Array) -> None:
        item, (k_ring, k_holes), v_ring = Item.load(refs.plan, index), refs.k_ring, refs.v_ring[0]
        given, packed = refs.queries, Queries(refs.q, refs.d_out, refs.lse, refs.delta)
        first_key = lambda step: item.first_key + step * paging.keys

        def produce() -> None:
            @pl.loop(0, item.steps)
            def _(step: jax.Array) -> None:
                chunks = paging.find(refs.table, item.sequence, first_key(step), item.low, item.high)
                paging.send(refs.k_ring, step, refs.k, chunks, kv_head * dim, item, scrub=True)
                paging.send(refs.v_ring, step, refs.v, chunks, kv_head * dim, item, scrub=True)

            k_ring.drain(item.steps)
            v_ring.drain(item.steps)

        def consume(warpgroup: jax.Array) -> None:
            first_row, logits = item.first_row + warpgroup * fragments.ROWS, options.logits(refs.scale, item.sequence)
            q_tile, do_tile = refs.q_tiles.at[warpgroup], refs.do_tiles.at[warpgroup]
            locate = lambda: item.locate(fragments.numbers(first_row), kv_head, batch)[0]

            # A row that sees no key is padding, whatever it holds.
            low, high = options.visible(item.position(fragments.numbers(first_row), group), item.high)
            lse = by_row.gather(given.lse, locate()) * LOG2_E
            rows = jnp.where((low < high) & (lse != -jnp.inf), locate(), -1)
            lse, delta = jnp.where(rows < 0, jnp.inf, lse), by_row.gather(given.delta, rows)
            by_row.fetch(given.q, rows, q_tile)
            by_row.fetch(given.d_out, rows, do_tile)
            cp_async.commit()
            cp_async.wait(warpgroup=True)

            start = pl.multiple_of(kv_head * head_rows + refs.first_packed[item.sequence] + first_row, fragments.ROWS)
            plgpu.copy_smem_to_gmem(q_tile, packed.q.at[pl.ds(start, fragments.ROWS)])
            plgpu.copy_smem_to_gmem(do_tile, packed.d_out.at[pl.ds(start, fragments.ROWS)])
            by_row.scatter(packed.lse, fragments.numbers(start), lse)
            by_row.scatter(packed.delta, fragments.numbers(start), delta)

            def add_tile(step: jax.Array, dq: jax.Array) -> jax.Array:
                stage = k_ring.wait(step)
                k_tile, holes = Shared(k_ring.at(stage)), k_holes[stage]
                refs.ping_pong.take(warpgroup)
                scores = wgmma.start((Shared(q_tile), k_tile.T))
                d_weights = wgmma.start((Shared(do_tile), Shared(v_ring.at(v_ring.wait(step))).T))
                refs.ping_pong.give(warpgroup)
                squashed = logits.squash(wgmma.finish(scores, later=1)[0])
                weights = logits.pull_back(jnp.exp2(squashed * logits.gain - per_row(lse, squashed)), squashed)
                weights = paging.mask(weights, 0.0, options, item, group, first_row, first_key(step), holes)
                d_scores = weights * (wgmma.finish(d_weights)[0] - per_row(delta, weights))
                v_ring.release(step)
                dq = wgmma.product((d_scores, k_tile), onto=dq)
                k_ring.release(step)
                return dq

            refs.ping_pong.begin(warpgroup)
            dq = lax.fori_loop(0, item.steps, add_tile, zeros(fragments.ROWS, dim))
            refs.ping_pong.end(warpgroup)
            by_row.store(refs.dq, locate(), dq * logits.scale)
            plgpu.wait_smem_to_gmem(0)

        pl.when(item.rows > 0)(lambda: roles.specialize(schedule.consumers, consume, produce))

    tiles = smem.tiled(schedule.consumers, fragments.ROWS, dim, dtype=dtype)
    packed_type = lambda x: jax.ShapeDtypeStruct((batch.kv_heads * head_rows, *x.shape[1:]), x.dtype)
    packed = launch(
        "paged_attention_dq",
        body,
        grid=(len(plan), batch.kv_heads),
        inputs={
            "plan": plan,
            "queries": queries,
            "first_packed": first_packed,
            "dq": dq_ref,
            **paging.inputs(batch),
            "scale": batch.scale,
        },
        outputs={name: packed_type(x) for name, x in queries._asdict().items()},
        scratch={
            "q_tiles": tiles,
            "do_tiles": tiles,
            "k_ring": paging.ring(schedule.k_stages, dim, dtype, schedule.consumers),
            "v_ring": paging.ring(schedule.v_stages, dim, dtype, schedule.consumers),
            "ping_pong": roles.PingPong.allocate(schedule.ping_pong),
        },
        warpgroups=schedule.consumers + 1,
    )
    return Queries(**packed)
