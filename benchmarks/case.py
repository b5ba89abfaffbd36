"""One line of the performance page, before it is measured."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

OURS = "jaxkern"  # The name of `Case.run` among its peers.


@dataclasses.dataclass(frozen=True)
class Table:
    """A section of the page. `notes` says what its cases compute."""

    title: str
    notes: str = ""
    chart: bool = False


@dataclasses.dataclass(frozen=True)
class Script:
    """A peer that needs its own process, `python -m module`, and runs where `package` can be imported.

    The module calls `peers.serve`, and is given `args` once for each stage. A package's scripts of one `group` share a
    process, and so what it has compiled.
    """

    package: str
    module: str
    args: tuple
    group: str = ""


@dataclasses.dataclass(frozen=True)
class Case:
    """A call to time. Making a `Case` allocates nothing.

    Attributes:
        name: unique, such as `delta_rule/1x4096_16_32/forward`. The command line selects by it.
        label: the row's heading on the page.
        inputs: makes the arguments, the same ones each time. It is traced, so it must keep no arrays between calls.
        run: the whole public call. The runner jits it.
        expected: what `select(run(*args))` should be, from the same arguments. Jitted too.
        limit: the largest error ratio allowed to any result. A case over it is not timed.
        select: the part of the results to check, where all of it would cost too much.
        donate: `{argument: result}` by position, for pools: each call's result is the next call's argument.
        bytes: those that have to move, for the share of the copy rate. Needed if a call reads part of its inputs.
        flops: for TFLOP/s.
        peers: by name, JAX functions that stand in for `run`, or scripts.
        calls: how many calls one compiled program makes. By default, enough for a cold L2 cache and, judging by
            `bytes` and `flops`, to outlast the host's dispatch.
        rounds: how often the program goes through those calls. The host spends about 2 µs on each array of a program,
            so a call that takes less than that for its own arrays needs several. A pool goes on from round to round,
            and `expected` is for the last.
        alone: whether it needs so much memory that it should have a process to itself.
        jit_inputs: False runs `inputs` outside `jit`, where one program for all of them would compile for too long.
    """

    name: str
    table: Table
    label: str
    inputs: Callable[[], tuple]
    run: Callable[..., Any]
    expected: Callable[..., Any]
    limit: float
    select: Callable[[Any], Any] | None = None
    donate: Mapping[int, int] = dataclasses.field(default_factory=dict)
    bytes: int | None = None
    flops: int | None = None
    peers: Mapping[str, Callable[..., Any] | Script] = dataclasses.field(default_factory=dict)
    calls: int | None = None
    rounds: int = 1
    alone: bool = False
    jit_inputs: bool = True
