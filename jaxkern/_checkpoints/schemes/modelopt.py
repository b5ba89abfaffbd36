"""NVIDIA's Model Optimizer.

    FP8      `weight` and `weight_scale`, for the tensor, for each row or for square blocks.
    NVFP4    `weight` uint8 `[N, K/2]`, times e4m3 `weight_scale`, times `weight_scale_2`.

Its settings are `quantization_config`, or the `quantization` part of `hf_quant_config.json`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.fp8 import Fp8
from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._weights.weight import QuantizedWeight

_FP8_BLOCKS = {"FP8": scales.TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": scales.ROW}
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_ALGORITHMS = (*_FP8_BLOCKS, "FP8_PB_WO", *_NVFP4)


@dataclasses.dataclass(frozen=True)
class ModelOpt:
    fp8_blocks: Sequence[scales.Block]
    has_nvfp4: bool

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings = settings.section("quantization") if "quantization" in settings else settings
        layers = [settings] * ("quant_algo" in settings)  # It is null if only the KV cache is quantised.
        if settings.get("quant_algo", None) == "MIXED_PRECISION":
            layers = settings.section("quantized_layers").sections()
        blocks, has_nvfp4 = set(), False
        for layer in layers:
            if (algorithm := layer.choice("quant_algo", _ALGORITHMS)) in _NVFP4:
                layer.choice("group_size", [16], 16)
                has_nvfp4 = True
            else:
                blocks.add(_FP8_BLOCKS.get(algorithm) or (size := layer.integer("group_size", 128), size))
        return cls(list(blocks), has_nvfp4)

    def read(self, module: Module) -> QuantizedWeight:
        is_nvfp4 = module.read("weight").dtype == np.uint8
        if not (self.has_nvfp4 if is_nvfp4 else self.fp8_blocks):
            kind = "NVFP4" if is_nvfp4 else "FP8"
            raise ValueError(f"{module.name} is stored as {kind}, which the config's quant_algo does not say")
        if is_nvfp4:
            return module.nvfp4("weight", module.number("weight_scale_2"))
        return Fp8(self.fp8_blocks).read(module)
