"""Formats whose codes of 2 to 4 bits name a level, which is multiplied by a one-byte scale for each group.

A kernel finds levels with byte permutes. One permute looks up four codes, a nibble each, in a table of eight bytes.
Two give the low and the high bytes of four float16 levels, and two more interleave those. The bit orders are the
ones that make the nibbles, and the signs, with the fewest masks and shifts.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._gpu import lanes
from jaxkern._paged.formats import base
from jaxkern._paged.formats.base import GROUP, Field, Format, Reductions, Words

_ONES = 0x3C003C00  # Two of them, in float16.


def _high_half(nibbles: jax.Array, ones: jax.Array) -> jax.Array:
    """A shift by 16 on the float16 unit, which has time to spare. It is exact, since nibbles under 8 make no NaN."""
    return lanes.multiply(lanes.repeat(nibbles, 1), ones, jnp.float16)


def _widen_e5m3(byte: jax.Array) -> jax.Array:
    return lanes.repeat(byte << 7, 0)


def _scaled(pairs: Words, scale: jax.Array) -> list[jax.Array]:
    return [lanes.multiply(pair, scale, jnp.float16) for pair in pairs]


class _Table:
    """Up to eight levels, as the bytes that permutes pick from. One half of each table is an immediate operand."""

    def __init__(self, levels: Sequence[float]) -> None:
        table = np.zeros(8, "<f2")
        table[: len(levels)] = levels
        self.low, self.high = (x.copy().view("<u4").tolist() for x in table.view(np.uint8).reshape(8, 2).T)
        self.constants = self.low[0], self.high[0], _ONES, 16

    def look_up(self, constants: Words, nibbles: jax.Array, half: int, signs: jax.Array | None = None) -> Words:
        """Two words of the levels that a half word names. The top bit of byte `i` of `signs` negates level `i`."""
        nibbles = _high_half(nibbles, constants[2]) if half else nibbles
        low = lanes.permute(constants[0], self.low[1], nibbles) if any(self.low) else 0
        high = lanes.permute(constants[1], self.high[1], nibbles)
        if signs is not None:
            high = lanes.mask_or(signs, 0x80808080, high)
        return [lanes.permute(low, high, selector) for selector in (0x5140, 0x7362)]

    def of_nibbles(self, constants: Words, words: Words) -> list[jax.Array]:
        """A group's levels, from the layout `_NIBBLES`."""
        levels: list[jax.Array] = []
        for word in words:
            nibbles = word & 0x77777777
            levels += self.look_up(constants, nibbles, 0, word)
            levels += self.look_up(constants, nibbles, 1, lanes.times(word, constants[3]))
        return levels


def _signed(magnitudes: Sequence[float], index: jax.Array, negative: jax.Array) -> jax.Array:
    """Selects fuse with their neighbours, where a gather would not."""
    size = lax.select_n(index.astype(jnp.int32), *(jnp.full_like(index, x, jnp.float32) for x in magnitudes))
    return jnp.where(negative == 1, -size, size)


