"""What a cache format has to provide, and the bit handling that all of them share."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

GROUP = 16  # Channels that share a scale, and that a thread unpacks together.
E4M3_MAX = 448.0

type Words = Sequence[jax.Array]  # One group's bytes of one plane. Fewer than four are padded with zeros.


class Readable(abc.ABC):
    """All that the kernels know of a format.

    Attributes:
        planes: a vector is stored as several runs of bytes, such as codes and scales. These are their bytes a group.
        dtype: the 16-bit type that `unpack` gives. It holds the format's whole range.
        rotated: whether it stores vectors in the basis of `rotation`.
        constants: words that `unpack` wants in registers.
    """

    planes: tuple[int, ...]
    dtype: Any = jnp.float16
    rotated = False
    constants: tuple[int, ...] = ()

    @abc.abstractmethod
    def unpack(self, constants: Words, *planes: Words) -> list[jax.Array]:
        """In a kernel: the eight words of a group's values, two channels in each. It works on `lanes` values."""


class Field(NamedTuple):
    """An unsigned integer for each channel, or one for the group, and where a group's bytes of a plane hold it."""

    plane: int
    width: int
    first_bit: Callable[[int], int] | None = None  # Of each channel. No channel's bits may cross a byte's edge.

    @property
    def places(self) -> list[int]:
        return [0] if self.first_bit is None else [self.first_bit(channel) for channel in range(GROUP)]


class Reductions(NamedTuple):
    """Over each group's channels. A result has the argument's shape."""

    max: Callable[[jax.Array], jax.Array]
    sum: Callable[[jax.Array], jax.Array]


class Format(Readable):
    """A quantised format. Its methods see a group on the last axis, after any rotation and the cache's own scale.

    Attributes:
        fields: its bit layout.
        scaled: whether it takes `k_scale` and `v_scale`.
    """

    name: str
    fields: tuple[Field, ...]
    scaled = False

    @abc.abstractmethod
    def encode(self, x: jax.Array, over_group: Reductions) -> list[jax.Array]:
        """Each field as uint32, shaped like the float32 `x`. A NaN has to come back from `decode`.

        It runs in XLA and in a kernel, so it is elementwise arithmetic on 32 bits.
        """

    @abc.abstractmethod
    def decode(self, *fields: jax.Array) -> jax.Array:
        """The inverse of `encode`, in XLA."""

    def plane_bytes(self, dim: int) -> list[int]:
        return [size * dim // GROUP for size in self.planes]

    def needs(self, dim: int) -> str | None:
        """The head sizes that the format holds, if `dim` is not among them."""
        if self.rotated and (dim < GROUP or dim & (dim - 1)):
            return f"a power of two from {GROUP} up"
        return f"a multiple of {GROUP}" if dim % GROUP else None

    def to_planes(self, x: jax.Array) -> list[jax.Array]:
        """In XLA: float32 `[..., D]` as uint8 `[..., bytes]` for each plane."""
        groups = x.reshape(*x.shape[:-1], x.shape[-1] // GROUP, GROUP)
        spread = lambda reduce: lambda y: jnp.broadcast_to(reduce(y, axis=-1, keepdims=True), y.shape)
        planes = [jnp.zeros((*groups.shape[:-1], size), jnp.uint32) for size in self.planes]
        values = self.encode(groups, Reductions(spread(jnp.max), spread(jnp.sum)))
        for field, value in zip(self.fields, values, strict=True):
            size, places = self.planes[field.plane], np.array(field.places, np.uint32)
            if field.first_bit is None:
                planes[field.plane] |= value[..., :1] >> 8 * np.arange(size, dtype=np.uint32) & 0xFF
            else:
                by_byte = np.argsort(places).reshape(size, -1)
                planes[field.plane] |= jnp.sum((value << places % 8)[..., by_byte], axis=-1, dtype=jnp.uint32)
        return [lax.collapse(plane, x.ndim - 1).astype(jnp.uint8) for plane in planes]

    def from_planes(self, *planes: jax.Array) -> jax.Array:
        """The inverse of `to_planes`."""
        values = []
        for field in self.fields:
            data, size, places = planes[field.plane], self.planes[field.plane], np.array(field.places, np.uint32)
            data = data.reshape(*data.shape[:-1], data.shape[-1] // size, size).astype(jnp.uint32)
            if field.first_bit is None:
                shifted = data << 8 * np.arange(size, dtype=np.uint32)
                values.append(jnp.sum(shifted, axis=-1, keepdims=True, dtype=jnp.uint32))
            else:
                values.append(data[..., places // 8] >> places % 8 & (1 << field.width) - 1)
        return lax.collapse(self.decode(*values), planes[0].ndim - 1)


def bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def floats(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.float32)


def magnitude(x: jax.Array) -> jax.Array:
    """`|x|`, with infinity for NaN, which XLA's maximum on a CPU may pass over."""
    return jnp.where(x == x, jnp.abs(x), np.inf)


def to_m3(x: jax.Array, lowest: int) -> tuple[jax.Array, jax.Array]:
    """Rounds `x ≥ 0` to a float of 3 mantissa bits whose normal numbers start at `2**lowest`: its code and value."""
    smallest = 127 + lowest << 23
    exponent = bits(jnp.maximum(x, 2.0**lowest)) & 0x7F800000
    # Adding 2²⁰ times the leading power of two rounds to eighths of it, and leaves their count in the low bits.
    eighths = bits(x + floats(exponent + (20 << 23))) & 0xFF
    return (exponent - smallest >> 20) + eighths, eighths.astype(jnp.float32) * floats(exponent - (3 << 23))


def to_e4m3(x: jax.Array) -> jax.Array:
    """The code of the nearest e4m3 value. It saturates."""
    code = to_m3(jnp.minimum(jnp.abs(x), E4M3_MAX), -6)[0] | bits(x) >> 31 << 7
    return jnp.where(x == x, code, np.uint32(0x7F))


def from_e4m3(code: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(code.astype(jnp.uint8), jnp.float8_e4m3fn).astype(jnp.float32)


def divide(x: jax.Array | float, by: jax.Array) -> jax.Array:
    """`x / by`, and 0 where `by` is 0."""
    return jnp.where(by == 0, 0.0, x / jnp.where(by == 0, 1.0, by))
