"""Times the named cases on this machine's GPU, beside each peer that is installed, and writes JSON."""

import argparse
import dataclasses
import datetime
import fnmatch
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import jax

import jaxkern
from benchmarks import SUITES, catalog, clock, runner, timing
from benchmarks.case import OURS
from jaxkern._common import device


def _summary(entry: runner.Entry) -> str:
    result = entry.result
    if "failure" in result:
        return f"FAILED: {result['failure']}"
    line = f"{result['us']:,.1f} us, error {result['error']:.1e}"
    if "kernel_us" in result:
        line += f", in kernels {result['kernel_us']:,.1f} us"
    slowest = sorted(result.get("kernels", {}).items(), key=lambda item: -item[1]["us"])[: 4 * (entry.library == OURS)]
    return line + "".join(f"\n{k['us']:14,.1f} us  {k['launches']:g} x {name[:60]}" for name, k in slowest)


class _Results:
    """The JSON file, and the progress on the terminal."""

    def __init__(self, options: argparse.Namespace, entries: list[runner.Entry], kind: str) -> None:
        self.options, self.entries, self.start, self.lock = options, entries, time.monotonic(), threading.Lock()
        self.conditions: dict[str, Any] = {
            "device": kind,
            "date": datetime.date.today().isoformat(),
            "jax": jax.__version__,
            "jaxkern": jaxkern.__version__,
            "xla_flags": os.environ.get("XLA_FLAGS", ""),
            "jobs": options.jobs,
            "bursts": options.bursts,
        }

    def say(self, message: str) -> None:
        print(f"[{time.monotonic() - self.start:4.0f} s] {message}", flush=True)

    def compiled(self) -> None:
        self.say("all compiled")
        while self.options.wait_for and not self.options.wait_for.exists():
            time.sleep(0.1)
        self.conditions["copy_gb_per_s"] = timing.copy_rate()
        self.say(f"copy rate {self.conditions['copy_gb_per_s']:,.0f} GB/s")

    def record(self, entry: runner.Entry, stage: str) -> None:
        with self.lock:
            name = f"{entry.case.name} [{entry.library}]"
            if stage == "profile" or "failure" in entry.result:
                self.say(f"{name}: {_summary(entry)}")
            elif stage == "compile":
                self.say(f"compiled {name}")
            self._write()

    def _write(self) -> None:
        rows: dict[str, dict[str, Any]] = {}
        for entry in self.entries:
            if {"us", "failure"} & entry.result.keys():
                case = entry.case
                row: dict[str, Any] = {"name": case.name, "table": dataclasses.asdict(case.table), "label": case.label}
                row |= {"bytes": case.bytes, "flops": case.flops, "entries": {}}
                rows.setdefault(case.name, row)["entries"][entry.library] = entry.result
        if rows:  # Through another file, so that a run which is killed leaves a whole one.
            text = json.dumps(self.conditions | {"rows": list(rows.values())}, indent=1, ensure_ascii=False)
            (draft := self.options.out.with_suffix(".partial")).write_text(text + "\n", encoding="utf-8")
            draft.replace(self.options.out)


def main(argv: list[str] | None = None) -> int:
    suites = {suite.rpartition(".")[2]: suite for suite in SUITES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=[""], help="parts of case names, with * and ?; all by default")
    parser.add_argument("--list", action="store_true", help="print the cases' names and stop")
    parser.add_argument("--out", type=Path, default=Path("benchmarks.json"), help="rewritten after each measurement")
    parser.add_argument("--only", action="append", metavar="LIBRARY", help=f"such as {OURS} or FLA; may be repeated")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 8), help="processes that compile at once")
    parser.add_argument("--suite", action="append", choices=suites, help="load only this; may be repeated")
    parser.add_argument("--bursts", type=int, default=clock.BURSTS, help="of 80 ms for each case; more are steadier")
    parser.add_argument("--patience", type=float, default=600, help="seconds to compile a case; a fifth to time it")
    parser.add_argument("--wait-for", type=Path, metavar="FILE", help="compile now, and time once this file exists")
    options = parser.parse_args(argv)
    if min(options.jobs, options.bursts) < 1 or not options.patience > 0:
        parser.error("--jobs, --bursts and --patience should be positive")
    os.environ[clock.BURSTS_VARIABLE] = str(options.bursts)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The processes share the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")

    loaded = [suite for name, suite in suites.items() if name in (options.suite or suites)]
    entries = [e for suite in loaded for case in catalog.cases(suite).values() for e in runner.entries(suite, case)]
    names = list(dict.fromkeys(entry.case.name for entry in entries))
    matches = {pattern: fnmatch.filter(names, f"*{pattern}*") for pattern in options.patterns}
    if unmatched := [pattern for pattern, found in matches.items() if not found]:
        parser.error(f"no case matches {unmatched[0]!r}; --list prints them")
    entries = [entry for entry in entries if any(entry.case.name in found for found in matches.values())]
    if absent := set(options.only or ()) - {entry.library for entry in entries}:
        parser.error(f"none of these cases has an installed library called {absent.pop()!r}")
    entries = [entry for entry in entries if not options.only or entry.library in options.only]
    if options.list:
        print("\n".join(dict.fromkeys(entry.case.name for entry in entries)))
        return 0

    if (target := device.current()).platform != "gpu":
        parser.error(f"the benchmarks need an NVIDIA GPU, and the device is {target.kind}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results = _Results(options, entries, target.kind)
    results.say(f"{len(entries)} calls on {target.kind}, JAX {jax.__version__}, {Path(jaxkern.__file__).parent}")
    runner.run(entries, jobs=options.jobs, patience=options.patience, compiled=results.compiled, record=results.record)
    failed = [entry for entry in entries if "failure" in entry.result]
    results.say(f"{len(entries) - len(failed)} timed, {len(failed)} failed")
    return int(any(entry.library == OURS for entry in failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the runner ends its processes.
    sys.exit(main())
