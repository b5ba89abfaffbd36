"""The sweep example, at a tiny size."""

import numpy as np
import pytest

from examples import sweep


@pytest.mark.slow
def test_sweep():
    losses, norms = sweep.main(["--hidden", "16", "--tokens", "8", "--steps", "5"])
    assert np.all(losses[:, -1] < losses[:, 0])
    assert np.all(norms > 0) and len(set(norms.tolist())) == 4
