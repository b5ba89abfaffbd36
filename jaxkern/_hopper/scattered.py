"""Moves 64 scattered rows, 16 bytes a thread and instruction: fast enough for a kernel's loop, unlike `rows`.

Indices are in the `ROW` layout, so each four lanes look after two rows. Negative ones read zeros and write nothing.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from jaxkern._hopper import ptx
from jaxkern._hopper.async_mma import SWIZZLED
from jaxkern._hopper.ptx import Fragments, Ref
from jaxkern._hopper.rows import MATRIX, ROW, scatter


def numbers(first: Any = 0) -> jax.Array:
    """`first + arange(64)`, as indices."""
    return first + plgpu.broadcasted_iota(jnp.int32, (64,), 0, layout=ROW)


def _addresses(ref: Any, rows: Fragments, offset: Fragments) -> list[tuple[Any, Any]]:
    """Each of a thread's two indices, and the address `offset` bytes into that row, or into row 0."""
    i64 = ir.IntegerType.get_signless(64)
    pitch = mgpu.c(ref.type.get_strides_and_offset()[0][0] * mgpu.utils.bytewidth(ref.type.element_type), i64)
    start, indices = ptx.global_address(ref, offset), [llvm.bitcast(ptx.i32(), x) for x in rows.registers.flat]
    clipped = [arith.extui(i64, arith.maxsi(row, mgpu.c(0, ptx.i32()))) for row in indices]
    return [(row, arith.addi(start, arith.muli(wide, pitch))) for row, wide in zip(indices, clipped, strict=True)]


def _copy(size: int, copies: list[tuple[int, int]]) -> str:
    """PTX that copies `size` bytes from `$2 + source` to `$1 + target`, or zeros if `$0` is negative."""
    level = "cg" if size == 16 else "ca"
    lines = [f"cp.async.{level}.shared.global [$1 + {to}], [$2 + {source}], {size}, p;" for to, source in copies]
    return "\n".join(["{ .reg .pred p; setp.lt.s32 p, $0, 0;", *lines, "}"])


def fetch(ref: Ref, rows: jax.Array, tile_ref: Ref) -> None:
    """Starts `tile_ref[...] = ref[rows]`, for a 16-bit matrix and a `SWIZZLED` tile."""

    def body(ref: Any, rows: Fragments, tile: Any) -> None:
        warp, lane = ptx.warp_and_lane()
        down, across = (2 * stride for stride in tile.type.get_strides_and_offset()[0][:2])
        line, text = lane >> 2, _copy(16, [(n * across, n * 128) for n in range(tile_ref.shape[1] // 64)])
        for side in (0, 4):  # Neighbouring rows take opposite halves of their 128 bytes, and so other banks.
            piece = (lane & 7) ^ side
            target = ptx.shared_address(tile) + warp * (2 * down) + line * 128 + (piece ^ line) * 16
            for half, (row, address) in enumerate(_addresses(ref, rows, piece * 16)):
                ptx.asm(text, [row, ptx.raw(target + half * down), address])

    ptx.inline(body, (ref, ptx.read_only()), (rows, ROW), (tile_ref, plgpu.RefType(SWIZZLED)))


def fetch_values(ref: Ref, rows: jax.Array, vector_ref: Ref) -> None:
    """`fetch` for a vector of 32-bit values."""

    def body(ref: Any, rows: Fragments, vector: Any) -> None:
        warp, lane = ptx.warp_and_lane()
        target = ptx.shared_address(vector) + warp * 64 + (lane & 28)
        for half, (row, address) in enumerate(_addresses(ref, rows, lane & 0)):
            text = f"{{ .reg .pred q; setp.ne.u32 q, $3, 0; @q bra SKIP; {_copy(4, [(32 * half, 0)])} SKIP: }}"
            ptx.asm(text, [row, ptx.raw(target), address, ptx.raw(lane & 3)])

    ptx.inline(body, (ref, ptx.read_only()), (rows, ROW), (vector_ref, plgpu.RefType()))


def _instruction(text: str) -> None:
    def body() -> None:
        ptx.asm(text, [])

    ptx.inline(body)


def commit() -> None:
    """Closes a group of fetches."""
    _instruction("cp.async.commit_group;")


def wait(later: int = 0) -> None:
    """Waits for all groups but the last `later`, and shows their rows to the warpgroup and its tensor cores."""
    _instruction(f"cp.async.wait_group {later};")
    plgpu.commit_smem()


def _transpose_in_quads(words: list[Any], lane: Fragments) -> list[Any]:
    """Lane `i` of each four gets the `i`th of each one's four words."""
    words = list(words)
    for bit in (1, 2):
        upper = ((lane & bit) != 0).registers.item()
        for low in (n for n in range(4) if not n & bit):
            a, b = words[low], words[low | bit]
            (other,) = ptx.asm(f"shfl.sync.bfly.b32 $0, $1, {bit}, 31, -1;", [arith.select(upper, a, b)], [ptx.i32()])
            words[low], words[low | bit] = arith.select(upper, other, a), arith.select(upper, b, other)
    return words


def store(ref: Ref, rows: jax.Array, values: jax.Array) -> None:
    """`ref[rows] = values`, rounded to the matrix's 16 bits."""

    def body(ref: Any, rows: Fragments, values: Fragments) -> None:
        lane = ptx.warp_and_lane()[1]
        for half, (row, address) in enumerate(_addresses(ref, rows, (lane & 3) * 16)):
            words = ptx.words(values)[half::2]
            for n in range(0, len(words), 4):
                write = f"@p st.global.v4.b32 [$1 + {16 * n}], {ptx.operands(2, 4)};"
                text = f"{{ .reg .pred p; setp.ge.s32 p, $0, 0; {write} }}"
                ptx.asm(text, [row, address, *_transpose_in_quads(words[n : n + 4], lane)])

    ptx.inline(body, (ref, plgpu.RefType()), (rows, ROW), (values.astype(ref.dtype), MATRIX))


def add(ref: Ref, rows: jax.Array, values: jax.Array) -> None:
    """An atomic `ref[rows] += values`, in float32."""
    scatter(ref, rows, values, add=True)


def add_tile(tile_ref: Ref, target: Ref) -> None:
    """Starts an atomic `target += tile_ref` by TMA. `plgpu.wait_smem_to_gmem` waits for it."""
    plgpu.copy_smem_to_gmem(tile_ref, target, reduction_op="add")
