"""FP8 as Qwen and transformers store it: `weight` in e4m3, times one scale for each block of it.

The scale is `weight_scale_inv`, which multiplies despite its name, or `weight_scale`. Other schemes read their FP8
matrices through `read` too.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks
from jaxkern._weights.weight import QuantizedWeight

type Block = tuple[int | None, int | None]  # The rows and columns that share a scale. None is all of them.
TENSOR: Block = (None, None)
ROW: Block = (1, None)
USUAL = (TENSOR, ROW, (128, 128))


@dataclasses.dataclass(frozen=True)
class Fp8:
    blocks: Sequence[Block] = USUAL

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        return cls([block(settings, "weight_block_size")]) if "weight_block_size" in settings else cls()

    def read(self, module: Module) -> QuantizedWeight:
        return read(module, self.blocks)


def block(settings: Settings, key: str) -> Block:
    match settings.get(key):
        case [rows, columns]:
            return checks.integer(settings.name(key), rows), checks.integer(settings.name(key), columns)
    raise ValueError(f"{settings.name(key)} is {settings.get(key)!r}; it should be two integers")


def read(module: Module, blocks: Sequence[Block]) -> QuantizedWeight:
    """The matrix, with whichever of `blocks` the shape of its scale fits."""
    part = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
    codes, scales = _codes(module), module.read(part, (*checks.FLOATS, "float8_e8m0fnu"))
    *leading, rows, columns = codes.shape
    sizes = {(min(height or rows, rows), min(width or columns, columns)) for height, width in blocks}
    grids = {size: (-(-rows // size[0]), -(-columns // size[1])) for size in sorted(sizes)}
    fitting = [size for size, grid in grids.items() if scales.shape in _spellings(leading, *grid)]
    if len(fitting) != 1:
        wanted = " or ".join(f"{(*leading, *grid)} for blocks of {h} × {w}" for (h, w), grid in grids.items())
        problem = "fits several of" if fitting else "should be"
        raise ValueError(
            f"{module.key(part)} has shape {scales.shape}; beside codes {codes.shape} it {problem} {wanted}"
        )
    if "weight_zero_point" in module and np.asarray(module.read("weight_zero_point"), np.float32).any():
        raise ValueError(f"{module.key('weight_zero_point')} is not zero, and FP8 with a zero point is not supported")
    scales = scales.astype(np.float32).reshape(*leading, *grids[fitting[0]])
    if scales.shape[-1] > 1:
        raise ValueError(f"{module.key(part)} has a scale for each block, which is not supported")
    return QuantizedWeight.from_fp8(codes, jnp.repeat(scales, fitting[0][0], -2)[..., :rows, :])


def _spellings(leading: list[int], rows: int, columns: int) -> list[tuple[int, ...]]:
    """The shapes in which a grid of scales is stored. The second is ModelOpt's."""
    tails: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
    tails += [(rows,)] * (columns == 1) + [()] * (rows == columns == 1)
    return [(*leading, *tail) for tail in tails]


def _codes(module: Module) -> Any:
    """e4m3 codes. If the caller has cast them to a wider float, they are cast back."""
    stored = module.read("weight", ("float8_e4m3fn", *checks.FLOATS), "*experts N K")
    if stored.dtype == jnp.float8_e4m3fn:
        return stored
    codes = stored.astype(jnp.float8_e4m3fn)
    if isinstance(stored, jax.core.Tracer) or not (codes.astype(stored.dtype) == stored).all():
        raise ValueError(
            f"{module.name} is {stored.dtype} beside a scale, and is not known to hold FP8 codes, so the scale may "
            "have been applied already; pass both tensors as the file stores them"
        )
    return codes
