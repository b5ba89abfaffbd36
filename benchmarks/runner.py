"""Compiles cases in many processes side by side, and then gives each process the GPU in turn.

A process that crashes or hangs costs only the entry that it was at: its other entries are compiled again.
"""

import contextlib
import dataclasses
import importlib.util
import itertools
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.case import OURS, Case, Script
from benchmarks.process import Process

WORKER = "benchmarks.worker"


@dataclasses.dataclass(eq=False)
class Entry:
    """One library's part in one case. `result` grows with each stage, and has a `failure` if it has no time."""

    case: Case
    library: str
    script: Script
    result: dict[str, Any] = dataclasses.field(default_factory=dict)


def entries(suite: str, case: Case) -> Iterator[Entry]:
    """Ours, and those of the peers that are installed."""
    for library, peer in {OURS: case.run, **case.peers}.items():
        if not isinstance(peer, Script):
            yield Entry(case, library, Script("jax", WORKER, (suite, case.name, library), group=case.name))
        elif importlib.util.find_spec(peer.package) is not None:
            yield Entry(case, library, peer)


def _groups(pending: Sequence[Entry]) -> list[list[Entry]]:
    """The entries that share programs. Scripts take longest and go first; then the suites take turns."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in pending:
        groups.setdefault((entry.script.package, entry.script.group), []).append(entry)
    suites: dict[str, list[list[Entry]]] = {}
    for group in groups.values():
        suites.setdefault(group[0].case.name.split("/")[0], []).append(group)
    mixed = filter(None, itertools.chain(*itertools.zip_longest(*suites.values())))
    return sorted(mixed, key=lambda group: group[0].script.module == WORKER)


class _Round:
    """One attempt at some entries. `held` has those that each process was given and has not failed."""

    def __init__(self, patience: float, record: Callable[[Entry, str], None]) -> None:
        self.patience, self.record = patience, record
        self.held: dict[Process, list[Entry]] = {}
        self.groups: queue.SimpleQueue[list[Entry] | None] = queue.SimpleQueue()
        self.closed = False

    def _ask(self, process: Process, stage: str, entries: list[Entry]) -> None:
        for entry in entries:
            if self.closed or not process.alive:
                return
            answer = process.ask(entry.script.args, stage, self.patience / (1 if stage == "compile" else 5))
            if stage == "profile" and "failure" in answer:  # The host's time still stands.
                answer = {"profile_failure": answer["failure"]}
            elif "error" in answer and not answer["error"] <= entry.case.limit:
                answer = {"failure": f"error {answer['error']:.2e} is over {entry.case.limit:.0e}"}
            entry.result = answer if stage == "compile" or "failure" in answer else entry.result | answer
            if "failure" in answer:
                self.held[process].remove(entry)
            self.record(entry, stage)

    def _start(self, module: str) -> Process:
        self.held[process := Process(module)] = []
        return process

    def _compile_groups(self) -> None:
        worker = None  # Starting JAX takes seconds, so one process serves all of this thread's JAX cases.
        while not self.closed and (group := self.groups.get()):
            if group[0].script.module != WORKER or group[0].case.alone:
                process = self._start(group[0].script.module)
            else:
                process = worker = worker if worker and worker.alive else self._start(WORKER)
            self.held[process] += group
            self._ask(process, "compile", group)

    def compile(self, pending: Sequence[Entry], jobs: int) -> None:
        for group in [*_groups(pending), *[None] * jobs]:
            self.groups.put(group)
        pool = ThreadPoolExecutor(jobs)  # Not in a `with`, which would wait for the compilers after an interrupt.
        for thread in [pool.submit(self._compile_groups) for _ in range(jobs)]:
            thread.result()
        pool.shutdown()

    def time(self) -> None:
        # JAX's allocator gives no memory back until its process ends. So the process that needs most goes last, and
        # each starts with its largest entry, whose memory then serves the others.
        peak = lambda entry: entry.result.get("peak_bytes", 0)
        for process, held in sorted(self.held.items(), key=lambda item: max(map(peak, item[1]), default=0)):
            for stage in ("time", "profile"):
                self._ask(process, stage, sorted(held, key=peak, reverse=True))
            process.close()

    def close(self) -> None:
        self.closed = True
        for process in list(self.held):
            process.close()


def run(
    pending: Sequence[Entry],
    *,
    jobs: int,
    patience: float,
    compiled: Callable[[], None],
    record: Callable[[Entry, str], None],
) -> None:
    """Fills in each entry's result.

    Args:
        jobs: processes that compile at once.
        patience: the seconds that one entry may take to compile. Each later stage gets a fifth of them.
        compiled: called before timing starts, which waits for it.
        record: called, from any thread, with an entry and the stage that it has just passed or failed.
    """
    while pending:
        with contextlib.closing(_Round(patience, record)) as attempt:
            attempt.compile(pending, jobs)
            compiled()
            attempt.time()
        pending = [entry for entry in pending if not {"us", "failure"} & entry.result.keys()]
