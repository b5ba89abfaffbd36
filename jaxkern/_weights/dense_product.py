"""The product of many rows with dense weights, `x·Wᵀ`, for kernels whose epilogue saves a pass over it.

A block stays on its SM and makes one tile of 128 rows by 256 sums after another, which is as much as its registers
hold. Several weights share the 256 equally.

1. The producer warpgroup copies 64 columns of x and of the weights to each stage. What overhangs them arrives as zeros.
2. Each of two consumers multiplies 64 of the rows, with both operands in shared memory.
3. Its epilogue writes 64 × 64 tiles by TMA, each beside the work on the next, while the producer refills the stages.

An epilogue may read two arrays of the result's shape. Their tiles follow the weights' through the same stages.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
from jaxkern._weights.projection import Projection, sigmoid_without_division

CONSUMERS, SUMS, STAGES = 2, 256, 4
ROWS, PARTS = CONSUMERS * tiles.SIZE, SUMS // tiles.SIZE
STAGED = 2  # Tiles on their way out of a consumer.
BAND = 16  # Tiles of rows that are worked on together, so that they and the weights' tiles stay in L2.
MIN_WAVES = 8


@dataclasses.dataclass(frozen=True)
class Place:
    """A consumer's 64 rows of a tile, which is the `across`th along the outputs and starts at output `first`."""

    rows: Any
    across: Array
    first: Array
    load: Callable[[int], list[Array]]  # The `n`th 64 outputs of the arrays `beside`. Each is taken once, in order.
    buffers: Iterator[Ref]

    def store(self, target: Ref, n: int, values: Array) -> None:
        """Starts to write the `n`th 64 outputs, less what overhangs `target`. A tile has a multiple of `STAGED`."""
        buffer = next(self.buffers)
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
    *,
    wanted: Array | None = None,
    beside: tuple[Array, Array] | None = None,
) -> dict[str, Array]:
    """Launches the product. `inputs` and `outputs` are the epilogue's. Where `wanted` is false, it does nothing.

    `beside` goes with a single weight, since a stage always takes the same number of copies.
    """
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
        inputs={"x": x, "weights": tuple(weights), "wanted": flag, "beside": beside, **inputs},
        outputs=outputs,
        scratch={
            "ring": Ring.allocate(stage, STAGES, copies=1 + len(weights), consumers=CONSUMERS),
            "staged": tiles.shared(CONSUMERS, STAGED, dtype=x.dtype),
        },
        warpgroups=CONSUMERS + 1,
    )


def _steps(refs: Refs) -> tuple[int, int]:
    """The stages that a tile's product takes, and that the tile takes in all."""
    steps = pl.cdiv(refs.x.shape[1], tiles.SIZE)
    return steps, steps + (0 if refs.beside is None else PARTS)


def _produce(refs: Refs, turns: Array, corner: Callable, width: int) -> None:
    ring, (steps, items) = refs.ring, _steps(refs)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        row, across = corner(turn)
        rows, outputs = pl.ds(row, ROWS), pl.ds(across * width, width)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage, columns = ring.reserve(turn * items + step), pl.ds(step * tiles.SIZE, tiles.SIZE)
            (xs, ws), full = ring.at(stage), ring.full.at[stage]
            plgpu.copy_gmem_to_smem(refs.x.at[rows, columns], xs, full)
            for n, weight in enumerate(refs.weights):
                plgpu.copy_gmem_to_smem(weight.at[outputs, columns], ws.at[pl.ds(n * width, width)], full)

        if refs.beside is not None:

            @pl.loop(0, PARTS)
            def _(part: Array) -> None:
                stage = ring.reserve(turn * items + steps + part)
                for n, array in enumerate(refs.beside):
                    source = array.at[rows, pl.ds(across * width + part * tiles.SIZE, tiles.SIZE)]
                    plgpu.copy_gmem_to_smem(source, ring.at(stage)[1].at[pl.ds(n * ROWS, ROWS)], ring.full.at[stage])

    ring.drain(turns * items)


def _consume(refs: Refs, turns: Array, corner: Callable, width: int, epilogue: Epilogue, consumer: Array) -> None:
    ring, (steps, items) = refs.ring, _steps(refs)
    own = lambda first: pl.ds(pl.multiple_of(first + consumer * tiles.SIZE, tiles.SIZE), tiles.SIZE)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        (row, across), first = corner(turn), turn * items

        def load(part: int) -> list[Array]:
            _, both = ring.at(ring.wait(first + steps + part))
            values = [tiles.load(both.at[own(n * ROWS)]) for n in range(2)]
            plgpu.commit_smem()
            ring.release(first + steps + part)
            return [tiles.widen(x) for x in values]

        def one_step(step: Array, sums: Pending) -> Pending:
            xs, ws = ring.at(ring.wait(first + step))
            sums = wgmma.start((Tile(xs.at[own(0)]), Tile(ws).T), onto=sums)
            # The product before this one is done with its stage.
            wgmma.wait(later=1)
            pl.when(step > 0)(lambda: ring.release(first + step - 1))
            return wgmma.carry(sums)[0]

        buffers = (refs.staged.at[consumer, n] for n in itertools.cycle(range(STAGED)))
        finish = epilogue(refs, Place(own(row), across, across * width, load, buffers))
        (sums,) = wgmma.finish(lax.fori_loop(0, steps, one_step, Pending(fragments.zeros(tiles.SIZE, SUMS))))
        ring.release(first + steps - 1)
        finish([sums[:, n : n + tiles.SIZE] for n in range(0, SUMS, tiles.SIZE)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def suits_gated(x: Array | jax.ShapeDtypeStruct, projection: Projection) -> bool:
    """Whether it is a plain dense gate/up pair, with tiles enough that the last, partial wave of them costs little."""
    pair = projection.weight, projection.up
    if not all(isinstance(weight, Array) and fits(weight) for weight in pair):
        return False
    is_plain = projection.epilogue is None and projection.dtype == x.dtype
    return is_plain and math.prod(grid(x, pair)) >= MIN_WAVES * device.sm_count()


def gated(x: Array, gate: Any, up: Any, *, keep: bool = False) -> list[Array]:
    """`silu(x·gateᵀ) ⊙ (x·upᵀ)`, rounded once. With `keep`, the two products follow it."""

    def finish(refs: Refs, place: Place, sums: list[Array]) -> None:
        for n, (g, u) in enumerate(zip(sums[: PARTS // 2], sums[PARTS // 2 :], strict=True)):
            if keep:
                place.store(refs.gate, n, g)
                place.store(refs.up, n, u)
            place.store(refs.y, n, g * sigmoid_without_division(g) * u)

    outputs = dict.fromkeys(["y", "gate", "up"] if keep else ["y"], jax.ShapeDtypeStruct((len(x), len(gate)), x.dtype))
    weights, epilogue = (gate.astype(x.dtype), up.astype(x.dtype)), lambda *at: functools.partial(finish, *at)
    return list(multiply("gated_product", epilogue, x, weights, {}, outputs).values())
