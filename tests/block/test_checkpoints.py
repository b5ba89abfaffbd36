"""The loaders, against outputs of transformers that `make_data.py` stored."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import GatedDeltaNetParams, QuantizedWeight, gated_delta_net, load_gguf
from jaxkern._weights import samples
from tests.block import cases
from tests.helpers import assert_close

PREFIX = "model.layers.0."
MIXER = PREFIX + "linear_attn."


def stored(name):
    with np.load(Path(__file__).parent / "data" / f"{name}.npz") as file:
        tensors = dict(file)
    return json.loads(tensors.pop("config").item()), tensors, tensors.pop("x"), tensors.pop("y")


def mixed(params, x):
    return gated_delta_net(params, x, residual=False, implementation="xla")[0]


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_the_block_and_the_reference_match_transformers(name):
    config, tensors, x, y = stored(name)
    params = GatedDeltaNetParams.from_hf({"text_config": config} if name == "qwen3_5" else config, tensors, PREFIX)
    assert_close(mixed(params, x), y - x, 1e-4)
    assert_close(cases.expected(params, x)[0], y, 1e-4)


def test_compressed_tensors_stay_packed():
    config, tensors, _, _ = stored("qwen3_5")
    dense = dict(tensors)
    for module, format, suffixes in (
        ("in_proj_qkv", "INT4_ZP", ("_packed", "_scale", "_zero_point")),
        ("out_proj", "FP8", ("", "_scale")),
    ):
        name = f"{MIXER}{module}.weight"
        sources = samples.sources(format, *tensors.pop(name).shape, group=16)
        tensors |= {name + suffix: x for suffix, x in zip(suffixes, sources, strict=True)}
        dense[name] = samples.build(format, *sources).dequantize()
    params = GatedDeltaNetParams.from_hf(config, tensors, PREFIX)
    assert [w.format for w in (params.q_proj, params.v_proj, params.out_proj)] == ["INT4", "INT4", "FP8"]
    assert_close(cases.dequantized(params), GatedDeltaNetParams.from_hf(config, dense, PREFIX), 0)


def write_gguf(path, tensors, quantize):
    """The stored layer as llama.cpp converts it. Returns the layer's tensors with the file's rounding."""
    gguf = pytest.importorskip("gguf")

    def tile(x, axis=0, back=False):  # Value head `3·key + i` goes to `2·i + key`.
        x = np.moveaxis(x, axis, 0)
        return np.moveaxis(x.reshape(*((3, 2) if back else (2, 3)), -1).swapaxes(0, 1).reshape(x.shape), 0, axis)

    tile_v = lambda x, back=False: np.concatenate([x[:32], tile(x[32:], back=back)])
    writer, rounded = gguf.GGUFWriter(path, "qwen35"), dict(tensors)
    writer.add_embedding_length(32)
    writer.add_layer_norm_rms_eps(1e-3)
    for key, size in dict(conv_kernel=4, state_size=8, group_count=2, time_step_rank=6, inner_size=96).items():
        getattr(writer, f"add_ssm_{key}")(size)
    for name, module, reorder in (
        ("attn_qkv", "in_proj_qkv", tile_v),
        ("attn_gate", "in_proj_z", tile),
        ("ssm_beta", "in_proj_b", tile),
        ("ssm_alpha", "in_proj_a", tile),
        ("ssm_out", "out_proj", lambda x, back=False: tile(x, 1, back)),
    ):
        kind = gguf.GGMLQuantizationType.Q8_0 if quantize else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(np.ascontiguousarray(reorder(tensors[f"{MIXER}{module}.weight"])), kind)
        writer.add_tensor(f"blk.0.{name}.weight", data, raw_dtype=kind)
        rounded[f"{MIXER}{module}.weight"] = reorder(gguf.dequantize(data, kind), back=True)
    writer.add_tensor("blk.0.attn_norm.weight", tensors[PREFIX + "input_layernorm.weight"] + 1)
    writer.add_tensor("blk.0.ssm_norm.weight", tensors[MIXER + "norm.weight"])
    writer.add_tensor("blk.0.ssm_conv1d.weight", tile_v(tensors[MIXER + "conv1d.weight"][:, 0]))
    writer.add_tensor("blk.0.ssm_a", tile(-np.exp(tensors[MIXER + "A_log"])))
    writer.add_tensor("blk.0.ssm_dt.bias", tile(tensors[MIXER + "dt_bias"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return rounded


@pytest.mark.parametrize("quantize", [False, True])
def test_gguf(tmp_path, quantize):
    config, tensors, x, y = stored("qwen3_5")
    rounded = write_gguf(tmp_path / "layer.gguf", tensors, quantize)
    tensors, metadata = load_gguf(tmp_path / "layer.gguf")
    params = GatedDeltaNetParams.from_gguf(metadata, tensors, "blk.0.")
    assert all(isinstance(w, QuantizedWeight) == quantize for w in (params.v_proj, params.z_proj, params.out_proj))
    want = mixed(GatedDeltaNetParams.from_hf(config, rounded, PREFIX), x) if quantize else y - x
    assert_close(mixed(params, x), want, 1e-4)
    with pytest.raises(ValueError, match=r"'blk\.1\.\w+\.weight' is missing"):
        GatedDeltaNetParams.from_gguf(metadata, tensors, "blk.1.")
    with pytest.raises(ValueError, match="ssm_a' has a value above 0"):
        GatedDeltaNetParams.from_gguf(metadata, tensors | {"blk.0.ssm_a": -tensors["blk.0.ssm_a"]}, "blk.0.")
    with pytest.raises(ValueError, match="architecture is 'llama'"):
        GatedDeltaNetParams.from_gguf({"general.architecture": "llama"}, tensors, "blk.0.")


@pytest.mark.parametrize("model", ["qwen3_5", "qwen3_next"])
def test_a_missing_or_misshapen_tensor_is_named(model):
    config, tensors, _, _ = stored(model)
    for name in tensors:
        with pytest.raises(ValueError, match=re.escape(f"{name!r} is missing")):
            GatedDeltaNetParams.from_hf(config, {k: x for k, x in tensors.items() if k != name}, PREFIX)
        with pytest.raises(ValueError, match=re.escape(f"{name} has shape")):
            GatedDeltaNetParams.from_hf(config, tensors | {name: tensors[name][1:]}, PREFIX)
    with pytest.raises(ValueError, match="config has no 'hidden_size'"):
        GatedDeltaNetParams.from_hf({}, tensors, PREFIX)


def test_the_norm_of_a_16_bit_checkpoint_keeps_its_digits():
    config, tensors, _, _ = stored("qwen3_5")
    tensors = jax.tree.map(lambda x: (x / 1000).astype(jnp.bfloat16), tensors)
    norm = GatedDeltaNetParams.from_hf(config, tensors, PREFIX).input_norm
    assert_close(norm - 1, tensors[PREFIX + "input_layernorm.weight"], 1e-3)
