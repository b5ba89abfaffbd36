"""MoBA and dense attention in `python -m jaxkern`, each with its gradients."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkern._attention.api import attention
from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._moba.api import moba_attention, moba_weights

BLOCK_SIZE, TOP_K = 64, 2


def _masked(q: Array, k: Array, v: Array, *, top_k: int | None) -> Array:
    """JAX's own attention, in float32, over the keys that have a weight."""
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    sees = moba_weights(q, k, block_size=BLOCK_SIZE, top_k=top_k) > 0
    return jax.nn.dot_product_attention(q, k, v, mask=sees.swapaxes(1, 2))


def _with_gradients(f: Callable[..., Array], q: Array, k: Array, v: Array) -> tuple:
    out, pull_back = jax.vjp(f, q, k, v)
    return out, pull_back(q.astype(out.dtype))


def demos(on_gpu: bool) -> Iterator[Demo]:
    tokens, q_heads, kv_heads, size = (2048, 4, 2, 128) if on_gpu else (256, 2, 1, 64)
    rng = np.random.default_rng(0)
    args = tuple(rng.standard_normal((1, tokens, n, size)).astype(jnp.bfloat16) for n in (q_heads, kv_heads, kv_heads))
    sparse = functools.partial(moba_attention, block_size=BLOCK_SIZE, top_k=TOP_K)
    for title, f, top_k in (
        (f"moba_attention, {TOP_K} blocks of {BLOCK_SIZE},", sparse, TOP_K),
        ("attention", attention, None),
    ):
        yield Demo(
            f"{title} with its gradients: {tokens} tokens, {q_heads}/{kv_heads} heads of {size}, bfloat16",
            functools.partial(_with_gradients, f),
            functools.partial(_with_gradients, functools.partial(_masked, top_k=top_k)),
            args,
            limit(jnp.bfloat16, gradient=True),
        )
