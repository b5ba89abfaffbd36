import functools
import importlib.metadata
import subprocess
import sys
import warnings
from unittest import mock

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern._common import device, dispatch, transforms, triton_support
from jaxkern._common.layout import Layout
from tests import offline
from tests.common import toy
from tests.helpers import assert_close

CPU = device.Device("cpu", "cpu")
A100 = device.Device("gpu", "NVIDIA A100", sms=108)
H100 = device.Device("gpu", "NVIDIA H100 PCIe", is_hopper=True, sms=114, capability=90)
X, W = np.ones((2, 2, toy.D), "f4"), np.ones((2, toy.D), "f4")


@pytest.fixture
def on(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    return lambda target: monkeypatch.setattr(device, "current", lambda: target)


@pytest.mark.parametrize(("target", "chosen", "sms"), [(CPU, "xla", 132), (H100, "mosaic", 114)])
def test_the_default_is_the_fastest_that_applies(on, target, chosen, sms):
    on(target)
    with dispatch.recording() as log:
        choice = dispatch.choose("toy", None, None)
    assert (choice.implementation, log, device.sm_count()) == (chosen, [choice], sms)


@pytest.mark.parametrize(("target", "obstacle", "why"), [(A100, None, "NVIDIA A100"), (H100, "x is odd", "x is odd")])
def test_a_fallback_on_a_gpu_warns_once_and_a_named_implementation_raises(on, target, obstacle, why):
    on(target)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for implementation in ("xla", None, None):
            assert dispatch.choose("toy", implementation, obstacle).implementation == "xla"
    [warning] = caught
    assert (warning.category, warning.filename) == (jaxkern.FallbackWarning, __file__)
    assert why in str(warning.message)
    with pytest.raises(ValueError, match=f"'mosaic' cannot run toy: .*{why}"):
        dispatch.choose("toy", "mosaic", obstacle)


@pytest.mark.parametrize(("name", "message"), [("triton", "no Triton kernel"), ("cuda", "should be 'mosaic'")])
def test_other_implementations_raise(name, message):
    with pytest.raises(ValueError, match=message):
        dispatch.choose("toy", name)


RTX = device.Device("gpu", "NVIDIA GeForce RTX 4090", sms=128, capability=89)
T4 = device.Device("gpu", "Tesla T4", sms=40, capability=75)


@pytest.mark.parametrize(("target", "chosen"), [(RTX, "triton"), (H100, "mosaic"), (CPU, "xla")])
def test_triton_is_the_default_on_other_gpus(on, monkeypatch, target, chosen):
    on(target)
    monkeypatch.setattr(triton_support, "missing", lambda: None)
    assert dispatch.choose("toy", None, triton=[None]).implementation == chosen


def test_triton_can_be_named_on_a_hopper_but_not_on_an_old_gpu(on, monkeypatch):
    monkeypatch.setattr(triton_support, "missing", lambda: None)
    on(H100)
    assert dispatch.choose("toy", "triton", "an obstacle to Mosaic", triton=[]).implementation == "triton"
    on(T4)
    with pytest.raises(ValueError, match=r"capability 8\.0 or more, and the device is Tesla T4"):
        dispatch.choose("toy", "triton", triton=[])


@pytest.mark.parametrize(
    "versions",
    [{}, {"jax-triton": "0.3.1", "triton": "3.9.0", "jax": "0.12.1"}, {"jax-triton": "0.4.0", "triton": "3.7.0"}],
    ids=["absent", "mismatched", "old"],
)
def test_without_a_usable_jax_triton_the_warning_says_what_to_install(on, monkeypatch, versions):
    def version(package):
        if not versions:
            raise importlib.metadata.PackageNotFoundError(package)
        return versions.get(package, "0.11.2")

    on(RTX)
    monkeypatch.setattr(importlib.metadata, "version", version)
    monkeypatch.setattr(triton_support, "missing", triton_support.missing.__wrapped__)
    with pytest.warns(jaxkern.FallbackWarning, match="install jaxkern's `triton` extra"):
        assert dispatch.choose("toy", None, triton=[]).implementation == "xla"


@pytest.mark.parametrize("residuals", [(), ("B h .",)])
def test_each_pass_is_traced_once_for_a_gradient(on, residuals):
    on(H100)
    forward = mock.Mock(side_effect=lambda x, w: (x * w,))
    backward = mock.Mock(side_effect=lambda x, w, *rest: (rest[-1] * w, (rest[-1] * x).sum(0)))
    there = transforms.keeping_outputs(forward) if residuals else lambda x, w, keep: forward(x, w)
    layout = Layout({"x": "B h .", "w": "h ."}, ("B h .",), residuals, ("x", "w"))
    kernels = functools.partial(transforms.kernel_with_vjp, there, backward, layout, name="toy")
    run = jax.jit(functools.partial(dispatch.run, dispatch.choose("toy", None), kernels, lambda x, w: (x * w,)))
    jax.eval_shape(jax.grad(lambda x, w: run(x, w)[0].sum()), X, W)
    assert (forward.call_count, backward.call_count) == (1, 1)


def test_arrays_on_the_cpu_of_a_gpu_machine_take_the_xla_form(on):
    on(H100)
    x, w = jax.device_put((X, W), jax.devices("cpu")[0])
    gradient = lambda f: jax.jit(jax.grad(lambda x, w: f(x, w).sum()))(x, w)
    assert_close(gradient(toy.dispatched), gradient(toy.definition), 1e-6)


@pytest.mark.offline
def test_dispatch_reads_the_default_device(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    assert offline.compile(toy.dispatched, X, W).launches == 1
    with pytest.warns(jaxkern.FallbackWarning, match="the device is NVIDIA A100"):
        assert offline.compile(toy.dispatched, X, W, card="a100").launches == 0


def test_import_starts_no_backend_and_needs_no_triton():
    code = "import jaxkern, jax._src.xla_bridge as bridge; assert not bridge.backends_are_initialized()"
    code += "; import sys; assert 'triton' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
