"""`routed_experts` and `grouped_matmul`: checks, dispatch and sharding."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.layout import Layout, auto_devices, shard_count
from jaxkern._experts import composed, forms, schedule, xla
from jaxkern._experts.config import ExpertsConfig
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.weight import QuantizedWeight, Weight

EXPERT_RESIDUALS = "jaxkern_expert_residuals"
_STACK = "e ..."
# `numbers` is `arange(E)`, from which a device reads which experts it holds; None unless they are sharded.
_ROUTED = Layout(
    {"x": "B .", "experts": "B .", "weights": "B .", "w_gate": _STACK, "w_up": _STACK, "w_down": _STACK}
    | {"numbers": "e"},
    outputs=("B .",),
    # The products of gate and up, in one device's sorted order: they belong to the batch, not to any token. The last
    # is always None. Since it lacks B, `vmap` sorts each example on its own, as it will in the backward pass.
    residuals=("B e . .", "B e . .", "e"),
    differentiable=("x", "weights", "w_gate", "w_up", "w_down"),
    weights=("w_gate", "w_up", "w_down"),
    units={"B": 1, "e": 1},
)
# On `Auto` axes the two passes may be split differently, and so the backward pass makes those products again.
_ROUTED_ON_AUTO = dataclasses.replace(_ROUTED, residuals=(), units={})
_GROUPED = Layout(
    {"x": ". .", "w": _STACK, "group_sizes": "e"}, outputs=(". .",), differentiable=("x", "w"), weights=("w",)
)
# `Auto` axes may split the rows too. `rows` is `arange(M)`.
_GROUPED_ON_AUTO = Layout(
    {"x": "m .", "w": _STACK, "group_sizes": ".", "numbers": "e", "rows": "m"}, outputs=("m .",), weights=("w",)
)
_XLA_PRODUCT = composed.Product(xla.multiply)


@promotion.standard
def routed_experts(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_gate: QuantizedWeight | LoraWeight | ArrayLike,
    w_up: QuantizedWeight | LoraWeight | ArrayLike,
    w_down: QuantizedWeight | LoraWeight | ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
    config: ExpertsConfig | None = None,
) -> jax.Array:
    """`Σ_j weights[j] · w_down[e]·(silu(w_gate[e]·x) ⊙ (w_up[e]·x))`, where `e = experts[j]`.

    No token is dropped for capacity. Gradients reach `x`, `weights` and the dense matrices.

    Args:
        x: `[..., hidden]`. Its dtype is the result's.
        experts: integers `[..., k]`. One outside `[0, E)` adds nothing, and a repeat counts twice.
        weights: `[..., k]`, used as they are: normalise them first if the model does.
        w_gate, w_up: `[E, inner, hidden]`, each quantised or dense, with or without an adapter.
        w_down: `[E, hidden, inner]`, likewise.
        implementation: "mosaic", "xla", or None for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        `[..., hidden]`.

    Examples:
        Each of 5 tokens takes the best 2 of 4 experts:

        >>> x, router = jnp.ones((5, 32)), jax.random.normal(jax.random.key(0), (4, 32))
        >>> w_gate, w_up, w_down = jnp.ones((4, 16, 32)), jnp.ones((4, 16, 32)), jnp.ones((4, 32, 16))
        >>> scores, experts = jax.lax.top_k(x @ router.T, 2)
        >>> jaxkern.routed_experts(x, experts, jax.nn.softmax(scores), w_gate, w_up, w_down).shape
        (5, 32)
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
    choice = dispatch.choose("routed_experts", implementation, *forms.obstacles(x, stacks, weights))
    return _routed(choice, _checked_config(config), x, experts, weights, *stacks)


@promotion.standard
def grouped_matmul(
    x: ArrayLike,
    w: QuantizedWeight | LoraWeight | ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
    config: ExpertsConfig | None = None,
) -> jax.Array:
    """Multiplies the first `group_sizes[0]` rows of `x` by `w[0].T`, the next `group_sizes[1]` by `w[1].T`, and so on.

    Args:
        x: `[M, K]`. Its dtype is the result's.
        w: `[E, N, K]`, quantised or dense, with or without an adapter. A quantised weight has no gradient.
        group_sizes: integers `[E]`. A negative size counts as 0, and the groups stop at row `M`.
        implementation: "mosaic", "xla", or None for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        `[M, N]`, with zeros in the rows past the last group.

    Examples:
        >>> w = jnp.array([10.0, 20.0]).reshape(2, 1, 1)
        >>> print(jaxkern.grouped_matmul(jnp.ones((4, 1)), w, jnp.array([1, 2])).ravel())
        [10. 20. 20.  0.]
    """
    shapes = checks.Shapes()
    x, stack = shapes.floats("x", x, "M K"), _checked_stack(shapes, "w", w, "E N K")
    sizes = shapes.indices("group_sizes", group_sizes, "E")
    choice = dispatch.choose("grouped_matmul", implementation, *forms.obstacles(x, [stack]))
    return _grouped(choice, _checked_config(config), x, stack, sizes)


def _checked_config(config: Any) -> ExpertsConfig:
    return ExpertsConfig() if config is None else checks.instance("config", config, ExpertsConfig)


def _checked_stack(shapes: checks.Shapes, name: str, stack: Any, pattern: str) -> AnyWeight:
    if isinstance(stack, LoraWeight):
        return LoraWeight(_checked_base(shapes, f"{name}.base", stack.base, pattern), *stack.checked_factors(name))
    return _checked_base(shapes, name, stack, pattern)


