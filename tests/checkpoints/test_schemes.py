"""Each quantisation scheme, against files and products that its own library made (`make_data.py`)."""

import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight, load_hf
from jaxkern._checkpoints.hf import open_hf
from jaxkern._checkpoints.tensors import Tensors
from tests.checkpoints import files
from tests.checkpoints.files import DATA
from tests.helpers import assert_close, assert_same_bits

CASES = sorted(path.parent.name for path in DATA.glob("*/products.json"))
WEIGHTS = "config_groups", "group_0", "weights"


def stored(case):
    with open_hf(DATA / case) as (shards, config):
        return dict(shards), config


def changed(config, *path, **values):
    config = json.loads(json.dumps(config))
    holder = config["quantization_config"]
    for key in path:
        holder = holder[key]
    holder.update(values)
    return config


def assert_decodes(case, tensors, format=None):
    for name, want in json.loads((DATA / case / "products.json").read_text()).items():
        assert format in (None, tensors[name].format)
        values = np.asarray(tensors[name].dequantize(), np.float64)
        assert_close(values @ np.cos(np.arange(values.shape[1])), np.array(want), 1e-6)


@pytest.fixture
def load(tmp_path):
    return lambda tensors, config: load_hf(files.write(tmp_path, tensors, config))[0]


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_stays_packed_and_decodes_as_its_library_does(case, tmp_path):
    tensors, _ = load_hf(DATA / case)
    assert_decodes(case, tensors, next((f for f in ("FP8", "NVFP4", "INT8") if f.lower() in case), "INT4"))
    assert all(name.endswith(".weight") for name in tensors)
    # The same from shards that part a weight from its scale, and from the file's own arrays.
    raw, config = stored(case)
    name = next(name for name, x in tensors.items() if isinstance(x, QuantizedWeight))
    assert_same_bits(load_hf(files.write(tmp_path, raw, config, shards=2), names=[name])[0], {name: tensors[name]})
    found = Tensors(raw, name.removesuffix("proj.weight").rpartition(".")[0], config)
    module = name.removeprefix(found.prefix).removesuffix(".weight")
    assert_same_bits(found.matrix(module, *tensors[name].shape), tensors[name])


@pytest.mark.parametrize("case", CASES)
def test_a_missing_or_misshapen_part_is_named(case, load):
    raw, config = stored(case)
    module = next(iter(json.loads((DATA / case / "products.json").read_text()))).removesuffix("weight")
    raw = {name: x for name, x in raw.items() if name.startswith(module) and "input_" not in name}
    for name, x in raw.items():
        wrong = np.concatenate([np.atleast_1d(x)] * 3)
        if x.size == 1 or not case.endswith(("fp8_tensor", "modelopt_fp8")):  # One scale fits codes of any shape.
            with pytest.raises(ValueError, match=rf"model\.safetensors: .*{re.escape(module)}\w+ has shape"):
                load(raw | {name: wrong}, config)
        if not name.endswith("weight_shape") and not (name.endswith("g_idx") and "act_order" not in case):
            with pytest.raises(ValueError, match=rf"model\.safetensors: .*{re.escape(module)}.*missing"):
                load({key: x for key, x in raw.items() if key != name}, config)
    for extra in ("pre_quant_scale", "weight_offset"):
        with pytest.raises(ValueError, match=f"{extra}' is no part of the scheme"):
            load(raw | {module + extra: np.ones(4, np.float32)}, config)


@pytest.mark.parametrize(
    ("case", "path", "key", "value"),
    [
        ("fp8_block", (), "quant_method", "bitsandbytes"),
        ("fp8_block", (), "quant_method", "mxfp4"),
        ("fp8_block", (), "fmt", "e5m2"),
        ("fp8_block", (), "expert_dtype", "fp4"),
        ("fp8_block", (), "weight_block_size", [128]),
        ("ct_int4", (), "format", "marlin-24"),
        ("ct_int4", (), "format", "dense"),
        ("ct_int4", (), "transform_config", {"config_groups": {}}),
        ("ct_int4", ("sparsity_config",), "format", "sparse-24-bitmask"),
        ("ct_int4", WEIGHTS, "num_bits", 3),
        ("ct_int4", WEIGHTS, "group_size", "wide"),
        ("ct_nvfp4", WEIGHTS[:2], "format", "mxfp4-pack-quantized"),
        ("gptq_int4", (), "bits", 3),
        ("gptq_int4", (), "checkpoint_format", "marlin"),
        ("gptq_int4", (), "rotation", "hadamard"),
        ("awq", (), "version", "gemv"),
        ("awq", (), "backend", "llm-awq"),
        ("modelopt_nvfp4", (), "quant_algo", "NVFP4_AWQ"),
    ],
)
def test_any_other_scheme_is_refused_by_its_name(case, path, key, value, load):
    raw, config = stored(case)
    with pytest.raises(ValueError, match=re.escape(f"{key} is {value!r}")):
        load(raw, changed(config, *path, **{key: value}))


