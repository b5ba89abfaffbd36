"""The product of many rows with a packed weight, `yᵀ = W·xᵀ`. The tensor cores set the time.

A block stays on its SM and makes one tile of y after another:

1. The producer warpgroup copies x, 64 columns at a time, and the weight's codes, 256 at a time, to shared memory.
2. Each consumer warpgroup owns 64 rows of the weight. It unpacks 64 columns of them in registers, as the few-row
   kernel does, and hands them to wgmma as its left operand. It unpacks the next 64 while that runs.
3. The float32 sums are a tile of yᵀ, and are transposed on their way out.

The weight is the narrow side of a tile because it is unpacked again for every tile of rows: with 256 rows, that hides
behind the products. Scales are few, and each thread reads its own from global memory a block ahead.

Where the tiles are too few for the SMs, K is split. Each block then has one part of one tile, and XLA adds the parts.
Several weights can also share a launch, in which each has blocks of its own.
"""

import dataclasses
import functools
import itertools
import math
import types
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxkern._common import device
from jaxkern._gpu import fragments, lanes, launch, roles, smem
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma, windows
from jaxkern._gpu.sm90.wgmma import Pending, Tile, Words
from jaxkern._weights.formats.base import Cursor
from jaxkern._weights.formats.layout import BLOCK, TILE
from jaxkern._weights.mosaic.route import Tiling
from jaxkern._weights.weight import QuantizedWeight

_PARTS = BLOCK // tiles.SIZE  # Tiles of x for each block of codes.
_DEPTH = 2  # Blocks in flight, room permitting. More only delay the first.
_BAND = 4  # Tiles of rows that are worked on together, so that they and the weight's tiles stay in L2.
_BARRIER_BYTES = 2048


@dataclasses.dataclass(frozen=True)
class _Work:
    """Which tiles of y each block, or worker, makes."""

    tiling: Tiling
    weight: QuantizedWeight
    grid: tuple[int, int]
    split: jax.Array | None = None  # In a kernel that splits K: the block's part.

    @property
    def workers(self) -> int:
        return min(math.prod(self.grid), device.sm_count())

    @property
    def blocks(self) -> int:
        return pl.cdiv(self.weight.shape[1], BLOCK) // self.tiling.splits

    def block(self, n: jax.Array | int) -> jax.Array | int:
        """The `n`th block of columns in the part."""
        return n if self.split is None else self.split * self.blocks + n

    def turns(self, worker: jax.Array) -> jax.Array:
        return launch.divide(math.prod(self.grid) - worker + self.workers - 1, self.workers)[0]

    def corner(self, worker: jax.Array, turn: jax.Array | int) -> tuple[jax.Array, jax.Array]:
        """The first row and the first output of a worker's tile. A turn too many gives the last tile of all."""
        down, across = self.grid
        band, rest = launch.divide(jnp.minimum(worker + turn * self.workers, down * across - 1), _BAND * across)
        height = jnp.minimum(down - band * _BAND, _BAND)
        return (band * _BAND + lax.rem(rest, height)) * self.tiling.rows, lax.div(rest, height) * self.tiling.outputs


