"""Another format times one more scale, such as NVFP4's for the whole tensor, or the one in a GGUF `NAME.scale`.

Stored as that format's arrays, then the scale once for each row, `float32 [tiles, 1, 8, 2]`, so that rows can still be
picked, sharded and stacked. A kernel folds it into the format's own scales before those are rounded.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats
from jaxkern._weights.formats import base, layout
from jaxkern._weights.formats.base import Arrays, Cursor, Fragments


@dataclasses.dataclass(frozen=True)
class Scaled(base.Coded):
    inner: base.Scalable

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def bits(self) -> int:
        return self.inner.bits

    def encode(self, scales: jax.Array) -> Arrays:
        """The array that it adds, from `[N, 1]`."""
        return (layout.to_pairs(scales.astype(jnp.float32)),)

    def decode(self, arrays: Arrays) -> jax.Array:
        return self.inner.decode(arrays[:-1]) * layout.from_pairs(arrays[-1])

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        return self.inner.fetch_scales(refs[:-1], at), base.row_scales(refs[-1], at)

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        words, (scales, gains) = fetched
        return self.inner.unpack((words, scales), dtype, lane_floats.widen(gains, jnp.float32))
