"""The routing kernel: each query's `top_k` largest `q · mean(block's keys)`, with no gate ever leaving registers.

A consumer warpgroup keeps 64 (token, head) rows of Q in shared memory, and the producer streams the means of 64 blocks
at a time. A float32 mean comes as three 16-bit terms, so the tensor cores give gates of float32 accuracy.

Each row's best so far are an unordered list in registers. While a tile's best gate beats the worst of the list in
any of a warp's rows, the two trade places: `top_k` rounds for the first tile, and fewer and fewer for later ones.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.dense.bands import Bands
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._gpu import cp_async, fragments, launch, ranks, smem, warps
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared
from jaxkern._moba.blocks import TERMS, as_terms

TILE = 64
# By head size: consumers, and stages in the ring of terms. The rounds are latency-bound, and want many warps.
SHAPES = {64: (4, 6), 128: (4, 6), 256: (3, 3)}
SHORT_LIST, LONG_LIST_CONSUMERS = 32, 2  # A longer list needs more registers than a block of many warps has.


class Best(NamedTuple):
    """Each row's list. A free place has the gate −inf and a negative slot of its own; one past `top_k` has +inf."""

    gates: jax.Array
    slots: jax.Array

    @staticmethod
    def empty(top_k: int, width: int) -> "Best":
        place = plgpu.broadcasted_iota(jnp.int32, (fragments.ROWS, width), 1, layout=fragments.MATRIX)
        return Best(jnp.where(place < top_k, jnp.float32(-jnp.inf), jnp.float32(jnp.inf)), -1 - place)

    def absorb(self, gates: jax.Array, first_slot: jax.Array) -> "Best":
        """Takes in a tile of later slots. Of equal gates, the lowest slot is the first in and the last out."""

        nobody = -2 * max(self.slots.shape[1], SHORT_LIST)  # Below every free place's slot.

        def survey(best: Best, gates: jax.Array) -> tuple:
            top, worst = gates.max(1), best.gates.min(1)
            return warps.any_of(top > worst, fragments.ROW), best, gates, top, worst

        def trade(state: tuple) -> tuple:
            _, best, gates, top, worst = state
            gates, column = ranks.strike_first(gates, top)
            leaver = jnp.where(best.gates == per_row(worst, best.gates), best.slots, nobody).max(1)
            replaced = best.slots == per_row(jnp.where(top > worst, leaver, nobody), best.slots)
            entrant = top, first_slot + column
            best = Best(*(jnp.where(replaced, per_row(new, old), old) for new, old in zip(entrant, best, strict=True)))
            return survey(best, gates)

        return lax.while_loop(lambda state: state[0], trade, survey(self, gates))[1]


def route(q: jax.Array, means: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
    """`[B, Tq, Hq, top_k]`: blocks counted from each query's first earlier one, and −1 where there are fewer."""
    (batch_size, tokens, heads, dim), kv_heads = q.shape, means.shape[2]
    group, width = heads // kv_heads, pl.cdiv(top_k, 8) * 8
    consumers, stages = SHAPES[dim]
    consumers = min(consumers if width <= SHORT_LIST else LONG_LIST_CONSUMERS, pl.cdiv(tokens * group, fragments.ROWS))
    bands = Bands.of(Ranges(*(jnp.repeat(x, group, axis=1) for x in earlier)), consumers * fragments.ROWS, TILE)
    tiles = bands.steps.shape[1]

    def body(refs: launch.Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array) -> None:
        tile, ring, warpgroup = tiles - 1 - index, refs.ring, launch.warpgroup()  # The longest first.
        first_step, steps = (refs.bands.steps[batch, tile, i] for i in range(2))
        first_slot = lambda step: pl.multiple_of((first_step + step) * TILE, TILE)

        def produce() -> None:
            @pl.loop(0, steps * TERMS)
            def _(n: jax.Array) -> None:
                step, term = launch.divide(jnp.int32(n), TERMS)
                at = TERMS - 1 - term, batch, pl.ds(first_slot(step), TILE), pl.ds(kv_head * dim, dim)  # Small first.
                ring.fill(n, refs.means.at[at])

            ring.drain(steps * TERMS)

        def consume() -> None:
            first_row, q_tile = (tile * consumers + warpgroup) * fragments.ROWS, refs.q_tiles.at[warpgroup]
            token, member = launch.divide(fragments.numbers(first_row), group)
            rows = jnp.where(token < tokens, (batch * tokens + token) * heads + kv_head * group + member, -1)
            by_row.fetch(refs.q, rows, q_tile)
            cp_async.commit()
            mask = refs.bands.mask(batch, first_row)
            cp_async.wait(warpgroup=True)

            def add_tile(step: jax.Array, best: Best) -> Best:
                items = [step * TERMS + term for term in range(TERMS)]
                values = wgmma.product(*((Shared(q_tile), Shared(ring.at(ring.wait(item))).T) for item in items))
                for item in items:
                    ring.release(item)
                return best.absorb(mask(values, first_slot(step), -jnp.inf), first_slot(step))

            picks = lax.fori_loop(0, steps, add_tile, Best.empty(top_k, width)).slots
            by_row.scatter(refs.picks, rows, jnp.maximum(picks - per_row(mask.rows.low, picks), -1))

        lax.cond(warpgroup < consumers, consume, produce)

    tile = lambda count: smem.tiled(count, TILE, dim, dtype=q.dtype)
    terms = as_terms(pad_tokens(means, TILE), q.dtype)
    picks = launch.launch(
        "moba_route",
        body,
        grid=(batch_size, kv_heads, tiles),
        inputs={"q": q.reshape(-1, dim), "means": terms.reshape(*terms.shape[:3], -1), "bands": bands},
        outputs={"picks": jax.ShapeDtypeStruct((q.size // dim, width), jnp.int32)},
        scratch={
            "q_tiles": tile(consumers),
            "ring": Ring.allocate(tile(stages), stages, copies=1, consumers=consumers),
        },
        warpgroups=consumers + 1,
    )["picks"]
    return picks.reshape(*q.shape[:-1], width)[..., :top_k]
