"""The gradients of q, k, g and beta, for every chunk at once.

The two scans have left each chunk's first state S, the gradient dS of its last state, E and dV. With those

    Wq = lower(dO Eᵀ ⊙ D)·scale·rq·rk          dQ = query ⊙ dO Sᵀ + Wq·β K
    Wk = −strict_lower(dV Eᵀ ⊙ D)·rk·rk        dK = write ⊙ E dSᵀ − read ⊙ dV Sᵀ + Wk·β K + (Wq·β)ᵀ Q + (Wk·β)ᵀ K

and dβ and dg are sums of the same terms, dotted with q and k. Those sums stay in float32: under strong decay they
cancel almost entirely.

The kernel is bound by memory. A block stays on its SM, and one warpgroup streams the operands, a panel of value
channels at a time, for one chunk and key head after another. The other two each own 64 key channels of dQ and dK,
summed over the group's value heads in registers. The first of them also makes Wq and the second Wk, and they swap these
through shared memory.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Gate, Tokens
from jaxkern._hopper import launch, masks, mma, tiles
from jaxkern._hopper.launch import Refs
from jaxkern._hopper.mma import Shared
from jaxkern._hopper.ptx import Ref

_OWNERS = 2
_DEPTH = 2  # Of every ring.
_now = lax.optimization_barrier  # Stops the compiler putting off a sum, which would keep its terms in registers.


@dataclasses.dataclass(frozen=True)
class _Work:
    """A task is one chunk of one key head, and up to 128 of its key channels."""

    dims: chunks.Dims
    scale: float
    normalize: bool

    @property
    def panels(self) -> int:
        return min(self.dims.key_panels, _OWNERS)

    @property
    def parts(self) -> int:
        return self.dims.key_panels // self.panels

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dims.rows, self.dims.chunks, self.dims.key_heads, self.parts)

    @property
    def tasks(self) -> int:
        return self.dims.rows * self.dims.chunks * self.dims.key_heads * self.parts

    @property
    def blocks(self) -> int:
        return min(self.tasks, device.sm_count())

    @property
    def projects(self) -> bool:
        """Whether the kernel differentiates the normalisation, for which it needs all of a head's channels."""
        return self.normalize and self.parts == 1


