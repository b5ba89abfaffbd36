"""Gives each block of a forward kernel its item of the plan.

XLA needs five launches for a plan, which is a noticeable part of a decode step. So the blocks of a decode kernel work
out their own items: every warp goes through the sequences, one for each of its threads at a time, and all come to the
same result. The time for that grows with the batch, so a large one gets its plan from XLA, as prefill does.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._gpu import lanes, warps
from jaxkern._gpu.launch import Refs, launch
from jaxkern._paged import plan
from jaxkern._paged.batch import Batch, Options, Sequences
from jaxkern._paged.plan import Item, Tiling, Workload

MAX_SEQUENCES = 4 * lanes.WARP


class Work(NamedTuple):
    """A forward kernel's items. `launch` passes `inputs` under the name `work`, and adds `outputs` after its own."""

    batch: Batch
    options: Options
    tiling: Tiling
    ready: jax.Array | None  # The plan, if XLA makes it.

    @staticmethod
    def of(batch: Batch, options: Options, tiling: Tiling, *, decode: bool) -> "Work":
        by_kernel = decode and len(batch.table) <= MAX_SEQUENCES and tiling.tiles + tiling.max_runs < 2**15
        return Work(
            batch, options, tiling, None if by_kernel else plan.plan(batch.sequences, options, batch.group, tiling)
        )

    @property
    def items(self) -> int:
        return self.tiling.tiles + self.tiling.max_runs

    @property
    def inputs(self) -> Any:
        if self.ready is not None:
            return self.ready
        return self.batch.given, (self.batch.sequences[:2] if self.options.ragged else None)

    @property
    def outputs(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The items that `combine` needs, unless XLA has made them."""
        if self.ready is not None or not self.tiling.max_runs:
            return {}
        return {"plan": jax.ShapeDtypeStruct((self.tiling.max_runs, len(Item._fields)), jnp.int32)}

    def launch(
        self, name: str, body: Callable[..., None], results: tuple, pages: dict[str, Any], **options: Any
    ) -> tuple[jax.Array, ...]:
        """Runs a kernel that writes the plan's rows of the references `results`: out `[tokens · Hq, D]`, and LSE.

        Returns the same two in float32 for the items that may be split, as `part_row` orders them, and then `outputs`.
        """
        batch, dim = self.batch, self.batch.q.shape[2]
        rows = self.tiling.max_runs * batch.kv_heads * self.tiling.rows
        shapes = {"part": (rows, dim), "part_lse": (rows,)} if rows else {}
        sinks = None if batch.sinks is None else batch.sinks.reshape(-1)
        inputs = {"work": self.inputs, "q": batch.q.reshape(-1, dim), "sinks": sinks, "results": results, **pages}
        inputs |= {"heads": batch.heads, "scale": batch.scale}
        outputs = {key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in shapes.items()} | self.outputs
        return tuple(launch(name, body, inputs=inputs, outputs=outputs, **options).values())

    def part_row(self, index: jax.Array, kv_head: jax.Array) -> jax.Array:
        """Where an item's partial results start."""
        return (index * self.batch.kv_heads + kv_head) * self.tiling.rows

    def plan(self, written: Sequence[jax.Array]) -> jax.Array:
        """For `combine`, from the kernel's outputs."""
        return written[-1] if self.ready is None else self.ready

    def item(self, refs: Refs, index: jax.Array, records: jax.Array) -> Item:
        """In the kernel. Past the last item, it has no rows. `records` holds in one of the item's warpgroups."""
        if self.ready is not None:
            item = Item.load(refs.work, jnp.minimum(index, self.items - 1))
            return item._replace(rows=jnp.where(index < self.items, item.rows, jnp.int32(0)))
        item = self._find(refs.work, index)
        if self.outputs:

            @pl.when(records & (index < self.tiling.max_runs))
            def _() -> None:
                for field, value in enumerate(item):
                    refs.plan[index, field] = value

        return item

    def _workload(self, refs: Any, first: int) -> Workload:
        """Of the warp's sequences from `first` on. Those past the last one have no rows."""
        (given, queries), number = refs, first + lanes.warp_and_lane()[1]
        real, tokens = number < len(self.batch.table), self.options.max_q_len
        # Not a bitcast: Mosaic would go on treating the result as unsigned.
        read = lambda ref: lanes.load(ref, (number, 0 * number, 0), 4, real).astype(jnp.int32)
        q_start, q_len = number * tokens, real.astype(jnp.int32) * tokens
        if queries is not None:
            q_start, q_len = map(read, queries)
        kv_lens, q_offsets = read(given[0]), None if given[1] is None else read(given[1])
        sequences = Sequences.of(q_start, q_len, kv_lens, q_offsets, self.batch.capacity)
        return Workload.of(number, sequences, self.options, self.batch.group)

    def _find(self, refs: Any, index: jax.Array) -> Item:
        """`plan.plan(...)[index]`."""
        tiling = self.tiling
        workloads = [self._workload(refs, first) for first in range(0, len(self.batch.table), lanes.WARP)]
        tiles, splits = [x.tiles(tiling) for x in workloads], [lanes.full(1, jnp.int32)] * len(workloads)
        if tiling.max_runs:
            total = warps.sums(functools.reduce(jnp.add, [x.work(tiling) for x in workloads]))
            splits = [x.splits(tiling, total) for x in workloads]

        # Split tiles come first. Those have few runs in all, so one sum serves for both kinds: theirs is the low half.
        counts = [jnp.where(n > 1, n * x, x << 16) for x, n in zip(tiles, splits, strict=True)]
        sums = [warps.total(x) for x in counts]
        whole = index - (sum(sums) & 0xFFFF)
        shift, place = jnp.where(whole < 0, jnp.int32(0), 16), jnp.where(whole < 0, index, whole)
        found = [lanes.full(0, jnp.int32)] * (len(Workload._fields) + 2)
        for n, (workload, count, own) in enumerate(zip(workloads, counts, splits, strict=True)):
            rank = place - (warps.running_total(count) - count + sum(sums[:n]) >> shift & 0xFFFF)
            owns = (rank >= 0) & (rank < count >> shift & 0xFFFF)
            found = [jnp.where(owns, new, old) for new, old in zip((*workload, rank, own), found, strict=True)]
        *fields, rank, own = map(warps.total, found)
        return Workload(*fields).item(rank, jnp.maximum(own, 1), self.options, self.batch.group, tiling)
