"""The loop that carries the state, or in reverse its gradient, along a piece of a sequence.

One or two consumer warpgroups each keep 64 value channels of Sᵀ in registers for the whole piece, and take it across
one chunk after another. The producer stays ahead of them: it fills a ring of chunks by TMA, zeroes the rows of padding,
and computes P, which is cheaper than reading it from memory. With a gate for each channel, it reads P too.

The kernels, `scan` and `summary`, hand the loop its parts: where each chunk's WY factors come from, a step of `steps`,
and an `Epilogue`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import blocks, chunks, steps
from jaxkern._delta_rule.mosaic.blocks import Block, Pass
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Gate, States, Tokens
from jaxkern._delta_rule.mosaic.epilogue import Epilogue
from jaxkern._delta_rule.mosaic.factors import Factors
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._gpu import launch, roles
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles
from jaxkern._gpu.sm90.wgmma import Tile

_MOST_STAGES = 4
_PRODUCER_REGISTERS = 88


class Stage(NamedTuple):
    """A chunk's buffers. Those that a kernel has no use for are None."""

    q: Any
    k: Any
    values: Any
    solve: Any
    gates: Any
    raw_gates: Any
    written: Any
    products: Any


@dataclasses.dataclass(frozen=True)
class Pipeline:
    job: Pass
    factors: Factors
    epilogue: Epilogue
    uses_q: bool = True

    def launch(
        self, name: str, body: Callable[..., None], count: int, tokens: Tokens, spans: jax.Array, values: jax.Array,
        states: States, *, inputs: dict[str, Any], outputs: dict[str, Any], scratch: dict[str, Any],
    ) -> dict[str, jax.Array]:  # fmt: skip
        """Runs `body(refs, index)` in `count` blocks. The last three arguments add to what the loop itself needs."""
        return launch.launch(
            f"delta_rule_{name}{'_reverse' * self.job.reverse}",
            body,
            grid=(count,),
            warpgroups=self.job.consumers + 1,
            inputs={
                "q": tokens.q if self._computes_scores else None,
                "k": tokens.k,
                "values": values,
                "live": tokens.live,
                "padded": tokens.padded,
                "spans": spans,
                "scale": scale_input(tokens.scale),
                **self.factors.inputs,
                "initial": states.initial,
                "pool": states.pool,
                **inputs,
            },
            outputs=outputs | self.factors.outputs(self.job.dims, values.dtype),
            scratch=self._scratch(values.dtype, padded=tokens.live is not None) | scratch,
        )

    @property
    def _computes_scores(self) -> bool:
        return self.uses_q and not self.factors.by_channel

    @property
    def key_tiles(self) -> int:
        """In a stage: the keys', and `solve`."""
        return self.job.dims.key_panels * (1 + self.factors.by_channel) + 1

    @property
    def _stage_tiles(self) -> int:
        return self.key_tiles + self.uses_q * (self.job.dims.key_panels + self.factors.by_channel) + self.job.consumers

    @property
    def stages(self) -> int:
        """As many as shared memory holds."""
        fixed_tiles = self.job.consumers * self.epilogue.staging_tiles + self._computes_scores + self.factors.computed
        stage = self._stage_tiles * tiles.BYTES + (len(Gate) + 2 * self.factors.computed) * CHUNK * 4
        return min(_MOST_STAGES, (launch.SHARED_BYTES - fixed_tiles * tiles.BYTES - 1024) // stage)

    def _scratch(self, dtype: Any, *, padded: bool) -> dict[str, Any]:
        job, stages, computed, staging = self.job, self.stages, self.factors.computed, self.epilogue.staging_tiles
        keys = tiles.shared(stages, job.dims.key_panels, dtype=dtype)
        buffers = Stage(
            q=keys if self.uses_q else None,
            k=keys,
            values=tiles.shared(stages, job.consumers, dtype=dtype),
            solve=tiles.shared(stages, dtype=dtype),
            gates=plgpu.SMEM((stages, len(Gate), CHUNK), jnp.float32),
            raw_gates=plgpu.SMEM((stages, 2, CHUNK), jnp.float32) if computed else None,
            written=keys if self.factors.by_channel else None,
            products=tiles.shared(stages, dtype=dtype) if self.factors.by_channel and self.uses_q else None,
        )
        return {
            "ring": Ring.allocate(buffers, stages, copies=self._stage_tiles + (not computed), consumers=job.consumers),
            "scores": tiles.shared(dtype=dtype) if self._computes_scores else None,
            "staging": tiles.shared(job.consumers, staging, dtype=dtype) if staging else None,
            "work": tiles.shared(dtype=jnp.float16) if computed else None,
            # Where the producer works on a stage after it has arrived, the consumers wait for this instead.
            "ready": plgpu.Barrier(num_barriers=stages) if computed or padded else None,
            "scored": plgpu.Barrier() if self._computes_scores else None,
        }

    def specialize(self, consume: Callable[[], None], produce: Callable[[], None]) -> None:
        def consume_and_drain(_: jax.Array) -> None:
            consume()
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        roles.specialize(self.job.consumers, consume_and_drain, produce, _PRODUCER_REGISTERS)

    def produce(self, block: Block, ring: Ring) -> None:
        """Fills the buffers that `ring` has."""
        refs, dims, uses_q = block.refs, self.job.dims, self._computes_scores and ring.buffers.q is not None
        key_panel = launch.divide(block.head, dims.group)[0] * dims.key_panels
        operands = [
            (refs.k, key_panel, ring.buffers.k),
            (refs.values, block.head * dims.value_panels + block.first_panel, ring.buffers.values),
            (refs.q, key_panel, ring.buffers.q),
        ]
        from_tokens = operands[1:2] if self.factors.by_channel else operands
        operands = [operand for operand in from_tokens if operand[2] is not None]

        def fetch(n: jax.Array) -> None:
            stage = ring.stage(n)
            for source, first, buffer in operands:
                chunks.fetch_panels(
                    source, block.span.row, block.token(n), first, buffer.at[stage], ring.full.at[stage]
                )
            self.factors.fetch(refs, block.item(n), ring.at(stage), ring.full.at[stage])

        pl.loop(0, jnp.minimum(ring.stages, block.count))(fetch)

        @pl.loop(0, block.count)
        def _(n: jax.Array) -> None:
            stage = ring.stage(n)
            chunk = ring.at(stage)
            if refs.live is not None:
                blocks.wait_and_clean(block, ring, n, [buffer.at[stage] for _, _, buffer in operands])
            elif uses_q:
                ring.wait(n)
            self.factors.complete(refs, block.item(n), chunk)
            if refs.ready is not None:
                plgpu.barrier_arrive(refs.ready.at[stage])
            if uses_q:
                scores = chunks.scores(chunk.q, chunk.k, chunk.gates, read_scale(self.job.scale, refs.scale))
            pl.when(n > 0)(lambda: ring.wait_released(n - 1))
            self.factors.wait_saved()
            if uses_q:  # The consumers need P late in a step, so one buffer is enough.
                tiles.store(refs.scores, scores)
                plgpu.commit_smem()
                plgpu.barrier_arrive(refs.scored)
            pl.when((n > 0) & (n - 1 + ring.stages < block.count))(lambda: fetch(n - 1 + ring.stages))

        pl.when(block.count > 0)(lambda: ring.wait_released(block.count - 1))

    def consume(self, block: Block, ring: Ring, advance: steps.Step, state: steps.State) -> steps.State:
        """Takes `state` across the block's chunks."""
        refs, arrived = block.refs, ring if block.refs.ready is None else ring._replace(full=block.refs.ready)
        consumer = launch.warpgroup()

        def scores(own: Stage) -> Tile:
            if own.products is not None:
                return Tile(own.products)
            plgpu.barrier_wait(refs.scored)
            return Tile(refs.scores)

        def step(n: jax.Array, state: steps.State) -> steps.State:
            own = ring.at(ring.stage(n))
            q, k = [] if own.q is None else chunks.operands(own.q), chunks.operands(own.k)
            values = lambda: tiles.load(own.values.at[consumer], transposed=True)
            written = k if own.written is None else chunks.operands(own.written)
            chunk = steps.Chunk(
                q, k, written, Tile(own.solve), own.gates, values, lambda: scores(own), self.factors.by_channel
            )
            arrived.wait(n)
            state = advance(chunk, state, self.epilogue.at(block, consumer, n))
            if not self.epilogue.token_tiles:  # Otherwise, saving the tokens has put these reads before the next copy.
                plgpu.commit_smem()
            ring.release(n)
            return state

        return lax.fori_loop(0, block.count, step, state)
