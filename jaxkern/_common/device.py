"""The device that the program being traced is meant for."""

import dataclasses
import re

import jax
from jax.extend import backend

H100_SMS = 132


@dataclasses.dataclass(frozen=True)
class Device:
    platform: str
    kind: str
    is_hopper: bool = False
    sms: int | None = None
    capability: int | None = None  # An NVIDIA GPU's, if known: 89 for 8.9.


def current() -> Device:
    """The devices of the mesh in force, or else JAX's default device. Starts the backend."""
    default = backend.get_default_device()
    meshed = jax.sharding.get_abstract_mesh().abstract_device
    if meshed is not None and meshed.device_kind != default.device_kind:
        # A mesh knows only its devices' name, which has to stand in for their compute capability.
        is_hopper = re.search(r"^NVIDIA G?H\d+", meshed.device_kind) is not None
        return Device(meshed.platform, meshed.device_kind, is_hopper, meshed.num_cores, 90 if is_hopper else None)
    digits = str(getattr(default, "compute_capability", "")).replace(".", "")
    capability, sms = int(digits) if digits.isdigit() else None, getattr(default, "core_count", None)
    return Device(default.platform, default.device_kind, capability == 90, sms, capability)


def sm_count() -> int:
    """How many streaming multiprocessors the heuristics should fill; an H100's number where there is no GPU."""
    device = current()
    return device.sms if device.platform == "gpu" and device.sms else H100_SMS
