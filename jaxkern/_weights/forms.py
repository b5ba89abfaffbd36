"""The projections in kernels and in XLA, with their gradients and the way that they are split over devices."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxkern._common import dispatch, transforms
from jaxkern._common.layout import Layout
from jaxkern._weights import dense_product, xla
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.mosaic import few_rows, many_rows, route, staging, unpack
from jaxkern._weights.projection import OPERANDS, SUMS, Projection, is_linear, product_dtype, result_count, weights_of
from jaxkern._weights.prologue import Prologue
from jaxkern._weights.weight import QuantizedWeight, Weight

PROJECTION_RESIDUALS = "jaxkern_projection_residuals"
_NO_EPILOGUE = "with many rows, only a large dense gate/up pair has it in a kernel"
_NO_SUM = "with many rows, the residual is added in a kernel only for a dense weight whose tiles fill the GPU"
_OPERAND_PATTERNS = {"N": "n", "B N": "B n", "B 1": "B ."}


def row_units(projection: Projection) -> int:
    """A number that the parts into which a projection's outputs are split have to divide."""
    weights = weights_of(projection)
    if any(isinstance(weight, QuantizedWeight) and weight.fill[0] for weight in weights):
        return 1
    return math.gcd(*(len(leaf) for leaf in jax.tree.leaves(weights)))


def apply_prologue(operation: str, x: jax.Array, prologue: Prologue, reason: str) -> jax.Array:
    """`x` after the prologue, which XLA applies."""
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
    units = {"n": math.gcd(*map(row_units, projections)), "k": x.shape[-1] // math.gcd(x.shape[-1], 8)}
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
    is_sum = projection.epilogue in SUMS and x.dtype == projection.dtype == projection.operands[0].dtype
    if is_sum and projection.up is None and dense_product.suits_added(len(x), projection.weight):
        return [dense_product.added(x, projection.weight, *projection.operands)]
    if projection.epilogue or projection.up is not None:
        dispatch.in_xla(operation, "epilogue", _NO_SUM if is_sum else _NO_EPILOGUE)
    return xla.project(x, [projection], functools.partial(_multiply, operation))


@functools.partial(jax.jit, static_argnums=(0, 1))
def project(
    choice: dispatch.Choice, config: ProjectionConfig, x: jax.Array, prologue: Prologue, projections: list[Projection]
) -> tuple:
    """The results, in one flat tuple, of projections that are split over devices alike."""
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
            x, first = apply_prologue(choice.operation, x, first, obstacle), Prologue()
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
        products = lambda x, *parts: tuple(xla.project(x, rebuild(parts), multiply))
        changed, pull_back = Prologue(norm, gate, eps).vjp(x)
        dchanged, *gradients = jax.vjp(products, changed, *dense)[1](cotangents)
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
