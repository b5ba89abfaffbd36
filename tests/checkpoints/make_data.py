"""Makes `tests/checkpoints/data` on a CPU, with the libraries that write each scheme.

    pip install torch transformers accelerate compressed-tensors nvidia-modelopt
    pip install --no-deps auto-gptq autoawq
    python tests/checkpoints/make_data.py [NAME ...]

Each folder is a checkpoint of random weights. Its `products.json` holds, for each quantised matrix, the product of
`probe` with what the same library decodes. The stored ones came from torch 2.13.0, transformers 5.27.1,
compressed-tensors 0.21.0, nvidia-modelopt 0.49.0, auto-gptq 0.7.1 and autoawq 0.2.7.post3.
"""

import functools
import importlib.machinery
import json
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

DATA = Path(__file__).parent / "data"
ROWS, COLUMNS, GROUP = 32, 128, 32


def probe(columns):
    return torch.cos(torch.arange(columns, dtype=torch.float64))


def linear(rows=ROWS, columns=COLUMNS, dtype=torch.bfloat16):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    layer = torch.nn.Linear(columns, rows, bias=False)
    layer.weight.normal_().mul_(torch.linspace(0.2, 1, rows)[:, None] * torch.linspace(0.02, 0.1, columns))
    return layer.to(dtype)


def save(folder, parts, quantization_config=None):
    save_file({f"proj.{name}": x.contiguous() for name, x in parts.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization_config}, indent=2) + "\n")


def without_init(package):
    """These packages' `__init__` import whole model zoos, which need an older transformers."""
    sys.modules[package] = types.ModuleType(package)
    top, *rest = package.split(".")
    root = sys.modules[top].__path__[0] if rest else importlib.machinery.PathFinder.find_spec(top).origin
    sys.modules[package].__path__ = [str(Path(root, *rest) if rest else Path(root).parent)]


def transformers_fp8(folder, block, shape):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    quantizer = types.SimpleNamespace(quantization_config=config)
    stored = Fp8Quantize(quantizer).convert({"proj.weight": linear(*shape).weight})
    parts = {name.removeprefix("proj."): x for name, x in stored.items()}
    save(folder, parts, config.to_dict())
    return {"proj.weight": Fp8Dequantize(quantizer).convert(parts)["weight"]}


def compressed_tensors(folder, preset, shape=(ROWS, COLUMNS), **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({"proj": linear(*shape)})
    scheme, weight = q.preset_name_to_scheme(preset, ["Linear"]), model.proj.weight
    args = scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | changes)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups={"group_0": scheme}))

    # The smallest and largest weight under each scale, as llm-compressor's observer would find them.
    tile = args.block_structure or (shape[0] if args.strategy == "tensor" else 1, args.group_size or shape[1])
    high, low = (s * torch.max_pool2d(s * weight[None].float(), tile, ceil_mode=True)[0] for s in (1, -1))
    outer = generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(low, high, args, outer)
    found = {"weight_scale": scale, "weight_zero_point": zero_point, "weight_global_scale": outer}
    for name, x in model.proj.named_parameters():
        if name != "weight":
            x.copy_(found[name].to(x.dtype).reshape(x.shape) if name in found else torch.ones(x.shape))

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    parts = dict(model.proj.state_dict())
    save(folder, parts)
    compressor.update_config(folder)

    # Its `decompress` would round to bfloat16, so its steps are called here with wide scales.
    codes, zeros, scale = parts.get("weight"), parts.get("weight_zero_point"), parts["weight_scale"].float()
    if outer is not None:
        codes = unpack_fp4_from_uint8(parts["weight_packed"], *shape)
    elif codes is None:
        codes = unpack_from_int32(parts["weight_packed"], args.num_bits, shape)
        zeros = None if zeros is None else unpack_from_int32(zeros, args.num_bits, scale.shape, packed_dim=0)
    return {"proj.weight": q.dequantize(codes, scale, zeros, args, global_scale=parts.get("weight_global_scale"))}


