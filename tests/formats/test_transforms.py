"""A step of a model, which appends and then attends, under JAX's transforms."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from tests.helpers import assert_close, limit
from tests.paged.test_transforms import mesh_for

pytestmark = pytest.mark.sweep

Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 3, 2, 64), np.float32).astype(jnp.bfloat16)
TABLE = np.int32([[1]])


def empty():
    return jaxkern.PagedKVCache.create(2, 8, 2, 64, k_format="fp8", v_format="turbo2", k_scale=[0.5, 0.01])


def step(implementation, cache, q, k, v):
    cache = jaxkern.append_kv(cache, k, v, 8 + np.arange(3), implementation=implementation)
    return jaxkern.paged_attention(q[None], cache, TABLE, np.int32([3]), implementation=implementation)[0]


@functools.cache
def plain(example):
    return np.asarray(step("xla", empty(), Q[example], K[example], V[example]))


def test_vmap_gives_each_example_its_own_copy_of_a_shared_cache(implementation):
    got = jax.jit(jax.vmap(functools.partial(step, implementation), (None, 0, 0, 0)))(empty(), Q, K, V)
    assert_close(got, np.stack([plain(0), plain(1)]), limit(Q.dtype))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["shard_map", "explicit"])
def test_sharded_heads(implementation, kind):
    mesh, f = mesh_for(implementation, kind), functools.partial(step, implementation)
    specs = P(None, None, "model"), *[P(None, "model")] * 3
    args = [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip((empty(), Q[0], K[0], V[0]), specs, strict=True)]
    f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[1]) if kind == AxisType.Auto else f
    assert_close(jax.jit(f)(*args), plain(0), limit(Q.dtype))


def test_no_gradient_reaches_either_side_of_a_mixed_cache(implementation):
    cache = jaxkern.PagedKVCache.create(2, 8, 2, 64, v_format="fp8")
    loss = lambda *x: jnp.sum(step(implementation, cache, *x).astype(jnp.float32) ** 2)
    dq, dk, dv = (np.asarray(x, np.float32) for x in jax.jit(jax.grad(loss, range(3)))(Q[0], K[0], V[0]))
    assert np.isfinite(dq).all() and dq.any() and not dk.any() and not dv.any()
