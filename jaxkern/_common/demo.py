"""What an operation gives `python -m jaxkern` to run."""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Demo:
    """One call. An operation's `demo.py` yields them from `demos(on_gpu: bool)`, at sizes that suit the device.

    Attributes:
        title: the operation and its sizes.
        call: jitted by the runner, and left to choose its implementation.
        exact: the same results from the same arguments, in float32, by a path that shares no code with `call`.
        limit: the largest error ratio allowed to any result.
    """

    title: str
    call: Callable[..., Any]
    exact: Callable[..., Any]
    args: tuple
    limit: float
