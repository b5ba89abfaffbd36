"""Routed experts for a handful of tokens, in two launches. Latency sets the time, so every load starts at once.

    h[t, j] = silu(w_gate[e]·x[t]) ⊙ (w_up[e]·x[t])      a block for each pick and 16 columns of h
    y[t] = Σ_j weights[t, j] · w_down[e]·h[t, j]         a block for each token and 16 columns of y

A block's warps split K, 256 columns each, as in the few-row projections: they load the packed weights from the stack
straight into registers, and add up their sums through shared memory. For y, K runs over all of a token's picks, so the
combine is part of that sum. Blocks that read the same rows of an expert are neighbours in the grid, and meet in L2.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._gpu import lane_floats, lanes, launch
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.mosaic import warp_product
from jaxkern._weights.projection import swiglu

_WARPGROUPS_PER_SM = 4  # With 128 registers a thread, which hold a block of two packed tiles or of a dense one.


def activate(x: jax.Array, experts: jax.Array, gate: Stack, up: Stack) -> jax.Array:
    """h `[picks, inner]`. The rows of picks that name no expert are not written."""
    tiles, blocks, top = gate.rows // TILE, pl.cdiv(gate.columns, BLOCK), experts.shape[1]
    warpgroups = _warpgroups(tiles * experts.size, blocks) if gate.is_packed and up.is_packed else 1

    def body(refs: launch.Refs, tile: jax.Array, pick: jax.Array) -> None:
        expert, lane = refs.experts[pick], lanes.warp_and_lane()[1]

        def step(block: jax.Array, accs: list[jax.Array]) -> list[jax.Array]:
            may_overrun = gate.columns % (warpgroups * lanes.WARPS * BLOCK) > 0
            at = Cursor(lanes.full(expert * tiles + tile, jnp.int32), block, lane, gate.columns, may_overrun)
            token = lanes.full(launch.divide(pick, top)[0], jnp.int32)
            return warp_product.accumulate(
                accs, [(refs.gate.matrix, at), (refs.up.matrix, at)], refs.x, [token], eager=True
            )

        @pl.when((expert >= 0) & (expert < gate.experts))
        def _() -> None:
            _sum_and_store(refs, step, blocks, swiglu, pick, tile)

    return launch.launch(
        "expert_split_k_up",
        body,
        grid=(tiles, experts.size),
        inputs={"x": x, "experts": experts.reshape(-1), "gate": gate, "up": up},
        outputs={"out": jax.ShapeDtypeStruct((experts.size, gate.rows), x.dtype)},
        scratch=_scratch(2, warpgroups),
        warpgroups=warpgroups,
    )["out"]


def project_and_combine(h: jax.Array, experts: jax.Array, weights: jax.Array, down: Stack) -> jax.Array:
    """y `[tokens, hidden]`."""
    (tokens, top), tiles, blocks = experts.shape, down.rows // TILE, pl.cdiv(down.columns, BLOCK)
    warpgroups = _warpgroups(tiles * tokens, top * blocks)

    def body(refs: launch.Refs, tile: jax.Array, token: jax.Array) -> None:
        _, lane = lanes.warp_and_lane()

        def step(item: jax.Array, accs: list[jax.Array]) -> list[jax.Array]:
            j, block = launch.divide(item, blocks)
            pick = jnp.minimum(j, top - 1) + token * top
            index = pick, lanes.full(0, jnp.int32), 0
            expert = lanes.load(refs.experts, index, 4).astype(jnp.int32)
            (weight,) = lane_floats.load(refs.weights, index, 1, None)
            named = (j < top) & (expert >= 0) & (expert < down.experts)
            # A block past the last column reads no codes.
            own, block = jnp.where(named, expert, 0) * tiles + tile, jnp.where(named, block, blocks)
            at = Cursor(own, block, lane, down.columns, may_overrun=True)
            (term,) = warp_product.accumulate([_zeros()], [(refs.down.matrix, at)], refs.h, [pick], eager=True)
            return [accs[0] + lanes.stack([jnp.where(named, weight * x, 0) for x in lanes.columns(term)])]

        _sum_and_store(refs, step, top * blocks, lambda y: y, token, tile)

    return launch.launch(
        "expert_split_k_down",
        body,
        grid=(tiles, tokens),
        inputs={"h": h, "experts": experts.reshape(-1), "weights": weights.reshape(-1), "down": down},
        outputs={"out": jax.ShapeDtypeStruct((tokens, down.rows), h.dtype)},
        scratch=_scratch(1, warpgroups),
        warpgroups=warpgroups,
    )["out"]


def _warpgroups(grid: int, items: int) -> int:
    """As many as have work to do and let the whole grid run at once."""
    return max(min(_WARPGROUPS_PER_SM // pl.cdiv(grid, device.sm_count()), pl.cdiv(items, lanes.WARPS)), 1)


def _zeros() -> jax.Array:
    return lanes.full(0, jnp.float32, 4)


def _scratch(sums: int, warpgroups: int) -> dict[str, Any]:
    shares = plgpu.SMEM((sums, warpgroups, warp_product.SHARE), jnp.float32)
    return {"shares": shares, "summed": plgpu.Barrier(num_arrivals=warpgroups)}


def _sum_and_store(
    refs: launch.Refs, step: Callable, items: int, finish: Callable, row: jax.Array, tile: jax.Array
) -> None:
    """Deals `items` out to the block's warps, which `step` through theirs, and stores `finish` of the totals."""
    (sums, warpgroups), group = refs.shares.shape[:2], launch.warpgroup()
    first, stride = lanes.warp_and_lane()[0] + group * lanes.WARPS, warpgroups * lanes.WARPS
    accs = lax.fori_loop(0, pl.cdiv(items, stride), lambda n, accs: step(first + n * stride, accs), [_zeros()] * sums)
    for n, acc in enumerate(accs):
        refs.shares[n, group] = acc.reshape(-1)
    plgpu.barrier_arrive(refs.summed)
    plgpu.barrier_wait(refs.summed)

    @pl.when(group == 0)
    def _() -> None:
        result = finish(*(warp_product.total(refs.shares.at[n]) for n in range(sums)))
        copy, column = warp_product.place_of_total(0, tile)  # All 8 rows of the panel are the same.
        lane_floats.store(refs.out, (lanes.full(row, jnp.int32), column, 0), [result], copy == 0)
