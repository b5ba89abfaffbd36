"""Whether the Triton kernels can run here."""

import functools
import importlib
import importlib.metadata
import re

from jaxkern._common.device import Device

OLDEST_CAPABILITY = 80  # The first with bfloat16 tensor cores.
_REMEDY = "install jaxkern's `triton` extra, or `pip install --upgrade jax-triton`"


def release(package: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", importlib.metadata.version(package))[:3])


@functools.cache
def missing() -> str | None:
    """What has to be installed, if anything. A jax-triton that is there for other reasons must not break a call."""
    try:
        bridge, compiler = release("jax-triton"), release("triton")
    except importlib.metadata.PackageNotFoundError:
        return f"the Triton kernels need jax-triton: {_REMEDY}"
    if bridge < (0, 4, 1) and (bridge, compiler[:2], release("jax")[:2]) != ((0, 3, 1), (3, 6), (0, 11)):
        return f"the Triton kernels need jax-triton 0.4.1 or later, or 0.3.1 with Triton 3.6 and JAX 0.11: {_REMEDY}"
    try:
        importlib.import_module("jax_triton")
    except (ImportError, AttributeError) as error:
        return f"jax-triton cannot be imported ({error}): {_REMEDY}"
    return None


def obstacle(device: Device) -> str | None:
    """Why no Triton kernel can run on this device, if none can."""
    if (device.capability or 0) < OLDEST_CAPABILITY:
        return (
            f"the Triton kernels need an NVIDIA GPU of compute capability 8.0 or more, and the device is {device.kind}"
        )
    return missing()


def too_wide(head_size: int) -> str | None:
    return f"the head size is {head_size}, and the Triton kernels take up to 256" if head_size > 256 else None
