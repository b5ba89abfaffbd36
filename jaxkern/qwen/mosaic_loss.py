"""The cross entropy and its gradients, from a product whose epilogue is the softmax. No logit is ever written.

    odds = exp(h·headᵀ − shift), with 0 at each row's target        rest = Σ odds        total = rest + the target's own

With `−rest` at the target, `odds / total` is the logits' gradient. The division moves to the narrow side of the two
products that follow, which are XLA's. bfloat16 has the range of float32, so the shift need not be the row's maximum,
and the target's logit serves. If another logit is far above it, a second launch does the work again from the maxima.
Otherwise that launch returns at once.

A block stays on its SM and makes one tile of 128 tokens by 256 words after another, which is as much as its registers
hold. The producer warpgroup copies 64 columns of `h` and of the head to each stage. Each of two consumers has 64 of the
tokens. Neighbouring blocks take the same words, so the head is read from memory once.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device, in_place
from jaxkern._flash.softmax import LOG2_E
from jaxkern._gpu import fragments, launch, masks, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Pending, Tile

CONSUMERS, WORDS, STAGES = 2, 256, 4
TOKENS = CONSUMERS * tiles.SIZE
STAGED = 2  # Tiles of odds on their way out of a consumer.
HEADROOM = 40.0  # How far a logit may exceed its shift. The odds' products, and `h / total`, then stay well in range.


def fits(head: Array, h: Array) -> bool:
    """float16 lacks the range, and TMA wants rows of whole 16 bytes."""
    return h.dtype == jnp.bfloat16 and all(size % 8 == 0 for size in head.shape)


def loss_and_gradients(head: Array, h: Array, targets: Array) -> tuple[Array, Array, Array]:
    """The summed loss of `h [N, hidden]`, and its gradients: for `head` in float32, and for `h`."""
    head, counts, exists = head.astype(h.dtype), targets >= 0, (targets >= 0) & (targets < len(head))
    h, column = jnp.where(counts[:, None], h, 0), jnp.where(exists, targets, len(head))
    picked = (h.astype(jnp.float32) * head[targets.clip(0, len(head) - 1)].astype(jnp.float32)).sum(-1)
    odds, rest, shift = _odds(head, h, column, picked)
    total = rest + jnp.where(exists, jnp.exp(picked - shift), 0)
    losses = jnp.where(exists, jnp.log(total) + (shift - picked), jnp.inf)

    odds = odds.at[jnp.arange(len(h), dtype=column.dtype), column].set(-rest.astype(h.dtype), mode="drop")
    scale = jnp.where(counts, 1 / total, 0)[:, None]
    scaled = lax.optimization_barrier((h.astype(scale.dtype) * scale).astype(h.dtype))
    d_head = jnp.einsum("tn,tk->nk", odds, scaled, precision="default", preferred_element_type=jnp.float32)
    d_h = jnp.einsum("tn,nk->tk", odds, head, precision="default", preferred_element_type=jnp.float32) * scale
    return jnp.where(counts, losses, 0).sum(), d_head, d_h.astype(h.dtype)


def _odds(head: Array, h: Array, column: Array, shift: Array) -> tuple[Array, Array, Array]:
    """The odds of all words but each row's `column`, their sums, and the shift that they ended up with."""
    down, across = pl.cdiv(len(h), TOKENS), pl.cdiv(len(head), WORDS)
    whole = lambda x: jnp.pad(x, (0, down * TOKENS - len(h)))
    by_tile = jax.ShapeDtypeStruct((across, down * TOKENS), jnp.float32)
    results = {"odds": jax.ShapeDtypeStruct((len(h), len(head)), h.dtype), "sums": by_tile, "peaks": by_tile}
    stage = tiles.shared(STAGES, CONSUMERS, dtype=h.dtype), tiles.shared(STAGES, dtype=h.dtype, rows=WORDS)
    run = functools.partial(
        launch.launch,
        "loss_odds",
        _body,
        grid=(_workers(down * across),),
        scratch={
            "ring": Ring.allocate(stage, STAGES, copies=CONSUMERS + 1, consumers=CONSUMERS),
            "staged": tiles.shared(CONSUMERS, STAGED, dtype=h.dtype),
        },
        warpgroups=CONSUMERS + 1,
    )
    inputs = {"h": h, "head": head, "column": whole(column.astype(jnp.int32))}
    first = run(inputs=inputs | {"shift": whole(shift), "wanted": None}, outputs=results)

    peak = first["peaks"].max(0)[: len(h)]
    again = jnp.any(peak > shift + HEADROOM)
    shift = jnp.where(again, jnp.maximum(peak, shift), shift)
    odds, sums = in_place.new_ref(first["odds"]), in_place.new_ref(first["sums"])
    inputs |= {"shift": whole(shift), "wanted": again.astype(jnp.int32)[None], "odds": odds, "sums": sums}
    run(inputs=inputs, outputs={"peaks": None})
    return in_place.freeze(odds), in_place.freeze(sums).sum(0)[: len(h)], shift


