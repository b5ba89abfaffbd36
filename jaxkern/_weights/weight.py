"""A matrix that stays packed in memory."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, promotion, pytrees
from jaxkern._gpu import lane_floats
from jaxkern._weights import sources
from jaxkern._weights.formats import layout
from jaxkern._weights.formats.base import Arrays, Format, Quantized, Scalable
from jaxkern._weights.formats.floats import Dense, Fp8, GroupedFp8
from jaxkern._weights.formats.grouped import Q8, Int4, Int8
from jaxkern._weights.formats.kquant import KQuant
from jaxkern._weights.formats.legacy import Legacy
from jaxkern._weights.formats.q2k import Q2K
from jaxkern._weights.formats.scaled import Scaled
from jaxkern._weights.formats.tables import Iq4Nl, Iq4Xs, Mxfp4, Nvfp4

# Each GGUF type that has a packed form: its format, and the weights and bytes of one of its blocks.
GGUF_TYPES: dict[str, tuple[Scalable, int, int]] = {
    "Q2_K": (Q2K(), 256, 84),
    "Q3_K": (KQuant(3), 256, 110),
    "Q4_K": (KQuant(4), 256, 144),
    "Q5_K": (KQuant(5), 256, 176),
    "Q6_K": (KQuant(6), 256, 210),
    "Q4_0": (Legacy(4, has_mins=False), 32, 18),
    "Q4_1": (Legacy(4, has_mins=True), 32, 20),
    "Q5_0": (Legacy(5, has_mins=False), 32, 22),
    "Q5_1": (Legacy(5, has_mins=True), 32, 24),
    "Q8_0": (Q8(), 32, 34),
    "IQ4_NL": (Iq4Nl(), 32, 18),
    "IQ4_XS": (Iq4Xs(), 256, 136),
    "MXFP4": (Mxfp4(), 32, 17),
    "NVFP4": (Nvfp4(), 64, 36),
}
# Each format that `quantize` makes, and what K has to be a multiple of.
QUANTIZERS: dict[str, tuple[Quantized, int]] = {
    "FP8": (Fp8(), 1),
    "INT4": (Int4(128, "bfloat16"), 1),
    **{name: GGUF_TYPES[name][:2] for name in ("Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0")},
}
_INTEGERS: dict[int, type[Int4 | Int8]] = {4: Int4, 8: Int8}
_QUANTIZED_AT_ONCE = 2**24  # Weights. It bounds the temporaries, and is enough to fill a GPU.
_STORED_RANK = 4


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A quantised `[..., N, K]` matrix, as a pytree. Make one with `quantize` or a `from_` method.

    The leading axes, such as experts or layers, lead every leaf, so `vmap` and `scan` map over them.
    The next axis of each of `arrays` counts tiles of 16 rows.
    """

    arrays: Arrays
    codec: Quantized = dataclasses.field(metadata={"static": True})
    # The rows and columns that the layout adds. Unlike the shape, they hold for every shard too.
    fill: tuple[int, int] = dataclasses.field(metadata={"static": True})
    # For act-order, int32 `[..., K]`: column `j` of `arrays` is column `order[j]` of the weight.
    order: jax.Array | None = None

    @classmethod
    @promotion.standard
    def from_gguf(cls, data: ArrayLike, format: str, *, scale: ArrayLike | None = None) -> Self:
        """Repacks a GGUF tensor.

        Args:
            data: uint8 `[..., N, row bytes]`, as in the file.
            format: "Q2_K" to "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS", "MXFP4" or "NVFP4".
            scale: the file's `NAME.scale`, which multiplies the values: one number, or `[...]`, one for each matrix.
        """
        codec, weights, size = sources.named("format", format, GGUF_TYPES)
        blocks = sources.codes(checks.Shapes(), "data", data, "*B N row_bytes", ("uint8",))
        count, rest = divmod(blocks.shape[-1], size)
        if rest:
            raise ValueError(f"data has shape {blocks.shape}; its rows should be whole {format} blocks of {size} bytes")
        shape = (*blocks.shape[:-1], count * weights)
        gains = None if scale is None else sources.per_matrix("scale", scale, shape)
        weight = cls._encode(codec, shape, blocks.reshape(*blocks.shape[:-1], count, size))
        return weight if gains is None else weight._times(codec, gains)

    @classmethod
    @promotion.standard
    def from_fp8(cls, codes: ArrayLike, scales: ArrayLike, *, block: Sequence[int] | None = None) -> Self:
        """Repacks `code·scale`, with one scale for the matrix, for each row, or for each block.

        Args:
            codes: float8_e4m3fn `[..., N, K]`.
            scales: one number, or `[...]`, one for each matrix; or `[..., N]` or `[..., N, 1]`; or, with `block`,
                `[..., ⌈N/rows⌉, ⌈K/columns⌉]`.
            block: the `(rows, columns)` that share a scale. Blocks at the last rows and columns may be partial.
        """
        values = sources.codes(checks.Shapes(), "codes", codes, "*B N K", ("float8_e4m3fn",))
        factors, group = sources.fp8_scales(scales, values.shape, block)
        return cls._encode(Fp8() if factors.shape[-1] == 1 else GroupedFp8(group), values.shape, values, factors)

    @classmethod
    @promotion.standard
    def from_integers(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        *,
        bits: int,
        group_size: int | None = None,
        group_index: ArrayLike | None = None,
    ) -> Self:
        """Repacks `(code − zero point)·scale`, which is what GPTQ, AWQ and compressed-tensors store.

        Args:
            codes: uint8 `[..., N, K]`, one code in each byte, below `2^bits`.
            scales: `[..., N, groups]`.
            zero_points: integers `[..., N, groups]`, from 0 to `2^bits` inclusive; by default `2^(bits−1)`.
            bits: 4 or 8.
            group_size: the columns in a group. It is needed only if the last group is partial.
            group_index: integers `[..., K]`, each column's group (`g_idx`), if groups are not runs of adjacent columns.
                It cannot be traced.
        """
        kind = sources.named("bits", checks.integer("bits", bits), _INTEGERS)
        shapes = checks.Shapes()
        values = sources.codes(shapes, "codes", codes, "*B N K", ("uint8",))
        factors = shapes.floats("scales", scales, "*B N groups", lane_floats.DTYPES)
        sources.check_range("codes", values, 2**bits - 1)
        zeros = [] if zero_points is None else [shapes.indices("zero_points", zero_points, "*B N groups")]
        for x in zeros:
            sources.check_range("zero_points", x, 2**bits)
        group, order = sources.grouping(shapes, group_size, group_index)
        if order is not None:
            values = _pick_columns(values, order)
        weight = cls._encode(kind(group, factors.dtype.name), values.shape, values, factors, *zeros, method="pack")
        return dataclasses.replace(weight, order=order)

    @classmethod
    @promotion.standard
    def from_nvfp4(cls, packed: ArrayLike, scales: ArrayLike, global_scale: ArrayLike) -> Self:
        """Repacks `code·scale·global_scale`, as ModelOpt and compressed-tensors store it.

        Args:
            packed: uint8 `[..., N, K/2]`: two e2m1 codes in each byte, low nibble first.
            scales: float8_e4m3fn `[..., N, K/16]`. A NaN among them makes its whole row NaN.
            global_scale: one number, or `[...]`, one for each matrix. It multiplies, as ModelOpt's `weight_scale_2`
                does: pass the reciprocal of compressed-tensors' `weight_global_scale`.
        """
        shapes, codec = checks.Shapes(), Nvfp4()
        pairs = sources.codes(shapes, "packed", packed, "*B N K/2", ("uint8",))
        shape = (*pairs.shape[:-1], 2 * pairs.shape[-1])
        if shape[-1] % codec.group:
            raise ValueError(f"packed has shape {pairs.shape}; K = {shape[-1]} should be a multiple of {codec.group}")
        factors = sources.codes(shapes, "scales", scales, f"*B N {shape[-1] // codec.group}", ("float8_e4m3fn",))
        gains = sources.per_matrix("global_scale", global_scale, shape)
        gains = jnp.where(jnp.isnan(factors).any(-1, keepdims=True), jnp.nan, gains)
        return cls._encode(codec, shape, pairs, factors, method="encode_pairs")._times(codec, gains)

    @classmethod
    @promotion.standard
    def from_int4(cls, packed: ArrayLike, scales: ArrayLike, zero_points: ArrayLike | None = None) -> Self:
        """Repacks a compressed-tensors weight, `(value − zero point)·scale`.

        Args:
            packed: int32 `[..., N, K/8]`; each nibble is a signed value plus 8, lowest nibble first.
            scales: `[..., N, K/group]`.
            zero_points: int32 `[..., ⌈N/8⌉, K/group]`, also plus 8, and packed along N.
        """
        shapes = checks.Shapes()
        words = sources.codes(shapes, "packed", packed, "*B N K/8", ("int32", "uint32"))
        factors = shapes.floats("scales", scales, "*B N K/group", lane_floats.DTYPES)
        rows, columns, groups = shapes["N"], 8 * shapes["K/8"], shapes["K/group"]
        if groups == 0 or columns % groups:
            raise ValueError(f"scales has shape {factors.shape}; its last axis should divide K = {columns}")
        given = [words, factors]
        if zero_points is not None:
            pattern = f"*B {-(-rows // 8)} K/group"
            given.append(sources.codes(shapes, "zero_points", zero_points, pattern, ("int32", "uint32")))
        return cls._encode(Int4(columns // groups, factors.dtype.name), (*words.shape[:-1], columns), *given)

    @classmethod
    @promotion.standard
    def quantize(cls, dense: ArrayLike, format: str) -> Self:
        """Rounds a dense matrix to a format, on its device, a few million weights at a time.

        Scales come from each group's extreme values, with no search and no calibration data.

        Args:
            dense: `[..., N, K]`. K is a multiple of 256 for the K-quants, and of 32 for "Q8_0".
            format: "FP8" (a scale for each row), "INT4" (groups of 128), "Q8_0", or "Q3_K" to "Q6_K".
        """
        codec, multiple = sources.named("format", format, QUANTIZERS)
        values = sources.matrix(checks.Shapes().floats("dense", dense, "*B N K"), "dense")
        if values.shape[-1] % multiple:
            raise ValueError(f"dense has shape {values.shape}; for {format}, K should be a multiple of {multiple}")
        return cls._filled(_quantize(codec, values), codec, values.shape)

    @classmethod
    def _encode(cls, codec: Quantized, shape: tuple[int, ...], *arrays: jax.Array, method: str = "encode") -> Self:
        return cls._filled(_encode(codec, method, len(shape) - 2, *arrays), codec, shape)

    @classmethod
    def _filled(cls, arrays: Arrays, codec: Quantized, shape: tuple[int, ...]) -> Self:
        *_, rows, columns = cls(arrays, codec, (0, 0)).shape
        return cls(arrays, codec, (rows - shape[-2], columns - shape[-1]))

    def _times(self, codec: Scalable, gains: jax.Array) -> Self:
        scaled = Scaled(codec)
        arrays = *self.arrays, *_encode(scaled, "encode", self.ndim - 2, gains)
        return dataclasses.replace(self, arrays=arrays, codec=scaled)

    @property
    def format(self) -> str:
        """A GGUF type's name, "FP8", "INT4" or "INT8"."""
        return self.codec.name

    @property
    def shape(self) -> tuple[int, ...]:
        """`(..., N, K)`."""
        *leading, tiles, chunks, _, _ = self.arrays[0].shape
        return *leading, tiles * layout.TILE - self.fill[0], chunks * layout.BLOCK // self.codec.bits - self.fill[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that it takes."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(self))

    @promotion.standard
    def dequantize(self) -> jax.Array:
        """float32 `[..., N, K]`: exactly the format's values."""
        return _dequantize(self)

    @promotion.standard
    def take(self, rows: ArrayLike) -> jax.Array:
        """Decodes only these rows: float32 `[..., *rows.shape, K]`. A row outside `[0, N)` gives zeros."""
        wanted = row_indices(rows)
        if wanted.size == 0:
            return jnp.zeros((*self.shape[:-2], *wanted.shape, self.shape[-1]), jnp.float32)
        return _take(self, wanted)

    def __getitem__(self, index: Any) -> Self:
        """Indexes the leading axes, with integers, slices or integer arrays."""
        return index_leading(self, self.shape, index)

    def __repr__(self) -> str:
        if getattr(self.arrays[0], "ndim", 0) < _STORED_RANK:  # A tree of specs, axes or the like.
            return f"QuantizedWeight({self.format}, {self.arrays})"
        return f"QuantizedWeight({self.format}, shape={self.shape})"


type Weight = QuantizedWeight | jax.Array


def stored(weight: Weight) -> tuple[Format, Arrays]:
    """The format and arrays of a quantised or dense weight, or of the refs that stand for one in a kernel."""
    if isinstance(weight, QuantizedWeight):
        assert weight.order is None, "a kernel cannot reorder columns: see `sort_columns`"
        return weight.codec, weight.arrays
    return Dense(weight.dtype.name), (weight,)


def sort_columns(x: jax.Array, weight: Weight) -> tuple[jax.Array, Weight]:
    """`x [..., K]` and an `[N, K]` weight with the same product, where the weight has no `order`."""
    if not isinstance(weight, QuantizedWeight) or weight.order is None:
        return x, weight
    return x[..., _whole_order(weight)], dataclasses.replace(weight, order=None)


def select_rows(weight: Weight, rows: np.ndarray) -> Weight:
    """`weight[..., rows, :]`. A quantised one stays packed if the rows are whole tiles; others are decoded exactly."""
    rows = rows.ravel()
    if np.array_equal(rows, np.arange(weight.shape[-2])):
        return weight
    if not isinstance(weight, QuantizedWeight):
        return weight[..., rows, :]
    tiles = rows[:: layout.TILE] // layout.TILE
    if not np.array_equal(rows, (tiles[:, None] * layout.TILE + np.arange(layout.TILE)).ravel()):
        return weight.take(rows)
    arrays = tuple(x[..., tiles, :, :, :] for x in weight.arrays)
    return dataclasses.replace(weight, arrays=arrays, fill=(0, weight.fill[1]))


def stack(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Weights of one format and shape, along a new first axis."""
    kinds = dict.fromkeys(f"{w.codec} of shape {w.shape} in {len(w.arrays)} arrays" for w in weights)
    if len(kinds) != 1:
        raise ValueError(f"the weights to stack should be alike; they are {' and '.join(kinds)}")
    if any(w.order is not None for w in weights):
        *leading, _, columns = weights[0].shape
        plain = jnp.broadcast_to(jnp.arange(columns, dtype=jnp.int32), (*leading, columns))
        weights = [dataclasses.replace(w, order=plain) if w.order is None else w for w in weights]
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)


def row_indices(rows: Any) -> jax.Array:
    """The argument of `take`, as int32."""
    if isinstance(rows, int | list | tuple | range):
        rows = np.asarray(rows)
        rows = rows if rows.size else rows.astype(np.int32)
    return checks.Shapes().indices("rows", rows, "*R")


def index_leading[T](weight: T, shape: tuple[int, ...], index: Any) -> T:
    """Indexes the axes that lead every leaf of a weight of that shape."""
    index = index if isinstance(index, tuple) else (index,)
    if len(index) > len(shape) - 2 or any(i is None or i is ... or _is_mask(i) for i in index):
        raise IndexError(f"the weight has shape {shape}; index only its leading axes, and use `take` for rows")
    for i, size in zip(index, shape, strict=False):
        if isinstance(i, int | np.integer) and not -size <= i < size:
            raise IndexError(f"index {i} is out of range for a weight of shape {shape}")
    return jax.tree.map(lambda x: x[index], weight)


def _is_mask(index: Any) -> bool:
    return isinstance(index, bool) or getattr(index, "dtype", None) == np.bool_


def _over_leading(f: Any, count: int) -> Any:
    return functools.reduce(lambda g, _: jax.vmap(g), range(count), f)


def _whole_order(weight: QuantizedWeight) -> jax.Array:
    """A spec that is meant for the tiles of every leaf splits this one along K."""
    order = jnp.asarray(weight.order)
    if order.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"a weight with K = {weight.shape[-1]} has an order of shape {order.shape}; under shard_map, "
            "give an act-order weight's `order` the spec P()"
        )
    sharding = jax.typeof(order).sharding
    if any(tuple(sharding.spec)[order.ndim - 1 :]):
        return jax.reshard(order, sharding.update(spec=jax.P(*tuple(sharding.spec)[: order.ndim - 1])))
    return order


@jax.jit
def _pick_columns(x: jax.Array, columns: jax.Array) -> jax.Array:
    return _over_leading(lambda x, columns: x[..., columns], columns.ndim - 1)(x, columns)


def _unsorted(values: jax.Array, weight: QuantizedWeight) -> jax.Array:
    """From the stored order of the columns to the weight's own."""
    return values if weight.order is None else _pick_columns(values, jnp.argsort(_whole_order(weight)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _encode(codec: Quantized, method: str, leading: int, *arrays: jax.Array) -> Arrays:
    return _over_leading(getattr(codec, method), leading)(*arrays)


@functools.partial(jax.jit, static_argnums=0)
def _quantize(codec: Any, dense: jax.Array) -> Arrays:
    """Takes the tiles of all matrices in equal runs. The last run overlaps the one before it."""
    *leading, rows, columns = dense.shape
    dense = jnp.pad(lax.stop_gradient(dense), [*[(0, 0)] * len(leading), (0, -rows % layout.TILE), (0, 0)])
    tiles = dense.reshape(-1, layout.TILE, columns)
    quantize = lambda tiles: codec.quantize(tiles.reshape(-1, columns).astype(jnp.float32))
    turns = -(-tiles.size // _QUANTIZED_AT_ONCE)

    def turn(n: jax.Array, arrays: Arrays) -> Arrays:
        run = -(-len(tiles) // turns)
        start = jnp.minimum(n * run, len(tiles) - run)
        # Flat, or XLA may give the loop's arrays another layout, and copy them whole at its end.
        parts = (x.reshape(run, -1) for x in quantize(lax.dynamic_slice_in_dim(tiles, start, run)))
        return tuple(lax.dynamic_update_slice_in_dim(x, part, start, 0) for x, part in zip(arrays, parts, strict=True))

    if turns == 1:
        arrays = like = quantize(tiles)
    else:
        like = jax.eval_shape(quantize, jax.ShapeDtypeStruct((1, layout.TILE, columns), tiles.dtype))
        arrays = tuple(jnp.zeros((len(tiles), x.size), x.dtype) for x in like)
        arrays = lax.fori_loop(0, turns, turn, arrays) if turns else arrays
    count = -(-rows // layout.TILE)
    return tuple(x.reshape(*leading, count, *tile.shape[1:]) for x, tile in zip(arrays, like, strict=True))


@jax.jit
def _dequantize(weight: QuantizedWeight) -> jax.Array:
    *leading, rows, columns = weight.shape
    return _unsorted(_over_leading(weight.codec.decode, len(leading))(weight.arrays)[..., :rows, :columns], weight)


@jax.jit
def _take(weight: QuantizedWeight, rows: jax.Array) -> jax.Array:
    *leading, count, columns = weight.shape
    wanted = rows.reshape(-1)
    tile, place = jnp.divmod(wanted.clip(0, count - 1), layout.TILE)
    half, pair = jnp.divmod(place, layout.PAIRS)

    def one(arrays: Arrays) -> jax.Array:
        # Each row's pair stands as a tile of its own.
        both = weight.codec.decode(tuple(x[tile, :, pair][:, :, None] for x in arrays))[:, :columns]
        values = jnp.where(half[:, None] == 0, both[::2], both[1::2])
        return jnp.where(((wanted >= 0) & (wanted < count))[:, None], values, 0).reshape(*rows.shape, columns)

    return _unsorted(_over_leading(one, len(leading))(weight.arrays), weight)
