"""The example and the chart of the manual's page."""

import re

import pytest

from benchmarks import crossover
from tests.helpers import assert_close, assert_same_bits, limit, run_example


def test_the_example_runs():
    names = run_example("docs/moba.md")
    assert_same_bits(names["same"], names["out"])
    assert_close(names["step"], names["out"][:, 299:300], limit("bfloat16"))


def test_the_chart_leaves_out_failures_and_other_settings(tmp_path):
    pytest.importorskip("matplotlib")
    names = {"moba/2048_128x7": {"us": 9}, "moba/4096_128x7": {"failure": ""}, "moba/8192_512x3": {"us": 9}}
    rows = [
        {"name": f"{name}/{which}", "entries": {"jaxkern": entry | {"run": {"device": "a card"}}}}
        for name, entry in names.items()
        for which in ("forward", "backward")
    ]
    crossover.draw(rows, tmp_path)
    assert re.findall(r">(\d+K)<", (tmp_path / crossover.CHART).read_text("utf-8")) == ["2K", "2K"]