def auto_gptq(folder, bits, group, symmetric, act_order):
    for package in ("auto_gptq", "auto_gptq.quantization", "auto_gptq.nn_modules"):
        without_init(package)
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    torch.cuda.synchronize = lambda: None  # It calls this on any device.
    layer = linear(dtype=torch.float32)
    solver, inputs = GPTQ(layer), torch.randn(1, 512, COLUMNS)
    solver.quantizer.configure(bits, perchannel=True, sym=symmetric)
    solver.add_batch(inputs, layer(inputs))
    scales, zeros, g_idx = solver.fasterquant(group_size=group, actorder=act_order)
    packed = QuantLinear(bits, group, COLUMNS, ROWS, bias=False)
    packed.pack(layer.half(), scales, zeros, g_idx)
    config = transformers.GPTQConfig(bits, group_size=group, desc_act=act_order, sym=symmetric)
    save(folder, packed.state_dict(), config.to_dict())
    return {"proj.weight": packed.float()(torch.eye(COLUMNS)).T}


def auto_awq(folder):
    for package in ("awq", "awq.modules.linear", "awq.quantize"):
        without_init(package)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    layer = linear(dtype=torch.float16)
    low, high = layer.weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
    scales = (high - low).T / 14  # One level to spare, as its packer does not clamp.
    packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales, zeros=(-low.T / scales).ceil())
    save(folder, packed.state_dict(), transformers.AwqConfig(4, GROUP).to_dict())
    return {"proj.weight": dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T}


def modelopt(folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    sizes = dict(vocab_size=4, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    mtq.quantize(model, getattr(mtq, recipe), lambda model: model(torch.arange(4)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    (folder / "generation_config.json").unlink()
    stored = load_file(folder / "model.safetensors")

    def decode(name):
        codes, scale = stored[name], stored[f"{name}_scale"]
        if codes.dtype != torch.uint8:
            return from_quantized_weight(codes, scale, "fp8", torch.float32)
        packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
        return packed.dequantize(scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16})

    return {name: decode(name) for name in stored if f"{name}_scale" in stored}


case = functools.partial
CASES = {
    "fp8_block": case(transformers_fp8, block=(128, 128), shape=(256, 256)),
    "fp8_tensor": case(transformers_fp8, block=None, shape=(ROWS, COLUMNS)),
    "ct_fp8_tensor": case(compressed_tensors, preset="FP8"),
    "ct_fp8_row": case(compressed_tensors, preset="FP8_DYNAMIC"),
    "ct_fp8_block": case(compressed_tensors, preset="FP8_BLOCK", shape=(144, 160)),
    "ct_int4": case(compressed_tensors, preset="W4A16", group_size=GROUP),
    "ct_int4_zero_points": case(compressed_tensors, preset="W4A16_ASYM", group_size=GROUP),
    "ct_int8": case(compressed_tensors, preset="W8A16", strategy="group", group_size=GROUP, symmetric=False),
    "ct_int8_unpacked": case(compressed_tensors, preset="W8A8"),
    "ct_nvfp4": case(compressed_tensors, preset="NVFP4"),
    "gptq_int4": case(auto_gptq, bits=4, group=GROUP, symmetric=True, act_order=False),
    "gptq_int4_act_order": case(auto_gptq, bits=4, group=GROUP, symmetric=False, act_order=True),
    "gptq_int8": case(auto_gptq, bits=8, group=-1, symmetric=False, act_order=False),
    "awq": auto_awq,
    "modelopt_fp8": case(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": case(modelopt, recipe="NVFP4_DEFAULT_CFG"),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        torch.manual_seed(0)
        (DATA / name).mkdir(parents=True, exist_ok=True)
        products = {key: (w.double() @ probe(w.shape[1])).tolist() for key, w in CASES[name](DATA / name).items()}
        (DATA / name / "products.json").write_text(json.dumps(products) + "\n")
