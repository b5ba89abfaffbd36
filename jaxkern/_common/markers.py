"""Identities that compile to nothing, and speak up when a program does something that it should not."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._common import partitioner

FIRST_DERIVATIVES_ONLY = (
    "the kernels have only first reverse-mode derivatives; for jvp or a higher derivative, pass implementation='xla'"
)


def _identity(name: str, tangent: Primitive | None = None, check: Callable[[Any], None] = lambda _: None) -> Primitive:
    """Differentiating it marks the tangent alone, so that JAX still sees which residuals are merely arguments."""
    primitive = Primitive(f"jaxkern_{name}")

    def lower(ctx: mlir.LoweringRuleContext, x: Any) -> list[Any]:
        check(ctx.module_context.axis_context)
        return [x]

    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    mlir.register_lowering(primitive, lower, cacheable=False)
    batching.defvectorized(primitive)
    mark = lambda marker, dx: dx if isinstance(dx, ad.Zero) else marker.bind(dx)  # As for indices from a `custom_vjp`.
    ad.primitive_jvps[primitive] = lambda xs, dxs: (xs[0], mark(tangent or primitive, dxs[0]))
    ad.primitive_transposes[primitive] = lambda dy, _: [mark(primitive, dy)]
    return primitive


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(FIRST_DERIVATIVES_ONLY)


def _expect_one_device(axis_context: Any) -> None:
    if isinstance(axis_context, mlir.ShardingContext) and axis_context.num_devices > 1:
        partitioner.warn_of_gather("no mesh was in sight while tracing. Call the program under jax.set_mesh")


# A tangent that can be transposed and nothing else. It comes before that of a `custom_vjp`, and so fails first.
_unused_tangent = Primitive("jaxkern_unused_tangent")
_unused_tangent.def_impl(_refuse)
_unused_tangent.def_abstract_eval(lambda x: x)
mlir.register_lowering(_unused_tangent, _refuse)
batching.primitive_batchers[_unused_tangent] = _refuse
ad.primitive_jvps[_unused_tangent] = _refuse
ad.primitive_transposes[_unused_tangent] = lambda dy, _: [dy]

_reverse_only = _identity("reverse_only", tangent=_unused_tangent)
_meshless = _identity("meshless", check=_expect_one_device)


def reverse_only[T](tree: T) -> T:
    """For the arguments of a `custom_vjp`: `jvp` raises an error that says what to do."""
    return jax.tree.map(_reverse_only.bind, tree)


def meshless[T](tree: T) -> T:
    """For the results of a call that saw no mesh: warns if `jit` then compiles it for several devices."""
    return jax.tree.map(_meshless.bind, tree)
