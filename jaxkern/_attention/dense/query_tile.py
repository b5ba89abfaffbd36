"""The work of a dense kernel that keeps a tile of one head's queries, and streams their keys and values past."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.dense.loading import Gathered, Head
from jaxkern._attention.dense.order import Order
from jaxkern._gpu import fragments
from jaxkern._gpu.launch import Refs, divide


def order_of(q: jax.Array, k: jax.Array, bands: Bands) -> Order:
    return Order(len(q), k.shape[2], bands.steps.shape[1] * (q.shape[2] // k.shape[2]))


def with_rings(refs: Refs, kv_heads: int) -> Refs:
    """`refs`, with rings that suit heads narrower than their tiles if there are any."""
    pairs = (refs.k, refs.k_ring), (refs.v, refs.v_ring)
    if any(ref.shape[2] < kv_heads * ring.buffers.shape[2] for ref, ring in pairs):
        refs.k_ring, refs.v_ring = Gathered(*refs.k_ring), Gathered(*refs.v_ring)
    return refs


def drain_keys(refs: Refs, taken: jax.Array) -> None:
    refs.k_ring.drain(taken)
    refs.v_ring.drain(taken)


@dataclasses.dataclass(frozen=True)
class QueryTile:
    """In a kernel: the consumers' queries, and the tiles of keys that they see."""

    batch: jax.Array
    kv_head: jax.Array
    kv_heads: int
    head: jax.Array
    first: jax.Array  # Its first token.
    first_step: jax.Array
    steps: jax.Array

    @staticmethod
    def of(order: Order, job: jax.Array, bands: Bands) -> "QueryTile":
        (batch, kv_head, place), tiles = order.locate(job), bands.steps.shape[1]
        group, height = order.tiles // tiles, bands.ranges.low.shape[1] // tiles
        rank, member = divide(place, group)
        index = tiles - 1 - rank  # The longest first.
        steps = (bands.steps[batch, index, i] for i in range(2))
        return QueryTile(batch, kv_head, order.kv_heads, kv_head * group + member, index * height, *steps)

    def first_key(self, step: jax.Array, keys: int) -> jax.Array:
        return pl.multiple_of((self.first_step + step) * keys, keys)

    def first_row(self, warpgroup: jax.Array) -> jax.Array:
        return self.first + warpgroup * fragments.ROWS

    def rows(self, warpgroup: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """`rows_of` a consumer's 64 queries."""
        return rows_of(self.batch, self.first_row(warpgroup), self.head, shape)

    def stream_keys(self, refs: Refs, taken: jax.Array | int = 0) -> jax.Array:
        """The producer: fills `k_ring` and `v_ring` from `k` and `v`, after `taken` items. Returns their new number."""
        k_ring, v_ring, gathered = refs.k_ring, refs.v_ring, isinstance(refs.k_ring, Gathered)

        def send(step: jax.Array, source: Any, ring: Any, padding: Any) -> None:
            head, stage = Head(self.batch, self.kv_head, self.kv_heads, padding), ring.reserve(taken + step)
            first, pair = self.first_key(step, ring.buffers.shape[1]), (source, ring.at(stage))
            head.start(first, pair) if gathered else head.load(first, ring.full.at[stage], pair)

        @pl.loop(0, self.steps)
        def _(step: jax.Array) -> None:
            send(step, refs.k, k_ring, refs.k_padding)
            if gathered:  # Before V's stage is reserved: the consumers may free that only once they have these keys.
                pl.when(step > 0)(lambda: v_ring.hand_over(taken + step - 1, 1, later=1))
                k_ring.hand_over(taken + step, 1, later=0)
            send(step, refs.v, v_ring, refs.v_padding)

        if gathered:
            pl.when(self.steps > 0)(lambda: v_ring.hand_over(taken + self.steps - 1, 1, later=0))
        return jnp.int32(taken) + self.steps
