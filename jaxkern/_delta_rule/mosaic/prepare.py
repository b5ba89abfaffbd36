"""The part of the chunked form that does not depend on the state: each chunk's WY factors, its gates and `solve`.

A block of one warpgroup takes a chunk of one key head, computes K Kᵀ once, and then serves that head's value heads in
turn. The inverse is a long chain of small dependent products, so the kernel is kept light enough in registers and
shared memory for several blocks to share an SM and hide each other's waits.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic.chunks import Gate, Prepared, Tokens
from jaxkern._delta_rule.sequences import CHUNK, WIPE
from jaxkern._flash.scale import Scale, read_scale, scale_input
from jaxkern._gpu import fragments, launch, masks, roles
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import strips, tiles


def raw_gates(log_decay: jax.Array, beta: jax.Array) -> jax.Array:
    """`[items, 2, 64]`, from natural `log_decay` and `beta` as `[rows, chunks, 64, heads]`, both zero on padding."""
    return jnp.stack([jnp.maximum(log_decay * LOG2_E, WIPE), beta]).transpose(1, 4, 2, 0, 3).reshape(-1, 2, CHUNK)


def result_types(dims: chunks.Dims, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """The fields of `Prepared`."""
    return {
        "solve": jax.ShapeDtypeStruct((dims.items, *tiles.SHAPE), dtype),
        "gates": jax.ShapeDtypeStruct((dims.items, len(Gate), CHUNK), jnp.float32),
        "growth": jax.ShapeDtypeStruct((dims.items,), jnp.float32),
    }


def prepare(tokens: Tokens, log_decay: jax.Array, beta: jax.Array) -> Prepared:
    """Takes the arguments of `raw_gates`."""
    dims, dtype = tokens.dims, tokens.k.dtype
    panels = tiles.shared(dims.key_panels, dtype=dtype)
    results = launch.launch(
        "delta_rule_prepare",
        functools.partial(_kernel, dims, tokens.scale),
        grid=(dims.rows, dims.chunks, dims.key_heads),
        inputs={
            "q": tokens.q if tokens.normalize else None,
            "k": tokens.k,
            "raw": raw_gates(log_decay, beta),
            "live": tokens.live,
            "origins": tokens.origins,
            "scale": scale_input(tokens.scale),
        },
        outputs=result_types(dims, dtype),
        scratch={
            "q_tiles": panels if tokens.normalize else None,
            "k_tiles": panels,
            "work": tiles.shared(dtype=jnp.float16),
            "solve_tile": tiles.shared(dtype=dtype),
            "table": plgpu.SMEM((len(Gate), CHUNK), jnp.float32),
            "ring": Ring.allocate(plgpu.SMEM((2, 2, CHUNK), jnp.float32), 2, copies=1, consumers=0),
            "loaded": plgpu.Barrier(num_arrivals=dims.key_panels * (1 + tokens.normalize)),
        },
    )
    return Prepared(**results)


def _kernel(dims: chunks.Dims, scale: Scale, refs: Refs, row: jax.Array, chunk: jax.Array, group: jax.Array) -> None:
    token = chunk * CHUNK if refs.origins is None else refs.origins[chunk]
    for source, target in ((refs.k, refs.k_tiles), (refs.q, refs.q_tiles)):
        if source is not None:
            chunks.fetch_panels(source, row, token, group * dims.key_panels, target, refs.loaded)

    def item_of(member: Any) -> jax.Array:
        return dims.item(row, group * dims.group + member, chunk)

    def fetch_raw(member: Any) -> None:
        refs.ring.fill(member, refs.raw.at[item_of(member)])

    fetch_raw(0)
    live = None if refs.live is None else refs.live.at[row, chunk]
    plgpu.barrier_wait(refs.loaded)

    keys = key_head(refs.q_tiles, refs.k_tiles, refs.table, live)

    @pl.loop(0, dims.group)
    def _(member: jax.Array) -> None:
        pl.when(member + 1 < dims.group)(lambda: fetch_raw(member + 1))
        raw = refs.ring.at(refs.ring.wait(member))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        growth = value_head(keys, raw, read_scale(scale, refs.scale), refs.table, refs.solve_tile, refs.work)
        save(refs, item_of(member), refs.table, refs.solve_tile, growth)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


class Keys(NamedTuple):
    """What the value heads of a key head share."""

    minus_gram: jax.Array  # −strict_lower(rk·K Kᵀ·rk)
    k_square: jax.Array
    k_norm: jax.Array
    q_norm: jax.Array


def norms(q: Ref | None, k: Ref, table: Ref, live: Ref | None = None) -> tuple[jax.Array, ...]:
    """K Kᵀ, its diagonal, and the factors that normalise k and q, which also go in `table`. Without `q`, they are 1."""
    ones = plgpu.layout_cast(jnp.ones(CHUNK, jnp.float32), fragments.ROW)
    q_norm = ones if q is None else jax.lax.rsqrt(masks.diagonal(_gram(q, live)) + 1e-6)
    table[Gate.Q_NORM] = q_norm
    gram = _gram(k, live)
    k_square = masks.diagonal(gram)
    k_norm = ones if q is None else jax.lax.rsqrt(k_square + 1e-6)
    table[Gate.K_NORM] = k_norm
    return gram, k_square, k_norm, q_norm


def key_head(q: Ref | None, k: Ref, table: Ref, live: Ref | None = None) -> Keys:
    """Takes the arguments of `norms`."""
    gram, k_square, k_norm, q_norm = norms(q, k, table, live)
    minus_gram = gram * tiles.by_row(-k_norm)
    if q is not None:
        plgpu.commit_smem()
        minus_gram *= chunks.across(table, Gate.K_NORM)
    return Keys(masks.lower(minus_gram, strict=True), k_square, k_norm, q_norm)


def value_head(keys: Keys, raw: Ref, scale: Scale, table: Ref, solve: Ref, work: Ref) -> jax.Array:
    """Fills the rest of `table`, and `solve`, and returns the chunk's growth. `work` is a float16 tile."""
    minus_gram, k_square, k_norm, q_norm = keys
    log_decay, beta = tiles.row_vector(raw.at[0]), tiles.row_vector(raw.at[1])
    gamma = masks.lower(tiles.by_column(tiles.column_vector(raw.at[0]))).sum(1)
    # A token multiplies the state by exp(g)·(I − β k kᵀ), and log2(x) ≤ (x − 1)·log2(e).
    stretch = jnp.abs(1 - beta * k_square * k_norm * k_norm)
    table[Gate.GAMMA], table[Gate.BETA] = gamma, beta
    table[Gate.GROWTH] = log_decay + jnp.maximum(stretch - 1, 0) * LOG2_E
    table[Gate.READ] = jnp.exp2(gamma) * k_norm
    table[Gate.QUERY] = jnp.exp2(gamma) * q_norm * scale
    plgpu.commit_smem()
    growth = tiles.column_vector(table.at[Gate.GROWTH]).sum()
    table[Gate.WRITE] = jnp.exp2(table[Gate.GAMMA, CHUNK - 1] - gamma) * k_norm * beta

    minus_lower = minus_gram * chunks.decay_matrix(table) * chunks.across(table, Gate.BETA)
    tiles.store(solve, invert(minus_lower, work))
    plgpu.commit_smem()
    return growth