def test_a_method_in_capitals_is_read_and_mlx_is_named(load):
    raw, config = stored("awq")
    assert_decodes("awq", load(raw, changed(config, quant_method="AWQ", version="GEMM")))
    with pytest.raises(ValueError, match="quantised by MLX"):
        load(
            raw,
            dict.fromkeys(
                ("quantization", "quantization_config"), config["quantization_config"] | {"quant_method": None}
            ),
        )


def test_a_fuzzed_config_is_read_or_refused(tmp_path):
    rng, odd = np.random.default_rng(0), [None, True, -1, 0, 1.5, "", "x", [], [0, 0], [[1], 2], {}, {"a": 1}]
    for case in ("fp8_tensor", "ct_int4", "gptq_int4", "awq", "modelopt_nvfp4"):
        raw, config = stored(case)
        files.write(tmp_path, raw)
        for _ in range(40):
            path, holder = [], config["quantization_config"]
            while isinstance(holder[key := str(rng.choice(list(holder)))], dict) and holder[key] and rng.random() < 0.8:
                path, holder = [*path, key], holder[key]
            (tmp_path / "config.json").write_text(json.dumps(changed(config, *path, **{key: odd[rng.integers(12)]})))
            try:
                tensors, _ = load_hf(tmp_path)
            except ValueError as error:
                assert "config" in str(error) or "has shape" in str(error)
            else:
                assert_decodes(case, tensors)


@pytest.mark.parametrize("case", ["fp8_block", "ct_fp8_tensor"])
def test_fp8_codes_that_were_cast_keep_their_scale(case):
    raw, config = stored(case)
    shape, cast = raw["proj.weight"].shape, raw["proj.weight"].astype(jnp.bfloat16)
    for known in (config, None):
        assert_decodes(case, {"proj.weight": Tensors(raw | {"proj.weight": cast}, "", known).matrix("proj", *shape)})
    with pytest.raises(ValueError, match="scale may have been applied already"):
        Tensors(raw | {"proj.weight": cast / 3}).matrix("proj", *shape)
    with pytest.raises(ValueError, match=r"its scale.*is missing") as error:
        Tensors({"proj.weight": raw["proj.weight"]}).matrix("proj", *shape)
    assert "float32" not in str(error.value)


def test_settings_in_a_file_of_their_own(tmp_path):
    for case, side in (("modelopt_nvfp4", None), ("gptq_int4", "quantize_config.json")):
        folder = shutil.copytree(DATA / case, tmp_path / case)
        if side:
            (folder / side).write_text(json.dumps({"bits": 4, "group_size": 32}))
        for config in ({}, {"quantization_config": {"ignore": []}}):
            (folder / "config.json").write_text(json.dumps(config))
            assert_decodes(case, load_hf(folder)[0])


