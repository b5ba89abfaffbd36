"""GGUF's Q2_K: `d·scale·code − dmin·min`, with float16 factors for a block and 4-bit scales and mins for each 16.

Stored as the codes, then the file's bytes of `min << 4 | scale` in the order of `quads`, then
`float16 [tiles, blocks, 8, (row of the pair, (d, dmin))]`.

No format has fewer bytes to hide its arithmetic behind. So a field is masked where it lies whenever that is within a
float's mantissa, under the exponent that makes the field's last bit worth 1. That saves most shifts.
"""

import dataclasses
from collections.abc import Sequence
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
_MIDDLE = 2
_IN_MANTISSA = 6  # The bits of three codes, which both 16-bit floats have room for.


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
        words, (quarter, floats) = fetched
        factors = lane_floats.widen(floats, jnp.float16)
        d, dmin = (base.gained(factors[i::2], gains) for i in range(2))
        groups = lanes.stack([half for word in quarter.words for half in (word, word >> 16)])
        scales = [_nibbles_times(groups, 8 * row, d[row]) for row in range(2)]
        offsets = [scales[row] * _MIDDLE + _nibbles_times(groups, 8 * row + 4, -dmin[row]) for row in range(2)]
        own = list(zip(*(lanes.columns(lanes.pack(a, b, dtype)) for a, b in (scales, offsets)), strict=True))
        shifted = [[layout.shift_right(word, shift) for shift in range(0, 16, _IN_MANTISSA)] for word in words]
        biases = {at: [base.biased(n, dtype, at) for n in (0, _MIDDLE)] for at in range(0, _IN_MANTISSA, 2)}

        def values(code: int) -> jax.Array:
            word, (part, at) = code // 8, divmod(2 * code % 16, _IN_MANTISSA)
            bias, zero = biases[at]
            return lanes.subtract(lanes.mask_or(shifted[word][part], 0x00030003 << at, bias), zero, dtype)

        return base.scale_steps(values, quads.share(own, quarter.for_wgmma), dtype)


def _nibbles_times(words: jax.Array, at: int, factor: jax.Array) -> jax.Array:
    """The four bits from bit `at` of each word, times a float32."""
    bias = np.float32(2 ** (23 - at))
    biased = lanes.mask_or(words, 15 << at, lanes.full(bias.view(np.uint32), jnp.uint32))
    return lanes.fused_multiply_add(lax.bitcast_convert_type(biased, jnp.float32), factor, factor * -bias)
