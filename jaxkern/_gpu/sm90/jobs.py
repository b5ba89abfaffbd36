"""A kernel with one block for each SM, in which a block takes the next numbered job when it has finished the last.

Starting a block costs microseconds in which its SM computes nothing. Here the producer is already loading the next job
while the consumers finish this one. Jobs start in the order of their numbers, as a grid's blocks would.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device, in_place
from jaxkern._gpu import roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import progress


@dataclasses.dataclass(frozen=True)
class Jobs:
    """Block `n` starts with job `n`. The producer draws a ticket for each further one, and shows it to the others."""

    count: int

    @property
    def blocks(self) -> int:
        return min(self.count, device.sm_count())

    def inputs(self) -> dict[str, Any]:
        return {"tickets_drawn": in_place.new_ref(jnp.zeros(1, jnp.int32))}

    def scratch(self, consumers: int) -> dict[str, Any]:
        return {"tickets": Ring.allocate(plgpu.SMEM((2, 1), jnp.int32), 2, copies=1, consumers=consumers)}

    def produce[T](self, refs: Refs, block: jax.Array, run: Callable[[jax.Array, T], T], state: T) -> T:
        """`state = run(job, state)` for each of the block's jobs."""

        def one(turn: jax.Array, job: jax.Array, state: T) -> tuple[jax.Array, T]:
            state, stage = run(job, state), refs.tickets.reserve(turn)
            progress.take_ticket(refs.tickets_drawn, jnp.int32(0), self.count, refs.tickets.at(stage))
            plgpu.commit_smem()
            plgpu.barrier_arrive(refs.tickets.full.at[stage])
            return self._job(refs, stage), state

        turns, state = self._loop(block, one, state)
        refs.tickets.drain(turns)
        return state

    def consume[T](self, refs: Refs, block: jax.Array, run: Callable[[jax.Array, T, Callable], T], state: T) -> T:
        """`state = run(job, state, following)` for the same jobs.

        `run` has to call `following()` once, when it has released most of what the producer loaded. That waits for the
        number of the next job, which is `count` or more if there is none.
        """

        def one(turn: jax.Array, job: jax.Array, state: T) -> tuple[jax.Array, T]:
            state = run(job, state, lambda: self._job(refs, refs.tickets.wait(turn)))
            job = self._job(refs, refs.tickets.stage(turn))
            roles.synchronize()
            refs.tickets.release(turn)
            return job, state

        return self._loop(block, one, state)[1]

    def _job(self, refs: Refs, stage: jax.Array) -> jax.Array:
        return self.blocks + refs.tickets.buffers[stage, 0]

    def _loop[T](self, block: jax.Array, one: Callable[..., tuple], state: T) -> tuple[jax.Array, T]:
        more, advance = lambda carry: carry[1] < self.count, lambda carry: (carry[0] + 1, *one(*carry))
        turns, _, state = lax.while_loop(more, advance, (jnp.int32(0), block, state))
        return turns, state
