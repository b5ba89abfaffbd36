"""`quantized_matmul` and `fused_projections`: checks and dispatch."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion
from jaxkern._common.layout import auto_devices
from jaxkern._gpu import lane_floats
from jaxkern._weights import compound, forms
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import TILE
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.projection import OPERANDS, Projection, result_count, weights_of
from jaxkern._weights.prologue import Prologue
from jaxkern._weights.weight import QuantizedWeight, Weight, stored


@promotion.standard
def quantized_matmul(
    x: ArrayLike,
    w: QuantizedWeight | LoraWeight | ArrayLike,
    *,
    implementation: dispatch.Implementation | None = None,
    config: ProjectionConfig | None = None,
) -> jax.Array:
    """`x @ w.T`, accumulated in float32, with the weight left packed.

    Args:
        x: `[..., K]`. Its dtype is the result's.
        w: `[N, K]`, quantised or dense, with or without an adapter. A quantised weight is frozen: it has no gradient.
        implementation: "mosaic", "xla", or None for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        `[..., N]`.

    Examples:
        >>> w = jaxkern.QuantizedWeight.quantize(jnp.full((16, 256), 0.5), "FP8")
        >>> y = jaxkern.quantized_matmul(jnp.ones((2, 256), jnp.bfloat16), w)
        >>> y.shape, float(y[0, 0])
        ((2, 16), 128.0)
    """
    shapes = checks.Shapes()
    x = shapes.floats("x", x, "*B K")
    projection = Projection(_checked_weight(shapes, "w", w, "N"), dtype=x.dtype)
    return _dispatch("quantized_matmul", x, Prologue(), [projection], implementation, config)[0]


@promotion.standard
def fused_projections(
    x: ArrayLike,
    projections: Sequence[Projection | QuantizedWeight | LoraWeight | ArrayLike],
    *,
    input_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    input_gate: ArrayLike | None = None,
    implementation: dispatch.Implementation | None = None,
    config: ProjectionConfig | None = None,
) -> tuple[Any, ...]:
    """Multiplies one `x` by several weights, in one launch if it has few rows.

    A projection's bits do not depend on what it is fused with, unless `config.jointly` allows it.

    Args:
        x: `[..., K]`.
        projections: a list or tuple, each item a `Projection` or just its `[N, K]` weight. Formats and N may differ.
        input_norm: `[K]`. First replaces `x` by its RMS norm, `x·rsqrt(mean(x²) + eps)·input_norm`.
        eps: added to the mean square.
        input_gate: `[..., K]`. Multiplies `x`, after any norm, by `sigmoid(input_gate)`.
        implementation: "mosaic", "xla", or None for the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        For each projection its result `[..., N]`, or the pair that its epilogue returns.
    """
    if not isinstance(projections, list | tuple):
        raise TypeError(f"projections is {type(projections).__name__}; it should be a list or tuple")
    shapes = checks.Shapes()
    x = shapes.floats("x", x, "*B K")
    if (eps := checks.number("eps", eps)) < 0:
        raise ValueError(f"eps is {eps}; it should not be negative")
    prologue = Prologue(
        None if input_norm is None else shapes.floats("input_norm", input_norm, "K"),
        None if input_gate is None else shapes.floats("input_gate", input_gate, "*B K"),
        0.0 if input_norm is None else eps,
    )
    checked = [_checked(x, f"projections[{i}]", projection) for i, projection in enumerate(projections)]
    return _dispatch("fused_projections", x, prologue, checked, implementation, config)


def _checked_weight(shapes: checks.Shapes, name: str, weight: Any, rows: str) -> AnyWeight:
    if not isinstance(weight, LoraWeight):
        return _checked_base(shapes, name, weight, rows)
    base = _checked_base(shapes, f"{name}.base", weight.base, rows)
    return LoraWeight(base, *weight.checked_factors(name))


def _checked_base(shapes: checks.Shapes, name: str, weight: Any, rows: str) -> Weight:
    if isinstance(weight, QuantizedWeight):
        shapes.match(name, weight.shape, f"{rows} K")
        return lax.stop_gradient(jax.tree.map(jnp.asarray, weight))
    if not isinstance(weight, jax.Array | np.ndarray):
        raise TypeError(f"{name} is {type(weight).__name__}; it should be a QuantizedWeight or an array")
    dense = shapes.floats(name, weight, f"{rows} K")
    if 0 in dense.shape:
        raise ValueError(f"{name} has shape {dense.shape}; it should have at least one row and one column")
    return dense


def _checked(x: jax.Array, name: str, projection: Any) -> Projection:
    shapes = checks.Shapes()
    shapes.match("x", x.shape, "*B K")
    if not isinstance(projection, Projection):
        return Projection(_checked_weight(shapes, name, projection, "N"), dtype=x.dtype)
    weight = _checked_weight(shapes, f"{name}.weight", projection.weight, "N")
    up = None if projection.up is None else _checked_weight(shapes, f"{name}.up", projection.up, "N")
    wanted = OPERANDS.get(projection.epilogue)
    if wanted is None or len(wanted) != len(projection.operands):
        raise ValueError(
            f"{name} has the epilogue {projection.epilogue!r}; it should get one from Projection's methods"
        )
    operands = []
    for (key, axes), operand in zip(wanted.items(), projection.operands, strict=True):
        flat = axes == "B 1" and np.ndim(operand) < x.ndim
        operand = shapes.floats(f"{name}'s {key}", operand, "*B" if flat else axes.replace("B", "*B"))
        operands.append(operand[..., None] if flat else operand)
    dtype = x.dtype if projection.dtype is None else jax.dtypes.canonicalize_dtype(projection.dtype)
    checks.float_dtype(f"{name}.dtype", dtype)
    return dataclasses.replace(projection, weight=weight, up=up, dtype=dtype, operands=tuple(operands))


def _obstacles(x: jax.Array, prologue: Prologue, projections: Sequence[Projection]) -> list[str | None]:
    found = [dispatch.needs_16_bits("x", x)]
    if any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(prologue)):
        found.append(f"input_norm or input_gate is float64, and the kernels take {', '.join(lane_floats.DTYPES)}")
    if x.shape[-1] % 8:
        found.append(f"K is {x.shape[-1]}, and the kernels need a multiple of 8")
    for projection in projections:
        for codec, _ in map(stored, weights_of(projection)):
            if (group := codec.scale_run) % 8:
                found.append(f"an {codec.name} weight has groups of {group}, and the kernels need a multiple of 8")
        floats = [projection.dtype, *(leaf.dtype for leaf in jax.tree.leaves(projection))]
        if any(dtype == jnp.float64 for dtype in floats):
            found.append(f"a projection has float64 in it, and the kernels take {', '.join(lane_floats.DTYPES)}")
    return list(dict.fromkeys(found))


def _split_of(projection: Projection) -> Any:
    """The axes of an explicit mesh over which a projection's outputs are split, or None."""
    axes = [(leaf, 0) for leaf in jax.tree.leaves(weights_of(projection))]
    operands = zip(projection.operands, OPERANDS[projection.epilogue].values(), strict=True)
    axes += [(operand, operand.ndim - 1) for operand, pattern in operands if pattern.endswith("N")]
    entries = (entry for leaf, axis in axes for entry in tuple(jax.typeof(leaf).sharding.spec)[axis : axis + 1])
    split = next(filter(None, entries), None)
    for weight in weights_of(projection):
        if split and isinstance(weight, QuantizedWeight) and weight.fill[0]:
            raise ValueError(f"a weight has shape {weight.shape}; to be sharded, its N should be a multiple of {TILE}")
    return split