def gradients(tokens: Tokens, **operands: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """dq and dk, shaped like `tokens.q`, and dg and dbeta as `[rows, heads, chunks · 64]`.

    The operands are `gates`, `states`, `dstates` and `errors` by item, and `dout` and `dv` by token.
    """
    dims, dtype = tokens.dims, tokens.q.dtype
    work = _Work(dims, tokens.scale, tokens.normalize)
    like_q = jax.ShapeDtypeStruct(tokens.q.shape, dtype)
    ring = lambda arrivals: plgpu.Barrier(num_arrivals=arrivals, num_barriers=_DEPTH)
    results = launch.launch(
        "delta_rule_gradients",
        functools.partial(_kernel, work),
        grid=(work.blocks,),
        warpgroups=_OWNERS + 1,
        inputs={"q": tokens.q, "k": tokens.k, "live": tokens.live, "padded": tokens.padded, **operands},
        outputs={
            "dq": like_q,
            "dk": like_q,
            "dgates": jax.ShapeDtypeStruct((2, work.parts * _OWNERS, dims.items, CHUNK), jnp.float32),
        },
        scratch={
            "qk": tiles.shared(_DEPTH, 2, work.panels, dtype=dtype),
            "tables": plgpu.SMEM((_DEPTH, len(Gate), CHUNK), jnp.float32),
            "value_tiles": tiles.shared(_DEPTH, 3, dtype=dtype),  # dO, dV, E
            "state_tiles": tiles.shared(_DEPTH, 2, work.panels, dtype=dtype),  # Sᵀ, dSᵀ
            "weights": tiles.shared(_OWNERS, dtype=dtype),
            "staging": tiles.shared(_OWNERS, dtype=dtype),
            "sums": plgpu.SMEM((_OWNERS, 8, CHUNK), jnp.float32),
            "task_loaded": ring(2 * work.panels),
            "task_released": ring(_OWNERS),
            "head_loaded": ring(1),
            "head_released": ring(_OWNERS),
            "panel_loaded": ring(5),
            "panel_released": ring(_OWNERS),
            "met": plgpu.Barrier(num_arrivals=_OWNERS, num_barriers=2),
        },
    )
    dq, dk = results["dq"], results["dk"]
    if work.normalize and not work.projects:
        dq, dk = _project(tokens, tokens.q, dq), _project(tokens, tokens.k, dk)
    dg, dbeta = results["dgates"].sum(1).reshape(2, dims.rows, dims.heads, -1)
    return dq, dk, dg, dbeta


def _project(tokens: Tokens, x: jax.Array, dx: jax.Array) -> jax.Array:
    """Turns the gradient with the normalising factor held fixed into the whole gradient."""
    wide, wide_dx = (y.reshape(*y.shape[:2], tokens.dims.key_heads, -1).astype(jnp.float32) for y in (x, dx))
    if tokens.live is not None:
        wide = jnp.where(tokens.live.reshape(len(x), -1, 1, 1)[:, : x.shape[1]] != 0, wide, 0)
    along = (wide * wide_dx).sum(-1, keepdims=True) / ((wide * wide).sum(-1, keepdims=True) + 1e-6)
    return (wide_dx - wide * along).astype(dx.dtype).reshape(dx.shape)


def _kernel(work: _Work, refs: Refs, block: jax.Array) -> None:
    count = launch.divide(work.tasks - block + work.blocks - 1, work.blocks)[0]

    def each_task(body: Callable[..., None]) -> None:
        pl.loop(0, count)(lambda n: body(work, refs, n, *launch.unravel(block + n * work.blocks, work.shape)))

    @pl.when(launch.warpgroup() == _OWNERS)
    def _() -> None:
        plgpu.set_max_registers(40, action="decrease")
        each_task(_fetch)
        heads = count * work.dims.group
        rings = (refs.task_released, refs.head_released, refs.panel_released)
        for released, used in zip(rings, (count, heads, heads * work.dims.value_panels), strict=True):
            pl.loop(used, used + _DEPTH)(functools.partial(_claim, released))

    @pl.when(launch.warpgroup() < _OWNERS)
    def _() -> None:
        plgpu.set_max_registers(232, action="increase")
        each_task(_task)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _slot(n: jax.Array) -> jax.Array:
    return n & (_DEPTH - 1)


def _claim(released: Ref, n: jax.Array) -> None:
    """Waits until a ring has room for its `n`th entry."""
    pl.when(n >= _DEPTH)(lambda: plgpu.barrier_wait(released.at[_slot(n)]))


def _fetch(
    work: _Work, refs: Refs, n: jax.Array, row: jax.Array, chunk: jax.Array, key_head: jax.Array, part: jax.Array
) -> None:
    dims, token = work.dims, chunk * CHUNK
    _claim(refs.task_released, n)
    for index, source in enumerate((refs.q, refs.k)):
        first = key_head * dims.key_panels + part * work.panels
        chunks.fetch_panels(source, row, token, first, refs.qk.at[_slot(n), index], refs.task_loaded.at[_slot(n)])

    @pl.loop(0, dims.group)
    def _(member: jax.Array) -> None:
        head, heads_done = key_head * dims.group + member, n * dims.group + member
        item, slot = dims.item(row, head, chunk), _slot(heads_done)
        _claim(refs.head_released, heads_done)
        plgpu.copy_gmem_to_smem(refs.gates.at[item], refs.tables.at[slot], refs.head_loaded.at[slot])

        @pl.loop(0, dims.value_panels)
        def _(panel: jax.Array) -> None:
            panels_done = heads_done * dims.value_panels + panel
            slot = _slot(panels_done)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=refs.panel_loaded.at[slot])
            _claim(refs.panel_released, panels_done)
            for index, source in enumerate((refs.dout, refs.dv)):
                copy(
                    chunks.panel(source, row, token, head * dims.value_panels + panel), refs.value_tiles.at[slot, index]
                )
            copy(refs.errors.at[item, panel], refs.value_tiles.at[slot, 2])
            for index, source in enumerate((refs.states, refs.dstates)):
                copy(source.at[item, panel, pl.ds(part * work.panels, work.panels)], refs.state_tiles.at[slot, index])


