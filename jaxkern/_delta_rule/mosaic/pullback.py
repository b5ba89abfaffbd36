"""The reverse scan and `gradients` in one kernel, for heads of two panels each way. dS never goes to memory.

A block takes a piece of one value head from its end. Each chunk has three phases:

              two consumers, each with 64 value channels of dSᵀ         the third warpgroup
    scan      `steps.reverse`, leaving dS and dV in shared memory       Wq
    states    dO Sᵀ, dV Sᵀ and E dSᵀ, each for 64 key channels          Wk
    tokens    the products with Wq and Wk, which complete dQ and dK     dg, dβ, and the next chunk's P

A fourth warpgroup, the producer, starts every copy. Shared memory has room for two stages of q, k and dO, and one of
the rest. So Wk takes P's place, and dQ and dK leave through the tiles of q and k.

Value heads that share a key head are in neighbouring blocks, which form a chain: the first stores a chunk's dQ and dK,
and the others add theirs in turn, while those are still in L2. The order is fixed, so results repeat bit for bit.
Chained blocks are numbered in the order in which they start. Each waits only for the one before it, which is therefore
running or done, so no order of starting and no limit on resident blocks can cause a deadlock.

TMA writes whole tiles. Where sequences share a row, one that ends inside a chunk would so overwrite the next. Such a
chunk, the sequence's tail, goes to an array of its own, and XLA scatters its rows afterwards.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._delta_rule.mosaic import blocks, chunks, gaps, steps
from jaxkern._delta_rule.mosaic.blocks import Block, Pass
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Gate, Prepared, States, Tokens
from jaxkern._delta_rule.sequences import Span
from jaxkern._flash.scale import read_scale, scale_input
from jaxkern._gpu import launch, masks, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import progress, tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Tile

PANELS = 2  # Of key channels and of value channels, and so the number of consumers.
_now = lax.optimization_barrier  # Stops the compiler putting off a sum, which would keep its terms in registers.
_STAGES = 2
_LONGEST_CHAIN = 4  # Each link rounds dQ and dK to 16 bits once more.


def _chain(dims: chunks.Dims) -> int:
    """How many value heads add to one dQ and dK. XLA adds up the chains of a larger group."""
    return max(n for n in range(1, _LONGEST_CHAIN + 1) if dims.group % n == 0)


def run(
    job: Pass,
    tokens: Tokens,
    prepared: Prepared,
    spans: jax.Array,
    table: jax.Array,
    dout: jax.Array,
    dstates: States,
    starts: jax.Array | None,
    **kept: jax.Array,
) -> tuple[jax.Array, ...]:
    """The results of `sweep.backward`. `job.cuts` reads `table`. Span `i` reads state `i`."""
    dims, dtype = job.dims, dout.dtype
    chains, chained, count = dims.group // _chain(dims), _chain(dims) > 1, job.cuts.total * dims.heads
    likes, copies = {"dq": tokens.q, "dk": tokens.k, "dv": dout}, {"dq": chains, "dk": chains, "dv": 1}
    stacked = lambda name, rows, length: jax.ShapeDtypeStruct(
        (copies[name] * rows, length, likes[name].shape[2]), dtype
    )
    if tokens.origins is None:
        in_rows = {}
        fresh = {name: stacked(name, *x.shape[:2]) for name, x in likes.items()} | {f"{x}_tails": None for x in likes}
    else:
        in_rows = {name: in_place.new_ref(gaps.cleared(x, spans, copies[name])) for name, x in likes.items()}
        fresh = {f"{name}_tails": stacked(name, 1, len(spans) * CHUNK) for name in likes}
    vectors = lambda *shape: plgpu.SMEM((*shape, CHUNK), jnp.float32)
    stage = *[tiles.shared(_STAGES, PANELS, dtype=dtype)] * 3, vectors(_STAGES, len(Gate))  # q, k, dO and the gates.
    results = launch.launch(
        "delta_rule_pullback",
        functools.partial(_kernel, job, tokens.normalize),
        grid=(count,),
        warpgroups=PANELS + 2,
        inputs={
            "q": tokens.q,
            "k": tokens.k,
            "dout": dout,
            "live": tokens.live,
            "padded": tokens.padded,
            "spans": table,
            "scale": scale_input(tokens.scale),
            "solve": prepared.solve,
            "gates": prepared.gates,
            "initial": dstates.initial,
            "pool": None,
            "starts": starts,
            # How many chunks each block has added to dQ and dK, and then how many blocks have started.
            "sent": in_place.new_ref(jnp.zeros(count + 1, jnp.int32)) if chained else None,
            **in_rows,
            **kept,
        },
        outputs={
            **fresh,
            "dgates": jax.ShapeDtypeStruct((2, dims.items, CHUNK), jnp.float32),
            "final": dstates.final,
        },
        scratch={
            "ring": Ring.allocate(stage, _STAGES, copies=3 * PANELS + 1, consumers=PANELS + 1),
            "error_tiles": tiles.shared(PANELS, dtype=dtype),
            "dv_tiles": tiles.shared(PANELS, dtype=dtype),
            "state_tiles": tiles.shared(PANELS, PANELS, dtype=dtype),  # Sᵀ
            "dstate_tiles": tiles.shared(PANELS, PANELS, dtype=dtype),
            "solve_tile": tiles.shared(dtype=dtype),
            "weights": tiles.shared(2, dtype=dtype),  # Wq·β, and P or Wk·β.
            "state_sums": vectors(PANELS, 4),  # Three from each consumer. `_save_gates` works in the fourth.
            "column_sums": vectors(2, 4),
            "along": vectors(PANELS, 2) if tokens.normalize else None,
            "ticket": plgpu.SMEM((1,), jnp.int32) if chained else None,
            "ticket_taken": plgpu.Barrier() if chained else None,
            "cleaned": None if tokens.live is None else plgpu.Barrier(num_barriers=_STAGES),
            "solve_loaded": plgpu.Barrier(),
            "errors_loaded": plgpu.Barrier(),
            "states_loaded": plgpu.Barrier(),
            "scored": plgpu.Barrier(),
            "weighed": plgpu.Barrier(),
            "scan_done": plgpu.Barrier(num_arrivals=PANELS),
            "states_done": plgpu.Barrier(num_arrivals=PANELS),
            "met": plgpu.Barrier(num_arrivals=PANELS) if tokens.normalize else None,
        },
    )

    for name, ref in in_rows.items():
        results[name] = _with_tails(in_place.freeze(ref), results[f"{name}_tails"], spans)

    def total(x: jax.Array) -> jax.Array:
        first, *rest = (member.astype(jnp.float32) for member in jnp.split(x, chains))
        return sum(rest, first).astype(dtype) if rest else x

    dg, dbeta = results["dgates"].reshape(2, dims.rows, dims.heads, -1).mT
    dg, dbeta = tokens.in_order(dg), tokens.in_order(dbeta)
    return total(results["dq"]), total(results["dk"]), results["dv"], dg, dbeta, results["final"]


def _with_tails(x: jax.Array, tails: jax.Array, spans: jax.Array) -> jax.Array:
    """Puts the live ones of each span's 64 rows of `tails` in their places."""
    span, row = Span(*spans.T[..., None]), jnp.arange(tails.shape[1], dtype=jnp.int32).reshape(-1, CHUNK)
    place, left = row % CHUNK, span.length % CHUNK
    tokens = jnp.where(place < left, span.start + span.length - left + place, x.shape[1] + row)
    return x.at[:, tokens.ravel()].set(tails, mode="drop", unique_indices=True)


