"""How a pass along the sequences is divided among blocks, and the states at which each block starts and ends."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks, steps
from jaxkern._delta_rule.mosaic.chunks import CHUNK
from jaxkern._delta_rule.mosaic.pieces import Cuts, Piece
from jaxkern._flash.scale import Scale
from jaxkern._gpu import launch
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, windows

_WINDOW = windows.Tile(transposed=True)


@dataclasses.dataclass(frozen=True)
class Pass:
    """How one launch divides the sequences, and in which direction it takes them."""

    dims: chunks.Dims
    scale: Scale
    cuts: Cuts
    consumers: int  # Warpgroups in a block that hold state.
    reverse: bool
    in_pool: bool = False
    by_chunk: bool = False  # Whether the tokens' results have `Tokens.gradient_type`'s rows for each chunk.

    @property
    def composes(self) -> bool:
        """Whether pieces start from `compose`'s results. Of two, the second can start from the first's summary.

        In a pool the first needs a copy of its state, which the second overwrites.
        """
        return self.cuts.parts != 2 or self.cuts.segments > 1 or self.in_pool


@dataclasses.dataclass(frozen=True)
class Block:
    """A block's share of a pass: `count` chunks of one head, from the `begin`th in the direction of travel."""

    job: Pass
    refs: Refs
    number: jax.Array
    piece: Piece
    head: jax.Array
    first_panel: jax.Array
    begin: jax.Array
    count: jax.Array

    @property
    def span(self) -> chunks.Span[jax.Array]:
        return self.piece.span

    def index(self, n: jax.Array) -> jax.Array:
        """Which chunk of the sequence step `n` takes."""
        position = self.begin + n
        return chunks.chunk_count(self.span.length) - 1 - position if self.job.reverse else position

    def token(self, n: jax.Array) -> jax.Array:
        return self.span.start + self.index(n) * CHUNK

    def target(self, n: jax.Array) -> jax.Array:
        """The first row of step `n`'s results."""
        return (self.span.chunk + self.index(n)) * CHUNK if self.job.by_chunk else self.token(n)

    def item(self, n: jax.Array) -> jax.Array:
        return self.job.dims.item(self.span.row, self.head, self.span.chunk + self.index(n))


def locate(job: Pass, refs: Refs, number: jax.Array, head: jax.Array, part: Any = 0) -> Block:
    """The share of the block at this position of the grid."""
    piece = job.cuts.read(refs.spans, number)
    total = chunks.chunk_count(piece.span.length)
    each = lax.div(total + piece.parts - 1, jnp.int32(piece.parts))
    begin = jnp.minimum(piece.place * each, total)
    return Block(job, refs, number, piece, head, part * job.consumers, begin, jnp.minimum(each, total - begin))


def wait_and_clean(block: Block, ring: Ring, n: jax.Array, panels: Sequence[Ref]) -> None:
    """Waits for step `n`'s copies, and zeroes the rows of padding in these rows of tiles."""
    refs, row, chunk = block.refs, block.span.row, block.span.chunk + block.index(n)
    padded = refs.padded[row, chunk]
    ring.wait(n)

    @pl.when(padded != 0)
    def _() -> None:
        live = tiles.row_vector(refs.live.at[row, chunk])
        for ref in panels:
            tiles.keep_rows(ref, live)
        plgpu.commit_smem()


def _corners(block: Block) -> list[tuple[int, jax.Array]]:
    """Where the calling consumer's tiles lie in a `[K, V]` state."""
    column = (block.first_panel + launch.warpgroup()) * tiles.SIZE
    return [(n * tiles.SIZE, column) for n in range(block.job.dims.key_panels)]


def first_state(block: Block, *extra: Callable[[int, jax.Array], jax.Array]) -> steps.State:
    """The calling consumer's part of the state at which the block starts, plus `extra(row, column)` in each tile.

    `refs.starts` is the result of `compose`, or the summary's maps in a pass that does not compose.
    """
    job, refs, cuts, read = block.job, block.refs, block.job.cuts, block.span.read
    sources, from_initial = [], read >= 0  # At most one source is enabled, and the others give zeros.
    if refs.starts is not None:
        if job.composes:
            entry, given = jnp.minimum(block.number, cuts.split - 1), block.number < cuts.split
        else:
            entry, given = block.number - block.piece.place, block.piece.is_last
        sources.append((refs.starts.at[block.head, entry], given))
        from_initial &= ~given
    initial = refs.initial if refs.pool is None else refs.pool
    if initial is not None and not (sources and job.composes and cuts.split == cuts.total):
        sources.append((initial.at[jnp.maximum(read, 0), block.head], from_initial))

    state = []
    for row, column in _corners(block):
        terms = [windows.load(matrix, _WINDOW, row, column, enabled) for matrix, enabled in sources]
        terms += [term(row, column) for term in extra]
        state.append(functools.reduce(jnp.add, terms) if terms else tiles.zeros())
    return state


def save_state(block: Block, state: steps.State, matrix: Ref, enabled: jax.Array) -> None:
    """Writes the calling consumer's part of `matrix`."""
    for tile, corner in zip(state, _corners(block), strict=True):
        windows.store(matrix, _WINDOW, *corner, tile, enabled)


def save_last_state(block: Block, state: steps.State) -> None:
    """In a sequence's last piece: writes the sequence's result."""
    target, write = block.refs.final if block.refs.pool is None else block.refs.pool, block.span.write
    save_state(block, state, target.at[jnp.maximum(write, 0), block.head], (write >= 0) & block.piece.is_last)
