"""Sorts the picks by expert in one launch, where XLA's sort, search and scatter take a dozen.

Each expert has a block, which reads all the picks twice and talks to no other block. First it counts the picks of lower
experts, which is where its group starts, and each thread counts those of its own that it finds. Then each thread writes
what it found, behind the threads before it. The order within a group is not that of the picks, but it is fixed.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device, dispatch
from jaxkern._experts import schedule
from jaxkern._experts.schedule import Groups, Routing
from jaxkern._gpu import lanes, launch, smem, warps

_LOADS = 8  # In flight for each thread.
_MOST_READS = 2**18  # Picks that one SM may have to read. Beyond, a radix sort is faster.


def route(experts: jax.Array, count: int) -> Routing:
    """Like `schedule.route`. One more block takes the picks that name no expert."""
    picks, run = experts.size, 1 if experts.size % 4 else 4
    if picks * max(pl.cdiv(count + 1, device.sm_count()), 2) * (4 // run) > _MOST_READS:
        dispatch.in_xla("routed_experts", "sort", f"XLA's radix sort is faster for {picks} picks")
        return schedule.route(experts, count)
    loads = min(pl.cdiv(picks, lanes.THREADS * run), _LOADS)

    def body(refs: launch.Refs, expert: jax.Array) -> None:
        (warp, lane), thread, zero = lanes.warp_and_lane(), lanes.thread_ids(), lanes.full(0, jnp.int32)

        def scan(visit: Callable[[Any, jax.Array, jax.Array], Any], state: Any) -> Any:
            """Calls `visit(state, pick, its expert)` for each of a thread's picks. Past the end, it is `count + 1`."""

            def step(n: jax.Array, state: Any) -> Any:
                firsts = [(thread + (n * loads + i) * lanes.THREADS) * run for i in range(loads)]
                loaded = [lanes.load(refs.experts, (first, zero, 0), 4 * run, first < picks) for first in firsts]
                for first, words in zip(firsts, loaded, strict=True):
                    keys = jnp.minimum(words, jnp.uint32(count)).astype(jnp.int32)  # Negative ones are large here.
                    for i, key in enumerate(lanes.columns(keys)):
                        state = visit(state, first + i, jnp.where(first < picks, key, count + 1))
                return state

            return lax.fori_loop(0, pl.cdiv(picks, lanes.THREADS * run * loads), step, state)

        def tally(counts: tuple[jax.Array, jax.Array], _: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return counts[0] + (key < expert).astype(jnp.int32), counts[1] + (key == expert).astype(jnp.int32)

        def write(ref: Any, index: jax.Array, value: jax.Array, where: jax.Array) -> None:
            lanes.store(ref, (index, zero, 0), value.astype(jnp.uint32), 4, where)

        def place(row: jax.Array, pick: jax.Array, key: jax.Array) -> jax.Array:
            write(refs.order, row, pick, key == expert)
            write(refs.rows, pick, jnp.where(expert < count, row, -1), key == expert)
            return row + (key == expert).astype(jnp.int32)

        read = smem.share(lanes.stack(scan(tally, (zero, zero))), refs.counts)
        lower, own = zip(
            *(lanes.columns(read(lane + w * lanes.WARP, zero, 2)) for w in range(lanes.WARPS)), strict=True
        )
        start, in_lane = zero + warps.total(sum(lower, zero)), sum(own, zero)
        in_earlier_warps = sum(jnp.where(warp > w, found, 0) for w, found in enumerate(own))
        scan(place, start + warps.running_total(in_lane) - in_lane + in_earlier_warps)
        for ref, bound in ((refs.starts, start), (refs.ends, start + warps.total(in_lane))):
            write(ref, zero + expert, bound, (thread == 0) & (expert < count))

    sizes = {"order": picks, "rows": picks, "starts": count, "ends": count}
    order, rows, *groups = launch.launch(
        "expert_sort",
        body,
        grid=(count + 1,),
        inputs={"experts": experts.reshape(-1)},
        outputs={name: jax.ShapeDtypeStruct((size,), jnp.int32) for name, size in sizes.items()},
        scratch={"counts": plgpu.SMEM((smem.share_words(2),), jnp.int32)},
    ).values()
    return Routing(order, rows.reshape(experts.shape), Groups(*groups))
