"""The dense forward kernel: `out = softmax(scale · Q Kᵀ) V`, 128 queries of one head a block.

A producer warpgroup fills a ring of K tiles and a ring of V tiles by TMA, over the band that the queries see. Each of
two consumers keeps 64 rows of Q in shared memory, and their output and softmax state in registers. It starts a tile's
scores before the last tile's P·V and takes their softmax beside it, and the two take turns at the tensor cores.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention import roles
from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.roles import WARPGROUP_ROWS
from jaxkern._attention.softmax import Logits, Softmax, per_row, zeros
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._hopper import async_mma, scattered
from jaxkern._hopper import rows as by_row
from jaxkern._hopper.launch import Refs, launch
from jaxkern._hopper.ring import Ring

CONSUMERS = 2
ROWS = CONSUMERS * WARPGROUP_ROWS
# By head size: the keys in a tile, and the slots of the K and V rings.
TILES = {64: (128, 4, 4), 128: (128, 3, 3), 256: (64, 3, 2)}


def forward(q: jax.Array, k: jax.Array, v: jax.Array, seen: Ranges, scale: float) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. All of `v` has to be finite, seen or not."""
    (batch_size, _, heads, dim), dtype, group = q.shape, q.dtype, q.shape[2] // k.shape[2]
    keys, k_slots, v_slots = TILES[dim]
    bands, gain = Bands.of(seen, ROWS, keys), Logits(scale).gain
    tiles = bands.steps.shape[1]

    def body(refs: Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array, member: jax.Array) -> None:
        tile, k_ring, v_ring, turns = tiles - 1 - index, refs.k_ring, refs.v_ring, refs.turns  # The longest first.
        first_step, steps = (refs.bands.steps[batch, tile, i] for i in range(2))
        first_key = lambda step: pl.multiple_of((first_step + step) * keys, keys)

        def produce() -> None:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                for ref, ring in ((refs.k, k_ring), (refs.v, v_ring)):
                    source, slot = (
                        ref.at[batch, pl.ds(first_key(step), keys), pl.ds(kv_head * dim, dim)],
                        ring.reserve(step),
                    )
                    plgpu.copy_gmem_to_smem(source, ring.buffers.at[slot], ring.full.at[slot])

            k_ring.drain(steps)
            v_ring.drain(steps)

        def consume(warpgroup: jax.Array) -> None:
            first_row, q_tile = tile * ROWS + warpgroup * WARPGROUP_ROWS, refs.q_tiles.at[warpgroup]
            locate = lambda: rows_of(batch, first_row, kv_head * group + member, q.shape)
            scattered.fetch(refs.q, locate(), q_tile)
            scattered.commit()
            mask = refs.bands.mask(batch, first_row)
            scattered.wait()

            def await_keys(step: jax.Array) -> None:
                k_ring.wait(step)

            def start_scores(step: jax.Array) -> async_mma.Running:
                turns.take(warpgroup)
                return async_mma.start(q_tile, k_ring.buffers.at[k_ring.slot(step)], transpose_b=True)

            def weigh(step: jax.Array, running: async_mma.Running, softmax: Softmax, later: int) -> tuple:
                turns.give(warpgroup)
                scores = async_mma.finish(running, later)
                k_ring.release(step)
                state = lax.optimization_barrier(softmax.update(mask(scores, first_key(step), -jnp.inf), gain))
                # Without a branch here, ptxas moves the wait for P·V above the softmax.
                pl.when(step + 1 < steps)(lambda: await_keys(step + 1))
                return state

            def start_values(
                step: jax.Array, out: jax.Array, weights: jax.Array, shrink: jax.Array
            ) -> async_mma.Running:
                out = out * per_row(shrink, out)
                return async_mma.start(weights, v_ring.buffers.at[v_ring.wait(step)], out)

            def finish_values(step: jax.Array, running: async_mma.Running) -> jax.Array:
                out = async_mma.finish(running)
                v_ring.release(step)
                return out

            def add_tile(step: jax.Array, carry: tuple) -> tuple:
                softmax, *pending = carry
                scores = start_scores(step)
                values = start_values(step - 1, *pending)
                softmax, weights, shrink = weigh(step, scores, softmax, later=1)
                return softmax, finish_values(step - 1, values), weights.astype(dtype), shrink

            def attend(softmax: Softmax, out: jax.Array) -> tuple:
                first = jnp.int32(0)
                await_keys(first)
                softmax, weights, shrink = weigh(first, start_scores(first), softmax, later=0)
                softmax, *pending = lax.fori_loop(1, steps, add_tile, (softmax, out, weights.astype(dtype), shrink))
                return softmax, finish_values(steps - 1, start_values(steps - 1, *pending))

            turns.begin(warpgroup)
            empty = Softmax.empty(WARPGROUP_ROWS), zeros(WARPGROUP_ROWS, dim)
            softmax, out = lax.cond(steps > 0, attend, lambda *same: same, *empty)
            turns.end(warpgroup)
            scattered.store(refs.out, locate(), softmax.normalize(out))
            by_row.scatter(refs.lse, locate(), softmax.lse())

        roles.specialize(CONSUMERS, consume, produce)

    tile = lambda *shape: plgpu.SMEM((*shape, dim), dtype, transforms=async_mma.SWIZZLED)
    ring = lambda slots: Ring.allocate(tile(slots, keys), slots, copies=1, consumers=CONSUMERS)
    wide = lambda x: pad_tokens(x.reshape(*x.shape[:2], -1), keys)
    rows = q.size // dim
    results = launch(
        "attention_forward",
        body,
        grid=(batch_size, heads // group, tiles, group),
        inputs={"q": q.reshape(rows, dim), "k": wide(k), "v": wide(v), "bands": bands},
        outputs={"out": jax.ShapeDtypeStruct((rows, dim), dtype), "lse": jax.ShapeDtypeStruct((rows,), jnp.float32)},
        scratch={
            "q_tiles": tile(CONSUMERS, WARPGROUP_ROWS),
            "k_ring": ring(k_slots),
            "v_ring": ring(v_slots),
            "turns": roles.Turns.allocate(True),
        },
        warpgroups=CONSUMERS + 1,
    )
    return results["out"].reshape(q.shape), results["lse"].reshape(q.shape[:-1])
