"""The shapes of three published models, as configs for `init`."""

from typing import Any

_SHARED = {
    "model_type": "qwen3_5",
    "vocab_size": 248320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "rope_theta": 1e7,
}
_EXPERTS: dict[str, Any] = {"num_experts": 256, "num_experts_per_tok": 8}
_EXPERTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "model_type": "qwen3_5_moe"}

PRESETS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": _SHARED
    | {"num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584, "tie_word_embeddings": True}
    | {"num_attention_heads": 8, "linear_num_value_heads": 16},
    "Qwen3.5-9B": _SHARED
    | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4},
    "Qwen3.5-35B-A3B": _SHARED | _EXPERTS | {"num_hidden_layers": 40, "hidden_size": 2048},
}
