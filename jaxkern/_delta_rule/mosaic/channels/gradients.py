"""The gradients of q, k, g and beta, once both scans have run.

With S the state that a chunk starts from, and dS the gradient of the one that it ends with:

    dQs = query ⊙ dO Sᵀ        dKs = −read ⊙ dV Sᵀ        dKw = write ⊙ E dSᵀ
    Wq  = query·lower(dO Eᵀ)·rk                           Wk  = −rk·strict_lower(dV Eᵀ)·rk

Each level takes its pairs of Wq·β and Wk·β back to its scaled q and k. Wherever an operand is `x ⊙ exp(sum of g)`, its
product with its own gradient goes to every token of that sum. So dg is made of no differences, and stays accurate under
strong decay.

A block of one warpgroup takes 64 key channels of a chunk of one value head, and holds their dQ, dK and dg in registers.
The operands of the sums over value channels stream through the shared tiles that then hold Wq and serve each level.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic import gradients as one_gate
from jaxkern._delta_rule.mosaic.channels import levels
from jaxkern._delta_rule.mosaic.chunks import DECAYS, Gate, Tokens
from jaxkern._delta_rule.sequences import CHUNK
from jaxkern._gpu import fragments, launch, masks, smem
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Tile

type Sums = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # dQ, dK, dg and dβ.
_STREAMED = 5  # dO, dV, E, Sᵀ and dSᵀ.
_now = lax.optimization_barrier  # Stops the compiler putting off a sum, which would keep its terms in registers.


def gradients(tokens: Tokens, **operands: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """As for one gate, but dg is `[rows, T, heads, K]`."""
    dims, dtype = tokens.dims, tokens.q.dtype
    shape = dims.rows, dims.chunks * CHUNK, dims.heads * dims.key_panels * tiles.SIZE
    results = launch.launch(
        "delta_rule_gradients_channels",
        functools.partial(_kernel, dims),
        grid=(dims.rows, dims.chunks, dims.heads, dims.key_panels),
        inputs=levels.inputs(tokens) | operands,
        outputs={
            "dq": jax.ShapeDtypeStruct(shape, dtype),
            "dk": jax.ShapeDtypeStruct(shape, dtype),
            "dg": jax.ShapeDtypeStruct(shape, jnp.float32),
            "dbeta": jax.ShapeDtypeStruct((dims.key_panels, dims.items, CHUNK), jnp.float32),
        },
        scratch={
            "q_tiles": tiles.shared(1, dtype=dtype),
            "k_tiles": tiles.shared(1, dtype=dtype),
            "g_tiles": tiles.shared(1, dtype=jnp.float16),
            "work": tiles.shared(_STREAMED - 1, 1, dtype=dtype),
            "written": smem.tiled_float32(*tiles.SHAPE),  # It would spill.
            "weights": tiles.shared(2, dtype=dtype),  # Wq and Wk.
            "dexponents": tiles.shared(2, dtype=jnp.bfloat16),  # bfloat16 for its range.
            "table": plgpu.SMEM((len(Gate), CHUNK), jnp.float32),
            "carried": plgpu.SMEM((CHUNK,), jnp.float32),
            "loaded": plgpu.Barrier(num_arrivals=4),
            "streamed": plgpu.Barrier(num_arrivals=_STREAMED),
        },
    )

    def for_key_heads(x: jax.Array, dx: jax.Array) -> jax.Array:
        dx = (
            tokens.in_order(dx)
            .reshape(*x.shape[:2], dims.key_heads, dims.group, -1)
            .sum(3, jnp.float32)
            .reshape(x.shape)
        )
        return (one_gate.project(tokens, x, dx) if tokens.normalize else dx).astype(dtype)

    dg = chunks.from_panels(tokens.in_order(results["dg"]), dims.heads, dims.key_size)
    dbeta = tokens.in_order(results["dbeta"].sum(0).reshape(dims.rows, dims.heads, -1).mT)
    return for_key_heads(tokens.q, results["dq"]), for_key_heads(tokens.k, results["dk"]), dg, dbeta


def _kernel(dims: chunks.Dims, refs: Refs, row: jax.Array, chunk: jax.Array, head: jax.Array, panel: jax.Array) -> None:
    item = dims.item(row, head, chunk)
    levels.fetch(refs, dims, row, chunk, head, panel)
    plgpu.copy_gmem_to_smem(refs.gates.at[item], refs.table, refs.loaded)
    *through_states, written, of_q, of_k, overlap = _stream(dims, refs, row, chunk, head, panel)
    refs.written[...] = written
    plgpu.commit_smem()
    plgpu.barrier_wait(refs.loaded)

    k_norm = chunks.across(refs.table, Gate.K_NORM)
    tiles.store(refs.weights.at[0], of_q * chunks.down(refs.table, Gate.QUERY) * k_norm)
    tiles.store(refs.weights.at[1], of_k * -chunks.down(refs.table, Gate.READ) * k_norm)
    refs.carried[...] = overlap * tiles.row_vector(refs.table.at[jnp.where(panel == 0, *map(int, DECAYS))])
    levels.clean(refs, row, chunk, refs.q_tiles, refs.k_tiles, refs.g_tiles)
    sums = _through_states(refs, *through_states)
    dq, dk, dg, dbeta = _own_pairs(refs, lax.fori_loop(0, levels.COUNT, functools.partial(_add_level, refs), sums))
    plgpu.commit_smem()  # Every warp has read q and k, whose tiles take their gradients.

    corner = row, chunk * CHUNK, head * dims.key_panels + panel
    chunks.panel(refs.dg, *corner)[...] = dg + tiles.by_column(tiles.column_vector(refs.carried))
    refs.dbeta[panel, item] = dbeta
    for grad, tile, target in ((dq, refs.q_tiles.at[0], refs.dq), (dk, refs.k_tiles.at[0], refs.dk)):
        tiles.store(tile, grad)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(tile, chunks.panel(target, *corner))
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _stream(
    dims: chunks.Dims, refs: Refs, row: jax.Array, chunk: jax.Array, head: jax.Array, panel: jax.Array
) -> tuple[jax.Array, ...]:
    """The sums over value channels: dO Sᵀ, dV Sᵀ, E dSᵀ, dO Eᵀ, dV Eᵀ, and that of S ⊙ dS for each key channel."""
    item, operands = dims.item(row, head, chunk), [Tile(refs.work.at[n, 0]) for n in range(_STREAMED - 1)]
    operands.append(Tile(refs.weights.at[0]))
    dout, dv, errors, state, dstate = operands
    terms = (dout, state), (dv, state), (errors, dstate), (dout, errors.T), (dv, errors.T)

    def add(n: jax.Array, carry: tuple) -> tuple:
        *sums, overlap = carry
        sources = (
            chunks.panel(refs.dout, row, levels.first_token(refs, chunk), head * dims.value_panels + n),
            chunks.panel(refs.dv, row, chunk * CHUNK, head * dims.value_panels + n),
            refs.errors.at[item, n],
            refs.states.at[item, n, panel],
            refs.dstates.at[item, n, panel],
        )
        for source, target in zip(sources, operands, strict=True):
            plgpu.copy_gmem_to_smem(source, target.ref, refs.streamed)
        plgpu.barrier_wait(refs.streamed)
        levels.clean(refs, row, chunk, refs.work.at[0])
        overlap = _now(overlap + tiles.row_dots(*(tiles.load(x.ref, transposed=True) for x in (state, dstate))))
        sums = wgmma.finish(*(wgmma.start(term, onto=onto) for term, onto in zip(terms, sums, strict=True)))
        plgpu.commit_smem()  # Every warp has read the tiles that the next copies overwrite.
        return *sums, overlap

    return lax.fori_loop(0, dims.value_panels, add, (*[tiles.zeros()] * len(terms), fragments.zeros(CHUNK)))


def _spread(refs: Refs, *reaches: levels.Range, onto: jax.Array | None = None) -> jax.Array:
    """For each token's dg, the gradients in `dexponents` of the exponents that hold its decay."""
    plgpu.commit_smem()
    terms = zip(reaches, chunks.operands(refs.dexponents), strict=True)
    return wgmma.product(*((reach.ones(), tile) for reach, tile in terms), onto=onto)


