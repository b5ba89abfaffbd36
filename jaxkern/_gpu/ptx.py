"""The plumbing for primitives written in PTX: inline assembly, thread indices, addresses and raw registers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

type Ref = Any  # A Pallas reference, or a view of one.
type Fragments = Any  # An `mgpu.FragmentedArray`: an array as each thread's registers hold it.
type Register = Any  # An MLIR value of one, 32 or 64 bits.

SCALAR = plgpu.Layout.WG_SPLAT(())
# Every instruction that a warp has to execute together has this in its name.
_COLLECTIVE = re.compile(r"\.sync\b")
_CONSTRAINTS = {"i1": "b", "f32": "f", "i32": "r", "i64": "l"}


def read_only(*transforms: Any) -> Any:
    """The `inline_mgpu` type of a reference that is only read. JAX 0.12 insists on it for a kernel's inputs."""
    options: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(transforms, **options)


def writable(*transforms: Any) -> Any:
    return plgpu.RefType(transforms)


def array_type(shape: tuple[int, ...], dtype: DTypeLike, layout: Any) -> Any:
    return plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), layout)


def inline(body: Callable[..., Any], *typed_args: tuple[Any, Any], returns: Any = None) -> Any:
    """Runs `body` on the lowered form of each `(argument, layout or reference type)`."""

    @plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in typed_args), return_type=returns)
    def call(_: Any, *args: Any) -> Any:
        results = body(*args)
        return None if returns is None else results

    return call(*(arg for arg, _ in typed_args))


def asm(
    text: str, inputs: Sequence[Register] = (), results: Sequence[Any] = (), *, in_place: int = 0, pure: bool = False
) -> list[Register]:
    """Emits PTX in which `$n` counts the results, then the inputs. The first `in_place` inputs are the results.

    Unless it is `pure`, it keeps its place among other PTX and memory accesses. Warp-collective PTX is marked
    convergent, or LLVM could move it into a branch that only some threads take.
    """
    constraints = [("=" if n < in_place else "=&") + _CONSTRAINTS[str(kind)] for n, kind in enumerate(results)]
    constraints += [str(n) if n < in_place else _CONSTRAINTS[str(x.type)] for n, x in enumerate(inputs)]
    kind: Any
    if len(results) > 1:
        kind = llvm.StructType.get_literal(list(results))
    else:
        kind = results[0] if results else ir.Type.parse("!llvm.void")
    joined, convergent = ",".join(constraints + ["~{memory}"] * (not pure)), bool(_COLLECTIVE.search(text))
    out = llvm.inline_asm(kind, list(inputs), text, joined, has_side_effects=not pure, convergent=convergent)
    if len(results) > 1:
        return [llvm.extractvalue(kind, out, [n]) for n, kind in enumerate(results)]
    return [out] if results else []


def statement(text: str) -> None:
    """In a kernel: PTX that has no operands."""
    inline(lambda: asm(text))


def operands(first: int, count: int) -> str:
    """`{$first, ...}`, a PTX vector of `count` operands."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def type_name(dtype: DTypeLike) -> str:
    """PTX's name for a 16-bit float."""
    return {"bfloat16": "bf16", "float16": "f16"}[np.dtype(dtype).name]


def i32() -> Any:
    return ir.IntegerType.get_signless(32)


def f32() -> Any:
    return ir.F32Type.get()


def scalar(value: Register, *, signed: bool = False) -> Fragments:
    """Wraps an integer register, to give it Python's operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=signed)


def raw(x: Fragments) -> Register:
    """The register of a scalar."""
    return x.registers.item()


def warp_and_lane() -> tuple[Fragments, Fragments]:
    """This thread's warp within its warpgroup, and its lane within the warp."""
    # Read anew each time, or every address made from it is hoisted out of the kernel's loop and holds a register.
    thread = scalar(*asm("mov.u32 $0, %tid.x;", [], [i32()]))
    return (thread >> 5) & 3, thread & 31


def shared_address(memref: Any) -> Fragments:
    return scalar(llvm.ptrtoint(i32(), mgpu.utils.memref_ptr(memref)))


def strides(memref: Any) -> list[int]:
    """In bytes."""
    return [n * mgpu.utils.bytewidth(memref.type.element_type) for n in memref.type.get_strides_and_offset()[0]]


def global_address(start: Any, *terms: tuple[Register, Any]) -> Register:
    """The 64-bit address that lies an unsigned `index` times `bytes` past a memref's or another, for each such term."""
    i64 = ir.IntegerType.get_signless(64)
    address = start if start.type == i64 else llvm.ptrtoint(i64, mgpu.utils.memref_ptr(start))
    wide = lambda n: mgpu.c(n, i64) if isinstance(n, int) else arith.extui(i64, n)
    for index, size in terms:
        address = arith.addi(address, arith.muli(wide(index), wide(size)))
    return address


def halves(wide: Register) -> Sequence[Register]:
    """The two words of any 64 bits. `joined` makes an address of them."""
    return _elements(llvm.bitcast(ir.VectorType.get((2,), i32()), wide))


def joined(halves: Sequence[Register]) -> Register:
    return llvm.bitcast(ir.IntegerType.get_signless(64), vector.from_elements(ir.VectorType.get((2,), i32()), halves))


def words(x: Fragments) -> list[Register]:
    """The 32-bit registers of `x`: wide elements one by one, 16-bit elements in pairs, and truth values as they are."""
    if mgpu.utils.bitwidth(x.mlir_dtype) == 16:
        split = lambda reg: halves(reg) if reg.type.shape == [4] else [llvm.bitcast(i32(), reg)]
        return [word for reg in x.registers.flat for word in split(reg)]
    return [word for reg in x.registers.flat for word in _elements(reg)]


def _elements(register: Any) -> Sequence[Register]:
    if isinstance(register.owner, vector.FromElementsOp):  # Extracting them anew only makes more IR to compile.
        return list(register.owner.elements)
    return [vector.extract(register, [], [n]) for n in range(register.type.shape[0])]


def from_words(registers: Sequence[Register], like: Any) -> Fragments:
    """The inverse of `words`, for an array of the `array_type` `like`."""
    layout, element = like.layout.to_mgpu(), mgpu.utils.dtype_to_ir_type(like.dtype)
    kind, shape = layout.registers_element_type(element), layout.registers_shape(like.shape)
    if np.dtype(like.dtype).itemsize == 4:
        width = kind.shape[0]
        vectors = [vector.from_elements(kind, registers[n : n + width]) for n in range(0, len(registers), width)]
    else:
        vectors = [llvm.bitcast(kind, reg) for reg in registers]
    array = np.asarray(vectors, dtype=object).reshape(shape)
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=mgpu.utils.is_signed(like.dtype))
