"""A kernel gives the same results every time. The small calls also serve `compute-sanitizer`; see the manual."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.helpers import enable
from tests.races.cases import EVERYWHERE, MOSAIC_ONLY, TRITON_ONLY
from tests.races.model_cases import MODEL

CASES = [pytest.param(name, "mosaic", marks=pytest.mark.kernel) for name in EVERYWHERE | MOSAIC_ONLY | MODEL]
CASES += [pytest.param(name, "triton", marks=pytest.mark.triton) for name in EVERYWHERE | TRITON_ONLY]
ATOMIC = "moba_training", "moba_float32", "attention_long", "attention_narrow"  # Their gradients are sums in any order.


@jax.jit
def moved(results, first):
    """For each result, its largest change as a share of its largest value. NaN gives NaN."""

    def share(a, b):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.where(a == b, 0, jnp.abs(a - b) / jnp.where(jnp.isinf(b), 0, jnp.abs(b)).max()).max()

    return jnp.stack(jax.tree.leaves(jax.tree.map(share, results, first)))


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "repeats"), [(1, 1), (32, 200)], ids=["small", "repeated"])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_results_do_not_move(request, name, kind, size, repeats):
    if name in TRITON_ONLY:
        request.getfixturevalue("triton_on_hopper")
    f, args = (EVERYWHERE | MOSAIC_ONLY | MODEL | TRITON_ONLY)[name](size)
    f = jax.jit(functools.partial(f, implementation=enable(request, kind)))
    # Between repeats, other values pass through the same buffers, so that a stale read shows.
    halved = lambda x: (x / 2).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
    args, others = jax.device_put((args, jax.tree.map(halved, args)))
    first = f(args)
    for _ in range(repeats):
        f(others)
        changes = jax.device_get(moved(f(args), first))
        assert changes[0] == 0
        assert changes.max() <= (2**-7 if name in ATOMIC else 0), changes
