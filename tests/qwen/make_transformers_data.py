"""Makes the small checkpoints in `tests/qwen/data`, with the logits and gradients that transformers gives for them.

    pip install torch transformers && python tests/qwen/make_transformers_data.py

The stored cases came from transformers 5.27.1 and torch 2.13.0. With folders that `qwen.save` wrote as arguments, it
instead adds `transformers.npz` to each, and fails unless transformers finds exactly the tensors that it expects.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent / "data"
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rms_norm_eps": 1e-3,  # Large enough to be missed.
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 24,
}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "qwen3_5": lambda: transformers.Qwen3_5TextConfig(
        **SIZES, intermediate_size=48, rope_parameters=YARN, max_position_embeddings=256, tie_word_embeddings=True
    ),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeTextConfig(**SIZES, **EXPERTS, rope_parameters=ROPE),
    "qwen3_next": lambda: transformers.Qwen3NextConfig(
        **SIZES, **EXPERTS, intermediate_size=16, rope_parameters=ROPE, mlp_only_layers=[0], norm_topk_prob=False
    ),
}


def make(name):
    config = CONFIGS[name]()
    lm = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():  # The default norms are 0 or 1 and the default decay is fast, which would hide mistakes.
        for key, weight in lm.named_parameters():
            weight.normal_(-2.0 if key.endswith("A_log") else 0.0, weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.5)
    lm.save_pretrained(DATA / name)
    (DATA / name / "generation_config.json").unlink()

    tokens, targets = torch.randint(config.vocab_size, (2, 2, 70))
    targets[0, :9] = -100
    logits = lm(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    prompt = tokens[:1, :21]
    greedy = lm.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False)[0, 21:]
    results = {"tokens": tokens, "targets": targets, "logits": logits, "loss": loss, "greedy": greedy}
    results |= {f"gradient of {key}": weight.grad for key, weight in lm.named_parameters()}
    np.savez(DATA / f"{name}.npz", **{key: x.detach().numpy() for key, x in results.items()})


def read_back(folder):
    lm, found = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    tokens = torch.randint(lm.config.vocab_size, (1, 20))
    np.savez(Path(folder) / "transformers.npz", tokens=tokens.numpy(), logits=lm(tokens).logits.detach().numpy())


if __name__ == "__main__":
    torch.manual_seed(0)
    for argument in sys.argv[1:] or CONFIGS:
        (read_back if sys.argv[1:] else make)(argument)
