"""The kernel that prepares a few tokens for their experts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import qwen
from jaxkern.qwen import layers, mosaic_router
from tests import offline
from tests.helpers import assert_close, limit, on_gpu, upcast
from tests.qwen import cases

CONFIG = qwen.Config.from_dict(cases.KERNEL_SIZES)


@pytest.mark.parametrize(
    ("hidden", "experts", "k", "among_picks"),
    [(128, 40, 3, True), (384, 5, 5, False), on_gpu(2048, 256, 8, True), on_gpu(2048, 1000, 32, False)],
)
def test_it_picks_as_top_k_does(kernels, hidden, experts, k, among_picks):
    config = dataclasses.replace(CONFIG, num_experts=experts, num_experts_per_tok=k, norm_topk_prob=among_picks)
    rng = np.random.default_rng(0)
    x, norm = rng.standard_normal((3, hidden)).astype(jnp.bfloat16), rng.standard_normal(hidden, np.float32)
    scores = rng.integers(-4, 4, (3, experts)).astype(np.float32)  # With many ties.
    scores[1, 2:], scores[2] = -np.inf, rng.standard_normal(experts) * 3 - 500
    h, weights, picks = jax.jit(functools.partial(mosaic_router.route, config))(x, norm, scores)
    best, want = jax.lax.top_k(scores, k)
    np.testing.assert_array_equal(picks, want)
    odds = jax.nn.softmax(best) if among_picks else jnp.take_along_axis(jax.nn.softmax(scores), want, 1)
    np.testing.assert_allclose(weights, odds, rtol=1e-5)
    assert_close(h, layers.rms_norm(config, upcast(x), norm), limit(x.dtype))


def _layer():
    model = qwen.init(jax.random.key(0), CONFIG)
    return model.layers[0], jax.random.normal(jax.random.key(1), (2, CONFIG.hidden_size), jnp.bfloat16)


@pytest.mark.gpu
def test_a_layer_and_its_gradient():
    def run(implementation, layer, x):
        f = lambda x: layers.feed_forward(CONFIG, layer, x, implementation)
        return f(x), jax.vmap(f)(x[:, None]), jax.grad(lambda x: jnp.sum(f(x).astype(jnp.float32) ** 2))(x)

    layer, x = _layer()
    got, want = (jax.jit(functools.partial(run, how))(layer, x) for how in (None, "xla"))
    assert_close(got, upcast(want), limit(x.dtype, gradient=True))


@pytest.mark.offline
def test_a_layer_of_experts_takes_five_launches():
    f, args = lambda layer, x: layers.feed_forward(CONFIG, layer, x, None), jax.eval_shape(_layer)
    args = args[0], offline.array(1, CONFIG.hidden_size)
    program = offline.compile(f, *args)
    program.assert_clean()
    assert program.launches == 5
    gradient = jax.grad(lambda layer, x: f(layer, x).sum().astype(float), 1)
    assert "qwen's router" in str(jaxkern.explain(gradient, *args, device="H100"))
