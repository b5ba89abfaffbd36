"""Unpacks a quantised weight to 16 bits, for the products that are left to XLA.

Each warp turns one block of 16 × 256 weights into the operands that the few-row kernel would
multiply, and stores them instead: 16 bytes a thread, and 64 adjacent bytes in each of 8 rows.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxkern._gpu import lanes, launch
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import PAIRS, STEP, TILE
from jaxkern._weights.mosaic.plan import SPAN
from jaxkern._weights.weight import QuantizedWeight


def unpack(weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    """`[N, K]` in bfloat16 or float16."""
    rows, columns = weight.shape

    def body(refs: launch.Refs, tile: jax.Array, part: jax.Array) -> None:
        warp, lane = lanes.warp_and_lane()
        at = Cursor(lanes.full(tile, jnp.int32), part * lanes.WARPS + warp, lane, columns, columns % SPAN > 0)
        pair, column = [tile * TILE + at.pair + first for first in (0, PAIRS)], at.column
        for step, fragments in enumerate(weight.codec.unpack(weight.codec.fetch(refs.arrays, at), dtype)):
            for row, words in zip(pair, fragments, strict=True):
                exists = (row < rows) & (column < columns - step * STEP)
                lanes.store(refs.dense, (row, column, step * STEP), words, 16, exists)

    return launch.launch(
        "unpack_weight",
        body,
        grid=(pl.cdiv(rows, TILE), pl.cdiv(columns, SPAN)),
        inputs={"arrays": weight.arrays},
        outputs={"dense": jax.ShapeDtypeStruct((rows, columns), dtype)},
    )["dense"]
