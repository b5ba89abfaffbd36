"""Weights that are floats already: FP8, and dense matrices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes
from jaxkern._weights.formats import base, layout
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments


@dataclasses.dataclass(frozen=True)
class Fp8(base.Coded):
    """`scale·code`, with e4m3 codes and a scale for each row.

    Stored as `uint32 [tiles, steps, 8, 16]`, where a word holds two adjacent columns of row `g` and then
    of row `g + 8`, as the conversion instruction takes them, and `float32 [tiles, 1, 8, 2]`.
    """

    name = "FP8"
    bits = 8

    def encode(self, codes: jax.Array, scales: jax.Array) -> Arrays:
        """From `e4m3 [N, K]` and `[N, groups]`."""
        codes = jnp.pad(codes.view(jnp.uint8), ((0, 0), (0, -codes.shape[1] % layout.STEP)))
        twos = layout.to_pairs(codes.view(jnp.uint16).reshape(len(codes), -1, layout.STEP // 2)).astype(jnp.uint32)
        return twos[:, :, :, 0] | twos[:, :, :, 1] << 16, layout.to_pairs(scales.astype(jnp.float32))

    def quantize(self, dense: jax.Array) -> Arrays:
        """From float32 `[N, K]`."""
        top = float(jnp.finfo(jnp.float8_e4m3fn).max)
        scales = base.largest(jnp.abs(dense)) / top
        return self.encode(jnp.where(scales == 0, 0, dense / scales).clip(-top, top).astype(jnp.float8_e4m3fn), scales)

    def decode(self, arrays: Arrays) -> jax.Array:
        return self.unscaled(arrays[0]) * layout.from_pairs(arrays[1])

    def unscaled(self, packed: jax.Array) -> jax.Array:
        codes = lax.bitcast_convert_type(base.split_bits(packed, 16, -2).astype(jnp.uint16), jnp.float8_e4m3fn)
        codes = layout.from_pairs(codes).astype(jnp.float32)
        return codes.reshape(len(codes), packed.shape[1] * layout.STEP)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return [base.row_scales(refs[1], at)]

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        words, groups = fetched
        scales = [[lanes.stack([scale] * 4) for scale in lane_floats.widen(stored, jnp.float32)] for stored in groups]

        def row(step: int, half: int) -> jax.Array:
            # Scaled in float32: a rounded scale would push a whole row the same way.
            values, scale = lanes.widen_fp8(words[step], half), scales[step * len(groups) // layout.STEPS][half]
            first, second = (lanes.widen(values, i, jnp.float16) * scale for i in range(2))
            return lanes.pack(first, second, dtype)

        return ((row(step, 0), row(step, 1)) for step in range(layout.STEPS))


@dataclasses.dataclass(frozen=True)
class GroupedFp8(Fp8):
    """The same with a scale for each group of a row's columns, `float32 [tiles, groups, 8, 2]`.

    A scale for a block of several rows is stored for each of them, so that rows can still be picked and sharded.
    """

    group: int

    @property
    def scale_run(self) -> int:
        return self.group

    def decode(self, arrays: Arrays) -> jax.Array:
        codes = self.unscaled(arrays[0])
        return codes * base.by_column(layout.from_pairs(arrays[1]), self.group, codes)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return [lane_floats.load_words(refs[1], index, 2, where) for index, where in base.group_indices(at, self.group)]


@dataclasses.dataclass(frozen=True)
class Dense:
    """A plain `[N, K]` array, read where it lies."""

    name: str
    scale_run = layout.STEP

    @property
    def bits(self) -> int:
        return 8 * jnp.dtype(self.name).itemsize

    def decode(self, arrays: Arrays) -> jax.Array:
        return arrays[0]

    def fetch(self, refs: Sequence[Any], at: Cursor) -> Any:
        (ref,) = refs
        rows = [jnp.minimum(at.tile * layout.TILE + at.pair + first, ref.shape[0] - 1) for first in (0, layout.PAIRS)]
        column, parts = at.column, range(0, 8, 16 // ref.dtype.itemsize)

        def eight(row: jax.Array, step: int) -> list[jax.Array]:
            start = step * layout.STEP
            return [lanes.load(ref, (row, column, start + i), 16, at.has_step(step), once=True) for i in parts]

        return [[eight(row, step) for row in rows] for step in range(layout.STEPS)]

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        def row(parts: list[jax.Array]) -> jax.Array:
            if len(parts) == 1:
                return lane_floats.narrow_two(parts, self.name, dtype)
            values = [value for part in parts for value in lanes.columns(part)]
            return lane_floats.narrow_two([lanes.stack(values[::2]), lanes.stack(values[1::2])], self.name, dtype)

        return ((row(top), row(bottom)) for top, bottom in fetched)
