"""Context parallelism: one sequence, split in order over the devices of a `shard_map` axis.

The rule is affine in its first state `S`. So each device runs its own tokens twice, waiting for no other: from a zero
state, and with zero values from the identity. That gives its outputs `O + R·S` and its last state `b + M·S`. The
devices then compose their maps `(M, b)` in log₂(devices) exchanges, from which each learns its `S`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._common.transforms import vary_like

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def check_axis(axis_name: Any) -> None:
    try:
        if axis_name is not None:
            lax.axis_size(axis_name)
    except (NameError, TypeError):
        raise ValueError(f"axis_name is {axis_name!r}; it should name an axis of an enclosing shard_map") from None


def _from_earlier[T](tree: T, distance: int, axis_name: Any) -> T:
    """What the device `distance` places earlier holds. The first devices get the last ones', and have to ignore it."""
    count = lax.axis_size(axis_name)
    ring = [(i, (i + distance) % count) for i in range(count)]
    return lax.ppermute(vary_like(tree, lax.axis_index(axis_name)), axis_name, ring)


def fresh(segment_ids: Array | None, axis_name: Any) -> Array | None:
    """`[B]`: whether this device's first document starts on it, after another one on an earlier device."""
    if segment_ids is None:
        return None
    index, any_live = lax.axis_index(axis_name), (segment_ids >= 0).any(-1)
    first_live = lax.pmin(jnp.where(any_live, index, lax.axis_size(axis_name)), axis_name)
    continues = (segment_ids[..., 0] >= 0) & (segment_ids[..., 0] == _from_earlier(segment_ids[..., -1], 1, axis_name))
    return any_live & (first_live < index) & ~continues


def relay(matrix: Array, offset: Array, first: Array | None, wipe: Array | None, axis_name: Any) -> tuple[Array, Array]:
    """Passes a state `[B, H, rows, columns]` through each device's `S → matrix·S + offset`, starting from `first`.

    A device with `wipe [B]` starts from zero instead. Returns the state that this device starts from, and the one that
    the last ends with.
    """
    index, count = lax.axis_index(axis_name), lax.axis_size(axis_name)
    kept = lambda x: x if wipe is None else jnp.where(wipe[..., None, None, None], 0, x)
    matrix = kept(matrix)
    if first is not None:
        offset += _matmul(matrix, jnp.where(index == 0, first, 0))
    for distance in (1 << level for level in range((count - 1).bit_length())):
        earlier = _from_earlier((matrix, offset), distance, axis_name)
        earlier_matrix, earlier_offset = jax.tree.map(lambda x, d=distance: jnp.where(index >= d, x, 0), earlier)
        matrix, offset = _matmul(matrix, earlier_matrix), offset + _matmul(matrix, earlier_offset)
    entering = jnp.where(index == 0, 0 if first is None else first, _from_earlier(offset, 1, axis_name))
    return kept(entering), lax.psum(jnp.where(index == count - 1, offset, 0), axis_name)


def across_devices(
    rule: Callable[[Array, Array | None], tuple[Array, Array]],
    v: Array,
    key_size: int,
    first: Array | None,
    segment_ids: Array | None,
    axis_name: Any,
) -> tuple[Array, Array]:
    """The whole sequence's results, from `rule(values, state)` on this device's tokens."""
    out, offset = rule(v, None)
    eye = jnp.broadcast_to(jnp.eye(key_size, dtype=offset.dtype), (*offset.shape[:-1], key_size))
    reads, matrix = rule(jnp.zeros((*v.shape[:-1], key_size), v.dtype), eye)
    entering, last = relay(matrix, offset, first, fresh(segment_ids, axis_name), axis_name)
    precision = lax.Precision.HIGH if v.dtype.itemsize == 2 else lax.Precision.HIGHEST
    carried = jnp.einsum("...thk,...hkv->...thv", reads.astype(last.dtype), entering, precision=precision)
    return (out + carried).astype(out.dtype), last
