"""GGUF's blocks of 32 narrow codes, which llama.cpp calls its legacy types.

    Q4_0, Q5_0    d·(code − 2^(bits−1))
    Q4_1, Q5_1    d·code + m

Stored as the codes, then `d` and, if there is one, `m`: float16, in the order of `quads`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats
from jaxkern._weights.formats import base, layout, quads
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments


@dataclasses.dataclass(frozen=True)
class Legacy(base.Coded):
    bits: int
    has_mins: bool

    @property
    def name(self) -> str:
        return f"Q{self.bits}_{self.has_mins:d}"

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def encode(self, blocks: jax.Array) -> Arrays:
        """From a GGUF file's `uint8 [N, blocks, block bytes]`."""
        codes = base.planes(blocks[..., -16:], 4, 16)
        if self.bits == 5:
            codes |= base.planes(blocks[..., -20:-16], 1, 1) << 4
        factors = (base.as_float16(blocks[..., 2 * i : 2 * i + 2]) for i in range(1 + self.has_mins))
        packed = layout.pack_codes(codes.reshape(len(blocks), -1), self.bits)
        return packed, *(quads.store(factor, layout.STEP) for factor in factors)

    def decode(self, arrays: Arrays) -> jax.Array:
        codes = layout.unpack_codes(arrays[0], self.bits)
        d, *m = (base.by_column(quads.restore(x).astype(jnp.float32), layout.STEP, codes) for x in arrays[1:])
        return d * codes.astype(jnp.float32) + m[0] if m else d * (codes - self.middle).astype(jnp.float32)

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return [quads.fetch(ref, at) for ref in refs[1:]]

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: base.Gains = None) -> Fragments:
        words, quarters = fetched
        d, *mins = (lane_floats.widen(quarter.words, jnp.float16) for quarter in quarters)
        # Measured from the middle code, the offset is as small as the weights, and so is its rounding.
        offsets = [[a * self.middle + b for a, b in zip(d, m, strict=True)] for m in mins]
        own = list(zip(*(quads.narrow(values, dtype, gains) for values in (d, *offsets)), strict=True))
        zero = base.biased(self.middle, dtype)
        values = lambda code: base.code_values(words, self.bits, code, zero, dtype)
        return base.scale_steps(values, quads.share(own, quarters[0].for_wgmma), dtype)
