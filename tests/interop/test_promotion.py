"""The whole suite runs under the strict modes. These tests check `tests/strict.py`, and a program that sets them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxkern
from jaxkern._common import promotion
from tests import offline, strict
from tests.interop import cases
from tests.races.cases import EVERYWHERE, MOSAIC_ONLY

X = np.ones((2, 3), np.float32)
SLIPS = {"rank": lambda x: x + jnp.ones(3), "dtype": lambda x: x + jnp.ones(x.shape, jnp.bfloat16)}


def ours(f):
    f.__module__ = "jaxkern.example"
    return f


def in_backward(slip):
    f = jax.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), ours(lambda _, dy: (slip(dy),)))
    jax.eval_shape(jax.grad(lambda x: f(x).sum()), X)


def in_jvp(slip):
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(ours(lambda xs, ts: (slip(*xs), *ts)))
    jax.eval_shape(jax.grad(lambda x: f(x).sum()), X)


def in_vmap(slip):
    f = jax.custom_batching.custom_vmap(lambda x: x)
    f.def_vmap(ours(lambda size, mapped, x: (slip(x), True)))
    jax.eval_shape(jax.vmap(f), X)


def in_lowering(slip):
    primitive = Primitive("slip")
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(slip, multiple_results=False))
    jax.jit(primitive.bind).lower(X)


@pytest.mark.parametrize("place", [in_backward, in_jvp, in_vmap, in_lowering])
@pytest.mark.parametrize("kind", SLIPS)
def test_the_suite_catches_a_promotion_in_code_that_runs_later(place, kind):
    place(promotion.standard(SLIPS[kind]))
    with pytest.raises(ValueError, match="promotion"):
        place(SLIPS[kind])


def test_the_callers_modes_outlast_a_call_and_an_error():
    with strict.modes():
        jax.eval_shape(jaxkern.gated_delta_net, cases.block(16, 1, 8), offline.array(3, 16))
        with pytest.raises(ValueError, match="has shape"):
            jaxkern.quantized_matmul(X, X.T)
        assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion) == ("raise", "strict")


@pytest.mark.offline
@pytest.mark.parametrize("name", ["rope", "grouped_training"])
def test_a_strict_program_lowers_its_kernels_under_vmap(name):
    f, args = (EVERYWHERE | MOSAIC_ONLY)[name](1)
    mapped = jax.tree.map(lambda x: offline.array(2, *x.shape, dtype=x.dtype), args)
    with strict.modes(), jaxkern.target("H100"):
        lowered = jax.jit(jax.vmap(jax.jit(lambda args: f(args, implementation="mosaic")))).trace(mapped)
        assert "mosaic_gpu" in lowered.lower(lowering_platforms=("cuda",)).as_text()
