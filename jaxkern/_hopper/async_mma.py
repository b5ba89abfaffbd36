"""Tensor-core products of 64 rows and any width, which run while their warpgroup does something else.

    scores = async_mma.start(q, k, transpose_b=True)
    out = async_mma.start(p, v, onto=out)
    scores = async_mma.finish(scores, later=1)    # `out` is still running

Products finish in the order in which they start. One must finish within the loop step that started it, and its
operands must stay as they are until then. Tiles in shared memory have Pallas's own `SWIZZLED` layout.

The descriptors are built in 32 bits beside each instruction. Pallas builds them in 64, and the compiler then keeps
those of a constant operand in registers for the whole loop, which spills.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._hopper import ptx
from jaxkern._hopper.ptx import Fragments, Ref

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]


class Running(NamedTuple):
    """A product's registers, which mean nothing before `finish`."""

    registers: Any


def _describe(name: str, operand: int, tile: Any, step: int, *, along_rows: bool) -> str:
    """PTX that sets `name` to the descriptor of the `step`th 16 columns of a tile, or 16 rows."""
    down, across = (stride // 8 for stride in tile.type.get_strides_and_offset()[0][:2])  # In units of 16 bytes.
    offset = 2 * step * down + (across << 16) if along_rows else step // 4 * across + step % 4 * 2
    return f"add.u32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {1 << 30 | down}}};"  # Bit 30: the swizzle.


def _address(tile: Any) -> Any:
    return ptx.raw((ptx.shared_address(tile) & 0x3FFFF) >> 4)


def start(
    a: jax.Array | Ref,
    b: Ref,
    onto: jax.Array | Running | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Running:
    """Starts `onto + a @ b`. `b` is a tile of shared memory; `a` is one too, or is in registers."""
    (rows, depth), width = a.shape[:: -1 if transpose_a else 1], b.shape[0 if transpose_b else 1]
    assert rows == 64 and depth == b.shape[1 if transpose_b else 0] and a.dtype == b.dtype
    in_memory, count, kind = hasattr(a, "transforms"), width // 2, "bf16" if b.dtype == jnp.bfloat16 else "f16"
    result = plgpu.ShapeDtypeStruct((rows, width), jnp.dtype(jnp.float32), plgpu.Layout.WGMMA)

    def body(a: Any, b: Any, onto: Fragments = None) -> Fragments:
        initial = [] if onto is None else ptx.words(onto)
        left = [_address(a)] if in_memory else ptx.words(a)
        first = count + len(initial)
        lines = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for step in range(depth // 16):
            lines.append(_describe("b", first + len(left), b, step, along_rows=not transpose_b))
            if in_memory:
                lines.append(_describe("a", first, a, step, along_rows=transpose_a))
            source, flags = ("a", f", {int(transpose_a)}") if in_memory else (ptx.operands(first + 4 * step, 4), "")
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {ptx.operands(0, count)}, {source}, b,"
                f" {int(bool(initial or step))}, 1, 1{flags}, {int(not transpose_b)};"
            )
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        words = ptx.asm(text, [*initial, *left, _address(b)], [ptx.f32()] * count, in_place=len(initial))
        return ptx.from_words(words, result)

    tile = ptx.read_only(*SWIZZLED)
    initial = [] if onto is None else [(onto.registers if isinstance(onto, Running) else onto, result.layout)]
    return Running(ptx.inline(body, (a, tile if in_memory else result.layout), (b, tile), *initial, returns=result))


def wait(product: Running, later: int = 0) -> None:
    """Waits for `product`, but not for the `later` products started after it. Its operands are then free."""
    plgpu.wgmma_wait(later)


def finish(product: Running, later: int = 0) -> jax.Array:
    """`wait`, and the product's value."""
    wait(product, later)
    return jax.lax.optimization_barrier(product.registers)  # Keeps every use behind the wait.
