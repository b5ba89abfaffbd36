"""MoBA, routing included, under JAX's transforms. The interpreter has one device: kernels run only on a GPU."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from reference import moba as reference
from tests.helpers import assert_close, limit, only_kernels, upcast
from tests.moba.cases import documents, problem

SIZES = {"block_size": 64, "top_k": 1}


def moba(implementation):
    return lambda q, k, v, ids: jaxkern.moba_attention(q, k, v, segment_ids=ids, implementation=implementation, **SIZES)


def exact(q, k, v, ids):
    blocks = reference.moba_select(*jax.lax.stop_gradient((q, k)), segment_ids=ids, **SIZES)
    return reference.moba_attention(q, k, v, blocks, block_size=64, segment_ids=ids)[0]


def grad(f):
    return jax.grad(lambda *args: jnp.sin(f(*args).astype(jnp.float32)).sum(), range(3))


def arguments(**options):
    p = problem(200, queries=12, heads=(4, 2), segment_ids=documents([200], [-2, 198]), **options)
    return *p[:3], p.indices["segment_ids"]


@functools.cache
def gradients():
    return jax.jit(grad(exact))(*upcast(arguments()))


def assert_gradients(got):
    assert_close(got, gradients(), limit("bfloat16", gradient=True))


@pytest.mark.sweep
def test_grad_of_checkpoint_of_vmap_over_shared_keys(implementation):
    policy = jax.checkpoint_policies.save_only_these_names(jaxkern.ATTENTION_RESIDUALS, jaxkern.MOBA_BLOCKS)
    mapped = lambda f: lambda q, *rest: jax.vmap(f, (0, None, None, None))(jnp.stack([q, -q]), *rest)
    run = lambda f, args: jax.jit(grad(jax.checkpoint(mapped(f), policy=policy)))(*args)
    got, want = run(moba(implementation), arguments()), run(exact, upcast(arguments()))
    assert_close(got, want, limit("bfloat16", gradient=True))


@pytest.mark.sweep
def test_per_example_gradients_without_a_batch_axis(implementation):
    assert_gradients(jax.jit(jax.vmap(grad(moba(implementation))))(*arguments()))


def test_the_xla_form_has_forward_and_second_derivatives():
    *floats, ids = arguments(dim=4, dtype="float32")
    tangents = tuple(np.cos(np.arange(x.size, dtype=np.float32)).reshape(x.shape) for x in floats)
    second = lambda f: jax.jit(lambda *x: jax.jvp(lambda *x: grad(f)(*x, ids), x, tangents))(*floats)
    assert_close(second(moba("xla")), second(exact), limit("float32", gradient=True))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["shard_map", "explicit"])
def test_batch_and_heads_can_be_sharded(implementation, kind):
    devices = np.reshape(jax.devices("cpu"), (2, 2)) if implementation == "xla" else [jax.devices()[:1]]
    mesh = jax.sharding.Mesh(np.array(devices), ("data", "model"), axis_types=(kind, kind))
    args, specs = arguments(), (*[P("data", None, "model")] * 3, P("data"))
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs, out_specs=specs[0])
    f = sharded(moba(implementation)) if kind == AxisType.Auto else moba(implementation)
    got = jax.jit(grad(f))(*placed)
    assert_gradients(got)
    assert all(x.sharding.is_equivalent_to(placed[0].sharding, 4) for x in got)


@pytest.mark.sweep
def test_decoding_into_a_fixed_buffer_gives_the_prefill_and_never_recompiles(implementation):
    chex.clear_trace_counter()
    p, f = problem(200), functools.partial(jaxkern.moba_attention, implementation=implementation, **SIZES)
    step = jax.jit(chex.assert_max_traces(lambda q, length: f(q, p.k, p.v, kv_lens=length), n=1))
    positions = [0, 63, 64, 127, 128, 129, 199]
    outs = [step(p.q[:, n : n + 1], np.array([n + 1])) for n in positions]
    assert_close(np.concatenate(outs, 1), exact(*upcast(p[:3]), None)[:, positions], limit(p.q.dtype))


@pytest.mark.huge
@only_kernels
def test_arrays_past_int32(implementation):
    """The last batch row starts past 2³¹ elements."""
    p = problem(1024, queries=64, heads=(8, 8), dim=128)
    q, k, v = (jax.jit(lambda x: jnp.pad(x, [(2049, 0), (0, 0), (0, 0), (0, 0)]))(x) for x in p[:3])
    got = jax.jit(lambda *args: [x[-1:] for x in grad(moba(implementation))(*args, None)[:1]])(q, k, v)
    assert_close(got[0], jax.jit(grad(exact))(*upcast(p[:3]), None)[0], limit("bfloat16", gradient=True))


@pytest.mark.sweep
def test_64_bit_mode_and_strict_promotion(implementation):
    args = arguments()
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(grad(moba(implementation)))(*args)
    assert_gradients(got)
