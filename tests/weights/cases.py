"""Random weights, each beside its values as worked out without the library."""

import functools
import importlib.util

import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._weights import dense_product, samples
from jaxkern._weights.weight import GGUF_TYPES
from reference import projections as reference

_DEFINITIONS = {
    "FP8": reference.fp8_values,
    "FP8_BLOCKS": reference.fp8_block_values,
    "INT4": reference.int4_values,
    "INT4_ZP": reference.int4_values,
    "NVFP4_GLOBAL": reference.nvfp4_values,
}


def values(format, *sources):
    if format in GGUF_TYPES:
        gguf = pytest.importorskip("gguf")
        return gguf.dequantize(sources[0], gguf.GGMLQuantizationType[format])
    return _DEFINITIONS.get(format, reference.integer_values)(*sources)


def ragged(format, columns):
    """As little under a multiple of 256 as the format and both kernels allow, which for some is nothing."""
    return columns - (GGUF_TYPES[format][1] % 256 if format in GGUF_TYPES else 32)


def normal(seed, *shape, dtype="bfloat16", scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(jnp.dtype(dtype))


@functools.cache
def weight(format, rows, columns, seed=0, group=128):
    """A weight and its float32 values. A dtype's name for `format` gives a dense one."""
    if format not in samples.ALL_FORMATS:
        dense = normal(1000 + seed, rows, columns, dtype=format, scale=columns**-0.5)
        return jnp.asarray(dense), dense.astype(np.float32)
    sources = samples.sources(format, rows, columns, seed=seed, group=group)
    w = samples.build(format, *sources)
    if format in GGUF_TYPES and importlib.util.find_spec("gguf") is None:  # The kernels can still be held to XLA.
        return w, np.asarray(w.dequantize())
    return w, values(format, *sources)


def force_dense_products(monkeypatch, adds=True):
    """Lets small products take the dense kernels, sums only if `adds`. The list collects their launches' names."""
    launched, multiply = [], dense_product.multiply
    monkeypatch.setattr(dense_product, "multiply", lambda *a, **kw: launched.append(a[0]) or multiply(*a, **kw))
    monkeypatch.setattr(dense_product, "MIN_WAVES", 0)
    monkeypatch.setattr(dense_product, "MIN_FILL", 0 if adds else 1)
    return launched
