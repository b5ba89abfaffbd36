"""Integers with one float scale for each group of columns: GGUF's Q8_0, INT4 and INT8.

Stored as the codes, then the scales `[tiles, groups, 8, 2]` in the dtype they came in, then, if there
are any, the zero points in the same shape. The last group of INT4 and INT8 may be partial.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes
from jaxkern._weights.formats import base, layout
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments


@dataclasses.dataclass(frozen=True)
class Q8(base.Coded):
    """`scale·code`, with codes in two's complement and a float16 scale for each 32."""

    name = "Q8_0"
    bits = 8

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 34]`."""
        codes = blocks[..., 2:].reshape(len(blocks), -1)
        return layout.pack_codes(codes, 8), layout.to_pairs(base.as_float16(blocks[..., :2]))

    def quantize(self, dense: jax.Array) -> Arrays:
        """From float32 `[N, K]`."""
        x = base.in_groups(dense, layout.STEP)
        scales = base.rounded(base.largest(jnp.abs(x))[..., 0] / 127, jnp.float16)
        codes = base.nearest(x, scales[..., None], -127, 127).astype(jnp.int8).view(jnp.uint8)
        return layout.pack_codes(codes.reshape(dense.shape), 8), layout.to_pairs(scales)

    def decode(self, arrays: Arrays) -> jax.Array:
        return _scaled(_signed_codes(arrays[0]), arrays[1], layout.STEP)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return [
            lane_floats.load_words(refs[1], index, 2, where) for index, where in base.group_indices(at, layout.STEP)
        ]

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        def scales(stored: list[jax.Array]) -> jax.Array:
            if gains is None:
                return lane_floats.narrow_two(stored, jnp.float16, dtype)
            top, bottom = base.gained(lane_floats.widen(stored, jnp.float16), gains)
            return lanes.pack(top, bottom, dtype)

        words, groups = fetched
        bias = base.biased(0, dtype)
        values = lambda code: _signed_bytes(words, code, bias, dtype)
        return base.scale_steps(values, ([scales(stored)] for stored in groups), dtype)


@dataclasses.dataclass(frozen=True)
class _Grouped(base.Coded):
    """`scale·(code − zero point)`. A missing zero point is `2^(bits−1)`, and one that is given may reach `2^bits`."""

    group: int
    scale_dtype: str
    bits = 0

    @property
    def scale_run(self) -> int:
        return self.group

    def pack(self, codes: jax.Array, scales: jax.Array, zero_points: jax.Array | None = None) -> Arrays:
        """From `uint8 [N, K]` and two `[N, groups]`."""
        raise NotImplementedError

    def quantize(self, dense: jax.Array) -> Arrays:
        """From float32 `[N, K]`. The codes reach one further below zero than above, and the scale's sign uses that."""
        x, middle = base.in_groups(dense, self.group), 1 << self.bits - 1
        scales = base.rounded(base.extreme(x) / -middle, self.scale_dtype)
        codes = (base.nearest(x, scales, -middle, middle - 1) + middle).astype(jnp.uint8)
        return self.pack(codes.reshape(len(x), -1)[:, : dense.shape[1]], scales[..., 0])

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        groups = base.group_indices(at, self.group)
        return [[lane_floats.load_words(ref, index, 2, where) for ref in refs[1:]] for index, where in groups]


@dataclasses.dataclass(frozen=True)
class Int4(_Grouped):
    """Codes and zero points are stored as they come, the latter as `uint8`."""

    name = "INT4"
    bits = 4
    few_registers = True

    def encode(self, packed: jax.Array, scales: jax.Array, zero_points: jax.Array | None = None) -> Arrays:
        """From the compressed-tensors layout."""
        codes = base.split_bits(packed.view(jnp.uint32), 4, -1).reshape(len(packed), -1)
        if zero_points is None:
            return self.pack(codes, scales)
        zeros = base.split_bits(zero_points.view(jnp.uint32), 4, -2).reshape(-1, scales.shape[1])
        return self.pack(codes, scales, zeros[: len(packed)])

    def pack(self, codes: jax.Array, scales: jax.Array, zero_points: jax.Array | None = None) -> Arrays:
        arrays = (layout.pack_codes(codes, 4), layout.to_pairs(scales))
        return arrays if zero_points is None else (*arrays, layout.to_pairs(zero_points.astype(jnp.uint8)))

    def decode(self, arrays: Arrays) -> jax.Array:
        codes = layout.unpack_codes(arrays[0], 4)
        zero = _zero_points(arrays[2], self.group, codes) if arrays[2:] else 8
        return _scaled(codes - zero, arrays[1], self.group)

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        words, groups = fetched
        steps = layout.STEPS // len(groups)
        for index, (stored, *zero_points) in enumerate(groups):
            scales = lane_floats.narrow_two(stored, self.scale_dtype, dtype)
            zeros = base.biased(8, dtype)
            for (both,) in zero_points:
                zeros = lanes.mask_or(both | both << 8, 0x001F001F, base.biased(0, dtype))
            terms = [(lanes.repeat(zeros, half), lanes.repeat(scales, half)) for half in range(2)]
            for step in range(index * steps, (index + 1) * steps):
                top, bottom = (
                    lanes.multiply(base.code_values(words, 4, 2 * step + half, zero, dtype), scale, dtype)
                    for half, (zero, scale) in enumerate(terms)
                )
                yield top, bottom


@dataclasses.dataclass(frozen=True)
class Int8(_Grouped):
    """Codes and zero points are stored less 128: the former in two's complement, the latter as `int16`."""

    name = "INT8"
    bits = 8

    def pack(self, codes: jax.Array, scales: jax.Array, zero_points: jax.Array | None = None) -> Arrays:
        arrays = (layout.pack_codes(codes ^ 128, 8), layout.to_pairs(scales))
        return arrays if zero_points is None else (*arrays, layout.to_pairs(zero_points.astype(jnp.int16) - 128))

    def decode(self, arrays: Arrays) -> jax.Array:
        codes = _signed_codes(arrays[0])
        zero = _zero_points(arrays[2], self.group, codes) if arrays[2:] else 0
        return _scaled(codes - zero, arrays[1], self.group)

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        def narrow(both: jax.Array) -> jax.Array:
            top, bottom = ((both.astype(jnp.int32) << shift >> 16).astype(jnp.float32) for shift in (16, 0))
            return lanes.pack(top, bottom, dtype)

        words, groups = fetched
        bias, steps = base.biased(0, dtype), layout.STEPS // len(groups)
        scales = [lane_floats.narrow_two(group[0], self.scale_dtype, dtype) for group in groups]
        zeros = [narrow(both) for group in groups for (both,) in group[1:]]

        def values(code: int) -> jax.Array:  # The difference is within ±256, which bfloat16 holds exactly.
            signed = _signed_bytes(words, code, bias, dtype)
            return lanes.subtract(signed, lanes.repeat(zeros[code // 2 // steps], code % 2), dtype) if zeros else signed

        return base.scale_steps(values, ([scales[step // steps]] for step in range(layout.STEPS)), dtype)


def _signed_bytes(words: Sequence[jax.Array], code: int, bias: jax.Array, dtype: DTypeLike) -> jax.Array:
    # bfloat16 has room for seven bits. The sign bit makes a float of its own: the bias plus 128.
    word = layout.shift_right(words[code // 2], 8 * (code % 2))
    low, sign = (lanes.mask_or(word, mask, bias) for mask in (0x007F007F, 0x00800080))
    return lanes.subtract(low, sign, dtype)


def _signed_codes(packed: jax.Array) -> jax.Array:
    return (layout.unpack_codes(packed, 8) ^ 128) - 128


def _zero_points(stored: jax.Array, group: int, codes: jax.Array) -> jax.Array:
    return base.by_column(layout.from_pairs(stored).astype(jnp.int32), group, codes)


def _scaled(codes: jax.Array, scales: jax.Array, group: int) -> jax.Array:
    return codes.astype(jnp.float32) * base.by_column(layout.from_pairs(scales).astype(jnp.float32), group, codes)
