"""Paged attention under JAX's transforms. The interpreter has one device and little time: most need a GPU's kernels."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from tests.helpers import assert_close, limit, upcast
from tests.paged.cases import attend, exact, problem, want


def flat(f, **options):
    return lambda q, k, v, sinks, table, kv_lens: f(
        (q, k, v, sinks), {"page_table": table, "kv_lens": kv_lens}, **options
    )


def arguments(p):
    return *p.floats, p.table, p.kv_lens


def grad(f):
    return jax.grad(lambda *args: sum(jnp.sin(x.astype(jnp.float32)).sum() for x in f(*args)), range(4))


def mapped(*positions):
    """`vmap` over these arguments, whose second example is the first with its leading axis reversed."""
    axes = tuple(0 if i in positions else None for i in range(6))
    twice = lambda i, x: jnp.stack([x, x * 0.5 if i in (1, 2) else x[::-1]]) if i in positions else x
    return lambda f: lambda *args: jax.vmap(f, axes)(*(twice(i, x) for i, x in enumerate(args)))


def saving(f):
    policy = jax.checkpoint_policies.save_only_these_names(jaxkern.PAGED_ATTENTION_RESIDUALS)
    return jax.checkpoint(f, policy=policy)


def compare(transform, implementation, args, placed=None, plain=None):
    got = jax.jit(transform(flat(attend, implementation=implementation)))(*placed or args)
    assert_close(got, jax.jit((plain or transform)(flat(exact)))(*upcast(args)), limit("bfloat16", gradient=True))
    return got


@pytest.mark.slow
def test_grad_of_vmap_over_a_shared_pool(implementation):
    p = problem(2, [9], heads=(2, 1), page=64, pages=1, sinks=True)
    compare(lambda f: grad(saving(mapped(0, 3)(f))), implementation, arguments(p))


@pytest.mark.parametrize("recomputed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_xla_form_has_a_gradient_of_vmap_over_lengths_that_skip_different_blocks(recomputed):
    p = problem(2, [300, 9], heads=(2, 1), dim=8, sinks=True)
    compare(lambda f: grad((saving if recomputed else lambda f: f)(mapped(4, 5)(f))), "xla", arguments(p))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    "transform", [lambda f: mapped(4, 5)(grad(f)), lambda f: mapped(1, 2)(mapped(0)(f))], ids=["vmap_of_grad", "pools"]
)
def test_vmap(implementation, transform):
    compare(transform, implementation, arguments(problem(2, [600, 9], sinks=True)))


@pytest.mark.sweep
def test_vmap_of_ragged_batches_keeps_them_apart(implementation):
    p = problem([2, 3], [30, 9], tokens=5)
    bounds = np.array([[0, 2, 99], [1, 1, 4]])
    run = lambda f, cu, **options: f(p.floats, p.indices | {"cu_q_lens": cu}, **options)
    got = jax.jit(jax.vmap(functools.partial(run, attend, implementation=implementation)))(bounds)
    assert_close(got, jax.jit(jax.vmap(functools.partial(run, exact)))(bounds.clip(0, 5)), limit(p.q.dtype))


def test_the_xla_form_has_forward_and_second_derivatives():
    p = problem(2, [9], heads=(2, 1), dim=8, page=4, sinks=True, dtype="float32")
    tangents = tuple(np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in p.floats)
    second = lambda f: jax.jit(lambda *x: jax.jvp(lambda *x: grad(f)(*x, p.table, p.kv_lens), x, tangents))(*p.floats)
    assert_close(second(flat(attend, implementation="xla")), second(flat(exact)), limit("float32", gradient=True))


def mesh_for(implementation, kind):
    devices = np.reshape(jax.devices("cpu"), (2, 2)) if implementation == "xla" else [jax.devices()[:1]]
    return jax.sharding.Mesh(np.array(devices), ("data", "model"), axis_types=(kind, kind))


BY_HEAD, POOL = P("data", None, "model"), P(None, None, "model")
SPECS = BY_HEAD, POOL, POOL, P("model"), P("data"), P("data")


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["shard_map", "explicit"])
def test_sharded_gradients_sum_over_the_devices_that_share_a_pool(implementation, kind):
    args, mesh = arguments(problem(2, [20, 9], sinks=True)), mesh_for(implementation, kind)
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, SPECS, strict=True)]
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=SPECS, out_specs=BY_HEAD)
    gradients = compare(lambda f: grad(sharded(f) if kind == AxisType.Auto else f), implementation, args, placed, grad)
    for gradient, arg in zip(gradients, placed[:4], strict=True):
        assert gradient.sharding.is_equivalent_to(arg.sharding, arg.ndim)


@pytest.mark.sweep
def test_a_decode_loop_gives_the_prefill_and_new_lengths_do_not_recompile(implementation):
    chex.clear_trace_counter()
    p, mesh = problem(6, [20, 9]), mesh_for(implementation, AxisType.Explicit)
    heads = lambda x: jax.device_put(x, NamedSharding(mesh, POOL))

    @functools.partial(jax.jit, donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def decode(cache, tokens, lengths):
        def step(state, token):
            (cache, lengths), (q, k, v) = state, token
            cache = jaxkern.append_kv(cache, k, v, jaxkern.kv_slots(cache, p.table, np.arange(2), lengths))
            out = jaxkern.paged_attention(q[:, None], cache, p.table, lengths + 1, implementation=implementation)
            return (cache, lengths + 1), out[:, 0]

        return lax.scan(step, (cache, lengths), tokens)

    positions = p.kv_lens - 6 + np.arange(6)[:, None]
    slots = p.table[np.arange(2), positions // 16], positions % 16
    tokens, pools = (p.q.swapaxes(0, 1), p.k[slots], p.v[slots]), (p.k.copy(), p.v.copy())
    pools[0][slots] = pools[1][slots] = np.nan
    cache, outs = jaxkern.PagedKVCache.from_arrays(*map(heads, pools)), []
    for start in (0, 3):
        (cache, _), out = decode(cache, [heads(x[start:][:3]) for x in tokens], p.kv_lens - 6 + start)
        outs.append(np.asarray(out))
    assert_close(np.concatenate(outs).swapaxes(0, 1), want(p)[0], limit(p.q.dtype))