def _meet(refs: Refs, which: int) -> None:
    """Waits for the other owner, and shows it what this one wrote to shared memory."""
    plgpu.commit_smem()
    plgpu.barrier_arrive(refs.met.at[which])
    plgpu.barrier_wait(refs.met.at[which])


def _own_panel(work: _Work) -> jax.Array:
    """With only one panel, the second owner repeats the first one's work on it, and drops the result."""
    return jnp.minimum(launch.warpgroup(), work.panels - 1)


def _wide(ref: Ref) -> jax.Array:
    return tiles.load(ref).astype(jnp.float32)


def _live_rows(x: jax.Array, live: jax.Array | None) -> jax.Array:
    """Zeroes the rows of padding in what came from dO, which may hold anything there."""
    return x if live is None else jnp.where(tiles.by_row(live) != 0, x, 0)


def _task(
    work: _Work, refs: Refs, n: jax.Array, row: jax.Array, chunk: jax.Array, key_head: jax.Array, part: jax.Array
) -> None:
    dims, owner, own, qk = work.dims, launch.warpgroup(), _own_panel(work), refs.qk.at[_slot(n)]
    live = None if refs.live is None else tiles.row_vector(refs.live.at[row, chunk])
    plgpu.barrier_wait(refs.task_loaded.at[_slot(n)])
    if live is not None:

        @pl.when(refs.padded[row, chunk] != 0)
        def _() -> None:
            tiles.keep_rows(qk.at[owner], live)
            _meet(refs, 0)

    def head(member: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        heads_done = n * dims.group + member
        gates = refs.tables.at[_slot(heads_done)]
        dgates = refs.dgates.at[:, part * _OWNERS + owner, dims.item(row, key_head * dims.group + member, chunk)]
        plgpu.barrier_wait(refs.head_loaded.at[_slot(heads_done)])
        products = _stream(work, refs, heads_done, qk, gates, live, carry[0])
        norms = [tiles.row_vector(gates.at[gate]) for gate in (Gate.Q_NORM, Gate.K_NORM)]
        dq, dk = _combine(work, refs, qk, gates, live, dgates, carry[1], *products)
        plgpu.barrier_arrive(refs.head_released.at[_slot(heads_done)])
        return [dq, dk, *norms]

    unset = tiles.zeros().sum(1)
    dq, dk, *norms = lax.fori_loop(0, dims.group, head, [tiles.zeros(), tiles.zeros(), unset, unset])
    grads = [dq, dk]
    if work.projects:
        for index, grad in enumerate(grads):
            refs.sums[owner, 6 + index] = (grad * _wide(qk.at[index, own])).sum(1)
        _meet(refs, 1)
        for index, norm in enumerate(norms):
            along = sum(tiles.row_vector(refs.sums.at[other, 6 + index]) for other in range(work.panels))
            grads[index] -= _wide(qk.at[index, own]) * tiles.by_row(along * norm * norm)

    for grad, target in zip(grads, (refs.dq, refs.dk), strict=True):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        tiles.store(refs.staging.at[owner], grad)
        plgpu.commit_smem()
        tile = chunks.panel(target, row, chunk * CHUNK, key_head * dims.key_panels + part * work.panels + own)
        pl.when(owner == own)(functools.partial(plgpu.copy_smem_to_gmem, refs.staging.at[owner], tile))
    plgpu.barrier_arrive(refs.task_released.at[_slot(n)])


def _stream(
    work: _Work, refs: Refs, heads_done: jax.Array, qk: Ref, gates: Ref, live: jax.Array | None, dq: jax.Array
) -> list[jax.Array]:
    """The sums over a head's value channels.

    They are dQ + query ⊙ dO Sᵀ, dV Sᵀ, E dSᵀ, dO Eᵀ or dV Eᵀ, the row sums of Sᵀ ⊙ dSᵀ, and those of Q ⊙ what dQ
    gained. Registers have no room for dO Sᵀ beside dQ, so the last is a difference.
    """
    owner, own = launch.warpgroup(), _own_panel(work)
    sums: list = [dq, None, None, None]
    before = _now((dq * _wide(qk.at[0, own])).sum(1)) if work.dims.group > 1 else 0
    overlap = tiles.zeros().sum(1)
    for panel in range(work.dims.value_panels):
        slot = _slot(heads_done * work.dims.value_panels + panel)
        dout, dv, errors, mine = (Shared(refs.value_tiles.at[slot, index]) for index in (0, 1, 2, owner))
        state, dstate = (Shared(refs.state_tiles.at[slot, index, own]) for index in (0, 1))
        plgpu.barrier_wait(refs.panel_loaded.at[slot])
        queue, terms = mma.Queue(), [(dv, state), (errors, dstate), (mine, errors.T)]
        started = [queue.start(term, onto=onto) for term, onto in zip(terms, sums[1:], strict=True)]
        overlap = _now(overlap + (_wide(state.ref) * _wide(dstate.ref)).sum(1))
        queried = _live_rows(_wide(dout.ref) * chunks.down(gates, Gate.QUERY), live)
        sums = queue.finish(queue.start((queried, state), onto=sums[0]), *started)
        plgpu.commit_smem()
        plgpu.barrier_arrive(refs.panel_released.at[slot])
    return [*sums, overlap, _now((sums[0] * _wide(qk.at[0, own])).sum(1) - before)]


def _combine(
    work: _Work, refs: Refs, qk: Ref, gates: Ref, live: jax.Array | None, dgates: Ref, *values: jax.Array
) -> list[jax.Array]:
    """Adds one value head to dQ and dK, and stores this owner's share of its dg and dβ."""
    dk, dq, recalled, written, paired, overlap, reading = values
    owner, own = launch.warpgroup(), _own_panel(work)
    gamma, beta, k_norm, q_norm, read = (tiles.row_vector(gates.at[gate]) for gate in list(Gate)[:5])

    # What passes through the states.
    q, k = Shared(qk.at[0, own]), Shared(qk.at[1, own])
    counted = (owner == own).astype(jnp.float32)
    wide_k, fade = _wide(k.ref), jnp.exp2(gates[Gate.GAMMA, CHUNK - 1] - gamma) * k_norm
    dk = dk + written * tiles.by_row(fade * beta) - recalled * tiles.by_row(read)
    reading = (reading - (recalled * wide_k).sum(1) * read) * counted
    writing = (written * wide_k).sum(1) * fade * counted
    carried = overlap * (chunks.chunk_decay(gates) * counted)
    dk, reading, writing = _now((dk, reading, writing))

    # What passes from token j to token i inside the chunk.
    queue, sums = mma.Queue(), refs.sums.at[owner]
    factor = tiles.by_row(jnp.where(owner == 0, q_norm * work.scale, -k_norm))
    weights = _live_rows(paired, live) * factor * chunks.decay_matrix(gates) * chunks.across(gates, Gate.K_NORM)
    weights = masks.lower(weights, strict=owner)
    matches = mma.product(*((Shared(qk.at[owner, n]), Shared(qk.at[1, n]).T) for n in range(work.panels)))
    flow, betas = weights * matches, chunks.across(gates, Gate.BETA)
    reading += (flow * betas).sum(1)
    _meet(refs, 0)  # The other owner has finished with the last head's weights.
    tiles.store_column_sums(sums.at[:4], flow)
    tiles.store(refs.weights.at[owner], weights * betas)
    _meet(refs, 1)
    of_q, of_k = Shared(refs.weights.at[0]), Shared(refs.weights.at[1])
    adding = [queue.start((of_q, k), onto=dq), queue.start((of_k, k), (of_q.T, q), (of_k.T, k), onto=dk)]

    # Token t's decay scales every path that starts before t and ends at t or after.
    sent = sum(tiles.row_vector(sums.at[warp]) for warp in range(4))
    dgates[1] = writing + sent
    sums[4], sums[5] = reading - sent * beta + carried, writing * beta + carried
    plgpu.commit_smem()
    later, earlier = (tiles.by_column(tiles.column_vector(sums.at[index])) for index in (4, 5))
    dgates[0] = masks.select("ge", 1, earlier, later).sum(1)
    return queue.finish(*adding)
