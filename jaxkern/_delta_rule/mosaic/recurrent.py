"""The delta rule one token at a time, for decoding.

With a few tokens the cost is reading and writing the state, so each block takes a window of one head's state into
registers, runs the sequence's tokens over it in float32, and writes it back. A warp holds all the rows of its columns:
Sᵀk and Sᵀq need only shuffles, and the kernel has no shared memory and no barriers. A window is at most 64 KB, so
that one block on an SM can load while another computes.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import device, in_place
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import chunks
from jaxkern._hopper import launch, tiles, windows
from jaxkern._hopper.launch import Refs
from jaxkern._hopper.ptx import Ref

_WINDOW_ELEMENTS = 128 * 128


def recurrent(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    spans: jax.Array,
    states: chunks.States,
    *,
    scale: float,
    normalize: bool,
    config: DeltaRuleConfig,
    live: jax.Array | None = None,
    saves: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array | None]:
    """Runs each span of the `[rows, T, ...]` inputs. Returns the output and, if it is asked for, the last states.

    `live [rows, T]` is 0 on padding; `saves [rows, T]` names a slot of the pool, or −1.
    """
    dims = chunks.Dims(len(q), 0, q.shape[2], v.shape[2], q.shape[3], v.shape[3])
    keys, channels = dims.key_panels * tiles.SIZE, dims.value_panels * tiles.SIZE
    widest = min(math.gcd(channels, 128), _WINDOW_ELEMENTS // keys)
    parts = config.v_splits or channels // widest
    if config.v_splits is None and len(spans) * dims.heads * parts < 2 * device.sm_count():
        parts = channels // 32  # A small batch fills the GPU only with narrow windows.
    window = windows.Columns((keys, math.gcd(widest, channels // parts)))
    q, k, v = (chunks.to_panels(*x) for x in ((q, dims.key_panels), (k, dims.key_panels), (v, dims.value_panels)))
    # Tokens outside every span of a pool's batch are never visited, and have to be zero.
    zeroed = in_place.new_ref(jnp.zeros_like(v)) if states.pool is not None else None
    results = launch.launch(
        "delta_rule_recurrent",
        functools.partial(_kernel, dims, window, channels // parts, scale, normalize),
        grid=(len(spans), dims.heads, parts),
        inputs={"q": q, "k": k, "v": v, "g": g, "beta": beta, "spans": spans, "live": live, "saves": saves}
        | {"pool": states.pool, "initial": states.initial, "out": zeroed},
        outputs={"out": jax.ShapeDtypeStruct(v.shape, v.dtype) if zeroed is None else None, "final": states.final},
    )
    out = results["out"] if zeroed is None else in_place.freeze(zeroed)
    return chunks.from_panels(out, dims.heads, dims.value_size), results.get("final")


def _kernel(
    dims: chunks.Dims,
    window: windows.Columns,
    share: int,
    scale: float,
    normalize: bool,
    refs: Refs,
    *position: jax.Array,
) -> None:
    sequence, head, part = position
    span, (keys, width) = chunks.read_span(refs.spans, sequence), window.shape
    source, target = (refs.initial, refs.final) if refs.pool is None else (refs.pool, refs.pool)
    key_channels = pl.ds(launch.divide(head, dims.group)[0] * keys, keys)

    def spread(x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, window.shape, [axis]), window.layout)

    def vector(ref: Ref, axis: int) -> jax.Array:
        return plgpu.load(ref, layout=window.layout.reduce(1 - axis), optimized=False).astype(jnp.float32)

    def key_vector(ref: Ref, token: jax.Array) -> tuple[jax.Array, Any]:
        """A q or k along the state's rows, and the factor that normalises it."""
        x = vector(ref.at[span.row, token, key_channels], 0)
        return x, lax.rsqrt((x * x).sum() + 1e-6) if normalize else 1.0

    @pl.loop(0, share // width)
    def _(n: jax.Array) -> None:
        column = part * share + n * width
        channels = pl.ds(pl.multiple_of(head * dims.value_panels * tiles.SIZE + column, width), width)

        def save(slot: jax.Array, state: jax.Array) -> None:
            windows.store(target.at[jnp.maximum(slot, 0), head], window, 0, column, state, slot >= 0)

        def step(token: jax.Array, state: jax.Array) -> jax.Array:
            at = (span.row, token)
            (q, q_norm), (k, k_norm) = key_vector(refs.q, token), key_vector(refs.k, token)
            v, beta = vector(refs.v.at[*at, channels], 1), refs.beta[*at, head]
            decay = jnp.exp(refs.g[*at, head])
            # Both sums read the old state, so they run side by side.
            recalled, queried = ((state * spread(x, 0)).sum(0) * decay for x in (k, q))
            update = (v - recalled * k_norm) * (beta * k_norm)
            out = (queried + update * (q * k).sum()) * (q_norm * scale)
            windows.store_row(refs.out.at[*at, channels], window, out)
            state = state * decay + spread(k, 0) * spread(update, 1)
            if refs.saves is not None:
                save(refs.saves[at], state)
            return state

        def step_or_skip(token: jax.Array, state: jax.Array) -> jax.Array:
            def skip(token: jax.Array, state: jax.Array) -> jax.Array:
                zeros = plgpu.layout_cast(jnp.zeros(width, refs.out.dtype), window.layout.reduce(0))
                windows.store_row(refs.out.at[span.row, token, channels], window, zeros)
                return state

            return lax.cond(refs.live[span.row, token] != 0, step, skip, token, state)

        if source is None:
            state = plgpu.layout_cast(jnp.zeros(window.shape, jnp.float32), window.layout)
        else:
            state = windows.load(source.at[jnp.maximum(span.read, 0), head], window, 0, column, span.read >= 0)
        body = step if refs.live is None else step_or_skip
        save(span.write, lax.fori_loop(span.start, span.start + span.length, body, state))