def _kernel(job: Pass, normalize: bool, refs: Refs, index: jax.Array) -> None:
    if refs.sent is not None:

        @pl.when(launch.warpgroup() == PANELS + 1)
        def _() -> None:
            count = job.cuts.total * job.dims.heads
            progress.take_ticket(refs.sent, jnp.int32(count), count, refs.ticket)
            plgpu.barrier_arrive(refs.ticket_taken)

        plgpu.barrier_wait(refs.ticket_taken)

    def locate() -> Block:
        number = index if refs.sent is None else refs.ticket[0]
        return blocks.locate(job, refs, *launch.divide(number, job.dims.heads))

    block, role = locate(), launch.warpgroup()

    def assistant() -> None:
        plgpu.set_max_registers(104, action="decrease")
        pl.when(block.count > 0)(lambda: _assist(block))

    def producer() -> None:
        plgpu.set_max_registers(24, action="decrease")
        pl.when(block.count > 0)(lambda: _produce(block))

    def consumer() -> None:
        plgpu.set_max_registers(192, action="increase")
        # The loop leaves no register for the last store's address. So the block is located again after it, and an
        # empty piece has a store of its own: where both paths share one, ptxas carries that address through the loop.
        pl.when(block.count <= 0)(lambda: blocks.save_last_state(block, blocks.first_state(block)))

        @pl.when(block.count > 0)
        def _() -> None:
            step = functools.partial(_consume, block, normalize)
            dstate = lax.fori_loop(0, block.count, step, blocks.first_state(block))
            blocks.save_last_state(locate(), dstate)

    # With one `pl.when` after another, each role would hold the next one's scalars and barrier phases in registers.
    lax.cond(role < PANELS, consumer, lambda: lax.cond(role == PANELS, assistant, producer))