def _dispatch(
    name: str, x: jax.Array, prologue: Prologue, projections: list[Projection], implementation: Any, config: Any
) -> tuple:
    config = ProjectionConfig() if config is None else checks.instance("config", config, ProjectionConfig)
    if any(map(compound.is_compound, projections)):
        dispatch.in_xla(name, "adapter or act-order weight", "its product with b, gather and epilogue have no kernel")
        run = lambda x, plain: _dispatch(name, x, Prologue(), plain, implementation, config)
        return compound.project(
            forms.apply_prologue(name, x, prologue, "a weight is no single product"), projections, run
        )
    choice = dispatch.choose(name, implementation, *_obstacles(x, prologue, projections))
    # One launch splits all its weights alike. Those that are split differently, or cannot be as far, get their own.
    groups: dict[Any, list[int]] = {}
    if (devices := auto_devices(x, prologue, projections)) > 1:
        x, prologue = forms.apply_prologue(name, x, prologue, "on Auto axes the compiler may split K"), Prologue()
    for i, projection in enumerate(projections):
        groups.setdefault((_split_of(projection), math.gcd(devices, forms.row_units(projection))), []).append(i)
    results: dict[int, Any] = {}
    for members in groups.values():
        flat = iter(forms.project(choice, config, x, prologue, [projections[i] for i in members]))
        for i in members:
            results[i] = (next(flat), next(flat)) if result_count(projections[i]) == 2 else next(flat)
    return tuple(results[i] for i in range(len(projections)))
