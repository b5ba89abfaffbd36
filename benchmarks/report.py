"""Makes the performance page, its charts and the README's table of speeds from the runner's JSON."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import SUITES, catalog, clock, crossover, figures, headlines, summary
from benchmarks.case import OURS
from benchmarks.figures import Row

ROOT = Path(__file__).parents[1]
PEERS = "FLA", "FlashQLA", "FlashInfer", "FlashMoBA"

METHOD = """\
## Method

`python -m benchmarks.report` makes this page from the JSON in `benchmarks/results/`, which also has each kernel's time.
To measure again, run `python -m benchmarks` on an idle GPU, and then `python -m benchmarks.merge benchmarks.json`.

| Figure | Method |
|---|---|
| µs | The host's clock over compiled calls queued back to back, for every library: the median of three bursts of \
about 80 ms, or 300 ms for whole models. It counts the gaps between kernels. XLA has its default flags and allocator |
| (n×) | A peer's time over ours |
| In kernels | The summed time of the kernels in one of our calls, from CUPTI. It leaves out gaps and the copy \
engine's work, and is taken with pauses, in which the card runs cooler and faster |
| Of copy | The bytes that have to move, over the time, over the rate of a copying kernel in the same run |
| Error | The largest `‖got − want‖ / ‖want‖` of any result against float32. A call over its limit gets no time |
| Compile | Tracing and compiling the timed program |
| Temporaries | That program's peak memory beyond arguments and results, from XLA's buffer assignment |

The host needs about 100 µs to queue one program, so a short call is timed as it runs inside a model: one program makes
up to 32 calls in a row, and its time is divided among them. Each call has a copy of the inputs to itself. There are
enough calls to touch four times the L2 cache's size, so L2 is cold unless a call reads less than 6 MB. The host also
spends 2 µs or more on each of a program's arrays, so for the shortest calls the program goes through its inputs several
times. A whole model's step is a program of its own, and the host's work on its arrays counts: where its time is far
above that of its kernels, the host is the limit.

JAX functions that stand in for ours are timed in the same way. The other peers reuse one set of inputs, about twice the
size of L2 or more, and replay paged attention and decode steps from a CUDA graph.

The same call's time differs by about 3% from one run or card to the next, and by about 5% where memory or the card's
power is the limit. Smaller leads mean little, above all over a peer that had a run of its own. Hosts differ far more:
the slowest that we used took over twice as long as the fastest for a model's step without a `Bundle`. The whole models
are from the fastest. Most single operations are from a slow one, which shows in the shortest calls and in FLA's times
at 8,192 tokens.
"""

BOUNDS = """\
## What limits the kernels

These follow from each kernel's bytes, FLOPs, instruction counts and time. Hardware counters have been read only for
dense attention and the chunked delta rule.

