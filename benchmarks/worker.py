"""The process that compiles and times JAX calls for the runner. It holds its programs from one stage to the next."""

import functools
import traceback
from typing import Any

import jax

from benchmarks import catalog, clock, timing
from benchmarks.case import OURS
from benchmarks.peers.serve import serve
from benchmarks.programs import Harness, Program


@functools.cache
def _harness(suite: str, name: str) -> Harness:
    return Harness(catalog.cases(suite)[name])


@functools.cache
def _program(suite: str, name: str, library: str) -> Program:
    harness = _harness(suite, name)
    f: Any = harness.case.run if library == OURS else harness.case.peers[library]
    return Program(harness, f)


def _answer(program: Program, stage: str) -> dict[str, Any]:
    if stage == "compile":
        return program.facts
    step, error = program.start()
    if stage == "profile":
        return timing.kernel_times(step, program.calls)
    length = clock.LONG_BURST_SECONDS if program.harness.case.alone else clock.BURST_SECONDS
    return {"error": error()} | clock.measure(step, jax.block_until_ready, program.calls, length)


def answer(suite: str, name: str, library: str, stage: str) -> dict[str, Any]:
    try:
        return _answer(_program(suite, name, library), stage)
    except Exception as error:
        traceback.print_exc()
        jax.device_put(0).item()  # After a kernel's fault this raises too, and the runner starts another process.
        return {"failure": f"{type(error).__name__}: {str(error)[:300]}"}


if __name__ == "__main__":
    serve(answer)
