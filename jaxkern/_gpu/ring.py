"""A ring of shared-memory stages between a producer and its consumers. Items are numbered from 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu.launch import CLUSTER
from jaxkern._gpu.ptx import Ref


class Ring(NamedTuple):
    buffers: Any  # A `[stages, ...]` reference, or a tuple of them.
    full: Any
    empty: Any  # None where one warpgroup is both producer and consumer.

    @staticmethod
    def allocate(buffers: Any, stages: int, *, copies: int, consumers: int, spare: int = 0) -> "Ring":
        """The scratch types of a ring whose items take `copies` copies. `full` gets `spare` more barriers."""
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=stages + spare)
        return Ring(buffers, full, plgpu.Barrier(num_arrivals=consumers, num_barriers=stages) if consumers else None)

    def in_cluster(self) -> "Ring":
        """The scratch types for copies that fill all blocks of a cluster: a stage is free once each has released it."""
        arrivals, stages = self.empty.num_arrivals, self.empty.num_barriers
        empty = plgpu.ClusterBarrier(collective_axes=(CLUSTER,), num_arrivals=arrivals, num_barriers=stages)
        return self._replace(empty=empty)

    @property
    def stages(self) -> int:
        return (self.full if self.empty is None else self.empty).shape[0]

    def stage(self, item: jax.Array | int) -> jax.Array:
        return lax.rem(jnp.uint32(item), jnp.uint32(self.stages)).astype(jnp.int32)

    def at(self, stage: jax.Array) -> Any:
        """One stage of the buffers."""
        if not isinstance(self.buffers, tuple):
            return self.buffers.at[stage]
        parts = [None if buffer is None else buffer.at[stage] for buffer in self.buffers]
        return getattr(self.buffers, "_make", tuple)(parts)

    def reserve(self, item: jax.Array | int) -> jax.Array:
        """Producer: waits until the item's stage is free, and returns it. Copies into it arrive on `full.at[stage]`."""
        stage = self.stage(item)
        if self.empty is not None:
            pl.when(item >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        return stage

    def fill(self, item: jax.Array | int, *sources: Ref) -> None:
        """Producer: reserves the item's stage, and starts a TMA copy into each of its buffers."""
        stage = self.reserve(item)
        targets = self.at(stage)
        for source, target in zip(sources, targets if isinstance(targets, tuple) else [targets], strict=True):
            plgpu.copy_gmem_to_smem(source, target, self.full.at[stage])

    def wait(self, item: jax.Array | int) -> jax.Array:
        """Consumer: waits until the item has arrived, and returns its stage."""
        stage = self.stage(item)
        plgpu.barrier_wait(self.full.at[stage])
        return stage

    def release(self, item: jax.Array) -> None:
        """Consumer: has read the item for the last time."""
        plgpu.barrier_arrive(self.empty.at[self.stage(item)])

    def wait_released(self, item: jax.Array) -> None:
        """Waits until every consumer has released the item. It takes the place of `reserve` for the stage's next."""
        plgpu.barrier_wait(self.empty.at[self.stage(item)])

    def drain(self, items: jax.Array) -> None:
        """Producer: waits until all `items` are released, which leaves no barrier half used."""
        pl.loop(jnp.maximum(items - self.stages, 0), items)(self.wait_released)
