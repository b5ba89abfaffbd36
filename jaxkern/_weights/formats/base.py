"""What a weight format provides, and the in-kernel steps that formats share."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._gpu import lane_floats, lanes
from jaxkern._weights.formats import layout

type Arrays = tuple[jax.Array, ...]
type Fragments = Iterator[tuple[jax.Array, jax.Array]]
"""For each step of a block, the `top` and `bottom` operands of `warps.mma`."""
type Gains = Sequence[jax.Array] | None
"""Float32 factors for the two rows of each thread's pair."""


@dataclasses.dataclass(frozen=True)
class Cursor:
    """The block of 16 × 256 weights that each warp is at. The arrays are per thread, int32 `[128]`."""

    tile: jax.Array
    block: jax.Array
    lane: jax.Array
    columns: int
    may_overrun: bool
    """Whether some warp's block can reach past column `columns`."""
    for_wgmma: bool = False
    """Whether word `p` of thread `4g + t` serves columns `8p + 2t` and `8p + 2t + 1` of a step, as wgmma wants.

    Only for `fetch_scales`, and only where K and the format's `scale_run` are whole steps.
    """

    @property
    def pair(self) -> jax.Array:
        return self.lane >> 2

    @property
    def column(self) -> jax.Array:
        """The first of the thread's eight columns in the block's first step."""
        return self.block * layout.BLOCK + (self.lane & 3) * 8

    def has_step(self, step: int) -> jax.Array | None:
        """Whether the thread's columns of that step exist; None if they always do."""
        return self.column < self.columns - step * layout.STEP if self.may_overrun else None


