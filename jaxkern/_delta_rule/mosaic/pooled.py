"""The kernels for sequences laid end to end, whose states live in a pool."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._common import in_place
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks, prepare, recurrent, sweep
from jaxkern._delta_rule.mosaic.chunks import CHUNK, Span


def ragged(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    starts: jax.Array,
    lengths: jax.Array,
    read_slots: jax.Array,
    write_slots: jax.Array,
    save_slots: jax.Array | None,
    *,
    max_seqlen: int | None,
    scale: float,
    normalize_qk: bool,
    config: DeltaRuleConfig,
) -> tuple[jax.Array, jax.Array]:
    """The output and the pool. The indices may hold any value: none takes a kernel outside its arrays."""
    total = len(q)
    longest = total if max_seqlen is None else min(total, max_seqlen)

    def in_pool(slots: jax.Array) -> jax.Array:
        return jnp.where((slots >= 0) & (slots < len(pool)), slots, -1)

    starts = jnp.clip(starts, 0, total)
    lengths = jnp.where(in_pool(write_slots) >= 0, jnp.clip(lengths, 0, total - starts), 0)
    reads, writes = (jnp.where(lengths > 0, in_pool(slots), -1) for slots in (read_slots, write_slots))
    span = Span(jnp.zeros_like(starts), starts, lengths, jnp.zeros_like(starts), reads, writes)
    slots = in_place.new_ref(pool)
    states = chunks.States(pool=slots)
    q, k, v, g, beta = (x[None] for x in (q, k, v, g, beta))

    if save_slots is not None or sweep.is_recurrent(config, longest):
        saves = None if save_slots is None else in_pool(save_slots)[None]
        spans = jnp.stack(span, axis=1)
        out, _ = recurrent.recurrent(
            q, k, v, g, beta, spans, states, scale=scale, normalize=normalize_qk, config=config, saves=saves
        )
        return out[0], in_place.freeze(slots)

    span, origins, live = _cut_into_chunks(span, total)
    dims = chunks.Dims(1, len(origins), k.shape[2], v.shape[2], k.shape[3], v.shape[3])
    q, k = (chunks.to_panels(x, dims.key_panels) for x in (q, k))
    tokens = chunks.Tokens(dims, q, k, scale, normalize_qk, live[None].astype(jnp.float32))
    positions = jnp.minimum(origins[:, None] + jnp.arange(CHUNK, dtype=jnp.int32), total - 1)
    log_decay, beta = (jnp.where(live[..., None], x[:, positions], 0) for x in (g, beta))
    prepared = prepare.prepare(tokens, log_decay, beta, origins)
    spans, values = jnp.stack(span, axis=1), chunks.to_panels(v, dims.value_panels)
    results = sweep.sweep(tokens, prepared, spans, values, states, longest=pl.cdiv(longest, CHUNK), config=config)
    return chunks.from_panels(results["out"][0], dims.heads, dims.value_size), in_place.freeze(slots)


def _cut_into_chunks(span: Span[jax.Array], total: int) -> tuple[Span[jax.Array], jax.Array, jax.Array]:
    """Gives each sequence chunks of its own. Also returns each chunk's first token, and which of its 64 are live.

    Sequence `i` starts at chunk `start // 64 + i`, which leaves room for all the earlier ones if no two overlap. So a
    sequence first loses any tokens that an earlier one has.
    """
    sequences = len(span.start)
    ends = lax.cummax(jnp.where(span.length > 0, span.start + span.length, 0))
    taken = jnp.pad(ends[:-1], (1, 0))
    starts = jnp.where(span.length > 0, jnp.maximum(span.start, taken), taken)
    first = starts // CHUNK + jnp.arange(sequences, dtype=jnp.int32)
    chunk = jnp.arange(total // CHUNK + sequences, dtype=jnp.int32)
    owner = jnp.maximum(jnp.searchsorted(first, chunk, side="right", method="scan_unrolled") - 1, 0)
    origins = starts[owner] + (chunk - first[owner]) * CHUNK
    positions = origins[:, None] + jnp.arange(CHUNK, dtype=jnp.int32)
    live = (positions >= starts[owner, None]) & (positions < ends[owner, None])
    return span._replace(start=starts, length=ends - starts, chunk=first), jnp.clip(origins, 0, total - 1), live
