"""The dense forward kernel: `out = softmax(scale · Q Kᵀ) V`, two or three strips of 64 queries a job.

A producer warpgroup fills a ring of K tiles and a ring of V tiles by TMA, over the band that the queries see. Each
consumer runs `Mainloop` on one strip, and fetches the next job's beside this one's last product.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._attention import heads
from jaxkern._attention.dense.loading import Padding, by_token
from jaxkern._attention.dense.query_tile import QueryTile, bands_of, drain_keys, order_of, with_rings
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Ranges, Real
from jaxkern._flash.forward import THIRD_CONSUMER_ROWS, Mainloop
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits, Softmax
from jaxkern._gpu import cp_async, fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90.jobs import Jobs


class Schedule(NamedTuple):
    keys: int  # In a tile.
    k_stages: int
    v_stages: int
    consumers: int = 2
    ping_pong: bool = True


# By the widths of the tiles of keys and of values.
SCHEDULES = {
    (64, 64): Schedule(128, 4, 4, ping_pong=False),
    (128, 128): Schedule(128, 3, 3),
    (192, 128): Schedule(128, 2, 2),
    (192, 192): Schedule(64, 4, 3),
    (256, 256): Schedule(64, 3, 2, ping_pong=False),
}


def schedule(widths: tuple[int, int], rows: int) -> Schedule:
    """Where a KV head has this many `rows` of queries."""
    return Schedule(128, 4, 4, consumers=3) if widths[0] == 64 and rows >= THIRD_CONSUMER_ROWS else SCHEDULES[widths]


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, real: Real, seen: Ranges, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. The mask deals with padding in `q` and `k`."""
    dim, v_dim, dtype, group = q.shape[3], v.shape[3], q.dtype, q.shape[2] // k.shape[2]
    width, v_width = heads.tile_widths(dim, v_dim)
    keys, k_stages, v_stages, consumers, ping_pong = schedule((width, v_width), q.shape[1] * group)
    bands = bands_of(seen, keys)
    order = order_of(k, v, bands, group, consumers)
    jobs = Jobs(order.count)

    def body(refs: Refs, block: jax.Array) -> None:
        refs = with_rings(refs, order.kv_heads)
        tile_of = lambda job: QueryTile.of(order, job, refs.bands, group, consumers)

        def produce() -> None:
            drain_keys(refs, jobs.produce(refs, block, lambda job, n: tile_of(job).stream_keys(refs, n), jnp.int32(0)))

        def consume(warpgroup: jax.Array) -> None:
            q_tile = refs.q_tiles.at[warpgroup]

            def fetch_queries(job: jax.Array) -> None:
                @pl.when(job < jobs.count)
                def _() -> None:  # Each warp overwrites only the rows that its own products read.
                    by_row.fetch(refs.q, tile_of(job).rows(warpgroup, q.shape), q_tile)
                    cp_async.commit()

            def attend(job: jax.Array, taken: jax.Array, following: Callable[[], jax.Array]) -> jax.Array:
                own = tile_of(job)
                locate, mask = (
                    lambda: own.rows(warpgroup, q.shape),
                    refs.bands.mask(own.batch, own.first_row(warpgroup)),
                )
                mask_at = lambda step: lambda scores: mask(scores, own.first_key(step, keys), -jnp.inf)
                logits = Logits(read_scale(scoring.scale, refs.scale, own.batch), scoring.cap)
                sinks = None if refs.sinks is None else by_row.gather(refs.sinks, locate())
                softmax = Softmax.empty(fragments.ROWS) if sinks is None else Softmax.of(sinks)
                cp_async.wait(warpgroup=True)
                rings = refs.k_ring, refs.v_ring
                loop = Mainloop(
                    q_tile,
                    *rings,
                    own.steps,
                    mask_at,
                    logits,
                    refs.ping_pong,
                    warpgroup,
                    taken,
                    *map(fragments.columns_for, (dim, v_dim)),
                )
                out, softmax = loop.run(softmax, after_scores=lambda: fetch_queries(following()))
                by_row.store(refs.out, locate(), softmax.normalize(out))
                by_row.scatter(refs.lse, locate(), softmax.lse())
                return taken + own.steps

            fetch_queries(block)
            refs.ping_pong.begin(warpgroup)
            jobs.consume(refs, block, attend, jnp.int32(0))
            refs.ping_pong.end(warpgroup)

        roles.specialize(consumers, consume, produce, 40 if consumers == 2 else 32)

    tile = lambda *shape: smem.tiled(*shape, dtype=dtype)
    ring = lambda stages, columns: Ring.allocate(tile(stages, keys, columns), stages, copies=1, consumers=consumers)
    rows = q.size // dim
    results = launch(
        "attention_forward",
        body,
        grid=(jobs.blocks,),
        inputs={
            "q": q.reshape(rows, dim),
            "k": by_token(k, keys),
            "v": by_token(v, keys),
            "bands": bands,
            "k_padding": None,
            "v_padding": Padding.of(real.keys, keys),
            "scale": scale_input(scoring.scale),
            "sinks": None if scoring.sinks is None else scoring.sinks.reshape(rows),
            **jobs.inputs(),
        },
        outputs={"out": jax.ShapeDtypeStruct((rows, v_dim), dtype), "lse": jax.ShapeDtypeStruct((rows,), jnp.float32)},
        scratch={
            "q_tiles": tile(consumers, fragments.ROWS, width),
            "k_ring": ring(k_stages, width),
            "v_ring": ring(v_stages, v_width),
            "ping_pong": roles.PingPong.allocate(ping_pong, consumers),
            **jobs.scratch(consumers),
        },
        warpgroups=consumers + 1,
    )
    return results["out"].reshape(*q.shape[:-1], v_dim), results["lse"].reshape(q.shape[:-1])
