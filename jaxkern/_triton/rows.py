"""Moves tiles of an array that is seen as `[rows, width]`. A negative row, or a column past the width, is absent."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _places(array: tensor, rows: tensor, columns: tensor, width: constexpr) -> tuple[tensor, tensor]:
    pointers = array + rows.to(tl.int64)[:, None] * width + columns[None, :]
    return pointers, (rows >= 0)[:, None] & (columns < width)[None, :]


@triton.jit
def load(array: tensor, rows: tensor, columns: tensor, width: constexpr) -> tensor:
    """Zeros where absent."""
    pointers, present = _places(array, rows, columns, width)
    return tl.load(pointers, mask=present, other=0.0)


@triton.jit
def store(array: tensor, rows: tensor, columns: tensor, width: constexpr, values: tensor) -> None:
    pointers, present = _places(array, rows, columns, width)
    tl.store(pointers, values.to(array.dtype.element_ty), mask=present)


@triton.jit
def add(array: tensor, rows: tensor, columns: tensor, width: constexpr, values: tensor) -> None:
    """Atomically, to a float32 array."""
    pointers, present = _places(array, rows, columns, width)
    tl.atomic_add(pointers, values, mask=present, sem="relaxed")


@triton.jit
def gather(vector: tensor, rows: tensor) -> tensor:
    """From an array with one value for each row."""
    return tl.load(vector + rows, mask=rows >= 0, other=0)


@triton.jit
def of_head(tokens: tensor, head: tensor, heads: constexpr) -> tensor:
    """The rows of these tokens in an array `[tokens, heads, width]`. Negative tokens give negative rows."""
    return tokens * heads + head
