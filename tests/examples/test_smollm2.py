"""The SmolLM2 example's model and scores, on small random weights."""

import argparse

import numpy as np
import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("tokenizers")

import jax

from examples import smollm2
from tests.helpers import assert_close

CONFIG = smollm2.Config(2, 4, 2, 64, 1e-5, 1e4, 0, 64)


def random_weights(rng):
    shapes = {"q": (64, 64), "k": (64, 32), "v": (64, 32), "o": (64, 64)}
    shapes |= {"gate": (64, 48), "up": (64, 48), "down": (48, 64)}
    layers = {f"{name}_proj": rng.normal(0, 1 / 8, (2, *shape)) for name, shape in shapes.items()}
    layers |= {f"{name}_layernorm": rng.uniform(0.5, 1.5, (2, 64)) for name in ("input", "post_attention")}
    return {"embedding": rng.normal(0, 0.3, (50, 64)), "norm": rng.uniform(0.5, 1.5, 64), "layers": layers}


def seen_by_moba(q, k, size, top_k):
    """`[heads, T, T]`, for complex `q` and `k`."""
    block = np.arange(len(k)) // size
    gates = np.einsum("thd,nhd->htn", q, k.reshape(-1, size, *k.shape[1:]).mean(1).conj()).real
    gates = np.where(np.arange(gates.shape[2]) < block[:, None], gates, -np.inf)
    return (np.argsort(np.argsort(-gates))[..., block] < top_k) | (block == block[:, None])


def without_a_cache(weights, tokens, moba=None):
    """The log probabilities of a Llama, in float64."""
    norm = lambda x, weight: x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5) * weight
    log_softmax = lambda x: x - np.logaddexp.reduce(x, -1, keepdims=True)
    turns = np.exp(1j * np.arange(len(tokens))[:, None, None] / 1e4 ** (np.arange(8) / 8))
    rope = lambda x: (x[..., :8] + 1j * x[..., 8:]) * turns
    x = weights["embedding"][tokens]
    for i in range(2):
        w = {name: stacked[i] for name, stacked in weights["layers"].items()}
        q, k, v = ((norm(x, w["input_layernorm"]) @ w[f"{name}_proj"]).reshape(len(x), -1, 16) for name in "qkv")
        logits = np.einsum("thd,shd->hts", rope(q), rope(k).repeat(2, 1).conj()).real / 4
        seen = np.tri(len(x), dtype=bool) & (not moba or seen_by_moba(rope(q), rope(k).repeat(2, 1), *moba))
        p = np.exp(log_softmax(np.where(seen, logits, -np.inf)))
        x = x + np.einsum("hts,shd->thd", p, v.repeat(2, 1)).reshape(x.shape) @ w["o_proj"]
        gate, up = (norm(x, w["post_attention_layernorm"]) @ w[f"{name}_proj"] for name in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["down_proj"]
    return log_softmax(norm(x, weights["norm"]) @ weights["embedding"].T)


@pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")  # float32, on a GPU.
def test_a_prefill_in_chunks_matches_the_model_without_a_cache(monkeypatch):
    monkeypatch.setattr(smollm2, "CHUNK", 12)
    rng = np.random.default_rng(0)
    weights, tokens = random_weights(rng), rng.integers(0, 50, 36)
    with jax.default_matmul_precision("highest"):
        size, chunks = smollm2.predict(CONFIG, weights, "fp32", tokens)
    assert size == 2 * 2 * 2 * 16 * 4  # Layers, K and V, heads, channels, bytes.
    assert_close(np.concatenate(chunks), without_a_cache(weights, tokens), 1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")
def test_so_does_one_with_moba(monkeypatch):
    monkeypatch.setattr(smollm2, "CHUNK", 40)
    rng, moba = np.random.default_rng(0), smollm2.Moba.parse("16x1")
    weights, tokens = random_weights(rng), rng.integers(0, 50, 80)
    with jax.default_matmul_precision("highest"):
        chunks = smollm2.predict(CONFIG, weights, "fp32", tokens, moba)[1]
    assert_close(np.concatenate(chunks), without_a_cache(weights, tokens, moba), 1e-5)


def test_moba_s_settings():
    assert smollm2.Moba(2, 1).share_seen(6) == (1 + 2 + 3 + 4 + 3 + 4) / 21
    for text in ("128", "24x2", "0x1", "16x0"):
        with pytest.raises(argparse.ArgumentTypeError, match="should be like 128x7"):
            smollm2.Moba.parse(text)


def test_the_scores():
    got, baseline = np.log([[0.75, 0.25], [0.2, 0.8]]), np.log([[0.75, 0.25], [0.6, 0.4]])
    want = (0.25 * 0.8) ** -0.5, (0.6 * np.log(3) - 0.4 * np.log(2)) / 2, 0.5
    np.testing.assert_allclose(smollm2.compare([got], [baseline], np.array([1, 1])), want, rtol=1e-5)
