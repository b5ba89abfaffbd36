"""The gradients of q, k, g and beta, for every chunk at once.

The two scans have left each chunk's first state S, the gradient dS of its last state, E and dV. With those

    Wq = lower(dO Eᵀ ⊙ D)·scale·rq·rk          dQ = query ⊙ dO Sᵀ + Wq·β K
    Wk = −strict_lower(dV Eᵀ ⊙ D)·rk·rk        dK = write ⊙ E dSᵀ − read ⊙ dV Sᵀ + Wk·β K + (Wq·β)ᵀ Q + (Wk·β)ᵀ K

and dβ and dg are sums of the same terms, dotted with q and k. Those sums stay in float32: under strong decay they
cancel almost entirely.

The kernel is bound by memory. A block stays on its SM, and its producer streams the operands, a panel of value
channels at a time, for one chunk and key head after another. Two consumers each own 64 key channels of dQ and dK,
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
from jaxkern._flash.scale import Scale, read_scale, scale_input
from jaxkern._gpu import launch, masks, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Tile

_CONSUMERS = 2
_STAGES = 2  # Of every ring.
_now = lax.optimization_barrier  # Stops the compiler putting off a sum, which would keep its terms in registers.


@dataclasses.dataclass(frozen=True)
class _Work:
    """A task is one chunk of one key head, and up to 128 of its key channels."""

    dims: chunks.Dims
    scale: Scale
    normalize: bool

    @property
    def panels(self) -> int:
        return min(self.dims.key_panels, _CONSUMERS)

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
    def loops(self) -> bool:
        """Whether a loop goes over the value panels. Unrolled, more than four can spill hundreds of bytes."""
        return self.dims.value_panels > 4

    @property
    def projects(self) -> bool:
        """Whether the kernel differentiates the normalisation, for which it needs all of a head's channels."""
        return self.normalize and self.parts == 1


def gradients(tokens: Tokens, **operands: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """dq and dk, shaped like `tokens.q`, and dg and dbeta as `[rows, T, heads]`.

    The operands are `gates`, `states`, `dstates` and `errors` by item, `dout` by token, and `dv` as the
    reverse scan left it.
    """
    dims, dtype = tokens.dims, tokens.q.dtype
    work = _Work(dims, tokens.scale, tokens.normalize)
    like_q = tokens.gradient_type(tokens.q)
    ring = lambda buffers, copies: Ring.allocate(buffers, _STAGES, copies=copies, consumers=_CONSUMERS)
    value_tiles = tiles.shared(_STAGES, 3, dtype=dtype)  # dO, dV, E
    state_tiles = tiles.shared(_STAGES, 2, work.panels, dtype=dtype)  # Sᵀ, dSᵀ
    results = launch.launch(
        "delta_rule_gradients",
        functools.partial(_kernel, work),
        grid=(work.blocks,),
        warpgroups=_CONSUMERS + 1,
        inputs={"q": tokens.q, "k": tokens.k, "live": tokens.live, "padded": tokens.padded, "origins": tokens.origins}
        | {"scale": scale_input(tokens.scale)}
        | operands,
        outputs={
            "dq": like_q,
            "dk": like_q,
            "dgates": jax.ShapeDtypeStruct((2, work.parts * _CONSUMERS, dims.items, CHUNK), jnp.float32),
        },
        scratch={
            "tasks": ring(tiles.shared(_STAGES, 2, work.panels, dtype=dtype), 2 * work.panels),  # q, k
            "heads": ring(plgpu.SMEM((_STAGES, len(Gate), CHUNK), jnp.float32), 1),
            "panels": ring((value_tiles, state_tiles), 5),
            "weights": tiles.shared(_CONSUMERS, dtype=dtype),
            "staging": tiles.shared(_CONSUMERS, dtype=dtype),
            "sums": plgpu.SMEM((_CONSUMERS, 8, CHUNK), jnp.float32),
            "met": plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=2),
        },
    )
    dg, dbeta = results["dgates"].sum(1).reshape(2, dims.rows, dims.heads, -1).mT
    dq, dk, dg, dbeta = map(tokens.in_order, (results["dq"], results["dk"], dg, dbeta))
    if work.normalize and not work.projects:
        dq, dk = project(tokens, tokens.q, dq), project(tokens, tokens.k, dk)
    return dq, dk, dg, dbeta


def project(tokens: Tokens, x: jax.Array, dx: jax.Array) -> jax.Array:
    """Turns the gradient with the normalising factor held fixed into the whole gradient."""
    wide, wide_dx = (y.reshape(*y.shape[:2], tokens.dims.key_heads, -1).astype(jnp.float32) for y in (x, dx))
    if tokens.live is not None:
        wide = jnp.where(tokens.in_order(tokens.live.reshape(len(x), -1, 1, 1)) != 0, wide, 0)
    along = (wide * wide_dx).sum(-1, keepdims=True) / ((wide * wide).sum(-1, keepdims=True) + 1e-6)
    return (wide_dx - wide * along).astype(dx.dtype).reshape(dx.shape)


