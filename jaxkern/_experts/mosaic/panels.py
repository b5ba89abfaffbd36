"""The experts' products for a decoding batch, without a sort. The picked experts' bytes set the time.

    out[p] = w[e_p]·x[p // k],   or silu of that times the same for a second stack,   for each pick p

The grid has a block for each pick and range of outputs. Each warp reads all the picks and finds those of its block's
expert. Every eighth of them leads a panel: its block multiplies it and the next seven together, as the 8-row operand of
`mma.sync`, and the other blocks end at once. So an expert is read once for each 8 picks, from L2 after the first.

A warp owns two tiles of 16 rows at a time, over all of K, and loads them straight into registers. Nothing is shared
between warps, and the other warps of the SM hide a warp's waits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._gpu import lane_floats, lanes, launch, warps
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, PAIRS, TILE
from jaxkern._weights.mosaic import warp_product
from jaxkern._weights.mosaic.plan import PANEL
from jaxkern._weights.projection import swiglu

MAX_PICKS = lanes.WARP * 32  # A lane notes its share of them in the bits of one word.
_WARP_COLUMNS = 2048  # A warp takes about this many columns of two tiles, which pays for its search.
_TOP_BIT = np.uint32(1 << 31)


def multiply(x: jax.Array, experts: jax.Array, stacks: Sequence[Stack]) -> jax.Array:
    """`[picks, N]`, from a row of `x` for each token or for each pick. Picks that name no expert are not written."""
    first, picks, width = stacks[0], experts.size, 2 // len(stacks)
    tiles, columns = first.rows // TILE, first.columns
    rounds = pl.cdiv(tiles, width * lanes.WARPS)  # Of a warpgroup.
    own_rounds = max(n for n in range(1, max(_WARP_COLUMNS // columns, 1) + 1) if rounds % n == 0)

    def body(refs: launch.Refs, part: jax.Array, pick: jax.Array) -> None:
        expert = refs.experts[pick]
        before, later = _search(refs.experts, pick, expert)

        @pl.when((expert >= 0) & (expert < first.experts) & (before & PANEL - 1 == 0))
        def _() -> None:
            members = _members(pick, later)
            pl.loop(0, own_rounds)(lambda n: one_round(refs, expert, members, part * own_rounds + n))

    def one_round(refs: launch.Refs, expert: jax.Array, members: jax.Array, n: jax.Array) -> None:
        warp, lane = lanes.warp_and_lane()
        tile = (warp + n * lanes.WARPS) * width
        own = jnp.minimum(tile, tiles - width) + expert * tiles
        x_row = launch.divide(jnp.minimum(warps.from_lane(members, lane >> 2), picks - 1), picks // len(x))[0]

        def step(block: jax.Array, accs: list[jax.Array]) -> list[jax.Array]:
            at = lambda i: Cursor(own + i, lanes.full(block, jnp.int32), lane, columns, columns % BLOCK > 0)
            operands = [(stack.matrix, at(i)) for stack in refs.stacks for i in range(width)]
            return warp_product.accumulate(accs, operands, refs.x, [x_row], eager=True)

        accs = lax.fori_loop(0, pl.cdiv(columns, BLOCK), step, [lanes.full(0, jnp.float32, 4)] * 2)
        rows = [warps.from_lane(members, (lane & 3) * 2 + odd) for odd in range(2)]
        for i, result in enumerate(accs if width == 2 else [swiglu(*accs)]):
            for register, value in enumerate(lanes.columns(result)):
                half, odd = divmod(register, 2)
                index = rows[odd], tile * TILE + (lane >> 2), i * TILE + half * PAIRS
                lane_floats.store(refs.out, index, [value], (rows[odd] < picks) & (tile < tiles))

    return launch.launch(
        "expert_panels",
        body,
        grid=(rounds // own_rounds, picks),
        inputs={"x": x, "experts": experts.reshape(-1), "stacks": list(stacks)},
        outputs={"out": jax.ShapeDtypeStruct((picks, first.rows), x.dtype)},
    )["out"]


def _search(experts: Any, pick: jax.Array, expert: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many earlier picks have the same expert, and which later ones: pick `32n + lane` is a lane's bit `31 − n`."""
    (picks,), (_, lane), zero = experts.shape, lanes.warp_and_lane(), lanes.full(0, jnp.int32)
    earlier: list[jax.Array] = []
    later: list[jax.Array] = []
    for start in range(0, picks, lanes.WARP):
        exists = lane < picks - start
        same = exists & (lanes.load(experts, (lane, zero, start), 4, exists).astype(jnp.int32) == expert)
        earlier.append((same & (lane < pick - start)).astype(jnp.int32))
        later.append((same & (lane > pick - start)).astype(jnp.uint32) * (_TOP_BIT >> len(later)))
    return warps.total(functools.reduce(jnp.add, earlier)), functools.reduce(jnp.bitwise_or, later)


def _members(pick: jax.Array, later: jax.Array) -> jax.Array:
    """Lane `n` gets the panel's `n`th pick, or at least `MAX_PICKS` if it has fewer."""
    (_, lane), members = lanes.warp_and_lane(), lanes.full(pick, jnp.int32)
    for n in range(1, PANEL):
        bit = lax.clz(later)
        own = bit.astype(jnp.int32) * lanes.WARP + lane
        found = warps.least(own)
        members = jnp.where(lane != n, members, found)
        later = jnp.where(own == found, later & ~(lanes.full(_TOP_BIT, jnp.uint32) >> (bit & 31)), later)
    return members
