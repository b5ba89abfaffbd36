"""`quantized_matmul` and `fused_projections`: checks, dispatch and gradients."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.layout import Layout, auto_devices
from jaxkern._gpu import lane_floats
from jaxkern._weights import compound, dense_product, xla
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.formats.layout import TILE
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.mosaic import few_rows, many_rows, route, staging, unpack
from jaxkern._weights.projection import OPERANDS, Projection, is_linear, product_dtype, result_count, weights_of
from jaxkern._weights.prologue import Prologue
from jaxkern._weights.weight import QuantizedWeight, Weight, stored

PROJECTION_RESIDUALS = "jaxkern_projection_residuals"
_NO_EPILOGUE = "with many rows, only a large dense gate/up pair has it in a kernel"
_OPERAND_PATTERNS = {"N": "n", "B N": "B n", "B 1": "B ."}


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


def _row_units(projection: Projection) -> int:
    """A number that the parts into which a projection's outputs are split have to divide."""
    weights = weights_of(projection)
    if any(isinstance(weight, QuantizedWeight) and weight.fill[0] for weight in weights):
        return 1
    return math.gcd(*(len(leaf) for leaf in jax.tree.leaves(weights)))


def _dispatch(
    name: str, x: jax.Array, prologue: Prologue, projections: list[Projection], implementation: Any, config: Any
) -> tuple:
    config = ProjectionConfig() if config is None else checks.instance("config", config, ProjectionConfig)
    if any(map(compound.is_compound, projections)):
        dispatch.in_xla(name, "adapter or act-order weight", "its product with b, gather and epilogue have no kernel")
        run = lambda x, plain: _dispatch(name, x, Prologue(), plain, implementation, config)
        return compound.project(_in_xla(name, x, prologue, "a weight is no single product"), projections, run)
    choice = dispatch.choose(name, implementation, *_obstacles(x, prologue, projections))
    # One launch splits all its weights alike. Those that are split differently, or cannot be as far, get their own.
    groups: dict[Any, list[int]] = {}
    if (devices := auto_devices(x, prologue, projections)) > 1:
        x, prologue = _in_xla(name, x, prologue, "on Auto axes the compiler may split K"), Prologue()
    for i, projection in enumerate(projections):
        groups.setdefault((_split_of(projection), math.gcd(devices, _row_units(projection))), []).append(i)
    results: dict[int, Any] = {}
    for members in groups.values():
        flat = iter(_run(choice, config, x, prologue, [projections[i] for i in members]))
        for i in members:
            results[i] = (next(flat), next(flat)) if result_count(projections[i]) == 2 else next(flat)
    return tuple(results[i] for i in range(len(projections)))


def _in_xla(operation: str, x: jax.Array, prologue: Prologue, reason: str) -> jax.Array:
    """`x` after the prologue."""
    if prologue:
        dispatch.in_xla(operation, "input norm or gate", reason)
    return prologue.apply(x)