def _kernel(work: _Work, refs: Refs, block: jax.Array) -> None:
    count = launch.divide(work.tasks - block + work.blocks - 1, work.blocks)[0]

    def each_task(body: Callable[..., None]) -> None:
        pl.loop(0, count)(lambda n: body(work, refs, n, *launch.unravel(block + n * work.blocks, work.shape)))

    def consume(_: jax.Array) -> None:
        each_task(_task)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def produce() -> None:
        each_task(_fetch)
        refs.tasks.drain(count)
        refs.heads.drain(count * work.dims.group)
        refs.panels.drain(count * work.dims.group * work.dims.value_panels)

    roles.specialize(_CONSUMERS, consume, produce, producer_registers=24 if work.loops else 40)


def _fetch(
    work: _Work, refs: Refs, n: jax.Array, row: jax.Array, chunk: jax.Array, key_head: jax.Array, part: jax.Array
) -> None:
    dims, aligned, stage = work.dims, chunk * CHUNK, refs.tasks.reserve(n)
    token = aligned if refs.origins is None else refs.origins[chunk]
    for index, source in enumerate((refs.q, refs.k)):
        first = key_head * dims.key_panels + part * work.panels
        chunks.fetch_panels(source, row, token, first, refs.tasks.at(stage).at[index], refs.tasks.full.at[stage])

    @pl.loop(0, dims.group)
    def _(member: jax.Array) -> None:
        head, heads_done = key_head * dims.group + member, n * dims.group + member
        item = dims.item(row, head, chunk)
        refs.heads.fill(heads_done, refs.gates.at[item])

        @pl.loop(0, dims.value_panels)
        def _(panel: jax.Array) -> None:
            stage = refs.panels.reserve(heads_done * dims.value_panels + panel)
            values, states = refs.panels.at(stage)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=refs.panels.full.at[stage])
            for index, (source, first) in enumerate(((refs.dout, token), (refs.dv, aligned))):
                copy(chunks.panel(source, row, first, head * dims.value_panels + panel), values.at[index])
            copy(refs.errors.at[item, panel], values.at[2])
            for index, source in enumerate((refs.states, refs.dstates)):
                copy(source.at[item, panel, pl.ds(part * work.panels, work.panels)], states.at[index])


def _own_panel(work: _Work) -> jax.Array:
    """With only one panel, the second consumer repeats the first one's work on it, and drops the result."""
    return jnp.minimum(launch.warpgroup(), work.panels - 1)


def _wide(ref: Ref) -> jax.Array:
    return tiles.load(ref).astype(jnp.float32)


def _live_rows(x: jax.Array, live: jax.Array | None) -> jax.Array:
    """Zeroes the rows of padding in what came from dO, which may hold anything there."""
    return x if live is None else jnp.where(tiles.by_row(live) != 0, x, 0)


def _task(
    work: _Work, refs: Refs, n: jax.Array, row: jax.Array, chunk: jax.Array, key_head: jax.Array, part: jax.Array
) -> None:
    dims, consumer, own = work.dims, launch.warpgroup(), _own_panel(work)
    live = None if refs.live is None else tiles.row_vector(refs.live.at[row, chunk])
    qk = refs.tasks.at(refs.tasks.wait(n))
    if live is not None:

        @pl.when(refs.padded[row, chunk] != 0)
        def _() -> None:
            tiles.keep_rows(qk.at[consumer], live)
            roles.meet(refs.met.at[0])

    def head(member: jax.Array, carry: list[jax.Array]) -> list[jax.Array]:
        heads_done = n * dims.group + member
        dgates = refs.dgates.at[:, part * _CONSUMERS + consumer, dims.item(row, key_head * dims.group + member, chunk)]
        gates = refs.heads.at(refs.heads.wait(heads_done))
        products = _stream(work, refs, heads_done, qk, gates, live, carry[0])
        norms = [tiles.row_vector(gates.at[gate]) for gate in (Gate.Q_NORM, Gate.K_NORM)]
        dq, dk = _combine(work, refs, qk, gates, live, dgates, carry[1], *products)
        refs.heads.release(heads_done)
        return [dq, dk, *norms]

    unset = tiles.zeros().sum(1)
    dq, dk, *norms = lax.fori_loop(0, dims.group, head, [tiles.zeros(), tiles.zeros(), unset, unset])
    grads = [dq, dk]
    if work.projects:
        for index, grad in enumerate(grads):
            refs.sums[consumer, 6 + index] = (grad * _wide(qk.at[index, own])).sum(1)
        roles.meet(refs.met.at[1])
        for index, norm in enumerate(norms):
            along = sum(tiles.row_vector(refs.sums.at[other, 6 + index]) for other in range(work.panels))
            grads[index] -= _wide(qk.at[index, own]) * tiles.by_row(along * norm * norm)

    for grad, target in zip(grads, (refs.dq, refs.dk), strict=True):
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        tiles.store(refs.staging.at[consumer], grad)
        plgpu.commit_smem()
        tile = chunks.panel(target, row, chunk * CHUNK, key_head * dims.key_panels + part * work.panels + own)
        pl.when(consumer == own)(functools.partial(plgpu.copy_smem_to_gmem, refs.staging.at[consumer], tile))
    refs.tasks.release(n)


