"""The dense forward kernel: `out = softmax(scale · Q Kᵀ) V`, 128 queries of one head a block.

A producer warpgroup fills a ring of K tiles and a ring of V tiles by TMA, over the band that the queries see. Two
consumers run `Mainloop`, each on 64 of the queries.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.scoring import Scoring
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._flash.forward import Mainloop
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits, Softmax
from jaxkern._gpu import cp_async, fragments, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import Refs, launch
from jaxkern._gpu.ring import Ring

CONSUMERS = 2
ROWS = CONSUMERS * fragments.ROWS
# By the head size of q and k: the keys in a tile, and the stages of the K and V rings. At 192, values have 128.
TILES = {64: (128, 4, 4), 128: (128, 3, 3), 192: (128, 2, 2), 256: (64, 3, 2)}


def by_token(x: jax.Array, multiple: int) -> jax.Array:
    """`[B, T, H, D]` as TMA reads it: a row for each token, in whole tiles."""
    return pad_tokens(x.reshape(*x.shape[:2], -1), multiple)


def stream_keys(
    refs: Refs, batch: jax.Array, kv_head: jax.Array, first_key: Callable[[jax.Array], jax.Array], steps: jax.Array
) -> None:
    """The producer: fills `k_ring` and `v_ring` from `k` and `v`."""

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        for ref, ring in ((refs.k, refs.k_ring), (refs.v, refs.v_ring)):
            _, keys, dim = ring.buffers.shape
            ring.fill(step, ref.at[batch, pl.ds(first_key(step), keys), pl.ds(kv_head * dim, dim)])

    refs.k_ring.drain(steps)
    refs.v_ring.drain(steps)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, seen: Ranges, scoring: Scoring) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. All of `v` has to be finite, seen or not."""
    (batch_size, _, heads, dim), dtype, group = q.shape, q.dtype, q.shape[2] // k.shape[2]
    keys, k_stages, v_stages = TILES[dim]
    bands = Bands.of(seen, ROWS, keys)
    tiles, v_dim = bands.steps.shape[1], v.shape[3]

    def body(refs: Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array, member: jax.Array) -> None:
        tile = tiles - 1 - index  # The longest first.
        first_step, steps = (refs.bands.steps[batch, tile, i] for i in range(2))
        first_key = lambda step: pl.multiple_of((first_step + step) * keys, keys)

        def consume(warpgroup: jax.Array) -> None:
            first_row, q_tile = tile * ROWS + warpgroup * fragments.ROWS, refs.q_tiles.at[warpgroup]
            locate = lambda: rows_of(batch, first_row, kv_head * group + member, q.shape)
            by_row.fetch(refs.q, locate(), q_tile)
            cp_async.commit()
            mask = refs.bands.mask(batch, first_row)
            cp_async.wait(warpgroup=True)

            mask_at = lambda step: lambda scores: mask(scores, first_key(step), -jnp.inf)
            logits = Logits(read_scale(scoring.scale, refs.scale, batch), scoring.cap)
            loop = Mainloop(q_tile, refs.k_ring, refs.v_ring, steps, mask_at, logits, refs.ping_pong, warpgroup)
            if refs.sinks is None:
                out, softmax = loop.run(Softmax.empty(fragments.ROWS))
            else:
                out, softmax = loop.run(Softmax.of(by_row.gather(refs.sinks, locate())))
            by_row.store(refs.out, locate(), softmax.normalize(out))
            by_row.scatter(refs.lse, locate(), softmax.lse())

        roles.specialize(CONSUMERS, consume, lambda: stream_keys(refs, batch, kv_head, first_key, steps))

    tile = lambda *shape: smem.tiled(*shape, dtype=dtype)
    ring = lambda stages, width: Ring.allocate(tile(stages, keys, width), stages, copies=1, consumers=CONSUMERS)
    rows = q.size // dim
    results = launch(
        "attention_forward",
        body,
        grid=(batch_size, heads // group, tiles, group),
        inputs={
            "q": q.reshape(rows, dim),
            "k": by_token(k, keys),
            "v": by_token(v, keys),
            "bands": bands,
            "scale": scale_input(scoring.scale),
            "sinks": None if scoring.sinks is None else scoring.sinks.reshape(rows),
        },
        outputs={"out": jax.ShapeDtypeStruct((rows, v_dim), dtype), "lse": jax.ShapeDtypeStruct((rows,), jnp.float32)},
        scratch={
            "q_tiles": tile(CONSUMERS, fragments.ROWS, dim),
            "k_ring": ring(k_stages, dim),
            "v_ring": ring(v_stages, v_dim),
            "ping_pong": roles.PingPong.allocate(True),
        },
        warpgroups=CONSUMERS + 1,
    )
    return results["out"].reshape(*q.shape[:-1], v_dim), results["lse"].reshape(q.shape[:-1])
