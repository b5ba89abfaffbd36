"""Configs and checkpoints as they are published, and damaged ones."""

import json
import shutil

import jax
import numpy as np
import pytest

from jaxkern import QuantizedWeight, qwen
from jaxkern.qwen import gguf_config, loading
from tests.helpers import assert_close, assert_same_bits
from tests.qwen import cases

pytestmark = cases.float32


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def assert_same_model(folder, name):
    got, want = qwen.load(folder, dtype="float32"), cases.model(name)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_bits(got, want)


def test_a_folder_with_vision_and_draft_layers_and_its_tied_head_stored(tmp_path):
    tensors = {name.replace("model.", "model.language_model."): x for name, x in cases.tensors("qwen3_5").items()}
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].copy()
    tensors |= {name: np.ones(3, np.float32) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    text = without(cases.config("qwen3_5"), "tie_word_embeddings", "layer_types")
    text |= {"full_attention_interval": 2, "attn_output_gate": True, "mtp_num_hidden_layers": 1, "mlp_only_layers": []}
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    whole = {"model_type": "qwen3_5", "text_config": text, "vision_config": {}, "tie_word_embeddings": True}
    assert_same_model(cases.write(tmp_path, whole, tensors), "qwen3_5")

    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [9, 4]}))
    cases.write(tmp_path, whole | {"text_config": text | {"eos_token_id": 4}}, tensors)
    assert qwen.load(tmp_path, dtype="float32").config.eos_token_id == (4, 9)


def test_experts_fused_or_one_by_one(tmp_path):
    model = cases.model("qwen3_5_moe")
    tensors = {name: x for name, x in cases.tensors("qwen3_5_moe").items() if ".experts." not in name}
    fused, apart = dict(tensors), dict(tensors)
    for i, layer in enumerate(model.layers):
        at, stacks = f"model.layers.{i}.mlp.experts", jax.device_get(vars(layer.mlp.experts))
        fused[f"{at}.gate_up_proj"] = np.concatenate([stacks["gate_proj"], stacks["up_proj"]], 1)
        fused[f"{at}.down_proj"] = stacks["down_proj"]
        apart |= {f"{at}.{e}.{name}.weight": x for name, stack in stacks.items() for e, x in enumerate(stack)}
    for stored in fused, apart:
        assert_same_model(cases.write(tmp_path, cases.config("qwen3_5_moe"), stored), "qwen3_5_moe")


@pytest.mark.slow
def test_a_quantised_folder_stays_packed(tmp_path):
    """In Qwen's own FP8, with the embedding quantised too."""
    tensors, dense = cases.tensors("qwen3_5"), cases.tensors("qwen3_5")
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "embed_tokens.weight"))]:
        tensors[name] = (dense[name] * 64).astype(jax.numpy.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = np.full((1, 1), 1 / 64, np.float32)
        dense[name] = tensors[name].astype(np.float32) / 64
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config, tokens = cases.config("qwen3_5"), cases.expected("qwen3_5")["tokens"]
    got = qwen.load(cases.write(tmp_path, config | {"quantization_config": scheme}, tensors), dtype="float32")
    attention = got.layers[1].mixer
    assert all(isinstance(w, QuantizedWeight) for w in (got.embedding, attention.q_proj, attention.gate_proj))
    want = qwen.load(cases.write(tmp_path, config, dense), dtype="float32")
    assert_close(cases.logits(got, tokens), cases.logits(want, tokens), 2e-5)


def test_rope_settings_at_the_top_of_the_config():
    config = cases.config("qwen3_5")
    rope = config.pop("rope_parameters")
    old = {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}, "rope_theta": 100}
    new = qwen.Config.from_dict(config | {"rope_parameters": rope})
    assert qwen.Config.from_dict(config | old | {"partial_rotary_factor": 0.5}) == new
    assert qwen.Config.from_dict(config | old | {"rope_scaling": None}).yarn is None
    assert qwen.Config.from_dict(json.loads(json.dumps(new.to_dict()))) == new


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type is 'llama'; it should be 'qwen3_5'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"linear_allow_neg_eigval": True}, "linear_allow_neg_eigval is True"),
        ({"linear_something_new": 1}, "linear_something_new"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types is"),
        ({"num_hidden_layers": 3}, "2 entries, and its num_hidden_layers is 3"),
        ({"num_hidden_layers": 1, "layer_types": ["linear_attention"]}, "has 'model.layers.1"),
        ({"num_key_value_heads": 3}, "should be a multiple of its num_key_value_heads"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"vocab_size": "48"}, "vocab_size is '48'"),
        ({"intermediate_size": 40}, "mlp.gate_proj.weight has shape"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
    ],
)
def test_a_config_that_does_not_suit_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        qwen.load(cases.write(tmp_path, cases.config("qwen3_5") | change, cases.tensors("qwen3_5")), dtype="float32")


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.sinks", "model.layers.0.mlp.up_proj.bias", "score.weight"])
def test_a_tensor_that_is_not_applied_is_refused_by_name(tmp_path, name):
    folder = cases.write(tmp_path, cases.config("qwen3_5"), cases.tensors("qwen3_5") | {name: np.ones(4, np.float32)})
    with pytest.raises(ValueError, match=name):
        qwen.load(folder, dtype="float32")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda _: b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    pytest.importorskip("safetensors")
    shard = shutil.copytree(cases.DATA / "qwen3_5", tmp_path / "copy") / "model.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(ValueError, match=r"model\.safetensors"):
        qwen.load(shard.parent)


def test_gguf_metadata_with_a_draft_layer_and_sizes_for_each_layer():
    pytest.importorskip("gguf")
    _, metadata = loading.jaxkern.load_gguf(cases.DATA / "qwen35.gguf", names=[])
    names, want = ["blk.1.attn_q.weight", "blk.2.attn_q.weight"], loading.read_config(cases.DATA / "qwen35.gguf")
    more = {"block_count": 3, "nextn_predict_layers": 1, "attention.head_count_kv": [0, 2, 2]}
    assert gguf_config.read(metadata | {f"qwen35.{key}": x for key, x in more.items()}, names) == (want, r"blk\.2\..*")
    for key, value in {"general.architecture": "llama", "qwen35.rope.scaling.type": "linear"}.items():
        with pytest.raises(ValueError, match=f"{key} is '{value}'"):
            gguf_config.read(metadata | {key: value}, names)


@pytest.mark.parametrize(("name", "billions"), [("0.8B", 0.752), ("9B", 8.954), ("35B-A3B", 34.661)])
def test_the_presets_have_their_sizes(name, billions):
    model = jax.eval_shape(lambda: qwen.init(jax.random.key(0), qwen.PRESETS[f"Qwen3.5-{name}"]))
    assert round(sum(x.size for x in jax.tree.leaves(model)) / 1e9, 3) == billions


def test_init_makes_what_load_does_and_packs_the_large_matrices():
    made = lambda **options: jax.eval_shape(lambda: qwen.init(jax.random.key(0), cases.config("qwen3_next"), **options))
    shapes = lambda model: jax.tree.flatten(jax.tree.map(lambda x: (x.shape, x.dtype), model))
    assert shapes(made(dtype="float32")) == shapes(cases.model("qwen3_next"))
    assert cases.dense_matrices(made(weight_format="FP8")) == cases.SMALL_MATRICES
