"""Programmatic dependent launch: a short kernel starts while the one before it is still running.

Its blocks take their places on the SMs, and then wait until that kernel has finished and its writes show. Nothing may
come before the wait but a prefetch to L2, which for the weights costs a step more than it saves.
"""

import os

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu


def is_on() -> bool:
    """The CUDA graphs of JAX 0.11 would run the kernels one after another all the same."""
    return jax.__version_info__ >= (0, 12) and os.environ.get("JAXKERN_OVERLAP") == "1"


def join(long: bool) -> None:
    """Waits for the kernel before, and lets the next one start: at once, or after the wait if this one is `long`.

    So a run of short kernels starts together with the long one behind it, and no more than that take room on the SMs.
    """
    steps = plgpu.griddepcontrol_launch_dependents, plgpu.griddepcontrol_wait
    for step in reversed(steps) if long else steps:
        step()
