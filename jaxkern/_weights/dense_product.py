"""The product of many rows with dense weights, `x·Wᵀ`, for kernels whose epilogue saves a pass over it.

A block stays on its SM and makes one tile of 128 rows by 256 sums after another, which is as much as its registers
hold. Several weights share the 256 equally.

1. The producer warpgroup copies 64 columns of x and of the weights to each stage. What overhangs them arrives as zeros.
2. Each of two consumers multiplies 64 of the rows, with both operands in shared memory.
3. Its epilogue writes 64 × 64 tiles by TMA, each beside the work on the next, while the producer refills the stages.

Where the tiles of rows pair up, two blocks take a pair as a cluster. Each reads half of the weights' tile for both,
which saves a third of the reads from L2.

An epilogue may read one or two arrays of the result's shape. Their tiles follow the weights' through the same stages,
two at a time.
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
MIN_FILL = 0.95
PAIR = 2  # Blocks in a cluster.


@dataclasses.dataclass(frozen=True)
class Place:
    """A consumer's 64 rows of a tile, which is the `across`th along the outputs and starts at output `first`."""

    rows: Any
    across: Array
    first: Array
    load: Callable[[int], list[Array]]  # The `n`th two tiles `beside`: one of each array, or neighbours in a lone one.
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


def grid(rows: int, weights: Sequence[Any]) -> tuple[int, int]:
    """The tiles along the rows, and along the outputs."""
    return pl.cdiv(rows, ROWS), pl.cdiv(weights[0].shape[0], SUMS // len(weights))


def multiply(
    name: str,
    epilogue: Epilogue,
    x: Array,
    weights: Sequence[Array],
    inputs: dict[str, Any],
    outputs: dict[str, Any],
    *,
    wanted: Array | None = None,
    beside: Sequence[Array] = (),
) -> dict[str, Array]:
    """Launches the product. `inputs` and `outputs` are the epilogue's. Where `wanted` is false, it does nothing.

    `beside` goes with a single weight, since a stage always takes the same number of copies. The epilogue has to load
    all its tiles once, in order.
    """
    down, across = grid(len(x), weights)
    cluster = math.gcd(down, PAIR)
    down, band_height = down // cluster, BAND // cluster
    workers, width = min(down * across, device.sm_count() // cluster), SUMS // len(weights)

    def body(refs: Refs, worker: Array) -> None:
        turns = launch.divide(down * across - worker + workers - 1, workers)[0]
        turns = turns if refs.wanted is None else turns * refs.wanted[0]

        def corner(turn: Array) -> tuple[Array, Array]:
            band, rest = launch.divide(worker + turn * workers, band_height * across)
            height = jnp.minimum(down - band * band_height, band_height)
            member = lax.axis_index(launch.CLUSTER) if cluster > 1 else 0
            return ((band * band_height + lax.rem(rest, height)) * cluster + member) * ROWS, lax.div(rest, height)

        consume = functools.partial(_consume, refs, turns, corner, width, epilogue)
        roles.specialize(CONSUMERS, consume, functools.partial(_produce, refs, turns, corner, width, cluster))

    stage = tiles.shared(STAGES, dtype=x.dtype, rows=ROWS), tiles.shared(STAGES, dtype=x.dtype, rows=SUMS)
    ring = Ring.allocate(stage, STAGES, copies=1 + len(weights), consumers=CONSUMERS)
    flag = None if wanted is None else wanted.astype(jnp.int32)[None]
    return launch.launch(
        name,
        body,
        grid=(workers,),
        inputs={"x": x, "weights": tuple(weights), "wanted": flag, "beside": tuple(beside) or None, **inputs},
        outputs=outputs,
        scratch={
            "ring": ring.in_cluster() if cluster > 1 else ring,
            "staged": tiles.shared(CONSUMERS, STAGED, dtype=x.dtype),
        },
        warpgroups=CONSUMERS + 1,
        cluster=cluster,
    )


def _steps(refs: Refs) -> tuple[int, int]:
    """The stages that a tile's product takes, and that the tile takes in all."""
    steps = pl.cdiv(refs.x.shape[1], tiles.SIZE)
    return steps, steps + len(refs.beside or ()) * PARTS // 2


def _produce(refs: Refs, turns: Array, corner: Callable, width: int, cluster: int) -> None:
    ring, (steps, items) = refs.ring, _steps(refs)
    copy_for_all = functools.partial(plgpu.copy_gmem_to_smem, collective_axes=launch.CLUSTER if cluster > 1 else None)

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
                copy_for_all(weight.at[outputs, columns], ws.at[pl.ds(n * width, width)], full)

        if refs.beside is not None:

            @pl.loop(0, items - steps)
            def _(item: Array) -> None:
                stage, each = ring.reserve(turn * items + steps + item), 2 // len(refs.beside)
                for n, (array, i) in enumerate(itertools.product(refs.beside, range(each))):
                    part = item * each + i
                    source = array.at[rows, pl.ds(across * width + part * tiles.SIZE, tiles.SIZE)]
                    plgpu.copy_gmem_to_smem(source, ring.at(stage)[1].at[pl.ds(n * ROWS, ROWS)], ring.full.at[stage])

    ring.drain(turns * items)


def _consume(refs: Refs, turns: Array, corner: Callable, width: int, epilogue: Epilogue, consumer: Array) -> None:
    ring, (steps, items) = refs.ring, _steps(refs)
    own = lambda first: pl.ds(pl.multiple_of(first + consumer * tiles.SIZE, tiles.SIZE), tiles.SIZE)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        (row, across), first = corner(turn), turn * items

        def load(item: int) -> list[Array]:
            _, both = ring.at(ring.wait(first + steps + item))
            values = [tiles.load(both.at[own(n * ROWS)]) for n in range(2)]
            plgpu.commit_smem()
            ring.release(first + steps + item)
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
    return is_plain and math.prod(grid(x.shape[0], pair)) >= MIN_WAVES * device.sm_count()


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


def suits_added(rows: int, weight: Any) -> bool:
    """Whether it is a dense weight whose tiles fill their waves. The epilogue saves only a twentieth of the time."""
    if not (isinstance(weight, Array) and fits(weight)):
        return False
    sms = device.sm_count()
    waves = pl.cdiv(math.prod(grid(rows, [weight])), sms)
    return rows * len(weight) > MIN_FILL * waves * sms * ROWS * SUMS


def added(x: Array, weight: Any, hidden: Array, live: Array | None = None) -> Array:
    """`hidden + x·weightᵀ`, rounded once, and zero where `live [rows, 1]` is. `hidden` has the dtype of `x`."""

    def epilogue(refs: Refs, place: Place) -> Callable[[list[Array]], None]:
        own = None if refs.live is None else tiles.row_vector(refs.live.at[place.rows])

        def finish(sums: list[Array]) -> None:
            for n, before in enumerate(tile for item in range(PARTS // 2) for tile in place.load(item)):
                total = before + sums[n]
                place.store(refs.y, n, total if own is None else jnp.where(tiles.by_row(own) > 0, total, 0))

        return finish

    inputs = {"live": None if live is None else jnp.pad(live[:, 0], (0, -len(x) % ROWS))}
    outputs = {"y": jax.ShapeDtypeStruct(hidden.shape, x.dtype)}
    return multiply("added_product", epilogue, x, [weight.astype(x.dtype)], inputs, outputs, beside=[hidden])["y"]
