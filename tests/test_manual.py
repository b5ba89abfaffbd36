"""The manual's examples and its translations from other libraries. Sphinx runs the docstrings' examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests.helpers import assert_close, assert_same_bits, limit, run_example

pytestmark = pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")  # float32 takes the XLA form on a GPU too.


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.slow
def test_the_examples_of_dense_attention_run():
    names = run_example("docs/attention.md")
    assert_close(names["local"][:, :64], names["out"][:, :64], limit("bfloat16"))
    assert_close(names["packed"][:, :100], names["out"][:, :100], limit("bfloat16"))


@pytest.mark.slow
def test_the_examples_of_the_delta_rule_run():
    names = run_example("docs/delta-rule.md", 0, 1, 2)
    assert np.flatnonzero(np.any(np.asarray(names["pool"]), (1, 2, 3))).tolist() == [2, 5]


@pytest.mark.slow
def test_the_examples_of_the_block_run():
    names = run_example("docs/block.md", 0, 1, 2)
    assert np.flatnonzero(np.any(np.asarray(names["pool"].delta), (1, 2, 3))).tolist() == [2, 5]


@pytest.mark.slow
def test_the_example_of_rope_runs():
    q = run_example("docs/rope.md")["q"]
    assert (q[..., 64:] == 1).all() and (q[:, 0] == 1).all() and (q[:, 1:, :, 0] != 1).all()


@pytest.mark.slow
def test_the_example_of_serving_a_model_traces():
    assert jax.eval_shape(lambda: run_example("docs/qwen.md", 0, 1)["logits"]).shape == (2, 512)


def test_windows_and_lengths_translate_from_jax():
    (q, k, v), n = normal(3, 2, 9, 2, 4), np.array([9, 5])
    options = {"local_window_size": (2, 0), "query_seq_lengths": n, "key_value_seq_lengths": n}
    with jax.default_matmul_precision("highest"):
        want = jax.jit(lambda: jax.nn.dot_product_attention(q, k, v, **options))()
    got = jaxkern.attention(q, k, v, window=3, segment_ids=np.where(np.arange(9) < n[:, None], 0, -1))
    assert_close(got, want, limit("float32"))


def test_the_translation_of_flashinfers_mtp_leaves_the_state_as_it_was():
    (q, k, v), beta, pool = normal(3, 3, 1, 4), np.full((3, 1), 0.5, np.float32), normal(2, 1, 4, 4)
    out, after = jaxkern.ragged_gated_delta_rule(
        q, k, v, -beta, beta, pool, np.array([0, 3]), np.array([1]), read_slots=np.array([0]), max_seqlen=3
    )
    assert_same_bits(after[0], jnp.asarray(pool[0]))
    assert_close((out, after[1]), jaxkern.gated_delta_rule(q, k, v, -beta, beta, pool[0]), limit("float32"))
