"""Programmatic dependent launch: a short kernel starts while the one before it is still running.

Its blocks take their places on the SMs, ask L2 for their weights, and then wait until that kernel has finished and its
writes show. Nothing else may come before the wait. A prefetch may, even of an array that is being written, since every
write goes through L2 too.
"""

import os
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import ptx
from jaxkern._gpu.ptx import Fragments, Ref


def is_on() -> bool:
    """The CUDA graphs of JAX 0.11 would run the kernels one after another all the same."""
    return jax.__version_info__ >= (0, 12) and os.environ.get("JAXKERN_OVERLAP") == "1"


def prefetch(ref: Ref, row: jax.Array, nbytes: int) -> None:
    """Starts to bring `nbytes` from the start of `ref[row]` to L2. Both ends have to be on multiples of 16 bytes."""

    def body(memory: Any, row: Fragments) -> None:
        warp, lane = ptx.warp_and_lane()
        with mgpu.when(ptx.raw(warp | lane == 0)):
            address = ptx.global_address(memory, (ptx.raw(row), ptx.strides(memory)[0]))
            ptx.asm(f"cp.async.bulk.prefetch.L2.global [$0], {nbytes};", [address])

    ptx.inline(body, (ref, ptx.read_only()), (row, ptx.SCALAR))


def join(long: bool) -> None:
    """Waits for the kernel before, and lets the next one start: at once, or after the wait if this one is `long`.

    So a run of short kernels starts together with the long one behind it, and no more than that take room on the SMs.
    """
    steps = plgpu.griddepcontrol_launch_dependents, plgpu.griddepcontrol_wait
    for step in reversed(steps) if long else steps:
        step()
