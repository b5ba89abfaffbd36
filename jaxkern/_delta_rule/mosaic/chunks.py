"""What the chunked kernels pass to each other.

For a chunk of 64 tokens, with γ the running sum of the log decay and rq, rk the factors that normalise q and k
(or 1), the kernels compute

    D[i, j] = exp(γi − γj)                        G = strict_lower(rk·K Kᵀ·rk ⊙ D)
    solve   = (I + G·diag(β))⁻¹                   P = lower(scale·rq·Q Kᵀ·rk·β ⊙ D)
    E = solve·(V − read ⊙ K S)                    read  = exp(γ)·rk
    O = query ⊙ Q S + P E                         query = exp(γ)·scale·rq
    S ← exp(γlast)·S + Kᵀ(write ⊙ E)              write = exp(γlast − γ)·rk·β

This is the WY representation of the chunk's product of Householder-like updates: `solve` is its triangular factor,
which others call T.

E is each token's error before β weighs it. Keeping β out of it lets the backward pass find dβ without dividing by β.
q and k reach the tensor cores as they are: normalising only changes the factors.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.sequences import CHUNK, Span, places
from jaxkern._flash.scale import Scale
from jaxkern._gpu import launch, masks
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Tile


class Gate(enum.IntEnum):
    """The rows of a chunk's float32 `[8, 64]` table of per-token factors."""

    GAMMA = 0
    BETA = 1
    K_NORM = 2
    Q_NORM = 3
    READ = 4
    WRITE = 5
    QUERY = 6
    GROWTH = 7  # log2 of a bound on how much the token can stretch the state.


# Where each key channel has its own decay, these rows hold exp(γlast) instead: one for each panel of channels.
DECAYS = Gate.GAMMA, Gate.GROWTH


def read_span(table: Ref, sequence: jax.Array) -> Span[jax.Array]:
    # The barrier keeps the loads together, so that their latency is paid once.
    return lax.optimization_barrier(Span(*(table[sequence, n] for n in range(len(Span._fields)))))


@dataclasses.dataclass(frozen=True)
class States:
    """The `[slots, heads, K, V]` arrays that spans read and write: a pool, or else one array for each."""

    initial: jax.Array | None = None  # None is all zeros.
    final: jax.ShapeDtypeStruct | None = None  # The type of an output.
    pool: Ref | None = None


@dataclasses.dataclass(frozen=True)
class Dims:
    """The sizes of a call. Heads are cut into panels of 64 channels."""

    rows: int
    chunks: int  # In each row.
    key_heads: int
    heads: int
    key_size: int
    value_size: int

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def key_panels(self) -> int:
        return pl.next_power_of_2(pl.cdiv(self.key_size, tiles.SIZE))

    @property
    def value_panels(self) -> int:
        return pl.cdiv(self.value_size, tiles.SIZE)

    @property
    def items(self) -> int:
        return self.rows * self.heads * self.chunks

    def item(self, row: jax.Array, head: jax.Array, chunk: jax.Array) -> jax.Array:
        """The index of a value head's chunk in every array that has an entry for each."""
        return (row * self.heads + head) * self.chunks + chunk