def _stream(
    work: _Work, refs: Refs, heads_done: jax.Array, qk: Ref, gates: Ref, live: jax.Array | None, dq: jax.Array
) -> list[jax.Array]:
    """The sums over a head's value channels.

    They are dQ + query ⊙ dO Sᵀ, dV Sᵀ, E dSᵀ, dO Eᵀ or dV Eᵀ, the row sums of Sᵀ ⊙ dSᵀ, and those of Q ⊙ what dQ
    gained. Registers have no room for dO Sᵀ beside dQ, so the last is a difference.
    """
    consumer, own = launch.warpgroup(), _own_panel(work)
    before = _now((dq * _wide(qk.at[0, own])).sum(1)) if work.dims.group > 1 else 0

    def add(panel: jax.Array | int, carry: list) -> list[jax.Array]:
        *sums, overlap = carry
        panels_done = heads_done * work.dims.value_panels + panel
        values, states = refs.panels.at(refs.panels.wait(panels_done))
        dout, dv, errors, mine = (Tile(values.at[index]) for index in (0, 1, 2, consumer))
        state, dstate = (Tile(states.at[index, own]) for index in (0, 1))
        queue, terms = wgmma.Queue(), [(dv, state), (errors, dstate), (mine, errors.T)]
        started = [queue.start(term, onto=onto) for term, onto in zip(terms, sums[1:], strict=True)]
        overlap = _now(overlap + (_wide(state.ref) * _wide(dstate.ref)).sum(1))
        queried = _live_rows(_wide(dout.ref) * chunks.down(gates, Gate.QUERY), live)
        sums = queue.finish(queue.start((queried, state), onto=sums[0]), *started)
        plgpu.commit_smem()
        refs.panels.release(panels_done)
        return [*sums, overlap]

    sums: list = [dq, None, None, None, tiles.zeros().sum(1)]
    if work.loops:
        sums = lax.fori_loop(0, work.dims.value_panels, add, [tiles.zeros() if x is None else x for x in sums])
    else:
        for panel in range(work.dims.value_panels):
            sums = add(panel, sums)
    return [*sums, _now((sums[0] * _wide(qk.at[0, own])).sum(1) - before)]


def _combine(
    work: _Work, refs: Refs, qk: Ref, gates: Ref, live: jax.Array | None, dgates: Ref, *values: jax.Array
) -> list[jax.Array]:
    """Adds one value head to dQ and dK, and stores this consumer's share of its dg and dβ."""
    dk, dq, recalled, written, paired, overlap, reading = values
    consumer, own = launch.warpgroup(), _own_panel(work)
    gamma, beta, k_norm, q_norm, read = (tiles.row_vector(gates.at[gate]) for gate in list(Gate)[:5])

    # What passes through the states.
    q, k = Tile(qk.at[0, own]), Tile(qk.at[1, own])
    counted = (consumer == own).astype(jnp.float32)
    wide_k, fade = _wide(k.ref), jnp.exp2(gates[Gate.GAMMA, CHUNK - 1] - gamma) * k_norm
    dk = dk + written * tiles.by_row(fade * beta) - recalled * tiles.by_row(read)
    reading = (reading - (recalled * wide_k).sum(1) * read) * counted
    writing = (written * wide_k).sum(1) * fade * counted
    carried = overlap * (chunks.chunk_decay(gates) * counted)
    dk, reading, writing = _now((dk, reading, writing))

    # What passes from token j to token i inside the chunk.
    queue, sums = wgmma.Queue(), refs.sums.at[consumer]
    factor = tiles.by_row(jnp.where(consumer == 0, q_norm * read_scale(work.scale, refs.scale), -k_norm))
    weights = _live_rows(paired, live) * factor * chunks.decay_matrix(gates) * chunks.across(gates, Gate.K_NORM)
    weights = masks.lower(weights, strict=consumer)
    matches = wgmma.product(*((Tile(qk.at[consumer, n]), Tile(qk.at[1, n]).T) for n in range(work.panels)))
    flow, betas = weights * matches, chunks.across(gates, Gate.BETA)
    reading += (flow * betas).sum(1)
    roles.meet(refs.met.at[0])  # The other consumer has finished with the last head's weights.
    tiles.store_column_sums(sums.at[:4], flow)
    tiles.store(refs.weights.at[consumer], weights * betas)
    roles.meet(refs.met.at[1])
    of_q, of_k = Tile(refs.weights.at[0]), Tile(refs.weights.at[1])
    adding = [queue.start((of_q, k), onto=dq), queue.start((of_k, k), (of_q.T, q), (of_k.T, k), onto=dk)]

    # Token t's decay scales every path that starts before t and ends at t or after.
    sent = sum(tiles.row_vector(sums.at[warp]) for warp in range(4))
    dgates[1] = writing + sent
    sums[4], sums[5] = reading - sent * beta + carried, writing * beta + carried
    plgpu.commit_smem()
    later, earlier = (tiles.by_column(tiles.column_vector(sums.at[index])) for index in (4, 5))
    dgates[0] = masks.select("ge", 1, earlier, later).sum(1)
    return queue.finish(*adding)
