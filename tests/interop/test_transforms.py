"""Every operation under seeded stacks of transforms, against Python loops over its float32 XLA form."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight
from tests.helpers import assert_close, limit, on_gpu, upcast
from tests.sharding.test_operations import CASES, arguments, with_gradients

NAMES = [name for name, case in CASES.items() if case.has_kernel]


def is_packed(x):
    return isinstance(x, QuantizedWeight) or getattr(x, "quantized", False)


def unless_packed(f, tree):
    return jax.tree.map(lambda x: x if is_packed(x) else f(x), tree, is_leaf=is_packed)


def varied(tree):
    """Other values, which are as valid as lengths, offsets and slots."""
    return unless_packed(lambda x: x / 2 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.maximum(x - 1, 0), tree)


def stacked(*trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def twice(how, positions, f):
    """`f`'s results for its arguments, stacked on those with these ones varied."""

    def run(*args):
        call = lambda own: f(*(own.get(i, x) for i, x in enumerate(args)))
        both = [{i: change(args[i]) for i in positions} for change in (lambda x: x, varied)]
        if how == "loop":
            return stacked(*map(call, both))
        return jax.vmap(call)(stacked(*both)) if how == "vmap" else jax.lax.map(call, stacked(*both))

    return run


def transformed(name, seed, implementation, *, plain):
    case, rng = CASES[name], np.random.default_rng([zlib.crc32(name.encode()), seed])
    f = jax.jit(functools.partial(case.f, implementation=implementation))
    for step in rng.permutation(["vmap", "grad", rng.choice(["vmap", "scan", "checkpoint"])]):
        positions = rng.permutation(len(case.specs))[: rng.integers(len(case.specs)) + 1].tolist()
        if step == "grad":
            f = with_gradients(case._replace(f=f))
        elif step == "checkpoint":
            f = f if plain else jax.checkpoint(f)
        else:
            f = twice("loop" if plain else step, positions, f)
    return jax.jit(f)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("seed", [0, *map(on_gpu, range(1, 4))])
@pytest.mark.parametrize("name", NAMES)
def test_a_stack_of_transforms_matches_plain_loops(implementation, name, seed):
    args = arguments(CASES[name], "bfloat16")
    wide = unless_packed(upcast, args)
    if implementation == "xla":
        args = wide
    got = transformed(name, seed, implementation, plain=False)(*args)
    want = transformed(name, seed, "xla", plain=True)(*wide)
    assert_close(got, want, limit("float32" if implementation == "xla" else "bfloat16", gradient=True))
