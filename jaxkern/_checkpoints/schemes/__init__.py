"""How each quantiser stores a matrix. A scheme is one unit, named in `_METHODS` as `quant_method` names it."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from jaxkern._checkpoints.schemes.awq import Awq
from jaxkern._checkpoints.schemes.compressed_tensors import CompressedTensors
from jaxkern._checkpoints.schemes.fp8 import Fp8
from jaxkern._checkpoints.schemes.gptq import Gptq
from jaxkern._checkpoints.schemes.modelopt import ModelOpt
from jaxkern._checkpoints.schemes.module import Module
from jaxkern._checkpoints.settings import Settings
from jaxkern._weights.weight import QuantizedWeight


class Scheme(Protocol):
    def read(self, module: Module) -> QuantizedWeight:
        """Checks the module's parts against each other and the config, and repacks them."""


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": Fp8.from_config,
    "fbgemm_fp8": Fp8.from_config,
    "compressed-tensors": CompressedTensors.from_config,
    "gptq": Gptq.from_config,
    "awq": Awq.from_config,
    "modelopt": ModelOpt.from_config,
}


def of(config: Mapping[str, Any]) -> Scheme | None:
    """The scheme that a `config.json` declares, if any. One that we cannot read is refused by its name."""
    try:
        whole = Settings("config", config)
        for holder in (whole, whole.section("text_config")):
            for key in ("quantization_config", "compression_config"):  # The second is compressed-tensors' older name.
                if holder.get(key, None):
                    return _named(holder.section(key), is_mlx="quantization" in whole)
    except TypeError as error:  # The fault is the file's, not the caller's.
        raise ValueError(str(error)) from None
    return None


def _named(settings: Settings, is_mlx: bool) -> Scheme:
    if is_mlx and "quant_method" not in settings:
        raise ValueError("its weights are quantised by MLX, which is not supported")
    method = str(settings.get("quant_method")).lower()
    return _METHODS[method if method in _METHODS else settings.choice("quant_method", _METHODS)](settings)


def read(scheme: Scheme | None, module: Module) -> QuantizedWeight:
    """A quantised module. With no scheme, the names and shapes of its parts have to leave no doubt."""
    if scheme is None:
        if "qweight" in module:
            raise ValueError(
                f"the tensor {module.key('qweight')!r} is GPTQ's or AWQ's, and cannot be read without the "
                "quantization_config of the whole config.json"
            )
        scheme = ModelOpt([], has_nvfp4=True) if "weight_scale_2" in module else CompressedTensors()
    return scheme.read(module)
