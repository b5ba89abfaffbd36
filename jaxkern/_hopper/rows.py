"""Moves rows between global memory and a warpgroup's registers, each row at an index of its own.

TMA wants boxes at aligned offsets and cannot leave rows out. These take any rows and skip the negative ones, at
the price of a few bytes a thread and instruction: they are for a kernel's first and last steps, not for its loop.
There are 64 rows. A matrix is in the wgmma layout, and the indices and a vector are in `ROW`.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxkern._hopper import ptx
from jaxkern._hopper.ptx import Fragments, Ref

MATRIX = plgpu.Layout.WGMMA
ROW = plgpu.Layout.WGMMA.reduce(1)


def gather(ref: Ref, rows: jax.Array) -> jax.Array:
    """`ref[rows]`, with zeros where `rows` is negative. `ref` is a matrix, or a vector of 32-bit values."""
    result = plgpu.ShapeDtypeStruct((64, *ref.shape[1:]), ref.dtype, MATRIX if len(ref.shape) == 2 else ROW)

    def body(ref: Any, rows: Fragments) -> Fragments:
        zero, signed = mgpu.c(0, ref.type.element_type), mgpu.utils.is_signed(result.dtype)
        values = mgpu.FragmentedArray.splat(zero, result.shape, result.layout.to_mgpu(), is_signed=signed)
        kind = values.registers.flat[0].type
        width = mgpu.utils.bitwidth(kind) // 32
        for places, row, address, stride in _halves(ref, rows, values):
            count = width * len(places)
            lines = [f"mov.b32 ${n}, 0;" for n in range(count)] + [
                f"@p ld.global{_type(width)} {ptx.operands(n * width, width)}, [${count + 1} + {n * stride}];"
                for n in range(len(places))
            ]
            text = "\n".join([f"{{ .reg .pred p; setp.ge.s32 p, ${count}, 0;", *lines, "}"])
            words = ptx.asm(text, [row, address], [ptx.f32()] * count)
            for n, place in enumerate(places):
                packed = vector.from_elements(ir.VectorType.get((width,), ptx.f32()), words[n * width :][:width])
                values.registers.flat[place] = llvm.bitcast(kind, packed)
        return values

    return ptx.inline(body, (ref, ptx.read_only()), (rows, ROW), returns=result)


def scatter(ref: Ref, rows: jax.Array, values: jax.Array, *, add: bool = False) -> None:
    """`ref[rows] = values` where `rows` is not negative; with `add`, an atomic `+=` in float32."""
    assert values.dtype == ref.dtype and (not add or (values.ndim == 2 and values.dtype == jnp.float32))

    def body(ref: Any, rows: Fragments, values: Fragments) -> None:
        width = mgpu.utils.bitwidth(values.registers.flat[0].type) // 32
        for places, row, address, stride in _halves(ref, rows, values):
            packed = [llvm.bitcast(ir.VectorType.get((width,), ptx.f32()), values.registers.flat[n]) for n in places]
            words = [vector.extract(register, [], [n]) for register in packed for n in range(width)]
            store = f"{'red.global.add' if add else 'st.global'}{_type(width)}"
            lines = [f"{store} [$1 + {n * stride}], {ptx.operands(2 + n * width, width)};" for n in range(len(places))]
            text = "\n".join(["{ .reg .pred p; setp.lt.s32 p, $0, 0; @p bra SKIP;", *lines, "SKIP: }"])
            ptx.asm(text, [row, address, *words])

    ptx.inline(body, (ref, plgpu.RefType()), (rows, ROW), (values, MATRIX if values.ndim == 2 else ROW))


def _type(width: int) -> str:
    return ".v2.f32" if width == 2 else ".f32"


def _halves(ref: Any, rows: Fragments, like: Fragments) -> Iterator[tuple[list[int], Any, Any, int]]:
    """For each of a thread's two rows: its registers in `like`, its index, its address, and the bytes between them."""
    i64, size = ir.IntegerType.get_signless(64), mgpu.utils.bytewidth(ref.type.element_type)
    pitch = mgpu.c(ref.type.get_strides_and_offset()[0][0] * size, i64)
    # Four lanes share each 8 columns of a row, and the registers alternate between the two rows.
    start = ptx.global_address(ref, (ptx.warp_and_lane()[1] & 3) * (2 * size if len(like.shape) == 2 else 0))
    for half, register in enumerate(rows.registers.flat):
        row = llvm.bitcast(ptx.i32(), register)
        address = arith.addi(start, arith.muli(arith.extui(i64, row), pitch))
        yield np.arange(half, like.registers.size, 2).tolist(), row, address, 8 * size
