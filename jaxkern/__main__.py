"""Runs each operation on this machine, and prints the implementation chosen, its error and its time."""

import argparse
import importlib
import statistics
import sys
import time
import warnings

import jax
import numpy as np

import jaxkern
from jaxkern._common import device, dispatch
from jaxkern._common.accuracy import error_ratio
from jaxkern._common.demo import Demo

# Each operation's name here, and the module with its `demos`.
OPERATIONS = {
    "delta_rule": "jaxkern._delta_rule.demo",
    "block": "jaxkern._block.demo",
    "paged": "jaxkern._paged.demo",
    "weights": "jaxkern._weights.demo",
    "experts": "jaxkern._experts.demo",
    "rope": "jaxkern._rope.demo",
    "moba": "jaxkern._moba.demo",
    "paged_moba": "jaxkern._moba.paged.demo",
}
# The versions of JAX with which the kernels have passed their tests on a GPU, and the GPU.
RUN_ON_A_GPU = {"0.11.2": "H100", "0.12.1": "H100"}


def _trial(version: str) -> str:
    if version in RUN_ON_A_GPU:
        return f"The kernels have passed their tests with JAX {version} on an {RUN_ON_A_GPU[version]}."
    return f"The kernels have not been tested on a GPU with JAX {version}, only with {', '.join(RUN_ON_A_GPU)}."


def _run(demo: Demo) -> bool:
    print(f"\n{demo.title}", flush=True)
    args = jax.device_put(demo.args)
    start = time.perf_counter()
    with dispatch.recording() as choices:
        call = jax.jit(demo.call).lower(*args).compile()
    got = jax.block_until_ready(call(*args))
    first = time.perf_counter() - start
    # A demo names no implementation, so a named one is an operation's own call of another.
    for implementation, reason in dict.fromkeys((c.implementation, c.reason) for c in choices if not c.named):
        print(f"  implementation  {implementation} ({reason})")

    times = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(call(*args))
        times.append(time.perf_counter() - start)
    with jax.default_matmul_precision("highest"):
        hurry = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}  # It runs once.
        want = jax.jit(demo.exact, compiler_options=hurry)(*args)
    error = np.max(jax.tree.leaves(jax.tree.map(error_ratio, got, want)))
    passed = bool(error <= demo.limit)
    print(f"  error           {error:.1e} against float32 ({'within' if passed else 'OVER'} {demo.limit:.0e})")
    print(
        f"  time            {statistics.median(times) * 1e3:.2f} ms by the host's clock, after {first:.1f} s to compile"
    )
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxkern", description=__doc__)
    parser.add_argument("operations", nargs="*", metavar="OPERATION", help=f"{', '.join(OPERATIONS)}; all by default")
    names = parser.parse_args(argv).operations or list(OPERATIONS)
    if unknown := [name for name in names if name not in OPERATIONS]:
        parser.error(f"no operation is called {unknown[0]!r}; choose from {', '.join(OPERATIONS)}")

    target = device.current()
    print(f"jaxkern {jaxkern.__version__}, JAX {jax.__version__}, device: {target.kind}")
    print(_trial(jax.__version__))
    modules = [importlib.import_module(OPERATIONS[name]) for name in names]
    with warnings.catch_warnings(action="ignore", category=jaxkern.FallbackWarning):  # The reason is printed.
        passed = [_run(demo) for module in modules for demo in module.demos(on_gpu=target.platform == "gpu")]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
