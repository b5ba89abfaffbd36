"""Bad arguments, and calls with nothing to do."""

import functools

import jax
import numpy as np
import pytest

import jaxkern
from tests.experts import cases
from tests.weights.cases import normal


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (1, lambda experts: experts.astype("float32"), TypeError, "experts has dtype float32"),
        (1, lambda experts: experts[1:], ValueError, r"experts has shape \(4, 2\).*as in x"),
        (2, lambda weights: weights[:, :1], ValueError, "weights has shape.*k = 2, as in experts"),
        (3, lambda w: w[0], ValueError, r"w_gate has shape.*\[E, inner, hidden\]"),
        (3, lambda w: w[:0], ValueError, "at least one expert"),
        (4, lambda w: w[1:], ValueError, "w_up has shape.*E = 4, as in w_gate"),
        (5, lambda w: w.mT, ValueError, r"w_down has shape.*\[E, hidden, inner\]"),
        (5, list, TypeError, "w_down is list; it should be a QuantizedWeight or an array"),
        (5, lambda w: jaxkern.LoraWeight(w, w[0], w), ValueError, r"w_down\.a has shape"),
    ],
)
def test_each_error_names_its_argument(position, change, error, message):
    args = jax.device_get(list(cases.layer(5, inner=128)))
    args[position] = change(args[position])
    with pytest.raises(error, match=message):
        jaxkern.routed_experts(*args)


def test_bad_groups_and_options():
    x, w = normal(0, 5, 64), normal(1, 3, 64, 64)
    with pytest.raises(ValueError, match=r"group_sizes has shape.*E = 3, as in w"):
        jaxkern.grouped_matmul(x, w, np.array([2, 3]))
    with pytest.raises(TypeError, match="it should be a ExpertsConfig"):
        jaxkern.grouped_matmul(x, w, np.array([2, 3, 0]), config={})
    with pytest.raises(ValueError, match="rows is 96; it should be 64, 128, 192 or None"):
        jaxkern.ExpertsConfig(rows=96)


def test_what_the_kernels_cannot_take(kernels):
    call = functools.partial(jaxkern.routed_experts, implementation="mosaic")
    with pytest.raises(ValueError, match=r"x is float32.*an expert is \[72, 64\], and the kernels need multiples"):
        call(*cases.layer(5, inner=72, dtype="float32"))
    with pytest.raises(ValueError, match="up to 1024 picks; there are 1026"):
        call(*cases.layer(513), config=jaxkern.ExpertsConfig(path="panels"))


def test_no_rows(implementation):
    x, _, _, w, *_ = args = cases.layer(0, inner=128)
    assert jax.eval_shape(functools.partial(jaxkern.routed_experts, implementation=implementation), *args).shape == (
        0,
        64,
    )
    assert jaxkern.grouped_matmul(x, w, np.arange(4), implementation=implementation).shape == (0, 128)