def _through_states(refs: Refs, queried: jax.Array, recalled: jax.Array) -> Sums:
    q, k, g, table = refs.q_tiles.at[0], refs.k_tiles.at[0], refs.g_tiles.at[0], refs.table
    since_start = levels.before(inclusive=True).factor(g)
    dq = queried * since_start * chunks.down(table, Gate.QUERY)
    dq, dk = _now((dq, recalled * since_start * -chunks.down(table, Gate.READ)))
    tiles.store(refs.dexponents.at[0], dq * chunks.wide(q) + dk * chunks.wide(k))

    until_end = levels.after(inclusive=False).factor(g) * chunks.down(table, Gate.K_NORM)
    written = _now(plgpu.load(refs.written, layout=fragments.MATRIX) * until_end)
    writing, beta = written * chunks.wide(k), chunks.down(table, Gate.BETA)
    dk, dbeta = _now((dk + written * beta, writing.sum(1)))
    tiles.store(refs.dexponents.at[1], writing * beta)
    return dq, dk, _spread(refs, levels.after(inclusive=True), levels.before(inclusive=False)), dbeta


def _own_pairs(refs: Refs, sums: Sums) -> Sums:
    """Adds P's diagonal, which has no decay."""
    (dq, dk, dg, dbeta), weight = sums, masks.diagonal(chunks.wide(refs.weights.at[0]))
    q, k = chunks.wide(refs.q_tiles.at[0]), chunks.wide(refs.k_tiles.at[0])
    factor = tiles.by_row(weight * tiles.row_vector(refs.table.at[Gate.BETA]))
    return _now((dq + k * factor, dk + q * factor, dg, dbeta + weight * (q * k).sum(1)))


