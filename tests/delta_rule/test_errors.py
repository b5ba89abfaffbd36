"""Bad input raises at trace time, and names the argument."""

import jax
import numpy as np
import pytest

import jaxkern
from tests.delta_rule.cases import inputs

X = inputs((2, 5), (2, 4), (8, 16))
R = inputs((5,), (2, 4), (8, 16), slots=3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": X.q[0, 0]}, ValueError, r"q has shape \(2, 8\); it should be \[\*B, T, Hk, K\]"),
        ({"k": X.k[..., :4]}, ValueError, "k has shape .* with K = 8, as in q"),
        ({"v": X.v[:1]}, ValueError, r"v has shape .* with \*B = \(2,\), as in q"),
        ({"v": X.v[:, :, :3]}, ValueError, "v has 3 heads; that should be a multiple of the 2"),
        ({"q": X.q[:, :, :0], "k": X.k[:, :, :0]}, ValueError, "q has shape .* at least one head"),
        ({"g": X.g[..., None]}, ValueError, "g has shape .* with K = 8"),
        ({"g": X.g[..., 0]}, ValueError, "g has shape"),
        ({"beta": X.beta[..., :2]}, ValueError, "beta has shape .* with Hv = 4, as in v"),
        ({"state": X.state.swapaxes(-1, -2)}, ValueError, "state has shape .* with K = 8"),
        ({"segment_ids": np.zeros(5, int)}, ValueError, "segment_ids has shape"),
        ({"segment_ids": np.zeros((2, 5))}, TypeError, "segment_ids has dtype float64"),
        ({"segment_ids": np.zeros((2, 5), bool)}, TypeError, "segment_ids has dtype bool"),
        ({"q": X.q.astype("int32")}, TypeError, "q has dtype int32"),
        ({"v": X.v.astype("float32")}, TypeError, "v has dtype float32; it should be bfloat16"),
        ({"g": None}, TypeError, "g is NoneType"),
        ({"beta": 1.0}, TypeError, "beta is float"),
        ({"scale": float("inf")}, ValueError, "scale is inf"),
        ({"scale": np.ones(4)}, TypeError, r"scale is an array of shape \(4,\)"),
        ({"normalize_qk": "yes"}, TypeError, "normalize_qk is 'yes'"),
        ({"config": {"form": "chunked"}}, TypeError, "config is .* DeltaRuleConfig"),
        ({"implementation": "pallas"}, ValueError, "implementation is 'pallas'"),
    ],
)
def test_dense(change, error, message):
    with pytest.raises(error, match=message):
        jaxkern.gated_delta_rule(**X._asdict() | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": R.q[None]}, ValueError, r"q has shape .* \[N, Hk, K\]"),
        ({"pool": R.state[0]}, ValueError, "pool has shape"),
        ({"pool": R.state.astype("int8")}, TypeError, "pool has dtype int8; it should be float32 or bfloat16 or"),
        ({"cu_seqlens": np.arange(2)}, ValueError, "cu_seqlens has shape .* one longer than slots"),
        ({"cu_seqlens": np.arange(3.0)}, TypeError, "cu_seqlens has dtype float64"),
        ({"slots": [0, 1]}, TypeError, "slots is list"),
        ({"read_slots": np.arange(3)}, ValueError, "read_slots has shape .* with S = 2, as in slots"),
        ({"save_slots": np.arange(2)}, ValueError, "save_slots has shape .* with N = 5"),
        ({"max_seqlen": 0}, ValueError, "max_seqlen is 0"),
        ({"max_seqlen": 1.5}, TypeError, "max_seqlen is 1.5"),
    ],
)
def test_ragged(change, error, message):
    arguments = dict(
        zip(("q", "k", "v", "g", "beta", "pool"), R, strict=True), cu_seqlens=np.arange(3), slots=np.arange(2)
    )
    with pytest.raises(error, match=message):
        jaxkern.ragged_gated_delta_rule(**arguments | change)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (inputs(dtype="float32"), "q is float32"),
        (inputs(sizes=(320, 64)), "a key head has 320 channels"),
        (inputs(sizes=(64, 520)), "a value head has 520 channels"),
    ],
)
def test_the_kernels_say_what_they_cannot_take(kernels, x, reason):
    with pytest.raises(ValueError, match=f"'mosaic' cannot run gated_delta_rule: {reason}"):
        jaxkern.gated_delta_rule(*x, implementation="mosaic")
    with pytest.warns(jaxkern.FallbackWarning, match=reason):
        jax.eval_shape(lambda x: jaxkern.gated_delta_rule(*x), x)


@pytest.mark.parametrize("field", [{"form": "scan"}, {"v_splits": 3}, {"v_splits": True}, {"pieces": 0}], ids=str)
def test_config(field):
    with pytest.raises(ValueError, match=f"{next(iter(field))} is "):
        jaxkern.DeltaRuleConfig(**field)
