"""Tells the compiler how to split a call over a mesh's `Auto` axes, whose shardings only it knows.

The call becomes a `custom_partitioning`. Its rule lets shardings propagate between axes that have the same word. Once
they have, the compiler calls back, and the function is traced again on one device's shapes.
"""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import chex
import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxkern._common.dispatch import FallbackWarning


@dataclasses.dataclass(frozen=True)
class Operand:
    """An argument or a result."""

    shape: tuple[int, ...]
    dtype: Any
    words: tuple[str, ...]  # One for each axis; "." if it stays whole.
    name: str | None = None  # For the warning that it is gathered. A weight has none.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A function from arrays to a list of arrays, which is right on any device's part of them."""

    f: Callable[..., Sequence[jax.Array]]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    mesh: AbstractMesh
    units: Mapping[str, int]  # For each word, a number that its count of parts has to divide.

    def __repr__(self) -> str:
        return " -> ".join(", ".join(" ".join(x.words) for x in side) for side in (self.inputs, self.outputs))


# `f(*args)`, without the effects of the refs that `f` makes for itself, which `custom_partitioning` would refuse.
_pure = Primitive("jaxkern_pure")
_pure.multiple_results = True
_pure.def_abstract_eval(lambda *_, f, results: results)
mlir.register_lowering(_pure, mlir.lower_fun(lambda *args, f, results: f(*args)), cacheable=False)


