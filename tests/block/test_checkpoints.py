"""The loaders, against outputs of transformers that `make_data.py` stored."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import GatedDeltaNetParams, QuantizedWeight, gated_delta_net, load_gguf, load_hf
from jaxkern._weights import samples
from tests.block import cases
from tests.checkpoints import files
from tests.helpers import assert_close, assert_same_bits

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


@pytest.mark.parametrize(("key", "value"), [("linear_allow_neg_eigval", True), ("output_gate_type", "sigmoid")])
def test_the_gates_match_the_transformers_models_that_have_them(key, value):
    config, tensors, x, _ = stored("qwen3_5")
    params = GatedDeltaNetParams.from_hf(config | {key: value}, tensors, PREFIX)
    with np.load(Path(__file__).parent / "data" / "gates.npz") as file:
        assert_close(mixed(params, x)[0], file[key], 1e-4)


@pytest.mark.parametrize("model", ["qwen3_5", "qwen3_next"])
def test_a_tensor_or_setting_that_the_block_lacks_is_refused_by_name(model):
    config, tensors, _, _ = stored(model)
    from_hf, one = lambda config, tensors: GatedDeltaNetParams.from_hf(config, tensors, PREFIX), np.ones(4, np.float32)
    for name in (MIXER + "conv1d.bias", MIXER + "out_proj.bias", MIXER + "norm.bias", PREFIX + "layer_scale"):
        with pytest.raises(ValueError, match=re.escape(f"{name!r}, which jaxkern does not apply")):
            from_hf(config, tensors | {name: one})
    for key, value in (("output_gate_type", "tanh"), ("hidden_act", "gelu"), ("linear_use_gate", False)):
        with pytest.raises(ValueError, match=key):
            from_hf(config | {key: value}, tensors)
    others = PREFIX + "mlp.gate.weight", MIXER + "out_proj.input_scale", "model.layers.01.linear_attn.conv1d.bias"
    harmless = {"linear_dt_min": 1e-3, "output_gate_type": "swish", "quantization_config": {"quant_method": "hqq"}}
    extra = dict.fromkeys(others, one) | {MIXER + "out_proj.bias": 0 * one}
    assert_same_bits(from_hf(config | harmless, tensors | extra), from_hf(config, tensors))
    with pytest.raises(ValueError, match="quant_method is 'hqq'"):
        from_hf(config | harmless, tensors | {MIXER + "out_proj.W_q": one})


def test_fp8_rows_from_an_unknown_quantiser_still_load_with_a_warning():
    """As they did in release 0.1.0, which never looked at the quantiser's name."""
    config, tensors, _, _ = stored("qwen3_5")
    name = MIXER + "out_proj.weight"
    codes, scales = tensors[name].astype(jnp.float8_e4m3fn), np.full((len(tensors[name]), 1), 0.5, np.float32)
    config, raw = config | {"quantization_config": {"quant_method": "quark"}}, {name: codes, name + "_scale": scales}
    with pytest.warns(UserWarning, match="quark"):
        params = GatedDeltaNetParams.from_hf(config, tensors | raw, PREFIX)
    np.testing.assert_array_equal(params.out_proj.dequantize(), codes.astype(np.float32) / 2)


