"""The delta rule one token at a time, for decoding.

With a few tokens the cost is reading and writing the state, so each block takes a window of one head's state into
registers, runs the sequence's tokens over it in float32, and writes it back. A warp holds whole rows of the window, so
Sᵀk and Sᵀq are summed across warps through shared memory. Holding columns would spare that, but memory then runs about
2% slower. A window is at most 64 KB, so that one block on an SM can load while another computes.

A step in a pool is one launch. Blocks read the caller's indices and bound them themselves, and the first few of the
grid write the zeros for tokens in no sequence.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device, in_place
from jaxkern._delta_rule import sequences
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._delta_rule.sequences import Span
from jaxkern._flash.scale import Scale, read_scale, scale_input
from jaxkern._gpu import launch
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._gpu.sm90 import tiles, windows

_WINDOW_ELEMENTS = 128 * 128
_REDUCTION_BYTES = 128 * 16  # Four floats from each thread.
CLEARED = 16  # Tokens that one block checks for a sequence. Each has a bit of an int32.


@dataclasses.dataclass(frozen=True)
class _Plan:
    dims: chunks.Dims
    window: windows.Rows
    parts: int  # Blocks for each head.
    scale: Scale
    normalize: bool
    by_channel: bool  # Whether each key channel has its own decay.


def _plan(
    q: jax.Array, v: jax.Array, g: jax.Array, count: int, scale: Scale, normalize: bool, config: DeltaRuleConfig
) -> _Plan:
    """For `count` sequences."""
    dims = chunks.Dims(len(q), 0, q.shape[2], v.shape[2], q.shape[3], v.shape[3])
    keys, channels = dims.key_panels * tiles.SIZE, dims.value_panels * tiles.SIZE
    widest = min(math.gcd(channels, 128), _WINDOW_ELEMENTS // keys)
    parts = config.v_splits or channels // widest
    if config.v_splits is None and count * dims.heads * parts < 2 * device.sm_count():
        parts = channels // 32  # A small batch fills the GPU only with narrow windows.
    return _Plan(
        dims, windows.Rows((keys, math.gcd(widest, channels // parts))), parts, scale, normalize, g.ndim == v.ndim
    )


def _in_panels(dims: chunks.Dims, q: jax.Array, k: jax.Array, v: jax.Array) -> dict[str, jax.Array]:
    q, k = (chunks.to_panels(x, dims.key_panels) for x in (q, k))
    return {"q": q, "k": k, "v": chunks.to_panels(v, dims.value_panels)}


def _factors(plan: _Plan, g: jax.Array, beta: jax.Array) -> dict[str, jax.Array | None]:
    return {
        "g": chunks.to_panels(g, plan.dims.key_panels) if plan.by_channel else g,
        "beta": beta,
        "scale": scale_input(plan.scale),
    }


def recurrent(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    spans: jax.Array,
    states: chunks.States,
    *,
    scale: Scale,
    normalize: bool,
    config: DeltaRuleConfig,
    live: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """The output and last states of `spans` that cover `[rows, T, ...]` inputs. `live [rows, T]` is 0 on padding."""
    plan = _plan(q, v, g, len(spans), scale, normalize, config)
    dims, tokens = plan.dims, _in_panels(plan.dims, q, k, v)

    def body(refs: Refs, sequence: jax.Array, head: jax.Array, part: jax.Array) -> None:
        _run(plan, refs, refs.initial, refs.final, chunks.read_span(refs.spans, sequence), head, part)

    results = launch.launch(
        "delta_rule_recurrent",
        body,
        grid=(len(spans), dims.heads, plan.parts),
        inputs=tokens
        | _factors(plan, g, beta)
        | {"spans": spans, "live": live, "saves": None, "initial": states.initial},
        outputs={"out": jax.ShapeDtypeStruct(tokens["v"].shape, v.dtype), "final": states.final},
        reduction_bytes=_REDUCTION_BYTES,
    )
    return chunks.from_panels(results["out"], dims.heads, dims.value_size), results["final"]


def decode(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    pool: jax.Array,
    offsets: jax.Array,
    reads: jax.Array,
    writes: jax.Array,
    saves: jax.Array | None,
    *,
    longest: int,
    scale: Scale,
    normalize_qk: bool,
    config: DeltaRuleConfig,
    onto: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The output and the pool, for a ragged batch and a pool in each row. The indices may hold any value.

    The output is written `onto` that of other sequences, if given, and then nothing is zeroed.
    """
    plan = _plan(q, v, g, writes.size, scale, normalize_qk, config)
    dims, tokens, memory = plan.dims, _in_panels(plan.dims, q, k, v), in_place.new_ref(pool)
    clearing, work = pl.cdiv(q.shape[1], CLEARED) * (onto is None), (writes.shape[1], dims.heads, plan.parts)
    out = None if onto is None else in_place.new_ref(chunks.to_panels(onto, dims.value_panels))

    def body(refs: Refs, row: jax.Array, block: jax.Array) -> None:
        if clearing:
            pl.when(block < clearing)(lambda: clear(refs, row, block * CLEARED, longest))

        @pl.when(block >= clearing)
        def _() -> None:
            sequence, head, part = launch.unravel(block - clearing, work)
            _run(plan, refs, refs.pool.at[row], refs.pool.at[row], find_span(refs, row, sequence), head, part)

    indices = {"offsets": offsets, "reads": reads, "writes": writes, "saves": saves}
    results = launch.launch(
        "delta_rule_recurrent",
        body,
        grid=(dims.rows, clearing + math.prod(work)),
        inputs=tokens | indices | _factors(plan, g, beta) | {"live": None, "pool": memory, "out": out},
        outputs={"out": jax.ShapeDtypeStruct(tokens["v"].shape, v.dtype) if out is None else None},
        reduction_bytes=_REDUCTION_BYTES,
    )
    result = results["out"] if out is None else in_place.freeze(out)
    return chunks.from_panels(result, dims.heads, dims.value_size), in_place.freeze(memory)


