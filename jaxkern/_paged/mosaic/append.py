"""Rotates, quantises and scatters new keys and values in one launch, where XLA would take one for each reduction.

Four threads take a head's vector, a quarter each. A quarter is whole groups, so only the rotation crosses threads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._common import in_place
from jaxkern._gpu import lane_floats, lanes
from jaxkern._gpu.launch import Refs, divide, launch
from jaxkern._paged.formats.base import GROUP, Format, Reductions
from jaxkern._paged.formats.rotation import rotate_parts
from jaxkern._paged.mosaic.packed_pool import over_columns, plane_offsets
from jaxkern._paged.packed import BLOCK, PackedPages

VECTORS = lanes.THREADS // 4  # For a thread block.


def _over_group(operation: Callable[..., jax.Array]) -> Callable[[jax.Array], jax.Array]:
    def reduce(x: jax.Array) -> jax.Array:
        channels = lanes.columns(x)
        totals = [over_columns(operation, channels[i : i + GROUP]) for i in range(0, len(channels), GROUP)]
        return lanes.stack([total for total in totals for _ in range(GROUP)])

    return reduce


def _encode(format: Format, x: jax.Array) -> list[list[jax.Array]]:
    """The words of each plane of the thread's groups."""
    groups = x.shape[1] // GROUP
    terms: list[list[list[jax.Array]]] = [[[] for _ in range(pl.cdiv(groups * size, 4))] for size in format.planes]
    values = format.encode(x, Reductions(_over_group(jnp.maximum), _over_group(jnp.add)))
    for field, value in zip(format.fields, map(lanes.columns, values), strict=True):
        for group in range(groups):
            for channel, place in enumerate(field.places):
                word, bit = divmod(8 * format.planes[field.plane] * group + place, 32)
                terms[field.plane][word].append(value[GROUP * group + channel] << bit)
    return [[over_columns(jnp.bitwise_or, word) for word in plane] for plane in terms]


def append(pools: Sequence[PackedPages], new: Sequence[jax.Array], slots: jax.Array) -> tuple[tuple[jax.Array, ...]]:
    """The pools' data with `new [B, N, Hkv, D]` at `slots [B, N]`. Each of the `B` rows has pools of its own."""
    (batch, tokens, heads, dim), capacity = new[0].shape, math.prod(pools[0].shape[1:3])
    data = [in_place.new_ref(pool.data.reshape(batch * capacity // BLOCK, -1)) for pool in pools]
    vectors, groups, blocks = batch * tokens * heads, dim // (4 * GROUP), capacity // BLOCK

    def body(refs: Refs, position: jax.Array, side: jax.Array) -> None:
        thread, zero = lanes.thread_ids(), lanes.full(0, jnp.int32)
        vector, quarter = position * VECTORS + (thread >> 2), thread & 3
        present, (token, head) = vector < vectors, divide(vector, heads)
        slot, row = lanes.load(refs.slots, (token, zero, 0), 4, present), divide(token, tokens)[0]
        wanted = present & (slot < capacity)  # It is unsigned.
        block, offset = divide(slot.astype(jnp.int32), BLOCK)

        def write(pool: PackedPages, data_ref: Any, scale_ref: Any, new_ref: Any) -> None:
            x = lanes.stack(lane_floats.load(new_ref, (vector, quarter * (dim // 4), 0), dim // 4, present))
            if pool.format.rotated:
                x = rotate_parts(x, 4)
            if scale_ref is not None:
                x /= lanes.stack(lane_floats.load(scale_ref, (row * heads + head, zero, 0), 1, present) * (dim // 4))
            starts = plane_offsets(pool, head, offset, quarter * groups)
            for size, start, words in zip(pool.format.planes, starts, _encode(pool.format, x), strict=True):
                for i in range(0, len(words), 4):
                    place = row * blocks + block, start, 4 * i
                    lanes.store(data_ref, place, lanes.stack(words[i : i + 4]), min(size * groups, 16), wanted)

        for n, own in enumerate(zip(pools, refs.data, refs.scales, refs.new, strict=True)):
            pl.when(side == n)(functools.partial(write, *own))

    inputs = {
        "slots": slots.reshape(-1),
        "new": [x.reshape(vectors, dim) for x in new],
        "scales": [None if pool.scale is None else pool.scale.reshape(-1) for pool in pools],
        "data": data,
    }
    launch("append_kv", body, grid=(pl.cdiv(vectors, VECTORS), len(pools)), inputs=inputs, outputs={})
    return (tuple(in_place.freeze(ref).reshape(pool.data.shape) for ref, pool in zip(data, pools, strict=True)),)
