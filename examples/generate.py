"""Greedy text generation with a dense Qwen3.5 model, built from jaxkern's block, RoPE and paged cache.

python examples/generate.py Qwen/Qwen3.5-0.8B "The capital of France is" "1, 1, 2, 3, 5,"
python examples/generate.py --random 8      # tokens a second for 8 prompts, at that model's shapes
"""

import argparse
import json
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern
from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, PagedKVCache, Projection

PAGE = 64
FORMATS = {"bfloat16": "bf16", "float32": "fp32"}
QWEN3_5_0_8B = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def load(folder, dtype):
    """The text model's config and weights, from a Hugging Face folder."""
    from safetensors.flax import load_file

    whole = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config = whole.get("text_config", whole)
    if config.get("model_type") != "qwen3_5_text" or config["rope_parameters"].get("rope_type", "default") != "default":
        raise ValueError(f"{folder} should hold a dense Qwen3.5 model with the default RoPE")
    if "quantization_config" in whole or config.get("attention_bias"):
        raise ValueError(f"{folder} has quantised weights or attention biases, which this example does not read")
    files = sorted(folder.glob("*.safetensors"))
    tensors = {name.replace("language_model.", ""): x for file in files for name, x in load_file(file).items()}
    matrix = lambda name: tensors[f"{name}.weight"].astype(dtype)
    scale = lambda name: 1 + tensors[f"{name}.weight"].astype(jnp.float32)

    def attention(at):
        q_and_gate = matrix(f"{at}self_attn.q_proj").reshape(-1, 2, config["head_dim"], config["hidden_size"])
        q, gate = (q_and_gate[:, i].reshape(-1, config["hidden_size"]) for i in range(2))
        matrices = {part: matrix(f"{at}self_attn.{part}_proj") for part in "kvo"}
        norms = {part: scale(f"{at}self_attn.{part}") for part in ("q_norm", "k_norm")}
        return {"norm": scale(f"{at}input_layernorm"), "q": q, "gate": gate, **matrices, **norms}

    def layer(at, kind):
        mixer = GatedDeltaNetParams.from_hf(config, tensors, at) if kind == "linear_attention" else attention(at)
        mlp = {part: matrix(f"{at}mlp.{part}_proj") for part in ("gate", "up", "down")}
        return {"mixer": mixer, "norm": scale(f"{at}post_attention_layernorm"), **mlp}

    layers = [layer(f"model.layers.{i}.", kind) for i, kind in enumerate(config["layer_types"])]
    embedding = matrix("model.embed_tokens")
    head = embedding if whole.get("tie_word_embeddings") or config.get("tie_word_embeddings") else matrix("lm_head")
    return config, {"embedding": embedding, "layers": layers, "norm": scale("model.norm"), "head": head}


def random_weights(config, dtype):
    """For timing. Layers of a kind hold equal values, in separate memory."""
    key, hidden, size, inner = jax.random.key(0), config["hidden_size"], config["head_dim"], config["intermediate_size"]
    matrix = lambda rows, columns=hidden: jax.random.normal(key, (rows, columns), dtype) * columns**-0.5
    q, kv = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    block = GatedDeltaNetParams.init(key, hidden, *heads, dtype=dtype)
    attention = {"q": matrix(q), "gate": matrix(q), "k": matrix(kv), "v": matrix(kv), "o": matrix(hidden, q)}
    attention |= {"norm": jnp.ones(hidden), "q_norm": jnp.ones(size), "k_norm": jnp.ones(size)}
    mlp = {"norm": jnp.ones(hidden), "gate": matrix(inner), "up": matrix(inner), "down": matrix(hidden, inner)}
    layers = [{"mixer": block if kind == "linear_attention" else attention, **mlp} for kind in config["layer_types"]]
    embedding = matrix(config["vocab_size"])
    return {
        "embedding": embedding,
        "layers": jax.tree.map(jnp.copy, layers),
        "norm": jnp.ones(hidden),
        "head": embedding,
    }


def rms_norm(config, x, scale):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config["rms_norm_eps"]) * scale).astype(x.dtype)


def attend(config, w, x, cache, page_table, positions):
    q, k, v, gate = jaxkern.fused_projections(rms_norm(config, x, w["norm"]), [w["q"], w["k"], w["v"], w["gate"]])
    q, k, v = (y.reshape(*positions.shape, -1, config["head_dim"]) for y in (q, k, v))
    rope, eps = config["rope_parameters"], config["rms_norm_eps"]
    rotary = int(config["head_dim"] * rope.get("partial_rotary_factor", 0.25))
    q, k = jaxkern.qk_norm_rope(
        q, k, positions, w["q_norm"], w["k_norm"], rotary_dim=rotary, theta=rope["rope_theta"], eps=eps
    )
    slots = jaxkern.kv_slots(cache, page_table, jnp.arange(len(x))[:, None], positions)
    cache = jaxkern.append_kv(cache, k, v, slots)
    out = jaxkern.paged_attention(q, cache, page_table, positions[:, -1] + 1).reshape(gate.shape)
    ((x, _),) = jaxkern.fused_projections(out * jax.nn.sigmoid(gate), [Projection(w["o"]).residual(x)])
    return x, cache


