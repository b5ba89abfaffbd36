"""Tensor-core products of 64 rows and any width, which run while their warpgroup does something else.

    scores = wgmma.start((Shared(q), Shared(k).T))
    out = wgmma.start((p, Shared(v)), onto=out)
    (scores,) = wgmma.finish(scores, later=1)    # `out` is still running

Products finish in the order in which they start, and their operands must stay as they are until then. In
straight-line code, a `Queue` counts `later` for you.

`plgpu.wgmma` is slower here. Its accumulators are references that must be zeroed first, and it builds descriptors in 64
bits, so that the compiler keeps those of a constant operand in registers for a whole loop, which spills. These are
built in 32 bits beside each instruction.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import lanes, ptx, smem
from jaxkern._gpu.fragments import MATRIX, ROWS
from jaxkern._gpu.ptx import Fragments, Ref

_STEP = 16  # One instruction's depth.


@dataclasses.dataclass(frozen=True)
class Shared:
    """An operand in shared memory that is part of an `smem.tiled` matrix."""

    ref: Ref
    transposed: bool = False
    columns: int | None = None  # Of `ref`, if only the first ones count. A multiple of 16.
    transforms: ClassVar[tuple] = smem.TILED  # From JAX 0.12 on, a reference does not tell its own.

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.ref.shape[0], self.columns or self.ref.shape[1])[:: -1 if self.transposed else 1]


class Tile(Shared):
    """One that is from `tiles.shared`."""

    transforms = (smem.SWIZZLE,)


class Words(NamedTuple):
    """A left operand made thread by thread: for each 32 columns, a `top` and a `bottom` of `[128, 4]` words.

    Word `p` of thread `4g + t` in warp `w` holds columns `8p + 2t` and `8p + 2t + 1` of row `16w + g`, or for `bottom`
    of row `16w + g + 8`.
    """

    steps: Sequence[tuple[jax.Array, jax.Array]]


class Pending(NamedTuple):
    """A product's registers. They can go to another `start` at once, and to anything else only through `finish`."""

    registers: Any


type Term = tuple[jax.Array | Shared | Words, Shared]


def _typed(x: jax.Array | Shared | Words) -> list[tuple[Any, Any]]:
    if isinstance(x, Words):
        return [(half, lanes.layout(half.shape)) for step in x.steps for half in step]
    return [(x.ref, ptx.read_only(*x.transforms)) if isinstance(x, Shared) else (x, MATRIX)]


def _registers(x: jax.Array | Shared | Words, lowered: list[Any]) -> list[ptx.Register]:
    """An operand's address in units of 16 bytes, or else its four words for each step."""
    if isinstance(x, Shared):
        return [ptx.raw((ptx.shared_address(lowered[0]) & 0x3FFFF) >> 4)]
    if not isinstance(x, Words):
        return ptx.words(lowered[0])
    halves = [ptx.words(half) for half in lowered]
    return [halves[n + half][p] for n in range(0, len(halves), 2) for p in range(4) for half in range(2)]


def _describe(name: str, operand: int, tile: Any, step: int, *, along_rows: bool) -> str:
    """PTX that sets `name` to the descriptor of the `step`th 16 columns of a tile, or 16 rows."""
    # The units of 16 bytes to the next 8 rows, and to the next 64 columns.
    down, across = (stride // 16 for stride in ptx.strides(tile)[:2]) if tile.type.rank == 4 else (64, 64)
    offset = 2 * step * down + (across << 16) if along_rows else step // 4 * across + step % 4 * 2
    return f"add.u32 low, ${operand}, {offset}; mov.b64 {name}, {{low, {1 << 30 | down}}};"  # Bit 30: the swizzle.


def start(*terms: Term, onto: jax.Array | Pending | None = None) -> Pending:
    """Starts `onto + sum(a @ b for a, b in terms)` in float32. An array `a` is rounded to `b`'s dtype."""
    width, dtype = terms[0][1].shape[1], terms[0][1].ref.dtype
    terms = tuple((a if isinstance(a, Shared | Words) else a.astype(dtype), b) for a, b in terms)
    assert all(isinstance(a, Words) or a.shape == (ROWS, b.shape[0]) for a, b in terms)
    result, count, kind = ptx.array_type((ROWS, width), jnp.float32, MATRIX), width // 2, ptx.type_name(dtype)
    initial = [] if onto is None else [(onto.registers if isinstance(onto, Pending) else onto, MATRIX)]
    multiply = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{kind}.{kind} {ptx.operands(0, count)}"

    def body(*lowered: Any) -> Fragments:
        rest = iter(lowered)
        inputs = ptx.words(next(rest)) if initial else []
        lines, accumulate = ["{ .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"], bool(initial)
        for a, b in terms:
            left, tile, first = [next(rest) for _ in _typed(a)], next(rest), count + len(inputs)
            inputs += _registers(a, left) + _registers(b, [tile])
            for step in range(b.shape[0] // _STEP):
                lines.append(_describe("b", count + len(inputs) - 1, tile, step, along_rows=not b.transposed))
                source, flag = ptx.operands(first + 4 * step, 4), ""
                if isinstance(a, Shared):
                    lines.append(_describe("a", first, left[0], step, along_rows=a.transposed))
                    source, flag = "a", f", {int(a.transposed)}"
                lines.append(f"{multiply}, {source}, b, {int(accumulate)}, 1, 1{flag}, {int(not b.transposed)};")
                accumulate = True
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        return ptx.from_words(ptx.asm(text, inputs, [ptx.f32()] * count, in_place=count * len(initial)), result)

    operands = [typed for term in terms for x in term for typed in _typed(x)]
    return Pending(ptx.inline(body, *initial, *operands, returns=result))


def wait(*products: Pending, later: int = 0) -> None:
    """Waits for all products but the last `later`. The operands of these, which only the twin needs, are then free."""
    plgpu.wgmma_wait(later)


def finish(*products: Pending, later: int = 0) -> list[jax.Array]:
    """`wait`, and the products' values."""
    wait(*products, later=later)
    return [_pinned(x.registers) for x in products]


def _pinned(x: jax.Array) -> jax.Array:
    """Keeps every use of `x` behind this point, as `lax.optimization_barrier` does with four times the IR."""
    result, count = ptx.array_type(x.shape, jnp.float32, MATRIX), x.shape[1] // 2
    body = lambda x: ptx.from_words(ptx.asm("", ptx.words(x), [ptx.f32()] * count, in_place=count), result)
    return ptx.inline(body, (x, MATRIX), returns=result)


def carry(*products: Pending) -> list[Pending]:
    """The products, fit to go on running from one step of a loop to the next. Only the twin has anything to do."""
    return list(products)


def product(*terms: Term, onto: jax.Array | None = None) -> jax.Array:
    """`start`, waited for at once."""
    return finish(start(*terms, onto=onto))[0]


class Queue:
    """The products of one stretch of straight-line code."""

    def __init__(self) -> None:
        self._started: list[Pending] = []

    def start(self, *terms: Term, onto: jax.Array | None = None) -> Pending:
        self._started.append(start(*terms, onto=onto))
        return self._started[-1]

    def finish(self, *products: Pending) -> list[jax.Array]:
        """Waits for these products, but for none that started later."""
        later = next(n for n, x in enumerate(reversed(self._started)) if any(x is own for own in products))
        return finish(*products, later=later)
