"""Saves every subject in data/, with the jaxkern on PYTHONPATH. The files there come from commit 419e314 on JAX 0.11.2:

    git worktree add ../released 419e314
    JAX_PLATFORMS=cpu PYTHONPATH=../released python tests/compatibility/make_data.py

Never rewrite them with a later commit: they stand for the files that users hold.
"""

import pickle
from pathlib import Path

import jax
import numpy as np
from subjects import SUBJECTS

DATA = Path(__file__).parent / "data"

if __name__ == "__main__":
    for name, subject in SUBJECTS.items():
        made = subject.build()
        (DATA / f"{name}.pickle").write_bytes(pickle.dumps(made))
        # `np.savez` cannot name bfloat16, so leaves go as their bits, beside their dtypes.
        leaves = [np.asarray(x) for x in jax.tree.leaves(made)]
        np.savez_compressed(
            DATA / f"{name}.npz",
            dtypes=[x.dtype.name for x in leaves],
            **{f"leaf{i}": x.view(f"u{x.itemsize}") for i, x in enumerate(leaves)},
            **{f"value{i}": np.asarray(x, np.float32) for i, x in enumerate(jax.tree.leaves(subject.values(made)))},
        )
        if hasattr(made, "to_dict"):
            np.savez_compressed(DATA / f"{name}.dict.npz", **made.to_dict())