def _layout(x: jax.Array, projections: Sequence[Projection]) -> Layout:
    """For `x`, the prologue's arrays, and then each projection's weights and operands as arguments of their own."""
    # Bare products of dense weights can be summed over parts of K, as a layer that follows sharded heads needs.
    is_bare = all(p.epilogue is None and p.up is None and isinstance(p.weight, jax.Array) for p in projections)
    columns = "k" if is_bare else "."
    inputs, weights, frozen = {"x": f"B {columns}", "input_norm": ".", "input_gate": "B ."}, ["input_norm"], set()
    for i, projection in enumerate(projections):
        for key, weight in zip((f"weight {i}", f"up weight {i}"), weights_of(projection), strict=False):
            inputs[key] = f"n {columns} ..."
            weights.append(key)
            if isinstance(weight, QuantizedWeight):
                frozen.add(key)
        inputs |= {f"{key} {i}": _OPERAND_PATTERNS[axes] for key, axes in OPERANDS[projection.epilogue].items()}
    outputs = ("B n",) * sum(map(result_count, projections))
    units = {"n": math.gcd(*map(_row_units, projections)), "k": x.shape[-1] // math.gcd(x.shape[-1], 8)}
    differentiable = tuple(key for key in inputs if key not in frozen)
    return Layout(inputs, outputs, differentiable=differentiable, weights=tuple(weights), units=units, auto_only=("k",))


def _rebuild(like: Sequence[tuple], parts: Sequence[Any]) -> list[Projection]:
    rest, projections = iter(parts), []
    for count, dtype, epilogue in like:
        weights, operands = (tuple(itertools.islice(rest, n)) for n in (count, len(OPERANDS[epilogue])))
        projections.append(Projection(*weights, dtype=dtype, epilogue=epilogue, operands=operands))
    return projections


def _multiply(operation: str, x: jax.Array, projection: Projection, weight: Weight) -> jax.Array:
    """One product of many rows."""
    dtype = product_dtype(projection, x.dtype)
    if not isinstance(weight, QuantizedWeight):
        reason = f"with {len(x)} rows, a dense weight goes to XLA's matmul"
    elif tiling := route.tiling(x, weight, dtype):
        return many_rows.multiply(x, [weight], dtype, tiling)[0]
    else:
        reason = f"a kernel unpacks the {weight.format} weight first, since {route.why_unpacked(x, weight, dtype)}"
    dispatch.in_xla(operation, f"product with {list(weight.shape)}", reason)
    return xla.multiply(x, projection, weight, unpack.unpack)


def _project_together(
    operation: str, x: jax.Array, projections: list[Projection], launch: route.Shared
) -> dict[int, list[jax.Array]]:
    """The results of the launch's members."""
    if launch.dtype != x.dtype:
        dispatch.in_xla(operation, "epilogue", _NO_EPILOGUE)
    weights: dict[int, Any] = {i: weights_of(projections[i]) for i in launch.members}
    products = iter(many_rows.multiply(x, [w for own in weights.values() for w in own], launch.dtype, launch.tiling))
    return {i: xla.epilogue(projections[i], [next(products) for _ in own], x.dtype) for i, own in weights.items()}


def _project_many(operation: str, x: jax.Array, projection: Projection) -> list[jax.Array]:
    """One projection of many rows."""
    if dense_product.suits_gated(x, projection):
        return dense_product.gated(x, projection.weight, projection.up)
    if projection.epilogue or projection.up is not None:
        dispatch.in_xla(operation, "epilogue", _NO_EPILOGUE)
    return xla.project(x, [projection], functools.partial(_multiply, operation))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    choice: dispatch.Choice, config: ProjectionConfig, x: jax.Array, prologue: Prologue, projections: list[Projection]
) -> tuple:
    layout, eps, name = _layout(x, projections), prologue.eps, choice.operation
    rebuild = functools.partial(_rebuild, [(len(weights_of(p)), p.dtype, p.epilogue) for p in projections])

    def portable(x: jax.Array, norm: Any, gate: Any, *parts: Any) -> tuple:
        return tuple(xla.project(Prologue(norm, gate, eps).apply(x), rebuild(parts)))

    def forward(x: jax.Array, norm: Any, gate: Any, *parts: Any, keep: bool) -> tuple:
        given, first = rebuild(parts), Prologue(norm, gate, eps)
        launches = route.shared(x, given, config)
        sharing = {i for launch in launches for i in launch.members}
        routed = [(p, i not in sharing and route.has_few_rows(x, p, config)) for i, p in enumerate(given)]
        few = [p for p, is_few in routed if is_few]
        obstacle = "only the kernel for few rows has them" if len(few) < len(routed) else None
        if obstacle := obstacle or staging.obstacle(x, first, config):
            x, first = _in_xla(choice.operation, x, first, obstacle), Prologue()
        fused = iter(few_rows.project(x, first, few, config) if few else ())
        results = {i: ys for launch in launches for i, ys in _project_together(name, x, given, launch).items()}
        for i, (p, is_few) in enumerate(routed):
            if i not in sharing:
                results[i] = list(itertools.islice(fused, result_count(p))) if is_few else _project_many(name, x, p)
        return tuple(y for i in range(len(given)) for y in results[i])

    def backward(x: jax.Array, norm: Any, gate: Any, *rest: Any) -> tuple:
        dispatch.in_xla(choice.operation, "backward pass", "its products are dense; a kernel unpacks quantised weights")
        parts, cotangents = rest[: -len(layout.outputs)], rest[-len(layout.outputs) :]
        frozen = [isinstance(part, QuantizedWeight) for part in parts]
        # Tied to the cotangents, what the forward pass made of its arguments is made again now, and not kept.
        # The barrier has a price: it writes out the zeros that stand for an unused result's cotangent.
        if any(frozen) or not all(map(is_linear, projections)):
            parts, cotangents = lax.optimization_barrier((parts, cotangents))
        if prologue:
            x, gate, first = lax.optimization_barrier((x, gate, cotangents[0]))
            cotangents = first, *cotangents[1:]
        dense = [
            unpack.unpack(part, x.dtype) if is_frozen else part for part, is_frozen in zip(parts, frozen, strict=True)
        ]
        # A lone product has none to be merged with. Then `dx` does not wait for the changed `x`.
        multiply = functools.partial(xla.multiply, apart=sum(len(weights_of(p)) for p in projections) > 1)
        project = lambda x, *parts: tuple(xla.project(x, rebuild(parts), multiply))
        changed, pull_back = Prologue(norm, gate, eps).vjp(x)
        dchanged, *gradients = jax.vjp(project, changed, *dense)[1](cotangents)
        dx, dprologue = pull_back(dchanged)
        learned = (d for d, is_frozen in zip(gradients, frozen, strict=True) if not is_frozen)
        return dx, dprologue.norm, dprologue.gate, *learned

    return dispatch.run(
        choice,
        functools.partial(transforms.kernel_with_vjp, forward, backward, layout, name=PROJECTION_RESIDUALS),
        functools.partial(transforms.portable, portable, layout),
        *(x, prologue.norm, prologue.gate),
        *(part for p in projections for part in (*weights_of(p), *p.operands)),
    )
