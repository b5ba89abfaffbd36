"""The plumbing for helpers written in PTX: inline assembly, thread indices, addresses and raw registers."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

type Ref = Any  # A Pallas reference, or a view of one.
type Fragments = Any  # An `mgpu.FragmentedArray`: an array as each thread's registers hold it.

SCALAR = plgpu.Layout.WG_SPLAT(())


def read_only(*transforms: Any) -> Any:
    """The `inline_mgpu` type of a reference that is only read. JAX 0.12 insists on it for a kernel's inputs."""
    options: dict[str, Any] = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    return plgpu.RefType(transforms, **options)


def inline(body: Callable[..., Any], *typed_args: tuple[Any, Any], returns: Any = None) -> Any:
    """Runs `body` on the lowered form of each `(argument, layout or reference type)`."""
    call = plgpu.inline_mgpu(arg_types=tuple(kind for _, kind in typed_args), return_type=returns)
    return call(lambda _, *args: body(*args))(*(arg for arg, _ in typed_args))


def asm(text: str, inputs: Sequence[Any], results: Sequence[Any] = (), *, in_place: int = 0) -> list[Any]:
    """Emits PTX in which `$n` counts the results, then the inputs. The first `in_place` inputs are the results."""
    letter = {"f32": "f", "i32": "r", "i64": "l"}
    constraints = [f"={letter[str(kind)]}" for kind in results]
    constraints += [str(n) if n < in_place else letter[str(x.type)] for n, x in enumerate(inputs)]
    kind: Any
    if len(results) > 1:
        kind = llvm.StructType.get_literal(list(results))
    else:
        kind = results[0] if results else ir.Type.parse("!llvm.void")
    out = llvm.inline_asm(kind, list(inputs), text, ",".join([*constraints, "~{memory}"]), has_side_effects=True)
    if len(results) > 1:
        return [llvm.extractvalue(kind, out, [n]) for n, kind in enumerate(results)]
    return [out] if results else []


def operands(first: int, count: int) -> str:
    """`{$first, ...}`, a PTX vector of `count` operands."""
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def i32() -> Any:
    return ir.IntegerType.get_signless(32)


def f32() -> Any:
    return ir.F32Type.get()


def scalar(value: Any) -> Fragments:
    """Wraps an unsigned integer register, to give it Python's operators."""
    return mgpu.FragmentedArray.splat(value, (), is_signed=False)


def raw(x: Fragments) -> Any:
    """The register of a scalar, with a truth value widened to 32 bits."""
    value = x.registers.item()
    return arith.extui(i32(), value) if str(value.type) == "i1" else value


def warp_and_lane() -> tuple[Fragments, Fragments]:
    """This thread's warp within its warpgroup, and its lane within the warp."""
    # Read anew each time, or every address made from it is hoisted out of the kernel's loop and holds a register.
    thread = scalar(*asm("mov.u32 $0, %tid.x;", [], [i32()]))
    return (thread >> 5) & 3, thread & 31


def shared_address(memref: Any) -> Fragments:
    return scalar(llvm.ptrtoint(i32(), mgpu.utils.memref_ptr(memref)))


def global_address(memref: Any, byte_offset: Fragments) -> Any:
    """The 64-bit address `byte_offset` past the start of `memref`."""
    i64 = ir.IntegerType.get_signless(64)
    return arith.addi(llvm.ptrtoint(i64, mgpu.utils.memref_ptr(memref)), arith.extui(i64, raw(byte_offset)))


def words(x: Fragments) -> list[Any]:
    """The 32-bit registers of `x`: float32 elements one by one, 16-bit elements in pairs."""
    if isinstance(x.mlir_dtype, ir.F32Type):
        return [vector.extract(reg, [], [n]) for reg in x.registers.flat for n in range(x.layout.vector_length)]
    return [llvm.bitcast(i32(), reg) for reg in x.registers.flat]


def from_words(registers: Sequence[Any], like: Any) -> Fragments:
    """The inverse of `words`, for an array that the `plgpu.ShapeDtypeStruct` `like` describes."""
    layout = like.layout.to_mgpu()
    width = layout.vector_length
    kind = ir.VectorType.get((width,), mgpu.utils.dtype_to_ir_type(like.dtype))
    if np.dtype(like.dtype).itemsize == 4:
        vectors = [vector.from_elements(kind, registers[n : n + width]) for n in range(0, len(registers), width)]
    else:
        vectors = [llvm.bitcast(kind, reg) for reg in registers]
    array = np.asarray(vectors, dtype=object).reshape(layout.registers_shape(like.shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=None)
