"""Matrix products that are as accurate as their operands. An operand is a tile, or a tuple that `halves` has split."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._triton import halves, rows
from jaxkern._triton.halves import Operand


@triton.jit
def load(array: tensor, own: tensor, columns: tensor, dim: constexpr, split: constexpr) -> "Operand":
    """As `rows.load`, from an array that may be split."""
    if split:
        return halves.load(array, own, columns)
    else:
        return rows.load(array, own, columns, dim)


@triton.jit
def trans(x: "Operand") -> "Operand":
    if isinstance(x, tensor):
        return tl.trans(x)
    else:
        return tl.trans(x[0]), tl.trans(x[1]), tl.trans(x[2])


@triton.jit
def like(x: tensor, other: "Operand") -> tensor:
    """A float32 tile, in the dtype that a product with `other` takes."""
    if isinstance(other, tensor):
        x = x.to(other.dtype)
    return x


@triton.jit
def dot(a: "Operand", b: "Operand", onto: tensor = None) -> tensor:
    """`onto + a @ b` in float32. A plain float32 operand is split into three bfloat16 terms, for six products.

    Three products of TF32 terms cost as much, and lose two bits that runs of equal keys need.
    """
    if not isinstance(b, tensor):
        product = halves.dot(a, b)
        if onto is not None:
            product += onto
        return product
    elif b.dtype == tl.float32:
        return tl.dot(a, b, onto, input_precision="bf16x6")
    else:
        return tl.dot(a, b, onto)
