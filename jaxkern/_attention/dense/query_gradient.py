"""The gradient of q by itself, which needs no atomics: two strips of 64 queries a block, as in the forward kernel.

    P = exp(logits(Q Kᵀ) − lse)      dS = P ⊙ (dO Vᵀ − delta)      dQ = scale · dS K

Each of two consumers keeps 64 rows of Q and dO in shared memory, and their dQ in registers. They take turns to start
the first two products. A producer fills a ring of K tiles and a ring of V tiles by TMA. K stays until the third
product, so its ring gets the stage that is left over.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention import heads
from jaxkern._attention.dense.loading import Padding, by_token
from jaxkern._attention.dense.query_tile import QueryTile, bands_of, drain_keys, order_of, with_rings
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Ranges, Real
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import cp_async, fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared

CONSUMERS = 2
# By head size: the keys in a tile, and the stages of the K and V rings, which take what Q and dO leave.
TILES = {64: (128, 4, 4), 128: (128, 3, 2), 256: (64, 2, 1)}


def query_gradient(
    queries: Queries, k: jax.Array, v: jax.Array, real: Real, seen: Ranges, scoring: Scoring
) -> jax.Array:
    shape, dtype = queries.q.shape, k.dtype
    keys, k_stages, v_stages = TILES[width := heads.tile_widths(k.shape[3], v.shape[3], backward=True)[0]]
    like_k, like_v = (functools.partial(Shared, columns=fragments.columns_for(x.shape[3])) for x in (k, v))
    bands, group = bands_of(seen, keys), shape[2] // k.shape[2]
    order = order_of(k, v, bands, group, CONSUMERS)

    def body(refs: Refs, block: jax.Array) -> None:
        refs, own = with_rings(refs, order.kv_heads), QueryTile.of(order, block, refs.bands, group, CONSUMERS)

        def consume(warpgroup: jax.Array) -> None:
            q_tile, do_tile = refs.q_tiles.at[warpgroup], refs.do_tiles.at[warpgroup]
            locate = lambda: own.rows(warpgroup, shape)
            mask = refs.bands.mask(own.batch, own.first_row(warpgroup))
            rows = locate() if real.queries is None else jnp.where(mask.rows.any, locate(), -1)
            by_row.fetch(refs.queries.q, rows, q_tile)
            by_row.fetch(refs.queries.d_out, rows, do_tile)
            cp_async.commit()
            lse, delta = (by_row.gather(ref, locate()) for ref in refs.queries[2:])
            logits = Logits(read_scale(scoring.scale, refs.scale, own.batch), scoring.cap)
            cp_async.wait(warpgroup=True)

            def add_tile(step: jax.Array, dq: jax.Array) -> jax.Array:
                k_tile = like_k(refs.k_ring.at(refs.k_ring.wait(step)))
                refs.ping_pong.take(warpgroup)
                scores = wgmma.start((like_k(q_tile), k_tile.T))
                d_weights = wgmma.start((like_v(do_tile), like_v(refs.v_ring.at(refs.v_ring.wait(step))).T))
                refs.ping_pong.give(warpgroup)
                squashed = logits.squash(wgmma.finish(scores, later=1)[0])
                weights = logits.pull_back(jnp.exp2(squashed * logits.gain - per_row(lse, squashed)), squashed)
                weights = mask(weights, own.first_key(step, keys), 0.0)
                d_scores = weights * (wgmma.finish(d_weights)[0] - per_row(delta, weights))
                refs.v_ring.release(step)
                dq = wgmma.product((d_scores, k_tile), onto=dq)
                refs.k_ring.release(step)
                return dq

            refs.ping_pong.begin(warpgroup)
            dq = lax.fori_loop(0, own.steps, add_tile, fragments.zeros(fragments.ROWS, like_k(q_tile).shape[1]))
            refs.ping_pong.end(warpgroup)
            by_row.store(refs.dq, locate(), dq * logits.scale)

        roles.specialize(CONSUMERS, consume, lambda: drain_keys(refs, own.stream_keys(refs)))

    tile = lambda *shape: smem.tiled(*shape, width, dtype=dtype)
    ring = lambda stages: Ring.allocate(tile(stages, keys), stages, copies=1, consumers=CONSUMERS)
    by_rows = Queries(*(x.reshape(-1, *x.shape[3:]) for x in queries))
    return launch(
        "attention_dq",
        body,
        grid=(order.count,),
        inputs={
            "queries": by_rows,
            "k": by_token(k, keys),
            "v": by_token(v, keys),
            "bands": bands,
            **dict.fromkeys(("k_padding", "v_padding"), Padding.of(real.keys, keys)),
            "scale": scale_input(scoring.scale),
        },
        outputs={"dq": jax.ShapeDtypeStruct(by_rows.q.shape, dtype)},
        scratch={
            "q_tiles": tile(CONSUMERS, fragments.ROWS),
            "do_tiles": tile(CONSUMERS, fragments.ROWS),
            "k_ring": ring(k_stages),
            "v_ring": ring(v_stages),
            "ping_pong": roles.PingPong.allocate(True),
        },
        warpgroups=CONSUMERS + 1,
    )["dq"].reshape(shape)
