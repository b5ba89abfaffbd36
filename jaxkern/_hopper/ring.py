"""A ring of shared-memory buffers between one producing warpgroup and its consumers. Items are numbered from 0."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu


class Ring(NamedTuple):
    buffers: Any  # A pytree of [slots, ...].
    full: Any
    empty: Any

    @staticmethod
    def allocate(buffers: Any, slots: int, *, copies: int, consumers: int, spare: int = 0) -> "Ring":
        """The scratch types of a ring whose items take `copies` copies. `full` gets `spare` barriers past its slots."""
        full = plgpu.Barrier(num_arrivals=copies, num_barriers=slots + spare)
        return Ring(buffers, full, plgpu.Barrier(num_arrivals=consumers, num_barriers=slots))

    @property
    def slots(self) -> int:
        return self.empty.shape[0]

    def slot(self, item: jax.Array) -> jax.Array:
        return lax.rem(jnp.uint32(item), jnp.uint32(self.slots)).astype(jnp.int32)

    def reserve(self, item: jax.Array) -> jax.Array:
        """Producer: waits until the item's slot is free, and returns it. Copies into it arrive on `full.at[slot]`."""
        slot = self.slot(item)
        pl.when(item >= self.slots)(lambda: plgpu.barrier_wait(self.empty.at[slot]))
        return slot

    def wait(self, item: jax.Array) -> jax.Array:
        """Consumer: waits until the item has arrived, and returns its slot."""
        slot = self.slot(item)
        plgpu.barrier_wait(self.full.at[slot])
        return slot

    def release(self, item: jax.Array) -> None:
        """Consumer: has read the item for the last time."""
        plgpu.barrier_arrive(self.empty.at[self.slot(item)])

    def drain(self, items: jax.Array) -> None:
        """Producer: waits until all `items` are released, which leaves no barrier half used."""
        pl.loop(jnp.maximum(items - self.slots, 0), items)(lambda i: plgpu.barrier_wait(self.empty.at[self.slot(i)]))
