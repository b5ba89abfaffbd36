"""Decides how a scan over whole sequences is spread across the GPU, and runs its kernels."""

import dataclasses
import math

import jax
from jax.experimental import pallas as pl

from jaxkern._common import device
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import compose, factors, gaps, gradients, pieces, prepare, pullback, scan, summary
from jaxkern._delta_rule.mosaic.blocks import Pass
from jaxkern._delta_rule.mosaic.channels import gradients as channel_gradients
from jaxkern._delta_rule.mosaic.channels import prepare as channel_prepare
from jaxkern._delta_rule.mosaic.chunks import Dims, Prepared, States, Tokens

_SHORTEST_PIECE = 20  # In chunks. Shorter ones do not repay the two extra launches.
_SHORTEST_SEGMENT = 32  # In chunks. Shorter ones save the summary less than they cost `compose`.
_SHORTEST_PAIRED = 64  # In chunks. From here, a block of two consumers repays its slower step.
_MOST_MAPS = 6  # That segments may bring a sequence to.
_LONG = 128  # In chunks. A ragged batch that may hold such a sequence is worth those launches in case it does.


def _most_pieces(length: int) -> int:
    """Where decay is slow, applying a piece's map costs several chunks, so the best number is a root of the length."""
    return min(math.isqrt(length // 4), length // _SHORTEST_PIECE)


def _pieces(dims: Dims, sequences: int, longest: int, config: DeltaRuleConfig, keep: bool) -> int:
    """Into how many pieces to cut sequences of at most `longest` chunks, for a scan that may `keep` every state."""
    if config.pieces is not None:
        return min(config.pieces, longest)
    room = device.sm_count() // (sequences * dims.heads * dims.value_panels)
    # With two consumers in each block, twice as many pieces fit, and each pair of panels reads q and k once.
    # A scan that keeps its states waits for memory however it is cut, so more pieces only cost it more summaries.
    pairs = dims.key_panels <= 2 and dims.value_panels % 2 == 0 and config.v_splits is None and not keep
    if pairs and 1 < room <= min(_most_pieces(longest), longest // _SHORTEST_PAIRED) // 2:
        return 2 * room
    return max(1, min(room, _most_pieces(longest)))


def _in_segments(cuts: pieces.Cuts, longest: int) -> pieces.Cuts:
    """Only where the pieces are alike, since the lengths of the others are not known in advance."""
    if cuts.parts is None or not cuts.split:
        return cuts
    most = _MOST_MAPS // (cuts.parts - 1)
    return dataclasses.replace(cuts, segments=max(1, min(most, longest // cuts.parts // _SHORTEST_SEGMENT)))


def _consumers(dims: Dims, scans: int, config: DeltaRuleConfig) -> int:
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
    """Scans every span, none of more than `longest` chunks. The results are those of `scan.scan`."""
    dims = tokens.dims
    ragged, parts = tokens.origins is not None, _pieces(dims, len(spans), longest, config, keep)
    cuts, consumers = pieces.alike(len(spans), parts), _consumers(dims, len(spans) * dims.heads * parts, config)
    out = gaps.cleared(values, spans) if ragged and not reverse else None
    if ragged and len(spans) > 1 and config.pieces is None and (parts > 1 or longest >= _LONG):
        room = device.sm_count() * consumers // (dims.heads * dims.value_panels)
        if pieces.share(longest, dims.chunks - len(spans), room) > 1:
            cuts, spans = pieces.by_length(spans, room, _most_pieces(longest))
    cuts = _in_segments(cuts, longest)
    job = Pass(
        dims, tokens.scale, cuts, consumers, reverse, in_pool=states.pool is not None, by_chunk=ragged and reverse
    )
    starts = _starts(job, tokens, prepared, spans, values, states, config)
    return scan.scan(job, tokens, factors.Loaded(prepared), spans, values, states, keep=keep, starts=starts, out=out)


def _summary_consumers(job: Pass, config: DeltaRuleConfig) -> int:
    """Two in a block take longer over a step, so only where blocks of one could outnumber the SMs."""
    dims, cuts = job.dims, job.cuts
    sequences = 1 if cuts.parts is None else cuts.total // cuts.parts
    maps = (cuts.split - sequences) * cuts.segments
    panels = maps * dims.value_panels + max(maps - sequences, 0) * dims.key_panels
    short = cuts.segments > 1 and dims.chunks < _SHORTEST_PAIRED * cuts.segments * (cuts.parts or 1)
    crowded = dims.heads * panels > device.sm_count() and not short
    pairs = dims.key_panels == 2 and dims.value_panels % 2 == 0  # No block may mix the map's two parts.
    return 2 if pairs and (crowded or config.v_splits == 1) else 1


def _starts(
    job: Pass,
    tokens: Tokens,
    prepared: Prepared,
    spans: jax.Array,
    values: jax.Array,
    states: States,
    config: DeltaRuleConfig,
) -> jax.Array | None:
    """What the pieces start from, if any sequence may have several."""
    dims, cuts = job.dims, job.cuts
    if not cuts.split:
        return None
    consumers = _summary_consumers(job, config)
    results = summary.summarize(
        Pass(dims, job.scale, cuts, consumers, job.reverse), tokens, prepared, spans, values, states
    )
    if not job.composes:
        return results["maps"]
    return compose.compose(dims, cuts, spans, states.initial if states.pool is None else states.pool, **results)


def _prepares_in_scan(dims: Dims, config: DeltaRuleConfig, keep: bool) -> bool:
    """Preparing makes a step 1.7 times as long, which is free only where the scan would be waiting for memory."""
    scans, sms = dims.rows * dims.heads, device.sm_count()
    if not dims.key_panels == dims.value_panels == 2 or _pieces(dims, dims.rows, dims.chunks, config, keep) > 1:
        return False
    if config.v_splits is not None:
        return config.v_splits == 1
    return (keep or dims.group == 1) and scans >= 0.8 * sms * pl.cdiv(scans, sms)


def _pullback_pieces(dims: Dims, config: DeltaRuleConfig) -> int | None:
    """Into how many pieces `pullback` cuts each row, or None where a reverse scan and `gradients` finish sooner."""
    if not dims.key_panels == dims.value_panels == pullback.PANELS or config.v_splits not in (None, 1):
        return None
    scans, sms = dims.rows * dims.heads, device.sm_count()

    # Times are in microseconds, from steps measured on an H100.
    def splitting(parts: int) -> float:
        """Halfway between fast decay and slow."""
        summarizing = dims.chunks / parts * max(1.4, scans * (2 * (parts - 1) + 1.2 * (parts - 2)) / sms)
        composing = 0 if parts == 2 else 4 * parts * max(1, scans * (parts - 1) / sms)
        return 0 if parts == 1 else 10 + 20 * scans * parts / sms + (summarizing + composing) / 2

    def fused(parts: int) -> float:
        return splitting(parts) + pl.cdiv(scans * parts, sms) * (pl.cdiv(dims.chunks, parts) + 1) * 7

    parts = _pieces(dims, dims.rows, dims.chunks, config, keep=True)
    apart = splitting(parts) + max(1.7 * dims.chunks / parts, 4.2 * dims.items / sms) + 7 * pl.cdiv(dims.items, sms)
    best = parts if config.pieces is not None else min(range(1, min(dims.chunks, sms) + 1), key=fused)
    return best if config.v_splits == 1 or fused(best) < apart else None


def prepare_chunks(tokens: Tokens, log_decay: jax.Array | None, beta: jax.Array) -> Prepared:
    """Takes the arguments of `prepare.raw_gates`. `log_decay` is None where `tokens` has one for each channel."""
    return channel_prepare.prepare(tokens, beta) if log_decay is None else prepare.prepare(tokens, log_decay, beta)


def forward(
    tokens: Tokens,
    log_decay: jax.Array | None,
    beta: jax.Array,
    spans: jax.Array,
    values: jax.Array,
    states: States,
    *,
    config: DeltaRuleConfig,
    keep: bool,
) -> dict[str, jax.Array]:
    """Prepares and scans whole rows. With `keep`, the results include the fields of `Prepared`."""
    dims = tokens.dims
    if log_decay is not None and _prepares_in_scan(dims, config, keep):
        job = Pass(dims, tokens.scale, pieces.alike(dims.rows, 1), consumers=2, reverse=False)
        computed = factors.Computed(prepare.raw_gates(log_decay, beta), tokens.scale, tokens.normalize, keep)
        return scan.scan(job, tokens, computed, spans, values, states, keep=keep)
    prepared = prepare_chunks(tokens, log_decay, beta)
    results = sweep(tokens, prepared, spans, values, states, longest=dims.chunks, config=config, keep=keep)
    return results | prepared._asdict()


def backward(
    tokens: Tokens,
    prepared: Prepared,
    spans: jax.Array,
    dout: jax.Array,
    dstates: States,
    *,
    longest: int,
    config: DeltaRuleConfig,
    **kept: jax.Array,
) -> tuple[jax.Array, ...]:
    """dq, dk and dv in panels, dg and dbeta as `[rows, T, heads, ...]`, and the first states' gradient.

    The forward pass kept `states` and `errors`.
    """
    dims, ragged = tokens.dims, tokens.origins is not None
    if tokens.log_decay is None and (parts := _pullback_pieces(dims, config)):
        cuts, table = pieces.alike(len(spans), min(parts, longest)), spans
        if ragged and len(spans) > 1 and config.pieces is None:  # The sequences share the pieces of their row.
            cuts = pieces.alike(len(spans), 1)
            if min(parts, longest) > 1 and pieces.share(longest, dims.chunks - len(spans), parts) > 1:
                cuts, table = pieces.by_length(spans, parts, parts)
        cuts = _in_segments(cuts, longest)
        job = Pass(dims, tokens.scale, cuts, consumers=2, reverse=True)
        starts = _starts(job, tokens, prepared, table, dout, dstates, config)
        return pullback.run(job, tokens, prepared, spans, table, dout, dstates, starts, **kept)
    back = sweep(tokens, prepared, spans, dout, dstates, longest=longest, config=config, reverse=True, keep=True)
    dq, dk, dg, dbeta = (gradients if tokens.log_decay is None else channel_gradients).gradients(
        tokens, gates=prepared.gates, dstates=back["states"], dout=dout, dv=back["out"], **kept
    )
    return dq, dk, tokens.in_order(back["out"]), dg, dbeta, back["final"]
