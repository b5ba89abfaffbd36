"""A traced `scale`."""

import functools

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from tests.delta_rule.cases import forward, ids, inputs
from tests.delta_rule.test_ragged import exact, offsets
from tests.helpers import MOSAIC, assert_close, limit, upcast


@functools.partial(jax.jit, static_argnames=("implementation", "normalize_qk", "config"))
def call(x, scale, **options):
    return jaxkern.gated_delta_rule(*x, scale=scale, **options)


def test_its_gradient():
    x = inputs((1, 6), sizes=(4, 4), dtype="float32")
    unscaled = forward(x, implementation="reference", scale=1.0)[0].sum()
    got = jax.value_and_grad(lambda scale: call(x, scale, implementation="xla")[0].sum())(3.0)
    assert_close(got, (3 * unscaled, unscaled), limit("float32"))


@pytest.mark.parametrize(("q", "v", "scale"), [(60, 600, 128**-0.5), (6000, 600, -1e-3), (50000, 0.01, 1.0)])
def test_float16_keeps_the_range_of_a_static_one(implementation, q, v, scale):
    """Neither q nor the output has room for a factor that is applied apart."""
    x = inputs((1, 6), dtype="float16")
    x = x._replace(q=x.q * np.float16(q), v=x.v * v, state=x.state * v)
    want = forward(x, implementation="reference", scale=scale)
    assert_close(call(x, scale, implementation=implementation), want, limit("float16"))


def check_gradients(implementation, x, scale, config=None):
    """Under loss scaling: the cotangent of the output is near the top of float16's range."""
    x, dout = x._replace(v=x.v / 64, state=x.state / 64), np.sign(x.v) * np.float16(8192)

    def pull_back(implementation, x, scale):
        if implementation == "reference":
            f = lambda x: forward(x, implementation="reference", scale=scale, normalize_qk=True)[0]
        else:
            f = lambda x: call(x, scale, normalize_qk=True, implementation=implementation, config=config)[0]
        out, vjp = jax.vjp(f, x)
        return out, vjp(dout.astype(out.dtype))

    want = pull_back("reference", upcast(x), scale)
    assert_close(pull_back(implementation, x, scale), want, limit("float16", gradient=True))


@pytest.mark.sweep
def test_float16_gradients(implementation):
    check_gradients(implementation, inputs((1, 8), dtype="float16", unit=False), 1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [MOSAIC], indirect=True)
@pytest.mark.parametrize(
    ("by_channel", "config"), [(False, DeltaRuleConfig(v_splits=1)), (True, None)], ids=["fused", "by_channel"]
)
def test_the_other_kernels(implementation, by_channel, config):
    check_gradients(implementation, inputs((1, 8), dtype="float16", unit=False, by_channel=by_channel), -0.5, config)


@pytest.mark.sweep
def test_vmap_over_scales_in_a_pool(implementation):
    x, indices, scales = inputs((3,), sizes=(64, 64), slots=3), (offsets([2, 1]), np.array([2, 0])), [0.5, 0.0]
    f = lambda scale: jaxkern.ragged_gated_delta_rule(*x, *indices, scale=scale, implementation=implementation)
    got = jax.jit(jax.vmap(f))(np.float32(scales))
    for n, scale in enumerate(scales):
        assert_close([a[n] for a in got], list(exact(*upcast(x), *indices, scale=scale)), limit("bfloat16"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_padding_does_not_reach_the_gradient_of_a_scale_of_zero(dtype):
    x, segment_ids = inputs((1, 6), sizes=(4, 4), dtype=dtype), ids((0, 4), (-1, 2))
    f = lambda scale: call(x, scale, segment_ids=segment_ids, implementation="xla")[0]
    (got,) = jax.vjp(f, 0.0)[1](np.where(segment_ids[..., None, None] < 0, np.nan, x.v))
    want = (forward(x, segment_ids, implementation="reference", scale=1.0)[0] * x.v).sum()
    assert_close(got, want, limit(dtype, gradient=True))
