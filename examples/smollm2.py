"""Runs SmolLM2-135M-Instruct on `paged_attention`, and shows what each cache format, and MoBA, costs it.

    pip install ".[examples]"
    python examples/smollm2.py [--text FILE] [--tokens N] [--formats turbo4 bf16/turbo3 ...] [--moba 128x7 ...]

It downloads the model (270 MB) from Hugging Face, and runs on a CPU or a GPU.
"""

import argparse
import functools
import json
import pathlib
import pydoc_data.topics
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.flax import load_file
from tokenizers import CompiledTokenizer, Tokenizer

import jaxkern

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE, CHUNK = 16, 512
FORMATS = ["fp8", "turbo8", "nvfp4", "turbo4", "turbo3", "turbo2", "bf16/turbo4", "bf16/turbo3", "bf16/turbo2"]
FORMATS += ["fp8/turbo4", "turbo4/bf16"]
MOBA = ["128x15", "128x7", "32x31", "128x3"]
TOPICS = "objects", "execmodel", "exceptions", "comparisons", "calls"  # Of the language reference that Python ships.


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int
    max_position_embeddings: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Moba(NamedTuple):
    block_size: int
    top_k: int

    @staticmethod
    def parse(text: str) -> "Moba":
        if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)) or int(match[1]) % PAGE_SIZE:
            raise argparse.ArgumentTypeError(f"{text!r} should be like 128x7: a multiple of {PAGE_SIZE}, and top_k")
        return Moba(*map(int, match.groups()))

    def share_seen(self, tokens: int) -> float:
        """Of the pairs of a query and a key that dense attention has."""
        earlier, within = divmod(np.arange(tokens), self.block_size)
        return np.sum(np.minimum(earlier, self.top_k) * self.block_size + within + 1) / (tokens * (tokens + 1) / 2)


