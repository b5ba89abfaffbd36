"""Routed experts in XLA: sort the picks, gather their rows, three grouped products, and a weighted sum."""

import jax
import jax.numpy as jnp

from jaxkern._common.masking import only
from jaxkern._experts import schedule
from jaxkern._experts.xla_products import multiply
from jaxkern._weights.weight import Weight


def routed_experts(
    x: jax.Array, experts: jax.Array, weights: jax.Array, w_gate: Weight, w_up: Weight, w_down: Weight
) -> jax.Array:
    """For `x [tokens, hidden]`."""
    order, rows, groups = schedule.route(experts, w_gate.shape[0])
    wide, named = jnp.float64 if x.dtype == jnp.float64 else jnp.float32, rows >= 0
    # Both gathers are permutations, so that their gradients add nothing up in an order that could change.
    sorted_x = jnp.repeat(x.astype(wide), experts.shape[1], 0).astype(x.dtype).at[order].get(unique_indices=True)
    gate, up = (multiply(sorted_x, w, groups).astype(wide) for w in (w_gate, w_up))
    results = multiply((jax.nn.silu(gate) * up).astype(x.dtype), w_down, groups)
    terms = only(named, results.at[rows].get(mode="clip")).astype(wide) * only(named, weights).astype(wide)[..., None]
    return terms.sum(1).astype(x.dtype)
