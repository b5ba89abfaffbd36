"""Seeded inputs for the block, and the reference's results for them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, LoraWeight, QuantizedWeight
from reference import block as reference
from tests.helpers import upcast

# hidden, Hk, Hv, K, V
SMALL = (24, 2, 4, 8, 12)
FOR_KERNELS = (128, 2, 2, 64, 64)  # The least that the block's own kernels take.
QWEN = (1024, 16, 32, 128, 128)
OTHER_GATES = {"max_beta": 2.0, "output_gate": "sigmoid"}


def setting(implementation, wide=False):
    """Sizes and a dtype that suit it. `wide` heads are those whose short steps take one launch."""
    if wide:
        return (128, 4, 8, 128, 128), jnp.bfloat16
    return (SMALL, jnp.float32) if implementation == "xla" else (FOR_KERNELS, jnp.bfloat16)


def normal(seed, shape, dtype=jnp.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _randomized(tree, scale, seed):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([(normal(seed + i, x.shape) * scale(x)).astype(x.dtype) for i, x in enumerate(leaves)])


def params(sizes, dtype, seed=0, **options):
    """With slow decay, and norms that are not 1."""
    shapes = jax.eval_shape(lambda: GatedDeltaNetParams.init(jax.random.key(0), *sizes, dtype=dtype, **options))
    p = _randomized(shapes, lambda x: x.shape[-1] ** -0.5 if x.ndim == 2 else 0.5, 100 * seed)
    near_one = lambda w: (w.astype(np.float32) / 2 + 1).astype(dtype)
    return dataclasses.replace(p, a_log=p.a_log - 3, input_norm=near_one(p.input_norm), out_norm=near_one(p.out_norm))


def state(p, batch, dtype):
    return _randomized(jax.eval_shape(lambda: GatedDeltaNetState.zeros(p, batch, dtype)), lambda _: 0.5, 50)


def inputs(sizes, dtype, batch, tokens, **options):
    p = params(sizes, dtype, **options)
    return p, normal(99, (*batch, tokens, sizes[0]), dtype), state(p, batch, dtype)


def adapted(base, seed=0, rank=8):
    """With an adapter about as large as a weight from `params`."""
    rows, columns = base.shape
    return LoraWeight(base, normal(seed, (rank, columns)) * columns**-0.5, normal(seed + 1, (rows, rank)) * rank**-0.5)


def dequantized(p):
    packed = lambda x: isinstance(x, QuantizedWeight | LoraWeight)
    return jax.tree.map(lambda x: x.dequantize() if packed(x) else x, p, is_leaf=packed)


@functools.partial(jax.jit, static_argnames="residual")
def expected(p, x, state=None, *, segment_ids=None, residual=True):
    state = GatedDeltaNetState.zeros(p, x.shape[:-2]) if state is None else state
    p, x, state = upcast((dequantized(p), x, tuple(jax.tree.leaves(state))))
    y, state = reference.gated_delta_net(p, x, state, segment_ids=segment_ids, residual=residual)
    return y, GatedDeltaNetState(*state)


def expected_ragged(p, x, pool, cu_seqlens, slots, read_slots=None, save_slots=None, residual=True):
    before, at = upcast(pool), np.arange(len(x))
    y, pool = np.zeros(x.shape, np.float32), jax.tree.map(np.array, before)
    inside = lambda slot: 0 <= slot < len(pool.delta)

    def run(chosen, read, write):
        start = jax.tree.map(lambda s: s[read] if inside(read) else np.zeros_like(s[0]), before)
        out, end = expected(p, x, start, segment_ids=np.where(chosen, 0, -1), residual=residual)
        jax.tree.map(lambda states, s: states.__setitem__(write, s), pool, end)
        return np.asarray(out)

    for i, (read, write) in enumerate(zip(slots if read_slots is None else read_slots, slots, strict=True)):
        own = (cu_seqlens[i] <= at) & (at < cu_seqlens[i + 1])
        if inside(write) and own.any():
            for n in at[own]:
                if save_slots is not None and inside(save_slots[n]):
                    run(own & (at <= n), read, save_slots[n])
            y += run(own, read, write)
    return y, pool


def with_gradients(f):
    """`f`'s results, and the gradients that fixed cotangents on all of them give to all its arguments."""

    def run(*args):
        results, pull_back = jax.vjp(f, *args)
        cotangents = jax.tree.map(lambda r: normal(7, r.shape, jnp.bfloat16).astype(r.dtype), results)
        return results, pull_back(cotangents)

    return jax.jit(run)
