import re
from pathlib import Path

import numpy as np


def test_the_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], names)
    assert names["dq"].shape == names["q"].shape
    assert np.isfinite(names["dg"]).all() and np.any(names["dg"])
