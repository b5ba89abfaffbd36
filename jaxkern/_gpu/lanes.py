"""Per-thread steps, for kernels that lay their data out thread by thread.

A value here is `[128]` (one register in each thread of a warpgroup) or `[128, n]` (n registers in each). Pallas does
the elementwise arithmetic on such values. This module adds global memory accesses at per-thread addresses, bit
operations, and arithmetic on two 16-bit floats packed in a uint32 "word" (the first in the low half). Each step is one
PTX instruction or none.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from jaxkern._gpu import instructions, ptx
from jaxkern._gpu.ptx import Ref, Register

THREADS = 128
WARP = 32
WARPS = THREADS // WARP

type Index = tuple[jax.Array, jax.Array, int]
"""A ref's leading index, then a per-thread and a constant element offset into the rest of it."""


def layout(shape: tuple[int, ...]) -> Any:
    """The layout that gives row `i` of a `[128]` or `[128, n]` value to thread `i`."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.prod(shape[1:]))


def inline(
    emit: Callable[..., Any],
    args: Sequence[jax.Array | None],
    results: Sequence[tuple[DTypeLike, int]] = (),
    refs: Sequence[tuple[Ref, Any]] = (),
) -> list[jax.Array]:
    """Calls `emit` with the `refs` and each argument's registers, and makes `(dtype, registers)` of what it returns."""
    shapes = [((THREADS, registers) if registers > 1 else (THREADS,), dtype) for dtype, registers in results]
    types, given = [ptx.array_type(s, dtype, layout(s)) for s, dtype in shapes], [x for x in args if x is not None]

    def body(*values: Any) -> list[ptx.Fragments]:
        registers = map(ptx.words, values[len(refs) :])
        outputs = emit(*values[: len(refs)], *([None] if x is None else next(registers) for x in args))
        return [ptx.from_words(words, kind) for words, kind in zip(outputs or (), types, strict=True)]

    return ptx.inline(body, *refs, *((x, layout(x.shape)) for x in given), returns=types or None)


def elementwise(step: str | Callable[..., Register], dtype: DTypeLike, *args: jax.Array) -> jax.Array:
    """Applies pure PTX, or a function, to every register. `[128]` operands broadcast against `[128, n]`."""
    count = max(math.prod(x.shape[1:]) for x in args)

    def one(*inputs: Register) -> Register:
        kind = mgpu.utils.dtype_to_ir_type(jnp.dtype(dtype))
        return ptx.asm(step, inputs, [kind], pure=True)[0] if isinstance(step, str) else step(*inputs)

    emit = lambda *held: [[one(*(x[i % len(x)] for x in held)) for i in range(count)]]
    return inline(emit, args, [(dtype, count)])[0]


def full(value: ArrayLike, dtype: DTypeLike, *registers: int) -> jax.Array:
    """The same scalar in every thread."""
    shape = (THREADS, *registers)
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout(shape))


def thread_ids() -> jax.Array:
    """0 to 127."""
    return inline(lambda: [[ptx.raw(ptx.scalar(mgpu.thread_idx()) % THREADS)]], [], [(jnp.int32, 1)])[0]


def warp_and_lane() -> tuple[jax.Array, jax.Array]:
    """Each thread's warp within the warpgroup, and its lane within the warp."""
    thread = thread_ids()
    return thread >> 5, thread & WARP - 1


def columns(x: jax.Array) -> list[jax.Array]:
    """Each of a value's registers, as `[128]`."""
    return [x] if x.ndim == 1 else inline(lambda regs: [[r] for r in regs], [x], [(x.dtype, 1)] * x.shape[1])


def stack(xs: Sequence[jax.Array]) -> jax.Array:
    """The inverse of `columns`."""
    return xs[0] if len(xs) == 1 else inline(lambda *regs: [[r for (r,) in regs]], xs, [(xs[0].dtype, len(xs))])[0]


@dataclasses.dataclass(frozen=True)
class Picked:
    """`refs[which]`, for `load`, `store` and `cp_async.copy`. Only their twins need those two fields."""

    refs: Sequence[Ref]
    which: jax.Array
    shape: tuple  # Sizes that differ among the refs are traced.
    dtype: Any
    address: jax.Array


def address(refs: Sequence[Ref], which: jax.Array, *, writable: bool = False) -> jax.Array:
    """Of `refs[which]`, in two words. They are blended, since ptxas makes selections a slow chain of constant loads."""
    kind = ptx.writable() if writable else ptx.read_only()

    def emit(*lowered: Any) -> list:
        *memories, (number,) = lowered
        words, *others = (ptx.halves(ptx.global_address(memory)) for memory in memories)
        for n, other in enumerate(others, 1):
            text = f"{{ .reg .b32 m; set.eq.u32.u32 m, $3, {n}; lop3.b32 $0, $1, m, $2, 0xe2; }}"
            words = [ptx.asm(text, [*two, number], [ptx.i32()], pure=True)[0] for two in zip(other, words, strict=True)]
        return [words]

    return inline(emit, [full(which, jnp.int32)], [(jnp.uint32, 2)], [(ref, kind) for ref in refs])[0]


def access(emit: Callable[..., Any], ref: Ref, kind: Any, index: Index, args: Sequence, results: Sequence = ()) -> list:
    """`inline`, where `emit` first gets the 64-bit address and the byte offset of an index into a global `ref`."""
    size, pitch = ref.dtype.itemsize, math.prod(ref.shape[1:], start=ref.dtype.itemsize)

    def located(start: Any, pitch: Any, major: list, minor: list, *rest: list) -> Any:
        return emit(ptx.global_address(start, (major[0], pitch), (minor[0], size)), size * index[2], *rest)

    if isinstance(ref, Picked):
        from_words = lambda start, pitch, *rest: located(ptx.joined(start), pitch[0], *rest)
        return inline(from_words, [ref.address, full(pitch, jnp.int32), *index[:2], *args], results)
    return inline(lambda memory, *rest: located(memory, pitch, *rest), [*index[:2], *args], results, [(ref, kind)])


