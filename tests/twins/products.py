"""Twins of `wgmma`. A product reads its operands only when waited for, so that releasing one too early is a race."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu.sm90 import wgmma


def _value(x, dtype):
    if isinstance(x, wgmma.Shared):
        value = x.ref[...][:, : x.columns]
        return value.T if x.transposed else value
    if not isinstance(x, wgmma.Words):
        return x.astype(dtype)

    def matrix(words):  # Warp, row, lane of the quad, word, half.
        return lax.bitcast_convert_type(words, dtype).reshape(4, 8, 4, 4, 2).swapaxes(2, 3).reshape(4, 8, 32)

    steps = [jnp.concatenate([matrix(top), matrix(bottom)], 1) for top, bottom in x.steps]
    return jnp.concatenate(steps, 2).reshape(64, -1)


def start(*terms, onto=None):
    @functools.cache
    def product():
        total = 0 if onto is None else finish(onto)[0] if isinstance(onto, wgmma.Pending) else onto
        for a, b in terms:
            total += jnp.dot(_value(a, b.ref.dtype), _value(b, b.ref.dtype), preferred_element_type=jnp.float32)
        plgpu.commit_smem()  # These reads stand in for the tensor cores', which need no fence before TMA refills.
        return total

    # A loop may carry a product of `Words`, so that has to be an array.
    return wgmma.Pending(product() if isinstance(terms[0][0], wgmma.Words) else product)


def finish(*products, later=0):
    return [x.registers() if callable(x.registers) else x.registers for x in products]


def carry(*products):
    return list(map(wgmma.Pending, finish(*products)))


TWINS = {wgmma: {"start": start, "carry": carry, "wait": finish, "finish": finish}}
