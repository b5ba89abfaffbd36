"""The consumers of a backward kernel that keeps a tile of keys and streams their queries past, 64 at a time.

    Pᵀ = exp(logits(K Qᵀ) − lse)      dSᵀ = Pᵀ ⊙ (V dOᵀ − delta)
    dV += Pᵀ dO      dK += scale · dSᵀ Q      dQ = scale · dS K

Keys are the rows of the first four products, so Pᵀ and dSᵀ feed dV and dK from registers. A consumer's registers hold
sums for 64 keys and 256 columns. Up to head size 128 that is dK and dV, and two consumers split the keys. At 256 they
split the products: one computes Pᵀ and dV, and hands Pᵀ to the other, which computes dSᵀ and dK.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._flash.key_tile import KeyTile
from jaxkern._flash.late_dq import Emitter, LateDq, NoDq
from jaxkern._flash.softmax import Logits
from jaxkern._gpu import fragments
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Shared


class _Sums(NamedTuple):
    dk: jax.Array
    dv: jax.Array


def _across(ref: Ref, like: jax.Array) -> jax.Array:
    return fragments.per_column(plgpu.load(ref, layout=fragments.COLUMN), like)


def _against(keys: Ref, queries: Ref, columns: int | None) -> wgmma.Pending:
    return wgmma.start((Shared(keys, columns=columns), Shared(queries, columns=columns).T))


def _onto(x: jax.Array, rows: Ref, sums: jax.Array) -> wgmma.Pending:
    return wgmma.start((x, Shared(rows, columns=sums.shape[1])), onto=sums)


@dataclasses.dataclass(frozen=True)
class Consumer:
    """One consumer of a kernel that has the scratch of a `KeyTile`."""

    refs: Refs
    tile: KeyTile
    logits: Logits
    warpgroup: jax.Array
    steps: jax.Array
    mask: Callable[[jax.Array, jax.Array], jax.Array]  # `mask(step, weights)` zeroes what is not seen.
    emitter: Emitter | None = None  # Where dQ goes, if the kernel computes it.
    k_columns: int | None = None  # Those of the tiles that count, if not all.
    v_columns: int | None = None

    def run(self, targets: tuple[Any, Any], write: Callable[[Any, jax.Array], None]) -> None:
        """Takes all steps. Then `write(target, sums)` gets what it has of dK and dV, for its 64 keys."""
        refs, zeros = self.refs, lambda columns: fragments.zeros(fragments.ROWS, columns or self.tile.dim)
        plgpu.barrier_wait(refs.keys_ready)

        def loop[T](step: Callable[[jax.Array, T], T], sums: T, *, reserves: bool, arrives: bool) -> T:
            if arrives:
                self._dq.begin()
            sums = lax.fori_loop(0, self.steps, step, sums)
            self._dq.end(self.steps)
            if reserves and refs.handed is not None:
                refs.handed.drain(self._dq.item(self.steps))
            return sums

        def values() -> None:
            write(targets[1], loop(self._values_step, zeros(self.v_columns), reserves=True, arrives=False))

        def keys() -> None:
            write(
                targets[0],
                loop(self._keys_step, zeros(self.k_columns), reserves=False, arrives=True) * self.logits.scale,
            )

        if self.tile.splits_products:
            lax.cond(self.warpgroup == 0, values, keys)
            return
        refs.ping_pong.begin(self.warpgroup)
        sums = loop(self._whole_step, _Sums(zeros(self.k_columns), zeros(self.v_columns)), reserves=True, arrives=True)
        refs.ping_pong.end(self.warpgroup)
        write(targets[0], sums.dk * self.logits.scale)
        write(targets[1], sums.dv)

    @property
    def _dq(self) -> LateDq | NoDq:
        return NoDq() if self.emitter is None else LateDq(self.refs, self.tile, self.warpgroup, self.emitter)

    @property
    def _dtype(self) -> jnp.dtype:
        return self.refs.k_tile.dtype

    def _weights(self, step: jax.Array, squashed: jax.Array, lse: Ref) -> jax.Array:
        return self.mask(step, jnp.exp2(squashed * self.logits.gain - _across(lse, squashed)))

    def _whole_step(self, step: jax.Array, sums: _Sums) -> _Sums:
        refs, logits, keys = self.refs, self.logits, pl.ds(self.tile.first_key(self.warpgroup), fragments.ROWS)
        q_tile, do_tile, lse, delta = refs.steps.at(refs.steps.wait(step))

        refs.ping_pong.take(self.warpgroup)
        scores = _against(refs.k_tile.at[keys], q_tile, self.k_columns)
        d_weights = _against(refs.v_tile.at[keys], do_tile, self.v_columns)
        refs.ping_pong.give(self.warpgroup)
        squashed, pull_back = logits.squash(wgmma.finish(scores, later=1)[0]), lambda gradient: gradient
        if logits.cap is not None:  # Its derivative is kept in float16, which saves the registers that would spill.
            slope, squashed = lax.optimization_barrier(((1 - squashed * squashed).astype(jnp.float16), squashed))
            pull_back = lambda gradient: gradient * slope.astype(jnp.float32)
        weights = self._weights(step, squashed, lse)
        (products,) = wgmma.finish(d_weights)
        d_scores = lambda: pull_back(weights * (products - _across(delta, weights))).astype(self._dtype)

        if self.emitter is None:  # dV's product can start before dSᵀ is computed.
            dv = _onto(lax.optimization_barrier(weights.astype(self._dtype)), do_tile, sums.dv)
            dk = _onto(lax.optimization_barrier(d_scores()), q_tile, sums.dk)
        else:
            narrow_d_scores, narrow_weights = lax.optimization_barrier((d_scores(), weights.astype(self._dtype)))
            with self._dq.beside(step, 0, later=2):
                dk, dv = _onto(narrow_d_scores, q_tile, sums.dk), _onto(narrow_weights, do_tile, sums.dv)
                stage = refs.handed.reserve(self._dq.item(step))
                refs.handed.buffers[stage, keys] = narrow_d_scores
                plgpu.commit_smem()
                plgpu.barrier_arrive(refs.handed.full.at[stage])
        sums = _Sums(*wgmma.finish(dk, dv))
        refs.steps.release(step)
        self._dq.rest(step)
        return sums

    def _values_step(self, step: jax.Array, dv: jax.Array) -> jax.Array:
        refs, logits = self.refs, self.logits
        with self._dq.beside(step, 0, later=1):
            q_tile, do_tile, lse, _ = refs.steps.at(refs.steps.wait(step))
            scores = _against(refs.k_tile, q_tile, self.k_columns)
        squashed = logits.squash(wgmma.finish(scores)[0])
        weights = self._weights(step, squashed, lse)
        stage = refs.handed.reserve(self._dq.item(step))
        refs.handed.buffers[stage] = logits.pull_back(weights, squashed).astype(self._dtype)
        plgpu.commit_smem()
        plgpu.barrier_arrive(refs.weights_ready.at[stage])
        return self._add(step, lax.optimization_barrier(weights.astype(self._dtype)), do_tile, dv)

    def _keys_step(self, step: jax.Array, dk: jax.Array) -> jax.Array:
        refs, item = self.refs, self._dq.item(step)
        with self._dq.beside(step, 0, later=1):
            q_tile, do_tile, _, delta = refs.steps.at(refs.steps.wait(step))
            d_weights = _against(refs.v_tile, do_tile, self.v_columns)
        (products,) = wgmma.finish(d_weights)
        products, stage = products - _across(delta, products), refs.handed.stage(item)
        plgpu.barrier_wait(refs.weights_ready.at[stage])
        weights = plgpu.load(refs.handed.at(stage), layout=fragments.MATRIX).astype(jnp.float32)
        d_scores = lax.optimization_barrier((weights * products).astype(self._dtype))
        if self.emitter is None:
            plgpu.commit_smem()
            refs.handed.release(item)
        else:  # dSᵀ takes the place of Pᵀ.
            refs.handed.buffers[stage] = d_scores
            plgpu.commit_smem()
            plgpu.barrier_arrive(refs.handed.full.at[stage])
        return self._add(step, d_scores, q_tile, dk)

    def _add(self, step: jax.Array, x: jax.Array, rows: Ref, sums: jax.Array) -> jax.Array:
        """The end of a step in which the consumers split the products."""
        with self._dq.beside(step, 1, later=1):
            pending = _onto(x, rows, sums)
        (sums,) = wgmma.finish(pending)
        self.refs.steps.release(step)
        self._dq.rest(step)
        return sums
