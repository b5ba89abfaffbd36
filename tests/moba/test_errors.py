"""Bad arguments, empty ones, and calls that the kernels cannot take."""

import jax
import numpy as np
import pytest

import jaxkern


def zeros(*shape, dtype="bfloat16"):
    return np.zeros(shape, jax.numpy.dtype(dtype))


def call(f=jaxkern.moba_attention, dim=64, dtype="bfloat16", **changes):
    q, k = zeros(2, 9, 4, dim, dtype=dtype), zeros(2, 4000, 2, dim)
    options = {} if f is jaxkern.attention else {"block_size": 64, "top_k": 2}
    return jax.eval_shape(lambda: f(**{"q": q, "k": k, "v": k} | options | changes))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": zeros(2, 9, 3, 64)}, ValueError, "q has 3 heads"),
        ({"q": zeros(2, 4001, 4, 64)}, ValueError, "q has 4001 tokens"),
        ({"v": zeros(2, 4000, 2, 32)}, ValueError, "v has shape"),
        ({"v": None}, TypeError, "v is NoneType"),
        ({"k": zeros(2, 4000, 2, 64, dtype="int8")}, TypeError, "k has dtype int8"),
        ({"segment_ids": zeros(2, 9, dtype="int32")}, ValueError, "segment_ids has shape"),
        ({"kv_lens": zeros(2)}, TypeError, "kv_lens has dtype"),
        ({"blocks": zeros(2, 9, 4, 3, dtype="int32")}, ValueError, "blocks has shape"),
        ({"block_size": 0}, ValueError, "block_size is 0"),
        ({"top_k": 1.5}, TypeError, "top_k is 1.5"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"config": {}}, TypeError, "config is"),
        ({"f": jaxkern.attention, "window": 0}, ValueError, "window is 0"),
        ({"f": jaxkern.attention, "causal": 1}, TypeError, "causal is 1"),
        ({"deterministic": 1}, TypeError, "deterministic is 1"),
        ({"f": jaxkern.attention, "soft_cap": 0}, ValueError, "soft_cap is 0"),
        ({"f": jaxkern.attention, "sinks": zeros(2)}, ValueError, "sinks has shape"),
        ({"f": jaxkern.attention, "v": zeros(2, 4000, 2, 0)}, ValueError, "v has shape"),
        ({"f": jaxkern.attention, "q": zeros(2, 4001, 4, 64)}, ValueError, "4000 in causal attention"),
        (
            {
                "f": jaxkern.attention,
                "q": zeros(2, 4001, 4, 64),
                "causal": False,
                "segment_ids": zeros(2, 4000, dtype="int32"),
            },
            ValueError,
            "4000 with segment_ids",
        ),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        call(**changes)


def test_a_bad_config_is_named():
    with pytest.raises(ValueError, match="run_length is 0"):
        jaxkern.MobaConfig(run_length=0)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"block_size": 15}, "block_size is 15"),
        ({"block_size": 32, "top_k": 65}, "picks 65 blocks"),
        ({"dim": 264}, "head size is 264"),
        ({"dtype": "float32"}, "q is float32"),
        ({"f": jaxkern.attention, "dim": 512}, "head size is 512"),
    ],
)
def test_the_kernels_say_what_they_cannot_take(kernels, changes, reason):
    with pytest.raises(ValueError, match=reason):
        call(implementation="mosaic", **changes)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 200, 200), (1, 0, 200), (1, 0, 0)])
def test_empty_inputs_give_empty_results(implementation, batch, queries, keys):
    q, k, options = zeros(batch, queries, 2, 64), zeros(batch, keys, 1, 64), {"block_size": 64, "top_k": 1}
    assert jaxkern.attention(q, k, k, implementation=implementation).shape == q.shape
    assert jaxkern.moba_attention(q, k, k, implementation=implementation, **options).shape == q.shape
    assert jaxkern.moba_select(q, k, implementation=implementation, **options).shape == (*q.shape[:3], 1)
    assert jaxkern.moba_weights(q, k, **options).shape == (*q.shape[:3], keys)


def test_queries_without_any_keys_have_only_their_sinks():
    q, k, v, sinks = zeros(1, 3, 2, 8), zeros(1, 0, 1, 8), zeros(1, 0, 1, 5), np.float32([1, 2])
    out, lse = jaxkern.attention(q, k, v, causal=False, sinks=sinks, return_lse=True)
    np.testing.assert_array_equal(out, zeros(1, 3, 2, 5))
    np.testing.assert_array_equal(lse, np.tile(sinks, (1, 3, 1)))


def test_an_empty_selection_leaves_the_own_block():
    q = np.ones((1, 6, 1, 4), np.float32)
    options = {"blocks": np.zeros((1, 6, 1, 0), int), "return_lse": True, "implementation": "xla"}
    _, lse = jaxkern.moba_attention(q * 0, q, q, block_size=4, top_k=None, **options)
    np.testing.assert_allclose(np.exp(lse).ravel(), [1, 2, 3, 4, 1, 2], rtol=1e-6)
