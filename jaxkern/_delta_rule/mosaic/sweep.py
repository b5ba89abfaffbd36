"""Decides how a scan over whole sequences is spread across the GPU, and runs its kernels."""

import dataclasses
import math

import jax

from jaxkern._common import device
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import compose, scan
from jaxkern._delta_rule.mosaic.chunks import Dims, Prepared, States, Tokens

_SHORTEST_PIECE = 24  # In chunks. Shorter ones do not repay the two extra launches.


def _pieces(dims: Dims, sequences: int, longest: int, config: DeltaRuleConfig) -> int:
    """Into how many pieces to cut sequences of at most `longest` chunks."""
    if config.pieces is not None:
        return min(config.pieces, longest)
    room = device.sm_count() // (sequences * dims.heads * dims.value_panels)
    # Where decay is slow, applying a piece's map costs several chunks, so the best number is a root of the length.
    return max(1, min(room, math.isqrt(longest // 4), longest // _SHORTEST_PIECE))


def _holders(dims: Dims, scans: int, config: DeltaRuleConfig) -> int:
    """Two warpgroups in a block share its loads and P, but one alone finishes sooner if it gets an SM to itself."""
    if dims.key_panels > 2 or dims.value_panels % 2:
        return 1
    if config.v_splits is not None:
        return 2 if config.v_splits < dims.value_panels else 1
    return 2 if scans * dims.value_panels > device.sm_count() else 1


def sweep(
    tokens: Tokens,
    prepared: Prepared,
    spans: jax.Array,
    values: jax.Array,
    states: States,
    *,
    longest: int,
    config: DeltaRuleConfig,
    reverse: bool = False,
    keep: bool = False,
) -> dict[str, jax.Array]:
    """Scans every span, none of more than `longest` chunks. The results are those of `scan.run`."""
    dims = tokens.dims
    pieces = _pieces(dims, len(spans), longest, config)
    holders = _holders(dims, len(spans) * dims.heads * pieces, config)
    job = scan.Pass(dims, tokens.scale, pieces, holders, reverse, keep=keep, shares_rows=states.pool is not None)
    starts = None
    if pieces > 1:
        crowded = len(spans) * dims.heads * (pieces - 1) * (dims.value_panels + dims.key_panels) > device.sm_count()
        pairs = dims.key_panels == 2 and dims.value_panels % 2 == 0  # No block may mix the map's two parts.
        summary = dataclasses.replace(
            job, summary=True, keep=False, holders=2 if pairs and (crowded or holders == 2) else 1
        )
        maps = scan.run(summary, tokens, prepared, spans, values, States())
        starts = compose.compose(dims, spans, states.initial if states.pool is None else states.pool, **maps)
    return scan.run(job, tokens, prepared, spans, values, states, starts)
