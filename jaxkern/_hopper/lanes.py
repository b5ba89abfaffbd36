"""Per-thread steps, for kernels that lay their data out thread by thread.

A value here is `[128]` (one register in each thread of a warpgroup) or `[128, n]` (n registers in
each). Pallas does the elementwise arithmetic on such values; this module adds what it lacks: memory
accesses at per-thread addresses, arithmetic on two 16-bit floats packed in a uint32 "word" (the
first in the low half), and the warp-level matrix product. Each step is one PTX instruction or none.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from jaxkern._hopper import ptx

THREADS = 128
WARP = 32
WARPS = THREADS // WARP

type Index = tuple[jax.Array, jax.Array, int]
"""A ref's leading index, then a per-thread and a constant element offset into the rest of it."""

_PTX_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def layout(shape: tuple[int, ...]) -> Any:
    """The layout that gives row `i` of a `[128]` or `[128, n]` value to thread `i`."""
    return plgpu.Layout.WG_STRIDED(shape, vec_size=math.prod(shape[1:]))


def full(value: ArrayLike, dtype: DTypeLike, *registers: int) -> jax.Array:
    """The same scalar in every thread."""
    shape = (THREADS, *registers)
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout(shape))


def thread_ids() -> jax.Array:
    """0 to 127."""
    return _inline(lambda: [[arith.remui(mgpu.thread_idx(), _int(THREADS))]], [], [(jnp.int32, 1)])[0]


def warp_and_lane() -> tuple[jax.Array, jax.Array]:
    """Each thread's warp within the warpgroup, and its lane within the warp."""
    thread = thread_ids()
    return thread >> 5, thread & WARP - 1


def columns(x: jax.Array) -> list[jax.Array]:
    """Each of a value's registers, as `[128]`."""
    return [x] if x.ndim == 1 else _inline(lambda regs: [[r] for r in regs], [x], [(x.dtype, 1)] * x.shape[1])


def stack(xs: Sequence[jax.Array]) -> jax.Array:
    """The inverse of `columns`."""
    return xs[0] if len(xs) == 1 else _inline(lambda *regs: [[r for (r,) in regs]], xs, [(xs[0].dtype, len(xs))])[0]


