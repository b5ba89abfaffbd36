"""Shared memory: its swizzled layouts, and accesses to it by the threads of `lanes`.

A scratch here is a vector of words. A place in it is a per-thread and a constant count of bytes, which add up to an
address: the first includes `address(scratch)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxkern._gpu import instructions, lanes, ptx, roles
from jaxkern._gpu.ptx import Ref

type Place = tuple[jax.Array, int]

# Rows of 128 bytes, whose 16-byte pieces are in the order `piece ^ (row % 8)`.
SWIZZLE = plgpu.SwizzleTransform(128)  # type: ignore[abstract]
TILED = (plgpu.TilingTransform((8, 64)), SWIZZLE)  # type: ignore[abstract]
_WORD_SWIZZLE = plgpu.SwizzleTransform(64)  # type: ignore[abstract]


def tiled(*shape: int, dtype: DTypeLike) -> Any:
    """Scratch for 16-bit matrices of any multiple of 64 columns, which wgmma can read."""
    return plgpu.SMEM(shape, dtype, transforms=TILED)


def tiled_float32(*shape: int) -> Any:
    """The same for float32 matrices of any multiple of 32 columns, which warps access without bank conflicts."""
    return plgpu.SMEM(shape, jnp.float32, transforms=(plgpu.TilingTransform((8, 32)), SWIZZLE))  # type: ignore[abstract]


def address(scratch: Ref) -> jax.Array:
    """Of the scratch's first byte."""
    emit = lambda memory: [[ptx.raw(ptx.shared_address(memory))]]
    return lanes.inline(emit, [], [(jnp.int32, 1)], [(scratch, ptx.writable())])[0]


def load(scratch: Ref, place: Place, nbytes: int, where: jax.Array | None = None) -> jax.Array:
    """Like `lanes.load`. Only the twin needs `scratch`."""
    emit = lambda start, flag: [instructions.load("shared", start[0], place[1], nbytes, flag[0])]
    return lanes.inline(emit, [place[0], where], [(jnp.uint32, max(nbytes // 4, 1))])[0]


def share_words(registers: int) -> int:
    """The size of the scratch for `share`. Its odd pitch keeps a warp's stores in different banks."""
    return lanes.THREADS * (registers | 1)


def share(x: jax.Array, scratch: Ref) -> Callable[[jax.Array, jax.Array, int], jax.Array]:
    """Shows `x` to the whole warpgroup, through a scratch that nothing else may use.

    Returns `read(thread, first, count)`, which gives each thread `x[thread, first : first + count]`.
    """
    pitch, kind = scratch.shape[0] // lanes.THREADS, ptx.f32 if x.dtype == jnp.float32 else ptx.i32
    at = lambda word: address(scratch) + word * 4

    def store(start: list, registers: list) -> None:
        for i, register in enumerate(registers):
            instructions.store("shared", start[0], 4 * i, [register])

    def read(thread: jax.Array, first: jax.Array, count: int) -> jax.Array:
        emit = lambda start: [[instructions.load("shared", start[0], 4 * i, 4, kind=kind())[0] for i in range(count)]]
        return lanes.inline(emit, [at(thread * pitch + first)], [(x.dtype, count)])[0]

    lanes.inline(store, [at(lanes.thread_ids() * pitch), x])
    roles.synchronize()
    return read


def word_matrices(*leading: int) -> Any:
    """Scratch for matrices of 8 × 16 words, which TMA fills and `load_word_matrices` reads."""
    return plgpu.SMEM((*leading, 8, 16), jnp.uint32, transforms=(_WORD_SWIZZLE,))


def load_word_matrices(ref: Ref) -> list[jax.Array]:
    """Warp `w` reads the matrices `ref[w]` of a `[4, n, 8, 16]`. Word `p` of thread `4g + t` is `[g, 4p + t]`."""
    count = ref.shape[1]

    def emit(matrices: Any) -> list:
        warp, lane = ptx.warp_and_lane()
        row, piece = lane & 7, lane >> 3
        first = ptx.shared_address(matrices) + warp * ptx.strides(matrices)[0] + row * 64 + (piece ^ (row >> 1)) * 16
        return [instructions.load_matrices(ptx.raw(first), 512 * n) for n in range(count)]

    return lanes.inline(emit, [], [(jnp.uint32, 4)] * count, [(ref, ptx.read_only(_WORD_SWIZZLE))])
