"""Batch and heads over a 2 × 4 mesh. JAX fixes its devices when it starts, so this needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_operation_matches_one_device_and_gathers_nothing():
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "tests.sharding.eight_devices"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
