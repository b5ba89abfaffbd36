"""Ragged batches in plain JAX: joining those of a `vmap`, and moving states between a pool and its sequences."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._delta_rule.sequences import in_pool


class Batch(NamedTuple):
    """The arguments of a ragged call, each with a leading axis `B` for the calls of a `vmap`."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array
    pool: Array
    offsets: Array
    reads: Array
    writes: Array
    saves: Array | None

    @property
    def bounds(self) -> Array:
        return self.offsets.clip(0, self.q.shape[1])

    def inside(self, slots: Array) -> Array:
        return in_pool(slots, self.pool.shape[1]) >= 0

    @property
    def runs(self) -> Array:
        """`[B, S]`: whether a sequence has tokens and a slot."""
        return self.inside(self.writes) & (jnp.diff(self.bounds) > 0)

    @property
    def saving(self) -> Array:
        """`[B, S]`: whether any of a sequence's tokens has its state saved."""
        assert self.saves is not None
        before = jnp.pad(self.inside(self.saves).cumsum(1, dtype=jnp.int32), [(0, 0), (1, 0)])
        return jnp.diff(jnp.take_along_axis(before, self.bounds, axis=1)) > 0

    def joined(self) -> tuple:
        """As one batch with one pool. The offsets give way to each sequence's start and length."""
        (rows, tokens), count = self.q.shape[:2], self.pool.shape[1]
        starts, lengths, slots = self.bounds[:, :-1], jnp.diff(self.bounds), (self.reads, self.writes, self.saves)
        if rows > 1:
            row = jnp.arange(rows, dtype=jnp.int32)[:, None]
            starts += row * tokens
            slots = jax.tree.map(lambda slot: jnp.where(self.inside(slot), slot + row * count, -1), slots)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (*self[:6], starts, lengths, *slots))

    def where(self, slots: Array) -> tuple[Array, Array]:
        """Indexes the pool at the running sequences' slots. The rest are past the end, where nothing wraps around."""
        rows, count = self.pool.shape[:2]
        return jnp.arange(rows)[:, None], jnp.where(self.runs & self.inside(slots), slots, count)

    def take(self, pool: Array, slots: Array) -> Array:
        """The float32 state in each running sequence's slot, or zeros."""
        return pool.at[self.where(slots)].get(mode="fill", fill_value=0).astype(jnp.float32)

    def put(self, pool: Array, slots: Array, states: Array) -> Array:
        return pool.at[self.where(slots)].set(states.astype(pool.dtype), mode="drop")


def as_one(form: Callable[..., tuple], *args: Any) -> tuple:
    """Runs a form that takes `Batch.joined`. Its first two results are the output and the pool."""
    x = Batch(*args)
    out, pool, *rest = form(*x.joined())
    return out.reshape(x.v.shape), pool.reshape(x.pool.shape), *rest


def through_float32(form: Callable[[Batch], tuple], x: Batch) -> tuple:
    """Runs a form on a float32 pool that has a slot for each sequence, and rounds those into the real one."""
    assert x.saves is None
    own = jnp.where(x.runs, jnp.arange(x.runs.shape[1], dtype=jnp.int32), -1)
    out, states, *rest = form(x._replace(pool=x.take(x.pool, x.reads), reads=own, writes=own))
    return out, x.put(x.pool, x.writes, states), *rest


def pool_gradient(x: Batch, dpool: Array, dfirst: Array) -> Array:
    """From the new pool's cotangent, and the gradient `[B, S, ...]` of each sequence's first state."""
    kept = x.put(dpool, x.writes, jnp.zeros_like(dfirst)).astype(jnp.float32)
    return kept.at[x.where(x.reads)].add(dfirst, mode="drop")
