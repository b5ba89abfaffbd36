"""Splits a block into consumer warpgroups, which compute, and one producer, which only starts copies."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._hopper import launch

WARPGROUP_ROWS = 64


def specialize(consumers: int, consume: Callable[[jax.Array], None], produce: Callable[[], None]) -> None:
    """Runs `consume(warpgroup)` and `produce()`, in a kernel of `consumers + 1` warpgroups."""
    warpgroup = launch.warpgroup()

    @pl.when(warpgroup < consumers)
    def consumer() -> None:
        if consumers > 1:  # Two warpgroups have all the registers that they can address; three have 168 each.
            plgpu.set_max_registers(232, action="increase")
        consume(warpgroup)

    @pl.when(warpgroup == consumers)
    def producer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(40, action="decrease")
        produce()


def share_among_warps(count: int, copy: Callable[[int], None]) -> None:
    """Runs `copy(i)` for each `i` below `count`: once on one warp, rather than on all four, if that divides evenly.

    Every warp must have a share. One that arrived on no barrier could fall a whole phase behind the others.
    """
    if count % 4:
        for i in range(count):
            copy(i)
        return

    @plgpu.warp_map
    def _(warp: jax.Array) -> None:
        for owner in range(4):

            @pl.when(warp == owner)
            def _(owner: int = owner) -> None:
                for i in range(owner, count, 4):
                    copy(i)


class Turns(NamedTuple):
    """Two consumers take turns to start their products, so that one's softmax runs beside the other's products."""

    barriers: Any  # None where there are no turns to take.

    @staticmethod
    def allocate(wanted: bool) -> "Turns":
        return Turns(plgpu.Barrier(num_barriers=2) if wanted else None)

    def begin(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            pl.when(warpgroup == 1)(lambda: self.give(warpgroup))

    def take(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[warpgroup])

    def give(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(self.barriers.at[1 - warpgroup])

    def end(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            pl.when(warpgroup == 0)(lambda: self.take(warpgroup))
