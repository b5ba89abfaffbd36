"""Quantised matmuls, fused projections and RoPE."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from benchmarks.case import Case, Table
from jaxkern._common.accuracy import limit
from jaxkern._weights import samples
from jaxkern._weights.weight import GGUF_TYPES
from reference import projections, rope

N, K = 12288, 4096
DENSE = "bfloat16"
LIMIT = limit(jnp.bfloat16)

FEW_ROWS = Table(
    "Quantised matmul, decoding",
    f"`quantized_matmul` of bfloat16 rows by a {N} × {K} weight. The bytes are the weight's, as its file stores them. "
    "INT4 has groups of 128 and bfloat16 scales; INT4_ZP has zero points too. XLA multiplies by a bfloat16 weight.",
)
MANY_ROWS = Table("Quantised matmul, prefill", "The same weights. The time includes unpacking the weight.")
FUSED = Table(
    "Fused projections",
    "The input projections of a Gated DeltaNet layer of Qwen3.5-35B-A3B, at hidden size 2048: 8192 outputs in Q5_K for "
    "Q, K and V, 4096 in Q4_K for Z, and 32 dense ones each for the sigmoid and the decay gate. "
    "`separate` makes one `fused_projections` call for each.",
)
ROPE = Table(
    "QK norm and RoPE",
    "`qk_norm_rope` on 16/2 bfloat16 heads of 256 channels, 64 of them rotated, beside its own `xla` form.",
)
LAYER = (("Q5_K", 8192), ("Q4_K", 4096), (DENSE, 32), (DENSE, 32))


def _normal(seed: int, *shape: int, scale: float = 1.0) -> np.ndarray:
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(jnp.bfloat16)


@functools.cache
def _weight(format: str, n: int, k: int) -> Any:
    return jnp.asarray(_normal(1, n, k, scale=k**-0.5)) if format == DENSE else samples.weight(format, n, k)


def _file_bytes(format: str, n: int, k: int) -> int:
    if format in GGUF_TYPES:
        _, weights, size = GGUF_TYPES[format]
        return n * k // weights * size
    bits = {DENSE: 16, "FP8": 8 + 32 / k, "INT4": 4 + 16 / 128, "INT4_ZP": 4 + 20 / 128}[format]
    return round(n * k * bits / 8)


def _values(w: Any) -> jax.Array:
    return w.dequantize() if isinstance(w, jaxkern.QuantizedWeight) else w.astype(jnp.float32)


@functools.cache
def _both_forms(format: str) -> tuple[Any, jax.Array, jax.Array]:
    """A weight, its values in bfloat16 for XLA, and every 97th row of them in float32 for the check."""
    values = _values(w := _weight(format, N, K))
    return w, values.astype(jnp.bfloat16), values[::97]


def _matmul_inputs(format: str, rows: int) -> tuple:
    return _normal(0, rows, K), *_both_forms(format)


def _matmuls() -> Iterator[Case]:
    run = lambda x, w, dense, some: jaxkern.quantized_matmul(x, w)
    expected = lambda x, w, dense, some: x.astype(jnp.float32) @ some.T
    select = lambda y: y[:, ::97]
    peers = {"XLA": lambda x, w, dense, some: x @ dense.T}
    shapes = [(format, rows) for rows in (1, 16) for format in (*samples.FORMATS, DENSE)]
    for format, rows in [*shapes, ("Q4_K", 64), ("Q4_K", 512), *((format, 4096) for format in samples.FORMATS)]:
        few = rows <= 16
        yield Case(
            f"weights/matmul/{format}/{rows}_rows",
            FEW_ROWS if few else MANY_ROWS,
            f"{format}, {rows} row{'s' * (rows > 1)}",
            functools.partial(_matmul_inputs, format, rows),
            run,
            expected,
            LIMIT,
            select,
            bytes=_file_bytes(format, N, K) if few else None,
            flops=None if few else 2 * rows * N * K,
            peers=peers if format == DENSE or not few else {},
        )


def _layer_inputs(rows: int) -> tuple:
    return _normal(0, rows, 2048), [_weight(format, n, 2048) for format, n in LAYER], _normal(2, 32), _normal(3, 32)


def _layer(w: list[Any], a: jax.Array, dt: jax.Array) -> list[Any]:
    gates = [jaxkern.Projection(matrix, dtype=jnp.float32) for matrix in w[2:]]
    return [*w[:2], gates[0].sigmoid(), gates[1].decay_gate(a, dt)]


def _fused() -> Iterator[Case]:
    def expected(x: jax.Array, w: list[Any], a: jax.Array, dt: jax.Array) -> tuple:
        y = [projections.project(x.astype(jnp.float32), _values(matrix)) for matrix in w]
        return *y[:2], jax.nn.sigmoid(y[2]), projections.decay_gate(y[3], a, dt)

    for rows in (1, 16):
        yield Case(
            f"weights/fused/{rows}_rows",
            FUSED,
            f"{rows} row{'s' * (rows > 1)}",
            functools.partial(_layer_inputs, rows),
            lambda x, *rest: jaxkern.fused_projections(x, _layer(*rest)),
            expected,
            LIMIT,
            bytes=sum(_file_bytes(format, n, 2048) for format, n in LAYER),
            peers={"separate": lambda x, *rest: tuple(jaxkern.fused_projections(x, [p])[0] for p in _layer(*rest))},
        )


def _rope_inputs(tokens: int) -> tuple:
    q, k = (jnp.asarray(_normal(heads, tokens, heads, 256)) for heads in (16, 2))
    return q, k, np.arange(tokens, dtype=np.int32), _normal(0, 256), _normal(1, 256)


def _ropes() -> Iterator[Case]:
    def expected(q: jax.Array, k: jax.Array, positions: jax.Array, *weights: jax.Array) -> tuple:
        pairs = zip((q, k), weights, strict=True)
        return tuple(rope.norm_rope(x.astype(jnp.float32), positions, w, rotary_dim=64) for x, w in pairs)

    for tokens in (1, 8192):
        yield Case(
            f"weights/rope/{tokens}_tokens",
            ROPE,
            f"{tokens} token{'s' * (tokens > 1)}",
            functools.partial(_rope_inputs, tokens),
            functools.partial(jaxkern.qk_norm_rope, rotary_dim=64),
            expected,
            LIMIT,
            bytes=2 * tokens * (16 + 2) * 256 * 2,
            peers={"XLA": functools.partial(jaxkern.qk_norm_rope, rotary_dim=64, implementation="xla")},
        )


def cases() -> Iterator[Case]:
    yield from _matmuls()
    yield from _fused()
    yield from _ropes()
