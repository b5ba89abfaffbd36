"""What a backward kernel holds in shared memory: a tile of keys, and a few steps of the queries that see them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._gpu import fragments, smem
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.roles import PingPong

STEP_ROWS = 64
_BOTH_SUMS = 128  # The largest head size at which a consumer's registers hold dK and dV.


class Queries(NamedTuple):
    """What the backward needs of each query row."""

    q: Any
    d_out: Any
    lse: Any  # In base 2.
    delta: Any  # Σ out·d_out − d_lse.

    @staticmethod
    def of(q: jax.Array, out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array) -> "Queries":
        delta = jnp.sum(out.astype(jnp.float32) * d_out, axis=-1) - d_lse
        empty = lse == -jnp.inf
        return Queries(q, d_out, jnp.where(empty, 0, lse * LOG2_E), jnp.where(empty, 0, delta))


@dataclasses.dataclass(frozen=True)
class KeyTile:
    """A block's keys, and how its consumers share them."""

    keys: int
    dim: int

    @staticmethod
    def widest(dim: int) -> "KeyTile":
        return KeyTile(2 * fragments.ROWS if dim <= _BOTH_SUMS else fragments.ROWS, dim)

    @staticmethod
    def dividing(keys: int, dim: int) -> "KeyTile":
        """The widest that divides a multiple of 64 keys."""
        return KeyTile(math.gcd(keys, KeyTile.widest(dim).keys), dim)

    @property
    def splits_products(self) -> bool:
        """Whether two consumers have the same keys, and one sums dV and the other dK."""
        return self.dim > _BOTH_SUMS

    @property
    def consumers(self) -> int:
        return 2 if self.splits_products else self.keys // fragments.ROWS

    def stages(self, with_dq: bool) -> int:
        """Steps of queries that shared memory has room for."""
        return 2 if self.splits_products else 3 if with_dq else 4

    def first_key(self, warpgroup: jax.Array) -> Any:
        """Of a consumer's 64."""
        return 0 if self.splits_products else pl.multiple_of(warpgroup * fragments.ROWS, fragments.ROWS)

    def scratch(self, dtype: Any, *, key_copies: int, query_copies: int, with_dq: bool) -> dict[str, Any]:
        """The producer fills `k_tile` and `v_tile`, which arrive on `keys_ready`, and then the ring `steps`.

        The consumers hand each other Pᵀ and dSᵀ through the ring `handed`. Those that need not take turns instead.
        """
        stages, split = self.stages(with_dq), self.splits_products
        rows = smem.tiled(stages, STEP_ROWS, self.dim, dtype=dtype)
        values, scores = plgpu.SMEM((stages, STEP_ROWS), jnp.float32), smem.tiled(2, self.keys, STEP_ROWS, dtype=dtype)
        handed = Ring.allocate(
            scores, 2, copies=self.keys // fragments.ROWS, consumers=self.consumers if with_dq else 1
        )
        buffers = Queries(rows, rows, values, values)
        return dict.fromkeys(("k_tile", "v_tile"), smem.tiled(self.keys, self.dim, dtype=dtype)) | {
            "steps": Ring.allocate(buffers, stages, copies=query_copies, consumers=self.consumers),
            "keys_ready": plgpu.Barrier(num_arrivals=key_copies),
            "handed": handed if with_dq or split else None,
            "weights_ready": plgpu.Barrier(num_barriers=2) if split else None,
            "ping_pong": PingPong.allocate(not (with_dq or split)),
        }
