"""`step`, `generate` and sampling."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxkern import qwen
from jaxkern.qwen import generation, layers
from tests.helpers import assert_close, assert_same_bits
from tests.qwen import cases

pytestmark = cases.float32
step = jax.jit(qwen.step)
TABLE = np.random.default_rng(0).permutation(15).reshape(3, 5)


def call(model, state, runs, slots, kv_lens):
    """Up to 48 tokens of three sequences, so that every call shares one program."""
    tokens, bounds = np.concatenate([*runs, np.full(48, 7)])[:48].astype(int), np.cumsum([0, *map(len, runs)])
    return step(model, state, tokens, bounds, np.array(slots), TABLE, np.array(kv_lens))


def used_state(model):
    state = qwen.State.create(model, 4, 15, 16, k_format="fp32")
    return jax.tree.map(lambda x: np.full(x.shape, np.nan, x.dtype), state)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_prefill_and_decode_matches_transformers(seed):
    model, want, rng = cases.model("qwen3_next"), cases.expected("qwen3_next"), np.random.default_rng(seed)
    state, rows, done = used_state(model), [0, 1, 0], np.zeros(3, int)
    while done.min() < 70:
        counts = np.minimum(rng.choice([0, 1, 1, 5, 16], 3), 70 - done)
        runs = [
            want["tokens"][row, start : start + count] for row, start, count in zip(rows, done, counts, strict=True)
        ]
        done += counts
        got, state = call(model, state, runs, [3, 0, 2], done)
        assert_close(got, want["logits"][rows, done - 1] * (counts > 0)[:, None], 1e-4, floor=1e-6)


def test_a_16_bit_pool_keeps_its_dtype_and_is_rounded_between_calls():
    model, want = cases.model("qwen3_next"), cases.expected("qwen3_next")
    state = qwen.State.create(model, 4, 15, 16, k_format="fp32", delta_dtype="float16")
    for start, end, tolerance in (0, 20, 1e-4), (20, 21, 2e-3):
        got, state = call(model, state, [want["tokens"][0, start:end], [], []], [3, 0, 2], [end, 0, 0])
        assert_close(got[0], want["logits"][0, end - 1], tolerance)
    assert state.layers[0].delta.dtype == np.float16


def test_a_skipped_sequence_writes_nothing():
    model = cases.model("qwen3_next")
    got, state = call(model, used_state(model), [[1, 2], [], [3]], [-1, 1, 4], [2, 0, 1])
    assert not np.any(got)
    assert_same_bits(state, used_state(model))


def test_another_models_state_is_refused():
    model = cases.model("qwen3_next")
    with pytest.raises(ValueError, match="state's layers are not those of the model"):
        call(model, qwen.State(used_state(model).layers[::-1]), [[1], [], []], [0, 1, 2], [1, 0, 0])


def generate(prompts, **options):
    return qwen.generate(
        cases.model("qwen3_5"), prompts, **{"max_tokens": 8, "chunk_size": 16, "steps_per_call": 3} | options
    )


@pytest.mark.slow
def test_generate_matches_transformers_and_compiles_once_for_all_lengths():
    want = cases.expected("qwen3_5")
    tokens, greedy = want["tokens"].tolist(), want["greedy"].tolist()
    assert generate([tokens[1][:3], tokens[0][:21]])[1] == greedy
    programs = generation._prefill._cache_size(), generation._decode._cache_size()
    for lengths in (1, 70), (16, 16), (33, 2):
        got = generate([row[:n] for row, n in zip(tokens, lengths, strict=True)], max_tokens=lengths[0] + 1)
        assert [row[0] for row in got] == want["logits"][[0, 1], np.array(lengths) - 1].argmax(-1).tolist()
        assert [len(row) for row in got] == [lengths[0] + 1] * 2
    assert (generation._prefill._cache_size(), generation._decode._cache_size()) == programs


def test_each_prompt_stops_at_its_own_end_of_text():
    prompts = [row[:21] for row in cases.expected("qwen3_5")["tokens"]]
    first, second = generate(prompts)
    stop = next(token for token in first[1:-1] if token not in second)
    assert generate(prompts, stop_tokens=[stop]) == [first[: first.index(stop) + 1], second]
    assert generate(prompts, stop_tokens=[first[0], second[0]]) == [first[:1], second[:1]]
    assert generate(prompts, max_tokens=0) == [[], []] and generate([]) == []


def test_the_configs_end_of_text_is_the_default(monkeypatch):
    model = cases.model("qwen3_5")
    monkeypatch.setattr(generation, "_prefill", lambda *_: (np.array([4]), None))
    monkeypatch.setattr(generation, "_decode", lambda *args: ((args[-2] + 1, None), args[-2][None] + 1))
    model = dataclasses.replace(model, config=dataclasses.replace(model.config, eos_token_id=(9, 6)))
    assert qwen.generate(model, [[1]], max_tokens=8, steps_per_call=1) == [[4, 5, 6]]


@pytest.mark.slow
def test_sampling_follows_its_key():
    draw = lambda seed, **more: generate(
        [[1, 2]] * 2, **{"temperature": 2.0, "top_p": 0.9} | more, key=jax.random.key(seed)
    )
    assert draw(0) == draw(0) != draw(1) and draw(0)[0] != draw(0)[1]
    assert draw(0, top_p=1e-6) == draw(1, temperature=1e-9) == generate([[1, 2]] * 2)


@pytest.mark.parametrize(
    ("temperature", "top_p", "weights"),
    [(0.5, None, [1, 25, 1, 9]), (1.0, 0.7, [0, 5, 0, 3]), (1.0, 0.4, [0, 1, 0, 0])],
)
def test_the_distribution_of_samples(temperature, top_p, weights):
    logits = np.tile(np.log([0.1, 0.5, 0.1, 0.3], dtype=np.float32), (20000, 1))
    drawn = jax.jit(generation.sample)(logits, jax.random.key(0), temperature, top_p)
    np.testing.assert_allclose(np.bincount(drawn, minlength=4) / 20000, np.divide(weights, sum(weights)), rtol=0.15)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], []], {}, ValueError, r"prompts\[1\] is empty"),
        ([[1, 48]], {}, ValueError, "has the id 48; the model's ids are 0 to 47"),
        ([1, 2], {}, TypeError, r"prompts\[0\] is int; it should be a list"),
        (["hello"], {}, TypeError, "is str; it should be a list of integer token ids"),
        ([[1]], {"temperature": 1.0}, ValueError, "needs a key"),
        ([[1]], {"temperature": -1.0}, ValueError, "temperature is -1.0"),
        ([[1]], {"top_p": 0}, ValueError, "top_p is 0"),
        ([[1]], {"max_tokens": -1}, ValueError, "max_tokens is -1"),
        ([[1]], {"delta_dtype": "int8"}, TypeError, "delta_dtype"),
        ([[1]], {"kv_format": "int3"}, ValueError, "k_format is 'int3'"),
    ],
)
def test_bad_input(prompts, options, error, message):
    with pytest.raises(error, match=message):
        generate(prompts, **options)


def test_a_few_tokens_pick_the_experts_that_top_k_does():
    scores = np.random.default_rng(0).integers(9, size=(2, 3, 40)).astype(np.float32)  # With many ties.
    scores[0, 0, 2:] = -np.inf
    for got, want in zip(jax.jit(layers._top_k, static_argnums=1)(scores, 8), jax.lax.top_k(scores, 8), strict=True):
        np.testing.assert_array_equal(got, want)
