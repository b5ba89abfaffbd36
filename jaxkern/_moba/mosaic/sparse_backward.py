"""The sparse backward kernel: a run of one block's queries against one piece of its keys, in `_flash.backward`'s way.

The producer gathers each step's rows. Those past the run's end are all zero, and so add nothing: the only mask is for
keys past the block's end. Each entry's dQ goes to a row of its own, to be summed afterwards. A block's runs add their
dK and dV atomically.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._flash.backward import Consumer
from jaxkern._flash.key_tile import STEP_ROWS, KeyTile, Queries
from jaxkern._flash.late_dq import Emitter
from jaxkern._flash.scale import Scale, scale_input
from jaxkern._gpu import cp_async, fragments, roles
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.launch import Refs, divide, launch
from jaxkern._moba.lists import Box, Lists, Pieces
from jaxkern._moba.mosaic.entries import (
    entry_tile,
    first_query_row,
    in_block,
    key_rows,
    part_rows,
    query_rows,
    run_logits,
)


def backward_keys(block_size: int, k: jax.Array) -> int:
    return KeyTile.dividing(pl.cdiv(block_size, fragments.ROWS) * fragments.ROWS, k.shape[3]).keys


def backward(
    queries: Queries,
    k: jax.Array,
    v: jax.Array,
    lists: Lists,
    box: Box,
    cut: Pieces,
    scale: Scale,
    sums: Any,
    targets: jax.Array | None,
) -> tuple[jax.Array, ...]:
    """dQ `[*box.shape, picks, pieces, D]`, of which only picks are written; and `sums` with dK and dV added.

    `sums` are two float32 arrays `[box.batch · T · box.kv_heads, D]`, or with `targets` in the layout of `PartialSums`.
    """
    (*_, heads, dim), keys, pieces = queries.q.shape, cut.keys, cut.number
    tile = KeyTile(keys, dim)
    lag = tile.stages(with_dq=True) - 2  # Steps that are on their way while the producer waits for a stage.

    def body(refs: Refs, index: jax.Array, piece: jax.Array) -> None:
        run, ring = refs.lists.run(index), refs.steps
        steps = divide(run.count + STEP_ROWS - 1, STEP_ROWS)[0]

        def produce() -> None:
            first_row, entries = (
                first_query_row(refs.lists, box, queries.q.shape),
                entry_tile(refs.lists, run, jnp.int32(0)),
            )
            for first in range(0, keys, fragments.ROWS):
                rows = key_rows(refs.lists, run, piece * keys + first, cut, k.shape)
                by_row.fetch(refs.k, rows, refs.k_tile.at[pl.ds(first, fragments.ROWS)])
                by_row.fetch(refs.v, rows, refs.v_tile.at[pl.ds(first, fragments.ROWS)])

            def hand_over(step: jax.Array, later: int) -> None:
                cp_async.wait(later, warpgroup=True)
                pl.when(step == 0)(lambda: plgpu.barrier_arrive(refs.keys_ready))
                plgpu.barrier_arrive(ring.full.at[ring.stage(step)])

            def send(step: jax.Array, entries: jax.Array) -> jax.Array:
                rows = query_rows(entries, box, first_row, heads)
                for source, target in zip(refs.queries, ring.at(ring.reserve(step)), strict=True):
                    by_row.fetch(source, rows, target)
                cp_async.commit()
                following = entry_tile(refs.lists, run, step + 1)
                pl.when(step >= lag)(lambda: hand_over(step - lag, lag))
                return following

            lax.fori_loop(0, steps, send, entries)
            if lag:
                hand_over(steps - 1, 0)
            ring.drain(steps)

        def consume(warpgroup: jax.Array) -> None:
            logits = run_logits(refs.lists, run, scale, refs.scale)
            first_key = piece * keys + tile.first_key(warpgroup)

            def emit(entries: jax.Array, columns: Any, dq: jax.Array) -> None:
                by_row.store(refs.dq.at[:, columns], part_rows(entries, piece, pieces), dq * logits.scale)

            def mask(_: jax.Array, weights: jax.Array) -> jax.Array:
                if not cut.ragged:
                    return weights
                return jnp.where(fragments.per_row(fragments.numbers(first_key), weights) < cut.size, weights, 0.0)

            def write(ref: Any, sums: jax.Array) -> None:
                if refs.targets is None:
                    token = fragments.numbers(run.batch * k.shape[1] + run.first_key + first_key)
                    rows = token * box.kv_heads + run.kv_head
                else:
                    rows = fragments.numbers(first_key) * refs.targets[index, 1] + refs.targets[index, 0]
                by_row.scatter(ref, in_block(rows, first_key, cut) if cut.ragged else rows, sums, add=True)

            emitter = Emitter(lambda step: entry_tile(refs.lists, run, step), emit)
            Consumer(refs, tile, logits, warpgroup, steps, mask, emitter).run(refs.sums, write)

        pl.when(run.count > 0)(lambda: roles.specialize(tile.consumers, consume, produce))

    sums = tuple(map(in_place.new_ref, sums))
    by_rows = lambda x: x.reshape(-1, *x.shape[3:])
    dq = launch(
        "moba_backward",
        body,
        grid=(len(lists.runs), pieces),
        inputs={
            "queries": Queries(*map(by_rows, queries)),
            "k": by_rows(k),
            "v": by_rows(v),
            "lists": lists,
            "sums": sums,
            "scale": scale_input(scale),
            "targets": targets,
        },
        outputs={"dq": jax.ShapeDtypeStruct((box.entries * pieces, dim), k.dtype)},
        scratch=tile.scratch(k.dtype, key_copies=1, query_copies=1, with_dq=True),
        warpgroups=tile.consumers + 1,
    )["dq"]
    return dq.reshape(*box.shape, box.picks, pieces, dim), *map(in_place.freeze, sums)
