"""Reads a checkpoint's tensors, and refuses those that nothing applied."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkern._checkpoints import rows, schemes
from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.fp8 import Fp8
from jaxkern._checkpoints.schemes.module import ACTIVATION_SCALES, Module, refuse_bare_codes
from jaxkern._checkpoints.settings import listing, unaccounted
from jaxkern._common import checks
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.weight import QuantizedWeight

# For `finish`. They calibrate a quantised KV cache, and a 16-bit cache does not need them.
KV_SCALES = r"(.*\.)?[qkv]_(scale|zero_point|global_scale)|(.*\.)?[kv]_proj\.[kv]_bias"


class Tensors:
    """The tensors under a prefix. It names one that is missing or misshapen, and remembers which were read.

        found = Tensors(tensors, "model.layers.0.", config)
        gate = found.matrix("mlp.gate_proj", inner, hidden)
        found.finish(skip=[r"self_attn\\..*"])

    `tensors` is what a loader returned, or a file's own arrays, which `config` then helps to read. It may also be
    another `Tensors`: the prefix is added to its own, and what is read here counts as read there.
    """

    def __init__(
        self, tensors: "Mapping[str, Any] | Tensors", prefix: str = "", config: Mapping[str, Any] | None = None
    ) -> None:
        prefix = checks.instance("prefix", prefix, str)
        self.prefix: str = prefix + "." * (prefix[-1:] not in ("", "."))
        if isinstance(tensors, Tensors):
            self.prefix = tensors.prefix + self.prefix
            self._ledger: _Ledger = tensors._ledger
        elif isinstance(tensors, Mapping):
            self._ledger = _Ledger(tensors, config or {})
        else:
            raise TypeError(f"tensors is {type(tensors).__name__}; it should be a dict of arrays")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self._ledger.tensors

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self or self._module(f"{module}.weight").is_quantized

    def get(self, name: str) -> Any:
        """A tensor as it is, unchecked."""
        if name not in self:
            similar = next((f"; there is {key!r}" for key in self._ledger.tensors if key.endswith(name)), "")
            raise ValueError(f"the tensor {self.prefix + name!r} is missing{similar}")
        self._ledger.read.add(self.prefix + name)
        return self._ledger.tensors[self.prefix + name]

    def array(self, name: str, *shape: int) -> jax.Array:
        """A dense tensor of floats."""
        return self._floats(name, self.get(name), shape)

    def matrix(self, module: str, *shape: int) -> AnyWeight:
        """`module.weight`, dense or in any scheme."""
        return self._weight(f"{module}.weight", shape)

    def experts(self, module: str, count: int, inner: int, hidden: int) -> tuple[AnyWeight, AnyWeight, AnyWeight]:
        """The gate, up and down stacks of Hugging Face's `module`, whether it holds them fused or one by one."""
        if f"{module}.gate_up_proj" in self:
            both = self._weight(f"{module}.gate_up_proj", (count, 2 * inner, hidden))
            gate, up = (rows.pick(both, half) for half in np.arange(2 * inner).reshape(2, inner))
            return gate, up, self._weight(f"{module}.down_proj", (count, hidden, inner))

        def stacked(part: str, *shape: int) -> AnyWeight:
            names = (f"{module}.{expert}.{part}_proj" for expert in range(count))
            return rows.stack({self.prefix + name: self.matrix(name, *shape) for name in names})

        return stacked("gate", inner, hidden), stacked("up", inner, hidden), stacked("down", hidden, inner)

    def finish(self, *, skip: Iterable[str] = ()) -> None:
        """Refuses any tensor under the prefix that was not read.

        Activation scales may be left, and biases of all zeros, which some quantisers add to every module. So may those
        in `skip`: regular expressions for whole names, less the prefix.
        """
        unread = (name for name in self._ledger.tensors if name not in self._ledger.read)
        left = unaccounted(unread, self.prefix, [ACTIVATION_SCALES, *skip])
        if left := [name for name in left if not self._is_zero_bias(name)]:
            schemes.of(self._ledger.config)  # An unknown scheme is the likelier cause.
            raise ValueError(
                f"the checkpoint has {listing([self.prefix + name for name in left])}, "
                "which jaxkern does not apply, and which may change the result"
            )

    def _is_zero_bias(self, name: str) -> bool:
        bias = self._ledger.tensors[self.prefix + name] if name.endswith(".bias") else None
        return isinstance(bias, jax.Array | np.ndarray) and not isinstance(bias, jax.core.Tracer) and not bias.any()

    def _module(self, name: str) -> Module:
        return Module(self.prefix + name, self._ledger.tensors)

    def _floats(self, name: str, array: Any, shape: tuple[int, ...]) -> jax.Array:
        refuse_bare_codes(self.prefix + name, array)
        return checks.Shapes().floats(self.prefix + name, array, " ".join(map(str, shape)))

    def _weight(self, name: str, shape: tuple[int, ...]) -> AnyWeight:
        weight: AnyWeight
        if (module := self._module(name)).is_quantized:
            weight = self._ledger.repack(module)
        elif not isinstance(weight := self.get(name), QuantizedWeight | LoraWeight):
            return self._floats(name, weight, shape)
        checks.Shapes().match(module.name, weight.shape, " ".join(map(str, shape)))
        return weight


class _Ledger:
    """What the views of one checkpoint share."""

    def __init__(self, tensors: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.tensors, self.config = tensors, config
        self.read: set[str] = set()

    @functools.cached_property
    def scheme(self) -> schemes.Scheme | None:
        """Asked for only where it matters: the caller may have decoded a scheme that we would refuse."""
        return schemes.of(self.config)

    def repack(self, module: Module) -> QuantizedWeight:
        try:
            scheme = self.scheme
        except ValueError as refusal:
            # Release 0.1.0 read FP8 with a scale for each row whatever wrote it, and programs rely on that.
            if not ("weight_scale" in module and "weight" in module and module.read("weight").dtype == "float8_e4m3fn"):
                raise
            warnings.warn(f"{refusal}. Its FP8 matrices are read as codes times scales, unchecked", stacklevel=2)
            scheme = Fp8([scales.ROW])
        weight = schemes.read(scheme, module)
        self.read.update(module.used)
        return weight
