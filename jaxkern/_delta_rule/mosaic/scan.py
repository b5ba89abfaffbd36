"""The kernel that carries the state, or in reverse its gradient, along a piece of a sequence.

One or two warpgroups each keep 64 value channels of Sᵀ in registers for the whole piece, and run `steps`. One more
warpgroup stays ahead of them: it fills a ring of chunks by TMA, zeroes the rows of padding, and computes P, which is
cheaper than reading it from memory.

A summary pass writes no tokens. It finds the affine map that a piece applies to the state: the constant part is the
scan from a zero state, and the linear part is the scan of zero values from an identity state, as extra value channels.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._delta_rule.mosaic import chunks, steps
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Gate, Prepared, States, Tokens
from jaxkern._hopper import launch, masks, mma, tiles, windows
from jaxkern._hopper.launch import Refs
from jaxkern._hopper.mma import Shared
from jaxkern._hopper.ptx import Ref

# log2 of the weight below which a summary leaves out older chunks. float32 rounds at −24.
FORGOTTEN = -30.0
_MOST_STAGES = 4
_WINDOW = windows.TransposedTile()


@dataclasses.dataclass(frozen=True)
class Pass:
    """What one launch does."""

    dims: chunks.Dims
    scale: float
    pieces: int
    holders: int  # Warpgroups in a block that hold state.
    reverse: bool
    summary: bool = False
    keep: bool = False  # Also store each chunk's state, and going forward E, for the gradient kernel.
    shares_rows: bool = False  # The tokens after a sequence's end belong to another.

    @property
    def uses_q(self) -> bool:
        return self.reverse or not self.summary

    @property
    def state_in_shared(self) -> bool:
        """At 256 key channels, registers have no room for a 16-bit copy of the state."""
        return self.dims.key_panels > 2

    @property
    def staging_tiles(self) -> int:
        """For each holder."""
        for_state = self.dims.key_panels if self.keep or self.state_in_shared else 0
        return for_state + self.token_tiles if self.separate_staging else max(for_state, self.token_tiles)

    @property
    def token_tiles(self) -> int:
        return 0 if self.summary else 1 + (self.keep and not self.reverse)

    @property
    def separate_staging(self) -> bool:
        """Whether there is room for states and tokens to leave through tiles of their own."""
        return self.keep and self.holders == 1 and not self.state_in_shared

    @property
    def stage_tiles(self) -> int:
        return self.dims.key_panels * (1 + self.uses_q) + self.holders + 1

    @property
    def stages(self) -> int:
        fixed = (self.holders * self.staging_tiles + self.uses_q) * tiles.BYTES + 1024
        stage = self.stage_tiles * tiles.BYTES + len(Gate) * CHUNK * 4
        return min(_MOST_STAGES, (launch.SHARED_BYTES - fixed) // stage)


def run(
    job: Pass,
    tokens: Tokens,
    prepared: Prepared,
    spans: jax.Array,
    values: jax.Array,
    states: States,
    starts: jax.Array | None = None,
) -> dict[str, jax.Array]:
    """Launches a pass. With several pieces, `starts` holds the state at which each begins."""
    dims, dtype, sequences, stages = job.dims, values.dtype, len(spans), job.stages
    tile_array = lambda *shape: jax.ShapeDtypeStruct((dims.items, *shape, *tiles.SHAPE), dtype)
    outputs: dict[str, jax.ShapeDtypeStruct | None]
    if job.summary:
        panels, pieces = dims.value_panels + dims.key_panels, job.pieces - 1
        shape = (sequences, dims.heads, pieces, dims.key_panels * tiles.SIZE, panels * tiles.SIZE)
        outputs = {
            "maps": jax.ShapeDtypeStruct(shape, jnp.float32),
            "forgets": jax.ShapeDtypeStruct(shape[:3], jnp.int32),
        }
    else:
        panels, pieces = dims.value_panels, job.pieces
        outputs = {
            "out": None if job.shares_rows else jax.ShapeDtypeStruct(values.shape, dtype),
            "final": states.final,
            "states": tile_array(dims.value_panels, dims.key_panels) if job.keep else None,
            "errors": tile_array(dims.value_panels) if job.keep and not job.reverse else None,
        }
    # Where sequences share rows, tokens outside all of them are never visited, and have to be zero.
    zeroed = in_place.new_ref(jnp.zeros_like(values)) if job.shares_rows and not job.summary else None
    ring = lambda arrivals: plgpu.Barrier(num_arrivals=arrivals, num_barriers=stages)
    results = launch.launch(
        f"delta_rule_{'summary' if job.summary else 'scan'}{'_reverse' * job.reverse}",
        functools.partial(_kernel, job),
        grid=(sequences, pieces, dims.heads, panels // job.holders),
        warpgroups=job.holders + 1,
        inputs={
            "q": tokens.q if job.uses_q else None,
            "k": tokens.k,
            "values": values,
            "live": tokens.live,
            "padded": tokens.padded,
            "spans": spans,
            **prepared._asdict(),
            "initial": states.initial,
            "pool": states.pool,
            "starts": starts,
            "out": zeroed,
        },
        outputs=outputs,
        scratch={
            "q_tiles": tiles.shared(stages, dims.key_panels, dtype=dtype) if job.uses_q else None,
            "k_tiles": tiles.shared(stages, dims.key_panels, dtype=dtype),
            "value_tiles": tiles.shared(stages, job.holders, dtype=dtype),
            "solve_tiles": tiles.shared(stages, dtype=dtype),
            "tables": plgpu.SMEM((stages, len(Gate), CHUNK), jnp.float32),
            "scores": tiles.shared(dtype=dtype) if job.uses_q else None,
            "staging": tiles.shared(job.holders, job.staging_tiles, dtype=dtype) if job.staging_tiles else None,
            "loaded": ring(job.stage_tiles + 1),
            "cleaned": None if tokens.live is None else ring(1),
            "scored": plgpu.Barrier() if job.uses_q else None,
            "released": ring(job.holders),
        },
    )
    return results if zeroed is None else results | {"out": in_place.freeze(zeroed)}


@dataclasses.dataclass(frozen=True)
class _Block:
    """A block's share of a pass: `count` chunks of one head, from the `begin`th in the direction of travel."""

    job: Pass
    refs: Refs
    span: chunks.Span[jax.Array]
    head: jax.Array
    first_panel: jax.Array
    begin: jax.Array
    count: jax.Array

    def index(self, n: jax.Array) -> jax.Array:
        """Which chunk of the sequence step `n` takes."""
        position = self.begin + n
        return chunks.chunk_count(self.span.length) - 1 - position if self.job.reverse else position

    def token(self, n: jax.Array) -> jax.Array:
        return self.span.start + self.index(n) * CHUNK

    def item(self, n: jax.Array) -> jax.Array:
        return self.job.dims.item(self.span.row, self.head, self.span.chunk + self.index(n))

    def slot(self, n: jax.Array) -> jax.Array:
        return launch.divide(n, self.job.stages)[1]

    @property
    def finds_map(self) -> jax.Array:
        """Whether the block's channels are those of the linear part of a summary."""
        return self.first_panel >= self.job.dims.value_panels


