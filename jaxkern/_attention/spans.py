"""Which queries see which keys, where each query sees one range of keys: documents, causality and windows."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Ranges(NamedTuple):
    """`[low, high)` for each token."""

    low: jax.Array
    high: jax.Array

    @property
    def any(self) -> jax.Array:
        return self.low < self.high


class Real(NamedTuple):
    """`[B, T]`: the tokens that are not padding, which alone have to be finite. None stands for all."""

    queries: jax.Array | None = None
    keys: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Spans:
    """A batch of rows of keys, cut into spans that do not see each other, and where its queries sit among them."""

    start: jax.Array  # [B, T]: of each key's span.
    end: jax.Array  # 0 for padding.
    offset: jax.Array  # [B, 1]: the first query's position, which may be negative.
    queries: int
    padded: bool  # Whether any key can be padding.
    causal: bool = True
    window: int | None = None
    limit: jax.Array | None = None  # [B, 1]: keys from here on are hidden, though their queries are not padding.
    packed: bool = False  # Whether a row can hold several documents.
    whole: bool = False  # Whether each row is one span, without padding.

    @staticmethod
    def of(
        q: jax.Array, k: jax.Array, segment_ids: jax.Array | None, kv_lens: jax.Array | None,
        causal: bool = True, window: int | None = None,
    ) -> "Spans":  # fmt: skip
        """A span for each document. Causal queries end at `kv_lens`, and the others at the row's end."""
        (batch, keys), queries = k.shape[:2], q.shape[1]
        key = lax.broadcasted_iota(jnp.int32, (batch, keys), 1)
        limit = None if kv_lens is None else kv_lens.clip(0, keys)[:, None]
        length = limit if causal and limit is not None else jnp.full((batch, 1), keys, jnp.int32)
        start, end, real = jnp.zeros_like(key), length, key < length
        if segment_ids is not None:
            changes = segment_ids[:, 1:] != segment_ids[:, :-1]
            start = lax.cummax(jnp.where(jnp.pad(changes, ((0, 0), (1, 0))), key, 0), axis=1)
            end = lax.cummin(jnp.where(jnp.pad(changes, ((0, 0), (0, 1))), key + 1, length), axis=1, reverse=True)
            end, real = jnp.minimum(end, length), real & (segment_ids >= 0)
        padded = kv_lens is not None or (segment_ids is not None and segment_ids.dtype != jnp.uint32)
        end, limit = jnp.where(real, end, 0), None if causal else limit
        packed, whole = segment_ids is not None, segment_ids is None and kv_lens is None
        return Spans(start, end, length - queries, queries, padded, causal, window, limit, packed, whole)

    def in_numpy(self) -> "Spans":
        """Of `whole` spans, one row that stands for all. Its ranges are constants."""
        keys = self.start.shape[1]
        row: Any = lambda size, value: np.full((1, size), value, np.int32)
        return dataclasses.replace(self, start=row(keys, 0), end=row(keys, keys), offset=row(1, keys - self.queries))

    def within_blocks(self, size: int) -> "Spans":
        """Each span cut into blocks. The window hides nothing more, but tells how far back a query can see."""
        start = self._key - (self._key - self.start) % size
        return dataclasses.replace(self, start=start, end=jnp.minimum(self.end, start + size), window=size, whole=False)

    @property
    def _xp(self) -> Any:
        return library_of(self.start)

    @property
    def _key(self) -> jax.Array:
        return self._xp.broadcast_to(self._xp.arange(self.start.shape[1], dtype=jnp.int32), self.start.shape)

    @property
    def position(self) -> jax.Array:
        """`[B, Tq]`."""
        return self.offset + self._xp.arange(self.queries, dtype=jnp.int32)

    @property
    def real_keys(self) -> jax.Array:
        """`[B, T]`: those that are neither padding nor past the limit."""
        return self.end > 0 if self.limit is None else (self.end > 0) & (self._key < self.limit)

    @property
    def real_queries(self) -> jax.Array:
        """`[B, Tq]`: those that are not padding. Without causality, one before the first key is in the first span."""
        real = self._of_queries(self.end) > 0
        return (self.position >= 0) & real if self.causal else real

    def _of_queries(self, x: jax.Array) -> Any:
        position = self.position.clip(0)
        return np.take(x, position[0], 1) if self._xp is np else jnp.take_along_axis(x, position, 1, mode="clip")

    def keys_seen(self) -> Ranges:
        """By each query; `[0, 0)` for one that sees none."""
        xp, low, real = self._xp, self._of_queries(self.start), self.real_queries
        high = self.position + 1 if self.causal else self._of_queries(self.end)
        if self.window is not None:
            low = xp.maximum(low, self.position + 1 - self.window)
        if self.limit is not None:
            high = xp.minimum(high, self.limit)
            real &= low < high
        return Ranges(xp.where(real, low, 0), xp.where(real, high, 0))

    def seen_by(self) -> Ranges:
        """The queries that see each key."""
        xp = self._xp
        low = self._key if self.causal else xp.where(self.start > 0, self.start, xp.minimum(self.offset, 0))
        high = self.end if self.window is None else xp.minimum(self.end, self._key + self.window)
        if self.limit is not None:
            high = xp.where(self._key < self.limit, high, low)
        return Ranges(*((x - self.offset).clip(0, self.queries) for x in (low, high)))

    def reach(self, queries: int) -> int:
        """How many keys a run of `queries` queries can see between them."""
        keys = self.start.shape[1]
        return min(keys, queries + self.window - 1) if self.causal and self.window is not None else keys

    def first_in_reach(self, first_query: jax.Array | int, queries: int) -> jax.Array:
        """`[B]`: where those keys start."""
        reach = self.reach(queries)
        return (self.offset[:, 0] + first_query + queries - reach).clip(0, self.start.shape[1] - reach)


def library_of(x: Any) -> Any:
    """NumPy for its own arrays, which so stay constants while a program is traced."""
    return np if isinstance(x, np.ndarray) else jnp


def take_runs(x: jax.Array, first: jax.Array, length: int) -> jax.Array:
    """`x[b, first[b] : first[b] + length]` for each row `b`."""
    return x if length == x.shape[1] else jax.vmap(lambda row, at: lax.dynamic_slice_in_dim(row, at, length))(x, first)


def pad_tokens(x: jax.Array, multiple: int) -> jax.Array:
    """`x [B, T, ...]` with zeros up to a multiple of tokens."""
    return library_of(x).pad(x, [(0, -size % multiple if axis == 1 else 0) for axis, size in enumerate(x.shape)])
