"""The kernels for a batch of equally long rows: `[B, T, ...]` arrays in, and out."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._common.masking import only
from jaxkern._delta_rule import sequences
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks, recurrent, residuals, sweep
from jaxkern._delta_rule.mosaic.channels import levels
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Tokens
from jaxkern._flash.scale import Scale


def _by_chunk(x: jax.Array) -> jax.Array:
    """`[B, T, ...]` to `[B, chunks, 64, ...]`, padded with zeros."""
    padding = [(0, 0), (0, -x.shape[1] % CHUNK)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding).reshape(len(x), -1, CHUNK, *x.shape[2:])


def _tokens(
    q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array | None, scale: Scale, normalize: bool
) -> Tokens:
    rows, length, key_heads, key_size = k.shape
    dims = chunks.Dims(rows, pl.cdiv(length, CHUNK), key_heads, v.shape[2], key_size, v.shape[3])
    live = None if segment_ids is None else _by_chunk((segment_ids >= 0).astype(jnp.float32))
    q, k = (chunks.to_panels(x, dims.key_panels) for x in (q, k))
    return Tokens(dims, q, k, scale, normalize, live)


def _state_type(dims: chunks.Dims) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((dims.rows, dims.heads, dims.key_size, dims.value_size), jnp.float32)


def forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    segment_ids: jax.Array | None,
    *,
    scale: Scale,
    normalize_qk: bool,
    config: DeltaRuleConfig,
    keep: bool,
) -> tuple[jax.Array, jax.Array, tuple[jax.Array, ...]]:
    """The output, the last state and, with `keep`, what `backward` needs. Only the chunked form keeps that."""
    tokens = _tokens(q, k, v, segment_ids, scale, normalize_qk)
    dims, length = tokens.dims, q.shape[1]
    spans, g = sequences.whole_rows(dims.rows, length), sequences.with_documents(g, segment_ids)
    states = chunks.States(state, _state_type(dims))
    if not keep and sequences.is_recurrent(config, length):
        live = None if segment_ids is None else (segment_ids >= 0).astype(jnp.int32)
        out, final = recurrent.recurrent(
            q, k, v, g, beta, spans, states, scale=scale, normalize=normalize_qk, config=config, live=live
        )
        assert final is not None
        return out, final, ()

    if segment_ids is not None:
        beta = jnp.where(segment_ids[..., None] >= 0, beta, 0)
    values = chunks.to_panels(v, dims.value_panels)
    tokens = levels.with_gates(tokens, g)
    log_decay = _by_chunk(g) if tokens.log_decay is None else None
    results = sweep.forward(tokens, log_decay, _by_chunk(beta), spans, values, states, config=config, keep=keep)
    out = chunks.from_panels(results["out"], dims.heads, dims.value_size)
    return out, results["final"], residuals.keep(dims, results) if keep else ()


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    state: jax.Array | None,
    segment_ids: jax.Array | None,
    kept: tuple[jax.Array, ...],
    dout: jax.Array,
    dstate: jax.Array,
    *,
    scale: Scale,
    normalize_qk: bool,
    config: DeltaRuleConfig,
) -> tuple[jax.Array, ...]:
    """dq, dk, dv, dg, dbeta, and the gradient of the initial state."""
    del beta, state  # The residuals hold all that is needed of them.
    tokens = _tokens(q, k, v, segment_ids, scale, normalize_qk)
    spans, g = sequences.whole_rows(*q.shape[:2]), sequences.with_documents(g, segment_ids)
    dq, dk, dv, dg, dbeta, dfirst = residuals.pull_back(
        tokens, g, kept, spans, dout, dstate, tokens.dims.chunks, config
    )
    if segment_ids is not None:
        dg, dbeta = (only(segment_ids >= 0, x) for x in (dg, dbeta))
    return dq, dk, dv, dg, dbeta, dfirst
