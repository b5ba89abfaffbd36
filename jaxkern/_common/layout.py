"""Which axes of an operation's arrays are batch axes, and how they may be sharded.

A pattern has one word for each axis, such as `"B . h ."`:

- `B`, first if at all, is zero or more batch axes, the same in every array that has it. An array without it is
  shared by the whole batch: a pool that is only read, or a weight. A pool that is written needs `B`.
- Another letter is an axis that can be sharded. Arrays with the same letter are split alike, whatever its size.
  A result that lacks a letter, or `B`, is summed over the devices that split it.
- `.` is an axis that has to stay whole, and a final `...` is any number of them. If it is sharded, a weight is
  gathered. Any other array is refused on an `Explicit` mesh axis, and gathered with a warning on an `Auto` one.

A pattern applies to every leaf of its argument, which may be a pytree or None. The first argument with `B` has to
be present, and its pattern free of `...`: it tells how many batch axes there are.
"""

import dataclasses
import math
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkern._common import auto_mesh, markers

Args = Sequence[Any]
Level = tuple[bool, ...]  # One `vmap`: which arguments carry its axis, in front of their others.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The patterns of a function that takes its arrays by position and returns a tuple.

    Attributes:
        inputs: each argument's name and pattern, in order.
        outputs: each result's pattern.
        residuals: the pattern of each item that a forward kernel keeps for its backward.
        differentiable: the arguments for which the backward kernel returns gradients, in its order.
        weights: the arguments that may be stored sharded along any axis, as FSDP does.
        units: where not every even split suits a letter or `B`: `Auto` axes split it only by a divisor of this.
        auto_only: the letters that explicit axes treat as `.`.
    """

    inputs: Mapping[str, str]
    outputs: tuple[str, ...]
    residuals: tuple[str, ...] = ()
    differentiable: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()
    units: Mapping[str, int] = dataclasses.field(default_factory=dict)
    auto_only: tuple[str, ...] = ()


def is_batched(pattern: str) -> bool:
    return pattern.split()[:1] == ["B"]


def batch_rank(layout: Layout, args: Args, levels: Sequence[Level] = ()) -> int:
    """How many axes `B` stands for."""
    for i, pattern in enumerate(layout.inputs.values()):
        if is_batched(pattern):
            return jax.tree.leaves(args[i])[0].ndim - sum(level[i] for level in levels) - len(pattern.split()) + 1
    return 0


def shard_count(x: jax.Array, axis: int) -> int:
    """Over how many devices of an explicit mesh an axis of `x` is split."""
    sharding = jax.typeof(x).sharding
    return math.prod(sharding.mesh.shape[name] for name in _mesh_axes(x)[axis])


def without_mesh(*args: Any) -> bool:
    """Whether no array in these trees has a mesh in its type."""
    return all(jax.typeof(x).sharding.mesh.empty for x in jax.tree.leaves(args))


def _mesh_axes(x: jax.Array) -> list[tuple[str, ...]]:
    entries = [*jax.typeof(x).sharding.spec, *[None] * x.ndim][: x.ndim]
    return [() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries]


def _mesh(args: Args) -> AbstractMesh:
    """The mesh in force, or else the arguments'. It is empty if there is none."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _under_sharded_vmap(mesh: AbstractMesh) -> bool:
    """Whether a `vmap` over an explicitly sharded axis is in force. JAX shows it only in how `shard_map` behaves."""
    left: list[str] = []
    probe = lambda: left.extend(jax.sharding.get_abstract_mesh().explicit_axes)
    try:
        jax.eval_shape(jax.shard_map(probe, mesh=mesh, in_specs=(), out_specs=None))
    except ValueError:  # No axis is left for it.
        return True
    return bool(left)


def auto_devices(*args: Any) -> int:
    """How many devices lie along `Auto` axes. If several do, an array may be sharded in ways that its type hides.

    A `vmap` over an explicit axis hides it too, so under one the explicit axes count as well.
    """
    mesh = _mesh(args)
    hidden = mesh.explicit_axes if mesh.explicit_axes and _under_sharded_vmap(mesh) else ()
    return math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *hidden))


