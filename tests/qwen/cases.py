"""The small checkpoints in `data`, and edited copies of them."""

import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxkern import LoraWeight, QuantizedWeight, qwen
from jaxkern.qwen.saving import to_hf
from tests.helpers import assert_close

DATA = Path(__file__).parent / "data"
NAMES = "qwen3_5", "qwen3_5_moe", "qwen3_next"
SMALL_MATRICES = {"a_proj", "b_proj", "q_conv", "k_conv", "v_conv", "router", "shared_gate"}
# The smallest shapes at which every operation has a kernel.
KERNEL_SIZES = qwen.PRESETS["Qwen3.5-35B-A3B"] | {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 4,  # All, or a rounding error could change a token's experts.
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}

float32 = pytest.mark.filterwarnings("ignore::jaxkern.FallbackWarning")  # It takes the XLA form on a GPU too.
logits = jax.jit(qwen.logits, static_argnames="implementation")
loss_and_gradients = jax.jit(jax.value_and_grad(qwen.loss), static_argnames=("implementation", "recompute"))


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@functools.cache
def model(name):
    pytest.importorskip("gguf" if name.endswith(".gguf") else "safetensors")
    return qwen.load(DATA / name, dtype="float32")


@functools.cache
def expected(name):
    with np.load(DATA / f"{name}.npz") as file:
        return dict(file)


def assert_as_transformers(name, loss, gradients):
    want = expected(name)
    assert_close(loss, want["loss"], 1e-5)
    # `to_hf` takes 1 from each norm, which the difference undoes. The scale keeps that from rounding them.
    scaled = lambda factor: dict(to_hf(jax.tree.map(lambda x: np.asarray(x) * factor, gradients)))
    large, zero = scaled(1024), scaled(0)
    got = {f"gradient of {key}": (large[key] - zero[key]) / 1024 for key in large}
    if name == "qwen3_next":  # Stored one by one, and stacked in transformers' memory.
        at = "gradient of model.layers.1.mlp.experts"
        stack = lambda part: np.stack([got.pop(f"{at}.{e}.{part}_proj.weight") for e in range(4)])
        got |= {f"{at}.gate_up_proj": np.concatenate([stack("gate"), stack("up")], 1), f"{at}.down_proj": stack("down")}
    assert_close(got, {key: x for key, x in want.items() if key.startswith("gradient")}, 1e-4)


def config(name):
    return json.loads((DATA / name / "config.json").read_text(encoding="utf-8"))


def load_tensors(folder):
    return pytest.importorskip("safetensors.numpy").load_file(folder / "model.safetensors")


def tensors(name):
    return load_tensors(DATA / name)


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    pytest.importorskip("safetensors.numpy").save_file(tensors, folder / "model.safetensors")
    return folder


def dense_matrices(model):
    """The names of the fields that hold one."""
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda w: isinstance(w, QuantizedWeight))
    return {path[-1].name for path, w in nodes if w.ndim > 1 and not isinstance(w, QuantizedWeight)}


def adapted(weight, seed=0):
    rng, (rows, columns) = np.random.default_rng(seed), weight.shape
    return LoraWeight(weight, *(rng.normal(0, 0.2, shape).astype(np.float32) for shape in ((2, columns), (rows, 2))))


def with_adapters(model):
    """On the embedding, and on a matrix at each end of every mixer."""
    mixer = lambda w: dataclasses.replace(w, v_proj=adapted(w.v_proj), out_proj=adapted(w.out_proj))
    layers = tuple(dataclasses.replace(layer, mixer=mixer(layer.mixer)) for layer in model.layers)
    return dataclasses.replace(model, embedding=adapted(model.embedding), layers=layers)


def words(ids):
    return " ".join(f"w{token}" for token in ids)


def with_tokenizer(parent, settings):
    """A copy of the dense model's folder, with a tokenizer whose token `i` is the word `wi`."""
    for package in "safetensors", "tokenizers", "jinja2":
        pytest.importorskip(package)
    folder = shutil.copytree(DATA / "qwen3_5", parent / "model")
    vocabulary = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(48)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return folder