def _kernel(job: Pass, refs: Refs, sequence: jax.Array, piece: jax.Array, head: jax.Array, part: jax.Array) -> None:
    span = chunks.read_span(refs.spans, sequence)
    total = chunks.chunk_count(span.length)
    each = launch.divide(total + job.pieces - 1, job.pieces)[0]
    begin = jnp.minimum(piece * each, total)
    block = _Block(job, refs, span, head, part * job.holders, begin, jnp.minimum(each, total - begin))
    feeding = launch.warpgroup() == job.holders
    if job.summary:
        reach, forgets = _look_back(block)
        count = jnp.where(forgets & block.finds_map, 0, reach)
        block = dataclasses.replace(block, begin=begin + block.count - reach, count=count)

        @pl.when(feeding & (part == 0))
        def _() -> None:
            refs.forgets[sequence, head, piece] = forgets.astype(jnp.int32)

    @pl.when(feeding)
    def _() -> None:
        if job.holders == 2:
            plgpu.set_max_registers(88, action="decrease")
        _feed(block)

    @pl.when(~feeding)
    def _() -> None:
        if job.holders == 2:
            plgpu.set_max_registers(208, action="increase")
        _hold(block, sequence, piece)


def _look_back(block: _Block) -> tuple[jax.Array, jax.Array]:
    """How many of the piece's last chunks decide its last state, and whether all before them is forgotten."""

    def further(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (carry[0] < block.count) & ~(carry[1] < FORGOTTEN)

    def eight(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        steps_back = [jnp.maximum(block.count - 1 - carry[0] - n, 0) for n in range(8)]
        for growth in [block.refs.growth[block.item(n)] for n in steps_back]:
            go = further(carry)
            carry = (carry[0] + go.astype(jnp.int32), carry[1] + jnp.where(go, growth, 0))
        return carry

    reach, weight = lax.while_loop(further, eight, (jnp.int32(0), jnp.float32(0)))
    return reach, weight < FORGOTTEN


def _feed(block: _Block) -> None:
    job, refs, dims, row = block.job, block.refs, block.job.dims, block.span.row
    key_panel = launch.divide(block.head, dims.group)[0] * dims.key_panels
    value_panel = block.head * dims.value_panels + jnp.where(block.finds_map, 0, block.first_panel)
    operands = [(refs.k, key_panel, refs.k_tiles), (refs.values, value_panel, refs.value_tiles)]
    operands += [(refs.q, key_panel, refs.q_tiles)] if job.uses_q else []

    def fetch(n: jax.Array) -> None:
        slot, item = block.slot(n), block.item(n)
        for source, first, ring in operands:
            chunks.fetch_panels(source, row, block.token(n), first, ring.at[slot], refs.loaded.at[slot])
        plgpu.copy_gmem_to_smem(refs.solve.at[item], refs.solve_tiles.at[slot], refs.loaded.at[slot])
        plgpu.copy_gmem_to_smem(refs.gates.at[item], refs.tables.at[slot], refs.loaded.at[slot])

    def clean(n: jax.Array) -> None:
        slot, chunk = block.slot(n), block.span.chunk + block.index(n)
        padded = refs.padded[row, chunk]
        plgpu.barrier_wait(refs.loaded.at[slot])

        @pl.when(padded != 0)
        def _() -> None:
            live = tiles.row_vector(refs.live.at[row, chunk])
            for _, _, ring in operands:
                tiles.keep_rows(ring.at[slot], live)
            plgpu.commit_smem()

        plgpu.barrier_arrive(refs.cleaned.at[slot])

    pl.loop(0, jnp.minimum(job.stages, block.count))(fetch)

    @pl.loop(0, block.count)
    def _(n: jax.Array) -> None:
        slot = block.slot(n)
        if refs.live is not None:
            clean(n)
        elif job.uses_q:
            plgpu.barrier_wait(refs.loaded.at[slot])
        if job.uses_q:
            scores = _scores(refs.q_tiles.at[slot], refs.k_tiles.at[slot], refs.tables.at[slot], job.scale)
        pl.when(n > 0)(lambda: plgpu.barrier_wait(refs.released.at[block.slot(n - 1)]))
        if job.uses_q:  # The holders need P late in a step, so one buffer is enough.
            tiles.store(refs.scores, scores)
            plgpu.commit_smem()
            plgpu.barrier_arrive(refs.scored)
        pl.when((n > 0) & (n - 1 + job.stages < block.count))(lambda: fetch(n - 1 + job.stages))

    pl.when(block.count > 0)(lambda: plgpu.barrier_wait(refs.released.at[block.slot(block.count - 1)]))


def _panels(ref: Ref) -> list[Shared]:
    return [Shared(ref.at[n]) for n in range(ref.shape[0])]


def _scores(q: Ref, k: Ref, gates: Ref, scale: float) -> jax.Array:
    """P."""
    products = mma.product(*((a, b.T) for a, b in zip(_panels(q), _panels(k), strict=True)))
    rows = tiles.row_vector(gates.at[Gate.Q_NORM]) * scale
    columns = tiles.column_vector(gates.at[Gate.K_NORM]) * tiles.column_vector(gates.at[Gate.BETA])
    weighted = products * tiles.by_column(columns) * tiles.by_row(rows) * chunks.decay_matrix(gates)
    return masks.lower(weighted).astype(q.dtype)


def _hold(block: _Block, sequence: jax.Array, piece: jax.Array) -> None:
    job, refs, span, dims = block.job, block.refs, block.span, block.job.dims
    holder = launch.warpgroup()
    panel = block.first_panel + holder
    corners = [(n * tiles.SIZE, panel * tiles.SIZE) for n in range(dims.key_panels)]

    source = refs.initial if refs.pool is None else refs.pool
    if job.summary:
        ones_at = jnp.where(block.finds_map, panel - dims.value_panels, -1)
        state = [masks.select("eq", 0, tiles.full(ones_at == n), tiles.zeros()) for n in range(dims.key_panels)]
    elif refs.starts is not None:
        state = [windows.load(refs.starts.at[sequence, block.head, piece], _WINDOW, *corner) for corner in corners]
    elif source is not None:
        matrix = source.at[jnp.maximum(span.read, 0), block.head]
        state = [windows.load(matrix, _WINDOW, *corner, span.read >= 0) for corner in corners]
    else:
        state = [tiles.zeros() for _ in corners]

    def step(n: jax.Array, state: steps.State) -> steps.State:
        slot = block.slot(n)

        def values() -> jax.Array:
            tile = tiles.load(refs.value_tiles.at[slot, holder], transposed=True)
            return jnp.where(block.finds_map, tiles.zeros(tile.dtype), tile) if job.summary else tile

        def scores() -> Shared:
            plgpu.barrier_wait(refs.scored)
            return Shared(refs.scores)

        q = _panels(refs.q_tiles.at[slot]) if job.uses_q else []
        k, solve = _panels(refs.k_tiles.at[slot]), Shared(refs.solve_tiles.at[slot])
        chunk = steps.Chunk(q, k, solve, refs.tables.at[slot], values, scores)
        plgpu.barrier_wait((refs.loaded if refs.live is None else refs.cleaned).at[slot])
        state = (steps.reverse if job.reverse else steps.forward)(chunk, state, _Results(block, n, holder))
        if job.summary:  # Elsewhere, saving the tokens has ordered these reads before the next copy.
            plgpu.commit_smem()
        plgpu.barrier_arrive(refs.released.at[slot])
        return state

    state = lax.fori_loop(0, block.count, step, state)

    if job.summary:
        matrix, enabled = refs.maps.at[sequence, block.head, piece], jnp.bool_(True)
    else:
        target = refs.final if refs.pool is None else refs.pool
        matrix = target.at[jnp.maximum(span.write, 0), block.head]
        enabled = (span.write >= 0) & (piece == job.pieces - 1)
    for tile, corner in zip(state, corners, strict=True):
        windows.store(matrix, _WINDOW, *corner, tile, enabled)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


@dataclasses.dataclass(frozen=True)
class _Results:
    """Sends step `n`'s results to memory through the holder's staging tiles."""

    block: _Block
    n: jax.Array
    holder: jax.Array

    @property
    def wanted(self) -> bool:
        return not self.block.job.summary

    @property
    def _panel(self) -> jax.Array:
        return self.block.first_panel + self.holder

    def _stage(self, values: Sequence[Any], *, tokens: bool) -> Ref:
        """Writes a state, or tokens transposed, once the copies that read those tiles have left."""
        job, first, others = self.block.job, 0, 0
        if job.separate_staging:  # The other kind's copies are the latest, and may go on.
            first, others = (job.dims.key_panels, 1) if tokens else (0, job.token_tiles)
        staged = self.block.refs.staging.at[self.holder, pl.ds(first, len(values))]
        plgpu.wait_smem_to_gmem(others, wait_read_only=True)
        for n, value in enumerate(values):
            tiles.store(staged.at[n], value, transposed=tokens)
        plgpu.commit_smem()
        return staged

    def state_operands(self, state: steps.State) -> Sequence[jax.Array | Shared]:
        narrow = [tile.astype(self.block.refs.k.dtype) for tile in state]
        return _panels(self._stage(narrow, tokens=False)) if self.block.job.state_in_shared else narrow

    def save_state(self, operands: Sequence[jax.Array | Shared]) -> None:
        job, refs = self.block.job, self.block.refs
        if job.keep:
            staged = refs.staging.at[self.holder] if job.state_in_shared else self._stage(operands, tokens=False)
            plgpu.copy_smem_to_gmem(staged, refs.states.at[self.block.item(self.n), self._panel])

    def save_tokens(self, out: jax.Array, errors: jax.Array | None = None) -> None:
        block, refs = self.block, self.block.refs
        staged = self._stage([out] if refs.errors is None else [out, errors], tokens=True)
        if refs.errors is not None:
            plgpu.copy_smem_to_gmem(staged.at[1], refs.errors.at[block.item(self.n), self._panel])
        token, panel = block.token(self.n), block.head * block.job.dims.value_panels + self._panel
        whole = lambda: plgpu.copy_smem_to_gmem(staged.at[0], chunks.panel(refs.out, block.span.row, token, panel))
        if not block.job.shares_rows:
            whole()
            return
        left = block.span.start + block.span.length - token
        pl.when(left >= CHUNK)(whole)

        @pl.when(left < CHUNK)
        def _() -> None:
            columns = refs.out.at[block.span.row, :, pl.ds(panel * tiles.SIZE, tiles.SIZE)]
            tiles.copy_rows(staged.at[0], columns, token, left)
