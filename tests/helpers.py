"""Comparisons with the reference, and the project's error limits."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern._common.accuracy import error_ratio, limit

MOSAIC, TRITON = pytest.param("mosaic", marks=pytest.mark.kernel), pytest.param("triton", marks=pytest.mark.triton)
KERNELS = MOSAIC, TRITON
only_kernels = pytest.mark.parametrize("implementation", KERNELS, indirect=True)


def on_gpu(*case):
    """A case that would take too long to interpret."""
    return pytest.param(*case, marks=pytest.mark.gpu)


def run_example(page, *indices):
    """Runs some of a Markdown page's Python blocks, by default the first, and returns the names that they set."""
    text, names = (Path(__file__).parents[1] / page).read_text(encoding="utf-8"), {}
    for index in indices or [0]:
        exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[index], names)
    return names


def run_two_processes(module, *arguments):
    """Runs `python -m module *arguments ADDRESS 2 INDEX` twice on loopback, and returns what each printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")} | settings
    command = [sys.executable, "-m", module, *arguments, address, "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, index], cwd=Path(__file__).parents[1], env=env, **pipes) for index in "01"]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], printed
    return printed


def enable(request, implementation):
    """In a fixture: lets the test run this implementation on this machine, and returns it."""
    if implementation != "xla":
        request.getfixturevalue({"mosaic": "kernels", "triton": "triton_kernels"}[implementation])
    return implementation


@functools.cache
def on_triton_gpu():
    capability = getattr(jax.devices()[0], "compute_capability", "").replace(".", "")
    return capability.isdigit() and int(capability) >= 80


@functools.cache
def on_hopper():
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def upcast(tree):
    """The 16-bit leaves of `tree` as float32: the reference's inputs."""
    narrow = lambda x: getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)
    return jax.tree.map(lambda x: x.astype(jnp.float32) if narrow(x) else x, tree)


def assert_close(got, want, tolerance, *, floor=0.0):
    """Holds every leaf's `‖got − want‖ / max(‖want‖, floor)` to `tolerance`. NaN never passes."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        error = error_ratio(a, b, floor)
        assert error <= tolerance, f"result{jax.tree_util.keystr(path)} errs by {error:.2e}, over {tolerance:.0e}"


def assert_same_bits(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


__all__ = ["error_ratio", "limit"]  # Passed on to the tests.