def load() -> tuple[Config, dict, CompiledTokenizer]:
    """The weights come in float32, with the layers stacked."""
    settings = json.loads(pathlib.Path(hf_hub_download(MODEL, "config.json")).read_text())
    config = Config(*(settings[field] for field in Config._fields))
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    get = lambda name: np.asarray(tensors[f"model.{name}.weight"], np.float32)
    names = ["input_layernorm", "post_attention_layernorm"]
    names += [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    stacked = lambda name: np.stack([get(f"layers.{i}.{name}").T for i in range(config.num_hidden_layers)])
    layers = {name.split(".")[-1]: stacked(name) for name in names}
    weights = jax.device_put({"embedding": get("embed_tokens"), "norm": get("norm"), "layers": layers})
    return config, weights, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def new_cache(config: Config, formats: str, tokens: int, key_means: bool = False) -> jaxkern.PagedKVCache:
    """One pool for all layers. `formats` is one name, or those of K and V, as in `bf16/turbo4`."""
    k_format, _, v_format = formats.partition("/")
    shape = config.num_hidden_layers * -(-tokens // PAGE_SIZE), PAGE_SIZE, config.num_key_value_heads, config.head_dim
    return jaxkern.PagedKVCache.create(*shape, k_format=k_format, v_format=v_format or None, key_means=key_means)


@functools.partial(jax.jit, static_argnums=(0, 5), donate_argnums=2)
def forward(
    config: Config, weights: dict, cache: jaxkern.PagedKVCache, tokens: jax.Array, start: int, moba: Moba | None = None
) -> tuple[jaxkern.PagedKVCache, jax.Array]:
    """Continues the cached sequence from position `start`, and returns each token's logits for the next."""
    positions = start + jnp.arange(len(tokens))
    angles = positions[:, None, None] * config.rope_theta ** -jnp.arange(0, 1, 2 / config.head_dim)
    q_dtype = jnp.float32 if cache.k_format == "fp32" else jnp.bfloat16
    attend = functools.partial(jaxkern.paged_moba_attention, **moba._asdict()) if moba else jaxkern.paged_attention

    def norm(x: jax.Array, weight: jax.Array) -> jax.Array:
        return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + config.rms_norm_eps) * weight

    def rope(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    def layer(carry: tuple, own: tuple) -> tuple:
        (x, cache), (w, table) = carry, own
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{name}_proj"]).reshape(len(x), -1, config.head_dim) for name in "qkv")
        cache = jaxkern.append_kv(cache, rope(k), v, jaxkern.kv_slots(cache, table, np.int32(0), positions))
        out = attend(rope(q).astype(q_dtype)[None], cache, table, positions[-1:] + 1)
        x += out.reshape(x.shape) @ w["o_proj"]
        h = norm(x, w["post_attention_layernorm"])
        return (x + (jax.nn.silu(h @ w["gate_proj"]) * (h @ w["up_proj"])) @ w["down_proj"], cache), None

    tables = jnp.arange(cache.num_pages).reshape(config.num_hidden_layers, 1, -1)
    (x, cache), _ = lax.scan(layer, (weights["embedding"][tokens], cache), (weights["layers"], tables))
    return cache, norm(x, weights["norm"]) @ weights["embedding"].T


def generate(
    config: Config, weights: dict, tokenizer: CompiledTokenizer, formats: str, question: str, most: int = 48
) -> str:
    """The greedy answer."""
    tokens = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids
    cache, prompt, done = new_cache(config, formats, len(tokens) + most), len(tokens), 0
    while len(tokens) < prompt + most and tokens[-1] != config.eos_token_id:
        cache, logits = forward(config, weights, cache, np.array(tokens[done:]), done)
        done, tokens = len(tokens), [*tokens, int(logits[-1].argmax())]
    return tokenizer.decode(tokens[prompt:])


def predict(
    config: Config, weights: dict, formats: str, tokens: np.ndarray, moba: Moba | None = None
) -> tuple[float, list[jax.Array]]:
    """The cache's bytes a token, and the log probabilities after each token, by a chunked prefill."""
    cache, chunks = new_cache(config, formats, len(tokens), key_means=moba is not None), []
    for start in range(0, len(tokens), CHUNK):
        cache, logits = forward(config, weights, cache, tokens[start : start + CHUNK], start, moba)
        chunks.append(jax.nn.log_softmax(logits))
    return cache.nbytes * config.num_hidden_layers / (cache.num_pages * PAGE_SIZE), chunks


@jax.jit
def compare(got: list[jax.Array], baseline: list[jax.Array], targets: jax.Array) -> tuple[jax.Array, ...]:
    """Perplexity; the mean KL divergence from the baseline, in nats; and how often the likeliest token is the same."""
    ours, theirs = jnp.concatenate(got), jnp.concatenate(baseline)
    perplexity = jnp.exp(-jnp.take_along_axis(ours, targets[:, None], axis=1).mean())
    return (
        perplexity,
        jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=1).mean(),
        jnp.mean(ours.argmax(1) == theirs.argmax(1)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 file to score; by default Python's own reference")
    parser.add_argument("--tokens", type=int, default=3072, help="how many of its tokens to score")
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="to compare with bf16: a name, or K/V")
    settings = [Moba.parse(text) for text in MOBA]
    parser.add_argument(
        "--moba", nargs="*", type=Moba.parse, default=settings, help="to compare with dense: SIZExTOP_K"
    )
    parser.add_argument(
        "--question", default="Why is the sky blue?", help="to answer with bf16 and bf16/turbo4, if any"
    )
    args = parser.parse_args()

    try:
        text = args.text.read_text("utf-8") if args.text else "\n".join(pydoc_data.topics.topics[x] for x in TOPICS)
        config, weights, tokenizer = load()
        for formats in args.formats:
            new_cache(config, formats, 1)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    tokens = np.array(tokenizer.encode(text).ids[: args.tokens + 1])
    if not 0 < args.tokens <= config.max_position_embeddings or len(tokens) < 2:
        parser.error(f"there should be from 1 to {config.max_position_embeddings} tokens to score")

    for formats in ("bf16", "bf16/turbo4") if args.question else ():
        print(f"{formats}: {generate(config, weights, tokenizer, formats, args.question)}\n", flush=True)

    def report(heading: str, predictions: list[jax.Array]) -> None:
        perplexity, divergence, same = map(float, compare(predictions, baseline[1], tokens[1:]))
        print(f"| {heading} | {perplexity:.2f} | {divergence:.4f} | {same:.1%} |", flush=True)

    print(f"On {len(tokens) - 1} tokens:\n")
    print("| K/V | Bytes a token | Perplexity | KL from bf16 | Same top token |\n|---|---|---|---|---|")
    baseline = predict(config, weights, "bf16", tokens[:-1])
    for formats in ("bf16", *args.formats):
        size, predictions = baseline if formats == "bf16" else predict(config, weights, formats, tokens[:-1])
        report(f"`{formats}` | {size:,.0f}", predictions)

    if args.moba:
        print("\n| Attention | Keys seen | Perplexity | KL from dense | Same top token |\n|---|---|---|---|---|")
        report("Dense | 100%", baseline[1])
    for moba in args.moba:
        heading = f"{moba.top_k} blocks of {moba.block_size} | {moba.share_seen(len(tokens) - 1):.0%}"
        report(heading, predict(config, weights, "bf16", tokens[:-1], moba)[1])


if __name__ == "__main__":
    main()
