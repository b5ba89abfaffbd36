"""Models whose attention layers run as MoBA."""

import dataclasses
import functools
import pickle

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import qwen
from reference import moba as reference
from tests.helpers import assert_close, run_example
from tests.qwen import cases

pytestmark = cases.float32
LENGTH = 30


@functools.cache
def model():
    return qwen.with_moba(cases.model("qwen3_5"), block_size=4, top_k=2)


@functools.cache
def tokens_and_logits():
    tokens = cases.expected("qwen3_5")["tokens"][:, :LENGTH]
    return tokens, np.asarray(cases.logits(model(), tokens))


def test_logits_are_those_of_the_definition(monkeypatch):
    (tokens, got), dense = tokens_and_logits(), cases.expected("qwen3_5")["logits"][:, :LENGTH]
    assert_close(got[:, :12], dense[:, :12], 1e-4)  # Up to here every earlier block is picked.
    assert np.linalg.norm(got - dense) > 0.01 * np.linalg.norm(dense)

    def definition(q, k, v, **_):
        return reference.moba_attention(q, k, v, reference.moba_select(q, k, top_k=2, block_size=4), block_size=4)[0]

    monkeypatch.setattr(jaxkern, "attention", definition)
    assert_close(got, jax.jit(lambda *args: qwen.logits(*args))(cases.model("qwen3_5"), tokens), 1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_any_mix_of_prefill_and_decode_agrees_with_logits(seed):
    (tokens, want), rng, done = tokens_and_logits(), np.random.default_rng(seed), np.zeros(2, int)
    state, table = qwen.State.create(model(), 2, 32, 2, k_format="fp32"), rng.permutation(32).reshape(2, 16)
    assert all(pool.key_means is not None for pool in state.layers if isinstance(pool, jaxkern.PagedKVCache))
    state = jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), state)
    while done.min() < LENGTH:
        counts = np.minimum(rng.choice([0, 1, 1, 3, 8], 2), LENGTH - done)
        runs = [row[start : start + count] for row, start, count in zip(tokens, done, counts, strict=True)]
        done += counts
        indices = np.cumsum([0, *counts]), np.arange(2), table, done.copy()
        got, state = jax.jit(qwen.step)(model(), state, np.concatenate([*runs, np.zeros(16, int)])[:16], *indices)
        assert_close(got, want[[0, 1], done - 1] * (counts > 0)[:, None], 1e-4, floor=1e-6)


@pytest.mark.slow
def test_generate_follows_logits():
    prompts = tokens_and_logits()[0][:, : LENGTH - 6]
    new = np.array(qwen.generate(model(), prompts, max_tokens=6, chunk_size=16, stop_tokens=[]))
    scores = cases.logits(model(), np.concatenate([prompts, new], 1))
    np.testing.assert_array_equal(new, scores[:, -7:-1].argmax(-1))


@pytest.mark.slow
def test_the_loss_of_packed_documents_follows_logits():
    tokens, scores = tokens_and_logits()
    want = -np.take_along_axis(np.asarray(jax.nn.log_softmax(scores)), tokens[..., None], -1).mean()
    packed, ids = tokens.reshape(1, -1), np.repeat([[0, 1]], LENGTH, 1)
    loss, gradients = cases.loss_and_gradients(model(), packed, packed, segment_ids=ids)
    assert_close(loss, want, 1e-5)
    assert all(np.isfinite(x).all() and x.any() for x in jax.device_get(jax.tree.leaves(gradients)))


def test_the_config_keeps_it(tmp_path):
    qwen.save(model(), tmp_path)
    dense = cases.model("qwen3_5").config
    assert qwen.load(tmp_path, dtype="float32").config == model().config != dense
    assert qwen.with_moba(model(), top_k=None).config == dense and not any("moba" in key for key in dense.to_dict())
    older = dataclasses.replace(dense)
    del vars(older)["moba_block_size"], vars(older)["moba_top_k"]
    assert pickle.loads(pickle.dumps(older)) == dense


def test_the_manuals_example():
    names = {}
    jax.eval_shape(lambda: names.update(run_example("docs/qwen.md", 0, 2)))
    assert names["sparse"].config.moba() == {"block_size": 128, "top_k": 7} and not names["dense"].config.moba()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: qwen.with_moba(model(), top_k=2), TypeError, "block_size is None"),
        (lambda: qwen.with_moba(model(), block_size=4, top_k=0), ValueError, "top_k is 0"),
        (lambda: qwen.State.create(model(), 1, 4), ValueError, "page_size is 64; it should divide .* 4"),
        (lambda: qwen.Config.from_dict(cases.config("qwen3_5") | {"moba_top_k": 2}), ValueError, "moba_block_size"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
