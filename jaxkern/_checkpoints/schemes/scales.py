"""Finds which weights share a scale, from the scale's shape and what the config allows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks

type Block = tuple[int | None, int | None]  # The rows and columns that share a scale. None is all of them.
TENSOR: Block = (None, None)
ROW: Block = (1, None)


def block(settings: Settings, key: str) -> Block:
    match settings.get(key):
        case [rows, columns]:
            return checks.integer(settings.name(key), rows), checks.integer(settings.name(key), columns)
    raise ValueError(f"{settings.name(key)} is {settings.get(key)!r}; it should be two integers")


def group_size(settings: Settings, default: int | None) -> int | None:
    """The columns in a group. A stored −1 means a whole row, which is None here."""
    if "group_size" not in settings:
        return default
    return None if settings.get("group_size") == -1 else settings.integer("group_size")


def read(module: Module, part: str, shape: tuple[int, ...], blocks: Iterable[Block]) -> tuple[Any, tuple[int, int]]:
    """The scales of a matrix of that shape, as `[..., row blocks, column blocks]`, and the one block that they fit."""
    scales = module.read(part, (*checks.FLOATS, "float8_e8m0fnu"))
    *leading, rows, columns = shape
    sizes = {(min(height or rows, rows), min(width or columns, columns)) for height, width in blocks}
    grids = {size: (-(-rows // size[0]), -(-columns // size[1])) for size in sorted(sizes)}
    fitting = [size for size, grid in grids.items() if scales.shape in _spellings(leading, *grid)]
    if len(fitting) != 1:
        wanted = " or ".join(f"{(*leading, *grid)} for blocks of {h} × {w}" for (h, w), grid in grids.items())
        problem = "fits more than one of" if fitting else "should be"
        raise ValueError(f"{module.key(part)} has shape {scales.shape}; for a weight of {shape} it {problem} {wanted}")
    scales = scales if scales.dtype.itemsize in (2, 4) else scales.astype(np.float32)
    return scales.reshape(*leading, *grids[fitting[0]]), fitting[0]


def _spellings(leading: list[int], rows: int, columns: int) -> list[tuple[int, ...]]:
    """The shapes in which a grid of scales is stored. The second is ModelOpt's."""
    tails: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
    tails += [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)
    return [(*leading, *tail) for tail in tails]
