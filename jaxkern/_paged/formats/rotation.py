"""The turbo formats' change of basis, `S₂·H·S₁`: it spreads an outlier over all channels, which then look Gaussian."""

import functools
import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._common.floats import wide_dtype
from jaxkern._gpu import lanes, warps

S1, S2 = b"jaxkern S1", b"jaxkern S2"


def _signs(label: bytes, dim: int) -> np.ndarray:
    """Stored caches depend on these, so they come from a standard hash and not from a library's generator."""
    digest = np.frombuffer(hashlib.shake_128(label).digest(dim // 8), np.uint8)
    return 1 - 2 * np.unpackbits(digest, bitorder="little").astype(np.int8)


@functools.cache
def _matrix(dim: int) -> np.ndarray:
    """The rotation times `√dim`. Its entries are ±1, which every float type holds exactly."""
    hadamard = np.ones((1, 1), np.int8)
    while len(hadamard) < dim:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    return _signs(S2, dim)[:, None] * hadamard * _signs(S1, dim)


def rotate(x: jax.Array, *, back: bool = False) -> jax.Array:
    """Rotates the last axis, or rotates it back. The result is at least float32."""
    dim, wide = x.shape[-1], wide_dtype(x.dtype)
    matrix = (_matrix(dim) if back else _matrix(dim).T).astype(x.dtype)
    return jnp.dot(x, matrix, precision="highest", preferred_element_type=wide) * dim**-0.5


def _flip(x: jax.Array, label: bytes, part: jax.Array, parts: int) -> jax.Array:
    """Multiplies each thread's part of a vector by that part of a sign vector."""
    count, moved = x.shape[1], []
    words = np.packbits(_signs(label, parts * count) < 0, bitorder="little").view("<u4")
    for first in range(0, count, 32):
        channel, word = (part * count + first).astype(jnp.uint32), lanes.full(0, jnp.uint32)
        for n, signs in enumerate(words):
            word = jnp.where(channel >> 5 == n, lanes.full(signs, jnp.uint32), word)
        word >>= channel & 31
        moved += [word << 31 - i for i in range(min(count, 32))]
    flipped = lax.bitcast_convert_type(x, jnp.uint32) ^ lanes.stack(moved) & np.uint32(0x80000000)
    return lax.bitcast_convert_type(flipped, jnp.float32)


def rotate_parts(x: jax.Array, parts: int, *, back: bool = False) -> jax.Array:
    """`rotate` in a kernel, where `parts` neighbouring threads hold a vector: `x` is float32 `[128, D / parts]`."""
    count, part = x.shape[1], lanes.thread_ids() & parts - 1
    x = _flip(x, S2 if back else S1, part, parts) * (parts * count) ** -0.5
    for _ in range(count.bit_length() - 1):  # Each round transforms the index's lowest bit, and moves it to the top.
        channels = lanes.columns(x)
        even, odd = lanes.stack(channels[::2]), lanes.stack(channels[1::2])
        x = lanes.stack(lanes.columns(even + odd) + lanes.columns(even - odd))
    for bit in range(parts.bit_length() - 1):
        sign = jnp.where(part & 1 << bit == 0, jnp.float32(1), jnp.float32(-1))
        x = x * lanes.stack([sign] * count) + warps.shuffle_xor(x, 1 << bit)
    return _flip(x, S1 if back else S2, part, parts)