@pytest.mark.parametrize(
    ("case", "settings", "scale_shape"),
    [
        ("ct_fp8_row", {"quant_method": "fbgemm_fp8"}, (32, 1)),
        ("ct_fp8_row", {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (32,)),
        ("ct_fp8_block", {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, (2, 1, 2, 1)),
    ],
)
def test_other_writers_of_the_same_fp8(case, settings, scale_shape, load):
    raw, _ = stored(case)
    raw["proj.weight_scale"] = raw["proj.weight_scale"].reshape(scale_shape)
    assert_decodes(case, load(raw, {"quantization_config": settings}), "FP8")


def test_modelopt_may_mix_its_algorithms(load):
    rename = lambda case: {f"{case}.{name}": x for name, x in stored(case)[0].items() if "q_proj" in name}
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
    config = changed(stored("modelopt_fp8")[1], quant_algo="MIXED_PRECISION", quantized_layers=layers)
    raw = rename("modelopt_fp8") | rename("modelopt_nvfp4")
    assert sorted(w.format for w in load(raw, config).values()) == ["FP8", "NVFP4"]
    with pytest.raises(ValueError, match="stored as NVFP4, which the config's quant_algo does not say"):
        load(raw, stored("modelopt_fp8")[1])


@pytest.mark.parametrize("writer", ["gptq_v2", "gptqmodel", "auto_gptq"])
def test_gptq_zero_points_of_every_value(writer, load):
    raw, config = stored("gptq_int4")
    zeros = np.random.default_rng(0).permutation(128).reshape(4, 32) % 16
    pack = lambda x: (x.reshape(4, 4, 8) << 4 * np.arange(8)).sum(-1).astype(np.uint32)
    words, settings = {
        "gptq_v2": (pack(zeros), {"checkpoint_format": "gptq_v2"}),
        "gptqmodel": (pack(zeros) - np.uint32(0x11111111), {"meta": {"quantizer": ["gptqmodel:5.0.0"]}}),
        "auto_gptq": (pack((zeros - 1) % 16), {}),
    }[writer]
    got = load(raw | {"proj.qzeros": words.view(np.int32)}, changed(config, **settings))["proj.weight"].dequantize()
    shift = np.repeat((8 - zeros) * raw["proj.scales"].astype(np.float32), 32, 0).T  # The stored ones are all 8.
    assert_close(got, np.asarray(load(raw, config)["proj.weight"].dequantize()) + shift, 1e-6)


def test_gptq_needs_its_config_and_honours_settings_for_single_modules(load):
    raw, _ = stored("gptq_int8")
    config = stored("gptq_int4")[1]
    assert_decodes(
        "gptq_int8", load(raw, changed(config, dynamic={"+:proj": {"bits": 8, "group_size": -1}, "-:a": {}}))
    )
    with pytest.raises(ValueError, match="4 bits in groups of 32"):
        load(raw, config)
    with pytest.raises(ValueError, match="without the quantization_config"):
        load(raw, {})


def test_compressed_tensors_with_act_order(load):
    """Its releases that had `weight_g_idx` scale column `k` by group `weight_g_idx[k]`."""
    raw, config = stored("gptq_int4_act_order")
    zeros = (raw["proj.qzeros"].view(np.uint32) + np.uint32(0x11111111)).view(np.int32)
    parts = {
        "packed": raw["proj.qweight"],
        "scale": raw["proj.scales"],
        "zero_point": zeros,
        "g_idx": raw["proj.g_idx"],
    }
    config = stored("ct_int4_zero_points")[1]
    assert_decodes("gptq_int4_act_order", load({f"proj.weight_{k}": x.T for k, x in parts.items()}, config))
    unused = {"proj.weight_g_idx": np.full(128, -1, np.int32)}
    assert_decodes("ct_int4_zero_points", load(stored("ct_int4_zero_points")[0] | unused, config))


def test_experts_stack_whether_fused_or_stored_one_by_one(load):
    rng, config = np.random.default_rng(0), changed(stored("fp8_block")[1], weight_block_size=[16, 16])
    fused, single, want = {}, {}, []
    for name, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        codes = rng.standard_normal((2, 32 * len(parts), 32)).astype(jnp.float8_e4m3fn)
        scales = rng.random((2, 2 * len(parts), 2), np.float32)
        fused |= {f"experts.{name}_proj": codes, f"experts.{name}_proj_scale_inv": scales}
        want += np.split(codes.astype(np.float32) * scales.repeat(16, 1).repeat(16, 2), len(parts), 1)
        for suffix, x in (("weight", codes), ("weight_scale_inv", scales)):
            for part, own in zip(parts, np.split(x, len(parts), 1), strict=True):
                single |= {f"experts.{e}.{part}_proj.{suffix}": own[e] for e in range(2)}
    for tensors in (fused, single, load(fused, config), load(single, config)):
        found = Tensors(tensors, config=config)
        assert_same_bits([w.dequantize() for w in found.experts("experts", 2, 32, 32)], want)
        found.finish()
    mixed = load(single, config) | {"experts.1.up_proj.weight": want[1][1]}
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj \(dense\) is not stored like experts\.0\.up_proj"):
        Tensors(mixed).experts("experts", 2, 32, 32)


def test_released_schemes_can_still_be_read_inside_jit():
    raw, config = stored("ct_int4_zero_points")
    weight = jax.jit(lambda raw: Tensors(raw, "", config).matrix("proj", 32, 128))(raw)
    assert_decodes("ct_int4_zero_points", {"proj.weight": weight})
