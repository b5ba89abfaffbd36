"""The gradient of q by itself, which needs no atomics: 128 queries of one head a block, as in the forward kernel.

    P = exp(logits(Q Kᵀ) − lse)      dS = P ⊙ (dO Vᵀ − delta)      dQ = scale · dS K

Each of two consumers keeps 64 rows of Q and dO in shared memory, and their dQ in registers. They take turns to start
the first two products. A producer fills a ring of K tiles and a ring of V tiles by TMA. K stays until the third
product, so its ring gets the stage that is left over.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.dense.forward import CONSUMERS, ROWS, by_token, stream_keys
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Ranges
from jaxkern._flash.backward import Queries
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import cp_async, fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared

# By head size: the keys in a tile, and the stages of the K and V rings, which take what Q and dO leave.
TILES = {64: (128, 4, 4), 128: (128, 3, 2), 256: (64, 2, 1)}


def query_gradient(queries: Queries, k: jax.Array, v: jax.Array, seen: Ranges, scoring: Scoring) -> jax.Array:
    """All inputs have to be finite, seen or not."""
    shape, dtype = queries.q.shape, k.dtype
    (batch_size, _, heads, dim), group = shape, shape[2] // k.shape[2]
    keys, k_stages, v_stages = TILES[dim]
    bands = Bands.of(seen, ROWS, keys)
    tiles = bands.steps.shape[1]

    def body(refs: Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array, member: jax.Array) -> None:
        tile = tiles - 1 - index  # The longest first.
        first_step, steps = (refs.bands.steps[batch, tile, i] for i in range(2))
        first_key = lambda step: pl.multiple_of((first_step + step) * keys, keys)

        def consume(warpgroup: jax.Array) -> None:
            first_row = tile * ROWS + warpgroup * fragments.ROWS
            q_tile, do_tile = refs.q_tiles.at[warpgroup], refs.do_tiles.at[warpgroup]
            locate = lambda: rows_of(batch, first_row, kv_head * group + member, shape)
            by_row.fetch(refs.queries.q, locate(), q_tile)
            by_row.fetch(refs.queries.d_out, locate(), do_tile)
            cp_async.commit()
            lse, delta = (by_row.gather(ref, locate()) for ref in refs.queries[2:])
            mask = refs.bands.mask(batch, first_row)
            logits = Logits(read_scale(scoring.scale, refs.scale, batch), scoring.cap)
            cp_async.wait(warpgroup=True)

            def add_tile(step: jax.Array, dq: jax.Array) -> jax.Array:
                k_tile = Shared(refs.k_ring.at(refs.k_ring.wait(step)))
                refs.ping_pong.take(warpgroup)
                scores = wgmma.start((Shared(q_tile), k_tile.T))
                d_weights = wgmma.start((Shared(do_tile), Shared(refs.v_ring.at(refs.v_ring.wait(step))).T))
                refs.ping_pong.give(warpgroup)
                squashed = logits.squash(wgmma.finish(scores, later=1)[0])
                weights = logits.pull_back(jnp.exp2(squashed * logits.gain - per_row(lse, squashed)), squashed)
                weights = mask(weights, first_key(step), 0.0)
                d_scores = weights * (wgmma.finish(d_weights)[0] - per_row(delta, weights))
                refs.v_ring.release(step)
                dq = wgmma.product((d_scores, k_tile), onto=dq)
                refs.k_ring.release(step)
                return dq

            refs.ping_pong.begin(warpgroup)
            dq = lax.fori_loop(0, steps, add_tile, fragments.zeros(fragments.ROWS, dim))
            refs.ping_pong.end(warpgroup)
            by_row.store(refs.dq, locate(), dq * logits.scale)

        roles.specialize(CONSUMERS, consume, lambda: stream_keys(refs, batch, kv_head, first_key, steps))

    tile = lambda *shape: smem.tiled(*shape, dim, dtype=dtype)
    ring = lambda stages: Ring.allocate(tile(stages, keys), stages, copies=1, consumers=CONSUMERS)
    by_rows = Queries(*(x.reshape(-1, *x.shape[3:]) for x in queries))
    return launch(
        "attention_dq",
        body,
        grid=(batch_size, heads // group, tiles, group),
        inputs={
            "queries": by_rows,
            "k": by_token(k, keys),
            "v": by_token(v, keys),
            "bands": bands,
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
