"""A dense gate/up pair with many rows, whose join is its product's epilogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Projection, fused_projections
from jaxkern._common import device
from jaxkern._weights import dense_product
from tests import offline
from tests.helpers import assert_close, limit, on_gpu, upcast


def inputs(rows, outputs, columns, dtype):
    rng = np.random.default_rng(0)
    gate, up = jnp.asarray(rng.normal(size=(2, outputs, columns)) * columns**-0.5, dtype)
    return jnp.asarray(rng.normal(size=(rows, columns)), dtype), gate, up


def project(x, gate, up, implementation=None):
    return fused_projections(x, [Projection(gate, up)], implementation=implementation)[0]


@pytest.mark.slow
def test_blocks_take_several_tiles_and_bands(kernels, monkeypatch):
    monkeypatch.setattr(device, "sm_count", lambda: 2)
    monkeypatch.setattr(dense_product, "BAND", 2)
    args = inputs(260, 136, 136, jnp.bfloat16)
    assert_close(jax.jit(dense_product.gated)(*args)[0], project(*upcast(args), "xla"), limit(jnp.bfloat16))


@pytest.mark.parametrize(
    ("rows", "outputs", "columns", "dtype"), [on_gpu(4100, 4104, 1000, "bfloat16"), on_gpu(8192, 3584, 64, "float16")]
)
def test_the_public_call_and_its_gradients(kernels, rows, outputs, columns, dtype):
    args = inputs(rows, outputs, columns, dtype)
    assert dense_product.suits_gated(args[0], Projection(*args[1:], dtype=args[0].dtype))

    def run(implementation, *args):
        y, pull_back = jax.vjp(lambda *args: project(*args, implementation), *args)
        return y, pull_back(y)

    run = jax.jit(run, static_argnums=0)
    assert_close(run("mosaic", *args), run("xla", *upcast(args)), limit(args[0].dtype))


@pytest.mark.offline
def test_compiles_to_one_clean_launch():
    program = offline.compile(project, offline.array(8192, 4096), *[offline.array(12288, 4096)] * 2)
    program.assert_clean()
    assert (program.launches, program.temp_bytes) == (1, 0)
