"""One suite for every implementation: kernels are real on a Hopper GPU, and interpreted anywhere else."""

import os
import shutil

import jax
import pytest

from tests import interpreter, offline
from tests.helpers import on_hopper

# These are read when JAX starts a backend, which no import does.
os.environ.setdefault("PJRT_NPROC", "8")  # The interpreter needs a thread for each warpgroup, or it hangs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # xdist workers share the GPU.
jax.config.update("jax_num_cpu_devices", 4)
if not (jax.config.jax_platforms or os.path.exists("/dev/nvidiactl") or shutil.which("nvidia-smi")):
    jax.config.update("jax_platforms", "cpu")  # Or the offline compiler's plugin looks for a GPU, and gives up.
    jax.config.update("jax_disable_most_optimizations", True)  # The CPU suite spends its time compiling.


def pytest_addoption(parser):
    parser.addoption("--require-offline", action="store_true", help="fail, not skip, without the offline compiler")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "kernels" in item.fixturenames or any(map(item.get_closest_marker, ("gpu", "huge", "offline"))):
            item.add_marker("kernel")


def pytest_runtest_setup(item):
    marked = item.get_closest_marker
    if (marked("gpu") or marked("huge")) and not on_hopper():
        pytest.skip("needs a Hopper GPU")
    if marked("huge") and hasattr(item.config, "workerinput"):
        pytest.skip("needs the GPU to itself: run `pytest -m huge` without -n")
    if marked("offline") and (obstacle := offline.obstacle()):
        (pytest.fail if item.config.getoption("--require-offline") else pytest.skip)(obstacle)


@pytest.fixture
def kernels():
    """Lets the test run Mosaic kernels on this machine, and fails it if the interpreter sees a race."""
    if on_hopper():
        yield
    else:
        with interpreter.interpret():
            yield


@pytest.fixture(params=["xla", pytest.param("mosaic", marks=pytest.mark.kernel)])
def implementation(request):
    """Each value of `implementation=`. To narrow it, parametrize it with `indirect=True`."""
    if request.param == "mosaic":
        if request.node.get_closest_marker("sweep") and not on_hopper():
            pytest.skip("needs a Hopper GPU")
        request.getfixturevalue("kernels")
    return request.param