def load(ref: Any, index: Index, nbytes: int, where: jax.Array | None = None, *, once: bool = False) -> jax.Array:
    """Each thread reads `nbytes` aligned bytes of a kernel input, as words; 0 where `where` is false.

    `once` keeps data that no one will read again out of L1.
    """
    count = max(nbytes // 4, 1)
    kind = f"v{count}.u32" if count > 1 else f"u{8 * nbytes}"
    code = f"ld.global.nc{'.L1::no_allocate' if once else ''}.{kind} {_operands(0, count)}, {_at(count, ref, index)};"
    if where is not None:
        code = " ".join(f"mov.b32 ${i}, 0;" for i in range(count)) + _predicated(code, count + 1)

    def emit(memory: ir.Value, major: list[ir.Value], minor: list[ir.Value], *flag: list[ir.Value]) -> Any:
        operands = [_address(memory, major[0], minor[0]), *(f for (f,) in flag)]
        return [_asm(code, operands, [jnp.uint32] * count, early_clobber=bool(flag), volatile=True)]

    return _inline(emit, [*index[:2], *_flag(where)], [(jnp.uint32, count)], ref, ptx.read_only())[0]


def store(ref: Any, index: Index, words: jax.Array, nbytes: int, where: jax.Array | None = None) -> None:
    """Each thread for which `where` holds writes the first `nbytes` of its words to a kernel output."""
    count = max(nbytes // 4, 1)
    kind = f"v{count}.u32" if count > 1 else f"u{8 * nbytes}"
    code = f"st.global.{kind} {_at(count, ref, index)}, {_operands(0, count)};"
    if where is not None:
        code = _predicated(code, count + 1)

    def emit(memory: ir.Value, regs: list[ir.Value], major: Any, minor: Any, *flag: list[ir.Value]) -> Any:
        address = _address(memory, major[0], minor[0])
        return _asm(code, [*regs, address, *(f for (f,) in flag)], [], volatile=True)

    _inline(emit, [words, *index[:2], *_flag(where)], [], ref, plgpu.RefType())


def mask_or(words: jax.Array, mask: int, other: jax.Array) -> jax.Array:
    """`(words & mask) | other`. Left to itself, the compiler spends two instructions on it."""
    return _elementwise(f"lop3.b32 $0, $1, {mask:#x}, $2, 0xea;", jnp.uint32, words, other)


def pack(first: jax.Array, second: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Rounds two float32 values to `dtype` and packs them."""
    return _elementwise(f"cvt.rn.{_ptx_type(dtype)}x2.f32 $0, $2, $1;", jnp.uint32, first, second)


def widen(words: jax.Array, half: int, dtype: DTypeLike) -> jax.Array:
    """One half of each word as float32."""
    return _elementwise(_on_halves(f"cvt.f32.{_ptx_type(dtype)} $0, h{half};"), jnp.float32, words)


def widen_fp8(words: jax.Array, half: int) -> jax.Array:
    """The two e4m3 values in one half of each word, as packed float16."""
    # Asked for the high half of a word that it knows to be zero, ptxas 13.0 converts garbage. These moves are free.
    to_low = ".reg .b32 w; mov.b32 w, {h1, h1}; mov.b32 {h0, h1}, w; " if half else ""
    return _elementwise(_on_halves(f"{to_low}cvt.rn.f16x2.e4m3x2 $0, h0;"), jnp.uint32, words)


def repeat(words: jax.Array, half: int) -> jax.Array:
    """One half of each word in both halves. It is free as an operand of packed arithmetic."""
    return _elementwise(_on_halves(f"mov.b32 $0, {{h{half}, h{half}}};"), jnp.uint32, words)


def subtract(a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Packed `a − b`."""
    return _elementwise(f"sub.rn.{_ptx_type(dtype)}x2 $0, $1, $2;", jnp.uint32, a, b)


def multiply(a: jax.Array, b: jax.Array, dtype: DTypeLike, plus: jax.Array | None = None) -> jax.Array:
    """Packed `a·b + plus`, rounded once."""
    if plus is None:
        return _elementwise(f"mul.rn.{_ptx_type(dtype)}x2 $0, $1, $2;", jnp.uint32, a, b)
    return _elementwise(f"fma.rn.{_ptx_type(dtype)}x2 $0, $1, $2, $3;", jnp.uint32, a, b, plus)


def exchange(x: jax.Array, distance: int) -> jax.Array:
    """The value that thread `i ^ distance` of the same warp holds."""
    return _elementwise(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;", x.dtype, x, volatile=True)


def from_quad(x: jax.Array, member: int) -> jax.Array:
    """The value that thread `i - i % 4 + member` holds."""
    return _elementwise(f"shfl.sync.idx.b32 $0, $1, {member}, 0x1c1f, 0xffffffff;", x.dtype, x, volatile=True)


def from_pair(x: jax.Array, member: int) -> jax.Array:
    """The value that thread `i - i % 2 + member` holds."""
    return _elementwise(f"shfl.sync.idx.b32 $0, $1, {member}, 0x1e1f, 0xffffffff;", x.dtype, x, volatile=True)


def mma(acc: jax.Array, top: jax.Array, bottom: jax.Array, x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`acc + W·Xᵀ` in each warp on its own, for W `[16, 32]` and X `[8, 32]`. All are `[128, 4]`.

    Thread `4g + t` of the warp holds columns `8t` to `8t + 7` of W's row `g` (`top`), of its row
    `g + 8` (`bottom`) and of X's row `g`. Its `acc` is rows `g`, `g + 8` by columns `2t`, `2t + 1`.
    """
    kind = _ptx_type(dtype)
    code = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        f"{_operands(0, 4)}, {_operands(4, 4)}, {_operands(8, 2)}, {_operands(10, 4)};"
    )

    def emit(c: list[ir.Value], a0: list[ir.Value], a1: list[ir.Value], b: list[ir.Value]) -> Any:
        # The instruction numbers the columns differently, but alike in both operands, so the sum is the same.
        for i in (0, 2):
            operands = [a0[i], a1[i], a0[i + 1], a1[i + 1], b[i], b[i + 1], *c]
            c = _asm(code, operands, [jnp.float32] * 4, volatile=True)
        return [c]

    return _inline(emit, [acc, top, bottom, x], [(jnp.float32, 4)])[0]


def _elementwise(code: str, dtype: DTypeLike, *args: jax.Array, volatile: bool = False) -> jax.Array:
    """Applies one instruction to every register; `[128]` operands broadcast against `[128, n]`."""
    count = max(math.prod(a.shape[1:]) for a in args)

    def emit(*regs: list[ir.Value]) -> Any:
        return [[_asm(code, [r[i % len(r)] for r in regs], [dtype], volatile=volatile)[0] for i in range(count)]]

    return _inline(emit, args, [(dtype, count)])[0]


def _inline(
    emit: Callable[..., list[list[ir.Value]]],
    args: Sequence[jax.Array],
    results: Sequence[tuple[DTypeLike, int]],
    ref: Any = None,
    ref_type: Any = None,
) -> list[jax.Array]:
    """Calls `emit` with `ref`, if any, and each argument's registers; `results` are (dtype, registers)."""
    shapes = [(THREADS, count) if count > 1 else (THREADS,) for _, count in results]
    types = [
        plgpu.ShapeDtypeStruct(s, jnp.dtype(d), layout=layout(s)) for s, (d, _) in zip(shapes, results, strict=True)
    ]
    refs, ref_types = ([], []) if ref is None else ([ref], [ref_type])

    @plgpu.inline_mgpu(arg_types=[*ref_types, *(layout(a.shape) for a in args)], return_type=types or None)
    def run(_: Any, *values: Any) -> Any:
        outputs = emit(*values[: len(refs)], *map(_registers, values[len(refs) :]))
        return [_array(regs, kind) for regs, kind in zip(outputs, types, strict=True)] or None

    return run(*refs, *args)


def _registers(array: Any) -> list[ir.Value]:
    (held,) = array.registers.flat
    return [vector.extract(held, [], [i]) for i in range(array.layout.vec_size)]


def _array(regs: list[ir.Value], kind: Any) -> Any:
    held = np.empty(1, object)
    held[0] = vector.from_elements(ir.VectorType.get((len(regs),), regs[0].type), regs)
    signed = mgpu.utils.is_signed(kind.dtype)
    return mgpu.FragmentedArray(_registers=held, _layout=kind.layout.to_mgpu(), _is_signed=signed)


def _asm(
    code: str,
    operands: Sequence[ir.Value],
    dtypes: Sequence[DTypeLike],
    *,
    early_clobber: bool = False,
    volatile: bool = False,
) -> list[ir.Value]:
    types = [mgpu.utils.dtype_to_ir_type(jnp.dtype(d)) for d in dtypes]
    letters = {"f32": "f", "i32": "r", "i64": "l"}
    outputs = [("=&" if early_clobber else "=") + letters[str(t)] for t in types]
    constraints = ",".join(outputs + [letters[str(o.type)] for o in operands])
    call: Any = functools.partial(llvm.inline_asm, has_side_effects=volatile)
    if not types:
        call(ir.Type.parse("!llvm.void"), operands, code, constraints)
        return []
    if len(types) == 1:
        return [call(types[0], operands, code, constraints)]
    result = call(llvm.StructType.get_literal(types), operands, code, constraints)
    return [llvm.extractvalue(t, result, [i]) for i, t in enumerate(types)]


def _address(memory: ir.Value, major: ir.Value, minor: ir.Value) -> ir.Value:
    """In 64 bits, so that a ref may hold any number of elements."""
    kind, i64 = ir.MemRefType(memory.type), ir.IntegerType.get_signless(64)
    size = mgpu.utils.bytewidth(kind.element_type)
    address = llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memory))
    for value, stride in ((major, math.prod(kind.shape[1:])), (minor, 1)):
        address = arith.addi(address, arith.muli(arith.extui(i64, value), _int(stride * size, 64)))
    return address


def _at(operand: int, ref: Any, index: Index) -> str:
    return f"[${operand}+{index[2] * ref.dtype.itemsize}]"


def _int(value: int, bits: int = 32) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(bits))


def _flag(where: jax.Array | None) -> list[jax.Array]:
    return [] if where is None else [where.astype(jnp.int32)]


def _predicated(code: str, flag: int) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, ${flag}, 0; @p {code} }}"


def _on_halves(code: str) -> str:
    return f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; {code} }}"


def _operands(first: int, count: int) -> str:
    return ptx.operands(first, count) if count > 1 else f"${first}"


def _ptx_type(dtype: DTypeLike) -> str:
    return _PTX_TYPES[jnp.dtype(dtype).name]
