"""The chunked kernels for sequences laid end to end, whose states live in a pool.

Both passes take `Batch.joined`. Its indices may hold any value: none takes a kernel outside its arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._common import in_place
from jaxkern._common.masking import only
from jaxkern._delta_rule import sequences
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks, residuals, sweep
from jaxkern._delta_rule.mosaic.channels import levels
from jaxkern._delta_rule.sequences import CHUNK, Span
from jaxkern._flash.scale import Scale


def _tokens(args: Any, rows: int, scale: Scale, normalize: bool) -> tuple[chunks.Tokens, Span[jax.Array]]:
    q, k, v, _, _, pool, starts, lengths, reads, writes, _ = args
    span = sequences.in_bounds(starts, lengths, reads, writes, len(q), len(pool))
    span, origins, live = sequences.cut_into_chunks(span, len(q), rows)
    dims = chunks.Dims(1, len(origins), k.shape[1], v.shape[1], k.shape[2], v.shape[2])
    q, k = (chunks.to_panels(x[None], dims.key_panels) for x in (q, k))
    return chunks.Tokens(dims, q, k, scale, normalize, live[None].astype(jnp.float32), origins), span


def ragged(
    *args: Any, rows: int, longest: int, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig, keep: bool
) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """The output, the pool and, with `keep`, what `ragged_backward` needs."""
    (tokens, span), (v, g, beta, pool) = _tokens(args, rows, scale, normalize_qk), args[2:6]
    assert tokens.origins is not None and tokens.live is not None
    dims, slots = tokens.dims, in_place.new_ref(pool)
    positions = jnp.minimum(tokens.origins[:, None] + jnp.arange(CHUNK, dtype=jnp.int32), len(v) - 1)
    live, tokens = tokens.live != 0, levels.with_gates(tokens, g[None])
    by_chunk = lambda x: only(live, x[None, positions])
    prepared = sweep.prepare_chunks(tokens, by_chunk(g) if tokens.log_decay is None else None, by_chunk(beta))
    spans, values, states = (
        jnp.stack(span, axis=1),
        chunks.to_panels(v[None], dims.value_panels),
        chunks.States(pool=slots),
    )
    results = sweep.sweep(
        tokens, prepared, spans, values, states, longest=pl.cdiv(longest, CHUNK), config=config, keep=keep
    )
    out = chunks.from_panels(results["out"][0], dims.heads, dims.value_size)
    return out, in_place.freeze(slots), residuals.keep(dims, results | prepared._asdict()) if keep else ()


def ragged_backward(
    *args: Any, rows: int, longest: int, scale: Scale, normalize_qk: bool, config: DeltaRuleConfig
) -> tuple[jax.Array, ...]:
    """The tokens' gradients, and each running sequence's first state's.

    After the batch, `args` holds what `ragged` kept, and the cotangents of the output and of the last states.
    """
    *batch, kept, dout, dlast = args
    tokens, span = _tokens(batch, rows, scale, normalize_qk)
    spans = jnp.stack(sequences.with_own_states(span), axis=1)
    return residuals.pull_back(tokens, batch[3][None], kept, spans, dout[None], dlast, pl.cdiv(longest, CHUNK), config)
