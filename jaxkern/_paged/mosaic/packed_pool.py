"""Reads groups of channels from a pool of any format straight into threads' registers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._gpu import lanes, warps
from jaxkern._gpu.launch import divide
from jaxkern._paged.formats.base import GROUP, Readable
from jaxkern._paged.formats.floats import Plain
from jaxkern._paged.packed import BLOCK, PackedPages, Pages

HEAD_SIZES = 64, 128, 256

type Raw = list[list[jax.Array]]  # For each plane, the loads that hold a thread's groups of one token.


def obstacle(pages: Pages) -> str | None:
    """Why the kernels cannot take a quantised cache with these pages, if they cannot."""
    _, page_size, _, dim = pages.shape
    if dim not in HEAD_SIZES:
        return f"the head size is {dim}, and on a quantised cache the kernels take {', '.join(map(str, HEAD_SIZES))}"
    return f"the page size is {page_size}, and the kernels take multiples of {BLOCK}" if page_size % BLOCK else None


def arrays(pages: Pages) -> tuple[jax.Array, jax.Array | None]:
    """A kernel's inputs: the pool with one row for each block of tokens, and each head's scale."""
    data, scale = (pages.data, pages.scale) if isinstance(pages, PackedPages) else (pages, None)
    blocks = pages.shape[0] * pages.shape[1] // BLOCK
    return data.reshape(blocks, -1), None if scale is None else scale.reshape(-1)


class Reader(NamedTuple):
    """One KV head of a pool, in a kernel. Each thread takes `groups` neighbouring groups of a token."""

    ref: Any
    format: Readable
    groups: int
    offsets: list[jax.Array]  # For each plane, the thread's first element in a block's row.
    pitches: list[int]  # And the elements from one token to the next.
    scale: jax.Array | float
    constants: list[jax.Array]

    @staticmethod
    def of(pages: Pages, refs: tuple, head: jax.Array, token: jax.Array, group: jax.Array, groups: int) -> "Reader":
        """`refs` are those of `arrays(pages)`. A thread starts at `token` of a block, and at `group` of that token."""
        (ref, scales), (heads, dim) = refs, pages.shape[2:]
        if not isinstance(pages, PackedPages):
            offset = (token * heads + head) * dim + group * GROUP
            return Reader(ref, Plain(pages.dtype), groups, [offset], [heads * dim], 1.0, [])
        pitches = [size for _, size in pages.planes]
        offsets = plane_offsets(pages, head, token, group)
        constants = list(map(warps.held, pages.format.constants))
        scale = 1.0 if scales is None else scales[head]
        return Reader(ref, pages.format, groups, offsets, pitches, scale, constants)

    def load(self, block: jax.Array, where: jax.Array | None = None, *, later: int = 0) -> Raw:
        """Starts to load each thread's token of its `block`, or the one `later` tokens on. Zeros where not `where`."""
        raw, itemsize = [], self.ref.dtype.itemsize
        for size, offset, pitch in zip(self.format.planes, self.offsets, self.pitches, strict=True):
            total = size * self.groups
            starts = [later * pitch + i // itemsize for i in range(0, total, 16)]
            raw.append([lanes.load(self.ref, (block, offset, start), min(total, 16), where) for start in starts])
        return raw

    def unpack(self, tokens: Sequence[Raw], groups: Sequence[int]) -> list[jax.Array]:
        """Eight values, one for each pair of a group's channels. They have a column for each token and group."""
        planes = []
        for plane, size in enumerate(self.format.planes):
            words = [[word for load in raw[plane] for word in lanes.columns(load)] for raw in tokens]
            if size < 4 and len(words[0]) == self.groups:  # They were loaded one by one.
                planes.append([lanes.stack([own[group] for own in words for group in groups])])
                continue
            places = [[divmod(group * size + i, 4) for group in groups] for i in range(0, size, 4)]
            picked = [lanes.stack([own[n] >> 8 * byte for own in words for n, byte in place]) for place in places]
            planes.append([x & (1 << 8 * size) - 1 for x in picked] if size < 4 else picked)
        return self.format.unpack(self.constants, *planes)


def plane_offsets(pages: PackedPages, head: jax.Array, token: jax.Array, group: jax.Array) -> list[jax.Array]:
    """Where a group's bytes of each plane start in its block's row."""
    first = head * pages.data.shape[-1]
    return [first + start + token * size + group * (size * GROUP // pages.head_dim) for start, size in pages.planes]


def over_columns(operation: Callable[..., jax.Array], xs: Sequence[jax.Array]) -> jax.Array:
    """Reduces by a tree."""
    return xs[0] if len(xs) == 1 else operation(over_columns(operation, xs[::2]), over_columns(operation, xs[1::2]))


def to_floats(words: jax.Array, dtype: Any) -> jax.Array:
    """Float32 `[128, 2n]` from `[128, n]` words."""
    even, odd = (lanes.columns(lanes.widen(words, half, dtype)) for half in range(2))
    return lanes.stack([x for pair in zip(even, odd, strict=True) for x in pair])


def to_words(x: jax.Array, dtype: Any) -> list[jax.Array]:
    """The inverse of `to_floats`, word by word."""
    channels = lanes.columns(x)
    return lanes.columns(lanes.pack(lanes.stack(channels[::2]), lanes.stack(channels[1::2]), dtype))


def look_up(table_ref: Any, sequence: jax.Array, key: jax.Array, page_size: int, where: jax.Array) -> jax.Array:
    """Starts to load the page of each thread's key, as an unsigned number: a negative one is past any pool."""
    entry = divide(key.astype(jnp.uint32), page_size)[0]
    return lanes.load(table_ref, (lanes.full(sequence, jnp.int32), entry, 0), 4, where)


def block_of(page: jax.Array, key: jax.Array, page_size: int) -> jax.Array:
    return page * (page_size // BLOCK) + divide(divide(key.astype(jnp.uint32), page_size)[1], BLOCK)[0]
