"""The chunked gated delta rule as one would write it in plain JAX: bfloat16 products, and whole chunks only."""

import jax
import jax.numpy as jnp
from jax import Array, lax

CHUNK = 64


def _product(spec: str, x: Array, y: Array) -> Array:
    return jnp.einsum(spec, x.astype(jnp.bfloat16), y.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def gated_delta_rule(q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array) -> tuple[Array, Array]:
    shape = batch, _, heads, _ = v.shape
    q, k = (jnp.repeat(x, heads // x.shape[2], axis=2) for x in (q, k))
    split = lambda x: jnp.moveaxis(x.reshape(batch, -1, CHUNK, *x.shape[2:]), (1, 3), (0, 2))  # [chunks, B, H, 64, ...]
    q, k, v, g, beta = map(split, (q, k, v, g, beta))

    g = g.cumsum(-1)
    decay = jnp.exp(jnp.where(jnp.tri(CHUNK, dtype=bool), g[..., :, None] - g[..., None, :], -jnp.inf))
    system = jnp.tril(_product("...ik,...jk->...ij", k, k) * decay * beta[..., None], -1)
    eye = jnp.broadcast_to(jnp.eye(CHUNK), system.shape)
    solve = jax.scipy.linalg.solve_triangular(system, eye, lower=True, unit_diagonal=True) * beta[..., None, :]
    u = _product("...ij,...jv->...iv", solve, v)
    w = _product("...ij,...jk->...ik", solve * jnp.exp(g)[..., None, :], k).astype(v.dtype)
    scores = (_product("...ik,...jk->...ij", q, k) * decay).astype(v.dtype)

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, u, w, scores, g = chunk
        g, last = g[..., None], g[..., -1:, None]
        u -= _product("...ik,...kv->...iv", w, state)
        out = _product("...ik,...kv->...iv", q, state) * jnp.exp(g) + _product("...ij,...jv->...iv", scores, u)
        state = state * jnp.exp(last) + _product("...ik,...iv->...kv", k, u * jnp.exp(last - g))
        return state, (out * q.shape[-1] ** -0.5).astype(v.dtype)

    state, out = lax.scan(step, state, (q, k, u, w, scores, g))
    return jnp.moveaxis(out, (0, 2), (1, 3)).reshape(shape), state


def with_normalized_qk(q: Array, k: Array, *rest: Array) -> tuple[Array, Array]:
    unit = lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)
    return gated_delta_rule(*(unit(x.astype(jnp.float32)).astype(x.dtype) for x in (q, k)), *rest)
