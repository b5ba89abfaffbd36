"""Moves 64 rows of a global array, each at an index of its own. A negative index reads zeros and writes nothing.

TMA wants boxes at aligned offsets and cannot leave rows out. `gather` and `scatter` move a few bytes a thread and
instruction, which suits a kernel's first and last steps. `fetch` and `store` move 16, which is enough for its loop.
Values are `fragments`, and so are the indices: each four lanes look after two rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir.dialects import arith, llvm

from jaxkern._gpu import instructions, ptx, smem
from jaxkern._gpu.fragments import MATRIX, ROW, ROWS
from jaxkern._gpu.ptx import Fragments, Ref, Register


def _halves(ref: Any, rows: Fragments, offset: Fragments, *, clip: bool = False) -> list[tuple[Register, Register]]:
    """For each of a thread's two rows: whether it exists, and the address `offset` bytes into it.

    With `clip`, one that does not exist gets an address in row 0.
    """
    zero, pitch, halves = mgpu.c(0, ptx.i32()), ptx.strides(ref)[0], []
    for row in ptx.words(rows):
        address = ptx.global_address(ref, (ptx.raw(offset), 1), (arith.maxsi(row, zero) if clip else row, pitch))
        halves.append((ptx.raw(ptx.scalar(row, signed=True) >= 0), address))
    return halves


def _before(exists: Register, piece: Fragments, columns: int, most: int) -> Register:
    """`exists`, for a thread whose `piece` of 8 lies among the first `columns` of `most`."""
    return exists if columns >= most else arith.andi(exists, ptx.raw(piece < columns // 8))


def _bytes_held(ref: Ref) -> int:
    """How many adjacent bytes of a row each thread holds. Four threads share each 8 columns."""
    return ref.dtype.itemsize * (2 if len(ref.shape) == 2 else 1)


def gather(ref: Ref, rows: jax.Array) -> jax.Array:
    """`ref[rows]`. `ref` is a matrix, or a vector of 32-bit values."""
    matrix, size = len(ref.shape) == 2, _bytes_held(ref)
    result, groups = ptx.array_type((ROWS, *ref.shape[1:]), ref.dtype, MATRIX if matrix else ROW), ref.shape[-1] // 8

    def body(memory: Any, rows: Fragments) -> Fragments:
        kind = ptx.f32() if result.dtype == jnp.float32 else None
        offsets = [4 * size * n for n in range(groups if matrix else 1)]
        halves = _halves(memory, rows, (ptx.warp_and_lane()[1] & 3) * (size * matrix))
        loads = [[instructions.load("global", at, n, size, exists, kind) for n in offsets] for exists, at in halves]
        return ptx.from_words([word for upper, lower in zip(*loads, strict=True) for word in upper + lower], result)

    return ptx.inline(body, (ref, ptx.read_only()), (rows, ROW), returns=result)


def scatter(ref: Ref, rows: jax.Array, values: jax.Array, *, add: bool = False) -> None:
    """`ref[rows] = values`; with `add`, an atomic `+=` in float32."""
    assert values.dtype == ref.dtype and (not add or (values.ndim == 2 and values.dtype == jnp.float32))
    matrix, size = values.ndim == 2, _bytes_held(ref)
    width = size // 4
    write = f"{'red.global.add' if add else 'st.global'}{'.v2' * (width == 2)}.f32"

    def body(memory: Any, rows: Fragments, values: Fragments) -> None:
        words = [llvm.bitcast(ptx.f32(), word) for word in ptx.words(values)]
        for half, (exists, at) in enumerate(_halves(memory, rows, (ptx.warp_and_lane()[1] & 3) * (size * matrix))):
            own = [word for n, word in enumerate(words) if n // width % 2 == half]
            lines = [f"{write} [$1 + {16 * n}], {ptx.operands(2 + n, width)};" for n in range(0, len(own), width)]
            ptx.asm("\n".join(["{ @!$0 bra SKIP;", *lines, "SKIP: }"]), [exists, at, *own])  # One branch for all.

    ptx.inline(body, (ref, ptx.writable()), (rows, ROW), (values, MATRIX if matrix else ROW))


def fetch(ref: Ref, rows: jax.Array, target: Ref) -> None:
    """Starts `target[...] = ref[rows]` by `cp_async`: 16-bit rows to an `smem.tiled` matrix, or 32-bit values.

    Rows of any multiple of 8 columns may be narrower than the target. Zeros fill them up to a multiple of 64.
    """

    def matrix(memory: Any, rows: Fragments, tile: Any) -> None:
        (warp, lane), (down, across) = ptx.warp_and_lane(), ptx.strides(tile)[:2]
        line = lane >> 2
        for side in (0, 4):  # Neighbouring rows take opposite halves of their 128 bytes, and so other banks.
            piece = (lane & 7) ^ side
            first = ptx.shared_address(tile) + warp * (2 * down) + line * 128 + (piece ^ line) * 16
            for half, (exists, at) in enumerate(_halves(memory, rows, piece * 16, clip=True)):
                for n, column in enumerate(range(0, ref.shape[1], 64)):
                    to, inside = (
                        (ptx.raw(first + half * down), n * across),
                        _before(exists, piece, ref.shape[1] - column, 64),
                    )
                    instructions.copy_async(to, (at, n * 128), 16, inside, fill=True, l1=False)

    def vector(memory: Any, rows: Fragments, values: Any) -> None:
        warp, lane = ptx.warp_and_lane()
        first, halves = ptx.shared_address(values) + warp * 64 + (lane & 28), _halves(memory, rows, lane & 0, clip=True)
        with mgpu.when(ptx.raw(lane & 3 == 0)):
            for half, (exists, at) in enumerate(halves):
                instructions.copy_async((ptx.raw(first), 32 * half), (at, 0), 4, exists, fill=True, l1=True)

    body, transforms = (matrix, smem.TILED) if len(ref.shape) == 2 else (vector, ())
    ptx.inline(body, (ref, ptx.read_only()), (rows, ROW), (target, ptx.writable(*transforms)))


def _transpose_in_quads(words: list[Register], lane: Fragments) -> list[Register]:
    """Lane `i` of each four gets the `i`th of each one's four words."""
    for bit in (1, 2):
        upper = ptx.raw((lane & bit) != 0)
        for low in (n for n in range(4) if not n & bit):
            a, b = words[low], words[low | bit]
            other = instructions.shuffle("bfly", arith.select(upper, a, b), bit)
            words[low], words[low | bit] = arith.select(upper, other, a), arith.select(upper, b, other)
    return words


def store(ref: Ref, rows: jax.Array, values: jax.Array) -> None:
    """`ref[rows] = values`, rounded to the matrix's 16 bits. `values` has `columns_for` its columns."""

    def body(memory: Any, rows: Fragments, values: Fragments) -> None:
        lane = ptx.warp_and_lane()[1]
        for half, (exists, at) in enumerate(_halves(memory, rows, (lane & 3) * 16, clip=True)):
            words = ptx.words(values)[half::2]
            for n in range(0, len(words), 4):
                inside = _before(exists, lane & 3, ref.shape[1] - 8 * n, 32)
                instructions.store("global", at, 16 * n, _transpose_in_quads(words[n : n + 4], lane), inside)

    ptx.inline(body, (ref, ptx.writable()), (rows, ROW), (values.astype(ref.dtype), MATRIX))