def find_span(refs: Refs, row: jax.Array, sequence: jax.Array) -> Span[jax.Array]:
    """Where a sequence lies, from the caller's indices as they are."""
    total, slots = refs.out.shape[1], refs.pool.shape[1]
    loaded = *(refs.offsets[row, sequence + i] for i in range(2)), refs.reads[row, sequence], refs.writes[row, sequence]
    start, end, read, write = lax.optimization_barrier(loaded)  # Together, so that their latency is paid once.
    start, end = jnp.clip(start, 0, total), jnp.clip(end, 0, total)
    return sequences.in_bounds(start, end - start, read, write, total, slots)._replace(row=row)


def clear(refs: Refs, row: jax.Array, first: jax.Array, longest: int) -> None:
    """Zeroes the output of those tokens from `first` on that no sequence will write."""
    (_, total, channels), count = refs.out.shape, refs.writes.shape[1]
    below = lambda token: (jnp.int32(1) << jnp.clip(token - first, 0, CLEARED)) - 1
    # In a full batch the search starts at the right sequence, and ends after the few that it needs.
    guess = launch.divide(first, longest)[0]

    def strike(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        n, unused = carry
        own = find_span(refs, row, launch.divide(guess + n, count)[1])
        return n + 1, unused & ~(below(own.start + own.length) - below(own.start))

    unused = lax.while_loop(lambda c: (c[0] < count) & (c[1] != 0), strike, (jnp.int32(0), below(jnp.int32(total))))[1]
    window = windows.Rows((tiles.SIZE, math.gcd(channels, 128)))

    @pl.loop(0, CLEARED)
    def token(i: jax.Array) -> None:
        @pl.loop(0, (unused >> i & 1) * (channels // window.shape[1]))
        def _(n: jax.Array) -> None:
            _store_zeros(refs.out.at[row, first + i, pl.ds(n * window.shape[1], window.shape[1])], window)


def _store_zeros(target: Ref, window: windows.Rows) -> None:
    zeros = plgpu.layout_cast(jnp.zeros(target.shape, target.dtype), window.layout.reduce(0))
    windows.store_row(target, window, zeros)


def _load_state(matrix: Ref, window: windows.Rows, column: jax.Array, enabled: jax.Array) -> jax.Array:
    """Zeros unless `enabled`. A 16-bit matrix is a whole number of windows."""
    if matrix.dtype == jnp.float32:
        return windows.load(matrix, window, 0, column, enabled)
    part = matrix.at[:, pl.ds(pl.multiple_of(column, window.shape[1]), window.shape[1])]
    load = lambda: plgpu.load(part, layout=window.layout, optimized=False).astype(jnp.float32)
    return lax.cond(enabled, load, lambda: _zero_state(window))


def _zero_state(window: windows.Rows) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros(window.shape, jnp.float32), window.layout)


def _run(
    plan: _Plan, refs: Refs, source: Ref, target: Ref, span: Span[jax.Array], head: jax.Array, part: jax.Array
) -> None:
    """One part of one head of a sequence, from its state in `source`, or zeros if that is None, to one in `target`."""
    dims, window, scale, normalize = plan.dims, plan.window, read_scale(plan.scale, refs.scale), plan.normalize
    (keys, width), share = window.shape, dims.value_panels * tiles.SIZE // plan.parts
    key_channels = pl.ds(launch.divide(head, dims.group)[0] * keys, keys)

    def broadcast(x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, window.shape, [axis]), window.layout)

    def vector(ref: Ref, axis: int) -> jax.Array:
        return plgpu.load(ref, layout=window.layout.reduce(1 - axis), optimized=False).astype(jnp.float32)

    def key_vector(ref: Ref, token: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
        """A q or k along the state's rows, again across each warp for sums, and the factor that normalises it."""
        own = ref.at[span.row, token, key_channels]
        across = windows.Rows((keys, min(keys, 128))).layout.reduce(0)
        x = plgpu.load(own, layout=across, optimized=False).astype(jnp.float32)
        return vector(own, 0), x, lax.rsqrt((x * x).sum() + 1e-6) if normalize else 1.0

    if source is not None and plan.parts == 1:  # One request for all of it is served faster than the warps' loads.
        pl.when(span.read >= 0)(lambda: windows.prefetch(source.at[span.read, head]))

    @pl.loop(0, share // width)
    def _(n: jax.Array) -> None:
        column = part * share + n * width
        channels = pl.ds(pl.multiple_of(head * dims.value_panels * tiles.SIZE + column, width), width)

        def save(slot: jax.Array, state: jax.Array) -> None:
            windows.store(target.at[jnp.maximum(slot, 0), head], window, 0, column, state, slot >= 0)

        def step(token: jax.Array, state: jax.Array) -> jax.Array:
            at = (span.row, token)
            (q, q_across, q_norm), (k, k_across, k_norm) = key_vector(refs.q, token), key_vector(refs.k, token)
            v, beta = vector(refs.v.at[*at, channels], 1), refs.beta[*at, head]
            if plan.by_channel:
                state *= broadcast(jnp.exp(vector(refs.g.at[*at, pl.ds(head * keys, keys)], 0)), 0)
            decay = 1.0 if plan.by_channel else jnp.exp(refs.g[*at, head])
            # Both sums read the old state, so they run side by side.
            recalled, queried = ((state * broadcast(x, 0)).sum(0) * decay for x in (k, q))
            update = (v - recalled * k_norm) * (beta * k_norm)
            out = (queried + update * (q_across * k_across).sum()) * (q_norm * scale)
            windows.store_row(refs.out.at[*at, channels], window, out)
            state = state * decay + broadcast(k, 0) * broadcast(update, 1)
            if refs.saves is not None:
                save(sequences.in_pool(refs.saves[at], target.shape[0]), state)
            return state

        def step_or_skip(token: jax.Array, state: jax.Array) -> jax.Array:
            def skip(token: jax.Array, state: jax.Array) -> jax.Array:
                _store_zeros(refs.out.at[span.row, token, channels], window)
                return state

            return lax.cond(refs.live[span.row, token] != 0, step, skip, token, state)

        if source is None:
            state = _zero_state(window)
        else:
            state = _load_state(source.at[jnp.maximum(span.read, 0), head], window, column, span.read >= 0)
        body = step if refs.live is None else step_or_skip
        save(span.write, lax.fori_loop(span.start, span.start + span.length, body, state))
