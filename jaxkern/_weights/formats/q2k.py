"""GGUF's Q2_K: `d·scale·code − dmin·min`, with float16 factors for a block and 4-bit scales and mins for each 16.

Stored as the codes, then the file's bytes of `min << 4 | scale` in the order of `quads`, then
`float16 [tiles, blocks, 8, (row of the pair, (d, dmin))]`.

No format has fewer bytes to hide its arithmetic behind, so the instructions set its time. A field of a word's low byte,
masked where it lies, is a subnormal bfloat16 in proportion to the code. One multiply-add then makes the weight, with no
bias to subtract first. The scale for that would overflow, so `unpack_shrunk` makes weights that are too small by a
power of two. float16 lacks the range, and takes the usual way.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes
from jaxkern._weights.formats import base, layout, quads
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments

_GROUP = 16
_SUBNORMAL = 2.0**-133  # The worth of a subnormal bfloat16's last bit.
_SHRINKAGE = 2.0**56  # It keeps all terms finite for any float16 factors, and leaves float32 sums ample range.


@dataclasses.dataclass(frozen=True)
class Q2K(base.Coded):
    name = "Q2_K"
    bits = 2

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 84]`."""
        rows, count, _ = blocks.shape
        codes = base.planes(blocks[..., 16:80], 2, 32).reshape(rows, -1)
        factors = layout.to_pairs(base.as_float16(blocks[..., 80:].reshape(rows, count, 2, 2)))
        scales = quads.store(blocks[..., :16].reshape(rows, -1), _GROUP)
        return layout.pack_codes(codes, 2), scales, factors.reshape(*factors.shape[:3], 4)

    def decode(self, arrays: Arrays) -> jax.Array:
        codes, bytes_ = layout.unpack_codes(arrays[0], 2), quads.restore(arrays[1])
        factors = layout.from_pairs(arrays[2].reshape(*arrays[2].shape[:3], 2, 2)).astype(jnp.float32)
        scale, minimum = (
            base.by_column(factors[..., i], layout.BLOCK // _GROUP, bytes_) * nibbles.astype(jnp.float32)
            for i, nibbles in enumerate((bytes_ & 15, bytes_ >> 4))
        )
        return base.by_column(scale, _GROUP, codes) * codes.astype(jnp.float32) - base.by_column(minimum, _GROUP, codes)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return quads.fetch(refs[1], at), base.block_factors(refs[2], at)

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        if jnp.dtype(dtype) == jnp.bfloat16:
            shrunk = self.unpack_shrunk(fetched, dtype, gains)
            both = lanes.full(np.full(2, _SHRINKAGE, dtype).view(np.uint32)[0], jnp.uint32)
            return ((lanes.multiply(top, both, dtype), lanes.multiply(bottom, both, dtype)) for top, bottom in shrunk)
        words, scales = fetched
        zero = base.biased(0, dtype)
        terms = _terms(scales, dtype, gains, lambda code: 1.0, 1.0)
        return base.scale_steps(lambda code: base.code_values(words, 2, code, zero, dtype), terms, dtype)

    def shrinkage(self, dtype: DTypeLike) -> float:
        return _SHRINKAGE if jnp.dtype(dtype) == jnp.bfloat16 else 1.0

    def unpack_shrunk(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        if jnp.dtype(dtype) != jnp.bfloat16:
            return self.unpack(fetched, dtype, gains)
        words, scales = fetched
        bytes_ = [part for word in words for part in (word, word >> 8)]
        terms = _terms(scales, dtype, gains, lambda code: 1 / (_SHRINKAGE * _SUBNORMAL * 4**code), 1 / _SHRINKAGE)

        def row(code: int, packed: Sequence[jax.Array]) -> jax.Array:
            fields = bytes_[code // 4] & (0x00030003 << 2 * (code % 4))
            return lanes.multiply_subnormal(fields, *(lanes.repeat(term, code % 2) for term in packed))

        return ((row(2 * step, packed), row(2 * step + 1, packed)) for step, packed in enumerate(terms))


def _terms(
    fetched: Any, dtype: DTypeLike, gains: base.Gains, scale_unit: Callable[[int], float], offset_unit: float
) -> Iterator[list[jax.Array]]:
    """For each step, the row pair's packed scales, times `scale_unit(code % 4)`, and its packed offsets."""
    quarter, floats = fetched
    factors = lane_floats.widen(floats, jnp.float16)
    d, dmin = (base.gained(factors[i::2], gains) for i in range(2))

    def of_steps(odd: int) -> Iterator[tuple[jax.Array, ...]]:
        """The terms of the thread's two even steps, or of its two odd ones."""
        groups = layout.shift_right(lanes.stack(quarter.words), 16 * odd)
        scales = [_nibbles_times(groups, 8 * row, d[row], scale_unit(2 * odd + row)) for row in range(2)]
        offsets = [_nibbles_times(groups, 8 * row + 4, dmin[row], -offset_unit) for row in range(2)]
        return zip(*(lanes.columns(lanes.pack(a, b, dtype)) for a, b in (scales, offsets)), strict=True)

    return quads.share([own for both in zip(of_steps(0), of_steps(1), strict=True) for own in both], quarter.for_wgmma)


def _nibbles_times(words: jax.Array, at: int, factor: jax.Array, unit: float) -> jax.Array:
    """The four bits from bit `at` of each word, times a float32 and a power of two of either sign."""
    bias = np.float32(2 ** (23 - at) * unit)
    biased = lanes.mask_or(words, 15 << at, lanes.full(bias.view(np.uint32), jnp.uint32))
    return lanes.fused_multiply_add(lax.bitcast_convert_type(biased, jnp.float32), factor, factor * -bias)
