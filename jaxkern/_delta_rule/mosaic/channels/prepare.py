"""Each chunk's operands for the scan: Qs, Ks and Kw, P, `solve`, and the table of gates.

A block of one warpgroup takes a chunk of one value head. It holds the two matrices of pairs in registers, and adds a
level to them at a time, from scaled copies of q and k in shared memory. Two blocks fit on an SM, and hide each other's
waits.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic import prepare as one_gate
from jaxkern._delta_rule.mosaic.channels import levels
from jaxkern._delta_rule.mosaic.chunks import DECAYS, Gate, Prepared, Tokens
from jaxkern._delta_rule.sequences import CHUNK
from jaxkern._flash.scale import Scale, read_scale, scale_input
from jaxkern._gpu import launch, masks, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.sm90 import tiles


def prepare(tokens: Tokens, beta: jax.Array) -> Prepared:
    """`beta` is `[rows, chunks, 64, heads]`, and zero on padding."""
    dims, dtype = tokens.dims, tokens.k.dtype
    panels = functools.partial(tiles.shared, dims.key_panels)
    results = launch.launch(
        "delta_rule_prepare_channels",
        functools.partial(_kernel, dims, tokens.scale, tokens.normalize),
        grid=(dims.rows, dims.chunks, dims.heads),
        inputs=levels.inputs(tokens)
        | {"scale": scale_input(tokens.scale), "beta": beta.transpose(0, 3, 1, 2).reshape(-1, CHUNK)},
        outputs={
            **one_gate.result_types(dims, dtype),
            "decayed": jax.ShapeDtypeStruct((dims.items, 3, dims.key_panels, *tiles.SHAPE), dtype),
            "products": jax.ShapeDtypeStruct((dims.items, *tiles.SHAPE), dtype),
        },
        scratch={
            **{name: panels(dtype=dtype) for name in ("q_tiles", "k_tiles", "scaled_q", "scaled_k")},
            "g_tiles": panels(dtype=jnp.float16),
            "solve_tile": tiles.shared(dtype=dtype),
            "table": plgpu.SMEM((len(Gate), CHUNK), jnp.float32),
            "stretch": plgpu.SMEM((CHUNK,), jnp.float32),
            "loaded": plgpu.Barrier(num_arrivals=3 * dims.key_panels),
        },
    )
    return Prepared(**results)


def _kernel(
    dims: chunks.Dims, scale: Scale, normalize: bool, refs: Refs, row: jax.Array, chunk: jax.Array, head: jax.Array
) -> None:
    item, table = dims.item(row, head, chunk), refs.table
    levels.fetch(refs, dims, row, chunk, head, 0)
    beta = tiles.row_vector(refs.beta.at[item])
    plgpu.barrier_wait(refs.loaded)
    levels.clean(refs, row, chunk, refs.q_tiles, refs.k_tiles, refs.g_tiles)

    _, k_square, k_norm, q_norm = one_gate.norms(refs.q_tiles if normalize else None, refs.k_tiles, table)
    table[Gate.BETA], table[Gate.READ], table[Gate.WRITE], table[Gate.QUERY] = (
        beta,
        k_norm,
        k_norm * beta,
        q_norm * read_scale(scale, refs.scale),
    )
    # As for one gate, with each token's slowest channel for its decay.
    slowest = functools.reduce(jnp.maximum, [chunks.wide(tile.ref).max(1) for tile in chunks.operands(refs.g_tiles)])
    refs.stretch[...] = slowest + jnp.maximum(jnp.abs(1 - beta * k_square * k_norm * k_norm) - 1, 0) * LOG2_E

    diagonal = masks.select("eq", 0, chunks.row_products(refs.q_tiles, refs.k_tiles), tiles.zeros())
    qk, kk = lax.fori_loop(0, levels.COUNT, functools.partial(_add_level, refs), (diagonal, tiles.zeros()))
    roles.synchronize()  # Every warp's products have read the scaled tiles.
    written = chunks.across(table, Gate.WRITE)
    tiles.store(refs.scaled_q.at[0], qk * chunks.down(table, Gate.QUERY) * written)
    minus_lower = kk * -chunks.down(table, Gate.READ) * written

    _decay_operands(refs)
    for n, source in enumerate((refs.q_tiles, refs.k_tiles, refs.scaled_k)):
        plgpu.copy_smem_to_gmem(source, refs.decayed.at[item, n])
    plgpu.copy_smem_to_gmem(refs.scaled_q.at[0], refs.products.at[item])
    tiles.store(refs.solve_tile, one_gate.invert(minus_lower, refs.g_tiles.at[0]))
    plgpu.commit_smem()
    one_gate.save(refs, item, table, refs.solve_tile, tiles.column_vector(refs.stretch).sum())
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _add_level(refs: Refs, n: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    level = levels.level(n)
    roles.synchronize()  # Every warp's products have read the last level's tiles.
    for panel in range(refs.k_tiles.shape[0]):
        factor = level.decay.factor(refs.g_tiles.at[panel])
        for source, target in ((refs.q_tiles, refs.scaled_q), (refs.k_tiles, refs.scaled_k)):
            tiles.store(target.at[panel], chunks.wide(source.at[panel]) * factor)
    plgpu.commit_smem()
    qk = sums[0] + level.pairs.keep(chunks.row_products(refs.scaled_q, refs.scaled_k))
    return qk, sums[1] + level.pairs.keep(chunks.row_products(refs.scaled_k, refs.scaled_k))


def _decay_operands(refs: Refs) -> None:
    """Leaves Qs and Ks in the tiles of q and k, Kw in `scaled_k`, and exp(γlast) in the table."""
    for panel in range(refs.k_tiles.shape[0]):
        q, k, g = (ref.at[panel] for ref in (refs.q_tiles, refs.k_tiles, refs.g_tiles))
        gamma, rest = levels.before(inclusive=True).sum(g), levels.after(inclusive=False).sum(g)
        refs.table[DECAYS[panel]] = jnp.exp2(masks.diagonal(gamma + rest))  # Every row of the sum is γlast.
        tiles.store(refs.scaled_k.at[panel], chunks.wide(k) * jnp.exp2(rest))
        since_start = jnp.exp2(gamma)
        for tile in (q, k):
            tiles.store(tile, chunks.wide(tile) * since_start)
    plgpu.commit_smem()
