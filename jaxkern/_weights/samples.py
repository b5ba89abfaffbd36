"""Seeded random weights in their files' layouts, for the self-check, the benchmarks and the tests."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkern._weights.weight import GGUF_TYPES, QuantizedWeight

# The most common formats, which are tested and timed at every size.
FORMATS = ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "FP8", "INT4", "INT4_ZP")
# The rest. ZP has zero points, ORDER is act-order with zero points, and GLOBAL is what `from_nvfp4` makes.
OTHER_FORMATS = (
    *(name for name in GGUF_TYPES if name not in FORMATS),
    *("NVFP4_GLOBAL", "FP8_BLOCKS", "INT8", "INT8_ZP", "INT4_ORDER"),
)
ALL_FORMATS = (*FORMATS, *OTHER_FORMATS)

# Where a block's float16 factors lie, and sizes for them that give weights of about 1.
FACTORS = {
    "Q2_K": {80: 1e-1, 82: 1e-1},
    "Q3_K": {108: 2e-2},
    "Q4_K": {0: 4e-3, 2: 3e-2},
    "Q5_K": {0: 2e-3, 2: 3e-2},
    "Q6_K": {208: 7e-4},
    "Q4_0": {0: 0.2},
    "Q4_1": {0: 0.2, 2: -1.5},
    "Q5_0": {0: 0.1},
    "Q5_1": {0: 0.1, 2: -1.5},
    "Q8_0": {0: 1.4e-2},
    "IQ4_NL": {0: 1.4e-2},
    "IQ4_XS": {0: 8e-4},
    "MXFP4": {},
    "NVFP4": {},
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
        if format == "MXFP4":
            blocks[..., 0] = 127 + np.round(np.log2(scales(0.3, columns // weights)))
        if format == "NVFP4":
            blocks[..., :4] = (
                scales(0.3, columns // 16).astype(jnp.float8_e4m3fn).view(np.uint8).reshape(*blocks.shape[:-1], 4)
            )
        return blocks.reshape(*leading, rows, -1), format
    if format == "NVFP4_GLOBAL":
        total = rng.uniform(0.5, 1.5, leading).astype(np.float32) * np.float32(3e-3 / columns**0.5)
        return (
            random(np.uint8, rows, columns // 2),
            scales(100 * columns**0.5, columns // 16).astype(jnp.float8_e4m3fn),
            total,
        )
    if format in ("FP8", "FP8_BLOCKS"):
        codes = random(np.uint8, rows, columns)
        codes[codes & 0x7F == 0x7F] = 0  # NaN.
        if format == "FP8":
            return codes.view(jnp.float8_e4m3fn), scales(1e-2, 1)
        return codes.view(jnp.float8_e4m3fn), scales(1e-2, -(-columns // group))[..., ::group, :], (group, group)
    if format in ("INT8", "INT8_ZP", "INT4_ORDER"):
        bits, groups = int(format[3]), -(-columns // group)
        codes, factors = random(np.uint8, rows, columns) >> 8 - bits, scales(3 / 2**bits, groups).astype(np.float16)
        zeros = None if format == "INT8" else rng.integers(0, 2**bits, factors.shape, np.int16, endpoint=True)
        runs = np.broadcast_to(np.arange(columns, dtype=np.int32) // group, (*leading, columns))
        return codes, factors, zeros, bits, group, rng.permuted(runs, axis=-1) if format == "INT4_ORDER" else None
    packed = random(np.int32, rows, columns // 8), scales(0.2, columns // group).astype(jnp.bfloat16)
    return (*packed, random(np.int32, -(-rows // 8), columns // group)) if format == "INT4_ZP" else packed


def build(format: str, *arguments: Any) -> QuantizedWeight:
    """The weight that `sources` describes."""
    if format in GGUF_TYPES:
        return QuantizedWeight.from_gguf(*arguments)
    match format:
        case "FP8":
            return QuantizedWeight.from_fp8(*arguments)
        case "FP8_BLOCKS":
            return QuantizedWeight.from_fp8(*arguments[:2], block=arguments[2])
        case "NVFP4_GLOBAL":
            return QuantizedWeight.from_nvfp4(*arguments)
        case "INT4" | "INT4_ZP":
            return QuantizedWeight.from_int4(*arguments)
    bits, group, index = arguments[3:]
    return QuantizedWeight.from_integers(*arguments[:3], bits=bits, group_size=group, group_index=index)


def weight(format: str, *shape: int, seed: int = 0, group: int = 128) -> QuantizedWeight:
    return build(format, *sources(format, *shape, seed=seed, group=group))