def save(refs: Refs, item: jax.Array, table: Ref, solve: Ref, growth: jax.Array) -> None:
    """Starts writing an item of the outputs that `result_types` describes."""
    plgpu.copy_smem_to_gmem(table, refs.gates.at[item])
    plgpu.copy_smem_to_gmem(solve, refs.solve.at[item])
    refs.growth[item] = growth


def _gram(panels: Ref, live: Ref | None) -> jax.Array:
    """X Xᵀ, with zeros in the rows and columns of padding."""
    gram = chunks.row_products(panels, panels)
    if live is None:
        return gram
    return jnp.where(tiles.by_row(tiles.row_vector(live)) * tiles.by_column(tiles.column_vector(live)) != 0, gram, 0)


def invert(minus_lower: jax.Array, work: Ref) -> jax.Array:
    """(I + L)⁻¹ from −L, for a strictly lower triangular L, with float16 operands.

    Both steps are as stable as plain substitution, which a Neumann series is not when keys repeat.
    """
    tiles.store(work, masks.select("eq", 0, tiles.full(1), minus_lower))

    # Each warp inverts its diagonal block. X starts as the inverses of the 2 × 2 squares, and a round merges these in
    # pairs: X ← X − X·L_off·X, where L_off is the square of L between the two.
    block = strips.load_diagonal(work)
    x = strips.keep_squares(block, 1, off_diagonal=False)
    for level in (1, 2, 3):
        left = strips.blockwise_product(x, strips.keep_squares(block, level, off_diagonal=True))
        x += strips.blockwise_product(left.astype(jnp.float16), x).astype(jnp.float16)
    strips.store_diagonal(work, x)
    roles.synchronize()

    # Then it finds its 16 rows of the inverse by substitution, a block at a time from the right.
    identity = masks.select("eq", 0, tiles.full(1), tiles.zeros())
    solved: dict[int, jax.Array] = {}
    for column in reversed(range(CHUNK // strips.WIDTH)):
        rest = identity[:, column * strips.WIDTH : (column + 1) * strips.WIDTH]
        for row, strip in solved.items():
            rest = strips.times_block(strip.astype(jnp.float16), work, row, column, onto=rest)
        solved[column] = strips.times_block(rest.astype(jnp.float16), work, column, column)
    return jnp.concatenate([solved[column] for column in sorted(solved)], axis=1)
