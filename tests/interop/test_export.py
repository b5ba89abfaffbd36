"""Exporting for a GPU from a machine that has none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern._common import device
from tests import offline
from tests.helpers import assert_same_bits, run_example
from tests.interop import cases

X, WEIGHT = offline.array(1, 256), offline.array(16, 256)


@pytest.fixture
def cpu_host():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def export(f, *args, platforms=("cuda",)):
    return jax.export.export(jax.jit(f), platforms=platforms)(*args)


@pytest.mark.parametrize("platforms", [["cuda"], ["cpu", "cuda"]])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda *args: f(*args).sum())])
def test_an_export_without_the_kernels_warns(cpu_host, platforms, transform):
    with pytest.warns(jaxkern.FallbackWarning, match=r"quantized_matmul .* `with jaxkern.target\('H100'\):`"):
        exported = export(transform(jaxkern.quantized_matmul), X, WEIGHT, platforms=platforms)
    assert "mosaic_gpu" not in exported.mlir_module()


def test_asking_for_xla_or_for_the_cpu_does_not_warn(cpu_host, recwarn):
    export(functools.partial(jaxkern.quantized_matmul, implementation="xla"), X, WEIGHT)
    export(jaxkern.quantized_matmul, X, WEIGHT, platforms=["cpu"])
    assert not [w for w in recwarn if w.category is jaxkern.FallbackWarning]


def test_a_target_keeps_the_kernels_of_a_function_that_was_traced_before(cpu_host):
    f, args = jax.jit(lambda x, w: jaxkern.quantized_matmul(x, w)), cases.filled((X, WEIGHT))
    want = f(*args)
    with jaxkern.target("h100"):
        exported = jax.export.export(f, platforms=["cuda"])(X, WEIGHT)
        assert_same_bits(f(*args), want)  # On the CPU it is still the XLA form.
    assert "mosaic_gpu" in exported.mlir_module()
    assert device.current().platform == "cpu"


@pytest.mark.offline
def test_the_manuals_export_compiles_to_kernels():
    names = run_example("docs/jax.md", 1)
    assert offline.compile(jax.export.deserialize(names["saved"]).call, names["x"], names["w"]).launches == 1


@pytest.mark.gpu
def test_an_export_from_the_cpu_runs_on_the_gpu():
    with jax.default_device(jax.devices("cpu")[0]):
        names = run_example("docs/jax.md", 1)
    x = jnp.ones(names["x"].shape, jnp.bfloat16)
    w = jaxkern.QuantizedWeight.quantize(np.random.default_rng(0).standard_normal(names["w"].shape, "f4"), "Q4_K")
    assert_same_bits(jax.export.deserialize(names["saved"]).call(x, w), jaxkern.quantized_matmul(x, w))
