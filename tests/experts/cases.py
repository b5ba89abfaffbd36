"""Random layers of experts, and their results by the reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import LoraWeight, QuantizedWeight
from jaxkern._weights import samples
from reference import experts as reference
from tests.helpers import upcast
from tests.weights.cases import normal


@functools.cache
def stack(format, count, rows, columns, seed=0):
    """A dtype's name for `format` gives a dense one."""
    if format in samples.ALL_FORMATS:
        return samples.weight(format, count, rows, columns, seed=seed, group=64)
    return jnp.asarray(normal(1000 + seed, count, rows, columns, dtype=format, scale=columns**-0.5))


def layer(tokens, *, count=4, top=2, hidden=64, inner=64, dtype="bfloat16", formats=None, seed=0):
    """The arguments of `routed_experts`. Picks may repeat."""
    gate, up, down = formats or [dtype] * 3
    experts = np.random.default_rng(seed).integers(0, count, (tokens, top), np.int32)
    stacks = stack(gate, count, inner, hidden), stack(up, count, inner, hidden, 1), stack(down, count, hidden, inner, 2)
    return normal(seed, tokens, hidden, dtype=dtype), experts, normal(seed + 1, tokens, top, dtype="float32"), *stacks


def hard_routings(args):
    """The same layer under routings that have broken other libraries, by name. NaN lies wherever nothing looks."""
    x, experts, weights, *stacks = args
    count, spoil = stacks[0].shape[0], lambda x, index: jnp.asarray(x).at[index].set(jnp.nan)
    is_float = lambda leaf: jnp.issubdtype(leaf.dtype, jnp.floating)
    lone = jax.tree.map(lambda leaf: spoil(leaf, np.arange(count) != 1) if is_float(leaf) else leaf, stacks)
    wild = experts.copy()
    wild.flat[::3] = np.resize([-1, count, 2**31 - 1, -(2**31), 2**16], wild.flat[::3].size)
    wild[1::4] = -1
    return {
        "random": args,
        "one expert": (x, np.ones_like(experts), weights, *lone),
        "out of range": (spoil(x, slice(1, None, 4)), wild, spoil(weights, wild != experts), *stacks),
    }


def is_packed(x):
    return isinstance(x, QuantizedWeight)


def exact(args):
    return [x.dequantize() if is_packed(x) or isinstance(x, LoraWeight) else upcast(x) for x in args]


def pullback(f, args, cotangent, like=None):
    """`f(*args)`, and the gradients of the arguments that are dense floats in `like`."""
    live = [n for n, x in enumerate(like or args) if not is_packed(x) and jnp.issubdtype(x.dtype, jnp.floating)]
    call = lambda own: f(*(own.get(n, x) for n, x in enumerate(args)))
    result, pull = jax.vjp(call, {n: args[n] for n in live})
    return result, pull(cotangent.astype(result.dtype))[0]


routed = jax.jit(lambda *args: reference.routed_experts(*exact(args)))
grouped = jax.jit(lambda *args: reference.grouped_matmul(*exact(args)))
routed_pullback = jax.jit(lambda args, dy: pullback(reference.routed_experts, exact(args), dy, args))
grouped_pullback = jax.jit(lambda args, dy: pullback(reference.grouped_matmul, exact(args), dy, args))
