"""MoBA with its routing, and dense attention beside cuDNN, over a range of lengths."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxkern
from benchmarks.case import Case, Table
from jaxkern._common.accuracy import limit

BATCH, HEADS, DIM = 2, 16, 128
LENGTHS = 4096, 8192, 16384, 65536
PASSES = "forward", "backward"
CHECKED = 1024  # The last tokens of one head, whose gradients depend on no other query.

_SHAPE = f"Batch {BATCH}, {HEADS} heads of {DIM}, bfloat16, causal."
_MOBA = Table("MoBA", f"{_SHAPE} Routing is included. With skew, every query picks the first block.")
_DENSE = Table("Dense attention", f"{_SHAPE} FLOPs count unmasked pairs only, and the backward as 2.5 forwards.")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _inputs(tokens: int, favoured: int) -> tuple:
    """q, k, v and a cotangent. One channel lifts the gate of the first `favoured` keys by eight deviations."""
    shape = BATCH, tokens, HEADS, DIM
    q, k, v, d_out = (jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16) for seed in range(4))
    if favoured:
        q, k = q.at[..., 0].set(4), k.at[:, :favoured, :, 0].add(3)
    return q, k, v, d_out


def _exact(q: jax.Array, k: jax.Array, v: jax.Array, *, block_size: int = 1, top_k: int | None = None) -> jax.Array:
    """For the last queries of one head, by masking all their scores."""
    key, position = jnp.arange(len(k)), jnp.arange(len(k) - len(q), len(k))[:, None]
    seen = key <= position
    if top_k is not None:
        gates = q @ k.reshape(-1, block_size, DIM).mean(1).T
        block, own = jnp.arange(gates.shape[1]), position // block_size
        picks = jax.lax.top_k(jnp.where(block < own, gates, -jnp.inf), top_k)[1]
        seen &= ((block == own) | (block == picks[..., None]).any(1)).repeat(block_size, 1)
    return jax.nn.softmax(jnp.where(seen, q @ k.T * DIM**-0.5, -jnp.inf)) @ v


def _run(f: Callable[..., jax.Array], backward: bool, q: Any, k: Any, v: Any, d_out: Any) -> tuple:
    if not backward:
        return (f(q, k, v),)
    out, pull_back = jax.vjp(f, q, k, v)
    return out, *pull_back(d_out)


def _expected(options: dict, backward: bool, *inputs: jax.Array) -> list:
    q, k, v, d_out = (x[-1, :, -1].astype(jnp.float32) for x in inputs)
    results = _run(functools.partial(_exact, **options), backward, q[-CHECKED:], k, v, d_out[-CHECKED:])
    return [x[-CHECKED:] for x in results]


def _select(results: tuple) -> list:
    return [x[-1, -CHECKED:, -1] for x in results]


@functools.cache  # Cases that share these objects share their programs.
def _functions(backward: bool, **options: Any) -> dict[str, Any]:
    f = functools.partial(jaxkern.moba_attention, **options) if options else jaxkern.attention
    return {
        "run": functools.partial(_run, f, backward),
        "expected": functools.partial(_expected, options, backward),
        "select": _select,
        "limit": limit(jnp.bfloat16, gradient=backward),
    }


def moba_name(tokens: int, which: str, block_size: int = 128, top_k: int = 7, skew: bool = False) -> str:
    return f"moba/{tokens}_{block_size}x{top_k}{'_skew' * skew}/{which}"


def dense_name(tokens: int, which: str) -> str:
    return f"attention/{tokens}/{which}"


def _label(tokens: int, which: str, note: str = "") -> str:
    return f"{tokens // 1024}K{note}, {'with backward' if which == 'backward' else 'forward'}"


def _moba(tokens: int, which: str, block_size: int = 128, top_k: int = 7, skew: bool = False) -> Case:
    return Case(
        moba_name(tokens, which, block_size, top_k, skew),
        _MOBA,
        _label(tokens, which, f", {top_k} blocks of {block_size}{', skew' * skew}"),
        functools.partial(_inputs, tokens, block_size * skew),
        **_functions(which == "backward", block_size=block_size, top_k=top_k),
    )


def _dense(tokens: int, which: str) -> Case:
    backward = which == "backward"
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    return Case(
        dense_name(tokens, which),
        _DENSE,
        _label(tokens, which),
        functools.partial(_inputs, tokens, 0),
        flops=BATCH * HEADS * DIM * tokens * (tokens + 1) * (7 if backward else 2),
        peers={"cuDNN": functools.partial(_run, cudnn, backward)},
        **_functions(backward),
    )


def cases() -> Iterator[Case]:
    yield from (_moba(tokens, which) for tokens in LENGTHS for which in PASSES)
    yield _moba(262144, "forward")
    yield from (_moba(65536, which, skew=True) for which in PASSES)
    yield from (_moba(65536, which, 512, 3) for which in PASSES)
    yield from (_dense(tokens, which) for tokens in LENGTHS for which in PASSES)
