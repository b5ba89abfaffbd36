"""Formats whose 4-bit codes stand for the entries of a table: `scale·table[code]`.

    IQ4_NL    a float16 scale for each 32
    IQ4_XS    a float16 factor for each 256, times a signed 6-bit scale for each 32
    MXFP4     e2m1 codes, and a power of two for each 32
    NVFP4     e2m1 codes, and an e4m3 scale for each 16

Stored as the codes, then the scales in the order of `quads`, then IQ4_XS's factors `[tiles, blocks, 8, 2]`. The middle
two bytes of each word of codes are swapped, which puts the four codes of one step in one half.

Such a half is a selector for `prmt`, which looks up four bytes in a table of eight. For a code from 8 up it gives the
entry's top bit eight times, and that is 0, since no magnitude reaches 128. One half of each table is positive and the
other negative, so a value is one lookup less another, made with the codes' top bits flipped.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes, warps
from jaxkern._weights.formats import base, layout, quads
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Table(base.Coded):
    bits = 4
    group = layout.STEP
    table: ClassVar[tuple[int, ...]]

    def pack(self, codes: jax.Array, scales: jax.Array) -> Arrays:
        """From a row's codes and its scales, each in any shape."""
        codes, scales = (x.reshape(len(x), -1) for x in (codes, scales))
        return _swap_middle_bytes(layout.pack_codes(codes, 4)), quads.store(scales, self.group)

    def scaled_entries(self, packed: jax.Array, *factors: jax.Array) -> jax.Array:
        """In XLA: each code's entry times its group's factors, one after the other."""
        entries = jnp.asarray(self.table, jnp.float32)[layout.unpack_codes(_swap_middle_bytes(packed), 4)]
        return functools.reduce(lambda x, factor: x * base.by_column(factor, self.group, x), factors, entries)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return quads.fetch(refs[1], at), [base.block_factors(ref, at) for ref in refs[2:]]

    def own_scales(self, words: list[jax.Array], *factors: list[jax.Array]) -> list[jax.Array]:
        """In a kernel: a quarter's scales as float32."""
        raise NotImplementedError

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        words, (quarter, factors) = fetched
        own = [[word] for word in quads.narrow(self.own_scales(quarter.words, *factors), dtype, gains)]
        held = functools.cache(warps.held)  # A permute has room for one immediate operand.
        bias, table = held(base.bias_word(dtype)), np.abs(self.table).astype(np.uint8).view("<u4").tolist()
        halves = (held(table[0]), table[1]), (held(table[2]), table[3])
        flipped = [(word, word ^ np.uint32(0x88888888)) for word in words]

        @functools.cache
        def magnitudes(step: int) -> list[jax.Array]:
            """In bytes: both rows of the first column, then of the second. The positive lookup comes first."""
            selectors = (layout.shift_right(word, 16 * (step % 2)) for word in flipped[step // 2])
            found = [lanes.permute(*half, selector) for half, selector in zip(halves, selectors, strict=True)]
            return found if self.table[1] > 0 else found[::-1]

        def values(code: int) -> jax.Array:
            step, half = divmod(code, 2)
            positive, negative = (lanes.permute(x, bias, 0x5250 + 0x101 * half) for x in magnitudes(step))
            return lanes.subtract(positive, negative, dtype)

        return base.scale_steps(values, quads.share(own, quarter.for_wgmma), dtype)


@dataclasses.dataclass(frozen=True)
class Iq4Nl(_Table):
    name = "IQ4_NL"
    table = _NON_LINEAR

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 18]`."""
        return self.pack(base.planes(blocks[..., 2:], 4, 16), base.as_float16(blocks[..., :2]))

    def decode(self, arrays: Arrays) -> jax.Array:
        return self.scaled_entries(arrays[0], quads.restore(arrays[1]).astype(jnp.float32))

    def own_scales(self, words: list[jax.Array], *factors: list[jax.Array]) -> list[jax.Array]:
        return lane_floats.widen(words, jnp.float16)


@dataclasses.dataclass(frozen=True)
class Iq4Xs(_Table):
    """Widening the scales to signed bytes costs 2 bytes a block."""

    name = "IQ4_XS"
    table = _NON_LINEAR

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 136]`."""
        scales = (base.planes(blocks[..., 4:8], 4, 1) | base.planes(blocks[..., 2:4], 2, 1) << 4) - jnp.uint8(32)
        factors = layout.to_pairs(base.as_float16(blocks[..., :2]))
        return *self.pack(base.planes(blocks[..., 8:], 4, 16), scales), factors

    def decode(self, arrays: Arrays) -> jax.Array:
        scales = quads.restore(arrays[1]).view(jnp.int8).astype(jnp.float32)
        factors = base.by_column(layout.from_pairs(arrays[2]).astype(jnp.float32), layout.STEPS, scales)
        return self.scaled_entries(arrays[0], factors * scales)

    def own_scales(self, words: list[jax.Array], *factors: list[jax.Array]) -> list[jax.Array]:
        d = lane_floats.widen(factors[0], jnp.float16)
        return [d[i % 2] * base.signed_byte(words[0], i) for i in range(4)]


@dataclasses.dataclass(frozen=True)
class Mxfp4(_Table):
    """A scale's byte `e` stands for `2^(e − 127)`."""

    name = "MXFP4"
    table = _TWICE_E2M1

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 17]`."""
        return self.pack(base.planes(blocks[..., 1:], 4, 16), blocks[..., 0])

    def decode(self, arrays: Arrays) -> jax.Array:
        # In two factors, since the smallest scales are subnormal and XLA may take those for 0.
        e = quads.restore(arrays[1]).astype(jnp.uint32)
        return self.scaled_entries(arrays[0], *(_with_exponent(part + 63) for part in (e >> 1, e - (e >> 1))))

    def own_scales(self, words: list[jax.Array], *factors: list[jax.Array]) -> list[jax.Array]:
        """The two subnormal scales, whose weights are below 10⁻³⁷, become 0."""
        return [_with_exponent(jnp.maximum(layout.shift_right(words[0], 8 * i) & 255, 1) - 1) for i in range(4)]


@dataclasses.dataclass(frozen=True)
class Nvfp4(_Table):
    """A scale's byte is e4m3 with no sign and no NaN. Seven bits to the left, it is a float16 of 1/256 its value."""

    name = "NVFP4"
    group = 16
    table = _TWICE_E2M1

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, 36]`, where a scale of 0x7F stands for 0."""
        scales = blocks[..., :4]
        return self.pack(base.planes(blocks[..., 4:], 4, 8), jnp.where(scales == 0x7F, 0, scales & 0x7F))

    def encode_pairs(self, packed: jax.Array, scales: jax.Array) -> Arrays:
        """From `uint8 [N, K/2]`, low nibble first, and `e4m3 [N, K/16]`. A scale's sign goes to its codes."""
        codes, scales = base.planes(packed, 4, 1), scales.view(jnp.uint8)
        return self.pack(codes ^ base.by_column(scales >> 7 << 3, self.group, codes), scales & 0x7F)

    def decode(self, arrays: Arrays) -> jax.Array:
        scales = (quads.restore(arrays[1]).astype(jnp.uint16) << 7).view(jnp.float16)
        return self.scaled_entries(arrays[0], scales.astype(jnp.float32) * 128)

    def own_scales(self, words: list[jax.Array], *factors: list[jax.Array]) -> list[jax.Array]:
        rows = [[layout.shift_right(word, shift) & 0x3F803F80 for shift in (-7, 1)] for word in words]
        return [lanes.widen(row, half, jnp.float16) * 128 for pair in rows for half in range(2) for row in pair]


def _swap_middle_bytes(words: jax.Array) -> jax.Array:
    return words & np.uint32(0xFF0000FF) | words >> 8 & 0xFF00 | words << 8 & 0xFF0000


def _with_exponent(field: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(field << 23, jnp.float32)