def _checked_base(shapes: checks.Shapes, name: str, stack: Any, pattern: str) -> Weight:
    if isinstance(stack, QuantizedWeight):
        shapes.match(name, stack.shape, pattern)
        stack = jax.lax.stop_gradient(jax.tree.map(jnp.asarray, stack))
    elif isinstance(stack, jax.Array | np.ndarray):
        stack = shapes.floats(name, stack, pattern)
    else:
        raise TypeError(f"{name} is {type(stack).__name__}; it should be a QuantizedWeight or an array")
    if 0 in stack.shape:
        raise ValueError(f"{name} has shape {stack.shape}; it should have at least one expert, row and column")
    return stack


def _held(experts: jax.Array, numbers: jax.Array | None) -> jax.Array:
    """`experts`, counted from the first one that this device holds."""
    return experts if numbers is None else jnp.maximum(experts, -1) - numbers[0]


def _kernel_product(config: ExpertsConfig) -> composed.Product:
    passes = [functools.partial(f, config) for f in (forms.grouped_forward, forms.grouped_backward)]
    plain = lambda *args: transforms.kernel_with_vjp(passes[0], passes[1], _GROUPED, *args, name=EXPERT_RESIDUALS)[0]
    return composed.Product(plain, SIZE)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _routed(
    choice: dispatch.Choice,
    config: ExpertsConfig,
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    *stacks: AnyWeight,
) -> jax.Array:
    is_auto = auto_devices(x, experts, weights, stacks) > 1
    is_sharded = is_auto or any(shard_count(leaf, 0) > 1 for leaf in jax.tree.leaves(stacks))
    numbers = jnp.arange(stacks[0].shape[0], dtype=jnp.int32) if is_sharded else None
    layout = _ROUTED_ON_AUTO if is_auto else _ROUTED

    def in_steps(multiply: composed.Product, x: jax.Array, experts: jax.Array, weights: jax.Array, *rest: Any) -> tuple:
        *stacks, numbers = rest
        return (composed.routed_experts(multiply, x, _held(experts, numbers), weights, *stacks),)

    def forward(x: jax.Array, experts: jax.Array, weights: jax.Array, *rest: Any, keep: bool) -> tuple:
        *stacks, numbers = rest
        y, *kept = forms.routed_forward(config, x, _held(experts, numbers), weights, *stacks, keep=keep)
        return (y, *(product.reshape(len(x), 1, experts.shape[1], -1) for product in kept), None) if keep else (y,)

    def backward(x: jax.Array, experts: jax.Array, weights: jax.Array, *rest: Any) -> tuple:
        *stacks, numbers, gate, up, _, dy = rest
        kept = [product.reshape(experts.size, -1) for product in (gate, up)]
        return forms.routed_backward(config, x, _held(experts, numbers), weights, stacks, kept, dy)

    def forward_alone(*args: Any, keep: bool) -> tuple:
        return forward(*args, keep=False)

    def both_passes(*args: Any) -> tuple:
        return backward(*args[:-1], *forward(*args[:-1], keep=True)[1:], args[-1])

    def kernels(*args: Any) -> tuple:
        if all(map(composed.is_plain, stacks)):
            passes = (forward_alone, both_passes) if is_auto else (forward, backward)
            return transforms.kernel_with_vjp(passes[0], passes[1], layout, *args, name=EXPERT_RESIDUALS)
        reason = "with an adapter or an act-order weight, the kernels run only the grouped products"
        dispatch.in_xla(choice.operation, "sort, activation and sum", reason)
        return transforms.portable(functools.partial(in_steps, _kernel_product(config)), layout, *args)

    portable = functools.partial(transforms.portable, functools.partial(in_steps, _XLA_PRODUCT), layout)
    return dispatch.run(choice, kernels, portable, x, experts, weights, *stacks, numbers)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _grouped(choice: dispatch.Choice, config: ExpertsConfig, x: jax.Array, w: AnyWeight, sizes: jax.Array) -> jax.Array:
    if not (total := len(x)):
        return jnp.zeros_like(x, shape=(0, w.shape[1]))

    def with_own_rows(multiply: composed.Product, part: jax.Array, w: AnyWeight, *indices: jax.Array) -> tuple:
        sizes, numbers, rows = indices
        own = lambda bounds: (bounds[numbers] - rows[0]).clip(0, len(part))
        return (multiply(part, w, jax.tree.map(own, schedule.groups_of(sizes, total))),)

    def on_each_device(multiply: composed.Product, *args: Any) -> jax.Array:
        return transforms.portable(lambda *own: (multiply(*own),), _GROUPED, *args)[0]

    if auto_devices(x, w, sizes) > 1:
        products = (functools.partial(with_own_rows, product) for product in (_kernel_product(config), _XLA_PRODUCT))
        with_kernels, with_xla = (functools.partial(transforms.portable, f, _GROUPED_ON_AUTO) for f in products)
        numbers, rows = (jnp.arange(count, dtype=jnp.int32) for count in (len(sizes), total))
        return dispatch.run(choice, with_kernels, with_xla, x, w, sizes, numbers, rows)[0]

    kernels, portable = _kernel_product(config), functools.partial(on_each_device, _XLA_PRODUCT)
    form = kernels if composed.is_plain(w) else functools.partial(on_each_device, kernels)
    return dispatch.run(choice, form, portable, x, w, schedule.groups_of(sizes, len(x)))
