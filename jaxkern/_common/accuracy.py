"""How errors are measured, and how large they may be."""

import math

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


def limit(dtype: DTypeLike, *, gradient: bool = False) -> float:
    """The largest `error_ratio` allowed to an operation whose `q` or `x` has this dtype."""
    if jnp.dtype(dtype).itemsize == 2:
        return 2e-2 if gradient else 1e-2
    return 1e-4 if gradient else 2e-5


def error_ratio(got: ArrayLike, want: ArrayLike, floor: float = 0.0) -> float:
    """`‖got − want‖ / max(‖want‖, floor)`, on the host. Equal infinities agree; a NaN gives NaN."""
    a, b = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if a.shape != b.shape:
        raise ValueError(f"got has shape {a.shape}; it should be {b.shape}")
    if (agree := np.isinf(b) & (a == b)).any():
        a, b = a[~agree], b[~agree]
    error, size = float(np.linalg.norm(a - b)), max(float(np.linalg.norm(b)), floor)
    if error == 0 or math.isnan(error):
        return error
    return error / size if size else math.inf
