"""Values that random inputs with fast decay would hide. All share one shape, and so one compilation."""

import numpy as np
import pytest

from tests.delta_rule.cases import TOKENS, check, inputs, with_gradients
from tests.helpers import KERNELS, assert_close, assert_same_bits, enable, error_ratio, limit, upcast


@pytest.fixture(params=["float32", "bfloat16", *KERNELS, pytest.param("triton float32", marks=pytest.mark.triton)])
def form(request):
    """An implementation and a dtype: the kernels, and the forms that take float32 under both error limits."""
    if request.param == "triton float32":
        request.getfixturevalue("triton_on_hopper")
        return "triton", "float32"
    if request.param in ("float32", "bfloat16"):
        return "xla", request.param
    return enable(request, request.param), "bfloat16"


def equal_keys(dtype, beta):
    x = inputs(dtype=dtype)
    x.k[:], x.g[:], x.beta[:] = x.k[:, :1], 0, beta
    return x


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.9, 1.0])
def test_equal_keys(form, beta):
    """The chunk's triangular system is at its densest, and its terms cancel."""
    implementation, dtype = form
    check(implementation, equal_keys(dtype, beta), limits=(3e-2, 6e-2) if dtype == "bfloat16" else None)


@pytest.mark.slow
@pytest.mark.parametrize(("beta", "bfloat16_products"), [(1.5, 0.05), (1.9, 0.29)])
def test_equal_keys_that_overshoot(form, beta, bfloat16_products):
    implementation, dtype = form
    x = equal_keys(dtype, beta)
    results, gradients = with_gradients(x, implementation=implementation)
    want, _ = with_gradients(x, implementation="reference")
    print(f"errors of out and state: {list(map(error_ratio, results, want))}")  # For the manual; `-rP` shows it.
    assert_close(results, want, bfloat16_products if dtype == "bfloat16" else limit(dtype))
    assert all(np.isfinite(gradient).all() for gradient in upcast(gradients))


def test_keys_that_are_not_normalised(form):
    """Without the decay, the inverse of this system would overflow."""
    implementation, dtype = form
    x = inputs(dtype=dtype, unit=False)
    x.g[:] = -5
    check(implementation, x, strong_decay=True)


def test_a_chunk_that_decays_past_float32(form):
    implementation, dtype = form
    x = inputs(dtype=dtype)
    x.g[:] = -30
    check(implementation, x, strong_decay=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "g"),
    [([37], -np.inf), ([0, 63, 64, 65, TOKENS - 1], -np.inf), ([3, 70], [-1e30, -3e5]), ([3, 70], [-200, -90])],
    ids=["inside", "at_edges", "huge", "large"],
)
def test_wipes_among_slow_decay(form, where, g):
    """One large g must not cost the small ones after it their digits."""
    implementation, dtype = form
    x = inputs(dtype=dtype, decay=256)
    x.g[0, where, 0] = g
    check(implementation, x)


def test_a_log_decay_a_little_above_zero_is_not_clipped(form):
    implementation, dtype = form
    x = inputs(dtype=dtype)
    x.g[:] = 0.01
    check(implementation, x)


def test_beta_at_its_bounds(form):
    implementation, dtype = form
    x = inputs(dtype=dtype, decay=256)
    x.beta[:] = 2 * (x.beta > 0.5)
    check(implementation, x)


@pytest.mark.slow
def test_small_and_large_values_keep_their_precision(form):
    """The rule is linear in v and the state together, far outside float16's range."""
    implementation, dtype = form
    x = inputs(dtype=dtype)
    for factor in (2.0**-30, 2.0**24):
        check(implementation, x._replace(v=(x.v * factor).astype(x.v.dtype), state=x.state * factor))


@pytest.mark.slow
def test_no_token_sees_a_later_one(implementation):
    x, other = inputs(), inputs(seed=1)
    (before, _), _ = with_gradients(x, implementation=implementation)
    for mine, theirs in zip(x[:5], other[:5], strict=True):
        mine[:, 90:] = theirs[:, 90:]
    (after, _), _ = with_gradients(x, implementation=implementation)
    assert_same_bits(after[:, :64], before[:, :64])
    assert_close(after[:, 64:90], before[:, 64:90], 2**-8)  # Within a chunk, at most a rounding may move.
