"""From prompts to new tokens: prefill in chunks, then sample a token at a time."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxkern._common import checks, promotion
from jaxkern._common.dispatch import Implementation
from jaxkern.qwen import sharding
from jaxkern.qwen.config import indices
from jaxkern.qwen.model import Model
from jaxkern.qwen.serving import State, step

PAGE_SIZE = 64
MIN_TOKENS = 1024  # For each prompt. Up to this many, prompts of all lengths share their compiled programs.
CACHE_FORMATS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    key: Array | None = None,
    **options: Any,
) -> list[list[int]]:
    """The new ids for each prompt, up to and including its first end-of-text token. The arguments are `stream`'s."""
    steps = stream(model, prompts, max_tokens=max_tokens, temperature=temperature, top_p=top_p, key=key, **options)
    new: list[list[int]] = [[] for _ in prompts]
    for tokens in steps:
        for i, token in tokens.items():
            new[i].append(token)
    return new


@promotion.standard
def stream(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    max_tokens: int,
    temperature: float = 0.0,
    top_p: float = 1.0,
    key: Array | None = None,
    stop_tokens: Sequence[int] | None = None,
    chunk_size: int = 512,
    steps_per_call: int | None = None,
    kv_format: str | None = None,
    delta_dtype: DTypeLike | None = None,
    implementation: Implementation | None = None,
) -> Iterator[dict[int, int]]:
    """Generates step by step. Each item maps the number of every unfinished prompt to its next token.

    Args:
        model: the weights.
        prompts: lists of token ids.
        max_tokens: the most new tokens for each prompt.
        temperature: divides the logits. 0 takes the likeliest token.
        top_p: sample among the fewest likeliest tokens whose probabilities sum to at least this.
        key: a PRNG key, which sampling needs.
        stop_tokens: those that end a text; by default `model.config.eos_token_id`.
        chunk_size: how many tokens of the prompts one call prefills.
        steps_per_call: how many decode steps one call takes. The host needs longer to launch a call than a GPU needs
            for a small step, so the default is 8, and 1 on a CPU. It does not change the tokens.
        kv_format: of the cache, as in `PagedKVCache.create`; by default the model's dtype.
        delta_dtype: of the delta rule's states, as in `State.create`.
        implementation: as for `logits`.
    """
    config = checks.instance("model", model, Model).config
    rows = [_prompt(f"prompts[{i}]", prompt, config.vocab_size) for i, prompt in enumerate(prompts)]
    max_tokens, chunk_size = checks.integer("max_tokens", max_tokens, 0), checks.integer("chunk_size", chunk_size)
    temperature, top_p = checks.number("temperature", temperature), checks.number("top_p", top_p, positive=True)
    if temperature < 0 or top_p > 1:
        raise ValueError(f"temperature is {temperature} and top_p {top_p}; they should be in [0, ∞) and (0, 1]")
    if temperature and key is None:
        raise ValueError(f"temperature is {temperature}, so sampling needs a key, such as key=jax.random.key(0)")
    usual = 1 if jax.default_backend() == "cpu" else 8
    steps = checks.integer("steps_per_call", usual if steps_per_call is None else steps_per_call)
    stops = config.eos_token_id if stop_tokens is None else indices("stop_tokens", stop_tokens)
    # None leaves a step of sampling out of the program.
    sampling = jax.device_put((key if temperature else None, temperature, top_p if top_p < 1 else None))

    def calls(live: np.ndarray) -> Iterator[tuple[Array, int]]:
        """Each call's tokens, `[steps, prompts]`, and how many of those steps count. Only `live` prompts decode."""
        lengths, ahead = np.array([len(row) for row in rows]), np.arange(steps)[:, None]
        page_size = math.gcd(PAGE_SIZE, config.moba_block_size)
        table, pages = _page_table(lengths + max_tokens, page_size)
        k_format = kv_format or CACHE_FORMATS[model.dtype]
        state = State.create(model, len(rows), pages, page_size, k_format=k_format, delta_dtype=delta_dtype)
        tokens = jnp.zeros(len(rows), jnp.int32)
        for chunk, bounds, seen in _chunks(rows, chunk_size):
            after, state = _prefill(implementation, model, state, table, sampling, chunk, bounds, seen)
            tokens = jnp.where(np.diff(bounds) > 0, after, tokens)
        yield tokens[None], 1
        for count in range(1, max_tokens, steps):
            kv_lens = np.where(live & (count + ahead < max_tokens), lengths + count + ahead, 0)
            (tokens, state), new = _decode(implementation, model, state, table, sampling, tokens, kv_lens)
            yield new, max_tokens - count

    def run() -> Iterator[dict[int, int]]:
        live = np.ones(len(rows), bool)
        # `pairwise` queues the next call before the host waits for this one's tokens, so the device never idles.
        for (tokens, wanted), _ in itertools.pairwise(itertools.chain(calls(live), [(None, 0)])):
            for new in np.asarray(tokens)[:wanted]:
                yield {int(i): int(new[i]) for i in np.flatnonzero(live)}
                live &= ~np.isin(new, stops)
                if not live.any():
                    return

    return run() if rows and max_tokens else iter(())


