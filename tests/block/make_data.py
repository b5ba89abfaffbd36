"""Makes `tests/block/data` from transformers' own modules, with random weights.

    pip install torch transformers && python tests/block/make_data.py

The stored cases came from transformers 5.27.1 and torch 2.13.0.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.olmo_hybrid import modeling_olmo_hybrid as olmo
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next
from transformers.models.qwen4 import modeling_qwen4 as qwen4

DATA = Path(__file__).parent / "data"
SIZES = {
    "hidden_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rms_norm_eps": 1e-3,  # Large enough to be missed.
}


def randomize(module):
    """The default norms are 0 or 1 and the default decay is fast, which would hide mistakes."""
    for name, weight in module.named_parameters():
        weight.normal_(-2.0 if name.endswith("A_log") else 0.0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    return module.eval()


def block(name, config, norm, mixer):
    layer = torch.nn.ModuleDict(
        {"input_layernorm": norm(config.hidden_size, config.rms_norm_eps), "linear_attn": mixer(config, 0)}
    )
    randomize(layer)
    x = torch.randn(2, 70, config.hidden_size)
    y = x + layer["linear_attn"](layer["input_layernorm"](x))
    tensors = {f"model.layers.0.{key}": weight.numpy() for key, weight in layer.state_dict().items()}
    np.savez(DATA / f"{name}.npz", config=json.dumps(config.to_dict()), x=x.numpy(), y=y.numpy(), **tensors)


def gates():
    """The stored Qwen3.5 layer in Qwen4's module, for its sigmoid output gate, and in OLMo-Hybrid's, for its beta."""
    with np.load(DATA / "qwen3_5.npz") as file:
        stored = {key.removeprefix("model.layers.0."): torch.tensor(file[key]) for key in file if key != "config"}
    weights = {key.removeprefix("linear_attn."): w for key, w in stored.items() if key.startswith("linear_attn.")}
    sigmoid = qwen4.Qwen4TextGatedDeltaNet(transformers.Qwen4TextConfig(**SIZES, output_gate_type="sigmoid"), 0)
    sigmoid.load_state_dict(weights)
    config = transformers.OlmoHybridConfig(**SIZES, num_attention_heads=2, linear_allow_neg_eigval=True)
    doubled = olmo.OlmoHybridGatedDeltaNet(config, 0)
    doubled.o_norm.variance_epsilon = SIZES["rms_norm_eps"]
    names = dict(g_proj="in_proj_z", a_proj="in_proj_a", b_proj="in_proj_b", o_proj="out_proj", o_norm="norm")
    renamed = {f"{new}.weight": weights[f"{old}.weight"] for new, old in names.items()}
    renamed |= {key: weights[key] for key in ("conv1d.weight", "A_log", "dt_bias")}
    parts = weights["in_proj_qkv.weight"].split([doubled.key_dim, doubled.key_dim, doubled.value_dim])
    doubled.load_state_dict(renamed | {f"{p}_proj.weight": w for p, w in zip("qkv", parts, strict=True)})
    norm = qwen3_5.Qwen3_5RMSNorm(SIZES["hidden_size"], SIZES["rms_norm_eps"])
    norm.weight.copy_(stored["input_layernorm.weight"])
    x = norm(stored["x"])
    np.savez(DATA / "gates.npz", output_gate_type=sigmoid(x)[0], linear_allow_neg_eigval=doubled(x)[0])


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    DATA.mkdir(exist_ok=True)
    block("qwen3_5", transformers.Qwen3_5TextConfig(**SIZES), qwen3_5.Qwen3_5RMSNorm, qwen3_5.Qwen3_5GatedDeltaNet)
    next_config = transformers.Qwen3NextConfig(**SIZES)
    block("qwen3_next", next_config, qwen3_next.Qwen3NextRMSNorm, qwen3_next.Qwen3NextGatedDeltaNet)
    gates()
