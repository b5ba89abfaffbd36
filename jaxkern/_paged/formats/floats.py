"""Formats whose codes are floats of 8 or 16 bits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._gpu import lanes
from jaxkern._paged.formats import base
from jaxkern._paged.formats.base import GROUP, Field, Format, Readable, Reductions, Words

_BYTES = Field(0, 8, lambda channel: 8 * channel)


@dataclasses.dataclass(frozen=True)
class Plain(Readable):
    """How the kernels read the 16-bit side of a mixed cache."""

    dtype: Any
    planes = (2 * GROUP,)

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        return list(planes[0])


class Fp8(Format):
    name, planes, scaled = "fp8", (GROUP,), True
    fields = (_BYTES,)

    def encode(self, x: jax.Array, over_group: Reductions) -> list[jax.Array]:
        return [base.to_e4m3(x)]

    def decode(self, *fields: jax.Array) -> jax.Array:
        return base.from_e4m3(fields[0])

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        return [lanes.widen_fp8(word, half) for word in planes[0] for half in range(2)]


class Turbo8(Format):
    """e4m3 codes, and a bfloat16 scale that puts a group's largest value at the top of their range."""

    name, planes, rotated, dtype = "turbo8", (GROUP, 2), True, jnp.bfloat16
    fields = _BYTES, Field(1, 16)

    def encode(self, x: jax.Array, over_group: Reductions) -> list[jax.Array]:
        exact = over_group.max(base.magnitude(x)) / base.E4M3_MAX
        scale = base.bits(exact) + (base.bits(exact) >> 16 & 1) + 0x7FFF >> 16  # The nearest bfloat16.
        scale = jnp.where(exact < np.inf, scale, np.uint32(0x7FC0))
        return [base.to_e4m3(base.divide(x, base.floats(scale << 16))), scale]

    def decode(self, *fields: jax.Array) -> jax.Array:
        return base.from_e4m3(fields[0]) * base.floats(fields[1] << 16)

    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        codes, (scales,) = planes
        scale, rebias = lanes.repeat(scales, 0), lanes.full(0x7B807B80, jnp.uint32)  # Two of 2¹²⁰.
        # Hopper converts e4m3 only to float16. A code's bits in a bfloat16's places are its value over 2¹²⁰.
        extended = [lanes.permute(word, 0, selector) for word in codes for selector in (0x9180, 0xB3A2)]
        tiny = [word << 4 & jnp.uint32(0x87F087F0) for word in extended]
        return [lanes.multiply(lanes.multiply(word, rebias, self.dtype), scale, self.dtype) for word in tiny]
