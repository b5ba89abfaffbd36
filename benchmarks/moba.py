"""MoBA with its routing, and dense attention beside cuDNN: over a range of lengths, and at the shapes of models."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern
from benchmarks import noise
from benchmarks.case import Case, Table
from benchmarks.paged import Shape
from jaxkern._common.accuracy import limit

LENGTHS = 4096, 16384, 65536
PASSES = "forward", "backward"
MODEL_SHAPES = [
    Shape(batch, tokens, tokens, *heads)
    for batch, tokens, *heads in [
        (8, 2048, 16, 16, 64),
        (4, 4096, 32, 8, 128),
        (2, 8192, 16, 4, 256),
        (1, 8192, 8, 2, 256),
    ]
]
GROUPED = Shape(1, 65536, 65536, 32, 8, 128)
DECODE = Shape(8, 1, 131072, 32, 8, 128)
PACKED = [(Shape(2, 8320, 8320, 32, 8, 128), 1040), (Shape(1, 16384, 16384, 16, 4, 256), 4096)]  # And a document.
CHECKED = 1024  # The last tokens of the last KV head, whose gradients depend on no other query.

_SHAPE = "batch 2, 16 heads of 128"
_MOBA = Table(
    "MoBA",
    f"Causal, bfloat16, and {_SHAPE} unless stated. Routing is included. With skew, every query picks the first block.",
)
_DENSE = Table(
    "Dense attention",
    f"Causal, bfloat16, and {_SHAPE} unless stated. FLOPs count unmasked pairs only, and the backward as 2.5 forwards. "
    "cuDNN is called through `jax.nn.dot_product_attention`.",
)


_cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")


def _square(tokens: int) -> Shape:
    return Shape(2, tokens, tokens, 16, 16, 128)


def _inputs(shape: Shape, favoured: int = 0) -> tuple:
    """q, k, v and a cotangent. One channel lifts the gate of the first `favoured` keys by eight deviations."""
    queries, keys = (shape.q_len, shape.q_heads), (shape.kv_len, shape.kv_heads)
    q, k, v, d_out = (
        noise.normal(seed, shape.batch, *size, shape.dim, dtype=jnp.bfloat16)
        for seed, size in enumerate([queries, keys, keys, queries])
    )
    if favoured:
        q, k = q.at[..., 0].set(4), k.at[:, :favoured, :, 0].add(3)
    return q, k, v, d_out


def _exact(q: jax.Array, k: jax.Array, v: jax.Array, *, block_size: int = 1, top_k: int | None = None) -> jax.Array:
    """For the last queries of one head, by masking all their scores."""
    key, position = jnp.arange(len(k)), jnp.arange(len(k) - len(q), len(k))[:, None]
    seen = key <= position
    if top_k is not None:
        blocks = jnp.pad(k, ((0, -len(k) % block_size), (0, 0))).reshape(-1, block_size, k.shape[1])
        gates = q @ blocks.mean(1).T  # No query can pick a short last block.
        block, own = jnp.arange(gates.shape[1]), position // block_size
        picks = jax.lax.top_k(jnp.where(block < own, gates, -jnp.inf), top_k)[1]
        seen &= ((block == own) | (block == picks[..., None]).any(1))[:, key // block_size]
    return jax.nn.softmax(jnp.where(seen, q @ k.T * k.shape[1] ** -0.5, -jnp.inf)) @ v


def run(f: Callable[..., jax.Array], backward: bool, q: Any, k: Any, v: Any, d_out: Any) -> tuple:
    if not backward:
        return (f(q, k, v),)
    out, pull_back = jax.vjp(f, q, k, v)
    return out, *pull_back(d_out)


def _expected(group: int, options: dict, backward: bool, *inputs: jax.Array) -> list:
    q, d_out = (inputs[i][-1, -CHECKED:, -group:].astype(jnp.float32) for i in (0, 3))
    k, v = (x[-1, :, -1].astype(jnp.float32) for x in inputs[1:3])
    heads = jax.vmap(functools.partial(_exact, **options), (1, None, None), 1)
    return [x[-CHECKED:] for x in run(heads, backward, q, k, v, d_out)]


def _select(group: int, results: tuple) -> list:
    return [*(x[-1, -CHECKED:, -group:] for x in results[:2]), *(x[-1, -CHECKED:, -1] for x in results[2:])]


def _functions(shape: Shape, backward: bool, deterministic: bool = False, **options: Any) -> dict[str, Any]:
    f = functools.partial(jaxkern.moba_attention, **options) if options else jaxkern.attention
    f = functools.partial(f, deterministic=True) if deterministic else f
    group = shape.q_heads // shape.kv_heads
    return {
        "run": functools.partial(run, f, backward),
        "expected": functools.partial(_expected, group, options, backward),
        "select": functools.partial(_select, group),
        "limit": limit(jnp.bfloat16, gradient=backward),
    }


def _names(shape: Shape) -> tuple[str, str]:
    """For a case's name, and for its label."""
    if shape == _square(shape.kv_len):
        return str(shape.kv_len), f"{shape.kv_len // 1024}K"
    if shape.q_len != shape.kv_len:
        return str(shape), shape.label
    batch, tokens, _, *heads = shape
    return "{}x{}_{}_{}_d{}".format(batch, tokens, *heads), "{} × {}, {}/{} heads of {}".format(batch, tokens, *heads)


