import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxkern import qk_norm_rope
from reference.rope import norm_rope
from tests import offline
from tests.helpers import assert_close, limit, on_gpu, upcast
from tests.weights.cases import normal


def inputs(tokens, heads, channels, dtype="bfloat16", weight_dtypes=("float32", "bfloat16")):
    q, k = (normal(seed, *tokens, h, channels, dtype=dtype, scale=3) for seed, h in enumerate(heads))
    weights = [None if d is None else normal(2 + seed, channels, dtype=d) for seed, d in enumerate(weight_dtypes)]
    return q, k, np.random.default_rng(4).integers(0, 100, tokens, np.int32), *weights


def expected(q, k, positions, q_weight, k_weight, **options):
    return norm_rope(q, positions, q_weight, **options), norm_rope(k, positions, k_weight, **options)


def in_float64(*args, **options):
    with jax.enable_x64():
        wide = jax.tree.map(lambda x: x if x.dtype == np.int32 else x.astype(np.float64), args)
        return jax.device_get(jax.jit(functools.partial(expected, **options))(*wide))


@pytest.mark.parametrize(
    ("tokens", "heads", "channels", "dtype", "weight_dtypes", "options"),
    [
        ((2, 3), (5, 1), 128, "bfloat16", ("float32", None), {}),
        ((3,), (2, 1), 96, "float16", (None, "float16"), {"rotary_dim": 20, "interleaved": True, "eps": 0.5}),
        ((1, 1), (1, 1), 80, "bfloat16", ("bfloat16", None), {"inv_freq": np.linspace(1, 0.01, 10, dtype=np.float32)}),
        on_gpu((3, 333), (16, 2), 256, "bfloat16", ("float32", "bfloat16"), {"rotary_dim": 64, "theta": 1e7}),
        on_gpu((70,), (7, 7), 512, "float16", ("float32", "float32"), {"interleaved": True}),
        on_gpu((70000,), (3, 1), 4, "bfloat16", (None, None), {}),
    ],
)
def test_matches_the_reference(implementation, tokens, heads, channels, dtype, weight_dtypes, options):
    args = inputs(tokens, heads, channels, dtype, weight_dtypes)
    got = qk_norm_rope(*args, **options, implementation=implementation)
    assert [x.dtype for x in got] == [jnp.dtype(dtype)] * 2
    assert_close(got, in_float64(*args, **options), limit(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "channels", "options"),
    [
        ((3, 2), 64, {"rotary_dim": 32, "mrope_section": (10, 4, 2), "attention_factor": 1.4}),
        ((2,), 24, {"rotary_dim": 20, "mrope_section": (4, 3, 3), "interleaved": True}),
        on_gpu((2, 333), 256, {"rotary_dim": 64, "mrope_section": (11, 11, 10), "attention_factor": 1.14}),
    ],
)
def test_three_position_axes_and_the_attention_factor(implementation, tokens, channels, options):
    q, k, _, *weights = inputs(tokens, (2, 1), channels)
    args = q, k, np.random.default_rng(0).integers(0, 1000, (3, *tokens), np.int32), *weights
    got = qk_norm_rope(*args, **options, theta=10.0, implementation=implementation)
    assert_close(got, in_float64(*args, **options, theta=10.0), limit(q.dtype))


def test_late_positions_match_float64_to_bfloat16_rounding(implementation):
    q, k, _, *weights = inputs((1, 3), (2, 1), 256)
    q[0, 1] = 0
    args = q, k, np.array([[4095, 4094, -4095]], np.int32), *weights
    got = qk_norm_rope(*args, rotary_dim=64, implementation=implementation)
    for x, want in zip(got, in_float64(*args, rotary_dim=64), strict=True):
        # Half a unit in bfloat16's last place, and what a float32 angle near 4095 is off by.
        np.testing.assert_allclose(np.asarray(x, np.float64), want, rtol=2**-8, atol=2**-12 * np.abs(want).max())


def test_the_largest_angles_lose_nothing(implementation):
    """Frequencies that are powers of two make every angle exact in float32."""
    positions, inv_freq = np.array([2**24 - 1, 2**31 - 128, -(2**31), 10**6], np.int32), np.float32([1, 1 / 2])
    q = np.tile(np.float16([1, 1, 0, 0]), (4, 1, 1))
    got, _ = qk_norm_rope(q, q, positions, inv_freq=inv_freq, implementation=implementation)
    angles = positions[:, None].astype(np.float64) * inv_freq
    np.testing.assert_allclose(got[:, 0], np.concatenate([np.cos(angles), np.sin(angles)], 1), atol=3e-4)


def test_float32_and_an_odd_number_of_pairs():
    args = inputs((2, 3), (2, 1), 7, "float32")
    assert_close(qk_norm_rope(*args, rotary_dim=6, implementation="xla"), in_float64(*args, rotary_dim=6), 2e-5)


def gradients(f, q, k, positions, *weights):
    def loss(q, k, *weights):
        return sum(jnp.sin(x.astype(jnp.float32)).sum() for x in f(q, k, positions, *weights))

    return jax.grad(loss, (0, 1, 2, 3))(q, k, *weights)


