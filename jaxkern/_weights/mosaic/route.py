"""Which way a projection goes: through the few-row kernel, the many-row one, or unpacked through XLA.

The one with the least estimated time wins. Times are in microseconds, fitted to Q4_K on an H100.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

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


class Shared(NamedTuple):
    """Projections, by their places in a call, whose products one launch of the many-row kernel makes."""

    members: list[int]
    dtype: DTypeLike
    tiling: Tiling


_START = 3.5  # Of any kernel: filling and draining its pipeline.
_FLOPS, _BYTES = 800e6, 2.7e6  # In a microsecond, by XLA's matmul.
_WALK = 1.3e-3  # For each column: one block of that matmul going along K.
_UNPACK = 0.85e-6  # For each weight that is written out in 16 bits.
_STORED, _SUMMED = 2e6, 1.5e6  # Bytes of float32 in a microsecond: as plain stores, and as parts that XLA adds up.
# For each weight and each pass of the few-row kernel: with x in L1, with x too wide for it, and with too many rows.
_CACHED, _TOO_WIDE, _TOO_TALL = 0.17e-6, 0.27e-6, 0.5e-6
# For each 256 columns of a tile of the many-row kernel: its waits, and each consumer's unpacking.
_WAITS, _UNPACKING = 0.48, 0.24
_EXPOSED, _BUSY = 0.61, 0.9  # The share of its products that those two do not hide, and the tensor cores' best use.
_PEAK_FLOPS, _FROM_L2 = 7.16e6, 65e3  # FLOPs and bytes in a microsecond, for one SM.
_HEIGHTS = {1: (64, 128, 256), 2: (64, 128, 192, 256), 3: (64, 128)}  # By consumers, who share the registers.
_TILINGS = [Tiling(rows, consumers) for consumers, heights in _HEIGHTS.items() for rows in heights]
_SPLITS = 2, 3, 4, 6, 8
_MAX_SPLIT_ROWS = 128
_PASS_ROWS = PANEL * MAX_PANELS
_MAX_DECODE_ROWS = 96
_MAX_CACHED_ROWS = 256  # Beyond, each tile of a narrow weight reads x from L2, not from L1.
_MAX_CACHED_COLUMNS = 8192  # Beyond, L1 does not hold even one pass's rows.
# A dense weight needs no unpacking, so XLA is worth a launch of its own as soon as the weight is not tiny.
_SMALL_DENSE = 2**20


def has_few_rows(x: jax.Array, projection: Projection, config: ProjectionConfig) -> bool:
    """It looks at no other projection, or the bits of this one would depend on them."""
    rows, (outputs, columns) = len(x), projection.weight.shape
    if config.max_few_rows is not None:
        return rows <= config.max_few_rows
    if not any(isinstance(weight, QuantizedWeight) for weight in weights_of(projection)):
        return rows <= (_MAX_DECODE_ROWS if outputs * columns <= _SMALL_DENSE else _PASS_ROWS)
    return rows <= _PASS_ROWS or _few_row_time(x, projection) <= _other_time(x, projection)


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


def shared(x: jax.Array, projections: Sequence[Projection], config: ProjectionConfig) -> list[Shared]:
    """The launches that are sooner done than their members' own.

    Without `config.jointly`, only the gate and up weights of one projection share.
    """
    fewest = _PASS_ROWS if config.max_few_rows is None else config.max_few_rows
    own_time = lambda p: (_few_row_time if has_few_rows(x, p, config) else _other_time)(x, p)
    kinds: dict[tuple[int, DTypeLike, int | None], list[int]] = {}
    for i, projection in enumerate(projections):
        weights, dtype = weights_of(projection), product_dtype(projection, x.dtype)
        widths = {w.codec.bits if isinstance(w, QuantizedWeight) and _fits(x, w, dtype) else 0 for w in weights}
        if len(widths) == 1 and 0 not in widths and len(x) > fewest:
            kinds.setdefault((widths.pop(), dtype, None if config.jointly else i), []).append(i)
    found = []
    for (_, dtype, _), members in kinds.items():
        sizes = [weight.shape[0] for i in members for weight in weights_of(projections[i])]
        times = _kernel_times(x, sizes, dtype) if len(sizes) > 1 else {}
        if times and min(times.values()) < sum(own_time(projections[i]) for i in members):
            found.append(Shared(members, dtype, min(times, key=times.__getitem__)))
    return found


def _few_row_time(x: jax.Array, projection: Projection) -> float:
    rows, (outputs, columns) = len(x), projection.weight.shape
    each = _TOO_TALL if rows > _MAX_CACHED_ROWS else _CACHED if columns <= _MAX_CACHED_COLUMNS else _TOO_WIDE
    passes = len(weights_of(projection)) * pl.cdiv(rows, _PASS_ROWS)
    # In a decoding step, the launch is likely shared.
    return passes * max(outputs, TILE) * columns * each + _START * (rows > _MAX_DECODE_ROWS)


def _other_time(x: jax.Array, projection: Projection) -> float:
    """With a launch for each weight, and one for an epilogue."""
    dtype = product_dtype(projection, x.dtype)
    products = sum(min(_times(x, weight, dtype).values()) for weight in weights_of(projection))
    return products + _START * (dtype != x.dtype)


def _fits(x: jax.Array, weight: QuantizedWeight, dtype: DTypeLike) -> bool:
    """TMA wants rows of whole 16 bytes. float32 goes out by plain stores, which have 32-bit offsets."""
    outputs, columns = weight.shape
    whole_steps = columns % STEP == 0 and weight.codec.scale_run % STEP == 0
    return whole_steps and (outputs % 8 == 0 if dtype == x.dtype else 4 * len(x) * outputs < 2**31)


def _times(x: jax.Array, weight: Weight, dtype: DTypeLike) -> dict[Tiling | None, float]:
    rows, (outputs, columns) = len(x), weight.shape
    moved = 2 * (rows + outputs) * columns + rows * outputs * jnp.dtype(dtype).itemsize
    dense = _START + max(2 * rows * outputs * columns / _FLOPS, moved / _BYTES, columns * _WALK)
    if not isinstance(weight, QuantizedWeight):
        return {None: dense}
    times: dict[Tiling | None, float] = {None: dense + 1 + outputs * columns * _UNPACK}
    if _fits(x, weight, dtype):
        times.update(_kernel_times(x, [outputs], dtype).items())
    return times


def _block_time(tile: Tiling) -> float:
    """Small tiles are bound by the unpacking, large ones by the tensor cores, and tall, narrow ones by loading x."""
    products, loads = 2 * tile.rows * tile.outputs * BLOCK / _PEAK_FLOPS, 2 * tile.rows * BLOCK / _FROM_L2
    return max(_WAITS + tile.consumers * _UNPACKING + _EXPOSED * products, products / _BUSY, loads)


def _kernel_times(x: jax.Array, sizes: Sequence[int], dtype: DTypeLike) -> dict[Tiling, float]:
    """Of one launch for weights with these numbers of rows. Only a lone, whole product can take several waves."""
    rows, blocks, wide, times = len(x), pl.cdiv(x.shape[1], BLOCK), dtype != x.dtype, {}
    float32_bytes = 4 * rows * sum(sizes)
    for tile in _TILINGS:
        block_time, count = _block_time(tile), sum(math.prod(tile.grid(rows, size)) for size in sizes)
        waves = pl.cdiv(count, device.sm_count())
        has_room = not wide or tile.rows * tile.consumers < 512  # In its registers, for the stores' addresses.
        if has_room and 1 in (waves, len(sizes)):
            times[tile] = _START + waves * blocks * block_time + wide * float32_bytes / _STORED
        for splits in _SPLITS if tile.rows <= _MAX_SPLIT_ROWS else ():
            if blocks % splits == 0 and splits * count <= device.sm_count():
                # XLA adds the parts up: in the epilogue if there is one, and otherwise in a launch of its own.
                adding = splits * float32_bytes / _SUMMED + _START * (not wide)
                times[dataclasses.replace(tile, splits=splits)] = _START + blocks // splits * block_time + adding
    return times
