"""Splits `exp(γi − γj)`, for `i > j`, into a factor for each token, neither of them above 1.

At level `n` the chunk is cut into blocks of `2·2ⁿ` tokens. Each pair of tokens has one level at which `j` is in a
block's earlier half and `i` in its later half. With `m` the last token of the earlier half, the factors are
`exp(γi − γm)` and `exp(γm − γj)`. So one tile of factors serves all pairs of a level, and six levels serve a chunk.

Each exponent is a sum of log decays over a range of tokens: the product of a matrix of ones and zeros with `g`, on the
tensor cores. All its terms have one sign, so float16 terms leave a factor within 2e-4, whatever came before them.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common.floats import LOG2_E
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.mosaic.chunks import Tokens
from jaxkern._delta_rule.sequences import CHUNK, WIPE
from jaxkern._gpu import fragments, masks
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import tiles, wgmma
from jaxkern._gpu.sm90.wgmma import Tile

COUNT = CHUNK.bit_length() - 1


def with_gates(tokens: Tokens, g: jax.Array) -> Tokens:
    """Adds the natural log decay `g`, if it is `[rows, T, heads, K]`."""
    if g.ndim == 3:
        return tokens
    narrow = jnp.maximum(g * LOG2_E, WIPE).astype(jnp.float16)
    return dataclasses.replace(tokens, log_decay=chunks.to_panels(narrow, tokens.dims.key_panels))


def inputs(tokens: Tokens) -> dict[str, Any]:
    """What `fetch` and `clean` read."""
    return {name: getattr(tokens, name) for name in ("q", "k", "log_decay", "live", "padded", "origins")}


def first_token(refs: Refs, chunk: jax.Array) -> jax.Array:
    return chunk * CHUNK if refs.origins is None else refs.origins[chunk]


def fetch(refs: Refs, dims: chunks.Dims, row: jax.Array, chunk: jax.Array, head: jax.Array, panel: Any) -> None:
    """Starts to fill `q_tiles`, `k_tiles` and `g_tiles`, from `panel` of the head on. They arrive on `loaded`."""
    key_head = jax.lax.div(head, jnp.int32(dims.group))
    sources = (refs.q, key_head, refs.q_tiles), (refs.k, key_head, refs.k_tiles), (refs.log_decay, head, refs.g_tiles)
    for source, own, target in sources:
        chunks.fetch_panels(source, row, first_token(refs, chunk), own * dims.key_panels + panel, target, refs.loaded)


def clean(refs: Refs, row: jax.Array, chunk: jax.Array, *panels: Ref) -> None:
    """Zeroes the rows of padding in these rows of tiles."""
    if refs.live is None:
        return

    @pl.when(refs.padded[row, chunk] != 0)
    def _() -> None:
        live = tiles.row_vector(refs.live.at[row, chunk])
        for ref in panels:
            tiles.keep_rows(ref, live)
        plgpu.commit_smem()


class Range(NamedTuple):
    """For each token, the tokens `[first, end)`."""

    first: jax.Array
    end: jax.Array

    def keep(self, x: jax.Array) -> jax.Array:
        return masks.keep_columns(x, self.first, self.end, 0.0)

    def ones(self) -> jax.Array:
        return self.keep(tiles.full(1))

    def sum(self, tile: Ref) -> jax.Array:
        """For each token, the sum of its range's rows of a shared tile."""
        return wgmma.product((self.ones(), Tile(tile)))

    def factor(self, log_decay: Ref) -> jax.Array:
        return jnp.exp2(self.sum(log_decay))


def before(*, inclusive: bool) -> Range:
    token = fragments.numbers()
    return Range(token * 0, token + int(inclusive))


def after(*, inclusive: bool) -> Range:
    token = fragments.numbers()
    return Range(token + int(not inclusive), token * 0 + CHUNK)


class Level(NamedTuple):
    later: jax.Array  # Whether each token is in its block's later half.
    decay: Range  # The tokens whose decay is in each token's factor.
    reach: Range  # The transpose: the tokens whose factors hold each token's decay.
    pairs: Range  # For a token of a later half, the earlier half. Empty for the rest.


def level(n: jax.Array) -> Level:
    token, half = fragments.numbers(), jnp.int32(1) << n
    start, later = token & -2 * half, (token & half) != 0
    middle = start + half
    return Level(
        later,
        decay=Range(jnp.minimum(token + 1, middle), jnp.maximum(token + 1, middle)),
        reach=Range(jnp.where(later, token, start), jnp.where(later, middle + half, token)),
        pairs=Range(start, jnp.where(later, middle, start)),
    )
