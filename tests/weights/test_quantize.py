import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight
from jaxkern._weights import weight
from tests import offline
from tests.helpers import assert_same_bits, on_gpu
from tests.weights.cases import normal

# Rounding to steps of s errs by s/√12. On normal values, the steps that span each format's groups give a little less.
ERRORS = {"FP8": 0.028, "INT4": 0.108, "Q3_K": 0.17, "Q4_K": 0.083, "Q5_K": 0.041, "Q6_K": 0.02, "Q8_0": 0.0057}


@pytest.mark.parametrize("format", ["FP8", "INT4", "Q8_0", "Q4_K", "Q6_K", on_gpu("Q3_K"), on_gpu("Q5_K")])
def test_errs_as_little_as_the_codes_allow(format):
    dense = normal(0, 2, 20, 500 if format in ("FP8", "INT4") else 512, scale=0.02)
    dense[0, 3], dense[1, 5, 9] = 0, np.nan
    w = QuantizedWeight.quantize(dense, format)
    got, want = np.array(w.dequantize()), dense.astype(np.float32)
    assert (w.shape, w.format) == (dense.shape, format)
    assert np.isnan(got[1, 5, 9]) and not got[0, 3].any()
    got[1, 5] = want[1, 5] = 0
    assert np.linalg.norm(got - want) < ERRORS[format] * np.linalg.norm(want)


def test_groups_of_one_sign():
    dense = np.abs(normal(0, 2, 20, 512, scale=0.02)) * np.array([1, -1], jnp.bfloat16)[:, None, None]
    got, want = QuantizedWeight.quantize(dense, "Q4_K").dequantize(), dense.astype(np.float32)
    assert np.linalg.norm(got - want) < ERRORS["Q4_K"] * np.linalg.norm(want)


def test_runs_of_tiles_change_no_bit(monkeypatch):
    dense = normal(0, 5, 9, 32)
    whole = QuantizedWeight.quantize(dense, "Q8_0")
    monkeypatch.setattr(weight, "_QUANTIZED_AT_ONCE", 2 * 16 * 32)
    assert_same_bits(QuantizedWeight.quantize(dense.astype(np.float32), "Q8_0"), whole)  # A new dtype is traced anew.


@pytest.mark.offline
def test_a_stack_of_experts_takes_bounded_memory():
    program = offline.compile(lambda x: QuantizedWeight.quantize(x, "FP8"), offline.array(256, 2048, 2048))
    assert program.temp_bytes < 2**27
