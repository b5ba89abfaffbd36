"""Reads the runner's JSON, and writes its figures as text."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.case import OURS

Row = dict[str, Any]


def load(paths: Sequence[Path]) -> list[Row]:
    """The rows that have an entry of ours. Each entry's `run` has the conditions of the file that it came from.

    The files add to each other's rows. Where two have the same library in the same case, the later one counts.
    """
    rows: dict[str, Row] = {}
    for path in paths:
        run = json.loads(path.read_text(encoding="utf-8"))
        for row in run.pop("rows"):
            entries = {library: entry | {"run": run} for library, entry in row["entries"].items()}
            earlier = rows.get(row["name"], {"entries": {}})
            rows[row["name"]] = (earlier | row if OURS in entries else row | earlier) | {
                "entries": earlier["entries"] | entries
            }
    return [row for row in rows.values() if OURS in row["entries"]]


def time(us: float) -> str:
    return f"{us:,.0f}" if us >= 100 else f"{us:.1f}"


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """A table with a heading, whose columns after the first hold numbers."""
    rule = ["---"] + ["--:"] * (len(lines[0]) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (lines[0], rule, *lines[1:]))