def _moba(
    shape: Shape, which: str, block_size: int = 128, top_k: int = 7, skew: bool = False, deterministic: bool = False
) -> Case:
    (name, label), backward = _names(shape), which == "backward"
    return Case(
        f"moba/{name}_{block_size}x{top_k}{'_skew' * skew}{'_deterministic' * deterministic}/{which}",
        _MOBA,
        f"{label}, {top_k} blocks of {block_size}{', skew' * skew}{', deterministic' * deterministic}"
        f"{', with backward' * backward}",
        functools.partial(_inputs, shape, block_size * skew),
        **_functions(shape, backward, deterministic, block_size=block_size, top_k=top_k),
        calls=1,  # Even the shortest call's temporaries fill L2 four times.
    )


def dense(shape: Shape, which: str, deterministic: bool = False) -> Case:
    """Causal attention beside cuDNN's default."""
    (name, label), backward = _names(shape), which == "backward"
    return Case(
        f"attention/{name}{'_deterministic' * deterministic}/{which}",
        _DENSE,
        f"{label}{', deterministic' * deterministic}{', with backward' * backward}",
        functools.partial(_inputs, shape),
        flops=shape.flops * 7 // 2 if backward else shape.flops,
        peers={"cuDNN": functools.partial(run, _cudnn, backward)},
        **_functions(shape, backward, deterministic),
    )


def _packed(shape: Shape, length: int, which: str) -> Case:
    """Documents of one length, which cuDNN gets as rows of a batch: its best case. The ids are not constants."""
    plain, backward = dense(shape, which), which == "backward"
    apart = shape._replace(batch=shape.batch * shape.kv_len // length, q_len=length, kv_len=length)

    def inputs() -> tuple:
        return *_inputs(shape), jnp.tile(jnp.arange(shape.kv_len, dtype=jnp.int32) // length, (shape.batch, 1))

    def as_rows(q: jax.Array, *rest: jax.Array) -> jax.Array:
        return _cudnn(*(x.reshape(-1, length, *x.shape[2:]) for x in (q, *rest))).reshape(q.shape)

    return dataclasses.replace(
        plain,
        name=f"attention/{_names(shape)[0]}_documents_{length}/{which}",
        label=f"{_names(shape)[1]}, documents of {length}{', with backward' * backward}",
        inputs=inputs,
        run=lambda *args: run(functools.partial(jaxkern.attention, segment_ids=args[4]), backward, *args[:4]),
        expected=lambda *args: plain.expected(*(x[:, -length:] for x in args[:4])),
        flops=dense(apart, which).flops,
        peers={"cuDNN": lambda *args: run(as_rows, backward, *args[:4])},
    )


def cases() -> Iterator[Case]:
    *shorter, longest = map(_square, LENGTHS)
    yield from (_moba(shape, which) for shape in (*shorter, longest) for which in PASSES)
    yield _moba(longest, "backward", skew=True)
    yield _moba(longest, "forward", 512, 3)
    yield from (_moba(longest, which, 32, 28) for which in PASSES)
    yield from (_moba(longest, which, 100, 9) for which in PASSES)
    yield _moba(GROUPED, "backward")
    yield from (_moba(longest, "backward", skew=skew, deterministic=True) for skew in (False, True))
    yield _moba(DECODE, "forward")
    yield from (dense(shape, which) for shape in (*MODEL_SHAPES, *shorter) for which in PASSES)
    yield dense(longest, "forward")
    yield from (dense(shape, "backward", deterministic=True) for shape in MODEL_SHAPES)
    yield from (_packed(*sizes, which) for sizes in PACKED for which in PASSES)