class _Plan:
    """How one call is split over a mesh's explicit axes. The first argument to shard an axis decides for all."""

    def __init__(self, mesh: AbstractMesh, layout: Layout, args: Args, levels: Sequence[Level]) -> None:
        rank = batch_rank(layout, args, levels)

        def words(pattern: str, mapped: Sequence[bool]) -> list[str]:
            own = pattern.removesuffix("...").split()
            own = [f"B{n}" for n in range(rank)] + own[1:] if is_batched(pattern) else own
            return [f"vmap{n}" for n, carried in enumerate(mapped) if carried] + own

        self.mesh = mesh
        self.inputs = [words(p, [level[i] for level in levels]) for i, p in enumerate(layout.inputs.values())]
        self.outputs = [words(p, [True] * len(levels)) for p in layout.outputs]
        self.split: dict[str, tuple[str, ...]] = {}
        leaves = [
            (name, axes, x)
            for name, axes, arg in zip(layout.inputs, self.inputs, args, strict=True)
            for x in jax.tree.leaves(arg)
        ]
        for name, axes, x in leaves:
            for axis, over in enumerate(_mesh_axes(x)):
                if axis >= len(axes) or axes[axis] in (".", *layout.auto_only):
                    if over and name not in layout.weights:
                        raise ValueError(f"{name} is {jax.typeof(x)}; its axis {axis} should not be sharded")
                elif over and not any(set(over) & set(taken) for taken in self.split.values()):
                    self.split.setdefault(axes[axis], over)
        for name, axes, x in leaves:
            for axis, word in enumerate(axes[: x.ndim]):
                if x.shape[axis] % (count := math.prod(mesh.shape[a] for a in self.split.get(word, ()))):
                    raise ValueError(f"{name} has shape {x.shape}; its axis {axis} should divide over {count} devices")

    def spec(self, axes: Sequence[str]) -> PartitionSpec:
        entries = [self.split.get(word) for word in axes]
        while entries and entries[-1] is None:
            entries.pop()
        return PartitionSpec(*entries)

    def place(self, args: Args) -> Args:
        return [
            jax.tree.map(lambda x, axes=axes: jax.reshard(x, NamedSharding(self.mesh, self.spec(axes))), arg)
            for axes, arg in zip(self.inputs, args, strict=True)
        ]

    def total(self, axes: Sequence[str], result: Any) -> Any:
        partial_over = tuple(a for word, over in self.split.items() if word not in axes for a in over)
        return lax.psum(result, partial_over) if partial_over else result


def place(layout: Layout, args: Args) -> Args:
    """On an explicit mesh, shards the arguments alike. One that is replicated is only sliced."""
    mesh = _mesh(args)
    return _Plan(mesh, layout, args, ()).place(args) if mesh.explicit_axes else args


def _on_auto_axes(f: Callable[..., tuple], layout: Layout, plan: _Plan, args: Args) -> tuple:
    """Leaves every axis to the compiler, and then gives the results' explicit axes their types back."""
    mesh, names = plan.mesh, [None if name in layout.weights else name for name in layout.inputs]
    words = (word for axes in plan.inputs for word in axes)
    units = {word: layout.units.get(word.rstrip(string.digits), 0) for word in words}

    def split(*args: Any) -> tuple:
        return auto_mesh.run(f, _mesh(args), args, names, plan.inputs, plan.outputs, units)

    if not mesh.explicit_axes:
        return split(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = tuple(map(plan.spec, plan.outputs))
        return jax.sharding.auto_axes(split, axes=mesh.explicit_axes, out_sharding=specs)(*plan.place(args))


def per_device(f: Callable[..., tuple], layout: Layout, args: Args, levels: Sequence[Level] = ()) -> tuple:
    """`f(*args)`; on a mesh, on each device's part of them."""
    mesh = _mesh(args)
    if mesh.empty:
        return markers.meshless(f(*args))
    if auto_devices(*args) > 1 and all(x.size for x in jax.tree.leaves(args)):
        return _on_auto_axes(f, layout, _Plan(mesh, layout, args, levels), args)
    if not mesh.explicit_axes:
        return f(*args)
    plan = _Plan(mesh, layout, args, levels)

    def local(*args: Any) -> tuple:
        return tuple(plan.total(axes, result) for axes, result in zip(plan.outputs, f(*args), strict=True))

    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(map(plan.spec, plan.inputs)),
        out_specs=tuple(map(plan.spec, plan.outputs)),
        check_vma=False,
    )(*plan.place(args))
