"""GGUF's K-quants: blocks of 256 with float16 factors, and 8-bit or narrower scales for their groups.

    Q4_K, Q5_K    d·scale·code − dmin·min       8 groups of 32
    Q3_K, Q6_K    d·scale·(code − 2^(bits−1))   16 groups of 16

Stored as the codes, then `uint8 [tiles, blocks, 8, 32]`, then `float16 [tiles, blocks, 8, 2 or 4]`.
The bytes are `[2, step, row of the pair]`: the scales and then the mins, or the signed scales of each
step's first and then its second 16 columns. The floats are `[row of the pair, (d, dmin) or d]`.
Widening the 6-bit scales to bytes costs 4 bytes a block.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes, warps
from jaxkern._weights.formats import base, layout
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments, planes, split_bits

type _Terms = Iterator[list[jax.Array]]
"""For each step, the row pair's packed scales and, if there are mins, its packed offsets."""


@dataclasses.dataclass(frozen=True)
class KQuant(base.Coded):
    bits: int

    @property
    def name(self) -> str:
        return f"Q{self.bits}_K"

    @property
    def has_mins(self) -> bool:
        return self.bits in (4, 5)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, block bytes]`."""
        rows, count, _ = blocks.shape
        codes, scales, factors = _PARSERS[self.bits](blocks.reshape(rows * count, -1))
        return self._pack(rows, codes, scales, base.as_float16(factors.reshape(rows * count, -1, 2)))

    def quantize(self, dense: jax.Array) -> Arrays:
        """From float32 `[N, K]`. Each level is rounded against the stored values of the level above it."""
        if not self.has_mins:
            x, top = dense.reshape(-1, 16, 16), 128 if self.bits == 6 else 32
            steps = base.extreme(x)[..., 0] / -self.middle
            d = base.rounded(base.extreme(steps) / -top, jnp.float16)
            scales = base.nearest(steps, d, -top, top - 1)
            codes = base.nearest(x, (d.astype(jnp.float32) * scales)[..., None], -self.middle, self.middle - 1)
            return self._pack(
                len(dense), codes + self.middle, _by_half_step(scales.astype(jnp.int8).view(jnp.uint8)), d
            )

        def in_six_bits(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            factor = base.rounded(base.largest(values, 1) / 63, jnp.float16)
            # Rounded up, so that the codes still span their group.
            levels = base.nearest(values + factor.astype(jnp.float32) * 0.49, factor, 0, 63)
            return factor, levels, factor.astype(jnp.float32) * levels

        x, top = dense.reshape(-1, layout.STEPS, layout.STEP), 2**self.bits - 1
        dmin, mins, offsets = in_six_bits(jnp.maximum(base.largest(-x), 0))
        d, scales, steps = in_six_bits((base.largest(x) + offsets) / top)
        bytes_ = jnp.concatenate([scales, mins], 1).astype(jnp.uint8)
        return self._pack(len(dense), base.nearest(x + offsets, steps, 0, top), bytes_, jnp.concatenate([d, dmin], 1))

    def _pack(self, rows: int, codes: jax.Array, scales: jax.Array, factors: jax.Array) -> Arrays:
        """From each block's codes, scale bytes and factors."""
        count = len(codes) // rows
        scales = jnp.moveaxis(layout.to_pairs(scales.reshape(rows, count, 2 * layout.STEPS)), 3, 4)
        factors = layout.to_pairs(factors.reshape(rows, count, -1))
        packed = layout.pack_codes(codes.reshape(rows, -1).astype(jnp.uint8), self.bits)
        return packed, scales.reshape(*scales.shape[:3], -1), factors.reshape(*factors.shape[:3], -1)

    def decode(self, arrays: Arrays) -> jax.Array:
        packed, scales, factors = arrays
        codes = layout.unpack_codes(packed, self.bits)
        lead = scales.shape[:3]
        scales = layout.from_pairs(jnp.moveaxis(scales.reshape(*lead, 2, layout.STEPS, 2), 5, 3))
        factors = layout.from_pairs(factors.reshape(*lead, 2, 1 + self.has_mins, 1)).astype(jnp.float32)
        scales = factors * scales.view(jnp.int8).astype(jnp.float32)  # row, block, 2, step
        grouped = codes.reshape(*scales.shape[:2], layout.STEPS, 2, 16)
        if self.has_mins:
            values = scales[:, :, 0, :, None, None] * grouped.astype(jnp.float32) - scales[:, :, 1, :, None, None]
        else:
            values = jnp.swapaxes(scales, 2, 3)[..., None] * (grouped - self.middle).astype(jnp.float32)
        return values.reshape(codes.shape)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        _, scales, factors = refs
        pair, exists = at.block * layout.PAIRS + at.pair, at.has_step(0)
        if self.has_mins:
            bytes_ = [lanes.load(scales, (at.tile, pair * 32 + (at.lane & 3) * 4, i), 4, exists) for i in (0, 16)]
        elif at.for_wgmma:
            bytes_ = [lanes.load(scales, (at.tile, pair * 32, i), 16, exists) for i in (0, 16)]
        else:
            bytes_ = [lanes.load(scales, (at.tile, pair * 32 + (at.lane & 2) * 8, 0), 16, exists)]
        return bytes_, base.block_factors(factors, at)

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        words, (bytes_, floats) = fetched
        factors = lane_floats.widen(floats, jnp.float16)
        if gains is not None:
            factors = [factor * gains[2 * i // len(factors)] for i, factor in enumerate(factors)]
        terms = (self._scales_and_offsets if self.has_mins else _scales)(bytes_, factors, dtype)
        zero = base.biased(self.middle, dtype)
        return base.scale_steps(lambda code: base.code_values(words, self.bits, code, zero, dtype), terms, dtype)

    def _scales_and_offsets(self, bytes_: Arrays, factors: Sequence[jax.Array], dtype: DTypeLike) -> _Terms:
        """Each of a row pair's four threads works out two steps, and hands them to the others."""

        def both(odd: int, half: int) -> tuple[jax.Array, jax.Array]:
            scale, minimum = (factors[2 * half + i] * base.signed_byte(bytes_[i], 2 * odd + half) for i in range(2))
            # Measured from the middle code, both terms are as small as the weights, and so are their roundings.
            return scale, scale * self.middle - minimum

        own = [[lanes.pack(a, b, dtype) for a, b in zip(both(odd, 0), both(odd, 1), strict=True)] for odd in range(2)]
        return ([warps.from_lane(term, step // 2, 4) for term in own[step % 2]] for step in range(layout.STEPS))


def _scales(bytes_: Arrays, factors: Sequence[jax.Array], dtype: DTypeLike) -> _Terms:
    """`bytes_` has the scales of one half of each step, or of both if the thread's words are in wgmma's order."""
    words = [lanes.columns(part) for part in bytes_]

    def scale(word: jax.Array, odd: int) -> jax.Array:
        top, bottom = (factors[half] * base.signed_byte(word, 2 * odd + half) for half in range(2))
        return lanes.pack(top, bottom, dtype)

    for step in range(layout.STEPS):
        first, *second = (scale(part[step // 2], step % 2) for part in words)
        yield [lanes.stack([first, first, *second, *second]) if second else first]


# Each parser takes `uint8 [blocks, bytes]` to its 256 codes, its 16 scale bytes and its factors' bytes.
type _Parsed = tuple[jax.Array, jax.Array, jax.Array]


def _by_half_step(scales: jax.Array) -> jax.Array:
    return jnp.swapaxes(scales.reshape(-1, layout.STEPS, 2), 1, 2)


def _scales_and_mins(x: jax.Array) -> jax.Array:
    """Bytes 0-7 hold the first four scales and mins, and the top two bits of the last four; 8-11 the rest."""
    first = x[:, :8].reshape(-1, 2, 4)
    return jnp.concatenate([first & 63, split_bits(x[:, 8:], 4, -2) | first >> 6 << 4], -1)


def _parse_q3(x: jax.Array) -> _Parsed:
    scales = (planes(x[:, 96:104], 4, 8) | planes(x[:, 104:108], 2, 4) << 4) - jnp.uint8(32)
    return planes(x[:, 32:96], 2, 32) | planes(x[:, :32], 1, 32) << 2, _by_half_step(scales), x[:, 108:]


def _parse_q4(x: jax.Array) -> _Parsed:
    return planes(x[:, 16:], 4, 32), _scales_and_mins(x[:, 4:16]), x[:, :4]


def _parse_q5(x: jax.Array) -> _Parsed:
    return planes(x[:, 48:], 4, 32) | planes(x[:, 16:48], 1, 32) << 4, _scales_and_mins(x[:, 4:16]), x[:, :4]


def _parse_q6(x: jax.Array) -> _Parsed:
    return planes(x[:, :128], 4, 64) | planes(x[:, 128:192], 2, 32) << 4, _by_half_step(x[:, 192:208]), x[:, 208:]


_PARSERS: dict[int, Callable[[jax.Array], _Parsed]] = {3: _parse_q3, 4: _parse_q4, 5: _parse_q5, 6: _parse_q6}
