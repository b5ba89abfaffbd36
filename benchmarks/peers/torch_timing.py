"""Times PyTorch calls as `benchmarks.worker` times JAX's."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import clock

GRAPH_CALLS = 4
PROFILED_CALLS = 3


def error_ratio(got: Any, want: Any) -> float:
    return float((got.float() - want).norm() / want.norm())


def _host_time(step: Callable[[], Any], graphed: bool) -> dict[str, Any]:
    wait = lambda _: torch.cuda.synchronize()
    if not graphed:
        return clock.measure(step, wait)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(GRAPH_CALLS):
            step()
    wait(graph.replay())
    return clock.measure(graph.replay, wait, GRAPH_CALLS)


def _kernel_us(step: Callable[[], Any]) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(PROFILED_CALLS):
            step()
            torch.cuda.synchronize()
    # Copies and fills are left out, since JAX's profiler does not see them.
    events = (e for e in trace.events() if e.device_type == DeviceType.CUDA)
    return sum(e.device_time_total for e in events if not e.name.startswith(("Memcpy", "Memset"))) / PROFILED_CALLS


def fastest(
    steps: Mapping[str, Callable[[], Any]], error: Callable[[Any], float], stage: str, *, graphed: bool
) -> dict[str, Any]:
    """Takes each of a library's ways to do one job through a stage: gives the best time, and the worst error of any.

    `graphed` replays the calls from a CUDA graph, as a server does where Python would take longer than the GPU.
    """
    errors = [error(step()) for step in steps.values()]
    if stage == "compile":
        return {}
    if stage == "profile":
        return {"kernel_us": round(min(map(_kernel_us, steps.values())), 2)}
    times = {name: _host_time(step, graphed) for name, step in steps.items()}
    variants = {name: time["us"] for name, time in times.items()}
    best = min(times.values(), key=lambda time: time["us"])
    return best | {"error": float(torch.tensor(errors).max()), "variants": variants}
