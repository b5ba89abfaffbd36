"""The dense backward kernel: one tile of one KV head's keys a block, computed as `_flash.backward` describes.

The producer streams the band of queries that see the tile, for each query head of the group. dK and dV are complete
when it ends. Each step's dQ goes through shared memory, from where TMA adds it to a float32 array.

The order of those additions varies. For the same bits on every run, the kernel leaves dQ to `query_gradient`, and its
consumers take turns at the tensor cores instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.dense.bands import Bands, rows_of
from jaxkern._attention.dense.forward import by_token
from jaxkern._attention.scoring import Scoring, scaled
from jaxkern._attention.spans import Ranges, pad_tokens
from jaxkern._common import in_place
from jaxkern._flash.backward import PANEL, STEP_ROWS, KeyTile, Queries, Step, Sums, accumulate
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import fragments, roles
from jaxkern._gpu import rows as by_row
from jaxkern._gpu.fragments import zeros
from jaxkern._gpu.launch import Refs, divide, launch
from jaxkern._gpu.sm90 import tiles


def backward(
    queries: Queries, k: jax.Array, v: jax.Array, seen_by: Ranges, scoring: Scoring, *, with_dq: bool
) -> tuple:
    """`(dq or None, dk, dv)`. All inputs have to be finite, seen or not."""
    (batch_size, tokens, heads, dim), dtype, kv_heads = queries.q.shape, k.dtype, k.shape[2]
    group, tile = heads // kv_heads, KeyTile.widest(dim)
    bands = Bands.of(seen_by, tile.keys, STEP_ROWS)
    staged_width = PANEL if dim == tile.width else PANEL // 2  # What shared memory has room for.

    def body(refs: Refs, batch: jax.Array, kv_head: jax.Array, index: jax.Array) -> None:
        first_step, steps = refs.bands.steps[batch, index, 0], refs.bands.steps[batch, index, 1] * group

        def locate(step: jax.Array) -> tuple[jax.Array, jax.Array]:
            """A step's first query, and its head."""
            along, member = divide(jnp.int32(step), group)
            return pl.multiple_of((first_step + along) * STEP_ROWS, STEP_ROWS), kv_head * group + member

        def produce() -> None:
            @pl.when(steps > 0)
            def _() -> None:
                at = batch, pl.ds(index * tile.keys, tile.keys), pl.ds(kv_head * dim, dim)
                plgpu.copy_gmem_to_smem(refs.k.at[at], refs.k_tile, refs.keys_ready)
                plgpu.copy_gmem_to_smem(refs.v.at[at], refs.v_tile, refs.keys_ready)

            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                first, head = locate(step)
                rows = pl.ds(first, STEP_ROWS)
                places = [(batch, rows, pl.ds(head * dim, dim))] * 2 + [(batch, head, rows)] * 2
                refs.steps.fill(step, *(source.at[at] for source, at in zip(refs.queries, places, strict=True)))

            refs.steps.drain(steps)

        def consume(warpgroup: jax.Array) -> None:
            own_key, own_column = tile.share(warpgroup)
            first_key = index * tile.keys + own_key
            mask = refs.bands.mask(batch, first_key)
            masked = lambda step, weights: mask(weights, locate(step)[0], 0.0)
            logits = Logits(read_scale(scoring.scale, refs.scale, batch), scoring.cap)

            def emit(place: tuple, columns: Any, dq: jax.Array) -> None:
                first, head = place
                staged = refs.staged.at[warpgroup]
                for left in range(0, PANEL, staged_width):
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    staged[...] = dq[:, left : left + staged_width]
                    plgpu.commit_smem()
                    target = refs.dq.at[batch, :, pl.ds(head * dim + columns.start + left, staged_width)]
                    tiles.add_rows(staged, target, first)

            def all_three() -> Sums:
                return accumulate(refs, tile, logits, warpgroup, steps, mask=masked, locate=locate, emit=emit)

            def keys_alone() -> Sums:
                advance = Step(refs, tile, logits, warpgroup, refs.ping_pong, narrow_slope=True)
                add_step = lambda step, sums: advance(step, sums, lambda weights: masked(step, weights))
                plgpu.barrier_wait(refs.keys_ready)
                refs.ping_pong.begin(warpgroup)
                dk, dv = lax.fori_loop(0, steps, add_step, advance.zeros())
                refs.ping_pong.end(warpgroup)
                return dk * logits.scale, dv

            run = all_three if with_dq else keys_alone
            results = lax.cond(steps > 0, run, lambda: (zeros(fragments.ROWS, tile.width),) * 2)
            for ref, result in zip((refs.dk, refs.dv), results, strict=True):
                rows = rows_of(batch, first_key, kv_head, k.shape)
                by_row.store(ref.at[:, pl.ds(own_column, tile.width)], rows, result)
            if with_dq:
                plgpu.wait_smem_to_gmem(0)

        # A cap, or turns at the tensor cores, cost the consumers a few more registers.
        roles.specialize(tile.consumers, consume, produce, 40 if with_dq and scoring.cap is None else 24)

    matrices = [by_token(x, STEP_ROWS) for x in queries[:2]]
    vectors = [pad_tokens(x, STEP_ROWS).mT for x in queries[2:]]
    dq = in_place.new_ref(jnp.zeros(matrices[0].shape, jnp.float32)) if with_dq else None
    swizzled = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    staged = plgpu.SMEM((tile.consumers, STEP_ROWS, staged_width), jnp.float32, transforms=swizzled)
    spare = int(not with_dq and dim == tile.width)  # Up to head size 128, a further stage fits where dSᵀ would be.
    results = launch(
        "attention_backward",
        body,
        grid=(batch_size, kv_heads, bands.steps.shape[1]),
        inputs={
            "queries": Queries(*matrices, *vectors),
            "k": by_token(k, tile.keys),
            "v": by_token(v, tile.keys),
            "bands": bands,
            "dq": dq,
            "scale": scale_input(scoring.scale),
        },
        outputs=dict.fromkeys(("dk", "dv"), jax.ShapeDtypeStruct((k.size // dim, dim), dtype)),
        scratch={
            "staged": staged if with_dq else None,
            **tile.scratch(dtype, key_copies=2, query_copies=len(queries), spare_stages=spare),
            **(tile.dq_scratch(dtype) if with_dq else {"ping_pong": roles.PingPong.allocate(True)}),
        },
        warpgroups=tile.consumers + 1,
    )
    if with_dq:
        dq = scaled(in_place.freeze(dq)[:, :tokens], scoring.scale).astype(dtype).reshape(queries.q.shape)
    return dq, results["dk"].reshape(k.shape), results["dv"].reshape(k.shape)
