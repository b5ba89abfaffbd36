"""compressed-tensors, which llm-compressor writes.

    Integers    `weight_packed` int32 `[N, K·bits/32]`, each value plus `2^(bits−1)`, lowest bits first; or int8
                `weight`. `weight_zero_point` is packed alike along N. `weight_g_idx` gives each column's group.
    FP8         `weight` and `weight_scale`.
    NVFP4       `weight_packed` uint8 `[N, K/2]`, times e4m3 `weight_scale`, divided by `weight_global_scale`.

The config's groups pick modules by their names and classes in PyTorch, which a file need not share. So a module's
tensors say what it is, and they have to agree with one of the groups.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.fp8 import Fp8
from jaxkern._checkpoints.schemes.module import WORDS, Module, unpack
from jaxkern._checkpoints.settings import Settings
from jaxkern._weights.weight import QuantizedWeight

_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision"),
)
_KINDS = {("int", 4): "INT4", ("int", 8): "INT8", ("float", 8): "FP8", ("float", 4): "NVFP4"}
_INTEGERS = ("int32", "int64")


@dataclasses.dataclass(frozen=True)
class _Group:
    kind: str
    block: scales.Block
    symmetric: bool

    @classmethod
    def from_config(cls, weights: Settings) -> Self:
        kind = _KINDS[weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8), 8)]
        size = scales.group_size(weights, None)
        implied = "group" if size else "channel" if "group_size" in weights else "tensor"
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied)
        weights.forbid("sub_block_structure", "dynamic")
        if kind == "NVFP4":
            weights.choice("group_size", [16])
        if strategy == "block":
            block = scales.block(weights, "block_structure")
        else:
            block = {"tensor": scales.TENSOR, "channel": scales.ROW}.get(strategy, (1, size))
        return cls(kind, block, weights.flag("symmetric", True))


@dataclasses.dataclass(frozen=True)
class CompressedTensors:
    groups: Sequence[_Group] = ()  # With none, the tensors are taken at their word.

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings.forbid("transform_config", "moe_sparsity_config")
        settings.section("sparsity_config").choice("format", ["dense"], "dense")
        groups = [group for group in settings.section("config_groups").sections() if "weights" in group]
        for holder in [settings] * bool(groups) + groups:  # A checkpoint that quantises only its KV cache is "dense".
            holder.choice("format", _FORMATS, _FORMATS[0])
        return cls([_Group.from_config(group.section("weights")) for group in groups])

    def read(self, module: Module) -> QuantizedWeight:
        if "weight_packed" not in module:
            if module.read("weight").dtype == np.int8:
                return self._integers(module, module.read("weight", pattern="N K").view(np.uint8) ^ 128, 8)
            blocks = [group.block for group in self._declared(module, "FP8")]
            return (Fp8(blocks) if blocks else Fp8()).read(module)
        if module.read("weight_packed").dtype == np.uint8:
            self._declared(module, "NVFP4")
            if "weight_shape" in module:
                module.read("weight_shape")
            return module.nvfp4("weight_packed", 1 / module.number("weight_global_scale"))
        words = module.read("weight_packed", WORDS, "N words")
        bits, columns = self._packing(module, *words.shape)
        return self._integers(module, unpack(words, bits)[:, :columns], bits)

    def _declared(self, module: Module, kind: str) -> list[_Group]:
        groups = [group for group in self.groups if group.kind == kind]
        if self.groups and not groups:
            raise ValueError(f"{module.name} is stored as {kind}, which none of the config's groups is")
        return groups

    def _packing(self, module: Module, rows: int, words: int) -> tuple[int, int]:
        """The bits of a code, and K."""
        declared = {group.kind for group in self.groups}
        if "weight_shape" in module or {"INT4", "INT8"} <= declared:
            shape = module.read("weight_shape", _INTEGERS, "2")
            if not isinstance(shape, jax.core.Tracer):
                for bits in (4, 8):
                    if shape[0] == rows and -(-int(shape[1]) * bits // 32) == words:
                        return bits, int(shape[1])
                raise ValueError(
                    f"{module.key('weight_packed')} has shape {(rows, words)}, which is not {shape.tolist()}, "
                    "its weight_shape, at 4 or 8 bits"
                )
        bits = 8 if "INT8" in declared and "INT4" not in declared else 4
        return bits, words * 32 // bits

    def _integers(self, module: Module, codes: Any, bits: int) -> QuantizedWeight:
        """From unsigned codes `[N, K]`."""
        groups, (rows, columns) = self._declared(module, f"INT{bits}"), codes.shape
        blocks = [group.block for group in groups]
        if not groups:
            count = module.read("weight_scale", pattern=f"{rows} groups").shape[1]
            if columns % count:
                raise ValueError(f"{module.key('weight_scale')} has {count} groups; that should divide K = {columns}")
            blocks = [(1, columns // count)]
        factors, block = scales.read(module, "weight_scale", codes.shape, blocks)
        each_row, zeros, index = np.arange(rows) // block[0], None, None
        if "weight_zero_point" in module or (groups and not any(group.symmetric for group in groups)):
            zeros = _zero_points(module, bits, *factors.shape)[each_row]
        if "weight_g_idx" in module:
            index = module.read("weight_g_idx", _INTEGERS, str(columns))
            index = None if (index == -1).all() else index  # It starts as −1, and stays so without act-order.
        options = {"bits": bits, "group_size": block[1], "group_index": index}
        return module.build(QuantizedWeight.from_integers, codes, factors[each_row], zeros, **options)


def _zero_points(module: Module, bits: int, rows: int, groups: int) -> Any:
    """Unsigned, `[rows, groups]`."""
    part = "weight_zero_point"
    if module.read(part).dtype == np.int8:
        plain = module.read(part, pattern=" ".join(map(str, module.read("weight_scale").shape)))
        return jnp.reshape(plain, (rows, groups)).astype(np.int32) + 2 ** (bits - 1)
    return unpack(module.read(part, WORDS, f"{-(-rows * bits // 32)} {groups}").T, bits)[:, :rows].T