def _add_level(refs: Refs, n: jax.Array, sums: Sums) -> Sums:
    """A token of an earlier half is only ever a pair's `j`, so it can carry β in its scaled k."""
    (dq, dk, dg, dbeta), level, q, k = sums, levels.level(n), refs.q_tiles.at[0], refs.k_tiles.at[0]
    scaled_q, scaled_k, of_q, of_k = (Tile(refs.work.at[index, 0]) for index in range(4))
    beta = tiles.by_row(jnp.where(level.later, 1.0, tiles.row_vector(refs.table.at[Gate.BETA])))
    for index, target in enumerate((of_q, of_k)):
        tiles.store(target.ref, level.pairs.keep(chunks.wide(refs.weights.at[index])))
    factor = level.decay.factor(refs.g_tiles.at[0])
    tiles.store(scaled_q.ref, chunks.wide(q) * factor)
    tiles.store(scaled_k.ref, chunks.wide(k) * factor * beta)
    plgpu.commit_smem()

    by_q = _now(wgmma.product((of_q, scaled_k)) * factor)
    dq = _now(dq + by_q)
    tiles.store(refs.dexponents.at[0], by_q * chunks.wide(q))
    by_k = wgmma.product((of_k, scaled_k), (of_k.T, scaled_k), (of_q.T, scaled_q)) * factor
    dk, by_k = _now((dk + by_k * beta, by_k))
    sent = by_k * chunks.wide(k)
    dbeta = _now(dbeta + jnp.where(level.later, 0.0, sent.sum(1)))
    tiles.store(refs.dexponents.at[1], sent * beta)
    return dq, dk, _spread(refs, level.reach, level.reach, onto=dg), dbeta
