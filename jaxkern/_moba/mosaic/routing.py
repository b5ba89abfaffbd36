"""The routing kernel: each query's `top_k` largest `q · mean(block's keys)`, with no gate ever leaving the SM.

A consumer warpgroup keeps 128 (token, head) rows of Q in shared memory, and the producer streams the means of 64 blocks
at a time. A float32 mean comes as three 16-bit terms, so the tensor cores give gates of float32 accuracy.

The tensor cores spread a row over four threads. The gates pass through shared memory so that each thread has a row to
itself, and keeps that row's best so far as a sorted list in registers. It marks the gates of a tile that beat the last
of its list, and inserts those one by one: all of the first tile's, and fewer and fewer of later ones.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.dense.bands import Bands
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._gpu import cp_async, fragments, lanes, launch, roles, smem, warps
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared
from jaxkern._moba.blocks import TERMS, as_terms

TILE = 64
SHAPES = {64: (2, 6), 128: (2, 5), 256: (1, 3)}  # By head size: consumers, and stages in the ring of terms.
_HALVES = lanes.THREADS // fragments.ROWS
_PITCH = TILE + 8  # Of a row of gates. It puts the rows that a warp writes together in different banks.


class Best(NamedTuple):
    """Each thread's list, largest gate first. A free place has the gate −inf and the slot −1."""

    gates: list[jax.Array]
    slots: list[jax.Array]

    @staticmethod
    def empty(top_k: int) -> "Best":
        return Best([lanes.full(-jnp.inf, jnp.float32)] * top_k, [lanes.full(-1, jnp.int32)] * top_k)

    def insert(self, gate: jax.Array, slot: jax.Array) -> "Best":
        """Behind any equal gate, so that ties go to the slot that came first."""
        beats = [gate > own for own in self.gates]

        def shifted(new: jax.Array, old: list[jax.Array]) -> list[jax.Array]:
            arriving = [new, *(jnp.where(moves, x, new) for moves, x in zip(beats[:-1], old, strict=False))]
            return [jnp.where(moves, x, stays) for moves, x, stays in zip(beats, arriving, old, strict=True)]

        return Best(shifted(gate, self.gates), shifted(slot, self.slots))

    def absorb(self, staged: Ref, row: jax.Array, first_slot: jax.Array, eligible: Ranges) -> "Best":
        """Takes in the thread's `row` of a tile of later slots."""
        start = smem.address(staged) + row * (4 * _PITCH)
        read = lambda at, nbytes: lax.bitcast_convert_type(smem.load(staged, at, nbytes), jnp.float32)

        def marked(first: int) -> jax.Array:
            """A bit for each of 32 gates, the first one highest."""
            gates = [x for n in range(first, first + 32, 4) for x in lanes.columns(read((start, 4 * n), 16))]
            bits = ((gate > self.gates[-1]).astype(jnp.uint32) << 31 - n for n, gate in enumerate(gates))
            low, high = (_from_bit(bound - first_slot - first) for bound in eligible)
            return functools.reduce(jnp.bitwise_or, bits) & low & ~high

        def insert_next(carry: tuple) -> tuple:
            best, early, late = carry
            is_early = early != 0
            marks = jnp.where(is_early, early, late)
            place = lax.clz(marks).astype(jnp.int32) & 31
            column, left = jnp.where(is_early, place, place + 32), marks & _from_bit(place + 1)
            gate = jnp.where(marks != 0, read((start + 4 * column, 0), 4), -jnp.inf)
            return best.insert(gate, first_slot + column), early & left, jnp.where(is_early, late, left)

        return lax.while_loop(lambda c: warps.any_of(c[1] | c[2] != 0), insert_next, (self, marked(0), marked(32)))[0]


def _from_bit(n: jax.Array) -> jax.Array:
    """A word without its highest `n` bits, for any `n`."""
    ones = lanes.full(2**32 - 1, jnp.uint32)
    return jnp.where(n < 32, ones >> jnp.clip(n, 0, 31).astype(jnp.uint32), ~ones)


