"""Numbers the blocks that can be picked, when each document counts its own from its first token.

Only a whole block can be an earlier one. Whole blocks do not overlap, so `first key // size` gives each a slot of its
own, and a document's blocks take consecutive slots. A row thus has a static number of slots, however it is packed.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._attention.spans import Ranges, Spans
from jaxkern._common.floats import wide_dtype
from jaxkern._common.masking import only

MIN_SIZE, MAX_TOP_K = 16, 64  # Of the kernels.
TERMS = 3


def most_earlier(keys: int, size: int) -> int:
    """The most earlier blocks that a query can have, and the number of slots."""
    return max(keys - 1, 0) // size


@dataclasses.dataclass(frozen=True)
class Blocks:
    spans: Spans
    size: int
    packed: bool  # Whether a block can start anywhere but at a multiple of its size.

    @property
    def slots(self) -> int:
        return most_earlier(self.spans.start.shape[1], self.size)

    def earlier(self) -> Ranges:
        """`[B, Tq]`: the slots of each query's earlier blocks."""
        low, high = self.spans.keys_seen()
        return Ranges(low // self.size, low // self.size + jnp.maximum(high - 1 - low, 0) // self.size)

    def first_keys(self) -> jax.Array:
        """`[B, slots]`: where each slot's block starts, or −1. A block always holds the last key of its slot."""
        last = jnp.arange(1, self.slots + 1, dtype=jnp.int32) * self.size - 1
        start, end = (x[:, self.size - 1 :: self.size][:, : self.slots] for x in (self.spans.start, self.spans.end))
        first = last - (last - start) % self.size
        return jnp.where(first + self.size < end, first, -1)

    def means(self, k: jax.Array) -> jax.Array:
        """`[B, slots, Hkv, D]`, in at least float32; zero for a slot without a block."""
        first = self.first_keys()
        if self.packed:
            key = (first[..., None] + jnp.arange(self.size)).clip(0)
            keys = jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(k, key)
        else:  # Summing a last block that nobody picks is cheaper than slicing it off.
            keys = k[:, : k.shape[1] // self.size * self.size].reshape(len(k), -1, self.size, *k.shape[2:])
        means = keys.mean(2, dtype=wide_dtype(k.dtype))
        return only(first >= 0, means[:, : self.slots])

    def sanitize(self, picks: jax.Array) -> jax.Array:
        """A caller's `picks [B, Tq, Hq, n]`, with −1 for repeats and for whatever is not an earlier block."""
        low, high = self.earlier()
        keep = (picks >= 0) & (picks < (high - low)[..., None, None])
        before = jnp.tri(picks.shape[-1], k=-1, dtype=bool)
        return jnp.where(keep & ~jnp.any((picks[..., None] == picks[..., None, :]) & before, -1), picks, -1)


def as_terms(means: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """16-bit `[TERMS, ...]` that add up to the means, or to a multiple of them for each head."""
    bits = jnp.finfo(dtype).nmant
    if dtype == jnp.float16:  # A power of two keeps the small terms from underflowing, and changes no ranking.
        largest = jnp.max(abs(means), (1, 3), where=jnp.isfinite(means), initial=2.0**-40, keepdims=True)
        means = jnp.ldexp(means, 15 - jnp.frexp(largest)[1])
    terms = []
    for _ in range(TERMS):
        terms.append(lax.reduce_precision(means, 8, bits))  # XLA would drop a pair of casts.
        means -= terms[-1]
    return jnp.stack(terms).astype(dtype)