def forward(config, weights, tokens, positions, states, page_table):
    """The logits after `tokens [B, T]`, and each layer's new state or cache. Negative positions are left padding."""
    x, new_states = weights["embedding"][tokens], []
    rows = jnp.arange(len(tokens) + 1)
    for w, state in zip(weights["layers"], states, strict=True):
        if isinstance(state, PagedKVCache):
            x, state = attend(config, w["mixer"], x, state, page_table, positions)
        elif tokens.shape[1] > 1:
            x, state = jaxkern.gated_delta_net(w["mixer"], x, state, segment_ids=jnp.minimum(positions, 0))
        else:  # The batch of states is also a pool, which the ragged form updates in place.
            x, state = jaxkern.ragged_gated_delta_net(w["mixer"], x[:, 0], state, rows, rows[:-1], max_seqlen=1)
            x = x[:, None]
        (inner,) = jaxkern.fused_projections(rms_norm(config, x, w["norm"]), [Projection(w["gate"], w["up"])])
        ((x, _),) = jaxkern.fused_projections(inner, [Projection(w["down"]).residual(x)])
        new_states.append(state)
    head = Projection(weights["head"], dtype=jnp.float32)
    return jaxkern.fused_projections(rms_norm(config, x[:, -1], weights["norm"]), [head])[0], new_states


def generate(config, weights, tokens, lengths, *, steps):
    """`steps` more tokens for each left-padded prompt, `[B, steps]`, and the logits that chose them."""
    (batch, longest), dtype = tokens.shape, weights["embedding"].dtype
    page_table = jnp.arange(batch * -(-(longest + steps) // PAGE)).reshape(batch, -1)
    cache_shape = page_table.size, PAGE, config["num_key_value_heads"], config["head_dim"]
    states = [
        GatedDeltaNetState.zeros(w["mixer"], batch, dtype)
        if isinstance(w["mixer"], GatedDeltaNetParams)
        else PagedKVCache.create(*cache_shape, k_format=FORMATS[dtype.name])
        for w in weights["layers"]
    ]
    first, states = forward(config, weights, tokens, jnp.arange(-longest, 0) + lengths[:, None], states, page_table)

    def step(carry, n):
        token, states = carry
        logits, states = forward(config, weights, token[:, None], lengths[:, None] + n, states, page_table)
        token = logits.argmax(-1)
        return (token, states), (token, logits)

    token = first.argmax(-1)
    _, later = lax.scan(step, (token, states), jnp.arange(steps - 1))
    return jax.tree.map(lambda head, rest: jnp.concatenate([head[None], rest]).swapaxes(0, 1), (token, first), later)


def pad(prompts):
    lengths = np.array([len(prompt) for prompt in prompts])
    if not lengths.all():
        raise ValueError("a prompt is empty")
    return np.stack([np.pad(prompt, (lengths.max() - len(prompt), 0)) for prompt in prompts]), lengths


def timed(config, weights, prompts, steps):
    print("Compiling…", flush=True)
    run = jax.jit(lambda *args: generate(config, *args, steps=steps)[0])
    run(weights, *pad(prompts)).block_until_ready()
    start = time.perf_counter()
    tokens = np.asarray(run(weights, *pad(prompts)))
    print(
        f"{tokens.size / (time.perf_counter() - start):,.0f} tokens a second for {len(prompts)} prompts, with prefill"
    )
    return tokens


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--random", type=int, metavar="PROMPTS", help="time random weights, in place of a model")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--dtype", choices=FORMATS, default="bfloat16")
    args = parser.parse_args(argv)
    if (args.model is None) == (args.random is None) or args.steps < 1:
        parser.error("give either a model or --random, and at least one step")
    if args.model is None:
        prompts = [np.arange(128 - i % 64) for i in range(args.random)]
        timed(QWEN3_5_0_8B, random_weights(QWEN3_5_0_8B, args.dtype), prompts, args.steps)
        return

    folder = Path(args.model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        folder = Path(snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"]))
    config, weights = load(folder, args.dtype)
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
    rows = timed(config, weights, [tokenizer.encode(prompt).ids for prompt in args.prompts], args.steps)
    for prompt, row in zip(args.prompts, rows, strict=True):
        ended = np.isin(row, config.get("eos_token_id")).cumsum() > 0
        print(f"\n{prompt}{tokenizer.decode(row[~ended].tolist())}")


if __name__ == "__main__":
    main()
