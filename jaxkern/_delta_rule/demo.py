"""The delta rule in `python -m jaxkern`: training, and decoding into a pool."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._delta_rule.api import gated_delta_rule, ragged_gated_delta_rule


def _inputs(batch: int, tokens: int, key_heads: int, heads: int, size: int) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    normal: Callable[[tuple[int, ...]], np.ndarray] = lambda shape: rng.standard_normal(shape, np.float32)
    q, k, v = (normal((batch, tokens, n, size)).astype(jnp.bfloat16) for n in (key_heads, key_heads, heads))
    g = -np.logaddexp(0, normal((batch, tokens, heads))) / 16
    beta = 1 / (1 + np.exp(normal((batch, tokens, heads))))
    return q, k, v, g, beta, normal((batch, heads, size, size))


def token_by_token(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    """The definition, with `normalize_qk`. It is here because an installed copy has no `reference/`."""

    def key_like(x: Array) -> Array:
        x = jnp.repeat(x.astype(jnp.float32), v.shape[2] // x.shape[2], axis=2)
        return (x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6))[..., None]

    @jax.checkpoint
    def step(state: Array, token: list[Array]) -> tuple[Array, Array]:
        q, k, v, g, beta = token
        state *= jnp.exp(g)[..., None, None]
        state += k * (beta[..., None] * (v - (k * state).sum(-2)))[..., None, :]
        return state, (q * state).sum(-2)

    tokens = (key_like(q) * q.shape[-1] ** -0.5, key_like(k), v.astype(jnp.float32), g, beta)
    state, out = lax.scan(step, state, [x.swapaxes(0, 1) for x in tokens])
    return out.swapaxes(0, 1), state


def _with_gradients(f: Callable[..., tuple[Array, Array]], *args: Array) -> tuple:
    (out, state), pull_back = jax.vjp(f, *args)
    return out, state, pull_back((args[2].astype(out.dtype), args[5]))


def _decode(*args: Array) -> tuple[Array, Array]:
    *tokens, pool = args
    q, k, v, g, beta = (x[:, 0] for x in tokens)
    offsets = jnp.arange(len(pool) + 1)
    out, pool = ragged_gated_delta_rule(q, k, v, g, beta, pool, offsets, offsets[:-1], max_seqlen=1, normalize_qk=True)
    return out[:, None], pool


def demos(on_gpu: bool) -> Iterator[Demo]:
    tokens, sequences, key_heads, heads, size = (1024, 64, 8, 16, 128) if on_gpu else (256, 8, 2, 4, 64)
    shape = f"{key_heads}/{heads} heads of {size}, bfloat16"
    yield Demo(
        f"gated_delta_rule with its gradients: {tokens} tokens, {shape}",
        functools.partial(_with_gradients, functools.partial(gated_delta_rule, normalize_qk=True)),
        functools.partial(_with_gradients, token_by_token),
        _inputs(1, tokens, key_heads, heads, size),
        limit(jnp.bfloat16, gradient=True),
    )
    yield Demo(
        f"ragged_gated_delta_rule, decoding: {sequences} sequences, {shape}",
        _decode,
        token_by_token,
        _inputs(sequences, 1, key_heads, heads, size),
        limit(jnp.bfloat16),
    )
