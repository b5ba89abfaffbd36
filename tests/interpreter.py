"""Runs Mosaic GPU kernels on the CPU, with race detection.

The fill-ins for the interpreter's gaps reach into private JAX modules, so they live here and never in the library.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src import callback, effects
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from tests import twins

H100 = device.Device("gpu", "interpreted H100", is_hopper=True, sms=device.H100_SMS)

# An interpreted kernel is a chain of callbacks, which `jax.checkpoint` would refuse to run twice.
effects.remat_allowed_effects.add_type(type(callback._OrderedIOEffect))


def _fill_ins():
    store = gpu_callbacks.copy_smem_to_gmem

    def predicated_store(*, token, predicate, **rest):  # emit_pipeline(out_specs=...) needs it.
        return store(token=token, predicate=None, **rest) if predicate is None or bool(predicate) else token

    def mma(acc, a, b):
        return acc + jnp.dot(a, b, preferred_element_type=acc.dtype)

    def atomic_add(ref, value):  # Right only while one simulated thread at a time touches ref.
        ref[...] += value

    return [
        mock.patch.object(gpu_callbacks, "copy_smem_to_gmem", predicated_store),
        mock.patch.object(plgpu, "mma", mma),
        mock.patch.object(plgpu, "atomic_add", atomic_add),
    ]


@contextlib.contextmanager
def _no_races():
    """JAX 0.12 raises on a race. 0.11 only prints it, and sets a flag that the next kernel resets."""
    races = []

    class Watched(gpu_callbacks.GPURaceDetectionState):
        def __setattr__(self, name, value):
            if name == "races_found" and value:
                races.append(value)
            super().__setattr__(name, value)

    with mock.patch.object(gpu_callbacks, "GPURaceDetectionState", Watched):
        try:
            yield
        finally:
            try:
                jax.effects_barrier()
            finally:  # A kernel that failed must not fail the tests after it.
                gpu_callbacks.reset_gpu_interpret_mode_state()
                jax._src.dispatch.runtime_tokens.clear()
    assert not races, f"the interpreter found {len(races)} race(s); it printed where"


@contextlib.contextmanager
def interpret():
    """Inside, dispatch sees an H100 and kernels are interpreted, with twins for the helpers that cannot be.

    The interpret mode is part of every jit cache's key, so nothing traced here is reused by a real compilation.
    """
    with contextlib.ExitStack() as stack:
        for patch in [*_fill_ins(), mock.patch.object(device, "current", lambda: H100)]:
            stack.enter_context(patch)
        stack.enter_context(twins.install())
        stack.enter_context(plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)))
        stack.enter_context(_no_races())
        yield
