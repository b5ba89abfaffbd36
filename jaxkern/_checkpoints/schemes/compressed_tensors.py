"""compressed-tensors, which llm-compressor writes."""

import dataclasses
from typing import Self

from jaxkern._checkpoints.schemes import fp8
from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._weights.weight import QuantizedWeight


@dataclasses.dataclass(frozen=True)
class CompressedTensors:
    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings.forbid("transform_config")
        return cls()

    def read(self, module: Module) -> QuantizedWeight:
        if "weight_packed" not in module:
            return fp8.read(module, fp8.USUAL)
        if "weight_shape" in module:
            module.read("weight_shape")
        zero_points = module.read("weight_zero_point") if "weight_zero_point" in module else None
        return QuantizedWeight.from_int4(module.read("weight_packed"), module.read("weight_scale"), zero_points)
