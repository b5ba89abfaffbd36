"""What the compilers make of paged attention for an H100, on the benchmarks' shapes. No GPU is needed."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from benchmarks.paged import DECODE, PREFILL, TRAINING, Shape
from jaxkern._common.device import H100_SMS
from jaxkern._paged import plan
from tests import offline
from tests.offline import array

pytestmark = pytest.mark.offline

SPILL_BUDGET = 16  # Bytes stored, by any one kernel.


def arguments(shape, page=16, pages=None):
    pool = array(pages or shape.batch * shape.kv_len // page, page, shape.kv_heads, shape.dim)
    indices = array(shape.batch, shape.kv_len // page, dtype="int32"), array(shape.batch, dtype="int32")
    return array(shape.batch, shape.q_len, shape.q_heads, shape.dim), jaxkern.PagedKVCache(pool, pool), *indices


def with_backward(f):
    def run(q, cache, *indices):
        out, pull_back = jax.vjp(lambda q, cache: f(q, cache, *indices), q, cache)
        return out, pull_back(q)

    return run


@pytest.mark.parametrize("shape", DECODE + PREFILL, ids=str)
def test_forward_needs_no_copy_and_no_scores(shape):
    args = arguments(shape)
    program = offline.compile(jaxkern.paged_attention, *args)
    program.assert_clean(SPILL_BUDGET)
    program.assert_not_copied(args[1])
    parts = plan.MAX_WAVES * H100_SMS * 64 * shape.dim * 4  # Of split contexts: bounded by the GPU, not by the input.
    assert program.temp_bytes < parts + 1e6


def test_a_decode_step_is_two_launches():
    program = offline.compile(jaxkern.paged_attention, *arguments(DECODE[0]._replace(batch=7, dim=64)))
    assert program.launches == 2 and " fusion(" not in program.hlo


@pytest.mark.parametrize("shape", TRAINING, ids=str)
def test_backward_under_vmap_and_checkpoint_is_three_launches(shape):
    policy = jax.checkpoint_policies.save_only_these_names(jaxkern.PAGED_ATTENTION_RESIDUALS)
    f = jax.checkpoint(jax.vmap(jaxkern.paged_attention, (0, None, 0, 0)), policy=policy)
    q, cache, *indices = arguments(shape)
    program = offline.compile(with_backward(f), q, cache, *indices)
    program.assert_clean(SPILL_BUDGET)
    assert program.launches == 3
    assert program.temp_bytes < 2 * cache.nbytes + 2.2 * 2 * q.size  # Float32 page gradients; packed q and d_out.


def test_the_gradient_of_q_alone_fits_beside_a_pool_past_int32():
    args = arguments(Shape(4, 100, 4096, 32, 8, 128), page=64, pages=40_000)
    program = offline.compile(jax.grad(lambda *args: jaxkern.paged_attention(*args).astype("float32").sum()), *args)
    program.assert_not_copied(args[1])


def decode_loop(q, cache, table, lengths, implementation=None):
    def step(state, _):
        q, cache, lengths = state
        cache = jaxkern.copy_pages(cache, table[:, 0], table[:, 1])
        slots = jaxkern.kv_slots(cache, table, jnp.arange(len(table)), lengths)
        cache = jaxkern.append_kv(cache, q[:, 0, :8], q[:, 0, 8:16], slots)
        q = jaxkern.paged_attention(q, cache, table, lengths + 1, implementation=implementation)
        return (q, cache, lengths + 1), None

    return lax.scan(step, (q, cache, lengths), length=4)[0]


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_decode_loop_does_not_copy_the_pool(implementation):
    loop = lambda *args: decode_loop(*args, implementation)
    args = arguments(DECODE[0])
    offline.compile(loop, *args, donate_argnums=1).assert_in_place(args[1])


def test_a_loop_s_stacked_results_are_not_fused_with_the_kernel():
    """Or the kernel writes to a buffer that nothing reads."""
    q, *rest = arguments(Shape(2, 1, 256, 8, 2, 64), page=16)
    loop = lambda qs, *rest: lax.map(lambda q: jaxkern.paged_attention(q, *rest), qs)
    computations = offline.compile(loop, offline.array(3, *q.shape), *rest).hlo.split("\n\n")
    (with_kernel,) = (text for text in computations if 'custom_call_target="mosaic_gpu' in text)
    assert " dynamic-update-slice(" not in with_kernel


def test_an_explicit_mesh_needs_no_collective():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=offline.devices(count=4))
    specs = P("data", None, "model"), P(None, None, "model"), P("data"), P("data")
    args = [
        jax.tree.map(lambda x, spec=spec: x.update(sharding=NamedSharding(mesh, spec)), arg)
        for arg, spec in zip(arguments(Shape(2, 1, 256, 8, 2, 64), page=64), specs, strict=True)
    ]
    program = offline.compile(jaxkern.paged_attention, *args)
    assert program.launches and not program.collectives


@pytest.mark.slow
def test_a_traced_scale_spills_nothing():
    f = lambda q, cache, table, lengths, scale: jaxkern.paged_attention(q, cache, table, lengths, scale=scale)
    offline.compile(with_backward(f), *arguments(TRAINING[0]), array(dtype="float32")).assert_clean(SPILL_BUDGET)
