"""Seeded random weights in their files' layouts, for the self-check, the benchmarks and the tests."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._weights.weight import GGUF_TYPES, QuantizedWeight

FORMATS = (*GGUF_TYPES, "FP8", "INT4", "INT4_ZP")

# Where a block's float16 factors lie, and sizes for them that give weights of about 1.
FACTORS = {
    "Q3_K": {108: 2e-2},
    "Q4_K": {0: 4e-3, 2: 3e-2},
    "Q5_K": {0: 2e-3, 2: 3e-2},
    "Q6_K": {208: 7e-4},
    "Q8_0": {0: 1.4e-2},
}


def sources(format: str, *shape: int, seed: int = 0, group: int = 128) -> tuple[Any, ...]:
    """What the format's constructor takes for a `[..., N, K]` weight whose products with N(0, 1) are about 1."""
    rng = np.random.default_rng(seed)
    *leading, rows, columns = shape

    def scales(size: float, count: int) -> np.ndarray:
        return rng.uniform(0.5, 1.5, (*leading, rows, count)).astype(np.float32) * np.float32(size / columns**0.5)

    def random(dtype: Any, *tail: int) -> np.ndarray:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, (*leading, *tail), dtype, endpoint=True)

    if format in GGUF_TYPES:
        _, weights, size = GGUF_TYPES[format]
        blocks = random(np.uint8, rows, columns // weights, size)
        for start, factor in FACTORS[format].items():
            blocks[..., start : start + 2] = scales(factor, columns // weights).astype("<f2")[..., None].view(np.uint8)
        return blocks.reshape(*leading, rows, -1), format
    if format == "FP8":
        codes = random(np.uint8, rows, columns)
        codes[codes & 0x7F == 0x7F] = 0  # NaN.
        return codes.view(jnp.float8_e4m3fn), scales(1e-2, 1)
    packed = random(np.int32, rows, columns // 8), scales(0.2, columns // group).astype(jnp.bfloat16)
    return (*packed, random(np.int32, -(-rows // 8), columns // group)) if format == "INT4_ZP" else packed


def build(format: str, *arguments: Any) -> QuantizedWeight:
    """The weight that `sources` describes."""
    if format in GGUF_TYPES:
        return QuantizedWeight.from_gguf(*arguments)
    return QuantizedWeight.from_fp8(*arguments) if format == "FP8" else QuantizedWeight.from_int4(*arguments)


def weight(format: str, *shape: int, seed: int = 0, group: int = 128) -> QuantizedWeight:
    return build(format, *sources(format, *shape, seed=seed, group=group))
