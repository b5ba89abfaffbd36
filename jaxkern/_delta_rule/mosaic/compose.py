"""Turns the pieces' affine maps into the state at which each piece starts.

A block takes 64 value channels of one piece. It goes back to the last piece that forgets its start, or else to the
initial state, and applies the maps from there. Each float32 operand is split into three bfloat16 terms, which
together hold all its bits, so the tensor cores carry the state at float32 accuracy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._hopper import launch, mma, tiles, windows
from jaxkern._hopper.launch import Refs
from jaxkern._hopper.mma import Shared
from jaxkern._hopper.ptx import Ref

_TERMS = 3
_PAIRS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))  # The products above float32 rounding, smallest first.
_WINDOW = windows.TransposedTile()


@functools.partial(jax.jit, static_argnums=0)  # So that both directions share one compilation.
def compose(dims: chunks.Dims, spans: jax.Array, initial: Any, maps: jax.Array, forgets: jax.Array) -> jax.Array:
    """`[sequences, heads, pieces, K, V]`, from a summary pass's results and the initial states, which may be None."""
    sequences, heads, summarised, keys, _ = maps.shape
    grid = (sequences, heads, summarised + 1, dims.value_panels)
    terms = tiles.shared(dims.key_panels, _TERMS, dtype=jnp.bfloat16)
    return launch.launch(
        "delta_rule_compose",
        functools.partial(_kernel, dims),
        grid=grid,
        inputs={"spans": spans, "initial": initial, "maps": maps, "forgets": forgets},
        outputs={"starts": jax.ShapeDtypeStruct((*grid[:3], keys, dims.value_panels * tiles.SIZE), jnp.float32)},
        scratch={"state_terms": terms, "map_terms": terms},
    )["starts"]


def _split(x: jax.Array, into: Ref) -> None:
    for n in range(_TERMS):
        term = x.astype(jnp.bfloat16)
        tiles.store(into.at[n], term)
        x -= term.astype(jnp.float32)


def _kernel(
    dims: chunks.Dims, refs: Refs, sequence: jax.Array, head: jax.Array, piece: jax.Array, panel: jax.Array
) -> None:
    maps, state = refs.maps.at[sequence, head], refs.starts.at[sequence, head, piece]
    column, key_panels = panel * tiles.SIZE, range(dims.key_panels)

    def remembers(n: jax.Array) -> jax.Array:
        return (n > 0) & (refs.forgets[sequence, head, jnp.maximum(n - 1, 0)] == 0)

    first = lax.while_loop(remembers, lambda n: n - 1, piece)
    slot = chunks.read_span(refs.spans, sequence).read

    @pl.loop(0, dims.key_panels)
    def _(n: jax.Array) -> None:
        tile = windows.load(maps.at[jnp.maximum(first - 1, 0)], _WINDOW, n * tiles.SIZE, column, first > 0)
        if refs.initial is not None:
            initial = refs.initial.at[jnp.maximum(slot, 0), head]
            tile += windows.load(initial, _WINDOW, n * tiles.SIZE, column, (first == 0) & (slot >= 0))
        windows.store(state, _WINDOW, n * tiles.SIZE, column, tile)

    # Between maps the state rests in the output, where each thread reads back only what it wrote.
    @pl.loop(first, piece)
    def _(earlier: jax.Array) -> None:
        for n, tile in enumerate([windows.load(state, _WINDOW, n * tiles.SIZE, column) for n in key_panels]):
            _split(tile, refs.state_terms.at[n])

        @pl.loop(0, dims.key_panels)
        def _(target: jax.Array) -> None:
            read = functools.partial(windows.load, maps.at[earlier], _WINDOW, target * tiles.SIZE)
            constant = read(column)
            for n, tile in enumerate([read((dims.value_panels + n) * tiles.SIZE) for n in key_panels]):
                _split(tile, refs.map_terms.at[n])
            plgpu.commit_smem()
            terms = [(refs.state_terms.at[n, a], refs.map_terms.at[n, b]) for a, b in _PAIRS for n in key_panels]
            linear = mma.product(*((Shared(a), Shared(b)) for a, b in terms))
            windows.store(state, _WINDOW, target * tiles.SIZE, column, linear + constant)
            tiles.synchronize()
