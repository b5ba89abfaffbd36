"""Plots time against sequence length, for MoBA beside dense attention: in training, and in decode from a cache."""

import re
from pathlib import Path
from typing import Any

CHART, DECODE_CHART = "charts/moba-crossover.svg", "charts/paged-moba-decode.svg"
_LINES = {
    "MoBA, 7 blocks of 128": (r"moba/(\d+)_128x7/", "jaxkern"),
    "Dense, jaxkern": (r"attention/(\d+)/", "jaxkern"),
    "Dense, cuDNN": (r"attention/(\d+)/", "cuDNN"),
}
_DECODE_LINES = {
    "MoBA, 7 blocks of 128": (r"paged_moba/decode/8x1_kv(\d+)_32_8_d128/", "jaxkern"),
    "Dense": (r"paged_moba/dense/8x1_kv(\d+)_32_8_d128/", "jaxkern"),
}

type Lines = dict[str, tuple[str, str]]  # By label: how its cases' names start, and its library.


def _points(rows: list[dict[str, Any]], pattern: str, library: str) -> list[tuple[int, float]]:
    timed = [(re.fullmatch(pattern, row["name"]), row["entries"].get(library, {})) for row in rows]
    return sorted((int(match[1]), entry["us"] / 1e3) for match, entry in timed if match and "us" in entry)


def draw(rows: list[dict[str, Any]], folder: Path) -> None:
    """Writes `CHART`, from the rows that `benchmarks.figures.load` gives; and `DECODE_CHART` if they have its cases."""
    panels = {"forward": "Forward", "backward": "With backward"}
    _draw([row for row in rows if row["name"].startswith(("moba/", "attention/"))], _LINES, panels, folder / CHART)
    if decode := [row for row in rows if row["name"].startswith("paged_moba/")]:
        _draw(decode, _DECODE_LINES, {"bf16": "Paged decode, batch 8, 32/8 heads of 128"}, folder / DECODE_CHART)


def _draw(rows: list[dict[str, Any]], wanted: Lines, titles: dict[str, str], path: Path) -> None:
    """`titles` has a panel's, by how its cases' names end."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=True, squeeze=False)[0]
    for axes, (which, title) in zip(panels, titles.items(), strict=True):
        lines = {label: _points(rows, pattern + which, library) for label, (pattern, library) in wanted.items()}
        for (label, points), style in zip(lines.items(), ["o-", "s-", "x--"], strict=False):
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
    devices = dict.fromkeys(row["entries"]["jaxkern"]["run"]["device"] for row in rows)
    panels[0].set(ylabel=f"ms on {', '.join(devices)}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.hashsalt": "jaxkern", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
