"""Plots time against sequence length, for MoBA beside dense attention."""

import re
from pathlib import Path
from typing import Any

CHART = "charts/moba-crossover.svg"
_LINES = {
    "MoBA, 7 blocks of 128": (r"moba/(\d+)_128x7/", "jaxkern"),
    "Dense, jaxkern": (r"attention/(\d+)/", "jaxkern"),
    "Dense, cuDNN": (r"attention/(\d+)/", "cuDNN"),
}


def _points(rows: list[dict[str, Any]], pattern: str, library: str) -> list[tuple[int, float]]:
    timed = [(re.fullmatch(pattern, row["name"]), row["entries"].get(library, {})) for row in rows]
    return sorted((int(match[1]), entry["us"] / 1e3) for match, entry in timed if match and "us" in entry)


def draw(rows: list[dict[str, Any]], folder: Path) -> None:
    """Writes `CHART`, from the rows that `benchmarks.figures.load` gives."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (which, title) in zip(panels, [("forward", "Forward"), ("backward", "With backward")], strict=True):
        lines = {label: _points(rows, pattern + which, library) for label, (pattern, library) in _LINES.items()}
        for (label, points), style in zip(lines.items(), ["o-", "s-", "x--"], strict=True):
            axes.plot([n for n, _ in points], [ms for _, ms in points], style, label=label, markersize=4)
        if not any(lines.values()):
            continue
        axes.set(xscale="log", yscale="log")
        lengths = sorted({n for points in lines.values() for n, _ in points})
        axes.set_xticks(lengths, [f"{n // 1024}K" for n in lengths])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(title=title, xlabel="Tokens")
    shown = (row["entries"]["jaxkern"] for row in rows if row["name"].startswith(("moba/", "attention/")))
    devices = dict.fromkeys(entry["run"]["device"] for entry in shown)
    panels[0].set(ylabel=f"ms on {', '.join(devices)}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    (folder / CHART).parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "jaxkern", "svg.fonttype": "none"}):
        figure.savefig(folder / CHART, metadata={"Date": None})
