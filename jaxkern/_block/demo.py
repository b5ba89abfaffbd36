"""The block in `python -m jaxkern`: a prefill, and a decode step that continues it in a pool."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxkern._block.api import gated_delta_net, ragged_gated_delta_net
from jaxkern._block.params import GatedDeltaNetParams
from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._delta_rule.demo import token_by_token


def _prefill_and_step(params: GatedDeltaNetParams, x: Array) -> tuple[Array, Array]:
    y, pool = gated_delta_net(params, x[:, :-1], residual=False)
    offsets = jnp.arange(len(x) + 1)
    last, _ = ragged_gated_delta_net(params, x[:, -1], pool, offsets, offsets[:-1], max_seqlen=1, residual=False)
    return y, last


def _definition(params: GatedDeltaNetParams, x: Array) -> tuple[Array, Array]:
    p, x = jax.tree.map(lambda a: a.astype(jnp.float32), (params, x))
    norm = lambda a, weight: a * lax.rsqrt((a * a).mean(-1, keepdims=True) + p.eps) * weight
    h = norm(x, p.input_norm)

    def mixed(weight: Array, taps: Array) -> Array:
        padded = jnp.pad(h @ weight.T, [(0, 0), (len(taps) - 1, 0), (0, 0)]).reshape(len(x), -1, *taps.shape[1:])
        return jax.nn.silu(sum(padded[:, i : i + x.shape[1]] * tap for i, tap in enumerate(taps)))

    q, k, v = mixed(p.q_proj, p.q_conv), mixed(p.k_proj, p.k_conv), mixed(p.v_proj, p.v_conv)
    g, beta = -jnp.exp(p.a_log) * jax.nn.softplus(h @ p.a_proj.T + p.dt_bias), jax.nn.sigmoid(h @ p.b_proj.T)
    out, _ = token_by_token(q, k, v, g, beta, jnp.zeros((len(x), v.shape[2], k.shape[3], v.shape[3])))
    y = (norm(out, p.out_norm).reshape(*x.shape[:2], -1) * jax.nn.silu(h @ p.z_proj.T)) @ p.out_proj.T
    return y[:, :-1], y[:, -1]


def demos(on_gpu: bool) -> Iterator[Demo]:
    tokens, hidden, key_heads, heads, size = (512, 1024, 8, 16, 128) if on_gpu else (64, 128, 2, 4, 32)
    rng, sizes = np.random.default_rng(0), (hidden, key_heads, heads, size, size)
    # NumPy draws the weights: JAX's generator would take longer to compile than the block.
    types = jax.eval_shape(lambda: GatedDeltaNetParams.init(jax.random.key(0), *sizes, dtype=jnp.bfloat16))
    spread = lambda x: x.shape[1] ** -0.5 if x.ndim == 2 else 0.5
    params = jax.tree.map(lambda x: rng.normal(0, spread(x), x.shape).astype(x.dtype), types)
    yield Demo(
        f"gated_delta_net, then a step of ragged_gated_delta_net: 2 × {tokens} tokens, hidden size {hidden}, bfloat16",
        _prefill_and_step,
        _definition,
        (params, rng.standard_normal((2, tokens + 1, hidden)).astype(jnp.bfloat16)),
        limit(jnp.bfloat16),
    )
