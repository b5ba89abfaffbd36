"""Warp specialisation: a block's consumer warpgroups compute, and its producer keeps them supplied."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import launch, ptx


def specialize(
    consumers: int, consume: Callable[[jax.Array], None], produce: Callable[[], None], producer_registers: int = 40
) -> None:
    """Runs `consume(warpgroup)` and `produce()`, in a kernel of up to three consumers and a producer."""
    warpgroup = launch.warpgroup()

    @pl.when(warpgroup != consumers)  # With `<`, ptxas gives the delta rule's summary more than 128 registers.
    def consumer() -> None:
        if consumers > 1:  # Two warpgroups have all the registers that they can address. More share an SM's 512.
            each = 512 // (consumers + 1) // 8 * 8
            plgpu.set_max_registers(each + (each - producer_registers) // consumers // 8 * 8, action="increase")
        consume(warpgroup)

    @pl.when(warpgroup == consumers)
    def producer() -> None:
        if consumers > 1:
            plgpu.set_max_registers(producer_registers, action="decrease")
        produce()


def synchronize() -> None:
    """Waits for the warpgroup's other warps. Unlike `commit_smem`, it orders nothing for TMA or the tensor cores."""
    ptx.inline(mgpu.warpgroup_barrier)


def meet(barrier: Any) -> None:
    """Waits for the other warpgroups that arrive on `barrier`, and shows them this one's writes to shared memory."""
    plgpu.commit_smem()
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)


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


class PingPong(NamedTuple):
    """Consumers take turns to start their products, so that one's softmax runs beside another's products."""

    barriers: Any = None  # None where there are no turns to take.

    @staticmethod
    def allocate(wanted: bool, consumers: int = 2) -> "PingPong":
        return PingPong(plgpu.Barrier(num_barriers=consumers) if wanted else None)

    @property
    def _last(self) -> int:
        return self.barriers.shape[0] - 1

    def begin(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            pl.when(warpgroup == self._last)(lambda: self.give(warpgroup))

    def take(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_wait(self.barriers.at[warpgroup])

    def give(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            plgpu.barrier_arrive(
                self.barriers.at[1 - warpgroup if self._last == 1 else launch.divide(warpgroup + 1, self._last + 1)[1]]
            )

    def end(self, warpgroup: jax.Array) -> None:
        if self.barriers is not None:
            pl.when(warpgroup == 0)(lambda: self.take(warpgroup))
