"""The examples, at tiny sizes."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("safetensors")

from safetensors.numpy import load_file, save_file

from examples import generate, sweep
from tests.helpers import assert_close

DATA = Path(__file__).parents[1] / "block" / "data"


@pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")  # float32, on a GPU.
def test_generate_matches_transformers():
    config, weights = generate.load(DATA / "tiny_qwen3_5", "float32")
    with np.load(DATA / "tiny_qwen3_5.npz") as file:
        prompts, want_tokens, want = ([file[f"{key}_{i}"] for i in range(3)] for key in ("prompt", "tokens", "logits"))
    tokens, logits = jax.jit(lambda *args: generate.generate(config, *args, steps=6))(weights, *generate.pad(prompts))
    assert_close(list(logits), want, 1e-4)
    np.testing.assert_array_equal(tokens, want_tokens)


def test_the_command_reads_a_folder_with_a_vision_model_and_a_tied_head(tmp_path, monkeypatch, capsys):
    tensors = load_file(DATA / "tiny_qwen3_5" / "model.safetensors")
    renamed = {name.replace("model.", "model.language_model."): x for name, x in tensors.items() if "model." in name}
    save_file(renamed, tmp_path / "model.safetensors")
    text = json.loads((DATA / "tiny_qwen3_5" / "config.json").read_text()) | {"eos_token_id": 0}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": text, "tie_word_embeddings": True}))
    words = {"type": "WordLevel", "vocab": {"end": 0, "a": 1, "b": 2}, "unk_token": "end"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))

    def timed(config, weights, prompts, steps):
        assert [list(prompt) for prompt in prompts] == [[1, 2]] and weights["head"] is weights["embedding"]
        return np.array([[2, 0, 1]])

    monkeypatch.setattr(generate, "timed", timed)
    generate.main([str(tmp_path), "a b "])
    assert capsys.readouterr().out == "\na b b\n"


def test_random_weights_suit_the_model():
    config = generate.QWEN3_5_0_8B | {"layer_types": ["linear_attention", "full_attention"]}
    run = lambda *args: generate.generate(config, generate.random_weights(config, "bfloat16"), *args, steps=3)
    assert jax.eval_shape(run, *generate.pad([[1, 2], [3]]))[1].shape == (2, 3, config["vocab_size"])


def test_sweep():
    losses, norms = sweep.main(["--hidden", "16", "--tokens", "8", "--steps", "5"])
    assert np.all(losses[:, -1] < losses[:, 0])
    assert np.all(norms > 0) and len(set(norms.tolist())) == 4
