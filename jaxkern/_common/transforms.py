"""Makes a function with one flat batch axis compose with `vmap`, `grad`, `checkpoint` and sharding.

An operation describes its arrays with a `Layout` and calls each of its forms through one of

    portable(f, layout, *args)                                  jax.numpy code, which JAX transforms itself
    kernel(f, layout, *args, name=...)                          a kernel without gradients
    kernel_with_vjp(forward, backward, layout, *args, name=...)

The functions see one device's arrays, with exactly one axis for `B`, and close over static options only.
The wrappers, from the outside in:

1. Give all inputs the same varying axes and matching shardings. This has to be outside the VJP: its transpose is
   the sum that a shared input's gradient needs under `shard_map`.
2. `custom_vjp`, with `checkpoint_name` on outputs and residuals.
3. `custom_vmap` on each launcher. The rule only notes the new axis, since a sharded one cannot be reshaped.
4. `shard_map` on an explicit mesh, and a partitioning rule on one with `Auto` axes. Inside the caller's own
   `shard_map`, hide the varying axes from the kernel.
5. Fold mapped and batch axes into one, so that there is one launch and shared arguments are not copied. Where a shared
   argument is itself mapped, or has a gradient, `jax.vmap` adds an axis to the kernel's grid instead.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkern._common import markers, promotion
from jaxkern._common.layout import Args, Layout, Level, batch_rank, is_batched, per_device, place

Form = Callable[..., tuple]

# The identity, which drops an array's varying axes from its type. Pallas refuses them on refs and loses them in loops,
# and `lax.pcast` can only add them. It sits inside the rules for `vmap` and `grad`, so it needs none of its own.
_unvary = Primitive("jaxkern_unvary")
_unvary.def_impl(lambda x: x)
_unvary.def_abstract_eval(lambda x: x.update(manual_axis_type=jax.sharding.ManualAxisType()))
mlir.register_lowering(_unvary, lambda _, x: [x])


def _varying(tree: Any) -> frozenset[str]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)))


def vary_like[T](tree: T, like: Any) -> T:
    """Marks `tree` as varying over the `shard_map` axes that `like` varies over, as a loop's first carry must be."""
    axes = _varying(like)

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - _varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


@custom_vmap
def largest(x: jax.Array) -> jax.Array:
    """The greatest of some integers and zero, over mapped axes too. For choosing a branch.

    A `cond` on a mapped index runs all its branches, and has no transpose if it is inside a `custom_jvp` rule.
    """
    return x.max(initial=0)


