"""Kernel times from CUPTI, with a cold L2 cache."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic.gpu import profiler

CALLS = 9
FLUSH_BYTES = 256 << 20  # Five times an H100's L2.
COPY_BYTES = 1 << 30


class _AsIs:
    """Looks jitted to JAX's profiler, which would otherwise compile the flush and the call into one program."""

    lower = trace = NotImplemented

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step = step

    def __call__(self) -> None:
        jax.block_until_ready(self.step())


def _launches(step: Callable[[], Any]) -> list[list[tuple[str, float]]]:
    """For each of several calls, its kernels' names and milliseconds."""
    return profiler.Cupti(finalize=False).measure(_AsIs(step), aggregate=False, iterations=CALLS)()[1]


@functools.cache
def _flush() -> tuple[Callable[[], Any], int]:
    """A step that empties the cache, and its number of kernels. It reads: a write would leave dirty lines behind."""
    step = functools.partial(jax.jit(jnp.sum), jnp.ones(FLUSH_BYTES // 4))
    return step, len(_launches(step)[0])


def measure(step: Callable[[], Any]) -> dict[str, Any]:
    """The median of the summed kernel time of `step()`, its range, and each kernel's median, in microseconds."""
    flush, skip = _flush()
    calls = [call[skip:] for call in _launches(lambda: (flush(), step()))]
    totals = [sum(ms for _, ms in call) * 1e3 for call in calls]
    kernels: dict[str, dict[str, float]] = {}
    for launch in zip(*calls, strict=True):
        entry = kernels.setdefault(launch[0][0], {"launches": 0, "us": 0.0})
        entry["launches"] += 1
        entry["us"] = round(entry["us"] + statistics.median(ms for _, ms in launch) * 1e3, 3)

    # CUPTI sees neither the gaps between kernels nor the copy engine; back-to-back calls on the host's clock do.
    start = time.perf_counter()
    for _ in range(CALLS):
        result = step()
    jax.block_until_ready(result)
    wall = (time.perf_counter() - start) / CALLS * 1e6
    return {
        "us": round(statistics.median(totals), 2),
        "range_us": [round(min(totals), 2), round(max(totals), 2)],
        "wall_us": round(wall, 1),
        "kernels": kernels,
    }


def copy_rate() -> float:
    """GB/s, reads plus writes, of a kernel that moves random data."""
    x = jax.random.bits(jax.random.key(0), (COPY_BYTES // 4,))
    return round(2 * COPY_BYTES / measure(functools.partial(jax.jit(jnp.invert), x))["us"] / 1e3, 1)
