"""What the chunked forward pass keeps, and the backward pass that starts from it."""

import jax
import jax.numpy as jnp

from jaxkern._common.floats import LOG2_E
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks, sweep
from jaxkern._delta_rule.mosaic.channels import levels
from jaxkern._delta_rule.mosaic.chunks import Dims, Prepared, Tokens
from jaxkern._delta_rule.sequences import WIPE


def keep(dims: Dims, results: dict[str, jax.Array]) -> tuple[jax.Array, ...]:
    """Each as `[rows, heads, chunks, ...]`."""
    kept = (results.get(name) for name in ("states", "errors", *Prepared._fields))
    return tuple(x.reshape(dims.rows, dims.heads, dims.chunks, *x.shape[1:]) for x in kept if x is not None)


def pull_back(
    tokens: Tokens,
    g: jax.Array,
    kept: tuple[jax.Array, ...],
    spans: jax.Array,
    dout: jax.Array,
    dlast: jax.Array,
    longest: int,
    config: DeltaRuleConfig,
) -> tuple[jax.Array, ...]:
    """dq, dk, dv, dg, dbeta, and the first states' gradient. No span has more than `longest` chunks."""
    dims, tokens = tokens.dims, levels.with_gates(tokens, g)
    states, errors, *parts = (x.reshape(dims.items, *x.shape[3:]) for x in kept)
    dout, dstates = (
        chunks.to_panels(dout, dims.value_panels),
        chunks.States(dlast, jax.ShapeDtypeStruct(dlast.shape, dlast.dtype)),
    )
    dq, dk, dv, dg, dbeta, dfirst = sweep.backward(
        tokens, Prepared(*parts), spans, dout, dstates, longest=longest, config=config, states=states, errors=errors
    )
    dq, dk = (chunks.from_panels(x, dims.key_heads, dims.key_size) for x in (dq, dk))
    dv = chunks.from_panels(dv, dims.heads, dims.value_size)
    return dq, dk, dv, jnp.where(g * LOG2_E <= WIPE, 0, dg), dbeta, dfirst