def _prompt(name: str, prompt: Any, vocabulary: int) -> np.ndarray:
    ids = np.asarray(prompt)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"{name} is {type(prompt).__name__}; it should be a list of integer token ids")
    if not ids.size:
        raise ValueError(f"{name} is empty; it should have at least one token")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise ValueError(f"{name} has the id {outside[0]}; the model's ids are 0 to {vocabulary - 1}")
    return ids.astype(np.int32)


def _page_table(lengths: np.ndarray, page_size: int) -> tuple[Array, int]:
    """Pages for sequences of these lengths, and the pool's size. Sizes go up in powers of two, since each compiles."""
    needed = -(-lengths // page_size)
    rounded = lambda pages: max(MIN_TOKENS // page_size, 1 << (int(pages) - 1).bit_length())
    entries = np.arange(rounded(needed.max()))
    table = np.where(entries < needed[:, None], (needed.cumsum() - needed)[:, None] + entries, -1)
    return jnp.asarray(table.astype(np.int32)), len(lengths) * rounded(-(-needed.sum() // len(lengths)))


def _chunks(rows: list[np.ndarray], size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Lays the prompts end to end and cuts them every `size` tokens: the tokens, `cu_seqlens` and `kv_lens` of each."""
    bounds, flat = np.cumsum([0, *map(len, rows)], dtype=np.int32), np.concatenate(rows)
    flat = np.pad(flat, (0, -len(flat) % size))
    for start in range(0, len(flat), size):
        lengths = np.clip(start + size - bounds[:-1], 0, np.diff(bounds))
        yield flat[start : start + size], np.clip(bounds - start, 0, size), lengths


def sample(logits: Array, key: Array | None, temperature: Any, top_p: Any) -> Array:
    """One token for each row of `logits`: the likeliest without a key. `top_p` may be None."""
    if key is None:
        return logits.argmax(-1).astype(jnp.int32)
    logits = (logits - logits.max(-1, keepdims=True)) / temperature
    if top_p is not None:
        ranked = lax.rev(jnp.sort(logits, -1), (logits.ndim - 1,))
        probabilities = jax.nn.softmax(ranked)
        needed = jnp.cumsum(probabilities, -1) - probabilities < top_p
        logits = jnp.where(logits >= jnp.where(needed, ranked, 0).min(-1, keepdims=True), logits, -jnp.inf)
    return jax.random.categorical(key, logits).astype(jnp.int32)


def _next(logits: Array, lengths: Array, key: Array | None, *settings: Any) -> Array:
    """Each prompt and position has its own key, so the draws do not depend on how the prompts were cut into chunks."""

    def one(logits: Array, row: Array, length: Array) -> Array:
        return sample(
            logits, None if key is None else functools.reduce(jax.random.fold_in, (row, length), key), *settings
        )

    return jax.vmap(one)(sharding.whole(logits), jnp.arange(len(logits)), lengths)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
@promotion.standard
def _prefill(
    implementation: Any, model: Model, state: State, table: Array, sampling: tuple, *chunk: Array
) -> tuple[Array, State]:
    """The token after each prompt's part of this chunk."""
    tokens, bounds, lengths = chunk
    slots = jnp.arange(len(table))
    logits, state = step(model, state, tokens, bounds, slots, table, lengths, implementation=implementation)
    return _next(logits, lengths, *sampling), state


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
@promotion.standard
def _decode(
    implementation: Any, model: Model, state: State, table: Array, sampling: tuple, tokens: Array, kv_lens: Array
) -> tuple[tuple[Array, State], Array]:
    """A step for each row of `kv_lens`, in which a length of 0 skips a sequence. Also returns every step's tokens."""

    def one(carry: tuple[Array, State], lengths: Array) -> tuple[tuple[Array, State], Array]:
        (tokens, state), bounds = carry, jnp.arange(len(table) + 1)
        indices = bounds, jnp.where(lengths > 0, bounds[:-1], -1), table, lengths
        logits, state = step(model, state, tokens, *indices, max_seqlen=1, implementation=implementation)
        tokens = _next(logits, lengths, *sampling)
        return (tokens, state), tokens

    return lax.scan(one, (tokens, state), kv_lens)