@largest.def_vmap
def _(size: int, mapped: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return largest(x), False


def portable(f: Form, layout: Layout, *args: Any) -> tuple:
    """`f(*args)` for an XLA form. No custom rule is in the way, so `jvp` and higher derivatives work."""
    args = vary_like(args, args)
    return vary_like(per_device(functools.partial(_flat, f, layout, ()), layout, args), args)


def kernel(f: Form, layout: Layout, *args: Any, name: str) -> tuple:
    """`f(*args)` for a kernel that has no derivative. `name` is the operation's, for the error that says so."""
    message = f"the kernels of {name} cannot be differentiated; pass implementation='xla'"
    return _launch(f, layout, (), *_no_derivative(message, vary_like(args, args)))


def kernel_for(parts: Form, f: Form, layout: Layout, *args: Any, name: str) -> tuple:
    """`f(*args)` for a kernel that only saves launches. Under `grad`, `parts(*args)` runs in its place."""
    fused = jax.custom_vjp(lambda *args: kernel(f, layout, *args, name=name))
    fused.defvjp(functools.partial(jax.vjp, parts), lambda pull_back, cotangents: pull_back(cotangents))
    return fused(*markers.reverse_only(place(layout, vary_like(args, args))))


def _no_derivative(message: str, args: Args) -> Args:
    @jax.custom_jvp
    def guard(*args: Any) -> tuple:  # Before the launch, not around it: a `custom_jvp` cannot hold `jax.new_ref`.
        return args

    @guard.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(message)

    return guard(*args)


def kernel_with_vjp(forward: Form, backward: Form, layout: Layout, *args: Any, name: str) -> tuple:
    """The outputs of a pair of kernels.

    Args:
        forward: `forward(*args, keep: bool)` returns `(*outputs, *residuals)` if `keep`, and `outputs` if not.
            Where the layout has no residuals, `keep` is always False.
        backward: `backward(*args, *residuals, *cotangents)` returns a gradient for each of `layout.differentiable`.
            It is cast to its argument's dtype, and dropped if the argument is None. A shared argument's gradient is
            the sum over the batch.
        name: what `jax.checkpoint` policies call the outputs and residuals.
    """
    kept = {f"residual {i}": pattern for i, pattern in enumerate(layout.residuals)}
    cotangents = {f"cotangent {i}": pattern for i, pattern in enumerate(layout.outputs)}
    gradients = tuple(layout.inputs[arg] for arg in layout.differentiable)
    forward_layout = dataclasses.replace(layout, outputs=layout.outputs + layout.residuals)
    backward_layout = dataclasses.replace(layout, inputs={**layout.inputs, **kept, **cotangents}, outputs=gradients)
    last = functools.partial(_no_derivative, markers.FIRST_DERIVATIVES_ONLY)
    alone = _traced_once(_launch, functools.partial(forward, keep=False), layout, ())
    keeping = _traced_once(_launch, functools.partial(forward, keep=True), forward_layout, ())
    back = _traced_once(_launch, backward, backward_layout, ())

    @jax.custom_vjp
    def call(*args: Any) -> tuple:
        return alone(*args)

    def call_forward(*args: Any) -> tuple:
        results = (keeping if layout.residuals else alone)(*last(args))
        results = jax.tree.map(lambda x: checkpoint_name(x, name), results)
        return results[: len(layout.outputs)], (args, results[len(layout.outputs) :])

    def call_backward(saved: tuple, cotangents: tuple) -> tuple:
        args, residuals = saved
        results = back(*last((*args, *residuals, *cotangents)))
        gradients = dict(zip(layout.differentiable, results, strict=True))
        return tuple(_as_gradient(gradients.get(key), arg) for key, arg in zip(layout.inputs, args, strict=True))

    call.defvjp(call_forward, call_backward)
    return call(*markers.reverse_only(place(layout, vary_like(args, args))))


def keeping_outputs(f: Form) -> Form:
    """The `forward` of `kernel_with_vjp` for a form whose outputs are its residuals too."""
    once = _traced_once(f)
    return lambda *args, keep: once(*args) * (2 if keep else 1)


def _traced_once(f: Form, *first: Any) -> Form:
    """Under `grad`, JAX traces a forward pass with and without residuals, and a backward pass in a `cond` twice."""
    return promotion.standard(jax.jit(lambda *args: f(*first, *args), inline=jax.Inline.JAX_EARLY))


def _as_gradient(gradient: Any, arg: Any) -> Any:
    if gradient is None or arg is None:
        return None
    chex.assert_trees_all_equal_shapes(gradient, arg)
    return jax.tree.map(lambda dx, x: dx.astype(x.dtype), gradient, arg)


def _launch(f: Form, layout: Layout, levels: tuple[Level, ...], *args: Any) -> tuple:
    """Steps 3 to 5. `levels` are the `vmap`s met so far, outermost first."""

    @custom_vmap
    def call(*args: Any) -> tuple:
        plain = jax.tree.map(lambda x: _unvary.bind(x) if _varying(x) else x, args)
        return vary_like(per_device(functools.partial(_flat, f, layout, levels), layout, plain, levels), args)

    @call.def_vmap
    def _(size: int, mapped: Args, *args: Any) -> tuple:
        level = tuple(any(jax.tree.leaves(flags)) for flags in mapped)

        def fill(x: jax.Array, has_axis: bool) -> jax.Array:  # A pytree is mapped as a whole or not at all.
            return x if has_axis else lax.broadcast(x, (size,))

        whole = [jax.tree.map(fill, a, flags) if on else a for a, flags, on in zip(args, mapped, level, strict=True)]
        results = _launch(f, layout, (level, *levels), *whole)
        return results, jax.tree.map(lambda _: True, results)

    return call(*args)


@promotion.standard
def _flat(f: Form, layout: Layout, levels: Sequence[Level], *args: Any) -> tuple:
    """Step 5."""
    batched = [is_batched(pattern) for pattern in layout.inputs.values()]
    maps_shared = any(on and not own for level in levels for on, own in zip(level, batched, strict=True))
    if levels and (maps_shared or not all(map(is_batched, layout.outputs))):
        inner = functools.partial(_flat, f, layout, levels[1:])
        return jax.vmap(inner, in_axes=tuple(0 if on else None for on in levels[0]))(*args)
    if not any(batched):
        return tuple(f(*args))

    def sizes(i: int) -> tuple[int, ...]:
        return jax.tree.leaves(args[i])[0].shape

    def level_size(n: int) -> int:
        i = levels[n].index(True)
        return sizes(i)[sum(level[i] for level in levels[:n])]

    first, rank = batched.index(True), batch_rank(layout, args, levels)
    batch = (*map(level_size, range(len(levels))), *sizes(first)[sum(level[first] for level in levels) :][:rank])
    count = math.prod(batch)

    def fold(i: int, x: jax.Array) -> jax.Array:
        x = jnp.expand_dims(x, [n for n, level in enumerate(levels) if not level[i]])
        rest = x.shape[len(batch) :]
        if count == 0:  # A grid cannot be empty: run one row for the results' shapes, and keep nothing of it.
            return jnp.zeros((1, *rest), x.dtype)
        return jnp.broadcast_to(x, batch + rest).reshape(count, *rest)

    def unfold(own: bool, x: jax.Array) -> jax.Array:
        shape = batch + x.shape[1:] if own else x.shape
        return x.reshape(shape) if count else jnp.zeros(shape, x.dtype)

    results = f(*(jax.tree.map(functools.partial(fold, i), a) if batched[i] else a for i, a in enumerate(args)))
    return tuple(
        jax.tree.map(functools.partial(unfold, is_batched(pattern)), result)
        for pattern, result in zip(layout.outputs, results, strict=True)
    )
