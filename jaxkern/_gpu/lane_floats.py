"""Per-thread loads, stores and conversions of bfloat16, float16 and float32, built from `lanes`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._gpu import lanes

DTYPES = ("bfloat16", "float16", "float32")


def load_words(ref: Any, index: lanes.Index, count: int, where: jax.Array | None) -> list[jax.Array]:
    """The words that hold `count` adjacent elements, a power of two of them, in as few loads as can be."""
    major, minor, constant = index
    each = min(count, 16 // ref.dtype.itemsize)
    parts = [
        lanes.load(ref, (major, minor, constant + i), each * ref.dtype.itemsize, where) for i in range(0, count, each)
    ]
    return [word for part in parts for word in lanes.columns(part)]


def widen(words: Sequence[jax.Array], stored: DTypeLike) -> list[jax.Array]:
    """The floats that these words hold, in order, as float32."""
    if jnp.dtype(stored) == jnp.float32:
        return [lax.bitcast_convert_type(word, jnp.float32) for word in words]
    return [lanes.widen(word, half, stored) for word in words for half in range(2)]


def narrow_two(words: Sequence[jax.Array], stored: DTypeLike, dtype: DTypeLike) -> jax.Array:
    """The two floats that one or two words hold, as one word of the 16-bit `dtype`."""
    if jnp.dtype(stored) == jnp.dtype(dtype):
        return words[0]
    first, second = widen(words, stored)
    return lanes.pack(first, second, dtype)


def load(ref: Any, index: lanes.Index, count: int, where: jax.Array | None) -> list[jax.Array]:
    """`count` adjacent elements as float32; 0 where `where` is false."""
    return widen(load_words(ref, index, count, where), ref.dtype)[:count]


def store(ref: Any, index: lanes.Index, values: Sequence[jax.Array], where: jax.Array | None) -> None:
    """Rounds float32 values, at most 16 bytes of them, and writes them side by side."""
    if ref.dtype == jnp.float32:
        words = [lax.bitcast_convert_type(value, jnp.uint32) for value in values]
    else:
        words = [lanes.pack(a, b, ref.dtype) for a, b in zip(values[::2], values[1::2] or values, strict=True)]
    lanes.store(ref, index, lanes.stack(words), len(values) * ref.dtype.itemsize, where)