| Operation | Bound by |
|---|---|
| Whole-model decode | The projections, which are the largest part of a lone sequence's kernel time; each has a \
fixed cost of starting. Without a `Bundle`, or with a slow host, launching the step takes longer than its kernels |
| Delta rule, forward | Memory traffic. Where heads share keys, `prepare` reads k in a pass of its own, and under slow \
decay a split sequence is scanned twice |
| Delta rule, backward | Shared-memory bandwidth in `pullback`, and writing and reading each chunk's state once |
| Delta-rule decode | Memory traffic, and at batch 64 the start and the last wave. FLA is faster with `[V, K]` states \
than with `[K, V]`, which is our pool's layout |
| Paged decode | Memory traffic. A share over 100% is possible because reads are faster than a copy's writes |
| Paged prefill, dense attention | The tensor cores, and the softmax between their products |
| Dense attention, backward | The tensor cores, for seven products; or for five, \
[L2 too](attention-kernels.md#dense-attention) |
| Paged prefill with backward | The tensor cores. It takes seven products, not five, so that dq is reproducible |
| Decode from a quantised cache | Memory traffic down to 4 bits. Below, and with drafts, unpacking the codes |
| Prefill from a quantised cache | As above, after a pass that unpacks the keys |
| MoBA | The traffic of one partial result for each pick, and the top-k's comparisons, which grow with the \
square of the length |
| Quantised matmul, decoding | Memory traffic, and a fixed cost of starting that weighs most on the smallest formats |
| Quantised matmul, prefill | The tensor cores. At a few hundred rows, a last wave of tiles that leaves SMs idle |
"""


def _libraries(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys([OURS, *(name for row in rows for name in row["entries"])]))


def _cell(row: Row, library: str) -> str:
    entry, ours = row["entries"].get(library), row["entries"][OURS]
    if entry is None or "us" not in entry:
        return "" if entry is None else "failed"
    if library == OURS:
        return figures.time(entry["us"]) + " (XLA form)" * (entry["implementations"] == ["xla"])
    return figures.time(entry["us"]) + (f" ({entry['us'] / ours['us']:.2f}×)" if "us" in ours else "")


_FIGURES: dict[str, Callable[[Row, Row], Any]] = {
    "In kernels, µs": lambda row, ours: "kernel_us" in ours and figures.time(ours["kernel_us"]),
    "Of copy": lambda row, ours: (
        row["bytes"] and f"{row['bytes'] / ours['us'] / 1e3 / ours['run']['copy_gb_per_s']:.0%}"
    ),
    "TFLOP/s": lambda row, ours: row["flops"] and f"{row['flops'] / ours['us'] / 1e6:.0f}",
    "Error": lambda row, ours: f"{ours['error']:.1e}",
    # Cases that were compiled side by side shared the host.
    "Compile, s": lambda row, ours: "≤ " * (ours["run"]["jobs"] > 1) + f"{ours['compile_s']:.1f}",
    "Temporaries, MB": lambda row, ours: f"{ours['temp_bytes'] / 1e6:,.0f}",
}


def _table(rows: list[Row]) -> str:
    columns = {"Case": [row["label"] for row in rows]}
    columns |= {f"{library}, µs": [_cell(row, library) for row in rows] for library in _libraries(rows)}
    for heading, figure in _FIGURES.items():
        cells = [("us" in row["entries"][OURS] and figure(row, row["entries"][OURS])) or "" for row in rows]
        if any(cells):
            columns[heading] = cells
    return figures.markdown([list(columns), *zip(*columns.values(), strict=True)])


def _conditions(rows: list[Row]) -> str:
    sentences = []
    for library in _libraries(rows):
        for row in rows:
            if "us" not in (entry := row["entries"].get(library, {})):
                continue
            run, version = entry["run"], entry.get("version")
            if library == OURS:
                sentences.append("{device}, copying at {copy_gb_per_s:,.0f} GB/s; JAX {jax}; {date}.".format(**run))
                if run.get("bursts", clock.BURSTS) != clock.BURSTS:
                    sentences.append(f"Some rows had {run['bursts']} bursts.")
            elif run is not row["entries"][OURS]["run"]:
                name = f"{library} {version}" if version else library
                sentences.append(f"{name}, in a run of its own on an {run['device']}; {run['date']}.")
            elif version:
                sentences.append(f"{library} {version}.")
    return " ".join(dict.fromkeys(sentences))


def _caveats(rows: list[Row]) -> str:
    runs = [entry["run"] for row in rows for entry in row["entries"].values()]
    flags = sorted({run["xla_flags"] for run in runs} - {""})
    sentences = [f'Some results were taken with `XLA_FLAGS="{flag}"` instead.' for flag in flags]
    if any(run["jobs"] > 1 for run in runs):
        sentences.append("A compile time marked ≤ shared the host with other work.")
    if rows and (untimed := [peer for peer in PEERS if peer not in _libraries(rows)]):
        sentences.append(f"Not timed beside these: {', '.join(untimed)}.")
    return " ".join(sentences)


def _chart(rows: list[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    libraries = _libraries(rows)
    figure = Figure(figsize=(8, 1.2 + len(rows) * (0.2 * len(libraries) + 0.15)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(libraries)
    for n, library in enumerate(libraries):
        timed = [
            (i, row) for i, row in enumerate(rows) if all("us" in row["entries"].get(x, {}) for x in (library, OURS))
        ]
        speeds = [row["entries"][OURS]["us"] / row["entries"][library]["us"] for _, row in timed]
        bars = axes.barh([i - 0.4 + (n + 0.5) * height for i, _ in timed], speeds, height, label=library)
        axes.bar_label(
            bars, [f"{figures.time(row['entries'][library]['us'])} µs" for _, row in timed], padding=3, fontsize=8
        )
    axes.set_yticks(range(len(rows)), [row["label"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    device = rows[0]["entries"][OURS]["run"]["device"]
    axes.set(title=rows[0]["table"]["title"], xlabel=f"Speed relative to {OURS} on {device}")
    figure.legend(loc="outside lower center", ncols=len(libraries), frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": OURS, "svg.fonttype": "none"}):  # The same JSON gives the same file.
        figure.savefig(path, metadata={"Date": None})


def write(rows: list[Row], folder: Path) -> None:
    parts = ["# Performance", summary.text(rows), METHOD.rstrip(), _caveats(rows)]
    for title in dict.fromkeys(row["table"]["title"] for row in rows):
        own = [row for row in rows if row["table"]["title"] == title]
        parts += [f"## {title}", own[0]["table"]["notes"]]
        if own[0]["table"]["chart"]:
            chart = f"charts/{re.sub(r'\W+', '-', title.lower())}.svg"
            (folder / "charts").mkdir(exist_ok=True)
            _chart([row for row in own if len(row["entries"]) > 1] or own, folder / chart)
            parts.append(f"![{title}]({chart})")
        if own[0]["name"].startswith("moba/"):
            crossover.draw(rows, folder)
            parts.append(f"![Time against sequence length]({crossover.CHART})")
        if own[0]["name"].startswith("paged_moba/"):
            parts.append(f"![Decode time against context length]({crossover.DECODE_CHART})")
        parts += [_table(own), _conditions(own)]
    parts.append(BOUNDS.rstrip())
    (folder / "performance.md").write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="by default, all in benchmarks/results/")
    parser.add_argument("--root", type=Path, default=ROOT, help="the folder with the README.md and docs/ to write")
    options = parser.parse_args(argv)
    rows = figures.load(options.results or sorted((ROOT / "benchmarks/results").glob("*.json")))
    names = [name for suite in SUITES for name in catalog.cases(suite)]
    rows.sort(key=lambda row: names.index(row["name"]) if row["name"] in names else len(names))
    write(rows, options.root / "docs")
    headlines.write(rows, options.root / "README.md")


if __name__ == "__main__":
    main()
