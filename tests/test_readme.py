import numpy as np

from tests.helpers import run_example


def test_the_example_runs():
    names = run_example("README.md")
    assert names["dq"].shape == names["q"].shape
    assert np.isfinite(names["dg"]).all() and np.any(names["dg"])
