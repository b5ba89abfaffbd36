"""A `Config` from a GGUF file's metadata and the names of its tensors."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxkern._checkpoints.settings import Settings
from jaxkern.qwen.config import FULL, LINEAR, Config

MODEL_TYPES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", "qwen3next": "qwen3_next"}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}


def read(metadata: Mapping[str, Any], names: Collection[str]) -> tuple[Config, str]:
    """The config, and a pattern for the tensors of the draft layers, which follow the model's own."""
    whole = Settings("metadata", metadata)
    architecture = whole.choice("general.architecture", MODEL_TYPES)
    found = whole.under(f"{architecture}.")
    blocks = found.integer("block_count")
    count = blocks - found.integer("nextn_predict_layers", 0, minimum=0)
    sizes = {name: _one_size(found, key) for name, key in _SIZES.items()}
    head = found.integer("attention.key_length")
    config = sizes | {
        "model_type": MODEL_TYPES[architecture],
        "vocab_size": len(whole.get("tokenizer.ggml.tokens", ())) or found.integer("vocab_size"),
        "layer_types": [FULL if f"blk.{i}.attn_q.weight" in names else LINEAR for i in range(count)],
        "mlp_only_layers": [i for i in range(count) if f"blk.{i}.ffn_gate_inp.weight" not in names],
        "linear_value_head_dim": found.integer("ssm.inner_size") // found.integer("ssm.time_step_rank"),
        "rms_norm_eps": found.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": found.number("rope.freq_base", 10000.0),
        "partial_rotary_factor": found.integer("rope.dimension_count", head) / head,
        "rope_parameters": _scaling(found.under("rope.scaling.")),
        "tie_word_embeddings": "output.weight" not in names,
        "eos_token_id": _ends(whole.under("tokenizer.ggml.")),
    }
    return Config.from_dict(config), "|".join(rf"blk\.{i}\..*" for i in range(count, blocks))


def _one_size(found: Settings, key: str) -> Any:
    """Some writers give a size for each layer, with 0 where it does not apply."""
    size = found.get(key, None)
    if not isinstance(size, list):
        return size
    if len(used := set(size) - {0}) > 1:
        raise ValueError(f"{found.name(key)} is {size}; it should be the same in every layer")
    return next(iter(used), None)


def _scaling(found: Settings) -> dict[str, Any]:
    factor = found.get("factor", 0)
    # As in llama.cpp, a factor with no type means linear scaling.
    kind = found.choice("type", ("none", "yarn"), "linear" if factor not in (0, 1) else "none")
    if kind == "none":
        return {}
    factor = found.number("factor")
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": found.get("original_context_length", None),
        "attention_factor": (1 + 0.1 * math.log(max(factor, 1))) * found.number("attn_factor", 1.0),
        "beta_fast": found.get("yarn_beta_fast", None),
        "beta_slow": found.get("yarn_beta_slow", None),
    }
    found.finish(skip=["finetuned"])
    return rope


def _ends(tokenizer: Settings) -> list[int]:
    """The listed ends of text, and the two tokens that end Qwen's documents and turns."""
    ends = [tokenizer.get(key, None) for key in ("eos_token_id", "eot_token_id")] + tokenizer.get("eos_token_ids", [])
    ends += [i for i, token in enumerate(tokenizer.get("tokens", ())) if token in ("<|endoftext|>", "<|im_end|>")]
    return [end for end in ends if end is not None]
