"""The forward kernel, for prefill and for decode: `out = softmax(logits(Q Kᵀ)) V`, one item of the plan a block.

A producer warpgroup walks the page table and fills a ring of K tiles and a ring of V tiles. Each consumer
warpgroup runs `Mainloop` on 64 packed rows of Q. Since rows are (token, head) pairs, the query heads of a KV head share
every read of it, whatever their number.

Prefill has two or three consumers, which share the traffic. Decode has one, since it is bound by memory
even with most of its rows empty. An output of 64 × 256 floats is all that a warpgroup can hold beside its scores,
so a head of 512 takes two blocks, each with half of V's columns, and its K tiles come in panels.

A run that covers all of its rows' keys writes the output. The runs of a split tile write float32 parts for `combine`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._flash.forward import Mainloop, Mask
from jaxkern._flash.softmax import Softmax
from jaxkern._gpu import cp_async, fragments, launch, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._paged.batch import pool_head
from jaxkern._paged.mosaic.tiles import Paging, Schedule
from jaxkern._paged.mosaic.work import Work
from jaxkern._paged.plan import Item


def forward(name: str, work: Work, schedule: Schedule, results: tuple) -> tuple[jax.Array, ...]:
    """See `Work.launch`."""
    batch, paging = work.batch, Paging.of(work.batch, schedule.keys)
    dim, dtype = batch.q.shape[2], batch.q.dtype

    def body(refs: launch.Refs, index: jax.Array, kv_head: jax.Array, half: jax.Array) -> None:
        item = work.item(refs, index, (kv_head == 0) & (half == 0) & (launch.warpgroup() == 0))
        block = _Block(work, schedule, paging, refs, item, index, kv_head, half)
        registers = 32 if schedule.consumers == 3 else 40
        pl.when(item.rows > 0)(lambda: roles.specialize(schedule.consumers, block.consume, block.produce, registers))

    return work.launch(
        name,
        body,
        results,
        paging.inputs(batch),
        grid=(work.items, batch.kv_heads, dim // schedule.v_width),
        scratch={
            "q_tiles": smem.tiled(schedule.consumers, fragments.ROWS, dim, dtype=dtype),
            "k_ring": paging.ring(schedule.k_stages, schedule.k_width, dtype, schedule.consumers),
            "v_ring": paging.ring(schedule.v_stages, schedule.v_width, dtype, schedule.consumers),
            "ping_pong": roles.PingPong.allocate(schedule.ping_pong and schedule.consumers > 1, schedule.consumers),
        },
        warpgroups=schedule.consumers + 1,
    )


@dataclasses.dataclass(frozen=True)
class _Block:
    """One item, for one KV head and one `half` of V's columns."""

    work: Work
    schedule: Schedule
    paging: Paging
    refs: launch.Refs
    item: Item
    index: jax.Array
    kv_head: jax.Array
    half: jax.Array

    @property
    def k_panels(self) -> int:
        return self.work.batch.q.shape[2] // self.schedule.k_width

    def first_key(self, step: jax.Array) -> jax.Array:
        return self.item.first_key + step * self.schedule.keys

    def locate(self, warpgroup: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`Item.locate` for a consumer's rows."""
        rows = fragments.numbers(self.item.first_row + warpgroup * fragments.ROWS)
        return self.item.locate(rows, self.kv_head, self.work.batch)

    def produce(self) -> None:
        refs, item, paging, schedule = self.refs, self.item, self.paging, self.schedule
        kv_head = pool_head(refs.heads, item.sequence, self.kv_head)

        @pl.loop(0, item.steps)
        def _(step: jax.Array) -> None:
            chunks = paging.find(refs.table, item.sequence, self.first_key(step), item.low, item.high)
            head = kv_head * self.work.batch.q.shape[2]
            for i in range(self.k_panels):
                column = head + i * schedule.k_width
                paging.send(refs.k_ring, step * self.k_panels + i, refs.k, chunks, column, item, scrub=False)
            paging.send(refs.v_ring, step, refs.v, chunks, head + self.half * schedule.v_width, item, scrub=True)

        refs.k_ring[0].drain(item.steps * self.k_panels)
        refs.v_ring[0].drain(item.steps)

    def consume(self, warpgroup: jax.Array) -> None:
        refs, item, batch, options = self.refs, self.item, self.work.batch, self.work.options
        (k_ring, k_holes), q_tile = refs.k_ring, refs.q_tiles.at[warpgroup]
        first_row, (rows, heads) = item.first_row + warpgroup * fragments.ROWS, self.locate(warpgroup)

        # Prologue: Q; and the sink, which counts once, in a tile's first run.
        by_row.fetch(refs.q, rows, q_tile)
        cp_async.commit()
        softmax = Softmax.empty(fragments.ROWS)
        if refs.sinks is not None:
            sink = by_row.gather(refs.sinks, item.sequence * batch.q.shape[1] + heads)
            softmax = Softmax.of(sink + jnp.where(item.split == 0, jnp.float32(0), -jnp.inf))
        cp_async.wait(warpgroup=True)

        def mask(step: jax.Array) -> Mask:
            holes = k_holes[k_ring.stage(step * self.k_panels)]
            return lambda x: self.paging.mask(
                x, -jnp.inf, options, item, batch.group, first_row, self.first_key(step), holes
            )

        logits = options.logits(refs.scale, item.sequence)
        loop = Mainloop(q_tile, k_ring, refs.v_ring[0], item.steps, mask, logits, refs.ping_pong, warpgroup)
        refs.ping_pong.begin(warpgroup)
        out, softmax = loop.run(softmax, overlap=self.schedule.overlap)
        refs.ping_pong.end(warpgroup)
        self.epilogue(warpgroup, out, softmax)

    def epilogue(self, warpgroup: jax.Array, out: jax.Array, softmax: Softmax) -> None:
        refs, item, rows = self.refs, self.item, self.locate(warpgroup)[0]

        def write(out_ref: Any, lse_ref: Any, rows: jax.Array) -> None:
            columns = pl.ds(self.half * self.schedule.v_width, self.schedule.v_width)
            put = by_row.scatter if out_ref.dtype == jnp.float32 else by_row.store
            put(out_ref.at[:, columns], rows, softmax.normalize(out))
            pl.when(self.half == 0)(lambda: by_row.scatter(lse_ref, rows, softmax.lse()))

        if self.work.tiling.max_runs:
            in_part = fragments.numbers(self.work.part_row(self.index, self.kv_head) + warpgroup * fragments.ROWS)
            pl.when(item.splits > 1)(lambda: write(refs.part, refs.part_lse, jnp.where(rows >= 0, in_part, -1)))
        pl.when(item.splits == 1)(lambda: write(refs.results[0], refs.results[1], rows))
