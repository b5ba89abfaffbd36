"""`explain`: what a call would run, found by tracing it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkern._common import device as devices
from jaxkern._common import dispatch
from jaxkern._common.dispatch import Step


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table.

    Attributes:
        device: the device's name.
        steps: a `Step` for each operation and outcome, and for each part of one that runs in XLA beside its kernels.
            They are grouped by operation, in the order of the first calls, and none is repeated.
    """

    device: str
    steps: tuple[Step, ...]

    @property
    def fallbacks(self) -> tuple[Step, ...]:
        """The steps that the call would warn of."""
        return tuple(step for step in self.steps if step.fallback)

    def __repr__(self) -> str:
        if not self.steps:
            return f"On {self.device}: the call has no operation with a choice of implementation."
        names = [step.operation if step.part is None else f"  {step.part}" for step in self.steps]
        lines = [f"On {self.device}:"]
        for name, step in zip(names, self.steps, strict=True):
            lines.append(f"{' !'[step.fallback]} {name:{max(map(len, names))}}  {step.implementation:6}  {step.reason}")
        return "\n".join(lines + ["! marks a fallback, which the call would warn of."] * bool(self.fallbacks))


def explain(f: Callable[..., Any], /, *args: Any, device: str | None = None, **kwargs: Any) -> Explanation:
    """What `f(*args, **kwargs)` would run on a device, and why. It traces `f`, and compiles and runs no kernel.

    Args:
        f: an operation, or any function that `jax.jit` could trace. Pass `jax.grad(loss)` to see backward passes too.
        *args: each array or `jax.ShapeDtypeStruct`, also inside a pytree, is traced. The rest are passed as they are.
        device: a card that `target` knows, such as `"H100"`; by default, the device that the call would be for.
        **kwargs: like `args`.

    Raises:
        ValueError: as the call would, if it names an implementation that cannot run there.
    """
    card = devices.current() if device is None else devices.card("device", device)
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def call(traced: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(i, x) for i, x in enumerate(leaves)])
        f(*args, **kwargs)

    with devices.assume(card, retrace=True), dispatch.explaining() as steps:
        jax.eval_shape(call, arrays)
    return Explanation(card.kind, _grouped(list(dict.fromkeys(steps))))


def _grouped(steps: list[Step]) -> tuple[Step, ...]:
    """Each operation's own lines, with its kernels last, so that the parts stand under those."""
    order = list(dict.fromkeys(step.operation for step in steps))
    return tuple(sorted(steps, key=lambda s: (order.index(s.operation), bool(s.part), s.implementation != "xla")))