def multiply(x: jax.Array, weights: Sequence[QuantizedWeight], dtype: DTypeLike, tiling: Tiling) -> list[jax.Array]:
    """Each `x @ weight.T`, in the dtype of `x [M, K]` or in float32. The weights' codes are equally wide."""
    works = [_Work(tiling, weight, tiling.grid(len(x), weight.shape[0])) for weight in weights]
    starts, bits = [0, *itertools.accumulate(work.workers for work in works)], weights[0].codec.bits
    staged = (tiling.consumers, tiling.rows // tiles.SIZE) if dtype == x.dtype and tiling.splits == 1 else None
    room = launch.SHARED_BYTES - _BARRIER_BYTES - (math.prod(staged) * tiles.BYTES if staged else 0)
    x_bytes, code_bytes = tiling.rows * tiles.SIZE * x.dtype.itemsize, tiling.outputs * BLOCK * bits // 8
    code_stages = min(room // (_PARTS * x_bytes + code_bytes), _DEPTH)
    x_stages = min((room - code_stages * code_bytes) // x_bytes, _DEPTH * _PARTS)
    x_tiles = tiles.shared(x_stages, dtype=x.dtype, rows=tiling.rows)
    codes = smem.word_matrices(code_stages, tiling.outputs // TILE, bits)

    def body(refs: launch.Refs, split: jax.Array, worker: jax.Array) -> None:
        def for_own_weight(role: Any, *args: jax.Array) -> None:
            for n, (work, start) in enumerate(zip(works, starts, strict=False)):
                own = types.SimpleNamespace(**vars(refs), arrays=refs.weights[n], y=getattr(refs, f"y{n}"))
                work = dataclasses.replace(work, split=split if parts else None)
                run = functools.partial(role, work, own, worker - start, *args)
                pl.when(len(works) == 1 or (worker >= start) & (worker < starts[n + 1]))(run)

        consume, produce = (functools.partial(for_own_weight, role) for role in (_consume, _produce))
        roles.specialize(tiling.consumers, consume, produce)

    parts = (tiling.splits,) * (tiling.splits > 1)
    ys = launch.launch(
        "many_row_product",
        body,
        grid=(tiling.splits, starts[-1]),
        inputs={"x": x, "weights": [weight.arrays for weight in weights]},
        outputs={
            f"y{n}": jax.ShapeDtypeStruct((*parts, len(x), weight.shape[0]), jnp.float32 if parts else dtype)
            for n, weight in enumerate(weights)
        },
        scratch={
            "x_ring": Ring.allocate(x_tiles, x_stages, copies=1, consumers=tiling.consumers),
            "code_ring": Ring.allocate(codes, code_stages, copies=1, consumers=tiling.consumers),
            "staged": tiles.shared(*staged, dtype=dtype) if staged else None,
        },
        warpgroups=tiling.consumers + 1,
    )
    return [functools.reduce(jnp.add, jnp.unstack(y)).astype(dtype) if parts else y for y in ys.values()]


def _produce(work: _Work, refs: launch.Refs, worker: jax.Array) -> None:
    """What lies past the end of x or of the codes arrives as zeros."""
    tiling, bits, turns = work.tiling, work.weight.codec.bits, work.turns(worker)

    @pl.loop(0, turns)
    def _(turn: jax.Array) -> None:
        row, output = work.corner(worker, turn)
        weight_tiles = pl.ds(launch.divide(output, TILE)[0], tiling.outputs // TILE)

        @pl.loop(0, work.blocks)
        def _(block: jax.Array) -> None:
            item, block = turn * work.blocks + block, jnp.int32(work.block(block))
            refs.code_ring.fill(item, refs.arrays[0].at[weight_tiles, pl.ds(block * bits, bits)])
            for part in range(_PARTS):
                columns = pl.ds(block * BLOCK + part * tiles.SIZE, tiles.SIZE)
                refs.x_ring.fill(item * _PARTS + part, refs.x.at[pl.ds(row, tiling.rows), columns])

    refs.code_ring.drain(turns * work.blocks)
    refs.x_ring.drain(turns * work.blocks * _PARTS)


def _consume(work: _Work, refs: launch.Refs, worker: jax.Array, consumer: jax.Array) -> None:
    codec, columns = work.weight.codec, work.weight.shape[1]
    x_ring, code_ring = refs.x_ring, refs.code_ring

    def fetch_scales(output: jax.Array, block: jax.Array | int) -> Any:
        warp, lane = lanes.warp_and_lane()
        # Tiles past the end repeat the last one's scales, and their results are dropped.
        tile = launch.divide(output, TILE)[0] + consumer * lanes.WARPS + warp
        tile = jnp.minimum(tile, refs.arrays[0].shape[0] - 1)
        at = Cursor(tile, lanes.full(work.block(block), jnp.int32), lane, columns, columns % BLOCK > 0, for_wgmma=True)
        return codec.fetch_scales(refs.arrays, at)

    def one_tile(turn: jax.Array, scales: Any) -> Any:
        row, output = work.corner(worker, turn)
        _, next_output = work.corner(worker, turn + 1)

        def one_block(block: jax.Array, carry: tuple[Any, Pending]) -> tuple[Any, Pending]:
            scales, sums = carry
            item, last = turn * work.blocks + block, block == work.blocks - 1
            codes = code_ring.buffers.at[code_ring.wait(item), pl.ds(consumer * lanes.WARPS, lanes.WARPS)]
            unpacked = codec.unpack((smem.load_word_matrices(codes), scales), refs.x.dtype)
            for part in range(_PARTS):
                weights = Words(list(itertools.islice(unpacked, 2)))
                sums = wgmma.start((weights, Tile(x_ring.at(x_ring.wait(item * _PARTS + part))).T), onto=sums)
                if part == 0:
                    plgpu.commit_smem()
                    code_ring.release(item)
                    scales = fetch_scales(jnp.where(last, next_output, output), jnp.where(last, 0, block + 1))
                # The product before this one is done with its tile of x.
                wgmma.wait(later=1)
                pl.when(part > 0 or block > 0)(functools.partial(x_ring.release, item * _PARTS + part - 1))
            return scales, sums

        zeros = Pending(fragments.zeros(tiles.SIZE, work.tiling.rows))
        scales, sums = lax.fori_loop(0, work.blocks, one_block, (scales, zeros))
        (sums,) = wgmma.finish(sums)
        x_ring.release((turn + 1) * work.blocks * _PARTS - 1)
        y = refs.y if work.split is None else refs.y.at[work.split]
        _store(y, refs.staged, consumer, sums, row, output + consumer * tiles.SIZE)
        return scales

    lax.fori_loop(0, work.turns(worker), one_tile, fetch_scales(work.corner(worker, 0)[1], 0))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _store(y: Ref, staging: Ref, consumer: jax.Array, sums: jax.Array, row: jax.Array, output: jax.Array) -> None:
    """Writes the transpose of `sums` at `(row, output)` of y, less what overhangs it."""
    pieces = [(row + n, sums[:, n : n + tiles.SIZE]) for n in range(0, sums.shape[1], tiles.SIZE)]
    if staging is None:  # Eight threads hold 32 adjacent bytes of float32, a whole sector.
        for first, piece in pieces:
            windows.store(y, windows.Tile(transposed=True), first, output, piece)
        return
    staged = staging.at[consumer]
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    roles.synchronize()
    for n, (_, piece) in enumerate(pieces):
        tiles.store(staged.at[n], piece, transposed=True)
    plgpu.commit_smem()
    for n, (first, _) in enumerate(pieces):
        plgpu.copy_smem_to_gmem(staged.at[n], y.at[pl.ds(first, tiles.SIZE), pl.ds(output, tiles.SIZE)])