def _produce(block: Block) -> None:
    refs, dims, row = block.refs, block.job.dims, block.span.row
    key_head, member = launch.divide(block.head, dims.group)
    chain, link = launch.divide(member, _chain(dims))
    index = block.number * dims.heads + block.head

    def fetch_tokens(n: jax.Array) -> None:
        stage = refs.ring.stage(n)
        (q, k, dout, gates), barrier = refs.ring.at(stage), refs.ring.full.at[stage]
        for source, head, target in ((refs.k, key_head, k), (refs.q, key_head, q), (refs.dout, block.head, dout)):
            chunks.fetch_panels(source, row, block.token(n), head * PANELS, target, barrier)
        plgpu.copy_gmem_to_smem(refs.gates.at[block.item(n)], gates, barrier)

    def fetch_solve(n: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(refs.solve.at[block.item(n)], refs.solve_tile, refs.solve_loaded)

    def fetch_kept(n: jax.Array) -> None:
        plgpu.copy_gmem_to_smem(refs.errors.at[block.item(n)], refs.error_tiles, refs.errors_loaded)
        plgpu.copy_gmem_to_smem(refs.states.at[block.item(n)], refs.state_tiles, refs.states_loaded)

    def send(source: Ref, name: str, row: jax.Array, n: jax.Array, head: jax.Array, add: bool = False) -> None:
        def to(target: Ref, first: jax.Array) -> None:
            for panel in range(PANELS):
                columns = target.at[row, :, pl.ds((head * PANELS + panel) * tiles.SIZE, tiles.SIZE)]
                if add:
                    tiles.add_rows(source.at[panel], columns, first)
                else:
                    plgpu.copy_smem_to_gmem(source.at[panel], columns.at[pl.ds(first, CHUNK)])

        whole, tails = lambda: to(getattr(refs, name), block.token(n)), getattr(refs, f"{name}_tails")
        if tails is None:
            whole()
        else:
            is_whole = (block.index(n) + 1) * CHUNK <= block.span.length
            lax.cond(is_whole, whole, lambda: to(tails, block.span.read * CHUNK))

    def send_keys(n: jax.Array) -> None:
        def both(add: bool) -> None:
            for source, name in zip(refs.ring.at(refs.ring.stage(n))[:2], ("dq", "dk"), strict=True):
                send(source, name, chain * dims.rows + row, n, key_head, add)

        if refs.sent is None:
            both(False)
        else:
            lax.cond(link > 0, lambda: both(True), lambda: both(False))

    for fetch in (fetch_tokens, fetch_solve, fetch_kept):
        fetch(jnp.int32(0))
    pl.when(block.count > 1)(lambda: fetch_tokens(jnp.int32(1)))

    @pl.loop(0, block.count)
    def _(n: jax.Array) -> None:
        if_more = pl.when(n + 1 < block.count)
        plgpu.barrier_wait(refs.scan_done)
        send(refs.dv_tiles, "dv", row, n, block.head)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Given `solve`, the consumers overwrite dV.
        if_more(lambda: fetch_solve(n + 1))

        plgpu.barrier_wait(refs.weighed)
        plgpu.barrier_wait(refs.states_done)
        roles.synchronize()  # Or the next chunk could overtake a warp that has yet to see these barriers.
        if_more(lambda: fetch_kept(n + 1))

        if refs.sent is not None:
            pl.when(link > 0)(lambda: progress.wait(refs.sent, index - 1, n + 1))
        refs.ring.wait_released(n)
        send_keys(n)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        pl.when(n + 2 < block.count)(lambda: fetch_tokens(n + 2))
        if refs.sent is not None:

            @pl.when(link < _chain(dims) - 1)
            def _() -> None:
                plgpu.wait_smem_to_gmem(0)
                progress.publish(refs.sent, index, n + 1)

    # Under `lax.scan`, XLA can forget that the kernel writes to the counters, and might then use those zeros again.
    # The barriers of `in_place` would prevent that only at the price of copying every operand out of its stack.
    if refs.sent is not None:
        pl.when(link > 0)(lambda: progress.publish(refs.sent, index - 1, jnp.int32(0)))


def _assist(block: Block) -> None:
    refs, scale = block.refs, read_scale(block.job.scale, block.refs.scale)

    @pl.loop(0, block.count)
    def _(n: jax.Array) -> None:
        stage = refs.ring.stage(n)
        q, k, dout, gates = refs.ring.at(stage)
        if refs.live is None:
            refs.ring.wait(n)
        else:
            blocks.wait_and_clean(block, refs.ring, n, [q, k, dout])
            plgpu.barrier_arrive(refs.cleaned.at[stage])
        scores = _now(chunks.scores(q, k, gates, scale))
        pl.when(n > 0)(lambda: refs.ring.wait_released(n - 1))
        tiles.store(refs.weights.at[1], scores)
        plgpu.commit_smem()
        plgpu.barrier_arrive(refs.scored)

        plgpu.barrier_wait(refs.errors_loaded)
        by_q = _weigh(refs, 0, dout, q, k, gates, tiles.row_vector(gates.at[Gate.Q_NORM]) * scale)
        plgpu.barrier_wait(refs.scan_done)
        by_k = _weigh(refs, 1, refs.dv_tiles, k, k, gates, -tiles.row_vector(gates.at[Gate.K_NORM]))
        plgpu.commit_smem()
        plgpu.barrier_arrive(refs.weighed)

        plgpu.barrier_wait(refs.states_done)
        _save_gates(refs, gates, by_q + by_k, refs.dgates.at[:, block.item(n)])
        refs.ring.release(n)

    refs.ring.wait_released(block.count - 1)


def _weigh(refs: Refs, which: int, dvalues: Ref, readers: Ref, k: Ref, gates: Ref, factor: jax.Array) -> jax.Array:
    """Stores Wq·β (0) or Wk·β (1), and what each token sends through it. Returns what each token receives."""
    weights = chunks.row_products(dvalues, refs.error_tiles) * tiles.by_row(factor) * chunks.decay_matrix(gates)
    weights = masks.lower(weights * chunks.across(gates, Gate.K_NORM), strict=which)
    tiles.store(refs.weights.at[which], weights * chunks.across(gates, Gate.BETA))
    flow = weights * chunks.row_products(readers, k)
    received = _now((flow * chunks.across(gates, Gate.BETA)).sum(1))
    tiles.store_column_sums(refs.column_sums.at[which], flow)
    return received


def _save_gates(refs: Refs, gates: Ref, received: jax.Array, dgates: Ref) -> None:
    """Token t's decay scales every path that starts before t and ends at t or after."""
    reading, writing, carried = (
        sum(tiles.row_vector(refs.state_sums.at[consumer, index]) for consumer in range(PANELS)) for index in range(3)
    )
    sent = sum(tiles.row_vector(refs.column_sums.at[which, warp]) for which in range(2) for warp in range(4))
    beta = tiles.row_vector(gates.at[Gate.BETA])
    paths = [refs.state_sums.at[index, 3] for index in range(2)]
    paths[0][...], paths[1][...] = reading + received - sent * beta + carried, writing * beta + carried
    plgpu.commit_smem()
    later, earlier = (tiles.by_column(tiles.column_vector(path)) for path in paths)
    dgates[0], dgates[1] = masks.select("ge", 1, earlier, later).sum(1), writing + sent


@dataclasses.dataclass(frozen=True)
class _Results:
    """Leaves a step's results in shared memory."""

    refs: Refs
    wanted = True

    def state_operands(self, state: steps.State) -> Sequence[jax.Array]:
        return [tile.astype(self.refs.k.dtype) for tile in state]

    def save_state(self, operands: Sequence[jax.Array | Tile]) -> None:
        for panel, tile in enumerate(operands):
            assert not isinstance(tile, Tile)
            tiles.store(self.refs.dstate_tiles.at[launch.warpgroup(), panel], tile)

    def save_tokens(self, out: jax.Array, errors: jax.Array | None = None) -> None:
        tiles.store(self.refs.dv_tiles.at[launch.warpgroup()], out, transposed=True)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.refs.scan_done)


