"""Lets the projections of a launch share one copy of the kernel's code, where they differ only in their arrays.

A copy for each would multiply the time to compile. A block picks its arrays once, before its loop.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._gpu import lanes
from jaxkern._weights.projection import Projection, weights_of


def groups(projections: Sequence[Projection]) -> list[list[int]]:
    """The numbers of the projections, by their formats, dtypes and epilogues."""
    found: dict[Any, list[int]] = {}
    for i, p in enumerate(projections):
        arrays = [(a.dtype, a.shape[1:]) for a in jax.tree.leaves(weights_of(p))]
        found.setdefault((jax.tree.structure(p), *arrays, *(a.dtype for a in p.operands)), []).append(i)
    return list(found.values())


def last_reached(unit: jax.Array, starts: Sequence[int]) -> Any:
    """The number of the last of the rising `starts` that `unit` has reached. It has reached the first."""
    which: Any = 0
    for n, start in enumerate(starts[1:], 1):
        which = jnp.where(unit >= start, n, which)
    return which


def select(values: Sequence[int], which: Any) -> Any:
    """`values[which]`. It stays a Python integer if they are all the same."""
    chosen: Any = values[0]
    for n, value in enumerate(values):
        if value != values[0]:
            chosen = jnp.where(which == n, value, chosen)
    return chosen


def pick[T](trees: Sequence[T], which: Any, *, writable: bool = False) -> T:
    """`trees[which]`, for trees of references."""

    def one(*refs: Any) -> lanes.Picked:
        shape = tuple(select(sizes, which) for sizes in zip(*(ref.shape for ref in refs), strict=True))
        return lanes.Picked(refs, which, shape, refs[0].dtype, lanes.address(refs, which, writable=writable))

    return trees[0] if len(trees) == 1 else jax.tree.map(one, *trees)
