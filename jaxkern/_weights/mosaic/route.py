"""Which way a projection goes: through the few-row kernel, the many-row one, or unpacked through XLA.

The one with the least estimated time wins. Times are in microseconds, fitted to Q4_K on an H100.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from jaxkern._common import device
from jaxkern._gpu.sm90 import tiles
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import BLOCK, STEP, TILE
from jaxkern._weights.mosaic.plan import MAX_PANELS, PANEL
from jaxkern._weights.projection import Projection, product_dtype, weights_of
from jaxkern._weights.weight import QuantizedWeight, Weight


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The tile of y that a block of the many-row kernel makes at a time, from one of `splits` equal parts of K."""

    rows: int
    consumers: int
    splits: int = 1

    @property
    def outputs(self) -> int:
        return self.consumers * tiles.SIZE

    def grid(self, rows: int, outputs: int) -> tuple[int, int]:
        return pl.cdiv(rows, self.rows), pl.cdiv(outputs, self.outputs)


# For each 256 columns of a tile. Small tiles are bound by the unpacking, and large ones by the tensor cores.
_BLOCK_TIMES = {
    Tiling(64, 1): 0.92,
    Tiling(128, 1): 1.1,
    Tiling(256, 1): 1.5,
    Tiling(64, 2): 1.28,
    Tiling(128, 2): 1.53,
    Tiling(192, 2): 2.0,
    Tiling(256, 2): 2.6,
}
_START = 3.5  # Of any kernel: filling and draining its pipeline.
_SPLITS = 2, 3, 4, 6, 8
_PASS_ROWS = PANEL * MAX_PANELS
_MAX_DECODE_ROWS = 96
_MAX_CACHED_ROWS = 256  # Beyond, each tile of a narrow weight reads x from L2, not from L1.
_MAX_CACHED_COLUMNS = 8192  # Beyond, L1 does not hold even one pass's rows.
# A dense weight needs no unpacking, so XLA is worth a launch of its own as soon as the weight is not tiny.
_SMALL_DENSE = 2**20


def has_few_rows(x: jax.Array, projection: Projection, config: ProjectionConfig) -> bool:
    """It looks at no other projection, or the bits of this one would depend on them."""
    rows, weights, (outputs, columns) = len(x), weights_of(projection), projection.weight.shape
    if config.max_few_rows is not None:
        return rows <= config.max_few_rows
    if not any(isinstance(weight, QuantizedWeight) for weight in weights):
        return rows <= (_MAX_DECODE_ROWS if outputs * columns <= _SMALL_DENSE else _PASS_ROWS)
    if rows <= _PASS_ROWS:
        return True
    per_weight = 0.5e-6 if rows > _MAX_CACHED_ROWS else 0.17e-6 if columns <= _MAX_CACHED_COLUMNS else 0.27e-6
    few = len(weights) * pl.cdiv(rows, _PASS_ROWS) * max(outputs, TILE) * columns * per_weight
    few += _START * (rows > _MAX_DECODE_ROWS)  # In a decoding step, the launch is likely shared.
    dtype = product_dtype(projection, x.dtype)
    return few <= sum(min(_times(x, weight, dtype).values()) for weight in weights) + _START * (dtype != x.dtype)


def tiling(x: jax.Array, weight: Weight, dtype: DTypeLike) -> Tiling | None:
    """For a product in `dtype` that has not few rows; None if XLA should make it."""
    times = _times(x, weight, dtype)
    return min(times, key=times.__getitem__)


def why_unpacked(x: jax.Array, weight: Weight, dtype: DTypeLike) -> str:
    """Why `tiling` is None for a quantised weight."""
    if len(_times(x, weight, dtype)) > 1:
        return f"that is estimated to be faster for {len(x)} rows"
    sizes = "N of 8" if dtype == x.dtype else "a result under 2 GiB"
    return f"the kernel for many rows needs K and the groups to be multiples of {STEP}, and {sizes}"


def _times(x: jax.Array, weight: Weight, dtype: DTypeLike) -> dict[Tiling | None, float]:
    rows, (outputs, columns), wide = len(x), weight.shape, dtype != x.dtype
    result_bytes = rows * outputs * jnp.dtype(dtype).itemsize
    moved = 2 * (rows + outputs) * columns + result_bytes
    # The tensor cores, memory, or one block's walk along K.
    dense = _START + max(2 * rows * outputs * columns / 800e6, moved / 2.7e6, columns * 1.3e-3)
    if not isinstance(weight, QuantizedWeight):
        return {None: dense}
    times: dict[Tiling | None, float] = {None: dense + 1 + outputs * columns * 0.85e-6}
    whole_steps = columns % STEP == 0 and weight.codec.scale_run % STEP == 0
    # TMA wants rows of whole 16 bytes. float32 goes out by plain stores, which have 32-bit offsets and are not hidden.
    if whole_steps and (result_bytes < 2**31 if wide else outputs % 8 == 0):
        for tile, block_time in _BLOCK_TIMES.items():
            waves = pl.cdiv(math.prod(tile.grid(rows, outputs)), device.sm_count())
            times[tile] = _START + waves * pl.cdiv(columns, BLOCK) * block_time + wide * result_bytes / 2e6
        if wide:
            del times[Tiling(256, 2)]  # Its registers have no room for the stores' addresses.
        times |= _split_times(rows, outputs, pl.cdiv(columns, BLOCK), own_launch=not wide)
    return times


def _split_times(rows: int, outputs: int, blocks: int, own_launch: bool) -> dict[Tiling | None, float]:
    """For a product whose tiles are too few to fill the GPU. XLA adds the parts up, in the epilogue if there is one."""
    times: dict[Tiling | None, float] = {}
    for (tile, block_time), splits in itertools.product(_BLOCK_TIMES.items(), _SPLITS):
        if (
            tile.rows <= 128
            and blocks % splits == 0
            and splits * math.prod(tile.grid(rows, outputs)) <= device.sm_count()
        ):
            parts = splits * rows * outputs * 4 / 1.5e6
            times[dataclasses.replace(tile, splits=splits)] = (
                _START * (1 + own_launch) + blocks // splits * block_time + parts
            )
    return times
