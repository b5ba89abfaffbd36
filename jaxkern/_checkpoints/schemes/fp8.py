"""FP8 as Qwen and transformers store it: `weight` in e4m3, times one scale for each block of it.

The scale is `weight_scale_inv`, which multiplies despite its name, or `weight_scale`. compressed-tensors and ModelOpt
store their FP8 matrices in the same way.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks
from jaxkern._weights.weight import QuantizedWeight


@dataclasses.dataclass(frozen=True)
class Fp8:
    blocks: Sequence[scales.Block] = (scales.TENSOR, scales.ROW, (128, 128))

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings.choice("fmt", ["e4m3"], "e4m3")
        settings.choice("expert_dtype", ["fp8"], "fp8")
        return cls([scales.block(settings, "weight_block_size")]) if "weight_block_size" in settings else cls()

    def read(self, module: Module) -> QuantizedWeight:
        codes, part = _codes(module), "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
        factors, block = scales.read(module, part, codes.shape, self.blocks)
        if "weight_zero_point" in module and np.asarray(module.read("weight_zero_point"), np.float32).any():
            raise ValueError(f"{module.key('weight_zero_point')} is not zero; FP8 with a zero point is not supported")
        return module.build(QuantizedWeight.from_fp8, codes, factors, block=block)


def _codes(module: Module) -> Any:
    """e4m3 codes. If the caller has cast them to a wider float, they are cast back."""
    stored = module.read("weight", pattern="*experts N K")
    if stored.dtype == jnp.float8_e4m3fn:
        return stored
    if stored.dtype.name not in checks.FLOATS:
        raise TypeError(f"{module.name} holds {stored.dtype} codes, but this scheme stores float8_e4m3fn ones")
    codes = stored.astype(jnp.float8_e4m3fn)
    if isinstance(codes, jax.core.Tracer) or not (codes.astype(stored.dtype) == stored).all():
        raise ValueError(
            f"{module.name} is {stored.dtype} beside a scale, and is not known to hold FP8 codes, so the scale may "
            "have been applied already; pass both tensors as the file stores them"
        )
    return codes
