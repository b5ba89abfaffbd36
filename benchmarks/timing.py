"""What only the GPU can tell: each kernel's time, from CUPTI, and the rate at which it copies."""

import collections
import functools
import re
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from benchmarks import clock

PROFILED_STEPS = 3
COPY_BYTES = 1 << 30


class _AsIs:
    """Looks jitted to JAX's profiler, which would otherwise trace the step."""

    lower = trace = NotImplemented

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step = step

    def __call__(self) -> None:
        jax.block_until_ready(self.step())


def kernel_times(step: Callable[[], Any], calls: int) -> dict[str, Any]:
    """For one of the `calls` calls in `step`: the summed µs of its kernels, and each kind's launches and µs.

    CUPTI stays attached and slows this process's launches, so read the host's clock first.
    """
    steps = profiler.Cupti(finalize=False).measure(_AsIs(step), aggregate=False, iterations=PROFILED_STEPS)()[1]
    kinds = collections.defaultdict(list)
    for launch in zip(*steps, strict=True):
        kinds[re.sub(r"(_\d+)+$", "", launch[0][0])[:80]].append(statistics.median(ms for _, ms in launch) * 1e3)
    kernels = {kind: {"launches": len(us) / calls, "us": round(sum(us) / calls, 2)} for kind, us in kinds.items()}
    return {"kernel_us": round(sum(map(sum, kinds.values())) / calls, 2), "kernels": kernels}


def copy_rate() -> float:
    """GB/s, reads plus writes, of a kernel that moves random data."""
    step = functools.partial(jax.jit(jnp.invert), jax.random.bits(jax.random.key(0), (COPY_BYTES // 4,)))
    jax.block_until_ready(step())
    return round(2 * COPY_BYTES / clock.measure(step, jax.block_until_ready)["us"] / 1e3, 1)
