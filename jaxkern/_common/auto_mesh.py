"""A call on a mesh with `Auto` axes, as a primitive that `vmap` and derivatives turn into another such call.

`custom_partitioning` has no rules of its own for them. A gradient runs the function again, as under `jax.checkpoint`.
That concerns only the XLA forms: a kernel's rules lie outside this primitive.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from jaxkern._common import partitioner
from jaxkern._common.partitioner import Call, Operand


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Tangents(Call):
    """A call that is linear in all but its first `primals` arguments."""

    primals: int
    transposed: Callable[..., Sequence[jax.Array]]  # Takes those, and a cotangent for each result.


_call = Primitive("jaxkern_partitioned")
_call.multiple_results = True
mlir.register_lowering(_call, partitioner.lower, cacheable=False)


def run(
    f: Callable[..., tuple],
    mesh: AbstractMesh,
    args: Sequence[Any],
    names: Sequence[str | None],
    inputs: Sequence[Sequence[str]],
    outputs: Sequence[Sequence[str]],
    units: Mapping[str, int],
) -> tuple:
    """`f(*args)` on each device's part. `inputs` and `outputs` are the words of each pytree's leading axes."""

    def operands(tree: Any, words: Sequence[str], name: str | None = None) -> list[Operand]:
        return [Operand(x.shape, x.dtype, (*words, *"." * x.ndim)[: x.ndim], name) for x in jax.tree.leaves(tree)]

    leaves, tree = jax.tree.flatten(args)
    with partitioner.on_one_device(mesh):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        results = jax.eval_shape(lambda *xs: f(*jax.tree.unflatten(tree, xs)), *shapes)
    taken = tuple(x for arg in zip(args, inputs, names, strict=True) for x in operands(*arg))
    given = tuple(y for result in zip(results, outputs, strict=True) for y in operands(*result))
    units = {**units, ".": 1}
    for x in taken + given:
        units |= {word: math.gcd(size, units.get(word, 0)) for word, size in zip(x.words, x.shape, strict=True)}
    call = Call(lambda *xs: jax.tree.leaves(f(*jax.tree.unflatten(tree, xs))), taken, given, mesh, units)
    return jax.tree.unflatten(
        jax.tree.structure(results), _call.bind(*leaves, call=call, x64=jax.config.jax_enable_x64)
    )


@_call.def_impl
def _evaluate(*args: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_call.bind, **params))(*args)


@_call.def_abstract_eval
def _types(*args: Any, call: Call, x64: bool) -> list[Any]:
    varying = ManualAxisType(varying=frozenset().union(*(x.manual_axis_type.varying for x in args)))
    sharding = NamedSharding(call.mesh, PartitionSpec())
    return [jax.core.ShapedArray(y.shape, y.dtype, sharding=sharding, manual_axis_type=varying) for y in call.outputs]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call, x64: bool) -> tuple[list, list]:
    moved = [i for i, dx in enumerate(tangents) if not isinstance(dx, ad.Zero) and dx.dtype != jax.dtypes.float0]
    floats = [i for i, y in enumerate(call.outputs) if jnp.issubdtype(y.dtype, jnp.inexact)]
    count = len(primals)

    def around(args: Sequence[jax.Array]) -> tuple[Callable[..., list], list]:
        def f(*xs: jax.Array) -> list[jax.Array]:
            given = dict(zip(moved, xs, strict=True))
            results = call.f(*(given.get(i, x) for i, x in enumerate(args[:count])))
            return [results[i] for i in floats]

        return f, [args[i] for i in moved]

    def pushed(*args: jax.Array) -> list[jax.Array]:
        return jax.jvp(*around(args), list(args[count:]))[1]

    def pulled(*args: jax.Array) -> list[jax.Array]:
        f, xs = around(args)
        return jax.vjp(f, *xs)[1](list(args[count:]))

    results, found = _call.bind(*primals, call=call, x64=x64), {}
    if moved and floats:
        inputs, outputs = call.inputs + tuple(call.inputs[i] for i in moved), tuple(call.outputs[i] for i in floats)
        linear = _Tangents(pushed, inputs, outputs, call.mesh, call.units, count, pulled)
        found = dict(
            zip(floats, _call.bind(*primals, *(tangents[i] for i in moved), call=linear, x64=x64), strict=True)
        )
    return results, [
        found[i] if i in found else ad.Zero(jax.typeof(y).to_tangent_aval()) for i, y in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *args: Any, call: Call, x64: bool) -> list[Any]:
    if not isinstance(call, _Tangents):
        raise TypeError("on a mesh with Auto axes, use jax.vjp and not jax.linear_transpose")
    count = call.primals
    back = Call(call.transposed, call.inputs[:count] + call.outputs, call.inputs[count:], call.mesh, call.units)
    gradients = _call.bind(*args[:count], *map(ad.instantiate_zeros, cotangents), call=back, x64=x64)
    wanted = zip(gradients, args[count:], strict=True)
    return [None] * count + [dx if ad.is_undefined_primal(x) else None for dx, x in wanted]


def _vmap(args: Sequence[Any], axes: Sequence[int | None], *, call: Call, x64: bool) -> tuple[list, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    count = call.primals if isinstance(call, _Tangents) else len(args)
    mapped = [None if axis is None and i < count else 0 for i, axis in enumerate(axes)]  # Tangents always are.
    word = f"map{len(call.units)}"

    def in_front(x: jax.Array, axis: int | None, to: int | None) -> jax.Array:
        return x if to is None else jax.lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)

    def grown(x: Operand, axis: int | None = 0) -> Operand:
        return x if axis is None else dataclasses.replace(x, shape=(size, *x.shape), words=(word, *x.words))

    changes: dict[str, Any] = {"inputs": tuple(map(grown, call.inputs, mapped)), "units": {**call.units, word: size}}
    if isinstance(call, _Tangents):
        changes["transposed"] = jax.vmap(call.transposed, (*mapped[:count], *[0] * len(call.outputs)))
    call = dataclasses.replace(call, f=jax.vmap(call.f, mapped), outputs=tuple(map(grown, call.outputs)), **changes)
    return _call.bind(*map(in_front, args, axes, mapped), call=call, x64=x64), [0] * len(call.outputs)


ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _vmap
