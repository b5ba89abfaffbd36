"""Both operations and their backward passes, as sequences of kernels on one device.

With `g = w_gate·x`, `u = w_up·x` and `h = silu(g) ⊙ u` for a pick of weight `s`, the backward pass keeps g and u:

    dh = w_downᵀ·dy          ds = dh·h                        dw_down = Σ dy·(s·h)ᵀ
    du = s·dh ⊙ silu(g)      dg = s·dh ⊙ u ⊙ silu′(g)         dw_gate = Σ dg·xᵀ,  dw_up = Σ du·xᵀ
    dx = Σ_j w_gateᵀ·dg + w_upᵀ·du

So neither the experts' outputs nor a gathered x is kept.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._common import dispatch
from jaxkern._common.masking import only
from jaxkern._experts import schedule
from jaxkern._experts.config import ExpertsConfig, Path
from jaxkern._experts.mosaic import combine, outer, panels, sort, split_k
from jaxkern._experts.mosaic.grouped import products
from jaxkern._experts.mosaic.pipeline import Source
from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._experts.schedule import Groups, Tiles
from jaxkern._gpu import lane_floats
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.layout import STEP
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.projection import swiglu
from jaxkern._weights.weight import QuantizedWeight, Weight

_HEIGHTS = 64, 128, 192  # The last leaves no registers for unpacking.


def obstacles(x: jax.Array, stacks: Sequence[AnyWeight], *others: jax.Array) -> list[str | None]:
    """Why the kernels cannot take a call."""
    found = [dispatch.needs_16_bits("x", x)]
    if any(size % SIZE for size in stacks[0].shape[1:]):
        found.append(f"an expert is {list(stacks[0].shape[1:])}, and the kernels need multiples of {SIZE}")
    for w in (w.base if isinstance(w, LoraWeight) else w for w in stacks):
        if isinstance(w, QuantizedWeight) and (group := w.codec.scale_run) % STEP:
            found.append(f"a weight in {w.format} has groups of {group}, and the kernels need a multiple of {STEP}")
    if any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves((stacks, others))):
        found.append(f"an argument is float64, and the kernels take {', '.join(lane_floats.DTYPES)}")
    return list(dict.fromkeys(found))


def _path(tokens: int, top: int, count: int, config: ExpertsConfig) -> Path:
    picks = tokens * top
    if config.path == "panels" and picks > panels.MAX_PICKS:
        raise ValueError(f"config.path is 'panels', which takes up to {panels.MAX_PICKS} picks; there are {picks}")
    if config.path:
        return config.path
    if tokens == 1 or 4 * picks <= count:  # At most one pick in eight repeats an expert.
        return "split_k"
    return "panels" if picks <= min(4 * count, panels.MAX_PICKS) else "sorted"


def _tiles(groups: Groups, rows: int, stacks: Sequence[Weight], config: ExpertsConfig) -> Tiles:
    """The lowest tiles that hold nearly any group whole under even routing, since a second reads the expert again."""
    count, is_dense = len(groups.starts), not any(isinstance(w, QuantizedWeight) for w in stacks)
    heights, mean = _HEIGHTS if is_dense else _HEIGHTS[:2], rows / count
    if config.rows not in (None, *heights):
        raise ValueError(f"config.rows is {config.rows}; with a quantised weight it should be at most {heights[-1]}")
    height = config.rows or next((height for height in heights if mean + 2 * mean**0.5 <= height), _HEIGHTS[1])
    return schedule.tiles_of(groups, schedule.most_tiles(rows, count, height), height)


def _operand(w: Weight, dtype: DTypeLike) -> Stack:
    """wgmma reads a dense stack as it is stored, so that has to be in the dtype of x."""
    return Stack.of(w if isinstance(w, QuantizedWeight) else w.astype(dtype))


def routed_forward(
    config: ExpertsConfig, x: jax.Array, experts: jax.Array, weights: jax.Array, *stacks: Weight, keep: bool
) -> list[jax.Array]:
    """y, and if `keep` also g and u as `[picks, inner]`, in sorted order."""
    count, top = stacks[0].shape[0], experts.shape[1]
    path = "sorted" if keep else _path(len(x), top, count, config)
    gate, up, down = (_operand(w, x.dtype) if path == "sorted" else Stack.of(w) for w in stacks)
    if path == "split_k":
        return [split_k.project_and_combine(split_k.activate(x, experts, gate, up), experts, weights, down)]
    if path == "panels":
        results = panels.multiply(panels.multiply(x, experts, [gate, up]), experts, [down])
        return [combine.combine(results, experts, weights, experts=count)]
    order, rows, groups = sort.route(experts, count)
    tiles = _tiles(groups, experts.size, stacks, config)
    h, *kept = products.activate(Source(x, order, top), gate, up, tiles, keep=keep)
    return [combine.combine(products.multiply(Source(h), down, tiles), rows, weights), *kept]


def routed_backward(
    config: ExpertsConfig,
    x: jax.Array,
    experts: jax.Array,
    weights: jax.Array,
    stacks: Sequence[Weight],
    kept: Sequence[jax.Array],
    dy: jax.Array,
) -> tuple[Any, ...]:
    """The gradients of x, the weights and each stack; None for a quantised one.

    Sorting again gives the same rows. Those of picks that name no expert hold anything, and reach no result.
    """
    (order, rows, groups), top = sort.route(experts, stacks[0].shape[0]), experts.shape[1]
    tiles, (gate, up, down) = _tiles(groups, experts.size, stacks, config), (_operand(w, x.dtype) for w in stacks)
    xs, dys = Source(x, order, top), Source(dy, order, top)

    dh = products.multiply_transposed([(dys, down)], tiles).astype(jnp.float32)
    share = weights.reshape(-1).at[order].get(mode="promise_in_bounds").astype(jnp.float32)[:, None]
    h, pullback = jax.vjp(swiglu, *(product.astype(jnp.float32) for product in kept))
    dg, du, weighted = (value.astype(x.dtype) for value in (*pullback(share * dh), share * h))
    dweights = only(rows >= 0, jnp.sum(dh * h, 1).at[rows].get(mode="clip"))

    dx = combine.combine(products.multiply_transposed([(Source(dg), gate), (Source(du), up)], tiles), rows, None)
    by_x = jax.jit(lambda a: outer.multiply(a, xs, groups))  # The gate and up stacks share one kernel.
    gradients = lambda: by_x(dg), lambda: by_x(du), lambda: outer.multiply(weighted, dys, groups, transposed=True)
    dstacks = [None if isinstance(w, QuantizedWeight) else dw() for w, dw in zip(stacks, gradients, strict=True)]
    return dx, dweights, *dstacks


def grouped_forward(config: ExpertsConfig, x: jax.Array, w: Weight, groups: Groups, *, keep: bool) -> tuple[jax.Array]:
    return (products.multiply(Source(x), _operand(w, x.dtype), _tiles(groups, len(x), [w], config), rest=groups),)


def grouped_backward(config: ExpertsConfig, x: jax.Array, w: Weight, groups: Groups, dy: jax.Array) -> tuple[Any, Any]:
    tiles = _tiles(groups, len(x), [w], config)
    dx = products.multiply_transposed([(Source(dy), _operand(w, x.dtype))], tiles, rest=groups)
    return dx, None if isinstance(w, QuantizedWeight) else outer.multiply(dy, Source(x), groups)