def _block_fp8(rng, module, rows, columns):
    codes, scales = rng.standard_normal((rows, columns)).astype(jnp.float8_e4m3fn), rng.random((rows // 16, 2), "f4")
    dense = codes.astype(np.float32) * scales.repeat(16, 0).repeat(16, 1)
    return {f"{module}.weight": codes, f"{module}.weight_scale_inv": scales}, dense


def _act_order_gptq(rng, module, rows, columns):
    codes, scales = rng.integers(16, size=(columns, rows)), rng.random((2, rows)).astype(np.float16)
    words = (codes.reshape(-1, 8, rows) << 4 * np.arange(8)[:, None]).sum(1).astype(np.int32)
    groups = rng.permutation(columns).astype(np.int32) // 16
    parts = {"qweight": words, "qzeros": np.full((2, rows // 8), 0x77777777, "i4"), "scales": scales, "g_idx": groups}
    return {f"{module}.{part}": x for part, x in parts.items()}, ((codes - 8) * scales[groups]).T.astype(np.float32)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (_block_fp8, {"quant_method": "fp8", "weight_block_size": [16, 16]}),
        (_act_order_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True}),
    ],
)
def test_a_quantised_checkpoint_loads_raw_or_through_load_hf(tmp_path, make, settings):
    config, dense, _, _ = stored("qwen3_5")
    name = MIXER + "in_proj_qkv.weight"
    raw = {key: x for key, x in dense.items() if key != name}
    parts, dense[name] = make(np.random.default_rng(0), name.removesuffix(".weight"), *dense[name].shape)
    config = {"text_config": config, "quantization_config": settings}
    loaded, _ = load_hf(files.write(tmp_path, raw | parts, config, shards=2))
    params = GatedDeltaNetParams.from_hf(config, loaded, PREFIX)
    assert all(isinstance(w, QuantizedWeight) for w in (params.q_proj, params.k_proj, params.v_proj))
    assert_close(cases.dequantized(params), GatedDeltaNetParams.from_hf(config, dense, PREFIX), 0)
    assert_same_bits(GatedDeltaNetParams.from_hf(config, raw | parts, PREFIX), params)
    # An adapter is split with its base.
    lora = cases.adapted(loaded[name])
    params = GatedDeltaNetParams.from_hf(config, loaded | {name: lora}, PREFIX)
    assert_close(params.k_proj.dequantize(), lora.dequantize()[16:32], 1e-6)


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
        halved = name == "attn_gate" and not quantize
        writer.add_tensor(f"blk.0.{name}.weight", data / 2 if halved else data, raw_dtype=kind)
        if halved:
            writer.add_tensor(f"blk.0.{name}.scale", np.full(1, 2, np.float32))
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
    ollama = {name.removesuffix(".bias"): x for name, x in tensors.items()}
    flagged = metadata | {"qwen35.ssm.v_head_reordered": True}
    assert_same_bits(GatedDeltaNetParams.from_gguf(flagged, ollama, "blk.0."), params)
    with pytest.raises(ValueError, match=r"'blk\.1\.\w+\.weight' is missing"):
        GatedDeltaNetParams.from_gguf(metadata, tensors, "blk.1.")
    with pytest.raises(ValueError, match="ssm_a' has a value above 0"):
        GatedDeltaNetParams.from_gguf(metadata, tensors | {"blk.0.ssm_a": -tensors["blk.0.ssm_a"]}, "blk.0.")
    with pytest.raises(ValueError, match="architecture is 'llama'"):
        GatedDeltaNetParams.from_gguf({"general.architecture": "llama"}, tensors, "blk.0.")


@pytest.mark.parametrize(
    ("architecture", "split", "bias"),
    [
        ("qwen3next", True, "ssm_dt.bias"),  # llama.cpp.
        ("qwen3next", False, "ssm_dt.bias"),  # Its first files.
        ("qwen3next", True, "ssm_dt"),  # Ollama.
        ("qwen35moe", True, "ssm_dt.bias"),  # Ollama since it took up Qwen3.5, which it gives the same label.
    ],
)
def test_qwen3_next_from_gguf(architecture, split, bias):
    config, hf, _, _ = stored("qwen3_next")
    mixer = lambda name: hf[MIXER + name]
    sizes = dict(conv_kernel=4, state_size=8, group_count=2, time_step_rank=6, inner_size=96)
    settings = {f"ssm.{key}": size for key, size in sizes.items()}
    settings |= {"embedding_length": 32, "attention.layer_norm_rms_epsilon": 1e-3}
    metadata = {f"{architecture}.{key}": x for key, x in settings.items()} | {"general.architecture": architecture}
    *qkv, z = (x.reshape(-1, 32) for x in np.split(mixer("in_proj_qkvz.weight").reshape(2, -1, 32), [8, 16, 64], 1))
    tensors = {"attn_qkv.weight": np.concatenate(qkv), "attn_gate.weight": z}
    tensors = (tensors if split else {"ssm_in.weight": mixer("in_proj_qkvz.weight")}) | {
        "ssm_ba.weight": mixer("in_proj_ba.weight"),
        "ssm_conv1d.weight": mixer("conv1d.weight")[:, 0],
        "ssm_a": -np.exp(mixer("A_log")),
        bias: mixer("dt_bias"),
        "ssm_norm.weight": mixer("norm.weight"),
        "ssm_out.weight": mixer("out_proj.weight"),
        "attn_norm.weight": hf[PREFIX + "input_layernorm.weight"] + 1,
        "ffn_gate_inp.weight": z,
    }
    assert_close(
        GatedDeltaNetParams.from_gguf(metadata, tensors), GatedDeltaNetParams.from_hf(config, hf, PREFIX), 1e-6
    )
    for name in ("ssm_conv1d.bias", "ssm_beta.weight"):
        with pytest.raises(ValueError, match=f"{name}', which jaxkern does not apply"):
            GatedDeltaNetParams.from_gguf(metadata, tensors | {name: z})
    with pytest.raises(ValueError, match=r"ssm\.dt_b_c_rms', which jaxkern does not apply"):
        GatedDeltaNetParams.from_gguf(metadata | {f"{architecture}.ssm.dt_b_c_rms": True}, tensors)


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
