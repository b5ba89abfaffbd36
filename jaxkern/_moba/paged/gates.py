"""The gates of a few queries, straight from the pool's means: `q · mean(the block's pages' means)`, in float32.

Reading the means is all the work, so no tensor core is used. A warp takes a few blocks of one KV head. It keeps their
means in registers, a few channels in each thread, and goes through the query rows of that head.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import lane_floats, lanes, warps
from jaxkern._gpu.launch import Refs, divide, launch

MAX_ROWS = 32  # Of a tile, for each KV head. With more, the sums take longer than the routing kernel's copies.
_OWN = 8  # Blocks for a warp.
_SPAN = _OWN * lanes.WARPS


def gates(q: jax.Array, means: jax.Array, table: jax.Array) -> jax.Array:
    """`[tiles, T, Hq, blocks and a few more]`, for `q [tiles, T, Hq, D]` and `table [tiles, blocks, pages]`.

    A page outside `means [pool, Hkv, D]` counts as zeros.
    """
    (tiles, tokens, q_heads, dim), (_, blocks, pages), kv_heads = q.shape, table.shape, means.shape[1]
    group, width, spans = q_heads // kv_heads, dim // lanes.WARP, pl.cdiv(blocks, _SPAN)

    def body(refs: Refs, tile: jax.Array, span: jax.Array, kv_head: jax.Array) -> None:
        warp, lane = lanes.warp_and_lane()
        first, own_tile = span * _SPAN + warp * _OWN, lanes.full(tile, jnp.int32)

        def add_pages(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            last = (jnp.minimum(first + i, blocks - 1) for i in range(_OWN))
            numbers = [lanes.load(refs.table, (own_tile, block * pages + n, 0), 4) for block in last]  # Unsigned.
            places = [
                ((page.astype(jnp.int32), kv_head * dim + lane * width, 0), page < len(means)) for page in numbers
            ]
            loaded = [lane_floats.load(refs.means, index, width, inside) for index, inside in places]
            return [total + lanes.stack(x) for total, x in zip(sums, loaded, strict=True)]

        sums = lax.fori_loop(0, pages, add_pages, [lanes.full(0, jnp.float32, width)] * _OWN)

        @pl.loop(0, tokens * group)
        def _(n: jax.Array) -> None:
            token, member = divide(jnp.int32(n), group)
            row = (own_tile * tokens + token) * q_heads + kv_head * group + member
            query = lanes.stack(lane_floats.load(refs.q, (row, lane * width, 0), width, None))
            own = lanes.full(0, jnp.float32)
            for i, total in enumerate(sums):
                gate = warps.sums(functools.reduce(jnp.add, lanes.columns(query * total)))
                own = jnp.where(lane == i, gate, own)
            lane_floats.store(refs.gates, (row, first + lane, 0), [own * (1 / pages)], lane < _OWN)

    return launch(
        "moba_gates",
        body,
        grid=(tiles, spans, kv_heads),
        inputs={"q": q.reshape(-1, dim), "means": means, "table": table},
        outputs={"gates": jax.ShapeDtypeStruct((q.size // dim, spans * _SPAN), jnp.float32)},
    )["gates"].reshape(*q.shape[:-1], -1)
