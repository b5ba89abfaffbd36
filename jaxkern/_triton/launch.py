"""Launches a Triton kernel with its arrays by name, alike on jax-triton 0.3 and 0.4.

A kernel's parameters are its inputs, then its outputs, then `c: tl.constexpr`, which holds all that is static.
Grids have one axis, since the others end at 65,535.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax_triton
from jax import lax

from jaxkern._common import device, in_place
from jaxkern._triton import support

# Compute capabilities whose blocks can have 163 KB of shared memory or more. The others have 99 KB.
_ROOMY = (80, 87, 90, 100, 103)


def is_roomy() -> bool:
    return device.current().capability in _ROOMY


def padded(size: int) -> int:
    """The width of a tile that holds `size` channels: a power of two, and enough for the tensor cores."""
    return max(1 << (size - 1).bit_length(), 16)


@functools.cache
def _constants(names: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("Constants", names, frozen=True)


def launch(
    kernel: Any,
    programs: int,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.Array | jax.ShapeDtypeStruct | None],
    *,
    warps: int = 4,
    stages: int = 2,
    **constants: bool | int | float,
) -> dict[str, Any]:
    """Runs `programs` copies of the kernel, and returns its outputs.

    `c.has_x` tells the kernel whether `x` is an array or None. An output that is given as an array is updated in place.
    jax-triton 0.3 passes such an array twice, so the kernel needs an input `old_x` for it, which it does not use.
    """
    given = {**inputs, **outputs}
    for name, x in given.items():
        if x is not None and math.prod(x.shape[:-1]) >= 2**31:
            raise ValueError(f"{name} has shape {x.shape}; the Triton kernels take fewer than 2³¹ rows")
    constants |= {f"has_{name}": x is not None for name, x in given.items()}
    results = _call(kernel, programs, inputs, outputs, warps, stages, _constants(tuple(constants))(**constants))
    return dict.fromkeys(outputs) | results


def _call(
    kernel: Any, programs: int, inputs: Mapping[str, Any], outputs: Mapping[str, Any], warps: int, stages: int, c: Any
) -> dict[str, jax.Array]:
    names = kernel.arg_names[:-1]
    updated = {name: x for name, x in outputs.items() if not isinstance(x, jax.ShapeDtypeStruct | None)}
    unused = next(x for x in inputs.values() if x is not None)
    operands = {name: unused if inputs.get(name) is None else inputs[name] for name in names if name not in outputs}
    call = functools.partial(
        jax_triton.triton_call,
        kernel=kernel,
        grid=(programs,),
        name=kernel.__name__,
        num_warps=warps,
        num_stages=stages,
        compute_capability=device.current().capability,
        c=c,
    )
    if support.release("jax-triton") >= (0, 4):
        refs = {name: in_place.new_ref(x) for name, x in updated.items()}
        fresh = [name for name in names if isinstance(outputs.get(name), jax.ShapeDtypeStruct)]
        absent = {name: unused for name, x in outputs.items() if x is None}
        results = call(**operands, **absent, **refs, out_type=[outputs[name] for name in fresh])
        return dict(zip(fresh, results, strict=True)) | {name: in_place.freeze(ref) for name, ref in refs.items()}

    written = names[len(operands) :]
    operands |= {f"old_{name}": lax.optimization_barrier(x) for name, x in updated.items()}  # See `in_place`.
    results = call(
        *operands.values(),
        out_shape=[jax.ShapeDtypeStruct((1,), "int32") if outputs[name] is None else outputs[name] for name in written],
        input_output_aliases={names.index(f"old_{name}"): written.index(name) for name in updated},
    )
    return {
        name: lax.optimization_barrier(x) if name in updated else x
        for name, x in zip(written, results, strict=True)
        if outputs[name] is not None
    }
