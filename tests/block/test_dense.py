"""`gated_delta_net` against the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, LoraWeight, gated_delta_net
from jaxkern._weights import samples
from tests.block import cases
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu, upcast
from tests.weights.cases import force_dense_products

# Left padding, documents shorter than the convolution, padding between and after, and a row without a token.
DOCUMENTS = np.array(
    [
        [-1] * 3 + [5] * 2 + [1] + [5] * 9 + [-1] + [5] * 2 + [-1] * 2,
        [-1] * 17 + [0] * 2 + [-1],
        [-1] * 20,
        [2] * 20,
        *np.random.default_rng(0).choice([-1, 0, 1], (12, 20), p=[0.2, 0.7, 0.1]),
    ]
)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "options"), [(2, {}), (70, {}), (70, cases.OTHER_GATES)])
def test_results_and_gradients(implementation, tokens, options):
    sizes, dtype = cases.setting(implementation)
    args = cases.inputs(sizes, dtype, (2,), tokens, **options)
    got = cases.with_gradients(functools.partial(gated_delta_net, residual=False, implementation=implementation))(*args)
    want = cases.with_gradients(functools.partial(cases.expected, residual=False))(*upcast(args))
    assert_close(got[0], want[0], limit(dtype))
    assert_close(got[1], want[1], limit(dtype, gradient=True))
    assert [x.dtype for x in jax.tree.leaves(got[1])] == [x.dtype for x in jax.tree.leaves(args)]


@pytest.mark.sweep
def test_prefill_in_pieces_and_steps_give_one_long_call(implementation):
    sizes, dtype = cases.setting(implementation)
    p, x, _ = cases.inputs(sizes, dtype, (), 45)
    state, ys = None, []
    for piece in np.split(x, [1, 21, 22, 23, 43, 44]):
        y, state = gated_delta_net(p, piece, state, implementation=implementation)
        ys.append(y)
    assert_close((np.concatenate(ys), state), cases.expected(p, x), limit(dtype))


@pytest.mark.slow
@pytest.mark.sweep
def test_documents_give_what_they_give_alone(implementation):
    sizes, dtype = cases.setting(implementation)
    p, x, state = cases.inputs(sizes, dtype, (len(DOCUMENTS),), 20)
    x[DOCUMENTS < 0] = np.nan
    f = functools.partial(gated_delta_net, segment_ids=DOCUMENTS, implementation=implementation)
    (y, last), gradients = cases.with_gradients(f)(p, x, state)
    want = cases.with_gradients(functools.partial(cases.expected, segment_ids=DOCUMENTS))(*upcast((p, x, state)))
    assert_close((y, last), want[0], limit(dtype))
    assert_close(gradients, want[1], limit(dtype, gradient=True))
    y, row = np.asarray(y), lambda tree, i: jax.tree.map(lambda s: np.asarray(s)[i], tree)
    assert not y[DOCUMENTS < 0].any()
    assert_same_bits(row(last, 2), row(state, 2))
    assert_close(y[0, 3:5], cases.expected(p, x[0, 3:5], row(state, 0))[0], limit(dtype))
    assert_close((y[0, 16:18], row(last, 0)), cases.expected(p, x[0, 16:18]), limit(dtype))


@pytest.mark.gpu
def test_a_large_output_projection_adds_the_residual_and_clears_padding(kernels, monkeypatch):
    launched = force_dense_products(monkeypatch)
    p, x, state = cases.inputs(cases.FOR_KERNELS, jnp.bfloat16, (len(DOCUMENTS),), 160)
    ids = np.repeat(DOCUMENTS, 8, axis=1)
    x[ids < 0] = np.nan
    run = functools.partial(gated_delta_net, segment_ids=ids, implementation="mosaic")
    got = cases.with_gradients(run)(p, x, state)
    want = cases.with_gradients(functools.partial(cases.expected, segment_ids=ids))(*upcast((p, x, state)))
    assert set(launched) == {"added_product"}
    assert_close(got[0], want[0], limit(jnp.bfloat16))
    assert_close(got[1], want[1], limit(jnp.bfloat16, gradient=True))
    assert not np.asarray(got[0][0])[ids < 0].any()


@pytest.mark.sweep
def test_a_step(implementation):
    p, x, state = cases.inputs(cases.FOR_KERNELS, jnp.bfloat16, (1,), 2, max_beta=2.0)
    got = gated_delta_net(p, x, state, implementation=implementation)
    assert_close(got, cases.expected(p, x, state), limit(jnp.bfloat16))
    assert (got[0].dtype, got[1].v_conv.dtype, got[1].delta.dtype) == (jnp.bfloat16, jnp.bfloat16, jnp.float32)


@pytest.mark.sweep
def test_options(implementation):
    sizes, dtype = cases.setting(implementation)
    p, x, _ = cases.inputs(sizes, dtype, (2, 1), 19, conv_width=2, **cases.OTHER_GATES)
    p = dataclasses.replace(p, input_norm=None, out_eps=1e-2)
    state = cases.state(p, (2, 1), jnp.float32)
    got = gated_delta_net(p, x, state, implementation=implementation)
    assert_close(got, cases.expected(p, x, state), limit(dtype))
    assert got[1].q_conv.dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("adapted", [on_gpu(()), ("q_proj", "b_proj", "out_proj")], ids=["bare", "lora"])
def test_quantized_parts(implementation, adapted):
    dtype = cases.setting(implementation)[1]
    # The gradient of `b_proj` sums one number for each token and head. Over only a few tokens, the rounding of bfloat16
    # activations does not average out of it, in XLA either, with or without an adapter.
    tokens, gates = (12, cases.OTHER_GATES) if adapted else (3, {})
    p, x, _ = cases.inputs((128, 2, 4, 64, 32), dtype, (2,), tokens, **gates)
    formats = {"q_proj": "INT4", "v_proj": "FP8", "a_proj": "Q8_0", "out_proj": "Q8_0"}
    p = dataclasses.replace(
        p, tiled_out=True, **{k: samples.weight(f, *getattr(p, k).shape) for k, f in formats.items()}
    )
    factors = {name: (w.a, w.b) for name in adapted for w in [cases.adapted(getattr(p, name))]}
    adapt = lambda factors: dataclasses.replace(p, **{k: LoraWeight(getattr(p, k), *f) for k, f in factors.items()})
    block = functools.partial(gated_delta_net, implementation=implementation)
    got = cases.with_gradients(lambda x, factors: block(adapt(factors), x)[0])(x, factors)
    want = cases.with_gradients(lambda x, factors: cases.expected(adapt(factors), x)[0])(upcast(x), factors)
    assert_close(got[0], want[0], limit(dtype))
    assert_close(got[1], want[1], limit(dtype, gradient=True))


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [1, pytest.param(18, marks=pytest.mark.gpu)])
def test_vmap_over_an_ensemble(implementation, tokens):
    sizes, dtype = cases.setting(implementation)
    members = [cases.params(sizes, dtype, seed) for seed in range(2)]
    _, x, state = cases.inputs(sizes, dtype, (2,), tokens)
    stack = lambda trees: jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
    got = jax.jit(jax.vmap(lambda p: gated_delta_net(p, x, state, implementation=implementation)))(stack(members))
    assert_close(got, stack([cases.expected(p, x, state) for p in members]), limit(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "tokens"), [(cases.QWEN, "bfloat16", 333), ((40, 1, 3, 48, 96), "float16", 5)]
)
def test_other_sizes(sizes, dtype, tokens):
    args = cases.inputs(sizes, jnp.dtype(dtype), (2,), tokens)
    got = gated_delta_net(*args, residual=False, implementation="mosaic")
    assert_close(got, cases.expected(*args, residual=False), limit(dtype))


def test_init_trains_from_slow_decay_and_no_tokens_change_nothing():
    p = jax.jit(lambda key: GatedDeltaNetParams.init(key, *cases.SMALL, dtype=jnp.bfloat16))(jax.random.key(0))
    rate = np.exp(p.a_log) * np.logaddexp(0, p.dt_bias)
    assert (p.q_proj.dtype, p.a_log.dtype) == (jnp.bfloat16, jnp.float32)
    assert np.all((rate > 9e-4) & (rate < 1.7))
    assert 0.8 < np.std(upcast(p.v_proj)) * 24**0.5 < 1.2
    state = cases.state(p, (2,), jnp.float32)
    y, last = gated_delta_net(p, np.zeros((2, 0, 24), np.float32), state, implementation="xla")
    assert y.shape == (2, 0, 24)
    assert_same_bits(last, state)


def test_errors():
    p, x, state = cases.inputs(cases.SMALL, jnp.float32, (2,), 3)
    call = functools.partial(gated_delta_net, implementation="xla")
    with pytest.raises(ValueError, match=r"x has shape \(2, 3, 5\).*hidden = 24"):
        call(p, x[..., :5])
    with pytest.raises(ValueError, match=r"params.z_proj has shape \(16, 24\); it should be \[48, hidden\]"):
        call(dataclasses.replace(p, z_proj=p.q_proj), x)
    with pytest.raises(ValueError, match=r"params.k_proj.b has shape \(3, 2\)"):
        call(dataclasses.replace(p, k_proj=LoraWeight(p.k_proj, p.k_proj[:2], p.k_proj[:3, :2])), x)
    with pytest.raises(ValueError, match="output_gate is 'tanh'; it should be 'silu' or 'sigmoid'"):
        call(dataclasses.replace(p, output_gate="tanh"), x)
    with pytest.raises(ValueError, match=r"state.q_conv has shape .*\*B = \(1,\)"):
        call(p, x[:1], state)
    with pytest.raises(TypeError, match=r"state.q_conv has dtype bfloat16; it should be float32"):
        call(p, x, GatedDeltaNetState.zeros(p, 2, jnp.bfloat16))
    with pytest.raises(TypeError, match="should be a GatedDeltaNetParams"):
        call({}, x)
    with pytest.raises(ValueError, match="axis_name is 'time'"):
        call(p, x, axis_name="time")
    with pytest.raises(ValueError, match=r"cannot run gated_delta_net.*x is float32"):
        gated_delta_net(p, x, implementation="mosaic")