@dataclasses.dataclass(frozen=True)
class Tokens:
    """q and k as `[rows, T, heads · channels]`, and which tokens count."""

    dims: Dims
    q: jax.Array
    k: jax.Array
    scale: Scale
    normalize: bool
    live: jax.Array | None  # [rows, chunks, 64]: 1.0, or 0.0 on padding. None if all within T count.
    origins: jax.Array | None = None  # [chunks]: each chunk's first token, where sequences share the one row.
    log_decay: jax.Array | None = None  # For a gate on each channel: float16 in base 2, in panels by value head.

    @property
    def padded(self) -> jax.Array | None:
        """`[rows, chunks]`: whether a chunk holds any padding."""
        return None if self.live is None else jnp.any(self.live == 0, axis=-1).astype(jnp.int32)

    def gradient_type(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        """Where sequences share a row, the gradients get 64 rows for each chunk, so that whole tiles can be written."""
        length = x.shape[1] if self.origins is None else self.dims.chunks * CHUNK
        return jax.ShapeDtypeStruct((len(x), length, *x.shape[2:]), x.dtype)

    def in_order(self, gradient: jax.Array) -> jax.Array:
        """With a row for each token, from 64 for each chunk."""
        total = self.q.shape[1]
        if self.origins is None or self.live is None:
            return gradient[:, :total]
        return gradient.at[:, places(self.origins, self.live[0] != 0, total)].get(mode="fill", fill_value=0)


class Prepared(NamedTuple):
    """The part of each item's work that does not depend on the state."""

    solve: jax.Array  # [items, 64, 64]
    gates: jax.Array  # [items, 8, 64]
    growth: jax.Array  # [items]: Gate.GROWTH, summed.
    # For a gate on each channel.
    decayed: jax.Array | None = None  # [items, 3, key panels, 64, 64]: Qs, Ks and Kw.
    products: jax.Array | None = None  # [items, 64, 64]: P.


def to_panels(x: jax.Array, panels: int) -> jax.Array:
    """`[..., heads, channels]` to `[..., heads · panels · 64]`, padded with zeros."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, panels * tiles.SIZE - x.shape[-1])]
    return jnp.pad(x, padding).reshape(*x.shape[:-2], -1)


def from_panels(x: jax.Array, heads: int, channels: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], heads, -1)[..., :channels]


def panel(tokens: Ref, row: jax.Array, token: jax.Array, index: jax.Array) -> Ref:
    """The tile of a `[rows, T, heads · channels]` array at `token` and panel `index`. TMA clips it at T."""
    return tokens.at[row, pl.ds(token, CHUNK), pl.ds(index * tiles.SIZE, tiles.SIZE)]


def fetch_panels(tokens: Ref, row: jax.Array, token: jax.Array, first: jax.Array, into: Ref, barrier: Ref) -> None:
    """Starts one copy for each tile of `into`, from neighbouring panels."""
    for n in range(into.shape[0]):
        plgpu.copy_gmem_to_smem(panel(tokens, row, token, first + n), into.at[n], barrier)


def chunk_count(length: jax.Array) -> jax.Array:
    return launch.divide(length + CHUNK - 1, CHUNK)[0]


def decay_matrix(gates: Ref) -> jax.Array:
    """D on and below the diagonal. Above it the values mean nothing, but are finite."""
    gamma = gates.at[Gate.GAMMA]
    difference = tiles.by_row(tiles.row_vector(gamma)) - tiles.by_column(tiles.column_vector(gamma))
    return jnp.exp2(jnp.minimum(difference, 127))


def down(gates: Ref, gate: Gate) -> jax.Array:
    """A tile with token `i`'s factor all along row `i`."""
    return tiles.by_row(tiles.row_vector(gates.at[gate]))


def across(gates: Ref, gate: Gate) -> jax.Array:
    """A tile with token `j`'s factor all down column `j`."""
    return tiles.by_column(tiles.column_vector(gates.at[gate]))


def chunk_decay(gates: Ref) -> jax.Array:
    """exp(γlast)."""
    return jnp.exp2(gates[Gate.GAMMA, CHUNK - 1])


def decays(gates: Ref, panels: int, *, by_channel: bool = False) -> list[jax.Array]:
    """What each tile of Sᵀ is multiplied by across the chunk."""
    return [across(gates, row) for row in DECAYS[:panels]] if by_channel else [chunk_decay(gates)] * panels


def operands(ref: Ref) -> list[Tile]:
    """Each of a row of shared tiles."""
    return [Tile(ref.at[n]) for n in range(ref.shape[0])]


def row_products(a: Ref, b: Ref) -> jax.Array:
    """A Bᵀ, for two rows of shared tiles."""
    return wgmma.product(*((x, y.T) for x, y in zip(operands(a), operands(b), strict=True)))


def scores(q: Ref, k: Ref, gates: Ref, scale: Scale) -> jax.Array:
    """P."""
    products = row_products(q, k)
    rows = tiles.row_vector(gates.at[Gate.Q_NORM]) * scale
    columns = tiles.column_vector(gates.at[Gate.K_NORM]) * tiles.column_vector(gates.at[Gate.BETA])
    weighted = products * tiles.by_column(columns) * tiles.by_row(rows) * decay_matrix(gates)
    return masks.lower(weighted).astype(q.dtype)


def wide(tile: Ref) -> jax.Array:
    """A tile of shared memory, in float32."""
    return tiles.widen(tiles.load(tile))