def _consume(block: Block, normalize: bool, n: jax.Array, dstate: steps.State) -> steps.State:
    refs, stage, own = block.refs, block.refs.ring.stage(n), launch.warpgroup()
    q, k, dout, gates = refs.ring.at(stage)

    def scores() -> Tile:
        plgpu.barrier_wait(refs.scored)
        plgpu.barrier_wait(refs.solve_loaded)
        return Tile(refs.weights.at[1])

    values = lambda: tiles.load(dout.at[own], transposed=True)
    keys = chunks.operands(k)
    chunk = steps.Chunk(chunks.operands(q), keys, keys, Tile(refs.solve_tile), gates, values, scores)
    plgpu.barrier_wait((refs.ring.full if refs.live is None else refs.cleaned).at[stage])
    dstate = steps.reverse(chunk, dstate, _Results(refs))

    q, k = q.at[own], k.at[own]
    dq, dk = _through_states(refs, q, k, dout, gates)

    queue, (of_q, of_k) = wgmma.Queue(), chunks.operands(refs.weights)
    plgpu.barrier_wait(refs.weighed)
    grads = queue.finish(
        queue.start((of_q, Tile(k)), onto=dq),
        queue.start((of_k, Tile(k)), (of_q.T, Tile(q)), (of_k.T, Tile(k)), onto=dk),
    )
    if normalize:
        grads = _project(refs, grads, [q, k], gates)
    else:  # Found anew, the tiles' addresses take no registers while the products run.
        q, k = (panels.at[launch.warpgroup()] for panels in refs.ring.at(stage)[:2])
    plgpu.barrier_wait(refs.states_done)  # The other consumer has read this one's dS, and its scan has read k.
    roles.synchronize()  # Every warp's products have read q and k.
    for grad, tile in zip(grads, (q, k), strict=True):
        tiles.store(tile, grad)
    plgpu.commit_smem()
    refs.ring.release(n)
    return dstate


