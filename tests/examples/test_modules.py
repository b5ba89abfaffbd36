"""The manual's Flax NNX and Equinox modules. Each is skipped without its library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests.helpers import assert_close, limit, run_example

HIDDEN = 64


def loss(layer):
    out, _ = layer(np.random.default_rng(0).standard_normal((1, 8, HIDDEN)).astype(jnp.bfloat16))
    return jnp.sum(out.astype(jnp.float32) ** 2)


def assert_gradients_of_the_function(got, params):
    want = jax.jit(jax.grad(lambda params: loss(lambda x: jaxkern.gated_delta_net(params, x))))(params)
    assert all(np.any(x) for x in jax.tree.leaves(want))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), limit("bfloat16"))


def test_flax_finds_every_parameter():
    nnx = pytest.importorskip("flax.nnx")
    layer = run_example("docs/examples.md", 0)["DeltaNet"](HIDDEN, nnx.Rngs(0))
    assert_gradients_of_the_function(nnx.jit(nnx.grad(loss))(layer), layer.params.get_value())


def test_equinox_finds_every_parameter():
    eqx = pytest.importorskip("equinox")
    layer = run_example("docs/examples.md", 1)["DeltaNet"](HIDDEN, jax.random.key(0))
    assert_gradients_of_the_function(eqx.filter_jit(eqx.filter_grad(loss))(layer), layer.params)


def test_a_linen_layer_passes_its_mask_on():
    linen = pytest.importorskip("flax.linen")
    x, real = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32), np.arange(6) < np.array([[6], [4]])
    mask, theirs = linen.make_attention_mask(np.ones((2, 6)), real), linen.MultiHeadDotProductAttention(2)
    ours = theirs.clone(attention_fn=functools.partial(jaxkern.attention, causal=False, implementation="xla"))
    params = theirs.init(jax.random.key(0), x)
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(layer.apply)(params, x, mask=mask) for layer in (ours, theirs)), limit("float32"))


@pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")  # Flax computes in float32.
def test_an_nnx_layer_takes_the_manuals_attention():
    nnx = pytest.importorskip("flax.nnx")
    x, options = np.random.default_rng(0).standard_normal((1, 6, 8), np.float32), {"decode": False, "is_causal": True}
    ours = {"attention_fn": run_example("docs/attention.md", 1)["flax_attention"]}
    layer = lambda **settings: nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **settings)
    with jax.default_matmul_precision("highest"):
        assert_close(layer(**ours)(x, **options), layer()(x, **options), limit("float32"))
    with pytest.raises(ValueError, match="no dropout"):
        layer(dropout_rate=0.1, deterministic=False, **ours)(x, **options)
