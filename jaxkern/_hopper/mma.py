"""Asynchronous products of 64 × 64 tiles on the tensor cores, as values.

Pallas's accumulators are scoped references that must be zeroed first, which makes chains of overlapping products
awkward and costs instructions. Here a product is started, other work goes on, and `finish` gives its value.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._hopper import ptx, tiles
from jaxkern._hopper.ptx import Fragments, Ref

_ACCUMULATORS = 32  # float32 registers per thread for one tile.


@dataclasses.dataclass(frozen=True)
class Shared:
    """A tile in shared memory as an operand."""

    ref: Ref
    transposed: bool = False

    @property
    def T(self) -> "Shared":
        return Shared(self.ref, not self.transposed)


@dataclasses.dataclass(frozen=True)
class Pending:
    """A product that may still be running."""

    registers: jax.Array
    ticket: int


type Term = tuple[jax.Array | Shared, Shared]


class Queue:
    """The products of one stretch of straight-line code. They complete in the order in which they start."""

    def __init__(self) -> None:
        self._started = 0

    def start(self, *terms: Term, onto: jax.Array | None = None) -> Pending:
        """Starts `onto + sum(a @ b for a, b in terms)`. An `a` in registers is rounded to `b`'s dtype."""
        self._started += 1
        rounded = [(a if isinstance(a, Shared) else a.astype(b.ref.dtype), b) for a, b in terms]
        return Pending(issue(rounded, onto), self._started)

    def finish(self, *products: Pending) -> list[jax.Array]:
        """Waits for these products, but for none that started later."""
        later = self._started - max(product.ticket for product in products)
        return wait([product.registers for product in products], later)


def product(*terms: Term, onto: jax.Array | None = None) -> jax.Array:
    """`onto + sum(a @ b for a, b in terms)`, waited for at once."""
    queue = Queue()
    return queue.finish(queue.start(*terms, onto=onto))[0]


def _instructions(terms: Sequence[Term], accumulate: bool, first_operand: int) -> str:
    """Four wgmma for each term, whose operands are A's 16 registers or its address, and then B's address."""
    dtype = "bf16" if terms[0][1].ref.dtype == jnp.bfloat16 else "f16"
    lines, operand = [], first_operand

    def describe(name: str, address: int, step: int, along_rows: bool) -> None:
        # Low word: address / 16. High word: 1024 bytes between groups of 8 rows, and the 128-byte swizzle.
        offset = (64 << 16) + step * (128 if along_rows else 2)
        lines.append(f"add.u32 low, ${address}, {offset}; mov.b64 {name}, {{low, 0x40000040}};")

    for a, b in terms:
        b_operand = operand + (1 if isinstance(a, Shared) else 16)
        for step in range(4):
            describe("b", b_operand, step, along_rows=not b.transposed)
            if isinstance(a, Shared):
                describe("a", operand, step, along_rows=a.transposed)
                left, flags = "a", f"{int(a.transposed)}, {int(not b.transposed)}"
            else:
                left, flags = ptx.operands(operand + 4 * step, 4), f"{int(not b.transposed)}"
            lines.append(
                f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{dtype}.{dtype} "
                f"{ptx.operands(0, _ACCUMULATORS)}, {left}, b, {int(accumulate)}, 1, 1, {flags};"
            )
            accumulate = True
        operand = b_operand + 1
    body = "\n".join(lines)
    return f"{{ .reg .b32 low; .reg .b64 a, b;\nwgmma.fence.sync.aligned;\n{body}\nwgmma.commit_group.sync.aligned; }}"


def issue(terms: Sequence[Term], onto: jax.Array | None) -> jax.Array:
    """Starts one group of wgmma. The result must pass through `wait` before anything reads it."""
    result = tiles.in_registers(jnp.float32)
    in_place = 0 if onto is None else _ACCUMULATORS
    text = _instructions(terms, onto is not None, _ACCUMULATORS + in_place)
    values = ([] if onto is None else [onto]) + [x for term in terms for x in term]
    in_memory = [isinstance(x, Shared) for x in values]

    def body(*args: Any) -> Fragments:
        inputs = []
        for arg, shared in zip(args, in_memory, strict=True):
            inputs += [ptx.raw((ptx.shared_address(arg) & 0x3FFFF) >> 4)] if shared else ptx.words(arg)
        return ptx.from_words(ptx.asm(text, inputs, [ptx.f32()] * _ACCUMULATORS, in_place=in_place), result)

    typed = [(x.ref, ptx.read_only(tiles.SWIZZLE)) if isinstance(x, Shared) else (x, tiles.LAYOUT) for x in values]
    return ptx.inline(body, *typed, returns=result)


def wait(accumulators: Sequence[jax.Array], later: int) -> list[jax.Array]:
    """Waits until at most `later` groups run. Passing the accumulators through keeps their readers below the wait."""
    result = tiles.in_registers(jnp.float32)

    def body(*arrays: Fragments) -> list[Fragments]:
        ptx.asm(f"wgmma.wait_group.sync.aligned {later};", [])
        kinds = [ptx.f32()] * _ACCUMULATORS
        return [ptx.from_words(ptx.asm("", ptx.words(x), kinds, in_place=_ACCUMULATORS), result) for x in arrays]

    return ptx.inline(body, *((x, tiles.LAYOUT) for x in accumulators), returns=[result] * len(accumulators))
