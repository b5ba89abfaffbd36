"""Matrix products that are as accurate as their operands."""

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def dot(a: tensor, b: tensor, onto: tensor = None) -> tensor:
    """`onto + a @ b` in float32. A float32 operand is split into three bfloat16 terms, for six products.

    Three products of TF32 terms cost as much, and lose two bits that runs of equal keys need.
    """
    if a.dtype == tl.float32:
        return tl.dot(a, b, onto, input_precision="bf16x6")
    else:
        return tl.dot(a, b, onto)
