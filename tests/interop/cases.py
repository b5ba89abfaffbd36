"""Shapes to trace with, and one of each pytree that a user can hold."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern
from jaxkern import qwen
from jaxkern._weights.weight import GGUF_TYPES
from tests.qwen.cases import KERNEL_SIZES


def block(hidden=128, heads=2, size=64, **options):
    init = lambda: jaxkern.GatedDeltaNetParams.init(jax.random.key(0), hidden, heads, heads, size, size, **options)
    return jax.eval_shape(init)


def filled(tree, seed=0):
    """The same tree, with seeded values that every dtype holds."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: rng.integers(1, 16, x.shape).astype(x.dtype), tree)


def _weights():
    weight = jaxkern.QuantizedWeight
    blocks = lambda name: jnp.zeros((3, 256 // GGUF_TYPES[name][1] * GGUF_TYPES[name][2]), jnp.uint8)
    codes, fp8 = jnp.zeros((3, 256), jnp.uint8), jnp.zeros((3, 256), jnp.float8_e4m3fn)
    found = {name: weight.from_gguf(blocks(name), name) for name in ("Q4_K", "Q4_1", "Q8_0", "IQ4_NL")}
    found["scaled"] = weight.from_gguf(blocks("NVFP4"), "NVFP4", scale=2.0)
    found["fp8"] = weight.from_fp8(fp8, jnp.ones((1, 2)), block=(128, 128))
    found["act-order"] = weight.from_integers(codes, jnp.ones((3, 2)), bits=8, group_index=np.arange(256) % 2)
    return found


def _everything():
    weights, dense = _weights(), jnp.zeros((3, 256), jnp.bfloat16)
    params = jaxkern.GatedDeltaNetParams.init(jax.random.key(0), 16, 1, 2, 8, 8)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    sizes = KERNEL_SIZES | {"vocab_size": 8, "hidden_size": 8, "rope_parameters": yarn}
    model = qwen.init(jax.random.key(0), sizes)
    return {
        "weights": weights,
        "adapter": jaxkern.LoraWeight(weights["Q4_K"], dense[:2], dense[:, :2]),
        "projections": [
            jaxkern.Projection(dense, weights["Q8_0"]),
            jaxkern.Projection(dense, dtype=jnp.float32).decay_gate(dense[:, 0], dense[:, 1]),
            jaxkern.Projection(dense, dtype="float16").sigmoid(),
        ],
        "caches": [jaxkern.PagedKVCache.create(2, 4, 2, 64, k_format=k, v_format="fp8") for k in ("bf16", "turbo4")],
        "cache_with_means": jaxkern.PagedKVCache.create(2, 4, 2, 64, key_means=True),
        "params": dataclasses.replace(params, input_norm=None, eps=np.float32(1e-3), output_gate="sigmoid"),
        "state": jaxkern.GatedDeltaNetState.zeros(params, 2),
        "model": model,
        "bundle": jaxkern.Bundle.of([weights["Q4_K"], {"twin": weights["Q4_K"], "alone": dense}]),
        "model_state": qwen.State.create(model, 1, 1, 8, k_format="nvfp4"),
    }


@functools.cache
def everything():
    """As shapes."""
    return jax.eval_shape(_everything)


def assert_same_tree(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype, np.asarray(a).tobytes()) == (b.shape, b.dtype, np.asarray(b).tobytes())
