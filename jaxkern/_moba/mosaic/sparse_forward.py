"""The sparse forward kernel: a run of one block's queries against one piece of its keys.

The piece's K and V stay in shared memory. Each warpgroup takes 64 entries at a time: it gathers their rows of Q, and
writes `softmax(scale · Q Kᵀ) V` and its LSE to each entry's own row, to be merged afterwards. Such short steps leave
little to overlap within a warpgroup, so an SM runs as many as it can hold, to hide each other's waits. The next rows
are on their way as soon as the last scores are done.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._flash.key_tile import KeyTile
from jaxkern._flash.scale import Scale, scale_input
from jaxkern._flash.softmax import Softmax
from jaxkern._gpu import cp_async, fragments, launch, roles, smem
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import per_row, zeros
from jaxkern._gpu.masks import keep_columns
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared
from jaxkern._moba.lists import Box, Lists, Pieces
from jaxkern._moba.mosaic.entries import entry_tile, first_query_row, key_rows, part_rows, query_rows, run_logits

PIECE_ELEMENTS = 256 * 128  # Of K, and as many of V: what shared memory holds beside the queries.


def forward_keys(block_size: int, dim: int) -> int:
    """The fewer pieces a block has, the fewer partial results go through memory."""
    whole = pl.cdiv(block_size, fragments.ROWS) * fragments.ROWS
    tile = KeyTile.dividing(whole, dim).keys
    return max(n for n in range(tile, PIECE_ELEMENTS // dim + 1, tile) if whole % n == 0)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, lists: Lists, box: Box, cut: Pieces, scale: Scale
) -> tuple[jax.Array, jax.Array]:
    """Out `[*box.shape, picks, pieces, D]` and its LSE. Only picks are written."""
    (*_, heads, dim), dtype, keys, pieces = q.shape, q.dtype, cut.keys, cut.number
    tile_keys = KeyTile.dividing(keys, dim).keys
    # As many as have the registers that they need.
    warpgroups = 2 if dim > 128 else 4 if keys == tile_keys else 2 if cut.ragged and dim == 128 else 3

    def body(refs: launch.Refs, index: jax.Array, piece: jax.Array) -> None:
        run, warpgroup = refs.lists.run(index), launch.warpgroup()
        q_tile, first_row = refs.q_tiles.at[warpgroup], first_query_row(refs.lists, box, q.shape)
        gain = run_logits(refs.lists, run, scale, refs.scale).gain
        entries_of = lambda step: entry_tile(refs.lists, run, step * warpgroups + warpgroup)

        def fetch_queries(entries: jax.Array) -> None:
            by_row.fetch(refs.q, query_rows(entries, box, first_row, heads), q_tile)
            cp_async.commit()

        def fetch_keys() -> None:
            sides = (refs.k, refs.k_tile), (refs.v, refs.v_tile)
            parts = [(*side, first) for side in sides for first in range(0, keys, fragments.ROWS)]
            for n, (ref, tile_ref, first) in enumerate(parts):
                rows = key_rows(refs.lists, run, piece * keys + first, cut, k.shape)
                rows_ref = tile_ref.at[pl.ds(first, fragments.ROWS)]
                pl.when(warpgroup == n % warpgroups)(lambda: by_row.fetch(ref, rows, rows_ref))  # noqa: B023

        def attend(step: jax.Array, entries: jax.Array) -> jax.Array:
            following = entries_of(step + 1)
            cp_async.wait(warpgroup=True)

            def add_tile(n: Any, carry: tuple) -> tuple:
                (softmax, out), first = carry, n * tile_keys
                rows = pl.ds(first if out is None else pl.multiple_of(first, tile_keys), tile_keys)
                scores = wgmma.product((Shared(q_tile), Shared(refs.k_tile.at[rows]).T))

                @pl.when(first + tile_keys == keys)
                def _() -> None:
                    roles.synchronize()
                    fetch_queries(following)

                if cut.ragged:
                    end = fragments.numbers() * 0 + (cut.size - piece * keys - first)
                    scores = keep_columns(scores, None, end, -jnp.inf)
                softmax, weights, shrink = softmax.update(scores, gain)
                out = None if out is None else out * per_row(shrink, out)
                return softmax, wgmma.product((weights, Shared(refs.v_tile.at[rows])), onto=out)

            softmax = Softmax.empty(fragments.ROWS)
            if keys == tile_keys:  # The output can have the scores' registers.
                softmax, out = add_tile(0, (softmax, None))
            else:
                softmax, out = lax.fori_loop(0, keys // tile_keys, add_tile, (softmax, zeros(fragments.ROWS, dim)))
            by_row.store(refs.out, part_rows(entries, piece, pieces), softmax.normalize(out))
            by_row.scatter(refs.lse, part_rows(entries, piece, pieces), softmax.lse())
            return following

        @pl.when(run.count > 0)
        def _() -> None:
            entries = entries_of(0)
            fetch_keys()
            fetch_queries(entries)
            cp_async.wait(warpgroup=True)
            plgpu.barrier_arrive(refs.keys_ready)
            plgpu.barrier_wait(refs.keys_ready)
            stride = warpgroups * fragments.ROWS
            steps = launch.divide(run.count - warpgroup * fragments.ROWS + stride - 1, stride)[0]
            lax.fori_loop(0, steps, attend, entries)
            cp_async.wait(warpgroup=True)

    tile = lambda *shape: smem.tiled(*shape, dim, dtype=dtype)
    rows, shape = box.entries * pieces, (*box.shape, box.picks, pieces)
    results = launch.launch(
        "moba_forward",
        body,
        grid=(len(lists.runs), pieces),
        inputs={
            "q": q.reshape(-1, dim),
            "k": k.reshape(-1, dim),
            "v": v.reshape(-1, dim),
            "lists": lists,
            "scale": scale_input(scale),
        },
        outputs={"out": jax.ShapeDtypeStruct((rows, dim), dtype), "lse": jax.ShapeDtypeStruct((rows,), jnp.float32)},
        scratch={
            "k_tile": tile(keys),
            "v_tile": tile(keys),
            "q_tiles": tile(warpgroups, fragments.ROWS),
            "keys_ready": plgpu.Barrier(num_arrivals=warpgroups),
        },
        warpgroups=warpgroups,
    )
    return results["out"].reshape(*shape, dim), results["lse"].reshape(shape)
