"""Projections that no one kernel makes: those with an adapter, or with an act-order weight.

They are taken apart into bare products, which run as any others do, and XLA puts them together:

    base + b @ a      base·x + b·(a·x), where `base` and `a` join the launch of the call's other projections
    act-order         the stored matrix times x with its columns gathered, in a launch of its own

JAX differentiates, maps and shards what is between the products.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import auto_devices
from jaxkern._weights import xla
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.projection import Projection, given_weights, product_dtype
from jaxkern._weights.weight import QuantizedWeight, sort_columns

type Run = Callable[[jax.Array, list[Projection]], tuple]
"""Gives the result of each of some projections that are not compound."""


def is_compound(projection: Projection) -> bool:
    return any(isinstance(weight, LoraWeight) or _has_order(weight) for weight in given_weights(projection))


def project(x: jax.Array, projections: Sequence[Projection], run: Run) -> tuple:
    """The result of each projection of `x [..., K]`, or the pair that its epilogue returns."""
    parts = [_parts(p, x) if is_compound(p) else [p] for p in projections]
    together = [part for own in parts for part in own if not is_compound(part)]
    # A launch splits its weights alike, and on `Auto` axes nothing else keeps an adapter's rank whole.
    launches = [[part] for part in together] if auto_devices(x, projections) > 1 else [together]
    shared = iter([product for launch in launches if launch for product in run(x, launch)])

    def result(part: Any) -> Any:
        if not is_compound(part):
            return next(shared)
        gathered, weight = sort_columns(x, part.weight)
        return run(gathered, [Projection(weight, dtype=part.dtype)])[0]

    results = [list(map(result, own)) for own in parts]
    return tuple(
        _join(x.dtype, p, own) if is_compound(p) else own[0] for p, own in zip(projections, results, strict=True)
    )


def _has_order(weight: AnyWeight) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.order is not None


def _parts(projection: Projection, x: jax.Array) -> list[Projection]:
    dtype, parts = product_dtype(projection, x.dtype), []
    for weight in given_weights(projection):
        if isinstance(weight, LoraWeight):
            parts += [Projection(weight.base, dtype=dtype), Projection(_whole(weight.a, 0), dtype=x.dtype)]
        else:
            parts.append(Projection(weight, dtype=dtype))
    return parts


def _whole(x: jax.Array, axis: int) -> jax.Array:
    """On an explicit mesh, gathers an adapter's rank, which a spec that is meant for N splits in `a`."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec)
    return jax.reshard(x, sharding.update(spec=jax.P(*spec[:axis], None, *spec[axis + 1 :]))) if any(spec) else x


@functools.partial(jax.jit, static_argnums=0)
def _join(x_dtype: jnp.dtype, projection: Projection, results: list[jax.Array]) -> Any:
    wide, rest, products = wide_dtype(x_dtype), iter(results), []
    for weight in given_weights(projection):
        product = next(rest)
        if isinstance(weight, LoraWeight):
            added = xla.times(next(rest), _whole(weight.b, 1).astype(x_dtype), wide)
            product = (product.astype(wide) + added).astype(product.dtype)
        products.append(product)
    finished = xla.epilogue(projection, products, x_dtype)
    return tuple(finished) if len(finished) == 2 else finished[0]
