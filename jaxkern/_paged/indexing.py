"""Reads and writes of a pool at indices that may lie outside it."""

import jax
import jax.numpy as jnp


def take(pool: jax.Array, *index: jax.Array) -> jax.Array:
    """`pool[index]`, with zeros for any index outside it."""
    return pool.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put(pool: jax.Array, values: jax.Array, wanted: jax.Array, first: jax.Array, *rest: jax.Array) -> jax.Array:
    """`pool[first, *rest] = values` where `wanted`."""
    # Each skipped write gets an index of its own, so that the scatter can promise unique ones. Without that
    # promise, its derivative builds pool-sized arrays to find which write won.
    skipped = -1 - jnp.arange(first.size, dtype=jnp.int32).reshape(first.shape)
    place = pool.at[jnp.where(wanted, first, skipped), *rest]
    return place.set(values.astype(pool.dtype), mode="drop", unique_indices=True, wrap_negative_indices=False)


def inside(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)
