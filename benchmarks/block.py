"""The Gated DeltaNet block at the shapes of Qwen3.5-35B-A3B's layers.

`python -m benchmarks.block RESULTS.json` prints each case's launches, and how its time divides.
"""

import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxkern
from benchmarks import noise
from benchmarks.case import Case, Table
from jaxkern._common.accuracy import limit
from jaxkern._weights import samples

HIDDEN, KEY_HEADS, HEADS, TOKENS, DOCUMENT = 2048, 16, 32, 32768, 1000
TABLE = Table(
    "Gated DeltaNet block",
    "Hidden size 2048, 16/32 heads of 128, bfloat16, with the weights of `GatedDeltaNetParams.init`, a state in and "
    "out, and the residual. A step is one token for each sequence, in place in a donated pool. INT4 leaves `b` and `a` "
    "dense.",
)
# Kernels by their names in a profile: the library's own, cuBLAS's and XLA's.
KINDS = {"delta rule": "delta_rule", "matmul": "projections|nvjet|gemm|cutlass|xmma"}


def _rows(batch: int, tokens: int) -> tuple:
    params = jaxkern.GatedDeltaNetParams.init(jax.random.key(0), HIDDEN, KEY_HEADS, HEADS, dtype=jnp.bfloat16)
    small = lambda like: noise.normal(1, *like.shape, dtype=like.dtype) / 8
    state = jaxkern.GatedDeltaNetState.zeros(params, batch, jnp.bfloat16)
    # A small x, or the residual would hide the block's own error.
    return params, *jax.tree.map(small, (jnp.zeros((batch, tokens, HIDDEN), jnp.bfloat16), state))


def _pool(batch: int, format: str | None) -> tuple:
    params, x, pool = _rows(batch, 1)
    if format is not None:
        names = (f"{part}_proj" for part in ("q", "k", "v", "z", "out"))
        packed: dict[str, Any] = {
            n: samples.weight(format, *getattr(params, n).shape, seed=i) for i, n in enumerate(names)
        }
        params = dataclasses.replace(params, **packed)
    return params, x[:, 0], pool, jnp.arange(batch + 1), jnp.arange(batch)[::-1]


def _packed(*args: Any, **options: Any) -> tuple:
    return jaxkern.gated_delta_net(*args, segment_ids=jnp.arange(TOKENS)[None] // DOCUMENT, **options)


def _with_backward(params: Any, x: Array, state: Any, **options: Any) -> tuple:
    """Without a state, as in training. The cotangent is `x` backwards."""
    y, pull_back = jax.vjp(lambda *args: jaxkern.gated_delta_net(*args, **options)[0], params, x)
    return y, pull_back(x[:, ::-1])


def _float32(f: Callable[..., tuple], params: Any, x: Array, state: Any, *indices: Array) -> tuple:
    """The XLA form, which the tests hold to the definition within 2e-5."""
    return f(params, *jax.tree.map(lambda a: a.astype(jnp.float32), (x, state)), *indices, implementation="xla")


def _steps(
    step: Callable[..., tuple], count: int, params: Any, x: Array, pool: Any, *indices: Array, **options: Any
) -> tuple:
    for _ in range(count):
        y, pool = step(params, x, pool, *indices, **options)
    return y, pool


def cases() -> Iterator[Case]:
    def case(name: str, label: str, inputs: Callable[[], tuple], f: Callable[..., tuple], **more: Any) -> Case:
        return Case(
            f"block/{name}", TABLE, label, inputs, f, functools.partial(_float32, f), limit(jnp.bfloat16), **more
        )

    long = functools.partial(_rows, 1, TOKENS)
    yield case("forward_whole", f"forward, {TOKENS} tokens", long, jaxkern.gated_delta_net)
    yield case("forward_packed", f"the same in documents of {DOCUMENT}", long, _packed)
    label, exact = f"forward and backward, {TOKENS} tokens", functools.partial(_float32, _with_backward)
    yield Case("block/backward", TABLE, label, long, _with_backward, exact, limit(jnp.bfloat16, gradient=True))
    step = functools.partial(jaxkern.ragged_gated_delta_net, max_seqlen=1)
    for batch, format, calls, rounds in ((1, None, 4, 4), (1, "INT4", 11, 4), (64, None, 3, 1)):
        inputs, kind = functools.partial(_pool, batch, format), format or "bf16"
        name, label = f"block/step_{batch}_{kind}", f"step, batch {batch}, {kind} weights"
        exact = functools.partial(_float32, functools.partial(_steps, step, rounds))
        yield Case(
            name, TABLE, label, inputs, step, exact, limit(jnp.bfloat16), donate={2: 1}, calls=calls, rounds=rounds
        )


def breakdown(kernels: dict[str, dict[str, float]]) -> str:
    times = dict.fromkeys([*KINDS, "the rest"], 0.0)
    for name, kernel in kernels.items():
        times[next((kind for kind, pattern in KINDS.items() if re.search(pattern, name)), "the rest")] += kernel["us"]
    shares = (f"{kind} {us:.0f} µs ({us / sum(times.values()):.1%})" for kind, us in times.items())
    return f"{sum(kernel['launches'] for kernel in kernels.values()):g} launches; {', '.join(shares)}"


if __name__ == "__main__":
    for row in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["rows"]:
        if row["name"].startswith("block/") and "kernels" in row["entries"].get("jaxkern", {}):
            print(f"{row['name']}: {breakdown(row['entries']['jaxkern']['kernels'])}")
