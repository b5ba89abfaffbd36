"""Whole Qwen3.5 models with random weights: a decode step, a long prefill, and a loss with its gradients."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks import noise
from benchmarks.case import Case, Table
from jaxkern import Bundle, PagedKVCache, QuantizedWeight, qwen
from jaxkern.qwen import layers, training
from jaxkern.qwen.config import FULL, LINEAR

CONTEXT, TOKENS, PAGE, PERIOD, STEPS = 4096, 8192, 64, 4, 8
# Rounding can change a token's last expert, which alone moves the checked state by more than its limit. So the MoE
# model is not among those that are also timed over several steps.
HOST_BOUND = ("9B", "Q4_K", 1), ("0.8B", None, 1)
DECODE = Table(
    "Whole models: decode",
    f"One `qwen.step` for sequences of {CONTEXT:,} tokens, from token ids to logits, in place. Q4_K models have a Q6_K "
    "head. The copy rate counts the weights that a step reads, keys and values once, and the delta state twice. The "
    "host's time to launch a step grows with the model's arrays, and can exceed the kernels' time; "
    "a `Bundle` has fewer arrays, and `qwen.generate` takes several steps in a call. The "
    "XLA form checks the fifth layer's new state, which depends on every kind of layer.",
)
LONG = Table(
    "Whole models: prefill and training",
    f"One sequence of {TOKENS:,} tokens in bfloat16. Training is `qwen.loss` and its gradients, with no recomputation "
    "or optimiser. TFLOP/s counts the matrices and causal attention, and not the delta rule.",
)
# Both sides round to bfloat16 in every layer, so these catch a broken model. The tests hold each operation closer.
STATE_LIMIT, GRADIENT_LIMIT = 0.05, 0.15


def _model(name: str, format: str | None) -> qwen.Model:
    """Layers of a kind hold equal values, in separate memory, so that the program that makes them is small."""
    config = qwen.Config.from_dict(qwen.PRESETS[f"Qwen3.5-{name}"])
    model = qwen.init(jax.random.key(0), dataclasses.replace(config, layer_types=(LINEAR, FULL)), weight_format=format)
    model = dataclasses.replace(model, layers=tuple(model.layers[kind == FULL] for kind in config.layer_types))
    if format is not None:
        head = noise.normal(1, *model.embedding.shape, dtype=jnp.bfloat16) * config.hidden_size**-0.5
        field = "embedding" if model.head is None else "head"
        model = dataclasses.replace(model, **{field: QuantizedWeight.quantize(head, "Q6_K")})  # type: ignore[arg-type]
    return dataclasses.replace(model, config=config)


def _tokens(model: qwen.Model, *shape: int) -> Array:
    return jax.random.randint(jax.random.key(2), shape, 0, model.config.vocab_size)


def _step_inputs(name: str, format: str | None, batch: int, new: int, length: int) -> tuple:
    model, table = _model(name, format), jnp.arange(batch * length // PAGE).reshape(batch, -1)
    fill = functools.cache(lambda shape, dtype: noise.normal(3, *shape, dtype=dtype))
    state = jax.tree.map(lambda x: fill(x.shape, x.dtype), qwen.State.create(model, batch, table.size, PAGE))
    rows = jnp.arange(batch + 1)
    return model, state, _tokens(model, batch * new), rows * new, rows[:-1], table, jnp.full(batch, length)


def _fifth_state(results: tuple) -> Array:
    return results[1].layers[PERIOD].v_conv[:, -1]


def _scanned(model: qwen.Model, state: qwen.State, *indices: Array, **options: Any) -> tuple:
    """The same step several times in one program, so that the host launches it once."""
    step = lambda state, _: qwen.step(model, state, *indices, **options)[::-1]
    return lax.scan(step, state, length=STEPS)[::-1]


def _bundled(inputs: Any) -> tuple:
    model, *rest = inputs()
    return Bundle.of(model), *rest


def _opening(f: Any) -> Any:
    return lambda bundle, *rest: f(bundle.open(), *rest)


def _five_layers(f: Any, model: qwen.Model, state: qwen.State, *indices: Array, **options: Any) -> Array:
    start = dataclasses.replace(model, layers=model.layers[: PERIOD + 1]), qwen.State(state.layers[: PERIOD + 1])
    return _fifth_state(f(*start, *indices, **options, implementation="xla"))


def _training_inputs(name: str) -> tuple:
    model = _model(name, None)
    return model, *_tokens(model, 2, 1, TOKENS)


def _last_gradient(model: qwen.Model, tokens: Array, targets: Array) -> Array:
    """That of the last layer's `v_proj`, by the XLA form. Further back, bfloat16's own error is too large for a check.

    Layers of a kind are equal, so loops over one of each give the same result, and compile far sooner.
    """
    linear, full, positions = model.layers[0], model.layers[-1], jnp.arange(tokens.shape[1])[None]
    run = lambda layer, x: training.run_layer(model.config, "xla", layer, x, positions, None)
    one = lambda i, x: lax.cond((i + 1) % PERIOD == 0, lambda: run(full, x), lambda: run(linear, x))
    x = lax.fori_loop(0, len(model.layers) - 1, one, layers.embed(model, tokens))

    @jax.checkpoint
    def piece(pair: tuple) -> Array:
        logits = layers.unembed(layers.head(model), layers.rms_norm(model.config, pair[0], model.norm), "xla")
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), pair[1][:, None], -1).mean()

    loss = lambda last: lax.map(piece, (run(last, x).reshape(16, -1, x.shape[-1]), targets.reshape(16, -1))).mean()
    return jax.grad(loss)(full).mixer.v_proj


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _decode_bytes(model: qwen.Model, state: qwen.State, tokens: Any, *_: Any) -> int:
    c, experts = model.config, [layer.mlp.experts for layer in model.layers if isinstance(layer.mlp, qwen.MoE)]
    unread = _bytes(experts) * (1 - c.num_experts_per_tok / c.num_experts) ** len(tokens) if experts else 0
    pools = sum(_bytes(pool) * (1 if isinstance(pool, PagedKVCache) else 2) for pool in state.layers)
    return _bytes((model.layers, layers.head(model))) - round(unread) + pools


def _forward_flops(model: qwen.Model, with_head: bool) -> int:
    """For a dense bfloat16 model, whose weights have as many bytes as a token takes operations."""
    c = model.config
    attention = 2 * TOKENS * c.num_attention_heads * c.head_dim * c.layer_types.count(FULL)
    return TOKENS * (_bytes(model.layers) + with_head * _bytes(layers.head(model)) + attention)


def cases() -> Iterator[Case]:
    def step(key: str, table: Table, label: str, inputs: Any, longest: int, f: Any = qwen.step, **more: Any) -> Case:
        run = functools.partial(f, max_seqlen=longest)
        expected = functools.partial(_five_layers, run)
        more |= {"select": _fifth_state, "donate": {1: 1}, "calls": 1, "alone": True}
        return Case(f"models/{key}", table, label, inputs, run, expected, STATE_LIMIT, **more)

    # The last holds 69 GB of weights. On an 80 GB card even the runner's own process leaves too little beside it, so
    # call `benchmarks.worker.answer` for it from a process that has the card to itself.
    rows = [("9B", "Q4_K", 1), ("9B", None, 1), ("0.8B", None, 1), ("9B", "Q4_K", 64), ("35B-A3B", "Q4_K", 1)]
    for name, format, batch in [*rows, ("0.8B", "Q4_K", 1), ("35B-A3B", None, 1)]:
        inputs, kind = functools.partial(_step_inputs, name, format, batch, 1, CONTEXT), format or "bf16"
        moved = _decode_bytes(*jax.eval_shape(inputs))
        key = f"{name}_{kind}_{batch}"
        yield (plain := step(f"decode_{key}", DECODE, f"{name}, {kind}, batch {batch}", inputs, 1, bytes=moved))
        if batch == 1 and (format or name != "35B-A3B"):
            changes: dict[str, Any] = {"name": f"models/bundle_{key}", "label": "… from a `Bundle`"}
            changes |= {"run": _opening(plain.run), "expected": _opening(plain.expected)}
            yield dataclasses.replace(plain, inputs=functools.partial(_bundled, inputs), **changes)
        if (name, format, batch) in HOST_BOUND:
            label = f"… {STEPS} steps in one call"
            yield step(f"scan_{key}", DECODE, label, inputs, 1, _scanned, bytes=STEPS * moved)

    inputs = functools.partial(_step_inputs, "9B", None, 1, TOKENS, TOKENS)
    flops = _forward_flops(jax.eval_shape(inputs)[0], with_head=False)
    yield step("prefill_9B", LONG, "9B, prefill", inputs, TOKENS, flops=flops)

    inputs = functools.partial(_training_inputs, "0.8B")
    yield Case(
        *("models/train_0.8B", LONG, "0.8B, loss and gradients", inputs, jax.value_and_grad(qwen.loss)),
        expected=_last_gradient,
        limit=GRADIENT_LIMIT,
        select=lambda results: results[1].layers[-1].mixer.v_proj,
        flops=3 * _forward_flops(jax.eval_shape(inputs)[0], with_head=True),
        calls=1,
        alone=True,
    )