def _through_states(refs: Refs, q: Ref, k: Ref, dout: Ref, gates: Ref) -> tuple[jax.Array, jax.Array]:
    """What reaches this consumer's key channels of dQ and dK through S and dS. Stores their share of dg and dβ."""
    queue, own = wgmma.Queue(), launch.warpgroup()
    state, dstate = ([ref.at[panel, own] for panel in range(PANELS)] for ref in (refs.state_tiles, refs.dstate_tiles))
    sums, factor = refs.state_sums.at[own], lambda gate: tiles.row_vector(gates.at[gate])

    def start(values: Ref, matrix: Sequence[Ref]) -> wgmma.Pending:
        return queue.start(*zip(chunks.operands(values), map(Tile, matrix), strict=True))

    plgpu.barrier_wait(refs.states_loaded)
    querying = start(dout, state)
    plgpu.barrier_wait(refs.scan_done)
    recalling = start(refs.dv_tiles, state)
    overlap = sum(_now(tiles.row_dots(tiles.load(a), tiles.load(b))) for a, b in zip(state, dstate, strict=True))
    plgpu.barrier_wait(refs.errors_loaded)
    writing = start(refs.error_tiles, dstate)
    sums[2] = overlap * chunks.chunk_decay(gates)

    dq = queue.finish(querying)[0] * tiles.by_row(factor(Gate.QUERY))
    dq, reading = _now((dq, (dq * chunks.wide(q)).sum(1)))
    dk = queue.finish(recalling)[0] * tiles.by_row(-factor(Gate.READ))
    sums[0] = reading + (dk * chunks.wide(k)).sum(1)
    (written,) = queue.finish(writing)
    fade = jnp.exp2(gates[Gate.GAMMA, CHUNK - 1] - factor(Gate.GAMMA)) * factor(Gate.K_NORM)
    sums[1] = (written * chunks.wide(k)).sum(1) * fade
    dk = _now(dk + written * tiles.by_row(factor(Gate.WRITE)))
    plgpu.commit_smem()
    plgpu.barrier_arrive(refs.states_done)
    return dq, dk


def _project(refs: Refs, grads: Sequence[jax.Array], inputs: Sequence[Ref], gates: Ref) -> list[jax.Array]:
    """Turns dQ and dK with the normalising factors held fixed into the whole gradients."""
    own = launch.warpgroup()
    for index, (grad, x) in enumerate(zip(grads, inputs, strict=True)):
        refs.along[own, index] = (grad * chunks.wide(x)).sum(1)
    roles.meet(refs.met)
    projected = []
    for index, gate in enumerate((Gate.Q_NORM, Gate.K_NORM)):
        # Constant indices would give an address that is computed once, and takes a register all through the loop.
        along = sum(tiles.row_vector(refs.along.at[consumer, index]) for consumer in (own, 1 - own))
        norm = tiles.row_vector(gates.at[gate])
        projected.append(grads[index] - chunks.wide(inputs[index]) * tiles.by_row(along * norm * norm))
    return projected
