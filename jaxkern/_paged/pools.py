"""How the XLA form reads pages, so that their gradient is exact and costs no more than the reads.

A loop that closes over a pool gets a gradient of the pool's whole size from each of its steps, even from one that it
skips. So the pool's tangent travels through the loops as a carry instead, from one read to the next. Transposed, that
is a single sum, to which each read adds its own rows in place.
"""

from typing import NamedTuple

import jax
from jax import lax

from jaxkern._common import promotion
from jaxkern._common.floats import wide_dtype
from jaxkern._paged.batch import Batch
from jaxkern._paged.indexing import take
from jaxkern._paged.packed import PackedPages

type Carrier = jax.Array | None  # Shaped like a pool, whose tangent it has. Its own values are never read.


class Pool(NamedTuple):
    """Pages, and their widened twin that only carries derivatives: 16-bit sums of many gradients would drift."""

    pages: jax.Array
    wide: jax.Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pages.shape


def widened(batch: Batch) -> Batch:
    """With a `Pool` for each float side. The gradients of several calls on the result add up in the wide dtype."""
    wide = wide_dtype(batch.q.dtype)
    pool = lambda x: x if isinstance(x, PackedPages | Pool) else Pool(lax.stop_gradient(x), x.astype(wide))
    return batch._replace(k_pages=pool(batch.k_pages), v_pages=pool(batch.v_pages))


def read(
    pool: Pool | PackedPages, carrier: Carrier, page: jax.Array, offset: jax.Array, head: jax.Array | None
) -> tuple[jax.Array, Carrier]:
    """What `PackedPages.read` gives, and the carrier for the next read."""
    if isinstance(pool, PackedPages):
        return pool.read(page, offset, head), None
    index = (page, offset) if head is None else (page, offset, head)
    values = _take(pool, *index)
    if carrier is not None:
        values, carrier = _lend_tangent(values, carrier, *index)
    return values if head is None else values[..., None, :], carrier


@jax.custom_jvp
def _take(pool: Pool, *index: jax.Array) -> jax.Array:
    return take(pool.pages, *index).astype(pool.wide.dtype)


@_take.defjvp
@promotion.standard
def _(primals: tuple, tangents: tuple) -> tuple:
    """Only a higher derivative comes here."""
    return _take(*primals), take(tangents[0].wide, *primals[1:])


@jax.custom_jvp
def _lend_tangent(values: jax.Array, carrier: jax.Array, *index: jax.Array) -> tuple[jax.Array, jax.Array]:
    return values, carrier


@_lend_tangent.defjvp
@promotion.standard
def _(primals: tuple, tangents: tuple) -> tuple:
    return primals[:2], (take(tangents[1], *primals[2:]), tangents[1])
