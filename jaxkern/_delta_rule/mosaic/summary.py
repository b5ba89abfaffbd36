"""The summary kernel: runs `pipeline` to find the affine map that each piece applies to the state. It writes no tokens.

The constant part is the scan from a zero state. The linear part is the scan of zero values from an identity state, and
has blocks of its own, as if it were extra value channels. A sequence's first piece starts from the sequence's own state
instead, and so needs no linear part. Nor does a piece that forgets its start.

A step is a chain of waits, so the heads that forget slowly would keep the others' SMs idle. A long piece is therefore
cut into segments, each with a map of its own.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import blocks, steps
from jaxkern._delta_rule.mosaic.blocks import Block, Pass
from jaxkern._delta_rule.mosaic.chunks import Prepared, States, Tokens
from jaxkern._delta_rule.mosaic.epilogue import Epilogue
from jaxkern._delta_rule.mosaic.factors import Loaded
from jaxkern._delta_rule.mosaic.pipeline import Pipeline
from jaxkern._gpu import launch, masks
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles

# log2 of the weight below which a summary leaves out older chunks. float32 rounds at −24.
FORGOTTEN = -30.0
_LOOK_AT_ONCE = 32  # Chunks whose growth is loaded together. Each round waits for memory before a block can start.


def summarize(
    job: Pass, tokens: Tokens, prepared: Prepared, spans: jax.Array, values: jax.Array, states: States
) -> dict[str, jax.Array]:
    """`maps [heads, segments, K, V + K]`, and `forgets [heads, segments]`: 1 where a map has no linear part."""
    dims, loop = job.dims, Pipeline(job, Loaded(prepared), Epilogue(job), uses_q=job.reverse)
    panels, maps = dims.value_panels + dims.key_panels, (job.cuts.split - 1) * job.cuts.segments
    parts, shape = panels // job.consumers, (dims.heads, maps, dims.key_panels * tiles.SIZE, panels * tiles.SIZE)

    def body(refs: launch.Refs, index: jax.Array) -> None:
        if job.reverse:  # The slower blocks, those of the constant part, start first.
            part, number, head = launch.unravel(index, (parts, maps, dims.heads))
        else:
            number, head, part = launch.unravel(index, (maps, dims.heads, parts))
        piece, segment = launch.divide(number, job.cuts.segments)
        block, forgets = _trim(blocks.locate(job, refs, piece, head, part), segment)

        @pl.when((launch.warpgroup() == job.consumers) & (part == 0))
        def _() -> None:
            refs.forgets[head, number] = forgets.astype(jnp.int32)

        def consume() -> None:
            state = (_consume_reverse if job.reverse else _consume_forward)(loop, block, _first_state(block))
            blocks.save_state(block, state, refs.maps.at[head, jnp.maximum(block.span.write, 0)], block.span.write >= 0)

        loop.specialize(consume, functools.partial(_produce, loop, block))

    return loop.launch(
        "summary",
        body,
        math.prod((maps, dims.heads, parts)),
        tokens,
        spans,
        values,
        states,
        inputs={"starts": None},
        outputs={
            "maps": jax.ShapeDtypeStruct(shape, jnp.float32),
            "forgets": jax.ShapeDtypeStruct(shape[:2], jnp.int32),
        },
        scratch={
            "keys_loaded": plgpu.Barrier(num_arrivals=loop.key_tiles + 1, num_barriers=loop.stages)
            if job.reverse
            else None
        },
    )


def _finds_map(block: Block) -> jax.Array:
    """Whether the block's channels are those of the linear part."""
    return block.first_panel >= block.job.dims.value_panels


def _first_state(block: Block) -> steps.State:
    """The linear part's columns, which start as the identity, follow the constant part's."""
    first = block.job.dims.value_panels * tiles.SIZE
    identity = lambda row, column: masks.select("eq", 0, tiles.full(column == first + row), tiles.zeros())
    return blocks.first_state(block, identity)


def _keys_only(block: Block) -> Ring:
    """The ring of the linear part in reverse, where dO is zero and so there is no use for q."""
    ring = block.refs.ring
    return Ring(ring.buffers._replace(q=None, values=None, products=None), block.refs.keys_loaded, ring.empty)


def _produce(loop: Pipeline, block: Block) -> None:
    if block.job.reverse:
        rings = _keys_only(block), block.refs.ring
        lax.cond(_finds_map(block), *(functools.partial(loop.produce, block, ring) for ring in rings))
    else:  # The linear part fetches values that it then ignores.
        panel = jnp.where(_finds_map(block), 0, block.first_panel)
        loop.produce(dataclasses.replace(block, first_panel=panel), block.refs.ring)


def _consume_forward(loop: Pipeline, block: Block, state: steps.State) -> steps.State:
    def advance(chunk: steps.Chunk, state: steps.State, results: steps.Results) -> steps.State:
        values = lambda: jnp.where(_finds_map(block), tiles.zeros(block.refs.k.dtype), chunk.values())
        return steps.forward(dataclasses.replace(chunk, values=values), state, results)

    return loop.consume(block, block.refs.ring, advance, state)


def _consume_reverse(loop: Pipeline, block: Block, state: steps.State) -> steps.State:
    linear = functools.partial(loop.consume, block, _keys_only(block), steps.reverse_linear)
    constant = functools.partial(loop.consume, block, block.refs.ring, steps.reverse)
    return lax.cond(_finds_map(block), linear, constant, state)


def _trim(block: Block, segment: jax.Array) -> tuple[Block, jax.Array]:
    """Leaves a block only the work that matters in a segment. Also returns whether the map needs no linear part."""
    segments, is_last = block.job.cuts.segments, block.piece.is_last  # Nothing starts from the last piece's maps.
    count = jnp.where(is_last, 0, block.count)
    each = launch.divide(count + segments - 1, segments)[0]
    later = jnp.minimum((segments - 1 - segment) * each, count)  # The piece's chunks after this segment.
    reach, forgets = _look_back(block, jnp.minimum(later + each, count))
    anchored = (block.piece.place == 0) & (segment == 0) & ~forgets
    idle = is_last | (forgets & (reach <= later)) | (_finds_map(block) & (forgets | anchored))
    write = jnp.where(idle, -1, block.number * segments + segment)
    piece = block.piece._replace(span=block.span._replace(read=jnp.where(anchored, block.span.read, -1), write=write))
    begin, count = block.begin + block.count - reach, jnp.where(idle, 0, reach - later)
    return dataclasses.replace(block, piece=piece, begin=begin, count=count), forgets | anchored


def _look_back(block: Block, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    """How many of the piece's last chunks decide its last state, up to `most`, and whether the rest is forgotten."""

    def further(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (carry[0] < most) & ~(carry[1] < FORGOTTEN)

    def several(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        steps_back = [jnp.maximum(block.count - 1 - carry[0] - n, 0) for n in range(_LOOK_AT_ONCE)]
        for growth in [block.refs.growth[block.item(n)] for n in steps_back]:
            go = further(carry)
            carry = (carry[0] + go.astype(jnp.int32), carry[1] + jnp.where(go, growth, 0))
        return carry

    reach, weight = lax.while_loop(further, several, (jnp.int32(0), jnp.float32(0)))
    return reach, weight < FORGOTTEN
