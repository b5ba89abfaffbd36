"""Chooses an operation's implementation, and says why.

choice = dispatch.choose("name", implementation, dispatch.needs_16_bits("q", q), ...)   # outside any jit of ours
return dispatch.run(choice, kernel_form, xla_form, *arrays)                             # inside it; choice is static
"""

import contextlib
import contextvars
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common import device, triton_support

Implementation = Literal["mosaic", "triton", "xla"]


class FallbackWarning(UserWarning):
    """An operation runs its XLA form on a GPU, because its kernels do not apply; or it cannot be split over a mesh."""


@dataclasses.dataclass(frozen=True)
class Choice:
    operation: str
    implementation: Implementation
    reason: str
    named: bool  # By the caller.


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_warned: set[Choice] = set()
_log: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


def needs_16_bits(name: str, x: jax.Array) -> str | None:
    """The obstacle that most kernels share."""
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return None
    return f"{name} is {x.dtype}, and the kernels take bfloat16 or float16"


def choose(
    operation: str,
    implementation: Implementation | None,
    *obstacles: str | None,
    triton: Sequence[str | None] | None = None,
) -> Choice:
    """Resolves `implementation`. Each obstacle is a reason why the Mosaic kernels cannot take this call, or None.

    `triton` holds the obstacles to the operation's Triton kernels, if it has any.
    """
    choice = _choose(operation, implementation, obstacles, triton)
    if (log := _log.get()) is not None:
        log.append(choice)
    return choice


def _choose(
    operation: str,
    implementation: Implementation | None,
    mosaic: Sequence[str | None],
    triton: Sequence[str | None] | None,
) -> Choice:
    if not isinstance(implementation, str | None) or implementation not in (None, "mosaic", "triton", "xla"):
        raise ValueError(f"implementation is {implementation!r}; it should be 'mosaic', 'triton', 'xla' or None")
    if implementation == "xla":
        return Choice(operation, "xla", "it was asked for", named=True)
    if implementation == "triton" and triton is None:
        raise ValueError(f"implementation='triton' cannot run {operation}: it has no Triton kernel")

    target, named = device.current(), implementation is not None
    suits_triton = not target.is_hopper and (target.capability or 0) >= triton_support.OLDEST_CAPABILITY
    if triton is not None and (implementation == "triton" if named else suits_triton):
        obstacles = [*triton, triton_support.obstacle(target)]
        wanted = Choice(operation, "triton", "it was asked for" if named else f"the device is {target.kind}", named)
    else:
        elsewhere = None if target.is_hopper else f"the kernels need a Hopper GPU, and the device is {target.kind}"
        obstacles = [elsewhere, *mosaic]
        wanted = Choice(operation, "mosaic", f"{target.kind} is a Hopper GPU", named)
    if not (reason := "; ".join(filter(None, obstacles))):
        return wanted
    if named:
        raise ValueError(f"implementation={implementation!r} cannot run {operation}: {reason}")

    choice = Choice(operation, "xla", reason, named=False)
    if target.platform == "gpu" and choice not in _warned:
        message = f"{operation} uses its slower XLA form: {reason}. Pass implementation='xla' to silence this."
        warnings.warn(message, FallbackWarning, skip_file_prefixes=(_PACKAGE,))
        _warned.add(choice)
    return choice


def run[T](choice: Choice, kernels: Callable[..., T], xla: Callable[..., T], *args: Any) -> T:
    """Calls the chosen form. The two must return the same shapes and dtypes."""
    if choice.implementation == "xla":
        return xla(*args)
    if choice.named:
        return kernels(*args)
    # A machine with a GPU still runs programs on its CPU, and only lowering knows where this one goes.
    # The checkpoint keeps the XLA form's residuals out of the program that takes the kernels.
    return lax.platform_dependent(*args, cuda=kernels, default=jax.checkpoint(xla))


@contextlib.contextmanager
def recording() -> Iterator[list[Choice]]:
    """Collects the choices made while it is open."""
    log: list[Choice] = []
    token = _log.set(log)
    try:
        yield log
    finally:
        _log.reset(token)
