"""One chunk of the scan, forward and in reverse, for a warpgroup that holds 64 value channels of the state.

Everything is transposed, so that value channels are wgmma's rows. Each product's result then has the layout that the
next one wants for its left operand, and the chain from state to state never leaves the registers. Products that the
next state does not depend on start so that they fill that chain's gaps.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic.chunks import Gate
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import wgmma
from jaxkern._gpu.sm90.wgmma import Tile

type State = list[jax.Array]  # A float32 tile for each panel of key channels.


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A chunk's operands in shared memory."""

    q: Sequence[Tile]
    k: Sequence[Tile]  # The keys that read the state.
    written: Sequence[Tile]  # Those that write to it. With one gate a head, they are the same.
    solve: Tile
    gates: Ref
    values: Callable[[], jax.Array]  # Loads Vᵀ, or in reverse dOᵀ.
    scores: Callable[[], Tile]  # Waits for P.
    by_channel: bool = False

    def decays(self) -> list[jax.Array]:
        return chunks.decays(self.gates, len(self.k), by_channel=self.by_channel)


def _times(state: State, decays: Sequence[jax.Array]) -> State:
    return [s * decay for s, decay in zip(state, decays, strict=True)]


class Results(Protocol):
    """Where a step's results go."""

    @property
    def wanted(self) -> bool:
        """False when only the last state matters."""

    def state_operands(self, state: State) -> Sequence[jax.Array | Tile]:
        """The state in 16 bits, as left operands."""

    def save_state(self, operands: Sequence[jax.Array | Tile]) -> None: ...
    def save_tokens(self, out: jax.Array, errors: jax.Array | None = None) -> None: ...


type Step = Callable[[Chunk, State, Results], State]


def forward(chunk: Chunk, state: State, results: Results) -> State:
    """Takes Sᵀ across the chunk, and saves Oᵀ and Eᵀ."""
    queue, gates = wgmma.Queue(), chunk.gates
    narrow = results.state_operands(state)
    recalling = queue.start(*((s, k.T) for s, k in zip(narrow, chunk.k, strict=True)))
    if results.wanted:
        querying = queue.start(*((s, q.T) for s, q in zip(narrow, chunk.q, strict=True)))
    results.save_state(narrow)
    values, read = chunk.values(), chunks.across(gates, Gate.READ)
    state = _times(state, chunk.decays())

    (recalled,) = queue.finish(recalling)
    solving = queue.start((values.astype(jnp.float32) - recalled * read, chunk.solve.T))
    if results.wanted:
        out = queue.finish(querying)[0] * chunks.across(gates, Gate.QUERY)
        scores = chunk.scores()
    write = chunks.across(gates, Gate.WRITE)

    (errors,) = queue.finish(solving)
    if results.wanted:
        narrow_errors = errors.astype(values.dtype)
        attending = queue.start((narrow_errors, scores.T), onto=out)
    update = (errors * write).astype(values.dtype)
    updating = [queue.start((update, k), onto=s) for s, k in zip(state, chunk.written, strict=True)]
    if results.wanted:
        results.save_tokens(queue.finish(attending)[0], narrow_errors)
    return queue.finish(*updating)


def reverse(chunk: Chunk, state: State, results: Results) -> State:
    """Takes dSᵀ back across the chunk, and saves dVᵀ.

    dV = solveᵀ·(Pᵀ dO + write ⊙ K dS)        dS ← exp(γlast)·dS + Qᵀ(query ⊙ dO) − Kᵀ(read ⊙ dV)
    """
    queue, gates = wgmma.Queue(), chunk.gates
    narrow = results.state_operands(state)
    recalling = queue.start(*((s, k.T) for s, k in zip(narrow, chunk.written, strict=True)))
    results.save_state(narrow)
    state = _times(state, chunk.decays())
    dout = chunk.values()
    queried = (dout.astype(jnp.float32) * chunks.across(gates, Gate.QUERY)).astype(dout.dtype)

    (recalled,) = queue.finish(recalling)
    attending = queue.start((dout, chunk.scores()), onto=recalled * chunks.across(gates, Gate.WRITE))
    querying = [queue.start((queried, q), onto=s) for s, q in zip(state, chunk.q, strict=True)]
    solving = queue.start((queue.finish(attending)[0], chunk.solve))

    *state, dv = queue.finish(*querying, solving)
    update = (dv * -chunks.across(gates, Gate.READ)).astype(dout.dtype)
    updating = [queue.start((update, k), onto=s) for s, k in zip(state, chunk.k, strict=True)]
    if results.wanted:
        results.save_tokens(dv)
    return queue.finish(*updating)


def reverse_linear(chunk: Chunk, state: State, results: Results) -> State:
    """`reverse` where dO is zero, which leaves no use for q and P."""
    gates, narrow = chunk.gates, results.state_operands(state)
    queue = wgmma.Queue()
    recalling = queue.start(*((s, k.T) for s, k in zip(narrow, chunk.written, strict=True)))
    write = chunks.across(gates, Gate.WRITE)
    state = _times(state, chunk.decays())

    solving = queue.start((queue.finish(recalling)[0] * write, chunk.solve))
    read = chunks.across(gates, Gate.READ)
    update = (queue.finish(solving)[0] * -read).astype(chunk.solve.ref.dtype)
    return queue.finish(*(queue.start((update, k), onto=s) for s, k in zip(state, chunk.k, strict=True)))
