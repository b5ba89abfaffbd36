"""float32 rows as two float16 terms and a power of two, so that three plain products keep 22 bits.

Dense attention reads each row many times. Split beforehand, a tile goes straight to shared memory, is no larger than in
float32, and takes half the products of `bf16x6`. The power of two lifts a row's largest element to the top of float16's
range. An element below 2⁻¹⁷ of that one has fewer bits, and errs by 2⁻³⁹ of it at most.

A split tile is `(high, low, unit)`, and stands for `(high + low)·unit`. In an array, a row holds the three in turn.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._triton import rows
from jaxkern._triton.launch import launch, padded

# Annotations quote these, or Triton takes them for variables.
Split = tuple[tensor, tensor, tensor]
type Operand = tensor | Split

_TAIL = tl.constexpr(16)  # Room for the unit, in float16 elements. It keeps rows aligned to 32 bytes.
_ROWS = 32  # That a program splits.


@triton.jit
def split(x: tensor) -> "Split":
    exponent = tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23 & 255
    exponent = tl.maximum(exponent - 14, 1)[:, None]  # The unit's, with its bias of 127.
    x *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _units(array: tensor, own: tensor, width: constexpr) -> tensor:
    return array.to(tl.pointer_type(tl.float32)) + own.to(tl.int64) * (width + _TAIL // 2) + width


@triton.jit
def load(array: tensor, own: tensor, columns: tensor) -> "Split":
    """Whole rows, with zeros for absent ones."""
    width: constexpr = columns.shape[0]
    high = rows.load(array, own, columns, 2 * width + _TAIL)
    low = rows.load(array + width, own, columns, 2 * width + _TAIL)
    return high, low, tl.load(_units(array, own, width), mask=own >= 0, other=0.0)[:, None]


@triton.jit
def _product(a: "Split", b: "Split") -> tensor:
    """Without the units. The tensor cores round toward zero, so the small terms go first, and no long sum is kept."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])))


@triton.jit
def dot(a: "Operand", b: "Split") -> tensor:
    """`a @ b`, for a split `a` and a transposed `b`; or for a float32 `a`, which takes in the units of `b`'s rows."""
    if isinstance(a, tensor):
        weights = split(a * tl.trans(b[2]))
        return _product(weights, b) * weights[2]
    else:
        return _product(a, b) * (a[2] * b[2])


@triton.jit
def split_rows(x: tensor, out: tensor, c: constexpr) -> None:
    own, columns = tl.program_id(0) * c.tile_rows + tl.arange(0, c.tile_rows), tl.arange(0, c.width)
    own = tl.where(own < c.count, own, -1)
    high, low, unit = split(rows.load(x, own, columns, c.dim))
    rows.store(out, own, columns, 2 * c.width + _TAIL, high)
    rows.store(out + c.width, own, columns, 2 * c.width + _TAIL, low)
    tl.store(_units(out, own, c.width)[:, None], unit, mask=(own >= 0)[:, None])


def split_float32(x: jax.Array) -> jax.Array:
    """What `load` reads. An array of another dtype is left as it is."""
    if x.dtype != jnp.float32:
        return x
    count, width = math.prod(x.shape[:-1]), padded(x.shape[-1])
    out = jax.ShapeDtypeStruct((*x.shape[:-1], 2 * width + _TAIL.value), jnp.float16)
    sizes = {"count": count, "dim": x.shape[-1], "width": width, "tile_rows": _ROWS}
    return launch(split_rows, -(-count // _ROWS), {"x": x}, {"out": out}, **sizes)["out"]
