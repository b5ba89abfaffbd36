"""One suite for every implementation: kernels are real on a GPU that can run them, and interpreted anywhere else."""

import dataclasses
import gc
import os
import shutil

import jax
import pytest

from jaxkern._common import device, triton_support
from tests import interpreter, offline, strict
from tests.helpers import KERNELS, enable, on_hopper, on_triton_gpu

# These are read when JAX starts a backend, which no import does.
os.environ.setdefault("PJRT_NPROC", "8")  # The interpreter needs a thread for each warpgroup, or it hangs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share the GPU.
jax.config.update("jax_num_cpu_devices", 4)
if not (jax.config.jax_platforms or os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi")):
    jax.config.update("jax_platforms", "cpu")  # Or the offline compiler's plugin looks for a GPU, and gives up.
    jax.config.update("jax_disable_most_optimizations", True)  # The CPU suite spends its time compiling.
strict.install()

WITH_TRITON = ("delta_rule", "block", "paged", "moba")  # The folders whose operations have Triton kernels.


def pytest_addoption(parser):
    parser.addoption("--require-offline", action="store_true", help="fail, not skip, without the offline compilers")
    parser.addoption("--slow", action="store_true", help="without a GPU, run the tests marked slow too")
    parser.addoption("--interpret-all", action="store_true", help="interpret the Triton variants of `gpu` tests too")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    def has_no_triton_kernel(item):
        asked = getattr(item, "callspec", None) and item.callspec.params.get("implementation")
        return asked == "triton" and item.path.parent.name not in WITH_TRITON

    items[:] = [item for item in items if not has_no_triton_kernel(item)]
    for item in items:
        marked = item.get_closest_marker
        if "triton_kernels" in item.fixturenames:
            item.add_marker("triton")
        if not marked("triton") and ("kernels" in item.fixturenames or any(map(marked, ("gpu", "huge", "offline")))):
            item.add_marker("kernel")


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all that was imported and collected, and tracing sets off many.


def pytest_runtest_setup(item):
    marked, option = item.get_closest_marker, item.config.getoption
    lacking = pytest.fail if option("--require-offline") else pytest.skip
    if marked("triton"):
        if obstacle := triton_support.missing():
            lacking(obstacle)
        if (marked("huge") or (marked("gpu") and not option("--interpret-all"))) and not on_triton_gpu():
            pytest.skip("needs a GPU")
    elif (marked("gpu") or marked("huge")) and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    if marked("slow") and not option("--slow") and not on_triton_gpu():
        pytest.skip("slow: run `pytest --slow`")
    if marked("huge") and hasattr(item.config, "workerinput"):
        pytest.skip("needs the GPU to itself: run `pytest -m huge` without -n")
    if marked("offline") and (obstacle := offline.obstacle()):
        lacking(obstacle)


@pytest.fixture
def kernels():
    """Lets the test run Mosaic kernels on this machine, and fails it if the interpreter sees a race."""
    if on_hopper():
        yield
    else:
        with interpreter.interpret():
            yield


@pytest.fixture
def triton_kernels(request):
    """The same for Triton kernels."""
    if on_triton_gpu():
        yield
    else:
        from tests import triton_interpreter

        with triton_interpreter.interpret(races=request.node.get_closest_marker("conflicts") is not None):
            yield


@pytest.fixture
def triton_on_hopper(triton_kernels, monkeypatch):
    """For the Triton kernels that no other card takes."""
    if not on_triton_gpu():
        card = dataclasses.replace(device.current(), kind="an interpreted H100", capability=90)
        with monkeypatch.context() as patch:
            patch.setattr(device, "current", lambda: card)
            yield
    elif on_hopper():
        yield
    else:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["xla", *KERNELS])
def implementation(request):
    """Each value of `implementation=`. To narrow it, parametrize it with `indirect=True`."""
    if request.param == "mosaic" and request.node.get_closest_marker("sweep") and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    return enable(request, request.param)
