"""The work of a dense kernel that keeps a tile of queries, and streams their keys and values past.

Each consumer has a strip: 64 tokens of one query head. A KV head's strips are numbered by token and then by head, and a
tile is a few in a row. With grouped heads it thus spans few tokens, and wastes little at the diagonal.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.dense.loading import Gathered, Head
from jaxkern._attention.dense.order import Order
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._gpu import fragments
from jaxkern._gpu.launch import Refs, divide


def bands_of(seen: Ranges, keys: int) -> Bands:
    """Those of the strips. Their number is even, so that tiles of two strips begin at multiples of 128 tokens."""
    return Bands.of(Ranges(*(pad_tokens(x, 2 * fragments.ROWS) for x in seen)), fragments.ROWS, keys)


def order_of(k: jax.Array, v: jax.Array, bands: Bands, group: int, consumers: int) -> Order:
    head_bytes = k.shape[1] * (k.shape[3] + v.shape[3]) * k.dtype.itemsize
    return Order(len(k), k.shape[2], pl.cdiv(bands.steps.shape[1] * group, consumers), head_bytes)


def _split(strip: jax.Array, group: int) -> tuple[jax.Array, jax.Array]:
    """A strip's place along the tokens, and in its group. One that does not exist borrows those of the first."""
    return divide(jnp.maximum(strip, 0), group)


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
    """In a kernel: the consumers' strips of queries, and the tiles of keys that any of them sees."""

    batch: jax.Array
    kv_head: jax.Array
    kv_heads: int
    group: int
    first_strip: jax.Array  # Negative where the strips are too few to give each consumer one.
    first_step: jax.Array
    steps: jax.Array

    @staticmethod
    def of(order: Order, job: jax.Array, bands: Bands, group: int, consumers: int) -> "QueryTile":
        batch, kv_head, place = order.locate(job)
        first_strip = bands.steps.shape[1] * group - (place + 1) * consumers  # The longest first.
        along = [_split(first_strip + n, group)[0] for n in range(consumers)]
        own = [bands.steps_of(batch, index) for index in along]
        end = functools.reduce(jnp.maximum, [first + count for first, count in own])
        first = functools.reduce(jnp.minimum, [jnp.where(count > 0, first, end) for first, count in own])
        return QueryTile(batch, kv_head, order.kv_heads, group, first_strip, first, end - first)

    def first_key(self, step: jax.Array, keys: int) -> jax.Array:
        return pl.multiple_of((self.first_step + step) * keys, keys)

    def first_row(self, warpgroup: jax.Array | int) -> jax.Array:
        """The first token of a consumer's strip."""
        return _split(self.first_strip + warpgroup, self.group)[0] * fragments.ROWS

    def head(self, warpgroup: jax.Array | int) -> jax.Array:
        return self.kv_head * self.group + _split(self.first_strip + warpgroup, self.group)[1]

    def rows(self, warpgroup: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """`rows_of` a consumer's 64 queries."""
        first = jnp.where(self.first_strip + warpgroup < 0, jnp.int32(shape[1]), self.first_row(warpgroup))
        return rows_of(self.batch, first, self.head(warpgroup), shape)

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
