"""Starts a ragged batch's output, or a gradient. Tokens outside every sequence are never visited, and have to be zero.

Clearing the whole output would cost almost half as much as the scan. Here a block takes 64 tokens, and clears them
only if the sequences leave some out.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.sequences import CHUNK, Span
from jaxkern._gpu import launch
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import tiles


def cleared(like: jax.Array, spans: jax.Array, rows: int = 1) -> jax.Array:
    """`[rows, T, panels · 64]`: each row is zero outside the spans, which must not overlap, and unset inside them."""
    span, total = Span(*spans.T), like.shape[1]
    firsts = jnp.arange(0, total, CHUNK, dtype=jnp.int32)[:, None]
    inside = lambda token: jnp.clip(token - firsts, 0, CHUNK)
    covered = (inside(span.start + span.length) - inside(span.start)).sum(1, dtype=jnp.int32)
    covered = lax.optimization_barrier((covered, like))[0]  # Or XLA shares one result among layers, and copies it.
    return launch.launch(
        "delta_rule_gaps",
        _kernel,
        grid=(rows, len(covered)),
        inputs={"covered": covered},
        outputs={"out": jax.ShapeDtypeStruct((rows, *like.shape[1:]), like.dtype)},
        scratch={"zeros": tiles.shared(dtype=like.dtype)},
    )["out"]


def _kernel(refs: Refs, row: jax.Array, block: jax.Array) -> None:
    total, width = refs.out.shape[1:]

    @pl.when(refs.covered[block] < jnp.minimum(total - block * CHUNK, CHUNK))
    def _() -> None:
        tiles.store(refs.zeros, tiles.zeros())
        plgpu.commit_smem()

        @pl.loop(0, width // tiles.SIZE)
        def _(panel: jax.Array) -> None:
            plgpu.copy_smem_to_gmem(refs.zeros, chunks.panel(refs.out, row, block * CHUNK, panel))

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
