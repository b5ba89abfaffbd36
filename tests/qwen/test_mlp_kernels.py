"""The dense MLP of `loss` on its kernels and on the projections, against `feed_forward` in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import qwen
from jaxkern._common import device
from jaxkern.qwen import layers
from tests.helpers import assert_close, limit, on_gpu, upcast
from tests.qwen import cases
from tests.weights.cases import force_dense_products

CONFIG = qwen.Config.from_dict(cases.KERNEL_SIZES)


def check(implementation, rows, hidden, inner):
    rng = np.random.default_rng(0)
    normal = lambda *shape, scale=1.0: jnp.asarray(rng.normal(size=shape) * scale, jnp.bfloat16)
    gate, up = normal(2, inner, hidden, scale=hidden**-0.5)
    w = qwen.MLP(gate_proj=gate, up_proj=up, down_proj=normal(hidden, inner, scale=inner**-0.5))
    layer, (x, dy) = qwen.Layer(mixer=None, mlp_norm=upcast(normal(hidden)), mlp=w), normal(2, 1, rows, hidden)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(f, implementation, layer, x, dy):
        y, pull_back = jax.vjp(lambda layer, x: f(CONFIG, layer, x, implementation), layer, x)
        return y, *jax.tree.leaves(pull_back(dy))

    got = run(layers.feed_forward_for_gradients, implementation, layer, x, dy)
    assert_close(got, run(layers.feed_forward, "xla", *upcast((layer, x, dy))), limit(jnp.bfloat16))


def test_on_the_projections():
    check("xla", 24, 64, 96)


@pytest.mark.parametrize(
    ("rows", "hidden", "inner", "adds"),
    [cases.slow(130, 72, 264, True), on_gpu(8192, 1024, 3584, True), on_gpu(5001, 200, 2056, False)],
)
def test_on_the_kernels(kernels, monkeypatch, rows, hidden, inner, adds):
    launched = force_dense_products(monkeypatch, adds)
    if rows < 1000:
        monkeypatch.setattr(device, "sm_count", lambda: 2)
    check("mosaic", rows, hidden, inner)
    assert set(launched) == {"gated_product", "gated_gradients", *["added_product"] * adds}
