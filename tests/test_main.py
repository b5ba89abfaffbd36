"""`python -m jaxkern`."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxkern import __main__ as command
from jaxkern._common import triton_support
from jaxkern._common.demo import Demo
from tests.helpers import on_hopper, on_triton_gpu


@pytest.mark.slow
@pytest.mark.parametrize("operation", command.OPERATIONS)
def test_each_operation_runs_within_its_limit(operation, capsys):
    assert command.main([operation]) == 0
    printed = capsys.readouterr().out
    triton = on_triton_gpu() and not triton_support.missing() and operation not in ("weights", "rope", "experts")
    assert f"implementation  {'mosaic' if on_hopper() else 'triton' if triton else 'xla'} (" in printed
    assert "(within " in printed


def demos(on_gpu):
    yield Demo("wrong", lambda x: (x, x * jnp.nan), lambda x: (x, x), (jnp.ones(2),), 1e-2)


def test_a_wrong_result_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(command, "OPERATIONS", {"wrong": __name__})
    assert command.main([]) == 1
    assert "OVER" in capsys.readouterr().out


@pytest.mark.parametrize(("version", "words"), [("0.11.2", "have passed their tests"), ("9.9", "have not been tested")])
def test_it_says_whether_this_jax_has_run_on_a_gpu(monkeypatch, capsys, version, words):
    monkeypatch.setattr(command, "OPERATIONS", {})
    monkeypatch.setattr(jax, "__version__", version)
    assert command.main([]) == 0
    assert words in capsys.readouterr().out


def test_the_manual_lists_the_same_versions():
    page = (Path(__file__).parents[1] / "docs/gpus.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"^\| (\d+(?:\.\d+)+) \| (.+) \|$", page, re.MULTILINE)) == command.RUN_ON_A_GPU
