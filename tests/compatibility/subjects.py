"""One small example of everything that a user can save, built with the public names of release 0.1.0."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern

# The weights and bytes of a block, and where its float16 factors start.
GGUF_BLOCKS = {
    "Q3_K": (256, 110, [108]),
    "Q4_K": (256, 144, [0, 2]),
    "Q5_K": (256, 176, [0, 2]),
    "Q6_K": (256, 210, [208]),
    "Q8_0": (32, 34, [0]),
}
HIDDEN = 256


class Subject(NamedTuple):
    build: Callable
    values: Callable  # From the object to the arrays that it stands for.
    tolerance: float = 0  # As a share of the largest value. Sums differ in their last bits between processors.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def cache(k_format, v_format=None):
    formats = {"k": k_format, "v": v_format or k_format}
    scales = {f"{side}_scale": np.array([0.5, 3]) for side, name in formats.items() if name in ("fp8", "nvfp4")}
    empty = jaxkern.PagedKVCache.create(2, 4, 2, 64, k_format=k_format, v_format=v_format, **scales)
    return jaxkern.append_kv(empty, normal(5, 2, 64), normal(5, 2, 64, seed=1), np.array([6, 0, 3, 4, 1]))


def gguf_weight(format, *rows):
    weights, size, factors = GGUF_BLOCKS[format]
    blocks = random_bytes(*rows, HIDDEN // weights, size)
    for start in factors:
        blocks[..., start + 1] = blocks[..., start + 1] & 0x83 | 0x04  # About 1e-4, of either sign.
    return jaxkern.QuantizedWeight.from_gguf(blocks.reshape(*rows, -1), format)


def fp8_weight(rows, columns):
    codes = (50 * normal(rows, columns)).astype(jnp.float8_e4m3fn)
    return jaxkern.QuantizedWeight.from_fp8(codes, 1e-3 * np.exp(normal(rows) / 4))


def int4_weight(rows, columns, group, dtype, zero_points=False):
    scales = (0.01 * np.exp(normal(rows, columns // group) / 4)).astype(dtype)
    zeros = random_bytes(-(-rows // 8), 4 * columns // group).view(np.int32) if zero_points else None
    return jaxkern.QuantizedWeight.from_int4(random_bytes(rows, columns // 2).view(np.int32), scales, zeros)


def dense_params():
    """One key head and two value heads of 8, with every static field off its default."""
    types = jax.eval_shape(lambda: jaxkern.GatedDeltaNetParams.init(jax.random.key(0), HIDDEN, 1, 2, 8, 8))
    leaves, structure = jax.tree.flatten(types)
    drawn = [normal(*x.shape, seed=i) * (x.shape[1] ** -0.5 if x.ndim == 2 else 0.5) for i, x in enumerate(leaves)]
    params = structure.unflatten(map(jnp.asarray, drawn))
    return dataclasses.replace(params, eps=1e-2, out_eps=1e-3, max_beta=2.0, tiled_out=True)


def quantized_params():
    matrices = {
        "q_proj": gguf_weight("Q4_K", 8),
        "k_proj": gguf_weight("Q6_K", 8),
        "v_proj": int4_weight(16, HIDDEN, 128, jnp.bfloat16),
        "z_proj": gguf_weight("Q8_0", 16),
        "out_proj": fp8_weight(HIDDEN, 16),
    }
    return dataclasses.replace(dense_params(), **matrices, input_norm=None, out_eps=None, tiled_out=False)


def state():
    shapes = [(1, 3, 1, 8), (1, 3, 1, 8), (1, 3, 2, 8), (1, 2, 8, 8)]
    return jaxkern.GatedDeltaNetState(*(jnp.asarray(normal(*shape, seed=i)) for i, shape in enumerate(shapes)))


def gathered(cache):
    return jaxkern.gather_kv(cache, np.array([[1, 0]]))


def one_step(params, state):
    return jaxkern.gated_delta_net(params, normal(1, 1, HIDDEN), state, residual=False, implementation="xla")


def weight(build, *args):
    return Subject(partial(build, *args), jaxkern.QuantizedWeight.dequantize)


SUBJECTS = {
    **{f"cache_{name}": Subject(partial(cache, name), gathered) for name in ("bf16", "fp16", "fp32", "fp8", "nvfp4")},
    **{f"cache_turbo{bits}": Subject(partial(cache, f"turbo{bits}"), gathered, 1e-6) for bits in (8, 4, 3, 2)},
    "cache_mixed": Subject(partial(cache, "bf16", "fp8"), gathered),
    **{f"weight_{name.lower()}": weight(gguf_weight, name, 11) for name in GGUF_BLOCKS},
    "weight_stacked": weight(gguf_weight, "Q4_K", 2, 3),
    "weight_fp8": weight(fp8_weight, 11, 72),
    "weight_int4": weight(int4_weight, 11, 256, 128, jnp.bfloat16),
    "weight_int4_zero_points": weight(int4_weight, 11, 96, 32, jnp.float16, True),
    "params_dense": Subject(dense_params, lambda params: one_step(params, state()), 1e-5),
    "params_quantized": Subject(quantized_params, lambda params: one_step(params, state()), 1e-5),
    "state": Subject(state, lambda state: one_step(dense_params(), state), 1e-5),
}
