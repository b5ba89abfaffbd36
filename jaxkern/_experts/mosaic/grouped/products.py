"""The forms of the grouped product, and their launch."""

import functools
from collections.abc import Sequence

import jax

from jaxkern._experts.mosaic import pipeline
from jaxkern._experts.mosaic.grouped import consumer, producer
from jaxkern._experts.mosaic.grouped.plan import Plan
from jaxkern._experts.mosaic.pipeline import CONSUMERS, Source
from jaxkern._experts.mosaic.stacks import Stack
from jaxkern._experts.schedule import Groups, Tiles
from jaxkern._gpu import launch, roles, smem
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles
from jaxkern._gpu.sm90.tiles import SIZE
from jaxkern._weights.formats.layout import TILE


def multiply(x: Source, stack: Stack, table: Tiles, *, rest: Groups | None = None) -> jax.Array:
    """`w[e]·x[r]`. Rows outside the groups are not written, unless `rest` gives the groups: then they are zero."""
    return _launch([(x, [stack])], table, 1, rest, transposed=False)[0]


def activate(x: Source, gate: Stack, up: Stack, table: Tiles, *, keep: bool) -> list[jax.Array]:
    """`silu(gate[e]·x[r]) ⊙ (up[e]·x[r])`, and if `keep` also the two products."""
    return _launch([(x, [gate, up])], table, 3 if keep else 1, None, transposed=False)


def multiply_transposed(
    terms: Sequence[tuple[Source, Stack]], table: Tiles, *, rest: Groups | None = None
) -> jax.Array:
    """The sum of `w[e]ᵀ·y[r]` over terms of one shape."""
    return _launch([(y, [stack]) for y, stack in terms], table, 1, rest, transposed=True)[0]


def _launch(
    terms: list[tuple[Source, list[Stack]]], table: Tiles, results: int, rest: Groups | None, *, transposed: bool
) -> list[jax.Array]:
    (source, stacks), dtype = terms[0], terms[0][0].x.dtype
    outputs, depth = (stacks[0].rows, stacks[0].columns)[:: -1 if transposed else 1]
    bits = tuple(s.matrix.codec.bits if s.is_packed and not transposed else 0 for s in (stacks[0], stacks[-1]))
    plan = Plan(table.height, outputs, depth, len(terms), len(stacks) == 2, transposed, bits, table.fields.shape[1])
    unpacks = transposed and any(stack.is_packed for _, (stack,) in terms)
    gathers, (stages, code_stages) = source.order is not None, plan.stages()

    shape = stages, plan.height, SIZE
    x_tiles = smem.tiled(*shape, dtype=dtype) if gathers else tiles.shared(stages, dtype=dtype, rows=plan.height)
    dense = tiles.shared(stages, CONSUMERS * len(plan.dense), dtype=dtype) if plan.dense else None
    codes = tuple(smem.word_matrices(code_stages, CONSUMERS, SIZE // TILE, bits[band]) for band in plan.packed)
    copies = 1 + CONSUMERS * len(plan.dense)
    producer_registers = 152 if unpacks else 56 if gathers and plan.height > 2 * SIZE else 40
    names = [f"result_{n}" for n in range(results)]

    def body(refs: launch.Refs, worker: jax.Array) -> None:
        refs.results = [getattr(refs, name) for name in names]
        consume, produce = (
            functools.partial(role, plan, refs, worker) for role in (consumer.consume, producer.produce)
        )
        roles.specialize(CONSUMERS, consume, produce, producer_registers)

    result = jax.ShapeDtypeStruct((len(source.order if gathers else source.x), outputs), dtype)
    launched = launch.launch(
        "grouped_transposed" if transposed else "grouped_swiglu" if plan.gated else "grouped_product",
        body,
        grid=(plan.workers,),
        inputs={"terms": terms, "table": table, "rest": rest},
        outputs=dict.fromkeys(names, result),
        scratch={
            "ring": Ring.allocate((x_tiles, dense), stages, copies=copies, consumers=CONSUMERS),
            "code_ring": Ring.allocate(codes, code_stages, copies=CONSUMERS * len(codes), consumers=CONSUMERS)
            if codes
            else None,
            "staged": pipeline.staging(plan.height, dtype),
        },
        warpgroups=CONSUMERS + 1,
    )
    return list(launched.values())
