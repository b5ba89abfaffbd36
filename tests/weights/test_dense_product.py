"""Dense products of many rows whose epilogue joins a gate/up pair, or adds the residual stream."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Projection, fused_projections
from jaxkern._common import device
from jaxkern._weights import dense_product
from jaxkern._weights.projection import added_to
from tests import offline
from tests.helpers import assert_close, limit, on_gpu, upcast


def inputs(rows, outputs, columns, dtype):
    rng = np.random.default_rng(0)
    gate, up = jnp.asarray(rng.normal(size=(2, outputs, columns)) * columns**-0.5, dtype)
    return jnp.asarray(rng.normal(size=(rows, columns)), dtype), gate, up


def project(x, gate, up, implementation=None):
    return fused_projections(x, [Projection(gate, up)], implementation=implementation)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "blocks"), [(260, 2), (650, 4)], ids=["alone", "in pairs"])
def test_blocks_take_several_tiles_and_bands(kernels, monkeypatch, rows, blocks):
    monkeypatch.setattr(device, "sm_count", lambda: blocks)
    monkeypatch.setattr(dense_product, "BAND", blocks)
    args = inputs(rows, 136, 136, jnp.bfloat16)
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


def add(x, weight, hidden, live, implementation=None):
    return fused_projections(x, [added_to(hidden, weight, live)], implementation=implementation)[0]


@pytest.mark.parametrize(
    ("rows", "outputs", "columns", "dtype", "padded"),
    [
        pytest.param(250, 504, 72, "bfloat16", True, marks=pytest.mark.slow),
        pytest.param(127, 504, 8, "float16", False, marks=pytest.mark.slow),
        on_gpu(8190, 4088, 1000, "bfloat16", True),
        on_gpu(4224, 1024, 4096, "bfloat16", False),
        on_gpu(8192, 1024, 64, "float16", True),
    ],
)
def test_a_sum_and_its_gradients(kernels, monkeypatch, rows, outputs, columns, dtype, padded):
    if rows < 1000:
        monkeypatch.setattr(device, "sm_count", lambda: 2)
    (x, weight, _), hidden = inputs(rows, outputs, columns, dtype), inputs(rows, 1, outputs, dtype)[0]
    assert dense_product.suits_added(rows, weight)
    live = jnp.arange(rows) % 7 != 3 if padded else None
    hidden = hidden.at[3].set(jnp.nan) if padded else hidden

    def run(implementation, *args):
        y, pull_back = jax.vjp(lambda *args: add(*args, live, implementation), *args)
        return y, pull_back(y)

    run = jax.jit(run, static_argnums=0)
    got = run("mosaic", x, weight, hidden)
    assert_close(got, run("xla", *upcast((x, weight, hidden))), limit(x.dtype))
    assert not padded or not got[0][3::7].any()


def test_a_sum_keeps_its_up_weight(kernels, monkeypatch):
    monkeypatch.setattr(device, "sm_count", lambda: 2)
    args = *inputs(127, 504, 8, jnp.bfloat16), inputs(127, 1, 504, jnp.bfloat16)[0]
    assert dense_product.suits_added(127, args[1])

    def run(implementation, x, gate, up, hidden):
        projection = Projection(gate, up, epilogue="sum", operands=(hidden,))
        return fused_projections(x, [projection], implementation=implementation)[0]

    assert_close(run("mosaic", *args), run("xla", *upcast(args)), limit(jnp.bfloat16))


@pytest.mark.offline
@pytest.mark.parametrize(("rows", "launches"), [(8192, 1), (4224, 1), (2304, 0)])
def test_a_sum_takes_the_kernel_only_where_its_waves_are_full(rows, launches):
    arrays = offline.array(rows, 4096), offline.array(4096, 4096), offline.array(rows, 4096)
    program = offline.compile(add, *arrays, offline.array(rows, dtype=jnp.float32))
    assert program.launches == launches
    assert not any(kernel.spill_bytes for kernel in program.kernels)
