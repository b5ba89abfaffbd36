"""The product of many rows with dense weights, `x·Wᵀ`, for kernels whose epilogue saves a pass over it.

A block stays on its SM and makes one tile of 128 rows by 256 sums after another, which is as much as its registers
hold. Several weights share the 256 equally.

1. The producer warpgroup copies 64 columns of x and of the weights to each stage. What overhangs them arrives as zeros.
2. Each of two consumers multiplies 64 of the rows, with both operands in shared memory.
3. Its epilogue writes 64 × 64 tiles by TMA, each beside the work on the next, while the producer refills the stages.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from jaxkern._gpu import fragments, launch, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Pending, Tile
from jaxkern._weights.projection import Projection

CONSUMERS, SUMS, STAGES = 2, 256, 4
ROWS = CONSUMERS * tiles.SIZE
STAGED = 2  # Tiles on their way out of a consumer.
BAND = 16  # Tiles of rows that are worked on together, so that they and the weights' tiles stay in L2.
MIN_WAVES = 8


@dataclasses.dataclass(frozen=True)
class Place:
    """A consumer's 64 rows of a tile, which is the `across`th along the outputs and starts at output `first`."""

    rows: Any
    across: Array
    first: Array
    staged: Ref

    def store(self, target: Ref, n: int, values: Array) -> None:
        """Starts to write the `n`th 64 outputs, less what overhangs `target`. They come in order, in an even number."""
        buffer = self.staged.at[n % STAGED]
        plgpu.wait_smem_to_gmem(STAGED - 1, wait_read_only=True)
        roles.synchronize()
        tiles.store(buffer, values)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, target.at[self.rows, pl.ds(self.first + n * tiles.SIZE, tiles.SIZE)])


type Epilogue = Callable[[Refs, Place], Callable[[list[Array]], None]]
"""Called before a tile's product, to start its loads. What it returns is given the sums, 64 at a time."""


def fits(weight: Any) -> bool:
    """TMA wants rows of whole 16 bytes, in the factors and in the result."""
    return all(size % 8 == 0 for size in weight.shape)


def grid(x: Any, weights: Sequence[Any]) -> tuple[int, int]:
    """The tiles along the rows, and along the outputs."""
    return pl.cdiv(x.shape[0], ROWS), pl.cdiv(weights[0].shape[0], SUMS // len(weights))


def multiply(
    name: str,
    epilogue: Epilogue,
    x: Array,
    weights: Sequence[Array],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    wanted: Array | None = None,
) -> dict[str, Array]:
    """Launches the product. `inputs` and `outputs` are the epilogue's. Where `wanted` is false, it does nothing."""
    down, across = grid(x, weights)
    workers, width = min(down * across, device.sm_count()), SUMS // len(weights)

    def body(refs: Refs, worker: Array) -> None:
        turns = launch.divide(down * across - worker + workers - 1, workers)[0]
        turns = turns if refs.wanted is None else turns * refs.wanted[0]

        def corner(turn: Array) -> tuple[Array, Array]:
            band, rest = launch.divide(worker + turn * workers, BAND * across)
            height = jnp.minimum(down - band * BAND, BAND)
            return (band * BAND + lax.rem(rest, height)) * ROWS, lax.div(rest, height)

        consume = functools.partial(_consume, refs, turns, corner, width, epilogue)
        roles.specialize(CONSUMERS, consume, functools.partial(_produce, refs, turns, corner, width))

    stage = tiles.shared(STAGES, dtype=x.dtype, rows=ROWS), tiles.shared(STAGES, dtype=x.dtype, rows=SUMS)
    flag = None if wanted is None else wanted.astype(jnp.int32)[None]
    return launch.launch(
        name,
        body,
        grid=(workers,),
        inputs={"x": x, "weights": tuple(weights), "wanted": flag, **inputs},
        outputs=outputs,
        scratch={
            "ring": Ring.allocate(stage, STAGES, copies=1 + len(weights), consumers=CONSUMERS),
            "staged": tiles.shared(CONSUMERS, STAGED, dtype=x.dtype),
        },
        warpgroups=CONSUMERS + 1,
    )


def _produce(refs: Refs, turns: Array, corner: Callable, width: int) -> None:
    ring, steps = refs.ring, pl.cdiv(refs.x.shape[1], tiles.SIZE)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        row, across = corner(turn)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage, columns = ring.reserve(turn * steps + step), pl.ds(step * tiles.SIZE, tiles.SIZE)
            (xs, ws), full = ring.at(stage), ring.full.at[stage]
            plgpu.copy_gmem_to_smem(refs.x.at[pl.ds(row, ROWS), columns], xs, full)
            for n, weight in enumerate(refs.weights):
                source = weight.at[pl.ds(across * width, width), columns]
                plgpu.copy_gmem_to_smem(source, ws.at[pl.ds(n * width, width)], full)

    ring.drain(turns * steps)


def _consume(refs: Refs, turns: Array, corner: Callable, width: int, epilogue: Epilogue, consumer: Array) -> None:
    ring, steps = refs.ring, pl.cdiv(refs.x.shape[1], tiles.SIZE)
    own = pl.multiple_of(consumer * tiles.SIZE, tiles.SIZE)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        row, across = corner(turn)
        finish = epilogue(refs, Place(pl.ds(row + own, tiles.SIZE), across, across * width, refs.staged.at[consumer]))

        def one_step(step: Array, sums: Pending) -> Pending:
            xs, ws = ring.at(ring.wait(turn * steps + step))
            sums = wgmma.start((Tile(xs.at[pl.ds(own, tiles.SIZE)]), Tile(ws).T), onto=sums)
            # The product before this one is done with its stage.
            wgmma.wait(later=1)
            pl.when(step > 0)(lambda: ring.release(turn * steps + step - 1))
            return wgmma.carry(sums)[0]

        (sums,) = wgmma.finish(lax.fori_loop(0, steps, one_step, Pending(fragments.zeros(tiles.SIZE, SUMS))))
        ring.release((turn + 1) * steps - 1)
        finish([sums[:, n : n + tiles.SIZE] for n in range(0, SUMS, tiles.SIZE)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def suits_gated(x: Array, projection: Projection) -> bool:
    """Whether it is a plain dense gate/up pair, with tiles enough that the last, partial wave of them costs little."""
    pair = projection.weight, projection.up
    if not all(isinstance(weight, Array) and fits(weight) for weight in pair):
        return False
    is_plain = projection.epilogue is None and projection.dtype == x.dtype
    return is_plain and math.prod(grid(x, pair)) >= MIN_WAVES * device.sm_count()


def gated(x: Array, gate: Any, up: Any) -> Array:
    """`silu(x·gateᵀ) ⊙ (x·upᵀ)`, rounded once."""

    def finish(refs: Refs, place: Place, sums: list[Array]) -> None:
        half = len(sums) // 2
        for n, (g, u) in enumerate(zip(sums[:half], sums[half:], strict=True)):
            root = lax.rsqrt(1 + jnp.exp(-g))  # Of the sigmoid: a division takes a subroutine.
            place.store(refs.y, n, g * root * root * u)

    y = jax.ShapeDtypeStruct((len(x), len(gate)), x.dtype)
    weights = gate.astype(x.dtype), up.astype(x.dtype)
    return multiply("gated_product", lambda *at: functools.partial(finish, *at), x, weights, {}, {"y": y})["y"]
