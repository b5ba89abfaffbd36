"""GPTQ, as AutoGPTQ and GPTQModel store it: `(code − zero point)·scale`, transposed.

qweight    int32 `[K·bits/32, N]`, packed along K, lowest bits first
qzeros     int32 `[groups, N·bits/32]`, packed along N; one less than the zero points, except in format "gptq_v2"
scales     `[groups, N]`
g_idx      `[K]`, each column's group, which act-order shuffles
"""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.module import WORDS, Module, unpack
from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks
from jaxkern._weights.weight import QuantizedWeight


@dataclasses.dataclass(frozen=True)
class Gptq:
    variants: frozenset[tuple[int, int | None]]  # The bits and group sizes that modules may have.
    act_order: bool
    symmetric: bool
    version: int
    by_gptqmodel: bool

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        settings.forbid("is_marlin_format", "rotation", "adapter")
        settings.choice("pack_dtype", ["int32"], "int32")
        formats = ("gptq", "gptq_v2")  # As in transformers, the older key overrides the newer.
        format = settings.choice("checkpoint_format", formats, settings.choice("format", formats, "gptq"))
        bits, size = settings.choice("bits", (4, 8)), scales.group_size(settings, 128)
        variants = {(bits, size)}
        for override in settings.section("dynamic").sections():  # GPTQModel's settings for single modules.
            override.forbid("adapter")
            variants.add((override.choice("bits", (4, 8), bits), scales.group_size(override, size)))
        by_gptqmodel = "gptqmodel" in str(settings.section("meta").get("quantizer", ""))
        act_order, symmetric = settings.flag("desc_act", False), settings.flag("sym", True)
        return cls(frozenset(variants), act_order, symmetric, formats.index(format) + 1, by_gptqmodel)

    def read(self, module: Module) -> QuantizedWeight:
        words = module.read("qweight", WORDS, "words N")
        rows = words.shape[1]
        factors = module.read("scales", checks.FLOATS, f"groups {rows}")
        zeros = module.read("qzeros", WORDS, "groups words")
        bits, size = self._variant(module, len(words), rows, len(factors), zeros.shape)
        columns, index = len(words) * 32 // bits, None
        if "g_idx" in module or self.act_order:
            index = module.read("g_idx", ("int32", "int64"), str(columns))
        zeros = self._zero_points(zeros, bits)[:, :rows].T
        if self.symmetric and not isinstance(zeros, jax.core.Tracer) and (zeros == 2 ** (bits - 1)).all():
            zeros = None  # That is the default, which a kernel does not have to load.
        parts = unpack(words.T, bits), factors.T, zeros
        return module.build(QuantizedWeight.from_integers, *parts, bits=bits, group_size=size, group_index=index)

    def _variant(self, module: Module, words: int, rows: int, groups: int, zeros: tuple[int, ...]) -> tuple[int, int]:
        """The bits and group size that the shapes fit."""
        fitting = set()
        for bits, size in self.variants:
            columns = words * 32 // bits
            size = min(size or columns, columns)
            if groups == -(-columns // size) and zeros == (groups, -(-rows * bits // 32)):
                fitting.add((bits, size))
        if len(fitting) != 1:
            allowed = " or ".join(sorted(f"{b} bits in groups of {size or 'a row'}" for b, size in self.variants))
            raise ValueError(
                f"{module.key('scales')} has shape {(groups, rows)} and {module.key('qzeros')} {zeros}; beside a "
                f"qweight of {(words, rows)}, they should fit just one of the config's settings: {allowed}"
            )
        return fitting.pop()

    def _zero_points(self, words: Any, bits: int) -> Any:
        """In version 1 a zero point of 0 wraps round. GPTQModel subtracts from whole words, so there it borrows too."""
        if self.version == 2:
            return unpack(words, bits)
        if self.by_gptqmodel:
            return unpack(words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1)), bits)
        return (unpack(words, bits) + 1) & np.uint8(2**bits - 1)
