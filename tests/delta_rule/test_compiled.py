"""What the compilers make of the delta rule for an H100, on the benchmarks' shapes. No GPU is needed."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from benchmarks.delta_rule import DECODE_BATCHES, SHAPES
from tests import offline
from tests.delta_rule.cases import Inputs
from tests.offline import array

pytestmark = pytest.mark.offline

SCAN_SPILL_BUDGET = 20  # Bytes stored by each thread, with JAX 0.12. No other may spill at heads of 128.


def assert_only_the_scan_spills(program):
    program.assert_clean(SCAN_SPILL_BUDGET)
    assert {kernel.name for kernel in program.kernels if kernel.spill_bytes} <= {"delta_rule_scan_mosaic_gpu_kernel"}


def shapes(lead, heads, sizes=(128, 128), slots=None):
    keys, gate = array(*lead, heads[0], sizes[0]), array(*lead, heads[1], dtype="float32")
    state = array(lead[0] if slots is None else slots, heads[1], *sizes, dtype="float32")
    return Inputs(keys, keys, array(*lead, heads[1], sizes[1]), gate, gate, state)


def with_backward(f):
    def run(x, cotangents):
        results, pull_back = jax.vjp(f, *x)
        return results, pull_back(cotangents)

    return run


def compile_backward(x, f=jaxkern.gated_delta_rule):
    return offline.compile(with_backward(f), x, (x.v, x.state))


@functools.cache
def training(batch, tokens, *heads):
    return compile_backward(shapes((batch, tokens), heads))


def compile_ragged(x, sequences, f=jaxkern.ragged_gated_delta_rule, **options):
    indices = array(sequences + 1, dtype="int32"), array(sequences, dtype="int32")
    return offline.compile(functools.partial(f, **options), *x, *indices, donate_argnums=5)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_forward(shape):
    offline.compile(jaxkern.gated_delta_rule, *shapes(shape[:2], shape[2:])).assert_clean()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_with_backward(shape):
    assert_only_the_scan_spills(training(*shape))


def test_peak_memory_is_small_and_linear():
    """The longer v has over 2³⁰ elements."""
    short, long = training(1, 32768, 16, 32), training(1, 327680, 16, 32)
    assert short.temp_bytes <= 1.5e9
    assert long.temp_bytes <= 10.5 * short.temp_bytes


def test_the_xla_form_keeps_no_state_for_each_token():
    f = functools.partial(jaxkern.gated_delta_rule, implementation="xla")
    tokens, heads = 81920, 8
    a_state_for_each_chunk = tokens // 64 * heads * 128 * 128 * 4
    assert compile_backward(shapes((1, tokens), (2, heads)), f).temp_bytes <= 2 * a_state_for_each_chunk


@pytest.mark.parametrize("batch", DECODE_BATCHES)
def test_decode_updates_the_pool_in_place(batch):
    x = shapes((batch,), (16, 32), slots=2 * batch)
    program = compile_ragged(x, batch, max_seqlen=1)
    program.assert_clean()
    program.assert_in_place(x.state)
    assert program.launches == 1 and " fusion(" not in program.hlo


@pytest.mark.parametrize("size", [64, 128])
def test_the_narrowest_recurrent_windows_compile(size):
    def f(*args):
        config = jaxkern.DeltaRuleConfig(v_splits=4)
        return jaxkern.gated_delta_rule(*args, segment_ids=(args[3][..., 0] < -1).cumsum(1), config=config)

    offline.compile(f, *shapes((2, 3), (1, 2), (size, size))).assert_clean()


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_decode_loop_does_not_copy_the_pool(implementation):
    def loop(q, k, v, g, beta, pool, *indices):
        def step(carry, _):
            options = {"max_seqlen": 1, "implementation": implementation}
            return jaxkern.ragged_gated_delta_rule(q, k, carry[0], g, beta, carry[1], *indices, **options), None

        return lax.scan(step, (v, pool), length=4)[0]

    x = shapes((8,), (16, 32), slots=256)
    compile_ragged(x, 8, loop).assert_in_place(x.state)


@pytest.mark.parametrize(
    ("tokens", "sequences", "max_seqlen"), [(2100, 2100, 1), (4096, 8, None)], ids=["decode", "prefill"]
)
def test_a_pool_past_int32(tokens, sequences, max_seqlen):
    """The decode batch also has over 65,535 sequence-heads."""
    x = shapes((tokens,), (16, 32), slots=5001)
    program = compile_ragged(x, sequences, max_seqlen=max_seqlen)
    assert_only_the_scan_spills(program)
    program.assert_in_place(x.state)


@pytest.mark.parametrize(("key_heads", "spill_bytes"), [(4, 20), (2, 48)], ids=["own_keys", "shared_keys"])
def test_the_widest_heads_fit_in_shared_memory_and_spill_little(key_heads, spill_bytes):
    def f(*args):
        return jaxkern.gated_delta_rule(*args, normalize_qk=True, segment_ids=(args[3][..., 0] < -1).cumsum(1))

    compile_backward(shapes((1, 1000), (key_heads, 4), (256, 512)), f).assert_clean(spill_bytes)


def test_the_fused_kernels_fit_with_every_option():
    def f(*args):
        return jaxkern.gated_delta_rule(*args, normalize_qk=True, segment_ids=(args[3][..., 0] < -1).cumsum(1))

    program = compile_backward(shapes((4, 1000), (16, 32)), f)
    assert_only_the_scan_spills(program)
    assert program.launches == 2


def test_vmap_adds_no_launch_and_saved_residuals_no_second_forward():
    policy = jax.checkpoint_policies.save_only_these_names(jaxkern.DELTA_RULE_RESIDUALS)
    f = jax.checkpoint(jax.vmap(jaxkern.gated_delta_rule), policy=policy)
    assert compile_backward(shapes((8, 4096), (16, 16)), f).launches == training(8, 4096, 16, 16).launches


meshes = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "shard_map"])


def sharded(kind, f, x, specs):
    """`f` and `x` on four GPUs."""
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=offline.devices(count=4))
    x = Inputs(*(a.update(sharding=NamedSharding(mesh, spec)) for a, spec in zip(x, specs, strict=True)))
    if kind == AxisType.Auto:
        f = jax.shard_map(f, mesh=mesh, in_specs=tuple(specs), out_specs=(specs[2], specs[5]))
    return f, x


@meshes
def test_sharded_training_needs_no_collective(kind):
    specs = [P("data", None, "model")] * 5 + [P("data", "model")]
    f, x = sharded(kind, jaxkern.gated_delta_rule, shapes((2, 4096), (32, 64)), specs)
    program = compile_backward(x, f)
    assert program.launches and not program.collectives


@meshes
@pytest.mark.parametrize("length", [1, 32], ids=["decode", "prefill"])
def test_a_pool_sharded_by_head_is_updated_in_place(kind, length):
    def call(*args):
        return jaxkern.ragged_gated_delta_rule(*args, length * np.arange(9), np.arange(8), max_seqlen=length)

    f, x = sharded(kind, call, shapes((8 * length,), (16, 32), slots=64), [P(None, "model")] * 6)
    program = offline.compile(f, *x, donate_argnums=5)
    assert program.launches and not program.collectives
    program.assert_in_place(array(64, 16, 128, 128, dtype="float32"))


def test_a_traced_scale():
    def f(*args):
        return jaxkern.gated_delta_rule(*args, normalize_qk=True, scale=args[4][0, 0, 0])

    compile_backward(shapes((1, 8192), (16, 32)), f).assert_clean()


def by_channel(x):
    return x._replace(g=array(*x.g.shape, x.k.shape[-1], dtype="float32"))


def test_a_gate_for_each_channel():
    f = functools.partial(jaxkern.gated_delta_rule, normalize_qk=True)
    program = compile_backward(by_channel(shapes((4, 4096), (16, 16))), f)
    program.assert_clean()
    assert program.launches == 4


@pytest.mark.parametrize("gates", [lambda x: x, by_channel], ids=["one_gate", "by_channel"])
def test_decode_reads_a_16_bit_pool_in_place(gates):
    x = gates(shapes((64,), (16, 32)))._replace(state=array(128, 32, 128, 128))
    program = compile_ragged(x, 64, max_seqlen=1)
    program.assert_clean()
    program.assert_in_place(x.state)
    assert program.launches == 1 and " fusion(" not in program.hlo


def test_mixed_steps_copy_neither_their_pools_nor_their_outputs():
    def layers(q, k, v, g, beta, pool, cu_seqlens, slots):
        saves = jax.numpy.zeros(len(q), int).at[: len(slots)].set(slots + 1)
        for _ in range(2):
            v, pool = jaxkern.ragged_gated_delta_rule(q, k, v, g, beta, pool, cu_seqlens, slots, save_slots=saves)
        return v, pool

    x = shapes((4096,), (16, 32), slots=256)
    program = compile_ragged(x, 33, layers)
    assert_only_the_scan_spills(program)
    program.assert_in_place(x.state)
    assert not re.search(r"bf16\[(1,)?4096,(4096|32,128)\]\S* copy\(", program.hlo)


def test_ragged_gradients_take_the_fused_kernel():
    def f(*args):
        return jaxkern.ragged_gated_delta_rule(*args, 1000 * np.arange(9), np.arange(8), normalize_qk=True)

    program = compile_backward(shapes((8192,), (16, 32), slots=8), f)
    program.assert_clean()
    assert "delta_rule_pullback" in program.ptxas


def test_vmap_over_scales_in_a_pool():
    def f(*args):
        step = lambda scale: jaxkern.ragged_gated_delta_rule(*args, scale=scale, max_seqlen=1)
        return jax.vmap(step)(args[4][0])

    offline.compile(f, *shapes((2,), (1, 2), slots=4), array(3, dtype="int32"), array(2, dtype="int32")).assert_clean()


@pytest.mark.parametrize("sequences", [2, 64])
@pytest.mark.parametrize(("size", "dtype"), [(64, "float16"), (128, "bfloat16"), (256, "bfloat16")])
def test_decode_over_a_16_bit_pool(sequences, size, dtype):
    """Few sequences take narrow windows, which cover only part of a cache line."""
    x = shapes((sequences,), (16, 32), (size, size), slots=64)
    compile_ragged(x._replace(state=array(*x.state.shape, dtype=dtype)), sequences, max_seqlen=1).assert_clean()