def _nearest(magnitudes: Sequence[float], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The index of the magnitude nearest to `x`, and that magnitude. A tie goes to the even index."""
    index, size = jnp.zeros_like(x, jnp.uint32), jnp.full_like(x, magnitudes[0])
    for i, (below, above) in enumerate(itertools.pairwise(magnitudes), start=1):
        past = x > (below + above) / 2 if i % 2 else x >= (below + above) / 2
        index, size = jnp.where(past, np.uint32(i), index), jnp.where(past, np.float32(above), size)
    return index, size


# Eight channels a word. Nibble `i` has the magnitude of channel `i`, and byte `i` the signs of `4 + i` and `i`.
_NIBBLES = Field(0, 3, lambda c: 4 * c), Field(0, 1, lambda c: 32 * (c // 8) + 8 * (c % 4) + 7 - 4 * (c // 4 % 2))


def _by_nibbles(c: int) -> int:
    """Eight channels in 16 bits. Nibble `i` has channels `i` and `4 + i`."""
    return 16 * (c // 8) + 4 * (c % 4) + 2 * (c // 4 % 2)


def _by_bytes(c: int) -> int:
    """Byte `i` has channels `i`, `4 + i`, `8 + i` and `12 + i`."""
    return 8 * (c % 4) + 2 * (c // 4)


class Nvfp4(Format):
    """e2m1 codes and e4m3 scales."""

    name, planes, scaled = "nvfp4", (8, 1), True
    fields = *_NIBBLES, Field(1, 8)
    magnitudes = 0, 0.5, 1, 1.5, 2, 3, 4, 6
    table = _Table(magnitudes)
    constants = table.constants

    def encode(self, x: jax.Array, over_group: Reductions) -> list[jax.Array]:
        exact = jnp.minimum(over_group.max(jnp.abs(x)) / 6, base.E4M3_MAX)
        code, scale = base.to_m3(exact, -6)
        index = _nearest(self.magnitudes, base.divide(jnp.abs(x), scale))[0]
        numbers = over_group.sum(jnp.where(x == x, np.float32(1), np.float32(0)))
        return [index, base.bits(x) >> 31, jnp.where(numbers == GROUP, code, np.uint32(0x7F))]

    def decode(self, *fields: jax.Array) -> jax.Array:
        return _signed(self.magnitudes, *fields[:2]) * base.from_e4m3(fields[2])

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        scale = lanes.repeat(lanes.widen_fp8(planes[1][0], 0), 0)
        return _scaled(self.table.of_nibbles(constants, planes[0]), scale)


class _Turbo(Format):
    """The Lloyd-Max levels of a Gaussian. The fields are a magnitude's index, a sign, and an unsigned e5m3 scale."""

    rotated = True
    magnitudes: tuple[float, ...]
    LARGEST_SCALE = 22528.0  # The last one at which every level is finite in float16.

    def encode(self, x: jax.Array, over_group: Reductions) -> list[jax.Array]:
        largest = over_group.max(base.magnitude(x))
        sizes = base.divide(jnp.abs(x), largest)  # So that no square overflows.
        norm = lambda y: jnp.sqrt(over_group.sum(y * y))
        own_length = norm(sizes)

        def attempt(stretched: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            index, levels = _nearest(self.magnitudes, stretched)
            length = norm(levels)
            return over_group.sum(levels * sizes) / length, index, length

        # Both attempts get the group's own norm, so the one at the smaller angle to it has the smaller error.
        by_top, by_rms = attempt(sizes * self.magnitudes[-1]), attempt(sizes * base.divide(GROUP**0.5, own_length))
        index, length = (jnp.where(by_top[0] >= by_rms[0], a, b) for a, b in zip(by_top[1:], by_rms[1:], strict=True))
        scale = base.to_m3(jnp.minimum(largest * own_length / length, self.LARGEST_SCALE), -14)[0]
        # No level is zero, and the sign of a rotated zero depends on the order of its sum: so −0 counts as positive.
        negative = jnp.where(x < 0, np.uint32(1), np.uint32(0))
        return [index, negative, jnp.where(largest < np.inf, scale, np.uint32(0xFF))]

    def decode(self, *fields: jax.Array) -> jax.Array:
        scale = lax.bitcast_convert_type(fields[2].astype(jnp.uint16) << 7, jnp.float16)
        return _signed(self.magnitudes, *fields[:2]) * scale.astype(jnp.float32)


class Turbo4(_Turbo):
    name, planes = "turbo4", (8, 1)
    fields = *_NIBBLES, Field(1, 8)
    magnitudes = 0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326
    table = _Table(magnitudes)
    constants = table.constants

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        return _scaled(self.table.of_nibbles(constants, planes[0]), _widen_e5m3(planes[1][0]))


class Turbo3(_Turbo):
    name, planes = "turbo3", (4, 2, 1)
    fields = Field(0, 2, _by_nibbles), Field(1, 1, lambda c: 4 * (c % 4) + c // 4), Field(2, 8)
    magnitudes = 0.2451, 0.7560, 1.3440, 2.1520
    table = _Table([*magnitudes, *(-x for x in magnitudes)])
    constants = *table.constants, 0x10004, 0x8002

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        (word,), (signs,), (scale,) = planes
        # Each product has two copies of the signs, placed so that every nibble's bit 2 is its own and its bit 3 is 0.
        even = lanes.blend(word, 0x33333333, lanes.times(signs & 0x5555, constants[4]))
        odd = lanes.blend(word >> 2, 0x33333333, lanes.times(signs & 0xAAAA, constants[5]))
        pairs = [pair for half in range(2) for x in (even, odd) for pair in self.table.look_up(constants, x, half)]
        return _scaled(pairs, _widen_e5m3(scale))


class Turbo2(_Turbo):
    """Four float16 levels fit one table, so it is the table that is scaled, and one permute gives two values."""

    name, planes = "turbo2", (4, 1)
    fields = Field(0, 1, _by_bytes), Field(0, 1, lambda c: _by_bytes(c) + 1), Field(1, 8)
    magnitudes = 0.4528, 1.5104
    constants = *np.array([*magnitudes, *(-x for x in magnitudes)], "<f2").view("<u4").tolist(), _ONES

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        (word,), (scale,) = planes
        positive, negative = _scaled(constants[:2], _widen_e5m3(scale))
        # The level of code `n` is bytes `2n` and `2n + 1`.
        selectors = [(word >> shift & 0x03030303) * 0x22 + 0x10101010 for shift in (0, 2, 4, 6)]
        halves = [half for x in selectors for half in (x, _high_half(x, constants[2]))]
        return [lanes.permute(positive, negative, half) for half in halves]
