"""One side, K or V, of a quantised cache: where its bytes lie, and how XLA writes and reads them.

A page is cut into blocks of 8 tokens. Each KV head has a run of bytes in a block, which holds its first plane for all
8 tokens, then its second, and so on. A warp therefore reads whole sectors even of a plane with 4 bytes a token.
"""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common import checks, pytrees
from jaxkern._paged.formats import QUANTIZED, Format
from jaxkern._paged.formats.rotation import rotate

BLOCK = 8  # Tokens. A page size that is no multiple of it has blocks of their greatest common divisor.


@pytrees.register
@dataclasses.dataclass(frozen=True)
class PackedPages:
    """Quantised pages.

    Attributes:
        data: uint8 `[num_pages, blocks, num_kv_heads, bytes]`.
        scale: float32 `[1, 1, num_kv_heads, 1]`, which multiplies every value; `None` in a format that has none.
    """

    data: jax.Array
    scale: jax.Array | None
    format_name: str = dataclasses.field(metadata={"static": True})
    page_size: int = dataclasses.field(metadata={"static": True})
    head_dim: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def data_shape(format: Format, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For values of `shape`, `[num_pages, page_size, num_kv_heads, head_dim]`."""
        pages, page_size, heads, dim = shape
        block = math.gcd(page_size, BLOCK)
        return pages, page_size // block, heads, block * sum(format.plane_bytes(dim))

    @property
    def format(self) -> Format:
        return QUANTIZED[self.format_name]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the values."""
        return *self.data.shape[:-3], self.page_size, self.data.shape[-2], self.head_dim

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Where each plane starts in a head's run, and its bytes a token."""
        sizes, block = self.format.plane_bytes(self.head_dim), math.gcd(self.page_size, BLOCK)
        return [(block * (end - size), size) for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]

    def checked(self, name: str) -> "PackedPages":
        """Itself, unless a `jax.tree.map` has changed its leaves in a way that the format cannot mean."""
        shapes = checks.Shapes()
        shapes.match(name, self.data.shape, " ".join(map(str, self.data_shape(self.format, self.shape))))
        if self.data.dtype != jnp.uint8:
            raise TypeError(f"{name} has dtype {self.data.dtype}; in {self.format_name} it should be uint8")
        if self.scale is not None:
            shapes.floats(f"the scale of {name}", self.scale, f"1 1 {self.shape[2]} 1", ("float32",))
        return self

    def _corners(
        self, page: jax.Array, offset: jax.Array, start: int, size: int, head: jax.Array | None = None
    ) -> jax.Array:
        """Where tokens' bytes of one plane start. With an index for every axis, XLA transposes no pool."""
        block, token = divmod(offset, math.gcd(self.page_size, BLOCK))
        head = jnp.zeros_like(page) if head is None else head
        return jnp.stack(jnp.broadcast_arrays(page, block, head, start + token * size), axis=-1)

    def write(self, values: jax.Array, wanted: jax.Array, page: jax.Array, offset: jax.Array) -> jax.Array:
        """`data` with `values [..., Hkv, D]` stored where `wanted`."""
        x = values if values.dtype.itemsize <= 4 else values.astype(jnp.float32)
        x = rotate(x) if self.format.rotated else x.astype(jnp.float32)
        if self.scale is not None:
            x /= jnp.broadcast_to(self.scale[0, 0], x.shape)
        page = jnp.where(wanted, page, -1 - jnp.arange(page.size, dtype=jnp.int32).reshape(page.shape))
        numbers = lax.ScatterDimensionNumbers((page.ndim, page.ndim + 1), (0, 1), (0, 1, 2, 3))
        data = self.data
        for plane, update in zip(self.planes, self.format.to_planes(x), strict=True):
            corners = self._corners(page, offset, *plane)
            data = lax.scatter(data, corners, update, numbers, unique_indices=True, mode="drop")
        return data

    def read(self, page: jax.Array, offset: jax.Array, head: jax.Array | None = None) -> jax.Array:
        """Float32 `[..., Hkv, D]` in the format's own basis, or `[..., 1, D]` of `head`. Zeros outside the pool."""
        rank, heads = len(jnp.broadcast_shapes(page.shape, offset.shape)), self.shape[2] if head is None else 1
        numbers = lax.GatherDimensionNumbers((rank, rank + 1), (0, 1), (0, 1, 2, 3))
        planes = [
            lax.gather(
                self.data, self._corners(page, offset, start, size, head), numbers, (1, 1, heads, size),
                mode="fill", fill_value=0,
            )
            for start, size in self.planes
        ]  # fmt: skip
        x = self.format.from_planes(*planes)
        if self.scale is None:
            return x
        return x * jnp.broadcast_to(self.scale[0, 0] if head is None else self.scale[0, 0][head[..., None]], x.shape)


type Pages = jax.Array | PackedPages


def is_packed(pages: Pages) -> bool:
    return isinstance(pages, PackedPages)


def is_rotated(pages: object) -> bool:
    return isinstance(pages, PackedPages) and pages.format.rotated
