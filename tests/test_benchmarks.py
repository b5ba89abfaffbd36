"""The runner's bookkeeping and the page, on toy cases. Speeds are measured in `benchmarks/`, never here."""

import dataclasses
import importlib
import itertools
import json
import shutil
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import (
    SUITES,
    catalog,
    clock,
    compare,
    figures,
    headlines,
    kv_formats,
    merge,
    noise,
    programs,
    report,
    runner,
    summary,
    timing,
)
from benchmarks import __main__ as command
from benchmarks.case import Case, Script, Table
from benchmarks.paged import DECODE
from benchmarks.peers import delta_rule_xla
from jaxkern._common import device, dispatch
from tests import offline
from tests.delta_rule.cases import forward, inputs
from tests.helpers import assert_close, limit

DOUBLE = Case(
    name="toy/right",
    table=Table("Toy: doubling", "Notes."),
    label="right",
    inputs=lambda: (jnp.arange(8.0),),
    run=lambda pool: (pool.sum(), pool * 2),
    expected=lambda pool: (pool.sum(), pool + pool),
    limit=1e-6,
    donate={0: 1},
    bytes=500_000,
    calls=2,
)
# A peer that does what its arguments say at the stage that they name.
TOY_PEER = """
import os, time
from benchmarks.peers.serve import serve

def answer(action, when, stage):
    print("noise")
    if stage == when:
        {"crash": lambda: os._exit(3), "hang": lambda: time.sleep(60)}[action]()
    return {"compile": {"peak_bytes": len(action)}, "time": {"us": 1, "error": 0}, "profile": {"kernel_us": 1}}[stage]

serve(answer)
"""


def cases():
    absent = Script("no_such_package", "no_such_module", ())
    yield dataclasses.replace(DOUBLE, peers={"Other": lambda pool: (pool.sum(), pool / 0.5), "Absent": absent})
    yield dataclasses.replace(DOUBLE, name="toy/wrong", run=lambda pool: (pool.sum(), pool * jnp.nan), jit_inputs=False)
    yield dataclasses.replace(DOUBLE, name="toy/broken", run=lambda pool: pool.nothing)
    yield dataclasses.replace(DOUBLE, name="toy/newer", run=jnp.a_later_release_has_this)


def saved(path, times, **conditions):
    """A file of results, from `{case: {library: µs}}`. None is a failure."""
    facts = {"error": 0, "implementations": ["mosaic"], "compile_s": 2, "temp_bytes": 0}
    entry = lambda us: {"failure": "why"} if us is None else {"us": us, "kernel_us": us / 2, **facts}
    row = {"table": {"title": "Toy: doubling", "notes": "", "chart": False}, "bytes": 500_000, "flops": None}
    rows = [
        row | {"name": name, "label": name, "entries": {library: entry(us) for library, us in entries.items()}}
        for name, entries in times.items()
    ]
    run = {"device": "Made-up GPU", "date": "a day", "jax": "1", "xla_flags": "", "jobs": 1, "copy_gb_per_s": 1000}
    path.write_text(json.dumps(run | conditions | {"rows": rows}))
    return str(path)


