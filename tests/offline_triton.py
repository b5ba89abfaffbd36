"""Compiles programs that hold Triton kernels for a card that is not there, and holds each kernel to its limits."""

import contextlib
import pathlib
import re
import subprocess
import tempfile
from unittest import mock

import pytest

from tests import offline

SPILL_BUDGET = 384  # Bytes that any one kernel may store to local memory, for each thread.
cards = pytest.mark.parametrize("card", offline.CARDS)


def asked_of(card):
    """Triton has to be the default on every card but the H100."""
    return {"implementation": "triton" if card == "h100" else None}


def _assemble(ptx):
    """With the `offline` extra's ptxas."""
    import nvidia

    ptxas = next(path for folder in nvidia.__path__ for path in pathlib.Path(folder).glob("*/bin/ptxas"))
    target = re.search(r"^\.target (\w+)", ptx, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "kernel.ptx").write_text(ptx)
        said = subprocess.run(
            [ptxas, "-v", f"-arch={target}", "kernel.ptx"], cwd=folder, capture_output=True, text=True
        )
    assert said.returncode == 0, said.stderr
    [kernel] = offline.read_ptxas(said.stderr)
    return kernel


@contextlib.contextmanager
def _compilations():
    """Yields a list of what Triton makes. jax-triton's cache is kept out of the way."""
    from jax_triton import triton_lib

    made, real = [], triton_lib.compile_ttir_to_ptx_inplace

    def spy(*args):
        made.append(real(*args))
        return made[-1]

    if hasattr(triton_lib, "TritonFunction"):
        uncached = mock.patch.object(triton_lib.TritonFunction, "_kernel_cache", {})
    else:
        uncached = mock.patch.object(triton_lib, "_COMPILED_KERNEL_CACHE", {})
    with uncached, mock.patch.object(triton_lib, "compile_ttir_to_ptx_inplace", spy):
        yield made


def compile(f, *args, card, kernels, **jit_options):
    """As `offline.compile`. The program has to hold just the named kernels, each within the card's shared memory."""
    with _compilations() as made:
        program = offline.compile(f, *args, card=card, **jit_options)
    assert {result.name for result in made} == set(kernels)
    found = [(result.shared_mem_bytes, _assemble(result.binary)) for result in made]
    print(*found, sep="\n")
    assert all(shared <= offline.CARDS[card][3] for shared, _ in found), f"too much shared memory: {found}"
    assert all(kernel.spill_bytes <= SPILL_BUDGET for _, kernel in found), f"too many spills: {found}"
    return program
