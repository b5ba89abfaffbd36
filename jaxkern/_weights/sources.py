"""Checks the arguments of `QuantizedWeight`'s constructors, and brings scales into the shapes that formats take."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._common import checks
from jaxkern._gpu import lane_floats


def named[K, V](name: str, key: K, options: Mapping[K, V]) -> V:
    if not isinstance(key, str | int) or key not in options:
        raise ValueError(f"{name} is {key!r}; it should be one of {', '.join(map(str, options))}")
    return options[key]


def matrix(array: jax.Array, name: str) -> jax.Array:
    if 0 in array.shape[-2:]:
        raise ValueError(f"{name} has shape {array.shape}; it should have at least one row and one column")
    return array


def codes(shapes: checks.Shapes, name: str, x: Any, pattern: str, dtypes: tuple[str, ...]) -> jax.Array:
    """Codes, in exactly the dtype that says what their bits mean."""
    if isinstance(x, np.ndarray) and x.dtype.name not in dtypes:  # JAX would narrow int64 unasked.
        raise TypeError(f"{name} has dtype {x.dtype}; it should be {' or '.join(dtypes)}")
    return matrix(shapes.floats(name, x, pattern, dtypes), name)


def check_range(name: str, x: jax.Array | np.ndarray, highest: int) -> None:
    """Traced values cannot be checked."""
    if isinstance(x, jax.core.Tracer) or x.size == 0:
        return
    with jax.ensure_compile_time_eval():
        low, high = int(x.min()), int(x.max())
    if low < 0 or high > highest:
        raise ValueError(f"{name} has values from {low} to {high}; they should be from 0 to {highest}")


def per_matrix(name: str, scale: Any, shape: tuple[int, ...]) -> jax.Array:
    """One number, or one for each matrix of a weight of that shape, as float32 `[..., N, 1]`."""
    scale = _scales(name, scale)
    if not _is_per_matrix(scale, shape):
        each = f", or one for each matrix, {list(shape[:-2])}" * (len(shape) > 2)
        raise ValueError(f"{name} has shape {scale.shape}; it should be one number{each}")
    leading = () if scale.size == 1 else shape[:-2]
    return jnp.broadcast_to(scale.reshape(*leading, 1, 1).astype(jnp.float32), (*shape[:-1], 1))


def fp8_scales(scales: Any, shape: tuple[int, ...], block: Any) -> tuple[jax.Array, int]:
    """The scales as `[..., N, groups]`, and the columns in a group."""
    shapes, scales = checks.Shapes(), _scales("scales", scales)
    shapes.match("codes", shape, "*B N K")
    *_, rows, columns = shape
    if block is None:
        if _is_per_matrix(scales, shape):
            return per_matrix("scales", scales, shape), columns
        if scales.ndim == len(shape) and scales.shape[-1] > 1:
            raise ValueError(f"scales has shape {scales.shape}; for scales of blocks, pass block=(rows, columns)")
        shapes.match("scales", scales.shape, "*B N 1" if scales.ndim == len(shape) else "*B N")
        return scales.reshape(*shape[:-1], 1), columns
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise TypeError(f"block is {block!r}; it should be a pair, (rows, columns)")
    height, width = (checks.integer(f"block[{i}]", size) for i, size in enumerate(block))
    shapes.match("scales", scales.shape, f"*B {-(-rows // height)} {-(-columns // width)}")
    return scales[..., np.arange(rows) // min(height, rows), :], width


def grouping(shapes: checks.Shapes, group_size: Any, group_index: Any) -> tuple[int, jax.Array | None]:
    """The columns in a group, and the order that makes each group a run of columns, unless it is one already."""
    columns, groups = shapes["K"], shapes["groups"]
    size = None if group_size is None else min(checks.integer("group_size", group_size), columns)
    if group_index is None:
        if groups == 0 or (columns % groups if size is None else groups != -(-columns // size)):
            wanted = f"divide K = {columns}" if size is None else f"be ⌈K/group_size⌉ = {-(-columns // size)}"
            raise ValueError(f"scales has {groups} groups in its last axis; that should {wanted}")
        return size or columns // groups, None
    if isinstance(shapes.integers("group_index", group_index, "*B K"), jax.core.Tracer):
        raise TypeError("group_index is a traced value; it should be concrete, since it decides how a weight is stored")
    index = np.asarray(group_index)
    check_range("group_index", index, groups - 1)
    size = size or max(int((index == 0).sum()) // max(math.prod(index.shape[:-1]), 1), 1)
    runs = np.arange(columns) // size
    if groups != runs[-1] + 1 or (np.sort(index) != runs).any():
        raise ValueError(
            f"group_index has groups of unequal sizes; each of the {groups} should have {size} columns, "
            "and only the last may have fewer"
        )
    return size, None if (index == runs).all() else jnp.asarray(np.argsort(index, kind="stable").astype(np.int32))


def _scales(name: str, x: Any) -> jax.Array:
    x = np.float32(x) if isinstance(x, int | float) and not isinstance(x, bool) else x
    return checks.Shapes().floats(name, x, "*S", lane_floats.DTYPES)


def _is_per_matrix(scale: jax.Array, shape: tuple[int, ...]) -> bool:
    leading = shape[:-2]
    return scale.size == 1 or scale.shape in (leading, (*leading, 1), (*leading, 1, 1))
