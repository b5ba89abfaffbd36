"""What only the GPU can tell: each kernel's time, from CUPTI, and the rate at which it copies."""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

from benchmarks import clock

PROFILED_STEPS = 2
COPY_BYTES = 1 << 30


class _Steps:
    """A few steps. It looks jitted to JAX's profiler, which would otherwise trace them."""

    lower = trace = NotImplemented

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step = step

    def __call__(self) -> None:
        for _ in range(PROFILED_STEPS):
            jax.block_until_ready(self.step())


def kernel_times(step: Callable[[], Any], calls: int) -> dict[str, Any]:
    """For one of the `calls` calls in `step`: the summed µs of its kernels, and each kind's launches and µs.

    CUPTI stays attached and slows this process's launches, so read the host's clock first.
    """
    launches = profiler.Cupti(finalize=False).measure(_Steps(step), aggregate=False)()[1]
    kinds, count = collections.defaultdict(list), calls * PROFILED_STEPS
    for name, ms in launches:  # By name: their order may differ from one step to the next.
        kinds[re.sub(r"(_\d+)+$", "", name)[:80]].append(ms * 1e3)
    kernels = {kind: {"launches": len(us) / count, "us": round(sum(us) / count, 2)} for kind, us in kinds.items()}
    return {"kernel_us": round(sum(map(sum, kinds.values())) / count, 2), "kernels": kernels}


def copy_rate() -> float:
    """GB/s, reads plus writes, of a kernel that moves random data."""
    step = functools.partial(jax.jit(jnp.invert), jax.random.bits(jax.random.key(0), (COPY_BYTES // 4,)))
    jax.block_until_ready(step())
    return round(2 * COPY_BYTES / clock.measure(step, jax.block_until_ready)["us"] / 1e3, 1)