class Format(Protocol):
    """A way to store a matrix. Instances are hashable, and are the static part of a weight."""

    @property
    def name(self) -> str: ...

    @property
    def bits(self) -> int:
        """Of one code."""

    @property
    def scale_run(self) -> int:
        """`fetch` takes a thread's columns of a step to lie within one run of this many, which share a scale.

        So the kernels need a multiple of 8, and of 32 for a `for_wgmma` cursor.
        """

    def decode(self, arrays: Arrays) -> jax.Array:
        """In XLA: the exact float32 values, `[rows, columns]` with the layout's fill still on."""

    def fetch(self, refs: Sequence[Any], at: Cursor) -> Any:
        """In a kernel: loads each warp's block. Whatever lies past the last column must unpack finite."""

    def unpack(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        """In a kernel: turns what `fetch` returned into 16-bit weights."""


class Quantized(Format, Protocol):
    """A format whose first array holds codes, which a kernel is free to bring to registers in its own way."""

    @property
    def few_registers(self) -> bool:
        """Whether its scales take so few registers that a kernel has room to queue its loads with 16 rows of x."""

    def fetch_scales(self, refs: Sequence[Any], at: Cursor) -> Any:
        """In a kernel: loads what the other arrays hold for each warp's block."""

    def shrinkage(self, dtype: DTypeLike) -> float:
        """A power of two, usually 1."""

    def unpack_shrunk(self, fetched: Any, dtype: DTypeLike) -> Fragments:
        """What `unpack` gives, divided by `shrinkage`. It may be quicker, for a kernel that can scale its sums back."""


class Scalable(Quantized, Protocol):
    """A GGUF type, which may come with one more scale."""

    def unpack(self, fetched: Any, dtype: DTypeLike, gains: Gains = None) -> Fragments:
        """In a kernel: the weights times `gains`."""


class Coded:
    """Gives a `Quantized` format its defaults and its `fetch`: its codes' words, and what `fetch_scales` returns."""

    few_registers = False

    @property
    def scale_run(self) -> int:
        return layout.STEP

    def shrinkage(self, dtype: DTypeLike) -> float:
        return 1.0

    def unpack_shrunk(self: Quantized, fetched: Any, dtype: DTypeLike) -> Fragments:
        return self.unpack(fetched, dtype)

    def fetch(self: Quantized, refs: Sequence[Any], at: Cursor) -> tuple[list[jax.Array], Any]:
        scales = self.fetch_scales(refs, at)
        chunks = code_chunks(self.bits, at)
        return [lanes.load(refs[0], index, 16, at.has_step(step), once=True) for index, step in chunks], scales


def code_chunks(bits: int, at: Cursor) -> list[tuple[lanes.Index, int]]:
    """For each of the `bits` chunks of codes that make a block: a thread's 16 bytes, and the first step they serve."""
    chunk = layout.PAIRS * layout.STEP // 2
    start = at.block * (bits * chunk) + at.lane * 4
    return [((at.tile, start, word * chunk), 16 * word // bits // 2) for word in range(bits)]


def group_indices(at: Cursor, group: int) -> list[tuple[lanes.Index, jax.Array | None]]:
    """Where a thread finds its pair in a `[tiles, groups, 8, 2]`, for each run of steps that is sure to share one."""
    run = max(math.gcd(group, layout.BLOCK), layout.STEP)
    width = 2 * layout.PAIRS

    def index(column: int) -> lanes.Index:
        if run == group:
            return at.tile, at.block * (layout.BLOCK // group * width) + at.pair * 2, column // group * width
        return at.tile, jax.lax.div(at.column + column, jnp.int32(group)) * width + at.pair * 2, 0

    return [(index(column), at.has_step(column // layout.STEP)) for column in range(0, layout.BLOCK, run)]


def row_scales(ref: Any, at: Cursor) -> list[jax.Array]:
    """The words of a thread's pair in a `[tiles, 1, 8, 2]`."""
    return lane_floats.load_words(ref, (at.tile, at.pair * 2, 0), 2, None)


def block_factors(ref: Any, at: Cursor) -> list[jax.Array]:
    """The words of a thread's pair in a `[tiles, blocks, 8, width]`."""
    width = ref.shape[-1]
    return lane_floats.load_words(ref, (at.tile, (at.block * layout.PAIRS + at.pair) * width, 0), width, at.has_step(0))


def gained(values: Sequence[jax.Array], gains: Gains) -> Sequence[jax.Array]:
    """Values of the pair's two rows in turn, times their gains."""
    return values if gains is None else [value * gains[i % 2] for i, value in enumerate(values)]


def scale_steps(
    values: Callable[[int], jax.Array], terms: Iterable[Sequence[jax.Array]], dtype: DTypeLike
) -> Fragments:
    """`values(code)·scale + offset`, where each step's `terms` are the row pair's packed scales, and offsets if any."""

    def row(step: int, half: int, packed: Sequence[jax.Array]) -> jax.Array:
        scale, *offset = (lanes.repeat(term, half) for term in packed)
        return lanes.multiply(values(2 * step + half), scale, dtype, *offset)

    return ((row(step, 0, packed), row(step, 1, packed)) for step, packed in enumerate(terms))


def signed_byte(words: jax.Array, index: int) -> jax.Array:
    """One byte of each word, as float32."""
    # Not a bitcast: Mosaic lowers one between integers of one width to nothing, and the value stays unsigned.
    return (words.astype(jnp.int32) << 24 - 8 * index >> 24).astype(jnp.float32)


def biased(value: int, dtype: DTypeLike) -> jax.Array:
    """`bias + value` in both halves of a word, where `bias` is the float whose last bit is worth 1.

    Setting a code's bits in the bias converts it to a float, and subtracting this removes the bias exactly.
    """
    return lanes.full(np.uint32(bias_word(dtype) + value * 0x10001), jnp.uint32)


def bias_word(dtype: DTypeLike) -> int:
    return int(np.array(2 ** jnp.finfo(dtype).nmant, dtype).view(np.uint16)) * 0x10001


def code_values(words: Sequence[jax.Array], bits: int, code: int, zero: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Packed `code − zero`, exactly, for codes of up to 7 bits and a `biased` zero."""
    value = biased(0, dtype)
    for word, shift, mask in layout.pieces(code, bits):
        value = lanes.mask_or(layout.shift_right(words[word], shift), mask * 0x10001, value)
    return lanes.subtract(value, zero, dtype)


def as_float16(pairs_of_bytes: jax.Array) -> jax.Array:
    """`uint8 [..., 2]`, little-endian, to `float16 [...]`."""
    return jax.lax.bitcast_convert_type(pairs_of_bytes, jnp.float16)


def split_bits(x: jax.Array, bits: int, axis: int) -> jax.Array:
    """Cuts unsigned integers into fields of `bits`, lowest first, along a new axis."""
    shifts = jnp.arange(0, 8 * x.dtype.itemsize, bits, dtype=x.dtype)
    x = jnp.expand_dims(x, axis)
    return x >> shifts.reshape(-1, *[1] * (-1 - axis)) & (1 << bits) - 1


def planes(x: jax.Array, bits: int, run: int) -> jax.Array:
    """The fields of `uint8 [..., bytes]`. GGUF gives each `run` of bytes its lowest fields first, then the next."""
    return split_bits(x.reshape(*x.shape[:-1], -1, run), bits, -2).reshape(*x.shape[:-1], -1)


def by_column(x: jax.Array, group: int, like: jax.Array) -> jax.Array:
    """`[rows, groups]` repeated over its groups, and cut or filled with zeros to the columns of `like`."""
    columns = like.shape[1]
    x = jnp.repeat(x[:, : -(-columns // group)], group, 1)[:, :columns]
    return jnp.pad(x, ((0, 0), (0, columns - x.shape[1])))


def in_groups(dense: jax.Array, group: int) -> jax.Array:
    """`[N, K]` as `[N, groups, group]`, with zeros to fill the last group."""
    return jnp.pad(dense, ((0, 0), (0, -dense.shape[1] % group))).reshape(len(dense), -1, group)


def largest(x: jax.Array, axis: int = -1) -> jax.Array:
    """The maximum along an axis, which is kept; NaN if any value is not finite. On a CPU, `max` can skip a NaN."""
    found = jnp.where(jnp.isfinite(x), x, jnp.inf).max(axis, keepdims=True)
    return jnp.where(found == jnp.inf, jnp.nan, found)


def extreme(x: jax.Array) -> jax.Array:
    """The value of greatest magnitude along the last axis, which is kept."""
    below, above = largest(-x), largest(x)
    return jnp.where(above > below, above, -below)


def nearest(x: jax.Array, step: jax.Array, lowest: int, highest: int) -> jax.Array:
    """The integers in a range whose multiples of `step` are nearest to `x`, as float32; 0 where `step` is."""
    step = step.astype(jnp.float32)
    return jnp.where(step == 0, 0, jnp.round(x / step).clip(lowest, highest))


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`x.astype(dtype)`. XLA may skip a plain cast whose result is widened again."""
    return jax.lax.optimization_barrier(x.astype(dtype))
