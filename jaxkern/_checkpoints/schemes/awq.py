"""AWQ, in AutoAWQ's "gemm" layout: `(code − zero point)·scale`, transposed.

qweight    int32 `[K, N/8]`, packed along N: a word's nibbles are rows 0, 2, 4, 6, 1, 3, 5, 7, lowest first
qzeros     int32 `[groups, N/8]`, packed alike
scales     `[groups, N]`
"""

import dataclasses
from typing import Any, Self

import jax

from jaxkern._checkpoints.schemes import scales
from jaxkern._checkpoints.schemes.module import WORDS, Module, unpack
from jaxkern._checkpoints.settings import Settings
from jaxkern._common import checks
from jaxkern._weights.weight import QuantizedWeight


@dataclasses.dataclass(frozen=True)
class Awq:
    group_size: int | None

    @classmethod
    def from_config(cls, settings: Settings) -> Self:
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ("gemm", "GEMM"), "gemm")
        settings.choice("bits", [4], 4)
        settings.forbid("rotation", "adapter")
        if settings.get("backend", None) == "llm-awq":  # It has a layout of its own, whatever `version` says.
            settings.forbid("backend")
        return cls(scales.group_size(settings, 128))

    def read(self, module: Module) -> QuantizedWeight:
        words = module.read("qweight", WORDS, "K N/8")
        columns, width = words.shape
        size = self.group_size or columns
        groups = -(-columns // size)
        factors = module.read("scales", checks.FLOATS, f"{groups} {8 * width}")
        zeros = module.read("qzeros", WORDS, f"{groups} {width}")
        parts = _rows(words), factors.T, _rows(zeros)
        return module.build(QuantizedWeight.from_integers, *parts, bits=4, group_size=size)


@jax.jit
def _rows(words: Any) -> jax.Array:
    """`[columns, N/8]` to uint8 `[N, columns]`."""
    return unpack(words, 4).reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(len(words), -1).T
