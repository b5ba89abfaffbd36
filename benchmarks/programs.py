"""Compiles a case from its shapes alone, so that many processes can do so beside one GPU."""

import math
import re
import time
from collections.abc import Callable, Container, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.case import Case
from jaxkern._common import dispatch

# An H100's rates give the least time that a call can take.
BYTES_PER_US, FLOPS_PER_US = 3e6, 8e8
PROGRAM_US = 400  # The host takes up to about 150 µs to queue a program.
COLD_BYTES = 200e6  # Four times an H100's L2.
MOST_CALLS, MOST_BYTES = 32, 12e9
# For the programs that are not timed. Folding constants would repack whole weights on the host.
UNTUNED = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_disable_hlo_passes": "constant_folding",
}


def count_calls(case: Case, input_bytes: int) -> int:
    """Enough calls for a program to outlast its dispatch, and for their inputs to push each other out of L2."""
    read = min(case.bytes or input_bytes, input_bytes)
    # A call with no count of either is taken to be long: each further one costs time to compile.
    least_us = max((case.bytes or 0) / BYTES_PER_US, (case.flops or 0) / FLOPS_PER_US) or math.inf
    wanted = max(int(PROGRAM_US / least_us), math.ceil(COLD_BYTES / read))
    return case.calls or max(1, min(wanted, MOST_CALLS, int(MOST_BYTES / input_bytes)))


def in_turn(f: Callable[..., Any], donate: Mapping[int, int], rounds: int = 1) -> Any:
    """A jitted function that calls `f` on each of several inputs, as `split` hands them over, `rounds` times.

    It returns the last round's results.
    """
    call = jax.jit(lambda *args: f(*args))  # One trace for all the calls, and none from an earlier case.
    unpassed = lambda result: [x for j, x in enumerate(result) if j not in donate.values()] if donate else result

    def program(pools: list[dict[int, Any]], others: list[dict[int, Any]]) -> list[Any]:
        count = len(pools)
        results: list[Any] = []
        dropped: list[Any] = []
        for n in range(count * rounds):
            pool = pools[n] if n < count else {i: results[n - count][j] for i, j in donate.items()}
            args = _joined(pool, others[n % count])
            if results:
                # The barrier stops XLA from fusing, merging or overlapping the calls. XLA would still remove a call
                # whose results only one barrier takes, so those that are not returned go to the next barrier too.
                args, results[-1], _ = lax.optimization_barrier((args, results[-1], dropped[-2:-1]))
            results.append(call(*args))
            dropped.append(unpassed(results[-1]) if n < count * (rounds - 1) else None)
        return results[-count:]

    return jax.jit(program, donate_argnums=0)


def split(inputs: list[tuple], donate: Container[int]) -> list[list[dict[int, Any]]]:
    """The donated arguments of each call, and the others, by position."""
    pick = lambda args, donated: {i: x for i, x in enumerate(args) if (i in donate) == donated}
    return [[pick(args, donated) for args in inputs] for donated in (True, False)]


def _joined(pool: dict[int, Any], other: dict[int, Any]) -> tuple:
    return tuple(x for _, x in sorted((pool | other).items()))


def _ratio(got: jax.Array, want: jax.Array) -> jax.Array:  # On the device: the results can be gigabytes.
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    error = jnp.linalg.norm(jnp.where(got == want, 0, got - want).ravel())
    return jnp.where(error == 0, 0, error / jnp.linalg.norm(jnp.where(jnp.isinf(want), 0, want).ravel()))


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def _launches(compiled: Any) -> int:
    return len(re.findall(r" (?:custom-call|fusion)\(", compiled.as_text()))


class Harness:
    """What a case's libraries share: the programs that make its inputs and check its results."""

    def __init__(self, case: Case) -> None:
        self.case = case
        traced = jax.jit(case.inputs).trace()
        self.shapes = tuple(_shapes(traced.out_info))
        self.calls = count_calls(case, sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes)))
        self.inputs = traced.lower().compile(UNTUNED) if case.jit_inputs else lambda: jax.device_put(case.inputs())
        self._checkers: dict[str, Any] = {}

    def checker(self, results: Any) -> Any:
        """A program from results of these shapes, and the arguments, to each result's error ratio."""

        def check(results: Any, args: tuple) -> Any:
            with jax.default_matmul_precision("highest"):
                chosen = results if self.case.select is None else self.case.select(results)
                return jax.tree.map(_ratio, chosen, self.case.expected(*args))

        if (key := str(jax.tree.flatten(results))) not in self._checkers:
            self._checkers[key] = jax.jit(check).lower(results, self.shapes).compile(UNTUNED)
        return self._checkers[key]


class Program:
    """One library's calls of one case, compiled."""

    def __init__(self, harness: Harness, f: Callable[..., Any]) -> None:
        self.harness, self.donate = harness, harness.case.donate
        self.calls = harness.calls * harness.case.rounds
        start, program = time.perf_counter(), in_turn(f, self.donate, harness.case.rounds)
        with dispatch.recording() as choices:
            lowered = program.lower(*split([harness.shapes] * harness.calls, self.donate))
        self.compiled = lowered.compile()
        memory = self.compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        seconds = time.perf_counter() - start
        if harness.case.rounds > 1 and _launches(self.compiled) < self.calls:
            raise RuntimeError(f"XLA left {_launches(self.compiled)} launches for {self.calls} calls")
        self._check = harness.checker(_shapes(self.compiled.out_info[-1]))
        self.facts = {
            "calls": self.calls,
            "implementations": sorted({choice.implementation for choice in choices}),
            "compile_s": round(seconds, 2),
            "temp_bytes": memory.temp_size_in_bytes,
            "peak_bytes": held + memory.temp_size_in_bytes + self._check.memory_analysis().temp_size_in_bytes,
        }

    def start(self) -> tuple[Callable[[], Any], Callable[[], float]]:
        """Makes inputs for each call, and returns two functions.

        The first runs the program and passes the donated pools on. The second, which has to be called before it, does
        so too and returns the largest error ratio of the last call's results.
        """
        pools, others = split([self.harness.inputs() for _ in range(self.harness.calls)], self.donate)

        def step() -> Any:
            results = self.compiled(pools, others)
            if self.donate:
                pools[:] = [{i: result[j] for i, j in self.donate.items()} for result in results]
            return results[-1]

        def error() -> float:
            args = _joined(jax.device_put(pools[-1], may_alias=False), others[-1])
            return float(np.max(jax.device_get(jax.tree.leaves(self._check(step(), args)))))

        return step, error
