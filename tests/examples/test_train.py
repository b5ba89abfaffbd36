"""The training example, at a tiny size."""

import re

import numpy as np
import pytest

pytest.importorskip("optax")
pytest.importorskip("matplotlib")

from examples import train
from tests.helpers import run_two_processes


def test_every_answer_was_given_earlier_in_its_document():
    tokens, ids, answers = train.make_batch(np.random.default_rng(0), 4, 100)
    assert (answers >= 0).sum() * 4 == (ids >= 0).sum()
    for row, at in np.argwhere(answers >= 0):
        first = ids[row, at] + np.argmax(tokens[row, ids[row, at] :] == tokens[row, at])
        assert first < at and tokens[row, first + 1] == answers[row, at]


@pytest.mark.slow
def test_two_processes_on_loopback_learn(tmp_path):
    options = ["--steps=30", "--rows=16", "--tokens=16", "--hidden=16", "--rate=0.02", f"--plot={tmp_path}/loss.png"]
    printed = run_two_processes("examples.train", *options, "--distributed")
    first, last = map(float, re.search(r"loss (\S+) → (\S+)", printed[0]).groups())
    assert last < first - 0.5
    assert (tmp_path / "loss.png").stat().st_size


@pytest.mark.gpu
def test_the_kernels_loss_follows_that_of_xla(tmp_path):
    curves = train.main(["--steps=50", "--implementation", "mosaic", "xla", f"--plot={tmp_path}/loss.png"])
    np.testing.assert_allclose(curves["mosaic"], curves["xla"], rtol=2e-2)
