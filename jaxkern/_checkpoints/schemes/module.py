"""The tensors that together store one quantised matrix."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxkern._common import checks
from jaxkern._weights.formats.base import split_bits
from jaxkern._weights.weight import QuantizedWeight

# Any of these beside a module's `weight`, or in its place, marks the module as quantised.
_MARKS = (
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_packed", "weight_zero_point", "weight_g_idx", "qweight", "qzeros"),
)
# For engines that quantise activations too. Here they stay in 16 bits, so these do not apply.
_ACTIVATION_PARTS = (
    *("input_scale", "input_global_scale", "input_zero_point", "input_scale_ub", "activation_scale"),
    *("output_scale", "output_zero_point"),
)
ACTIVATION_SCALES = rf"(.*[._])?({'|'.join(_ACTIVATION_PARTS)})"
_OTHER_PARTS = ("weight", "scales", "g_idx", "pre_quant_scale", *_ACTIVATION_PARTS)
WORDS = ("int32", "uint32")


class Module:
    """Looks up the parts of the matrix `name`, and remembers which were read.

    The parts of `X.weight` are `X.weight_scale`, `X.qweight` and so on. A matrix with another name, such as a fused
    stack of experts, can only be FP8 beside `NAME_scale_inv`.
    """

    def __init__(self, name: str, tensors: Mapping[str, Any]) -> None:
        self.name, self._tensors = name, tensors
        self.used: dict[str, Any] = {}

    def key(self, part: str) -> str:
        if self.name.rpartition(".")[2] == "weight":
            return self.name.removesuffix("weight") + part
        return {"weight": self.name, "weight_scale_inv": f"{self.name}_scale_inv"}.get(part, f"{self.name}.{part}")

    def __contains__(self, part: str) -> bool:
        return self.key(part) in self._tensors

    @property
    def is_quantized(self) -> bool:
        return any(mark in self for mark in _MARKS)

    def read(self, part: str, dtypes: Collection[str] | None = None, pattern: str = "*any") -> Any:
        """A part, once it is known to have one of the dtypes, and a shape that fits a pattern of `checks.Shapes`."""
        key = self.key(part)
        if part not in self:
            raise ValueError(f"the tensor {key!r} is missing")
        array = self.used[key] = self.used[key] if key in self.used else self._tensors[key]  # It may read a file.
        if not isinstance(array, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{key} is {type(array).__name__}; beside a scale it should be an array of stored codes")
        if dtypes is not None and array.dtype.name not in dtypes:
            raise TypeError(f"{key} has dtype {array.dtype}, but this scheme stores it as {' or '.join(dtypes)}")
        checks.Shapes().match(key, array.shape, pattern)
        if array.size == 0:
            raise ValueError(f"{key} has shape {array.shape}; it should not be empty")
        return array

    def number(self, part: str) -> Any:
        """A part that holds one float, as a float32 scalar."""
        array = self.read(part, checks.FLOATS)
        if array.size != 1:
            raise ValueError(f"{self.key(part)} has shape {array.shape}; it should hold one number")
        if not isinstance(array, jax.core.Tracer) and not 0 < array.item() < np.inf:
            raise ValueError(f"{self.key(part)} is {array.item()}; it should be finite and positive")
        return array.reshape(()).astype(np.float32)

    def nvfp4(self, part: str, global_scale: Any) -> QuantizedWeight:
        """Pairs of e2m1 codes, with an e4m3 `weight_scale` for each 16."""
        pairs = self.read(part, ["uint8"], "N K/2")
        scales = self.read("weight_scale", ["float8_e4m3fn"], f"{len(pairs)} {pairs.shape[1] // 8}")
        return self.build(QuantizedWeight.from_nvfp4, pairs, scales, global_scale)

    def build(self, constructor: Callable[..., QuantizedWeight], *args: Any, **options: Any) -> QuantizedWeight:
        """Calls it, and adds the matrix's name to any error."""
        try:
            return constructor(*args, **options)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"{self.name}: {error}") from None


@functools.partial(jax.jit, static_argnums=1)
def unpack(words: Any, bits: int) -> jax.Array:
    """The uint8 fields of 32-bit words `[rows, words]`, lowest first."""
    return split_bits(words.view(np.uint32), bits, -1).astype(np.uint8).reshape(len(words), -1)


def group(names: Collection[str], *, quantized: bool) -> dict[str, list[str]]:
    """For each tensor that a checkpoint loads as, the stored ones that make it. `quantized` is what its config says."""
    marks = (*_MARKS, "scales", "g_idx") if quantized else _MARKS
    split = {name: (name.removesuffix(part := name.rpartition(".")[2]), part) for name in names}
    modules = {prefix for prefix, part in split.values() if part in marks}
    groups: dict[str, list[str]] = {}
    for name, (prefix, part) in split.items():
        if prefix in modules and (part in marks or part in _OTHER_PARTS or part.startswith("weight_")):
            owner = prefix + "weight"
        else:
            owner = stem if (stem := name.removesuffix("_scale_inv")) in names else name
        groups.setdefault(owner, []).append(name)
    return groups


def refuse_bare_codes(name: str, array: Any) -> None:
    """A matrix of single bytes means nothing without its scale, and a cast would only hide that."""
    dtype = getattr(array, "dtype", None)
    if dtype is not None and dtype.itemsize == 1 and dtype != np.bool_:
        raise ValueError(
            f"the tensor {name!r} holds {dtype} codes, and its scale, such as weight_scale or weight_scale_inv, is "
            "missing; keep the checkpoint's scale beside it"
        )