def route(q: jax.Array, means: jax.Array, earlier: Ranges, top_k: int) -> jax.Array:
    """`[B, Tq, Hq, top_k]`: blocks counted from each query's first earlier one, and −1 where there are fewer."""
    (batch_size, tokens, heads, dim), kv_heads = q.shape, means.shape[2]
    group, width = heads // kv_heads, pl.cdiv(top_k, 4) * 4
    consumers, stages = SHAPES[dim]
    consumers = min(consumers, pl.cdiv(tokens * group, lanes.THREADS))
    bands = Bands.of(Ranges(*(jnp.repeat(x, group, axis=1) for x in earlier)), consumers * lanes.THREADS, TILE)
    tiles = bands.steps.shape[1]

    def body(refs: launch.Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array) -> None:
        tile, ring = tiles - 1 - index, refs.ring  # The longest first.
        first_step, steps = (refs.steps[batch, tile, i] for i in range(2))
        first_slot = lambda step: pl.multiple_of((first_step + step) * TILE, TILE)

        def rows_of(numbers: jax.Array) -> jax.Array:
            token, member = launch.divide(numbers, group)
            return jnp.where(token < tokens, (batch * tokens + token) * heads + kv_head * group + member, -1)

        def produce() -> None:
            @pl.loop(0, steps * TERMS)
            def _(n: jax.Array) -> None:
                step, term = launch.divide(jnp.int32(n), TERMS)
                at = TERMS - 1 - term, batch, pl.ds(first_slot(step), TILE), pl.ds(kv_head * dim, dim)  # Small first.
                ring.fill(n, refs.means.at[at])

            ring.drain(steps * TERMS)

        def consume(warpgroup: jax.Array) -> None:
            first_row, staged = (tile * consumers + warpgroup) * lanes.THREADS, refs.staged.at[warpgroup]
            for half in range(_HALVES):
                rows = rows_of(fragments.numbers(first_row + half * fragments.ROWS))
                by_row.fetch(refs.q, rows, refs.q_tiles.at[warpgroup, half])
            cp_async.commit()
            (warp, lane), zero = lanes.warp_and_lane(), lanes.full(0, jnp.int32)
            row = (lane >> 4) * fragments.ROWS + warp * 16 + (lane & 15)  # One of those that its warp computes.
            place = zero + batch, first_row + row, 0
            eligible = Ranges(*(lanes.load(ref, place, 4).astype(jnp.int32) for ref in refs.ranges))
            cp_async.wait(warpgroup=True)

            def add_tile(step: jax.Array, best: Best) -> Best:
                items = [step * TERMS + term for term in range(TERMS)]
                terms = [Shared(ring.at(ring.wait(item))).T for item in items]

                @pl.loop(0, _HALVES)
                def _(half: jax.Array) -> None:
                    q_tile = Shared(refs.q_tiles.at[warpgroup, half])
                    staged[half, :, :TILE] = wgmma.product(*((q_tile, term) for term in terms))

                for item in items:
                    ring.release(item)
                warps.synchronize()
                best = best.absorb(staged, row, first_slot(step), eligible)
                warps.synchronize()
                return best

            slots = lax.fori_loop(0, steps, add_tile, Best.empty(top_k)).slots
            picks = [jnp.maximum(slot - eligible.low, -1) for slot in slots] + [zero] * (width - top_k)
            own = rows_of(first_row + row)
            for n in range(0, width, 4):
                lanes.store(refs.picks, (own, zero, n), lanes.stack(picks[n : n + 4]), 16, own >= 0)

        roles.specialize(consumers, consume, produce)

    terms = as_terms(pad_tokens(means, TILE), q.dtype)
    picks = launch.launch(
        "moba_route",
        body,
        grid=(batch_size, kv_heads, tiles),
        inputs={
            "q": q.reshape(-1, dim),
            "means": terms.reshape(*terms.shape[:3], -1),
            "steps": bands.steps,
            "ranges": bands.ranges,
        },
        outputs={"picks": jax.ShapeDtypeStruct((q.size // dim, width), jnp.int32)},
        scratch={
            "q_tiles": smem.tiled(consumers, _HALVES, fragments.ROWS, dim, dtype=q.dtype),
            "staged": plgpu.SMEM((consumers, _HALVES, fragments.ROWS, _PITCH), jnp.float32),
            "ring": Ring.allocate(smem.tiled(stages, TILE, dim, dtype=q.dtype), stages, copies=1, consumers=consumers),
        },
        warpgroups=consumers + 1,
    )["picks"]
    return picks.reshape(*q.shape[:-1], width)[..., :top_k]
