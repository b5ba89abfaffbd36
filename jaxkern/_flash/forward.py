"""A consumer's loop in every flash-attention forward kernel: `out = softmax(logits(Q Kᵀ)) V` for its 64 rows of Q.

Q stays in shared memory, and the output and softmax state in registers. A producer fills one ring with tiles of K and
another with tiles of V, from wherever the keys lie. A tile of K that is narrower than Q comes as several panels.

The softmax is as slow as the products, and two things hide it. With intra-warpgroup overlap, a tile's scores start
before the last tile's P·V, and their softmax runs beside it. With ping-pong, two consumers take turns at the tensor
cores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._flash.softmax import Logits, Softmax
from jaxkern._gpu import fragments
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.roles import PingPong
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Pending, Shared

type Mask = Callable[[jax.Array], jax.Array]  # Puts −inf in the scores that are not seen.

# Heads of 64 wait for the softmax, which a third consumer hides. Its taller tiles waste more at the diagonal, so a KV
# head needs this many rows of queries.
THIRD_CONSUMER_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Mainloop:
    q_tile: Ref
    k_ring: Ring
    v_ring: Ring
    steps: jax.Array
    mask: Callable[[jax.Array], Mask]  # For a step. It is called while the step's K is in its stage.
    logits: Logits
    ping_pong: PingPong
    warpgroup: jax.Array
    taken: jax.Array | None = None  # The steps of earlier loops over the same rings.
    k_columns: int | None = None  # Those of the tiles that count, if not all. K then comes as one panel.
    v_columns: int | None = None

    def run(
        self, softmax: Softmax, *, overlap: bool = True, after_scores: Callable[[], None] = lambda: None
    ) -> tuple[jax.Array, Softmax]:
        """The weighted sum of values, not yet normalised, and `softmax` after all steps.

        `after_scores` is called once Q has been read for the last time. The caller begins and ends the ping-pong.
        """
        carry = fragments.zeros(fragments.ROWS, self.v_columns or self.v_ring.buffers.shape[2]), softmax

        def done(*carry: Any) -> Any:
            after_scores()
            return carry

        if overlap:
            return lax.cond(self.steps > 0, functools.partial(self._overlapped, after_scores), done, *carry)
        return done(*lax.fori_loop(0, self.steps, self._plain_step, carry))

    def _plain_step(self, step: jax.Array, carry: tuple) -> tuple:
        out, softmax = carry
        self._await_keys(step)
        scores, mask = self._start_scores(step)
        self.ping_pong.give(self.warpgroup)
        softmax, weights, shrink = self._weigh(step, scores, mask, softmax, later=0)
        out, weights = lax.optimization_barrier((out * fragments.per_row(shrink, out), weights.astype(self._dtype)))
        self.ping_pong.take(self.warpgroup)
        values = self._start_values(step, weights, out)
        self.ping_pong.give(self.warpgroup)
        return self._finish_values(step, values), softmax

    def _overlapped(self, after_scores: Callable[[], None], out: jax.Array, softmax: Softmax) -> tuple:
        def weigh_and_await(step: jax.Array, scores: list[Pending], mask: Mask, softmax: Softmax, later: int) -> tuple:
            self.ping_pong.give(self.warpgroup)
            state = lax.optimization_barrier(self._weigh(step, scores, mask, softmax, later))
            # Without a branch here, ptxas moves the wait for P·V above the softmax.
            pl.when(step + 1 < self.steps)(lambda: self._await_keys(step + 1))
            return state

        def start_values(step: jax.Array, out: jax.Array, weights: jax.Array, shrink: jax.Array) -> Pending:
            return self._start_values(step, weights, out * fragments.per_row(shrink, out))

        def one_step(step: jax.Array, carry: tuple) -> tuple:
            softmax, *last = carry
            scores, mask = self._start_scores(step)
            values = start_values(step - 1, *last)
            softmax, weights, shrink = weigh_and_await(step, scores, mask, softmax, later=1)
            return softmax, self._finish_values(step - 1, values), weights.astype(self._dtype), shrink

        # Prologue: the first tile's softmax. Epilogue: the last tile's P·V.
        first, final = jnp.int32(0), self.steps - 1
        self._await_keys(first)
        softmax, weights, shrink = weigh_and_await(first, *self._start_scores(first), softmax, later=0)
        softmax, *last = lax.fori_loop(1, self.steps, one_step, (softmax, out, weights.astype(self._dtype), shrink))
        values = start_values(final, *last)
        after_scores()
        return self._finish_values(final, values), softmax

    @property
    def _dtype(self) -> jnp.dtype:
        return self.q_tile.dtype

    @property
    def _panels(self) -> int:
        return self.q_tile.shape[1] // self.k_ring.buffers.shape[2]

    def _item(self, step: jax.Array) -> jax.Array:
        return step if self.taken is None else self.taken + step

    def _await_keys(self, step: jax.Array) -> None:
        self.k_ring.wait(self._item(step) * self._panels)

    def _start_scores(self, step: jax.Array) -> tuple[list[Pending], Mask]:
        """The running sum after each panel of K, the first of which has arrived."""
        mask, ring, width = self.mask(step), self.k_ring, self.k_ring.buffers.shape[2]
        sums: list[Pending] = []
        self.ping_pong.take(self.warpgroup)
        for i in range(self._panels):
            k_tile = ring.at((ring.wait if i else ring.stage)(self._item(step) * self._panels + i))
            term = (
                Shared(self.q_tile.at[:, pl.ds(i * width, width)], columns=self.k_columns),
                Shared(k_tile, columns=self.k_columns).T,
            )
            sums.append(wgmma.start(term, onto=sums[-1] if sums else None))
        return sums, mask

    def _weigh(self, step: jax.Array, sums: list[Pending], mask: Mask, softmax: Softmax, later: int) -> tuple:
        """`Softmax.update` on a step's scores. Each panel of K is released as soon as it has been read."""
        for i, partial in enumerate(sums[:-1]):
            wgmma.wait(partial, later=later + len(sums) - 1 - i)
            self.k_ring.release(self._item(step) * self._panels + i)
        scores = self.logits.squash(wgmma.finish(sums[-1], later=later)[0])
        self.k_ring.release((self._item(step) + 1) * self._panels - 1)
        return softmax.update(mask(scores), self.logits.gain)

    def _start_values(self, step: jax.Array, weights: jax.Array, out: jax.Array) -> Pending:
        v_tile = self.v_ring.at(self.v_ring.wait(self._item(step)))
        return wgmma.start((weights, Shared(v_tile, columns=self.v_columns)), onto=out)

    def _finish_values(self, step: jax.Array, values: Pending) -> jax.Array:
        (out,) = wgmma.finish(values)
        self.v_ring.release(self._item(step))
        return out
