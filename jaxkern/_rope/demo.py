"""`qk_norm_rope` in `python -m jaxkern`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._rope.api import qk_norm_rope

CHANNELS, ROTARY = 256, 64


def _exact(q: jax.Array, k: jax.Array, positions: jax.Array, *weights: jax.Array) -> tuple[jax.Array, ...]:
    """Each pair of channels as a complex number."""
    turn = jnp.exp(1j * positions[:, None, None] * 1e4 ** -np.linspace(0, 1, ROTARY // 2, endpoint=False))

    def one(x: jax.Array, weight: jax.Array) -> jax.Array:
        x = x.astype(jnp.float32)
        normed = x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight
        real, imaginary, rest = jnp.split(normed, [ROTARY // 2, ROTARY], -1)
        z = (real + 1j * imaginary) * turn
        return jnp.concatenate([z.real, z.imag, rest], -1)

    return tuple(map(one, (q, k), weights))


def demos(on_gpu: bool) -> Iterator[Demo]:
    tokens, rng = 4096 if on_gpu else 64, np.random.default_rng(0)
    q, k = (rng.standard_normal((tokens, heads, CHANNELS), np.float32).astype(jnp.bfloat16) for heads in (16, 2))
    yield Demo(
        f"qk_norm_rope: {tokens} tokens, 16/2 heads of {CHANNELS} channels, {ROTARY} of them rotated",
        functools.partial(qk_norm_rope, rotary_dim=ROTARY),
        _exact,
        (q, k, np.arange(tokens, dtype=np.int32), *rng.standard_normal((2, CHANNELS), np.float32)),
        limit(q.dtype),
    )