@contextlib.contextmanager
def on_one_device(mesh: AbstractMesh) -> Iterator[None]:
    """Traces with no mesh in force, but for the same kind of device."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=mesh.abstract_device)):
        yield


def warn_of_gather(reason: str) -> None:
    warnings.warn(f"devices may gather arrays and repeat each other's work: {reason}.", FallbackWarning, stacklevel=2)


def lower(ctx: mlir.LoweringRuleContext, *values: Any, call: Call, x64: bool) -> Any:
    """The lowering rule of a `Call`."""
    module, count = ctx.module_context, math.prod(call.mesh.shape[axis] for axis in call.mesh.auto_axes)

    def f(*args: jax.Array) -> list[jax.Array]:  # The compiler may call back after the caller's contexts have closed.
        with on_one_device(call.mesh), jax.enable_x64(x64):
            return list(call.f(*args))

    def emit(g: Callable[..., Any], module: mlir.ModuleContext) -> Any:
        plain = lambda operands: [jax.core.ShapedArray(x.shape, x.dtype) for x in operands]
        inner = ctx.replace(module_context=module, avals_in=plain(call.inputs), avals_out=plain(call.outputs))
        with on_one_device(call.mesh):
            return mlir.lower_fun(g, multiple_results=True)(inner, *values)

    if module.lowering_parameters.for_export or module.backend is None:
        warn_of_gather("an exported program cannot split a call over Auto axes. Use Explicit axes or jax.shard_map")
        return emit(f, module.replace(axis_context=mlir.ShardingContext(1)))
    if jax.config.jax_remove_custom_partitioning_ptr_from_cache_key:
        # Without the pointer, nothing in the module tells one function from another. This dead copy enters the key.
        emit(f, module.replace(axis_context=mlir.ShardingContext(1)))

    # Shardings number devices by their position, so any will do. Naming them here, and not through `jit`, leaves the
    # program free to use several meshes.
    devices = tuple(module.backend.devices()[: call.mesh.size])
    split = custom_partitioning(lambda *args: [lax.full(y.shape, 0, y.dtype) for y in call.outputs])
    partition = functools.partial(_partition, call, f, devices)
    split.def_partition(partition, decode_shardings=False, sharding_rule=_rule(call))
    return emit(split, module.replace(axis_context=mlir.ShardingContext(count, devices[:count])))


def _rule(call: Call) -> SdyShardingRule:
    """Axes with one word may differ in size, as query and key heads do. They share their largest common factor."""
    sizes, whole = {}, set()

    def factor(i: int, axis: int, word: str, size: int) -> str | CompoundFactor:
        unit = call.units[word]
        if unit == 1:
            return f"whole_{i}_{axis}"
        if unit == size:
            whole.add(word)
            return word
        sizes.update({word: unit, f"{word}_{size}": size // unit})
        return CompoundFactor(word, f"{word}_{size}")

    mappings = tuple(
        ArrayMapping(*(factor(i, axis, *pair) for axis, pair in enumerate(zip(x.words, x.shape, strict=True))))
        for i, x in enumerate(call.inputs + call.outputs)
    )
    given: dict[str, Any] = {name: size for name, size in sizes.items() if name not in whole}
    return SdyShardingRule(mappings[: len(call.inputs)], mappings[len(call.inputs) :], **given)


def _primes(n: int) -> list[int]:
    first = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [] if first is None else [first, *_primes(n // first)]


def _fine_mesh(mesh: AbstractMesh, axes: Sequence[str], devices: Sequence[Any]) -> Mesh:
    """These axes, each cut into its prime factors: the compiler may split an array over a part of an axis."""
    sizes = {f"{axis}.{i}": p for axis in axes for i, p in enumerate(_primes(mesh.shape[axis]))}
    return Mesh(np.array(devices[: math.prod(sizes.values())]).reshape(*sizes.values()), tuple(sizes))


def _mesh_axes(mesh: Mesh, x: jax.ShapeDtypeStruct) -> list[tuple[str, ...]]:
    """For each axis of `x`, the axes of `mesh` that split it, major first."""
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    positions = dict(zip(mesh.axis_names, np.indices(mesh.axis_sizes).reshape(-1, mesh.size), strict=True))

    def over(starts: np.ndarray, length: int) -> tuple[str, ...]:
        for name, size in mesh.shape.items():
            if length % size == 0 and np.array_equal(starts // (length // size), positions[name]):
                return name, *over(starts % (length // size), length // size)
        return ()

    return [
        over(np.array([slices[d][axis].start or 0 for d in mesh.devices.flat]), mesh.size) for axis in range(x.ndim)
    ]


def _summed(split: dict[str, tuple[str, ...]], y: Operand) -> tuple[str, ...]:
    return tuple(axis for word, over in split.items() if word not in y.words for axis in over)


def _choose(call: Call, mesh: Mesh, found: Sequence[Sequence[tuple[str, ...]]]) -> dict[str, tuple[str, ...]]:
    """The mesh axes that split each word. The first argument to shard an axis decides, as far as all sizes divide."""
    split: dict[str, tuple[str, ...]] = {}
    for x, axes in zip(call.inputs, found, strict=True):
        for word, over in zip(x.words, axes, strict=True):
            over = tuple(axis for axis in over if not any(axis in taken for taken in split.values()))
            while call.units[word] % math.prod(mesh.shape[axis] for axis in over):
                over = over[:-1]
            if over:
                split.setdefault(word, over)
    # Inside a `shard_map` the compiler renumbers the devices, so a sum can only be over all of them.
    while call.mesh.manual_axes and any(0 < len(_summed(split, y)) < len(mesh.axis_names) for y in call.outputs):
        split.popitem()
    return split


def _partition(call: Call, f: Callable[..., list], devices: Sequence[Any], _: Any, args: Any, __: Any) -> tuple:
    mesh = _fine_mesh(call.mesh, call.mesh.auto_axes, devices)
    found = [_mesh_axes(mesh, x) for x in args]
    split = _choose(call, mesh, found)
    used = {axis for over in split.values() for axis in over}
    lost = [(x, i) for x, axes in zip(call.inputs, found, strict=True) for i, o in enumerate(axes) if set(o) - used]
    for x, axis in [(x, axis) for x, axis in lost if x.name][:1]:
        warn_of_gather(f"{x.name} has shape {x.shape}, and the call cannot be split as its axis {axis} is sharded")

    sharding = lambda x: NamedSharding(mesh, PartitionSpec(*map(split.get, x.words)))
    parts = tuple(jax.core.ShapedArray(sharding(y).shard_shape(y.shape), y.dtype) for y in call.outputs)

    def checked(*args: jax.Array) -> list[jax.Array]:
        results = f(*args)
        chex.assert_equal([y.shape for y in results], [part.shape for part in parts])
        return results

    def local(*args: jax.Array) -> list[jax.Array]:
        with on_one_device(call.mesh):
            results = zip(_pure.bind(*args, f=checked, results=parts), call.outputs, strict=True)
            return [lax.psum(result, over) if (over := _summed(split, y)) else result for result, y in results]

    everything = _fine_mesh(call.mesh, call.mesh.axis_names, devices)
    return everything, local, list(map(sharding, call.outputs)), tuple(map(sharding, call.inputs))
