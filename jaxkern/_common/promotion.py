"""Keeps the caller's `jax_numpy_rank_promotion` and `jax_numpy_dtype_promotion` away from the library's arithmetic.

The library broadcasts and promotes as NumPy does, on arguments whose shapes and dtypes it has checked. `standard` goes
on whatever is entered from outside: a public function, and code that JAX calls after that function has returned.
`transforms` puts it around every form, so only a derivative rule written by hand needs its own.
"""

import functools
from collections.abc import Callable

import jax


def standard[**P, T](f: Callable[P, T]) -> Callable[P, T]:
    """`f`, run with JAX's default promotion."""

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return f(*args, **kwargs)

    return call
