"""The scan kernel: runs `pipeline` along every piece. It writes O, or in reverse dV, and the last states."""

import jax

from jaxkern._common import in_place
from jaxkern._delta_rule.mosaic import blocks, steps
from jaxkern._delta_rule.mosaic.blocks import Pass
from jaxkern._delta_rule.mosaic.chunks import States, Tokens
from jaxkern._delta_rule.mosaic.epilogue import Epilogue, write_clipped, write_whole
from jaxkern._delta_rule.mosaic.factors import Factors
from jaxkern._delta_rule.mosaic.pipeline import Pipeline
from jaxkern._gpu import launch


def scan(
    job: Pass,
    tokens: Tokens,
    factors: Factors,
    spans: jax.Array,
    values: jax.Array,
    states: States,
    *,
    keep: bool,
    starts: jax.Array | None = None,
    out: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """`out` and `final`, and what `Epilogue` and `factors` keep.

    With several pieces, `starts` holds what `blocks.first_state` needs. Sequences that share a row write into `out`.
    """
    epilogue = Epilogue(job, write_whole if out is None else write_clipped, keep)
    loop, advance = Pipeline(job, factors, epilogue), steps.reverse if job.reverse else steps.forward
    grid = job.cuts.total, job.dims.heads, job.dims.value_panels // job.consumers

    def body(refs: launch.Refs, index: jax.Array) -> None:
        block = blocks.locate(job, refs, *launch.unravel(index, grid))
        loop.specialize(
            lambda: blocks.save_last_state(block, loop.consume(block, refs.ring, advance, blocks.first_state(block))),
            lambda: loop.produce(block, refs.ring),
        )

    shared_out = None if out is None else in_place.new_ref(out)
    own_out = tokens.gradient_type(values) if out is None else None
    results = loop.launch(
        "scan",
        body,
        grid[0] * grid[1] * grid[2],
        tokens,
        spans,
        values,
        states,
        inputs={"starts": starts, "out": shared_out},
        outputs={"out": own_out, "final": states.final, **epilogue.kept(values.dtype)},
        scratch={},
    )
    return results if shared_out is None else results | {"out": in_place.freeze(shared_out)}
