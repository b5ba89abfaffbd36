"""dQ in a backward kernel that keeps a tile of keys: `dS K`, in panels of 64 columns that the consumers share out.

dQ needs all of the tile's dSᵀ, which goes through the ring `handed`. It is computed a step late, which leaves the two
consumers free to run half a step apart. Where the registers allow, a panel's product starts just before one of the
step's own, so that the tensor cores have work while the panel is written out.

A product inside a branch would be serialised. So the first step has panels too, from an item of the ring that nobody
wrote, and they are dropped.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._flash.key_tile import KeyTile
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared

PANEL = 64
_ROOMY = (256,)  # Head sizes at which the registers hold a panel beside the step's own operands.


class Emitter(NamedTuple):
    """`emit(locate(step), columns, dq)` takes a panel of a step's dQ, without the scale."""

    locate: Callable[[jax.Array], Any]
    emit: Callable[[Any, Any, jax.Array], None]


@dataclasses.dataclass(frozen=True)
class LateDq:
    refs: Refs
    tile: KeyTile
    warpgroup: jax.Array
    emitter: Emitter

    def item(self, step: jax.Array) -> jax.Array:
        """The item of `handed` that has this step's dSᵀ."""
        return step + 1

    def begin(self) -> None:
        """For each consumer that writes dSᵀ."""
        plgpu.barrier_arrive(self.refs.handed.full.at[0])

    @contextlib.contextmanager
    def beside(self, step: jax.Array, n: int, *, later: int) -> Iterator[None]:
        """Computes this consumer's `n`th panel of the step before, if it has one, beside `later` other products."""
        if n < self._beside:
            with self._panel(step, n, later):
                yield
        else:
            yield

    def rest(self, step: jax.Array) -> None:
        """Computes its other panels of the step before."""
        self._panels(step, self._beside)

    def end(self, steps: jax.Array) -> None:
        self._panels(steps, 0)

    def _panels(self, step: jax.Array, first: int) -> None:
        for n in range(first, self._each):
            with self._panel(step, n, 0):
                pass
        if not self._each:  # One panel for two consumers, who take it in turn.
            self.refs.handed.wait(step)

            @pl.when((step & 1 == self.warpgroup) & (step > 0))
            def _() -> None:
                place, columns = self.emitter.locate(step - 1), pl.ds(0, PANEL)
                self.emitter.emit(place, columns, wgmma.finish(self._start(step, columns))[0])

            self.refs.handed.release(step)

    @property
    def _beside(self) -> int:
        return min(self._each, 1 + self.tile.splits_products) * (self.tile.dim in _ROOMY)

    @property
    def _each(self) -> int:
        return self.tile.dim // PANEL // self.tile.consumers

    def _start(self, step: jax.Array, columns: Any) -> wgmma.Pending:
        handed = self.refs.handed
        return wgmma.start((Shared(handed.at(handed.stage(step))).T, Shared(self.refs.k_tile.at[:, columns])))

    @contextlib.contextmanager
    def _panel(self, step: jax.Array, n: int, later: int) -> Iterator[None]:
        place = self.emitter.locate(jnp.maximum(step - 1, 0))
        columns = pl.ds(pl.multiple_of((self.warpgroup * self._each + n) * PANEL, PANEL), PANEL)
        if n == 0:
            self.refs.handed.wait(step)
        pending = self._start(step, columns)
        yield
        (dq,) = wgmma.finish(pending, later=later)
        if n == self._each - 1:
            self.refs.handed.release(step)
        pl.when(step > 0)(lambda: self.emitter.emit(place, columns, dq))


class NoDq:
    """The same calls, for a kernel that leaves dQ to another."""

    def item(self, step: jax.Array) -> jax.Array:
        return step

    def begin(self) -> None: ...

    def beside(self, step: jax.Array, n: int, *, later: int) -> contextlib.nullcontext:
        return contextlib.nullcontext()

    def rest(self, step: jax.Array) -> None: ...

    def end(self, steps: jax.Array) -> None: ...
