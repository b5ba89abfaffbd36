"""Launches a Triton kernel with its arrays by name, alike on jax-triton 0.3 and 0.4.

A kernel's parameters are its inputs, then its outputs, then `c: tl.constexpr`, which holds all that is static.
Grids have one axis, since the others end at 65,535.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
from jax import lax
from jax.interpreters import partial_eval
from jax.typing import DTypeLike
from triton.language import constexpr

from jaxkern._common import device, in_place, triton_support

# Compute capabilities whose blocks can have 163 KB of shared memory or more. The others have 99 KB.
_ROOMY = (80, 87, 90, 100, 103)
# Triton writes the PTX of the ptxas that it ships, but JAX's assembles it. CUDA 12.9 and all later ones read 8.8.
_PTX_VERSIONS = dict.fromkeys((80, 86, 87, 89, 90, 100, 103, 120, 121), 88) | {110: 90}
_JAX_TRITON = triton_support.release("jax-triton")
_UNUSED = jax.ShapeDtypeStruct((1,), "int32")


def _keep_equation(*args: Any) -> tuple[list[bool], Any]:
    return [True] * len(args[-1].invars), args[-1]


if _JAX_TRITON == (0, 4, 1):  # Its own rule does the same, but JAX 0.12.1 passes one more argument.
    partial_eval.dce_rules[jax_triton.triton_lib.triton_kernel_call_p] = _keep_equation


def is_roomy() -> bool:
    return device.current().capability in _ROOMY


def reads_shared_operands() -> bool:
    """Whether the tensor cores take operands from shared memory, which leaves the registers for larger tiles."""
    return device.current().capability in (90, 100, 103)


def padded(size: int) -> int:
    """The width of a tile that holds `size` channels: a power of two, and enough for the tensor cores."""
    return max(1 << (size - 1).bit_length(), 16)


class Tile(NamedTuple):
    """How a program of an attention kernel is shaped."""

    rows: int  # Of queries.
    keys: int
    warps: int
    stages: int
    split: bool = False  # Whether its operands come from `halves.split_float32`.

    @staticmethod
    def for_queries(count: int, dim: int, dtype: DTypeLike) -> "Tile":
        """For a kernel that keeps some of `count` query rows, and streams their keys past."""
        if dtype == jnp.float32:  # Its products hold three terms of each operand.
            return Tile(min(padded(count), 128), 16, 8 if count > 64 else 4, 2)
        if dim > 128 and count > 64 and reads_shared_operands():
            return Tile(128, 64, 8, 2)  # A third stage would not fit.
        rows = min(padded(count), 128 if dim <= 128 else 64)
        return Tile(rows, 64 if dim <= 128 else 32, 8 if rows > 64 else 4, 3 if is_roomy() else 2)

    @staticmethod
    def for_gradients(dim: int, dtype: DTypeLike) -> "Tile":
        """For a kernel that keeps some keys and their gradients, and streams their queries past."""
        if dtype == jnp.float32:  # For dK or dV alone.
            return Tile(16, 64, 4, 1)
        return Tile(32, 32 if dim > 128 else 128 if reads_shared_operands() else 64, 8, 2)

    @staticmethod
    def for_dq(count: int, dim: int, dtype: DTypeLike) -> "Tile":
        """For a kernel that keeps some of `count` query rows and their gradients. It fits 99 KB in 16 bits."""
        rows = min(padded(count), 32 if dim > 128 else 64)
        return Tile(rows, 16, 4, 1) if dtype == jnp.float32 else Tile(rows, 32, 4, 2)

    @staticmethod
    def for_halves(count: int) -> "Tile":
        """For a kernel that keeps some of `count` split query rows. With dO, they fill a Hopper's shared memory."""
        return Tile(128, 32, 8, 3, split=True) if count > 64 else Tile(64, 32, 4, 3, split=True)

    @staticmethod
    def for_halves_of_keys() -> "Tile":
        """For a kernel that keeps some split keys and values, and the gradient of one of the two."""
        return Tile(32, 128, 8, 3, split=True)


@functools.cache
def _constants(names: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass("Constants", names, frozen=True)


def _is_array(output: Any) -> bool:
    return not isinstance(output, jax.ShapeDtypeStruct | None)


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
    # Buffers reach a kernel by position: operands, which on 0.4 include those that it updates, and then results.
    is_result = [name in outputs and not _is_array(outputs[name]) for name in kernel.arg_names[:-1]]
    assert is_result == sorted(is_result), "outputs that are updated in place have to come first"
    for name, x in given.items():
        if x is not None and math.prod(x.shape[:-1]) >= 2**31:
            raise ValueError(f"{name} has shape {x.shape}; the Triton kernels take fewer than 2³¹ rows")
    constants |= {f"has_{name}": x is not None for name, x in given.items()}
    c = _constants(tuple(constants))(*map(constexpr, constants.values()))  # Triton 3.6 takes no bare int in a shape.
    return dict.fromkeys(outputs) | _call(kernel, programs, inputs, outputs, warps, stages, c)


def _call(
    kernel: Any, programs: int, inputs: Mapping[str, Any], outputs: Mapping[str, Any], warps: int, stages: int, c: Any
) -> dict[str, jax.Array]:
    names = kernel.arg_names[:-1]
    updated = {name: x for name, x in outputs.items() if _is_array(x)}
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
    types = {name: _UNUSED if outputs[name] is None else outputs[name] for name in names[len(operands) :]}
    if _JAX_TRITON >= (0, 4):
        refs = {name: in_place.new_ref(x) for name, x in updated.items()}
        fresh = {name: x for name, x in types.items() if name not in refs}
        options = {"enable_fp_fusion": True, "ptx_version": _PTX_VERSIONS.get(device.current().capability or 0)}
        results = dict(
            zip(fresh, call(**operands, **refs, out_type=list(fresh.values()), backend_options=options), strict=True)
        )
        results |= {name: in_place.freeze(ref) for name, ref in refs.items()}
    else:
        operands |= {f"old_{name}": lax.optimization_barrier(x) for name, x in updated.items()}  # See `in_place`.
        aliases = {names.index(f"old_{name}"): list(types).index(name) for name in updated}
        arrays = call(*operands.values(), out_shape=list(types.values()), input_output_aliases=aliases)
        results = {n: lax.optimization_barrier(x) if n in updated else x for n, x in zip(types, arrays, strict=True)}
    return {name: x for name, x in results.items() if outputs[name] is not None}
