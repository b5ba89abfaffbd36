"""Prints a table of our times in two of the runner's files, and fails if any case became slower or stopped working."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks import figures
from benchmarks.case import OURS


def _ours(path: Path) -> dict[str, dict[str, Any]]:
    return {row["name"]: row["entries"][OURS] for row in figures.load([path])}


def _cells(before: dict[str, Any], after: dict[str, Any], clock: str) -> list[str]:
    cell = lambda entry: figures.time(entry[clock]) if clock in entry else "failed" * ("failure" in entry)
    both = clock in before and clock in after
    return [cell(before), cell(after), f"{after[clock] / before[clock] - 1:+.1%}" if both else ""]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("--margin", type=float, default=3, help="the percentage by which a case may be slower")
    options = parser.parse_args(argv)
    before, after = _ours(options.before), _ours(options.after)
    ratios = {
        name: after[name]["us"] / e["us"] for name, e in before.items() if "us" in e and "us" in after.get(name, {})
    }
    if not ratios:
        parser.error("no case has a time in both files")

    lines = [["Case", "Before, µs", "After, µs", "Change", "Kernels before, µs", "Kernels after, µs", "Change"]]
    for name in after | before:
        pair = before.get(name, {}), after.get(name, {})
        lines.append([name, *_cells(*pair, "us"), *_cells(*pair, "kernel_us")])
    slower = [name for name, ratio in ratios.items() if ratio > 1 + options.margin / 100]
    lost = [name for name, entry in before.items() if "us" in entry and name not in ratios]
    print(figures.markdown(lines))
    print(f"\n{len(ratios)} cases in both; geometric mean {statistics.geometric_mean(ratios.values()) - 1:+.1%}.")
    print(f"More than {options.margin:g}% slower: {', '.join(slower) or 'none'}.")
    print(f"Timed only before: {', '.join(lost) or 'none'}.")
    return int(bool(slower or lost))


if __name__ == "__main__":
    sys.exit(main())
