"""Routed experts as a sort, a gather, three grouped products and a weighted sum, all of which JAX differentiates.

With XLA's products this is the portable form. With the kernels', it serves the weights that the fused ones cannot take:
those with an adapter, or with act-order columns.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._common.masking import only
from jaxkern._experts import schedule
from jaxkern._experts.schedule import Groups
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.projection import swiglu
from jaxkern._weights.weight import QuantizedWeight, Weight


@dataclasses.dataclass(frozen=True)
class Product:
    """A grouped product of plain weights, whose sizes have to be multiples of `granule`."""

    plain: Callable[[jax.Array, Weight, Groups], jax.Array]
    granule: int = 1

    def __call__(self, x: jax.Array, w: AnyWeight, groups: Groups) -> jax.Array:
        if isinstance(w, LoraWeight):
            fill = 0, -w.a.shape[1] % self.granule
            a, b = jnp.pad(w.a, ((0, 0), fill, (0, 0))), jnp.pad(w.b, ((0, 0), (0, 0), fill))
            return self(x, w.base, groups) + self.plain(self.plain(x, a, groups), b, groups)
        if isinstance(w, QuantizedWeight) and w.order is not None:
            owner = jnp.sum(jnp.arange(len(x), dtype=jnp.int32)[:, None] >= groups.ends[None, :-1], 1)
            x, w = jnp.take_along_axis(x, w.order[owner], 1), dataclasses.replace(w, order=None)
        return self.plain(x, w, groups)


def is_plain(w: AnyWeight) -> bool:
    return not isinstance(w, LoraWeight) and getattr(w, "order", None) is None


def routed_experts(
    multiply: Product, x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: AnyWeight
) -> jax.Array:
    """For `x [tokens, hidden]`."""
    order, rows, groups = schedule.route(experts, stacks[0].shape[0])
    wide, named = jnp.float64 if x.dtype == jnp.float64 else jnp.float32, rows >= 0
    # Both gathers take a row at most once, so that their gradients add nothing up in an order that could change.
    sorted_x = jnp.repeat(x.astype(wide), experts.shape[1], 0).astype(x.dtype).at[order].get(unique_indices=True)
    inner = swiglu(*(multiply(sorted_x, w, groups).astype(wide) for w in stacks[:2]))
    results = multiply(inner.astype(x.dtype), stacks[2], groups)
    terms = only(named, results.at[rows].get(mode="clip")).astype(wide) * only(named, weights).astype(wide)[..., None]
    return terms.sum(1).astype(x.dtype)
