"""The PTX instructions that several primitives are built from, each written once. They work on raw registers.

A memory access is at `address + offset` bytes, and only in the threads where the predicate `where` holds.
"""

from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from jaxkern._gpu import ptx
from jaxkern._gpu.ptx import Register


def _vector(nbytes: int) -> tuple[int, str]:
    """How many registers hold these bytes, and the type of an access to them."""
    return max(nbytes // 4, 1), f"v{nbytes // 4}.b32" if nbytes > 4 else f"b{8 * nbytes}"


def load(
    space: str, address: Register, offset: int, nbytes: int, where: Register = None, kind: Any = None
) -> list[Register]:
    """Words, or registers of the type `kind`. They are zero where nothing is read."""
    count, suffix = _vector(nbytes)
    text, inputs = f"ld.{space}.{suffix} {ptx.operands(0, count)}, [${count} + {offset}];", [address]
    if where is not None:
        text, inputs = "".join(f"mov.b32 ${n}, 0; " for n in range(count)) + f"@${count + 1} {text}", [address, where]
    return ptx.asm(text, inputs, [kind or ptx.i32()] * count)


def store(
    space: str, address: Register, offset: int, words: Sequence[Register], where: Register = None, nbytes: int = 0
) -> None:
    """All of `words`, or their first `nbytes`."""
    count, suffix = _vector(nbytes or 4 * len(words))
    text, inputs = f"st.{space}.{suffix} [$0 + {offset}], {ptx.operands(1, count)};", [address, *words[:count]]
    ptx.asm(text, inputs) if where is None else ptx.asm(f"@${count + 1} {text}", [*inputs, where])


def copy_async(
    target: tuple[Register, int], source: tuple[Register, int], nbytes: int, where: Register, *, fill: bool, l1: bool
) -> None:
    """`cp.async` of 4 or 16 bytes. With `fill`, threads that read nothing write zeros. 16 bytes can bypass L1."""
    copy = f"cp.async.{'ca' if l1 or nbytes < 16 else 'cg'}.shared.global [$0 + {target[1]}], [$1 + {source[1]}]"
    text = f"{{ .reg .pred p; not.pred p, $2; {copy}, {nbytes}, p; }}" if fill else f"@$2 {copy}, {nbytes};"
    ptx.asm(text, [target[0], source[0], where])


def load_matrices(address: Register, offset: int = 0, *, transposed: bool = False) -> list[Register]:
    """Four 8 × 8 matrices of 16-bit values. Lane `8m + r` gives the address of row `r` of matrix `m`."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {ptx.operands(0, 4)}, [$4 + {offset}];"
    return ptx.asm(text, [address], [ptx.i32()] * 4)


def store_matrices(address: Register, words: Sequence[Register], *, transposed: bool = False) -> None:
    """The inverse of `load_matrices`."""
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {ptx.operands(1, 4)};"
    ptx.asm(text, [address, *words])


def mma(sums: Sequence[Register], a: Sequence[Register], b: Sequence[Register], dtype: DTypeLike) -> list[Register]:
    """A warp's `sums + a @ b`, for a `[16, 16]` in four words and a `[16, 8]` in two."""
    kind = ptx.type_name(dtype)
    operands = ", ".join(ptx.operands(*run) for run in ((0, 4), (4, 4), (8, 2), (10, 4)))
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {operands};"
    return ptx.asm(text, [*a, *b, *sums], [ptx.f32()] * 4)


def shuffle(mode: str, value: Register, lane: Register | int, width: int = 32) -> Register:
    """The value in lane `lane` ("idx") or in this lane xor `lane` ("bfly"), counted within groups of `width`."""
    source, inputs = (lane, [value]) if isinstance(lane, int) else ("$2", [value, lane])
    return ptx.asm(f"shfl.sync.{mode}.b32 $0, $1, {source}, {(32 - width) << 8 | 31}, -1;", inputs, [value.type])[0]
