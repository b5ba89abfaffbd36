"""`logits` and `loss`."""

import dataclasses
import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import qwen
from tests.helpers import assert_close, on_hopper, run_example
from tests.qwen import cases

pytestmark = cases.float32


@pytest.mark.parametrize("name", cases.NAMES)
def test_logits_match_transformers(name):
    want = cases.expected(name)
    assert_close(cases.logits(cases.model(name), want["tokens"]), want["logits"], 1e-4)


@pytest.mark.parametrize("name", [cases.slow("qwen3_5"), "qwen3_next"])
def test_gradients_match_transformers(name):
    want = cases.expected(name)
    cases.assert_as_transformers(name, *cases.loss_and_gradients(cases.model(name), want["tokens"], want["targets"]))


@pytest.mark.parametrize("name", ["qwen35.gguf", cases.slow("qwen35moe.gguf"), cases.slow("qwen3next.gguf")])
def test_logits_match_llama_cpp(name):
    model, want = cases.model(name), cases.expected(name)
    got = np.asarray(cases.logits(model, want["tokens"]))
    assert_close(got, want["exact"], 1e-4)
    # llama.cpp's own products round the activations to 8 bits, which can also change a token's experts.
    errors = np.linalg.norm(got - want["logits"], axis=-1) / np.linalg.norm(got, axis=-1)
    assert np.median(errors) < 0.04
    assert cases.dense_matrices(model) <= cases.SMALL_MATRICES


@pytest.mark.slow
def test_the_gradients_of_packed_documents_match_transformers_on_each_alone():
    """The same program also recomputes its layers, and meets an id that is used twice and padding with wild tokens."""
    model, want = cases.model("qwen3_5_moe"), cases.expected("qwen3_5_moe")
    pack = lambda x, fill: np.concatenate([np.full(2, fill), x[0], np.full(3, fill), x[1]])[None]
    ids = pack(np.full((2, 70), 7), -1)
    got = cases.loss_and_gradients(
        model, pack(want["tokens"], 999), pack(want["targets"], 5), segment_ids=ids, recompute=True
    )
    cases.assert_as_transformers("qwen3_5_moe", *got)


def test_positions_restart_and_padding_gives_zeros():
    """Rotation is relative, so the logits alone would not show whether positions restart."""
    model, want = cases.model("qwen3_5"), cases.expected("qwen3_5")
    tokens, ids = np.zeros((2, 1, 16), np.int32)
    tokens[0, :5] = tokens[0, 8:13] = want["tokens"][0, :5]
    ids[0, 8:13], ids[0, 13:] = 1, -1
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        rope = jaxkern.qk_norm_rope
        patch.setattr("jaxkern.qk_norm_rope", lambda *args, **kw: seen.append(args[2]) or rope(*args, **kw))
        got, positions = jax.jit(lambda *args: (qwen.logits(*args, segment_ids=jnp.asarray(ids)), seen[0]))(
            model, tokens
        )
    np.testing.assert_array_equal(positions[0, :13], [*range(8), *range(5)])
    assert_close(got[0, 8:13], want["logits"][0, :5], 1e-4)
    assert not np.any(got[0, 13:])


def test_targets_that_do_not_count_or_do_not_exist():
    model, want = cases.model("qwen3_next"), cases.expected("qwen3_next")
    loss, gradients = cases.loss_and_gradients(model, want["tokens"], np.full_like(want["targets"], -1))
    assert loss == 0 and not any(map(np.any, jax.device_get(jax.tree.leaves(gradients))))
    assert cases.loss_and_gradients(model, want["tokens"], np.full_like(want["targets"], 48))[0] == np.inf


@pytest.mark.slow
def test_the_heads_gradient_in_bfloat16():
    model = qwen.init(jax.random.key(0), cases.KERNEL_SIZES | {"model_type": "qwen3_5", "intermediate_size": 64})
    tokens = np.random.default_rng(0).integers(512, size=(2, 24))
    gradient = lambda model: cases.loss_and_gradients(model, tokens, tokens[::-1])[1].head
    assert_close(gradient(model), gradient(dataclasses.replace(model, dtype="float32")), 0.03)


def test_the_manuals_example():
    pick = lambda names: (names["logits"], names["model"], names["gradients"])
    logits, model, gradients = jax.eval_shape(lambda: pick(run_example("docs/qwen.md")))
    assert (logits.shape, logits.dtype) == ((2, 64, 512), jnp.float32)
    assert jax.tree.leaves(gradients) == jax.tree.leaves(model)


def largest_array(jaxpr):
    own = [v.aval.size for equation in jaxpr.eqns for v in equation.outvars]
    return max([*own, *map(largest_array, jax.extend.core.subjaxprs(jaxpr))], default=0)


def test_neither_pass_holds_all_the_logits():
    model = jax.eval_shape(lambda: qwen.init(jax.random.key(0), cases.config("qwen3_5") | {"vocab_size": 2**17}))
    tokens = jax.ShapeDtypeStruct((1, 4096), jnp.int32)
    traced = jax.make_jaxpr(jax.value_and_grad(qwen.loss))(model, tokens, tokens)
    pieces = 4 if on_hopper() else 8  # The kernel's logits take half the bytes.
    assert largest_array(traced.jaxpr) == 4096 * 2**17 // pieces


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": {}}, TypeError, "model is {}; it should be a Model"),
        ({"tokens": np.zeros((1, 4))}, TypeError, "tokens has dtype float64"),
        ({"targets": np.zeros((1, 3), int)}, ValueError, "targets has shape .* T = 4"),
        ({"segment_ids": np.zeros((2, 4), int)}, ValueError, "segment_ids has shape"),
        ({"recompute": "yes"}, TypeError, "recompute is 'yes'"),
        ({"implementation": "cuda"}, ValueError, "implementation is 'cuda'"),
    ],
)
def test_bad_input(change, error, message):
    args = {"model": cases.model("qwen3_5"), "tokens": np.zeros((1, 4), int), "targets": np.zeros((1, 4), int)}
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(qwen.loss, **args | change))