@pytest.mark.slow
def test_per_example_gradients(implementation):
    args = inputs((2, 3), (2, 1), 32)
    args[0][0, 0] = 0
    each = lambda f: jax.jit(jax.vmap(functools.partial(gradients, f), (0, 0, 0, None, None)))
    got = each(functools.partial(qk_norm_rope, rotary_dim=16, implementation=implementation))(*args)
    assert [x.dtype for x in got] == [args[i].dtype for i in (0, 1, 3, 4)]
    assert_close(got, each(functools.partial(expected, rotary_dim=16))(*upcast(args)), limit("bfloat16", gradient=True))


def test_vmap_over_positions_and_a_weight(implementation):
    q, k, positions, weight, _ = inputs((3,), (1, 1), 16)
    each = lambda f: jax.jit(jax.vmap(f, (None, None, 0, 0, None)))
    args = q, k, np.stack([positions, positions + 7]), np.stack([weight, weight[::-1]]), None
    got = each(functools.partial(qk_norm_rope, implementation=implementation))(*args)
    assert_close(got, each(expected)(*upcast(args)), limit(q.dtype))


def test_no_tokens(implementation):
    got = jax.eval_shape(functools.partial(qk_norm_rope, implementation=implementation), *inputs((2, 0), (2, 1), 16))
    assert [x.shape for x in got] == [(2, 0, 2, 16), (2, 0, 1, 16)]


def test_sharded_batch_and_heads():
    args = inputs((2, 3), (4, 2), 16, "float32", ("float32",) * 2)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, (P("data", None, "model"),) * 2 + (P("data"), P(), P()))
        got = jax.jit(functools.partial(gradients, functools.partial(qk_norm_rope, implementation="xla")))(*placed)
    assert_close(got, jax.jit(functools.partial(gradients, expected))(*args), limit("float32", gradient=True))


@pytest.mark.huge
def test_past_two_to_the_31_elements():
    q, k, positions, *weights = inputs((4,), (32, 1), 256)
    fill = lambda x: jnp.pad(x, [(2**18, 0)] + [(0, 0)] * (x.ndim - 1))
    got = qk_norm_rope(fill(q), fill(k), fill(positions), *weights)
    assert_close(tuple(x[-4:] for x in got), in_float64(q, k, positions, *weights), limit(q.dtype))


@pytest.mark.offline
def test_three_position_axes_compile_cleanly():
    rope = functools.partial(qk_norm_rope, rotary_dim=64, mrope_section=(11, 11, 10), attention_factor=1.1)
    q, k, weight = offline.array(2, 512, 16, 256), offline.array(2, 512, 2, 256), offline.array(256)
    offline.compile(rope, q, k, offline.array(3, 2, 512, dtype="int32"), weight, weight).assert_clean()


@pytest.mark.offline
def test_compiles_to_one_clean_launch():
    q, k = (offline.array(2, 2**19, heads, 256) for heads in (16, 2))
    args = q, k, offline.array(2, 2**19, dtype="int32"), offline.array(256), offline.array(256, dtype="float32")
    program = offline.compile(functools.partial(qk_norm_rope, rotary_dim=64), *args)
    program.assert_clean()
    assert program.launches == 1 and " fusion(" not in program.hlo


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": np.zeros((2, 3, 1, 8), np.float32)}, ValueError, "k has shape .* D = 16"),
        ({"k": np.zeros((2, 3, 0, 16), np.float32)}, ValueError, "at least one head"),
        ({"positions": np.zeros((2, 4), np.int32)}, ValueError, "positions has shape .* T = 3"),
        ({"positions": np.zeros((2, 3))}, TypeError, "positions has dtype float64"),
        ({"q_weight": np.ones(8)}, ValueError, "q_weight has shape"),
        ({"rotary_dim": 5}, ValueError, "rotary_dim is 5; it should be even"),
        ({"rotary_dim": 32}, ValueError, "at most the head size, 16"),
        ({"rotary_dim": 0.25}, TypeError, "rotary_dim is 0.25"),
        ({"rotary_dim": 8, "inv_freq": np.ones(8)}, ValueError, r"inv_freq has shape \(8,\)"),
        ({"inv_freq": np.ones(16)}, ValueError, "twice the length of inv_freq is 32"),
        ({"mrope_section": (4, 2, 2)}, ValueError, r"positions has shape \(2, 3\); it should be \[3, 2, 3\]"),
        ({"mrope_section": (4, 2, 1), "positions": np.zeros((3, 2, 3), int)}, ValueError, "sum to rotary_dim / 2 = 8"),
        ({"attention_factor": 0}, ValueError, "attention_factor is 0"),
        ({"theta": 0}, ValueError, "theta is 0"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"rotary_dim": 6, "implementation": "mosaic"}, ValueError, "rotary_dim 6"),
    ],
)
def test_bad_input(change, error, message):
    args = dict(zip(("q", "k", "positions"), inputs((2, 3), (2, 1), 16), strict=False))
    with pytest.raises(error, match=message):
        qk_norm_rope(**args | change)