@pytest.mark.slow
def test_a_wrong_or_broken_case_gets_no_time_and_stops_nothing(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(timing, "copy_rate", lambda: 1000.0)
    monkeypatch.setattr(device, "current", lambda: device.Device("gpu", "Made-up GPU"))
    monkeypatch.setattr(command, "SUITES", [__name__, "benchmarks.no_such_suite"])
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv(clock.BURSTS_VARIABLE, "3")
    path = tmp_path / "results.json"
    assert command.main(["toy/", "--bursts", "1", "--jobs", "1", "--out", str(path), "--wait-for", str(tmp_path)]) == 1
    right, wrong, broken = (row["entries"] for row in json.loads(path.read_text())["rows"])
    assert {name: (e["error"], e["calls"], "us" in e) for name, e in right.items()} == dict.fromkeys(
        ["jaxkern", "Other"], (0, 2, True)
    )
    assert wrong == {"jaxkern": {"failure": "error nan is over 1e-06"}}
    assert broken["jaxkern"]["failure"].startswith("AttributeError")
    assert f"{__name__} is left out after 3 cases" in capsys.readouterr().err

    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").touch()
    report.main([str(path), "--root", str(tmp_path)])
    assert "| right | failed |" in (tmp_path / "docs/performance.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("action", "stage", "message"),
    [
        ("crash", "compile", "ended with status 3, at the compile stage"),
        ("crash", "time", "ended with status 3, at the time stage"),
        ("hang", "time", "gave no answer in 2 s, at the time stage"),
        ("crash", "profile", None),
    ],
)
def test_a_process_that_dies_or_hangs_costs_one_entry(monkeypatch, tmp_path, action, stage, message):
    (tmp_path / "toy_peer.py").write_text(TOY_PEER)
    monkeypatch.syspath_prepend(tmp_path)
    entries = [runner.Entry(DOUBLE, "Toy", Script("toy_peer", "toy_peer", (action, at))) for at in ("", stage, "")]
    events, patience = [], 10 if action == "hang" else 60
    hooks = {"compiled": lambda: events.append("quiet"), "record": lambda _, stage: events.append(stage)}
    runner.run(entries, jobs=2, patience=patience, **hooks)
    assert [entry.result.get("us") for entry in entries] == [1, None if message else 1, 1]
    assert entries[1].result.get("failure") == (message and f"toy_peer {message}")
    assert ("compile", "time") not in itertools.pairwise(events)


def test_the_process_that_needs_most_memory_goes_last(monkeypatch, tmp_path):
    (tmp_path / "toy_peer.py").write_text(TOY_PEER)
    monkeypatch.syspath_prepend(tmp_path)
    scripts = [
        Script("toy_peer", "toy_peer", ("x" * size, ""), group) for group, size in zip("aab", (1, 3, 2), strict=True)
    ]
    timed = []
    record = lambda entry, stage: stage == "time" and timed.append(entry.result["peak_bytes"])
    runner.run([runner.Entry(DOUBLE, "Toy", s) for s in scripts], jobs=1, patience=60, compiled=list, record=record)
    assert timed == [2, 3, 1]


def test_the_clock_divides_a_burst_among_its_calls(monkeypatch):
    now = [0.0]
    spend = lambda seconds: now.append(now[-1] + seconds)
    monkeypatch.setattr(clock, "time", types.SimpleNamespace(perf_counter=lambda: now[-1]))
    assert clock.measure(lambda: spend(400e-6), lambda _: spend(200e-6), 32)["us"] == pytest.approx(12.5, rel=0.005)
    assert now[-1] < 0.3


def test_kernel_times_are_for_one_call(monkeypatch):
    step = [("ours", 0.011), ("fusion_1", 0.001), ("ours", 0.009), ("fusion_2", 0.003)]
    monkeypatch.setattr(timing.profiler.Cupti, "measure", lambda *_, **__: lambda: (None, step + step[::-1]))
    kernels = {"ours": {"launches": 1, "us": 10}, "fusion": {"launches": 1, "us": 2}}
    assert timing.kernel_times(None, 2) == {"kernel_us": 12, "kernels": kernels}


@pytest.mark.parametrize(
    ("input_bytes", "fields", "calls"),
    [
        (25e6, {"bytes": 25e6}, 32),  # Short.
        (100e6, {"flops": 1e12}, 2),  # Long, but it would find its inputs in L2.
        (2e9, {}, 1),
        (2e9, {"bytes": 25e6}, 6),  # More copies would not fit.
    ],
)
def test_a_program_makes_enough_calls(input_bytes, fields, calls):
    case = dataclasses.replace(DOUBLE, **{"calls": None, "bytes": None} | fields)
    assert programs.count_calls(case, input_bytes) == calls


@pytest.mark.offline
@pytest.mark.parametrize("donate", [{}, {0: 0}], ids=["plain", "pool"])
def test_xla_keeps_every_call_of_a_program_and_adds_no_copy(donate):
    args = programs.split([(offline.array(1024), offline.array(64))] * 2, donate)
    f = programs.in_turn(lambda pool, x: (pool + 1, x * 3), donate, 3)
    program = offline.compile(f, *args, donate_argnums=0)
    assert program.hlo.count(" add(") == program.hlo.count(" multiply(") == 6
    assert " copy(" not in program.hlo


def test_a_pool_goes_on_from_round_to_round():
    args = programs.split([(jnp.ones(1), 2.0), (jnp.ones(1), 3.0)], [0])
    results = programs.in_turn(lambda pool, x: (x, pool * x), {0: 1}, 3)(*args)
    assert [pool.item() for _, pool in results] == [8, 27]


def test_a_merged_file_replaces_earlier_entries_and_keeps_no_failure(tmp_path):
    first = saved(tmp_path / "run.json", {"a": {"jaxkern": 1, "FLA": 2}, "b": {"jaxkern": 3}, "c": {"jaxkern": 4}})
    merge.main([first, "--into", str(into := tmp_path / "results")])
    merge.main([saved(tmp_path / "run.json", {"a": {"jaxkern": 5}, "b": {"jaxkern": None}}), "--into", str(into)])
    rows = figures.load(sorted(into.iterdir(), reverse=True))
    times = {row["name"]: {name: entry["us"] for name, entry in row["entries"].items()} for row in rows}
    assert times == {"a": {"jaxkern": 5, "FLA": 2}, "c": {"jaxkern": 4}}


def test_noise_is_normal_and_its_seeds_are_independent():
    x = np.concatenate([noise.normal(seed, 128, 256) for seed in (0, 1)])
    assert abs(x.mean()) < 0.02 and abs(x.std() - 1) < 0.02
    assert np.linalg.norm(x, 2) < 1.05 * 2 * 256**0.5  # The edge of a random matrix's spectrum.


def test_the_page_and_the_readme_are_made_from_the_json(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(report.ROOT / "README.md", tmp_path)
    ours = saved(tmp_path / "ours.json", {"delta_rule/decode_64": {"jaxkern": 1}, "wrong": {"jaxkern": None, "FLA": 5}})
    peers = saved(tmp_path / "peers.json", {"delta_rule/decode_64": {"FLA": 3}, "lone": {"FLA": 1}}, date="later")
    report.main([peers, ours, "--root", str(tmp_path)])
    page, readme = ((tmp_path / name).read_text(encoding="utf-8") for name in ("docs/performance.md", "README.md"))
    assert "| delta_rule/decode_64 | 1.0 | 3.0 (3.00×) | 0.5 | 50% | 0.0e+00 | 2.0 | 0 |" in page
    assert "| wrong | failed | 5.0 |" in page and "| lone" not in page
    assert "copying at 1,000 GB/s; JAX 1; a day. FLA, in a run of its own on an Made-up GPU; later." in page
    assert "| … decode | Batch 64 | 1.0 | FLA 3.0 |\n\n<!-- end -->" in readme and "## Limits" in readme


def test_the_summary_counts_wins_and_losses_against_the_fastest_peer(tmp_path):
    times = {"won": (1, 2, 9), "level": (100, 102, 200), "lost": (3, 9, 2), "failed": (None, 1, 1)}
    cases = {name: dict(zip(("jaxkern", "A", "B"), us, strict=True)) for name, us in times.items()}
    text = summary.text(figures.load([Path(saved(tmp_path / "results.json", cases | {"alone": {"jaxkern": 1}}))]))
    assert "faster in 1, within 3% in 1 and slower in 1." in text and "jaxkern failed: 1." in text
    assert "(#toy-doubling): slower in 1 of 3, taking up to 1.50× the time." in text


def test_the_chart(tmp_path):
    pytest.importorskip("matplotlib")
    rows = figures.load([Path(saved(tmp_path / "results.json", {"a": {"jaxkern": 1, "Slow": 3}}))])
    report.write([row | {"table": row["table"] | {"chart": True}} for row in rows], tmp_path)
    assert "3.0 µs" in (tmp_path / "charts/toy-doubling.svg").read_text(encoding="utf-8")


def test_a_comparison_names_what_is_slower_or_lost(tmp_path, capsys):
    file = lambda name, **times: saved(tmp_path / name, {case: {"jaxkern": us} for case, us in times.items()})
    before = file("before.json", same=100, slower=100, lost=100)
    assert compare.main([before, file("after.json", same=102, slower=104, lost=None, new=10)]) == 1
    printed = capsys.readouterr().out
    assert "| slower | 100 | 104 | +4.0% | 50.0 | 52.0 | +4.0% |" in printed and "| new |  | 10.0 |  |" in printed
    assert "More than 3% slower: slower.\nTimed only before: lost." in printed
    assert compare.main([before, before]) == 0


def test_case_names_are_unique_and_a_typo_is_refused(capsys):
    names = [case.name for suite in SUITES for case in importlib.import_module(suite).cases()]
    assert len(set(names)) == len(names)
    assert {headline.case for headline in headlines.HEADLINES} <= set(names)
    assert {headline.rival[1] for headline in headlines.HEADLINES if headline.rival} <= set(names)
    for arguments, message in [(["no_such_case"], "no case matches 'no_such_case'"), (["--only", "Fla"], "'Fla'")]:
        with pytest.raises(SystemExit):
            command.main(["delta_rule", *arguments])
        assert message in capsys.readouterr().err


def test_the_plain_xla_peer_computes_the_delta_rule():
    x = inputs((1, 128), (1, 2), (16, 16))
    got = jax.jit(delta_rule_xla.gated_delta_rule)(*x)
    assert_close(got, forward(x, implementation="reference"), limit("bfloat16"))


@pytest.mark.slow
def test_the_append_case_runs_the_kernel_and_agrees_with_xla(kernels):
    case = catalog.cases("benchmarks.kv_formats")["kv_formats/append/64/turbo4"]
    shape = DECODE[0]._replace(batch=1, kv_len=32, kv_heads=2)
    args = jax.jit(lambda: kv_formats._append_inputs(shape, ("turbo4", "turbo4"), 5))()
    with dispatch.recording() as choices:
        results = case.run(*args)
    assert [choice.implementation for choice in choices] == ["mosaic"]
    assert_close(case.select(results), case.expected(*args), case.limit)
