"""The training example, at a tiny size."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("optax")
pytest.importorskip("matplotlib")

from examples import train


def test_every_answer_was_given_earlier_in_its_document():
    tokens, ids, answers = train.make_batch(np.random.default_rng(0), 4, 100)
    assert (answers >= 0).sum() * 4 == (ids >= 0).sum()
    for row, at in np.argwhere(answers >= 0):
        first = ids[row, at] + np.argmax(tokens[row, ids[row, at] :] == tokens[row, at])
        assert first < at and tokens[row, first + 1] == answers[row, at]


def test_two_processes_on_loopback_learn(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")} | settings
    options = ["--steps=30", "--rows=16", "--tokens=16", "--hidden=16", "--rate=0.02", f"--plot={tmp_path}/loss.png"]
    command = [sys.executable, "-m", "examples.train", *options, "--distributed", address, "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, index], cwd=Path(__file__).parents[2], env=env, **pipes) for index in "01"]
    try:
        printed = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], printed
    first, last = map(float, re.search(r"loss (\S+) → (\S+)", printed[0]).groups())
    assert last < first - 0.5
    assert (tmp_path / "loss.png").stat().st_size


@pytest.mark.gpu
def test_the_kernels_loss_follows_that_of_xla(tmp_path):
    curves = train.main(["--steps=50", "--implementation", "mosaic", "xla", f"--plot={tmp_path}/loss.png"])
    np.testing.assert_allclose(curves["mosaic"], curves["xla"], rtol=2e-2)
