"""Routed experts and the grouped matmul in `python -m jaxkern`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._experts.api import grouped_matmul, routed_experts


def demos(on_gpu: bool) -> Iterator[Demo]:
    tokens, count, top, hidden, inner = (512, 16, 4, 1024, 512) if on_gpu else (16, 4, 2, 64, 64)
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
        return (rng.standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)

    x, gate, up = normal(tokens, hidden), *(normal(count, inner, hidden, scale=hidden**-0.5) for _ in range(2))
    down = normal(count, hidden, inner, scale=inner**-0.5)
    experts, weights = rng.random((tokens, count)).argsort()[:, :top].astype(np.int32), normal(tokens, top)

    def every_expert(x: jax.Array, experts: jax.Array, *rest: jax.Array) -> jax.Array:
        x, weights, gate, up, down = (a.astype(jnp.float32) for a in (x, *rest))
        shares = jnp.einsum("tj,tje->et", weights, jax.nn.one_hot(experts, count))
        return jnp.einsum("et,eti,ehi->th", shares, jax.nn.silu(x @ gate.mT) * (x @ up.mT), down)

    title = f"routed_experts: {tokens} tokens of {hidden}, each to {top} of {count} experts of {inner}"
    yield Demo(title, routed_experts, every_expert, (x, experts, weights, gate, up, down), limit(x.dtype))

    def every_group(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        own = jax.nn.one_hot(jnp.repeat(jnp.arange(count), sizes, total_repeat_length=tokens), count)
        return jnp.einsum("me,emn->mn", own, x.astype(jnp.float32) @ w.astype(jnp.float32).mT)

    sizes = np.bincount(experts[:, 0], minlength=count).astype(np.int32)
    title = f"grouped_matmul: those {tokens} rows in {count} groups"
    yield Demo(title, grouped_matmul, every_group, (x, gate, sizes), limit(x.dtype))
