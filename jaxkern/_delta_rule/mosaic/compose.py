"""Turns the segments' affine maps into the state at which each piece starts.

A block takes 64 value channels of one piece. It goes back to the last segment that forgets its start, or else to the
initial state, and applies the maps from there. Each float32 operand is split into three bfloat16 terms, which
together hold all its bits, so the tensor cores carry the state at float32 accuracy.

Two warpgroups share the state's rows. The state stays in shared memory, and the maps pass through registers, each tile
loading while the one before it is multiplied.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic.pieces import Cuts
from jaxkern._gpu import launch, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import tiles, wgmma, windows
from jaxkern._gpu.sm90.wgmma import Tile

_TERMS = 3
_PAIRS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # The products above float32 rounding, smallest first.
_WINDOW = windows.Tile()


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that both directions share one compilation.
def compose(
    dims: chunks.Dims, cuts: Cuts, spans: jax.Array, initial: Any, maps: jax.Array, forgets: jax.Array
) -> jax.Array:
    """`[heads, cuts.split, K, V]`, from a summary pass's results and the initial states, which may be None."""
    shape = (dims.heads, cuts.split, dims.key_panels * tiles.SIZE, dims.value_panels * tiles.SIZE)
    warpgroups = min(dims.key_panels, 2)
    return launch.launch(
        "delta_rule_compose",
        functools.partial(_kernel, dims, cuts, warpgroups),
        grid=(cuts.split, dims.heads, dims.value_panels),
        warpgroups=warpgroups,
        inputs={"spans": spans, "initial": initial, "maps": maps, "forgets": forgets},
        outputs={"starts": jax.ShapeDtypeStruct(shape, jnp.float32)},
        scratch={
            "terms": tiles.shared(2, dims.key_panels, _TERMS, dtype=jnp.bfloat16),  # Before a map, and after it.
            "met": plgpu.Barrier(num_arrivals=warpgroups),
        },
    )["starts"]


def _split(x: jax.Array) -> list[jax.Array]:
    terms = []
    for _ in range(_TERMS):
        terms.append(x.astype(jnp.bfloat16))
        x -= terms[-1].astype(jnp.float32)
    return terms


def _kernel(
    dims: chunks.Dims, cuts: Cuts, warpgroups: int, refs: Refs, order: jax.Array, head: jax.Array, panel: jax.Array
) -> None:
    maps, share = refs.maps.at[head], dims.key_panels // warpgroups
    piece, column = cuts.split - 1 - order, panel * tiles.SIZE  # The blocks with the most maps to apply start first.

    span, place = cuts.read(refs.spans, piece)[:2]
    slot, earliest, own = span.read, (piece - place) * cuts.segments, piece * cuts.segments

    def remembers(n: jax.Array) -> jax.Array:
        return (n > earliest) & (refs.forgets[head, jnp.maximum(n - 1, 0)] == 0)

    first = lax.while_loop(remembers, lambda n: n - 1, own)

    def locate(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which map a step applies, and for which panel of the state's rows."""
        earlier, n = launch.divide(step, share)
        return earlier, launch.warpgroup() * share + n

    def read(step: jax.Array, column: Any) -> jax.Array:
        earlier, target = locate(step)
        matrix = maps.at[jnp.minimum(earlier, maps.shape[0] - 1)]
        return windows.load(matrix, _WINDOW, target * tiles.SIZE, column, earlier < own)

    def save(tile: jax.Array, before: jax.Array, target: jax.Array) -> None:
        """Takes a tile of the state at which segment `before` starts."""
        windows.store(refs.starts.at[head, piece], _WINDOW, target * tiles.SIZE, column, tile, before == own)

        @pl.when(before < own)
        def _() -> None:
            for n, term in enumerate(_split(tile)):
                tiles.store(refs.terms.at[before & 1, target, n], term)

    @pl.loop(0, share)
    def _(step: jax.Array) -> None:
        target = locate(step)[1]
        tile = windows.load(maps.at[jnp.maximum(first - 1, 0)], _WINDOW, target * tiles.SIZE, column, first > earliest)
        if refs.initial is not None:
            initial = refs.initial.at[jnp.maximum(slot, 0), head]
            tile += windows.load(initial, _WINDOW, target * tiles.SIZE, column, (first == earliest) & (slot >= 0))
        save(tile, first, target)

    def apply(step: jax.Array, ahead: jax.Array) -> jax.Array:
        (earlier, target), queue, products = locate(step), wgmma.Queue(), []

        pl.when(target == launch.warpgroup() * share)(lambda: roles.meet(refs.met))
        constant = read(step, column)  # After the fence, which would wait for it.
        for n in range(dims.key_panels):
            terms = _split(ahead)
            product = queue.start(*((terms[a], Tile(refs.terms.at[earlier & 1, n, b])) for a, b in _PAIRS))
            later, following = divmod(n + 1, dims.key_panels)
            ahead = read(step + later, (dims.value_panels + following) * tiles.SIZE)
            products += queue.finish(product)
        save(sum(products[1:], products[0]) + constant, earlier + 1, target)
        return ahead

    @pl.when(first < own)
    def _() -> None:
        lax.fori_loop(first * share, own * share, apply, read(first * share, dims.value_panels * tiles.SIZE))
