"""Chooses an operation's implementation, and says why.

choice = dispatch.choose("name", implementation, dispatch.needs_16_bits("q", q), ...)   # outside any jit of ours
return dispatch.run(choice, kernel_form, xla_form, *arrays)                             # inside it; choice is static

A form that leaves part of its work to XLA says so with `in_xla`, or with `falls_back` if that is a loss.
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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._common import device, triton_support

_FLOAT32_CHANNELS = 128

Implementation = Literal["mosaic", "triton", "xla"]


class FallbackWarning(UserWarning):
    """An operation runs its XLA form on a GPU, because its kernels do not apply; or it cannot be split over a mesh."""


class PartialFallbackWarning(UserWarning):
    """An operation runs its kernels, but one of its steps takes a slower XLA form.

    It is no `FallbackWarning`, so a filter that makes those errors lets such a call run.
    """


@dataclasses.dataclass(frozen=True)
class Step:
    """One line of an `Explanation`.

    Attributes:
        operation: the public function's name.
        part: a step of the operation, such as "backward pass"; None for the operation itself.
        implementation: "mosaic", "triton" or "xla".
        reason: why, in words that may change between releases.
        fallback: whether the call would warn of it.
    """

    operation: str
    part: str | None
    implementation: Implementation
    reason: str
    fallback: bool = False


@dataclasses.dataclass(frozen=True)
class Choice:
    operation: str
    implementation: Implementation
    reason: str
    named: bool  # By the caller.


# A warning names the first line that is outside these.
_PACKAGES = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(jax.__file__) + os.sep
_warned: set[Step] = set()
_steps: contextvars.ContextVar[list[Step] | None] = contextvars.ContextVar("steps", default=None)
_outer: contextvars.ContextVar[Choice | None] = contextvars.ContextVar("outer", default=None)
_log: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("choices", default=None)


def needs_16_bits(name: str, x: jax.Array) -> str | None:
    """The obstacle that most kernels share."""
    if x.dtype in (jnp.bfloat16, jnp.float16):
        return None
    return f"{name} is {x.dtype}, and the kernels take bfloat16 or float16"


def needs_16_bits_or_triton(implementation: Implementation | None, q: jax.Array, size: int) -> str | None:
    """For an operation whose Triton kernels take float32, in heads of `size`.

    They have to be named, since a float32 call has `jvp` by default. On other cards than Hoppers they spill heavily.
    """
    if q.dtype != jnp.float32:
        return needs_16_bits("q", q)
    if implementation == "triton" and device.current().capability == 90 and size <= _FLOAT32_CHANNELS:
        return None
    return (
        "q is float32, which the kernels take only with implementation='triton', on a Hopper GPU, "
        f"and in heads of up to {_FLOAT32_CHANNELS}"
    )


def choose(
    operation: str,
    implementation: Implementation | None,
    *obstacles: str | None,
    triton: Sequence[str | None] | None = None,
    why: str | None = None,
) -> Choice:
    """Resolves `implementation`. Each obstacle is a reason why the Mosaic kernels cannot take this call, or None.

    `triton` holds the obstacles to the operation's Triton kernels, if it has any. `why` is the reason to show, if it
    was the library and not the caller that named the implementation.
    """
    choice = _choose(operation, implementation, obstacles, triton)
    if (log := _log.get()) is not None:
        log.append(choice)
    if choice.named and (outer := _outer.get()):
        same = choice.implementation == outer.implementation
        why = f"it is a step of {outer.operation}" if same else "it has no Triton kernel"
    fallback = choice.implementation == "xla" and not choice.named and device.current().platform == "gpu"
    _report(Step(operation, None, choice.implementation, why or choice.reason, fallback))
    return choice


def in_xla(operation: str, part: str, reason: str = "it has no kernel") -> None:
    """Notes for `explain` that an operation's kernels leave a part to XLA by design."""
    _report(Step(operation, part, "xla", reason))


def falls_back(operation: str, part: str, obstacle: str | None) -> bool:
    """Whether there is an obstacle to the kernel of a part. If so, warns that XLA stands in for it."""
    if obstacle:
        _report(Step(operation, part, "xla", obstacle, fallback=True))
    return bool(obstacle)


def _report(step: Step) -> None:
    if (steps := _steps.get()) is not None:
        steps.append(step)
    elif step.fallback and step not in _warned:
        if step.part is None:
            remedy = "Pass implementation='xla' to silence this."
            _warn(FallbackWarning(f"{step.operation} uses its slower XLA form: {step.reason}. {remedy}"))
        else:
            _warn(
                PartialFallbackWarning(f"{step.operation} uses a slower XLA form for its {step.part}: {step.reason}.")
            )
        _warned.add(step)


def _warn(warning: Warning) -> None:
    warnings.warn(warning, skip_file_prefixes=_PACKAGES)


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
    return Choice(operation, "xla", reason, named=False)


# The identity. It marks the results of an XLA form that was chosen for want of a GPU, since only lowering can see that
# the program is going to one after all.
_without_gpu = Primitive("jaxkern_without_gpu")
_without_gpu.def_impl(lambda x, operation: x)
_without_gpu.def_abstract_eval(lambda x, operation: x)
ad.deflinear2(_without_gpu, lambda cotangent, x, operation: [_without_gpu.bind(cotangent, operation=operation)])
batching.defvectorized(_without_gpu)


def _lower_without_gpu(context: mlir.LoweringRuleContext, x: Any, *, operation: str) -> list[Any]:
    if "cuda" in (context.platforms or context.module_context.platforms):
        message = (
            f"{operation} is lowered for CUDA in its slower XLA form, because it was traced for a device that is no "
            "GPU. To keep the kernels, export it for CUDA alone inside `with jaxkern.target('H100'):`, naming your "
            "card. Pass implementation='xla' to silence this."
        )
        _warn(FallbackWarning(message))
    return [x]


mlir.register_lowering(_without_gpu, _lower_without_gpu)


def run[T](choice: Choice, kernels: Callable[..., T], xla: Callable[..., T], *args: Any) -> T:
    """Calls the chosen form. The two must return the same shapes and dtypes."""
    if choice.implementation == "xla":
        if choice.named or device.current().platform == "gpu":
            return xla(*args)
        return jax.tree.map(lambda x: _without_gpu.bind(x, operation=choice.operation), xla(*args))
    if choice.named:
        return kernels(*args)
    # A machine with a GPU still runs programs on its CPU, and only lowering knows where this one goes.
    # The checkpoint keeps the XLA form's residuals out of the program that takes the kernels.
    return lax.platform_dependent(*args, cuda=kernels, default=jax.checkpoint(xla))


@contextlib.contextmanager
def _setting[T](variable: contextvars.ContextVar[T | None], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def recording() -> contextlib.AbstractContextManager[list[Choice]]:
    """Collects the choices made while it is open."""
    return _setting(_log, [])


def explaining() -> contextlib.AbstractContextManager[list[Step]]:
    """Collects the steps traced while it is open, and warns of none."""
    return _setting(_steps, [])


def standing_by[T](operations: Callable[..., T]) -> Callable[..., T]:
    """For an XLA form that calls public operations. `run` traces it beside the kernels, but it reports nothing."""

    def quietly(*args: Any) -> T:
        with explaining(), recording():
            return operations(*args)

    return quietly


def within(choice: Choice) -> contextlib.AbstractContextManager[Choice]:
    """For an operation that calls others, and names their implementations after its own."""
    return _setting(_outer, choice)
