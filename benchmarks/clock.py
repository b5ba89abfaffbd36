"""The host's clock, which times every library."""

import os
import statistics
import time
from collections.abc import Callable
from typing import Any

BURSTS = 3
BURSTS_VARIABLE = "JAXKERN_BENCHMARK_BURSTS"  # How the runner asks its processes for another number.
BURST_SECONDS = 0.08
LONG_BURST_SECONDS = 0.3  # For whole models: the GPU idles for milliseconds while the host queues a burst's first step.


def measure(
    step: Callable[[], Any], wait: Callable[[Any], Any], calls: int = 1, length: float = BURST_SECONDS
) -> dict[str, Any]:
    """The µs that one call takes, in bursts of steps that are queued back to back: their median and their range.

    `step` queues `calls` calls and has run before. `wait` is given its result, and returns once the device is idle.
    A burst takes about `length` seconds.
    """

    def burst(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps - 1):
            step()
        wait(step())
        return (time.perf_counter() - start) / steps

    seconds = burst(1)
    if seconds < BURST_SECONDS / 8:  # Much of a lone short step is the wait for it, so a trial burst sizes the others.
        seconds = burst(round(BURST_SECONDS / 4 / seconds))
    steps = max(1, round(length / seconds))
    times = [burst(steps) / calls * 1e6 for _ in range(int(os.environ.get(BURSTS_VARIABLE, BURSTS)))]
    return {"us": round(statistics.median(times), 2), "range_us": [round(min(times), 2), round(max(times), 2)]}
