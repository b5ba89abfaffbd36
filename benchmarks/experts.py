"""One layer of routed experts."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from benchmarks.case import Case, Script, Table
from benchmarks.noise import normal
from jaxkern._common.accuracy import limit
from jaxkern._weights import samples
from reference import experts as reference

DENSE = "bfloat16"
DISTINCT = 3  # A packed stack repeats this many random experts, each copy in memory of its own.
CHECKED_TOKENS = 4

TABLE = Table(
    "Routed experts",
    "`routed_experts` on one layer of Qwen3.5-35B-A3B: hidden size 2048, and each token picks 8 of 256 experts of 512, "
    "all equally likely. With skew, the `n`th most likely expert has a chance in proportion to `1/n`. The time "
    "includes sorting, gathering, SwiGLU and combining. That of the peers does not: they make only the products, from "
    "rows that are sorted beforehand. The bytes are those of the experts that are picked.",
)


class Layer(NamedTuple):
    tokens: int
    format: str = DENSE
    routing: str = "uniform"
    experts: int = 256
    top: int = 8
    inner: int = 512
    hidden: int = 2048

    def picks(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        noise = rng.gumbel(size=(1 if self.routing == "same" else self.tokens, self.experts))
        scores = noise - (self.routing == "skewed") * np.log1p(rng.permutation(self.experts))
        return np.broadcast_to(np.argsort(-scores)[:, : self.top].astype(np.int32), (self.tokens, self.top))


LAYERS = {
    "1_token/Q4_K": ("1 token, Q4_K", Layer(1, "Q4_K")),
    "64_tokens/Q4_K": ("64 tokens, Q4_K", Layer(64, "Q4_K")),
    "64_tokens/FP8": ("64 tokens, FP8 in blocks of 128 × 128", Layer(64, "FP8_BLOCKS")),
    "64_tokens/bfloat16": ("64 tokens", Layer(64)),
    "4096_tokens/Q4_K": ("4,096 tokens, Q4_K", Layer(4096, "Q4_K")),
    "4096_tokens/bfloat16": ("4,096 tokens", Layer(4096)),
    "4096_tokens/skewed": ("4,096 tokens, with skew", Layer(4096, routing="skewed")),
    "4096_tokens/same": ("4,096 tokens, all on the same 8 experts", Layer(4096, routing="same")),
    "4096_tokens/128_of_768": ("4,096 tokens, 128 experts of 768", Layer(4096, experts=128, inner=768)),
    "4096_tokens/top_10_of_512": ("4,096 tokens, 10 of 512 experts", Layer(4096, experts=512, top=10)),
    "32768_tokens/forward": ("32,768 tokens", Layer(32768)),
    "32768_tokens/backward": ("32,768 tokens, with backward", Layer(32768)),
}
WITH_PEERS = ("64_tokens/bfloat16", "4096_tokens/bfloat16", "32768_tokens/forward")


def _stack(layer: Layer, seed: int, rows: int, columns: int) -> Any:
    if layer.format == DENSE:
        return (normal(seed, layer.experts, rows, columns) * columns**-0.5).astype(DENSE)
    return samples.weight(layer.format, DISTINCT, rows, columns, seed=seed)[jnp.arange(layer.experts) % DISTINCT]


def inputs(layer: Layer) -> tuple:
    weights = jax.nn.softmax(normal(0, layer.tokens, layer.top))
    shapes = [(layer.inner, layer.hidden)] * 2 + [(layer.hidden, layer.inner)]
    stacks = (_stack(layer, seed, *shape) for seed, shape in enumerate(shapes, 2))
    return normal(1, layer.tokens, layer.hidden, dtype=DENSE), jnp.asarray(layer.picks()), weights, *stacks


def select(x: jax.Array) -> jax.Array:
    return x[np.unique(np.linspace(0, len(x) - 1, CHECKED_TOKENS, dtype=int))]


def _values(w: Any) -> jax.Array:
    return w.dequantize() if isinstance(w, jaxkern.QuantizedWeight) else w.astype(jnp.float32)


def _on_picked(x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: Any) -> jax.Array:
    """The definition, given only the experts that these few tokens pick."""
    own = jnp.arange(experts.size).reshape(experts.shape)
    return reference.routed_experts(x.astype(jnp.float32), own, weights, *(_values(w[experts.ravel()]) for w in stacks))


def expected(x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: Any) -> jax.Array:
    return _on_picked(select(x), select(experts), select(weights), *stacks)


def with_backward(x: jax.Array, experts: jax.Array, *rest: jax.Array, **options: Any) -> tuple:
    """x serves as the cotangent."""
    y, pull_back = jax.vjp(lambda x, *rest: jaxkern.routed_experts(x, experts, *rest, **options), x, *rest)
    return y, *pull_back(x)


def select_with_backward(results: tuple) -> tuple:
    return *map(select, results[:3]), *(gradient[-1:] for gradient in results[3:])


def expected_with_backward(x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: jax.Array) -> tuple:
    x = x.astype(jnp.float32)
    y, by_token = jax.vjp(lambda x, w: _on_picked(x, select(experts), w, *stacks), select(x), select(weights))
    share = jnp.sum(jnp.where(experts == len(stacks[0]) - 1, weights, 0), 1, keepdims=True)
    last = functools.partial(reference.routed_experts, x, jnp.zeros(share.shape, int), share)
    return y, *by_token(select(x)), *jax.vjp(last, *(_values(w[-1:]) for w in stacks))[1](x)


def _bytes(layer: Layer) -> int:
    bits = {DENSE: 16, "Q4_K": 4.5, "FP8_BLOCKS": 8}[layer.format]
    return round(len(np.unique(layer.picks())) * 3 * layer.inner * layer.hidden * bits / 8)


def _peers(layer: Layer) -> dict[str, Script]:
    args = np.bincount(layer.picks().ravel(), minlength=layer.experts).tolist(), layer.inner, layer.hidden
    return {
        "torch._grouped_mm": Script("torch", "benchmarks.peers.experts_torch", args, "experts"),
        "jax-linear-attention": Script("jla", "benchmarks.peers.experts_jla", args, "experts"),
    }


def cases() -> Iterator[Case]:
    for name, (label, layer) in LAYERS.items():
        backward, decodes = name.endswith("backward"), layer.tokens <= 64
        yield Case(
            f"experts/{name}",
            TABLE,
            label,
            functools.partial(inputs, layer),
            with_backward if backward else jaxkern.routed_experts,
            expected_with_backward if backward else expected,
            limit(jnp.bfloat16, gradient=backward),
            select_with_backward if backward else select,
            bytes=_bytes(layer) if decodes else None,
            flops=None if decodes else (18 if backward else 6) * layer.tokens * layer.top * layer.inner * layer.hidden,
            rounds=5 if layer.tokens == 1 else 1,
            peers=_peers(layer) if name in WITH_PEERS else {},
        )