def _workers(count: int) -> int:
    return min(count, device.sm_count())


def _body(refs: Refs, worker: Array) -> None:
    grid, steps = (refs.sums.shape[0], refs.sums.shape[1] // TOKENS), pl.cdiv(refs.h.shape[1], tiles.SIZE)
    ring, workers = refs.ring, _workers(math.prod(grid))
    turns = launch.divide(math.prod(grid) - worker + workers - 1, workers)[0]
    turns = turns if refs.wanted is None else turns * refs.wanted[0]

    def produce() -> None:
        """What lies past the end of `h` or of the head arrives as zeros."""

        @pl.loop(0, turns)
        def _(turn: Array) -> None:
            across, down = launch.unravel(worker + turn * workers, grid)

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                stage, columns = ring.reserve(turn * steps + step), pl.ds(step * tiles.SIZE, tiles.SIZE)
                (hs, words), full = ring.at(stage), ring.full.at[stage]
                plgpu.copy_gmem_to_smem(refs.head.at[pl.ds(across * WORDS, WORDS), columns], words, full)
                for n in range(CONSUMERS):
                    rows = pl.ds(down * TOKENS + n * tiles.SIZE, tiles.SIZE)
                    plgpu.copy_gmem_to_smem(refs.h.at[rows, columns], hs.at[n], full)

        ring.drain(turns * steps)

    def consume(consumer: Array) -> None:
        @pl.loop(0, turns)
        def _(turn: Array) -> None:
            across, down = launch.unravel(worker + turn * workers, grid)
            rows = pl.ds(down * TOKENS + consumer * tiles.SIZE, tiles.SIZE)
            shift, column = tiles.row_vector(refs.shift.at[rows]), tiles.row_vector(refs.column.at[rows])

            def multiply(step: Array, sums: Pending) -> Pending:
                hs, words = ring.at(ring.wait(turn * steps + step))
                sums = wgmma.start((Tile(hs.at[consumer]), Tile(words).T), onto=sums)
                # The product before this one is done with its stage.
                wgmma.wait(later=1)
                pl.when(step > 0)(lambda: ring.release(turn * steps + step - 1))
                return wgmma.carry(sums)[0]

            (logits,) = wgmma.finish(lax.fori_loop(0, steps, multiply, Pending(fragments.zeros(tiles.SIZE, WORDS))))
            ring.release((turn + 1) * steps - 1)
            _epilogue(refs, refs.staged.at[consumer], rows, across, logits, shift, column)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    roles.specialize(CONSUMERS, consume, produce)


def _epilogue(
    refs: Refs, staged: Ref, rows: pl.Slice, across: Array, logits: Array, shift: Array, column: Array
) -> None:
    """Writes a tile's odds 64 words at a time, so that each copy runs beside the next exponentials."""
    vocabulary, shift = refs.head.shape[0], tiles.by_row(shift * LOG2_E)
    sums, peaks = [], []
    for n in range(WORDS // tiles.SIZE):
        first, buffer = across * WORDS + n * tiles.SIZE, staged.at[n % STAGED]
        scores = _without(logits[:, n * tiles.SIZE : (n + 1) * tiles.SIZE], column - first)
        if vocabulary % WORDS:
            scores = masks.keep_columns(scores, None, column * 0 + (vocabulary - first), -math.inf)
        odds = jnp.exp2(scores * LOG2_E - shift)
        sums.append(odds.sum(1))
        peaks.append(scores.max(1))
        plgpu.wait_smem_to_gmem(STAGED - 1, wait_read_only=True)
        roles.synchronize()
        tiles.store(buffer, odds)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, refs.odds.at[rows, pl.ds(first, tiles.SIZE)])
    refs.sums[across, rows] = functools.reduce(jnp.add, sums)
    if refs.peaks is not None:
        refs.peaks[across, rows] = functools.reduce(jnp.maximum, peaks)


def _without(scores: Array, column: Array) -> Array:
    """−∞ in one column of each row. As in `masks.keep_columns`, each test is of one register against a constant."""
    own = plgpu.broadcasted_iota(jnp.int32, (len(scores), 8), 1, layout=fragments.MATRIX)
    left = fragments.per_row(column, own) - own
    kept = jnp.concatenate([left != start for start in range(0, scores.shape[1], 8)], axis=1)
    return jnp.where(kept, scores, -math.inf)
