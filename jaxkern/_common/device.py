"""The device that the program being traced is meant for."""

import contextlib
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


# Each card that a caller can name: its SMs and its compute capability.
CARDS = {
    "H100": (H100_SMS, 90),
    "H100 PCIe": (114, 90),
    "H200": (132, 90),
    "A100": (108, 80),
    "L40S": (142, 89),
    "RTX 4090": (128, 89),
    "B200": (148, 100),
    "RTX 5090": (170, 120),
    "T4": (40, 75),
}
_assumed = jax.make_user_context((None, None))  # It is part of the key of jit's caches.


def card(argument: str, name: str) -> Device:
    """The card of that name, in any case and spacing. Errors blame `argument`."""
    plain = lambda text: text.replace(" ", "").lower()
    for known, (sms, capability) in CARDS.items():
        if isinstance(name, str) and plain(name) == plain(known):
            return Device("gpu", f"NVIDIA {known}", capability == 90, sms, capability)
    raise ValueError(f"{argument} is {name!r}; it should be one of {', '.join(map(repr, CARDS))}")


def assume(device: Device, *, retrace: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside, `current` is `device`. With `retrace`, no function that was traced before is taken from jit's caches."""
    return _assumed((device, object() if retrace else _assumed.value[1]))


def target(device: str) -> contextlib.AbstractContextManager[None]:
    """A context in which operations choose their implementations and tiles for a card that this machine may lack::

        with jaxkern.target("H100"):
            exported = jax.export.export(jax.jit(f), platforms=["cuda"])(*shapes)

    Args:
        device: "H100" (the SXM model), "H100 PCIe", "H200", "A100", "L40S", "RTX 4090", "B200", "RTX 5090" or "T4".
    """
    return assume(card("device", device))


def current() -> Device:
    """The card named by `target`, or the devices of the mesh in force, or JAX's default device. Starts the backend."""
    if (assumed := _assumed.value[0]) is not None:
        return assumed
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