def load(ref: Ref, index: Index, nbytes: int, where: jax.Array | None = None, *, once: bool = False) -> jax.Array:
    """Each thread reads `nbytes` aligned bytes of a kernel input, as words; 0 where `where` is false.

    `once` keeps data that no one will read again out of L1.
    """
    space = "global.nc.L1::no_allocate" if once else "global.nc"
    emit = lambda address, offset, flag: [instructions.load(space, address, offset, nbytes, flag[0])]
    return access(emit, ref, ptx.read_only(), index, [where], [(jnp.uint32, max(nbytes // 4, 1))])[0]


def store(ref: Ref, index: Index, words: jax.Array, nbytes: int, where: jax.Array | None = None) -> None:
    """Each thread for which `where` holds writes the first `nbytes` of its words to a kernel output."""
    emit = lambda address, offset, words, flag: instructions.store("global", address, offset, words, flag[0], nbytes)
    access(emit, ref, ptx.writable(), index, [words, where])


def mask_or(words: jax.Array, mask: int, other: jax.Array) -> jax.Array:
    """`(words & mask) | other`. Left to itself, the compiler spends two instructions on it."""
    return elementwise(f"lop3.b32 $0, $1, {mask:#x}, $2, 0xea;", jnp.uint32, words, other)


def blend(words: jax.Array, mask: int, others: jax.Array) -> jax.Array:
    """`(words & mask) | (others & ~mask)`, in one instruction."""
    return elementwise(f"lop3.b32 $0, $1, {mask:#x}, $2, 0xe2;", jnp.uint32, words, others)


def permute(low: jax.Array | int, high: jax.Array | int, selector: jax.Array | int) -> jax.Array:
    """Picks four of two words' eight bytes: byte `i` of the result is the one that nibble `i` of `selector` names.

    A nibble with its top bit set gives eight copies of the byte's own top bit. Nibbles 4 to 7 are ignored.
    """
    arrays, numbers = [x for x in (low, high, selector) if not isinstance(x, int)], iter(range(1, 4))
    operands = [f"{x:#x}" if isinstance(x, int) else f"${next(numbers)}" for x in (low, high, selector)]
    return elementwise(f"prmt.b32 $0, {', '.join(operands)};", jnp.uint32, *arrays)


def times(words: jax.Array, factor: jax.Array) -> jax.Array:
    """The low 32 bits of a product. By a power of two, it shifts without the unit that permutes and masks."""
    return elementwise("mul.lo.u32 $0, $1, $2;", jnp.uint32, words, factor)


def pack(first: jax.Array, second: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds two float32 values to `dtype` and packs them."""
    return elementwise(f"cvt.rn.{ptx.type_name(dtype)}x2.f32 $0, $2, $1;", jnp.uint32, first, second)


def _on_halves(code: str) -> str:
    return f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; {code} }}"


def widen(words: jax.Array, half: int, dtype: DTypeLike) -> jax.Array:
    """One half of each word as float32."""
    return elementwise(_on_halves(f"cvt.f32.{ptx.type_name(dtype)} $0, h{half};"), jnp.float32, words)


def widen_fp8(words: jax.Array, half: int) -> jax.Array:
    """The two e4m3 values in one half of each word, as packed float16."""
    # Asked for the high half of a word that it knows to be zero, ptxas 13.0 converts garbage. These moves are free.
    to_low = ".reg .b32 w; mov.b32 w, {h1, h1}; mov.b32 {h0, h1}, w; " if half else ""
    return elementwise(_on_halves(f"{to_low}cvt.rn.f16x2.e4m3x2 $0, h0;"), jnp.uint32, words)


def repeat(words: jax.Array, half: int) -> jax.Array:
    """One half of each word in both halves. It is free as an operand of packed arithmetic."""
    return elementwise(_on_halves(f"mov.b32 $0, {{h{half}, h{half}}};"), jnp.uint32, words)


def subtract(a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Packed `a − b`."""
    return elementwise(f"sub.rn.{ptx.type_name(dtype)}x2 $0, $1, $2;", jnp.uint32, a, b)


def multiply(a: jax.Array, b: jax.Array, dtype: DTypeLike, plus: jax.Array | None = None) -> jax.Array:
    """Packed `a·b + plus`, rounded once."""
    if plus is None:
        return elementwise(f"mul.rn.{ptx.type_name(dtype)}x2 $0, $1, $2;", jnp.uint32, a, b)
    return elementwise(f"fma.rn.{ptx.type_name(dtype)}x2 $0, $1, $2, $3;", jnp.uint32, a, b, plus)


def multiply_subnormal(bytes_: jax.Array, b: jax.Array, plus: jax.Array) -> jax.Array:
    """Packed bfloat16 `n·2⁻¹³³·b + plus`, rounded once, where each half of `bytes_` is an integer `n` below 256."""
    return multiply(bytes_, b, jnp.bfloat16, plus)


def fused_multiply_add(a: jax.Array, b: jax.Array, plus: jax.Array) -> jax.Array:
    """`a·b + plus` in float32, rounded once. The compiler may or may not fuse the plain expression."""
    return elementwise("fma.rn.f32 $0, $1, $2, $3;", jnp.float32, a, b, plus)
