"""`routed_experts` and `grouped_matmul`: checks, dispatch and sharding."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, transforms
from jaxkern._common.layout import Layout, shard_count
from jaxkern._experts import schedule, xla, xla_products
from jaxkern._experts.schedule import Groups
from jaxkern._weights.weight import QuantizedWeight, Weight

_STACK = "e ..."
# `numbers` is `arange(E)`, from which a device reads which experts it holds; None unless they are sharded.
_ROUTED = Layout(
    {"x": "B .", "experts": "B .", "weights": "B .", "w_gate": _STACK, "w_up": _STACK, "w_down": _STACK}
    | {"numbers": "e"},
    outputs=("B .",),
)
_GROUPED = Layout({"x": ". .", "w": _STACK, "group_sizes": "e"}, outputs=(". .",))


def routed_experts(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_gate: QuantizedWeight | ArrayLike,
    w_up: QuantizedWeight | ArrayLike,
    w_down: QuantizedWeight | ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
) -> jax.Array:
    """`Σ_j weights[j] · w_down[e]·(silu(w_gate[e]·x) ⊙ (w_up[e]·x))`, where `e = experts[j]`.

    No token is dropped for capacity. Gradients reach `x`, `weights` and the dense matrices.

    Args:
        x: `[..., hidden]`. Its dtype is the result's.
        experts: integers `[..., k]`. One outside `[0, E)` adds nothing, and a repeat counts twice.
        weights: `[..., k]`, used as they are: normalise them first if the model does.
        w_gate, w_up: `[E, inner, hidden]`, each quantised or dense.
        w_down: `[E, hidden, inner]`, quantised or dense.
        implementation: "mosaic", "xla", or None for the fastest that applies.

    Returns:
        `[..., hidden]`.
    """
    shapes = checks.Shapes()
    x = shapes.floats("x", x, "*B hidden")
    experts, weights = shapes.indices("experts", experts, "*B k"), shapes.floats("weights", weights, "*B k")
    stacks = (
        _checked_stack(shapes, "w_gate", w_gate, "E inner hidden"),
        _checked_stack(shapes, "w_up", w_up, "E inner hidden"),
        _checked_stack(shapes, "w_down", w_down, "E hidden inner"),
    )
    if not shapes["k"]:
        raise ValueError(f"experts has shape {experts.shape}; each token should pick at least one expert")
    choice = dispatch.choose("routed_experts", implementation, "it has no kernels")
    return _routed(choice, x, experts, weights, *stacks)


def grouped_matmul(
    x: ArrayLike,
    w: QuantizedWeight | ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
) -> jax.Array:
    """Multiplies the first `group_sizes[0]` rows of `x` by `w[0].T`, the next `group_sizes[1]` by `w[1].T`, and so on.

    Args:
        x: `[M, K]`. Its dtype is the result's.
        w: `[E, N, K]`, quantised or dense. A quantised weight is frozen: it has no gradient.
        group_sizes: integers `[E]`. A negative size counts as 0, and the groups stop at row `M`.
        implementation: "mosaic", "xla", or None for the fastest that applies.

    Returns:
        `[M, N]`, with zeros in the rows past the last group.
    """
    shapes = checks.Shapes()
    x, stack = shapes.floats("x", x, "M K"), _checked_stack(shapes, "w", w, "E N K")
    sizes = shapes.indices("group_sizes", group_sizes, "E")
    choice = dispatch.choose("grouped_matmul", implementation, "it has no kernels")
    return _grouped(choice, x, stack, sizes)


def _checked_stack(shapes: checks.Shapes, name: str, stack: Any, pattern: str) -> Weight:
    if isinstance(stack, QuantizedWeight):
        shapes.match(name, stack.shape, pattern)
        stack = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, stack))
    else:
        stack = shapes.floats(name, stack, pattern)
    if 0 in stack.shape:
        raise ValueError(f"{name} has shape {stack.shape}; it should have at least one expert, row and column")
    return stack


def _held(experts: jax.Array, numbers: jax.Array | None) -> jax.Array:
    """`experts`, counted from the first one that this device holds."""
    return experts if numbers is None else jnp.maximum(experts, -1) - numbers[0]


@functools.partial(jax.jit, static_argnums=0)
def _routed(choice: dispatch.Choice, x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: Weight) -> Any:
    is_sharded = any(shard_count(leaf, 0) > 1 for leaf in jax.tree.leaves(stacks))
    numbers = jnp.arange(stacks[0].shape[0], dtype=jnp.int32) if is_sharded else None

    def portable(x: jax.Array, experts: jax.Array, weights: jax.Array, *rest: Any) -> tuple:
        return (xla.routed_experts(x, _held(experts, rest[3]), weights, *rest[:3]),)

    return transforms.portable(portable, _ROUTED, x, experts, weights, *stacks, numbers)[0]


@functools.partial(jax.jit, static_argnums=0)
def _grouped(choice: dispatch.Choice, x: jax.Array, w: Weight, sizes: jax.Array) -> jax.Array:
    if not len(x):
        return jnp.zeros_like(x, shape=(0, w.shape[1]))

    def portable(x: jax.Array, w: Weight, groups: Groups) -> tuple:
        return (xla_products.multiply(x, w, groups),)

    return transforms.portable(portable, _GROUPED, x, w, schedule.groups_of(sizes, len(x)))[0]
