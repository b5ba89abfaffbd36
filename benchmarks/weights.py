"""Quantised matmuls, fused projections and RoPE."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from benchmarks import noise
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
    "INT4 and INT8 have groups of 128 and 16-bit scales. ZP adds zero points, and ORDER adds act-order to those, with "
    "its gather of `x` in the time. NVFP4_GLOBAL has a scale for the tensor, and FP8_BLOCKS one for each 128 × 128. "
    "XLA multiplies by a bfloat16 weight.",
)
MANY_ROWS = Table(
    "Quantised matmul, prefill", "The same weights, with more rows. The time includes unpacking the weight."
)
FUSED = Table(
    "Fused projections",
    "The input projections of a Gated DeltaNet layer of Qwen3.5-35B-A3B, at hidden size 2048: 8192 outputs in Q5_K for "
    "Q, K and V, 4096 in Q4_K for Z, and 32 dense ones each for the sigmoid and the decay gate. "
    "`separate` makes one `fused_projections` call for each.",
)
NORMED = Table(
    "Projections with an input norm",
    f"An RMS norm and a gate/up pair of {N} × {K} weights in one launch. `separate` leaves the norm to XLA.",
)
ROPE = Table(
    "QK norm and RoPE",
    "`qk_norm_rope` on 16/2 bfloat16 heads of 256 channels, 64 of them rotated, beside its own `xla` form.",
)
LAYER = (("Q5_K", 8192), ("Q4_K", 4096), (DENSE, 32), (DENSE, 32))
ROWS = {"INT4": (16, 32, 64, 128, 512, 4096), "Q4_K": (16, 64, 4096), "FP8": (4096,), DENSE: (16, 128, 4096)}  # And 1.
CHECKED = np.arange(0, N, 97)  # The weight's rows whose products are checked.


def _normal(seed: int, *shape: int, scale: float = 1.0) -> jax.Array:
    return (noise.normal(seed, *shape) * scale).astype(jnp.bfloat16)


def _weight(format: str, n: int, k: int) -> Any:
    return _normal(1, n, k, scale=k**-0.5) if format == DENSE else samples.weight(format, n, k)


def _file_bytes(format: str, n: int, k: int) -> int:
    if format in GGUF_TYPES:
        _, weights, size = GGUF_TYPES[format]
        return n * k // weights * size
    bits = {
        DENSE: 16,
        "FP8": 8 + 32 / k,
        "FP8_BLOCKS": 8 + 32 / 128**2,
        "INT4": 4 + 16 / 128,
        "INT4_ZP": 4 + 20 / 128,
        "INT4_ORDER": 4 + 20 / 128 + 32 / n,
        "INT8": 8 + 16 / 128,
        "INT8_ZP": 8 + 24 / 128,
        "NVFP4_GLOBAL": 4 + 8 / 16,
    }
    return round(n * k * bits[format] / 8)


def _values(w: Any) -> jax.Array:
    return w.dequantize() if isinstance(w, jaxkern.QuantizedWeight) else w.astype(jnp.float32)


def _matmul_inputs(format: str, rows: int) -> tuple:
    return _normal(0, rows, K), _weight(format, N, K)


def matmul(format: str, rows: int) -> Case:
    few = rows <= 32
    return Case(
        f"weights/matmul/{format}/{rows}_rows",
        FEW_ROWS if few else MANY_ROWS,
        f"{format}, {rows} row{'s' * (rows > 1)}",
        functools.partial(_matmul_inputs, format, rows),
        jaxkern.quantized_matmul,
        lambda x, w: x.astype(jnp.float32) @ _values(w)[CHECKED].T,
        LIMIT,
        lambda y: y[:, CHECKED],
        bytes=_file_bytes(format, N, K) if few else None,
        flops=None if few else 2 * rows * N * K,
        peers={"XLA": lambda x, w: x @ w.T} if format == DENSE else {},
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

    separate = lambda x, *rest: tuple(jaxkern.fused_projections(x, [p])[0] for p in _layer(*rest))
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
            rounds=6,
            peers={"separate": separate} if rows == 1 else {},
        )


def _normed_inputs(format: str, rows: int) -> tuple:
    return _normal(0, rows, K), noise.normal(2, K), _weight(format, N, K), _weight(format, N, K)


def _normed() -> Iterator[Case]:
    def normed(x: jax.Array, norm: jax.Array) -> jax.Array:
        return projections.input_norm(x.astype(jnp.float32), norm, 1e-6)

    def run(x: jax.Array, norm: jax.Array | None, *w: Any) -> jax.Array:
        return jaxkern.fused_projections(x, [jaxkern.Projection(*w)], input_norm=norm)[0]

    for format, rows in ("Q4_K", 1), ("Q4_K", 4), (DENSE, 1):
        yield Case(
            f"weights/normed/{format}/{rows}_rows",
            NORMED,
            f"{format}, {rows} row{'s' * (rows > 1)}",
            functools.partial(_normed_inputs, format, rows),
            run,
            lambda x, norm, *w: projections.project(normed(x, norm), *(_values(matrix)[CHECKED] for matrix in w)),
            LIMIT,
            lambda y: y[:, CHECKED],
            bytes=2 * _file_bytes(format, N, K),
            peers={"separate": lambda x, norm, *w: run(normed(x, norm).astype(x.dtype), None, *w)},
        )


def _rope_inputs(tokens: int) -> tuple:
    q, k = (_normal(heads, tokens, heads, 256) for heads in (16, 2))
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
            rounds=8 if tokens == 1 else 1,
            peers={"XLA": functools.partial(jaxkern.qk_norm_rope, rotary_dim=64, implementation="xla")},
        )


def cases() -> Iterator[Case]:
    yield from (matmul(format, rows) for format in (*samples.FORMATS, DENSE) for rows in (1, *ROWS.get(format, ())))
    yield from _fused()
    yield from _normed()
    yield from _ropes()
