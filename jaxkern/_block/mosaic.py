"""The block's own kernels: the convolution, and what a step of a few tokens does before the delta rule.

    out[t] = silu(Σ taps[i]·x[t − width + 1 + i])

A block takes a tile of channels, up to 8 adjacent ones for each thread, and walks along the tokens with the
taps and the last `width − 1` inputs in registers, so each input is loaded once. Threads share nothing.

`convolve` is bound by memory: it loads 8 tokens before it stores any, to keep enough bytes in flight. A step is bound
by its launches, so `step` does all three convolutions, their pools and the gates in one, and `norm_live` makes the
padding mask inside the norm.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._block.xla import Parts
from jaxkern._common import in_place
from jaxkern._gpu import launch
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._weights.projection import sigmoid_without_division, softplus_without_log1p

THREADS = 128
STEP_TILE = 8 * THREADS
TILE = 4 * THREADS  # For long sequences, where twice as many would leave too few blocks on an SM.
GROUP = 8  # Tokens in flight.
PIECE = 32  # Tokens for a block, which also has to load its taps and the inputs before its own.
BACK_GROUP, BACK_PIECE = 8, 128  # The same for the gradient, which loads twice as much, and sums over a piece.
GATES = 4  # Heads whose gates a block computes.
MAX_WIDTH = 8
MAX_HIDDEN = 16384


def obstacle(taps: Parts) -> str | None:
    """The convolutions have to divide among a block's threads, and stay in its registers."""
    for name, w in zip("qkv", taps, strict=False):
        if w.dtype == jnp.float64:
            return f"{name}_conv is float64, and the kernels take nothing wider than float32"
        if (channels := math.prod(w.shape[1:])) % THREADS:
            return f"{name}_conv has {channels} channels on a device, and the kernels need a multiple of {THREADS}"
        if len(w) > MAX_WIDTH:
            return f"{name}_conv has {len(w)} taps, and the kernels take up to {MAX_WIDTH}"
    return None


def _flat(x: Array) -> Array:
    return x.reshape(*x.shape[:-2], -1)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _tile(channels: int, most: int = TILE) -> int:
    return math.gcd(channels, most)


def _channels(tile: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(tile * size, size), size)


def _layout(channels: int) -> Any:
    return plgpu.Layout.WG_STRIDED((channels,), vec_size=_tile(channels, STEP_TILE) // THREADS)


def _load(ref: Ref) -> Array:
    return plgpu.load(ref, layout=_layout(ref.shape[0]), optimized=False)


def _wide(x: Array, wanted: Any = True) -> Array:
    x = x.astype(jnp.float32)
    return x if wanted is True else jnp.where(wanted, x, 0.0)


def _sum_and_sigmoid(window: Sequence[Array], taps: Sequence[Array]) -> tuple[Array, Array]:
    y = functools.reduce(jnp.add, (x * tap for x, tap in zip(window, taps, strict=True)))
    return y, sigmoid_without_division(y)


def filtered(window: Sequence[Array], taps: Sequence[Array]) -> Array:
    y, sigmoid = _sum_and_sigmoid(window, taps)
    return y * sigmoid


@jax.jit  # One kernel serves all the parts of one shape.
def convolve(x: Array, taps: Array, starts: Array | None) -> Array:
    """`xla.convolve`."""
    flat = _flat(x)
    rows, tokens, channels = flat.shape
    results = launch.launch(
        "block_convolve",
        _convolve,
        grid=(rows, pl.cdiv(tokens, PIECE), channels // _tile(channels)),
        inputs={"x": flat, "taps": _flat(taps), "starts": None if starts is None else starts.astype(jnp.int32)},
        outputs={"out": _like(flat)},
    )
    return results["out"].reshape(x.shape)


def _convolve(refs: Refs, row: Array, piece: Array, tile: Array) -> None:
    (_, tokens, size), width = refs.x.shape, refs.taps.shape[0]
    channels = _channels(tile, _tile(size))
    taps = [_wide(_load(refs.taps.at[i, channels])) for i in range(width)]

    def fetch(token: Array) -> tuple[Array, Any]:
        """A token's input, and whether it continues the one before."""
        at = jnp.clip(token, 0, tokens - 1)
        return _load(refs.x.at[row, at, channels]), True if refs.starts is None else refs.starts[row, at] == 0

    def group(n: Array, history: list[Array]) -> list[Array]:
        first = piece * PIECE + n * GROUP
        for i, (x, continues) in enumerate([fetch(first + i) for i in range(GROUP)]):
            window = [*(_wide(old, continues) for old in history), _wide(x)]
            out, history = filtered(window, taps).astype(refs.out.dtype), window[1:]
            store = functools.partial(refs.out.__setitem__, (row, first + i, channels), out)
            pl.when(tokens % GROUP == 0 or first + i < tokens)(store)
        return history

    history: list[Array] = []
    for token in (piece * PIECE - lag for lag in range(width - 1, 0, -1)):
        x, continues = fetch(token)
        history = [*(_wide(old, continues) for old in history), _wide(x, token >= 0)]
    groups = jnp.minimum(PIECE // GROUP, pl.cdiv(tokens, GROUP) - piece * (PIECE // GROUP))
    lax.fori_loop(0, groups, group, history)


@jax.jit
def convolve_gradients(x: Array, taps: Array, starts: Array | None, dout: Array) -> tuple[Array, Array]:
    """The gradients of `x` and of `taps`."""
    flat, width = _flat(x), len(taps)
    rows, tokens, channels = flat.shape
    pieces = pl.cdiv(tokens + width - 1, BACK_PIECE)
    starts = None if starts is None else starts.astype(jnp.int32)
    results = launch.launch(
        "block_convolve_gradients",
        _convolve_gradients,
        grid=(rows, pieces, channels // _tile(channels)),
        inputs={"x": flat, "taps": _flat(taps), "starts": starts, "dout": _flat(dout)},
        outputs={"dx": _like(flat), "dtaps": jax.ShapeDtypeStruct((rows, pieces, width, channels), jnp.float32)},
    )
    return results["dx"].reshape(x.shape), results["dtaps"].sum((0, 1)).reshape(taps.shape)


def _convolve_gradients(refs: Refs, row: Array, piece: Array, tile: Array) -> None:
    """Each token recomputes its sum and adds to the gradients of its window, whose oldest is then complete."""
    (_, tokens, size), width = refs.x.shape, refs.taps.shape[0]
    channels = _channels(tile, _tile(size))
    taps = [_wide(_load(refs.taps.at[i, channels])) for i in range(width)]

    def fetch(n: Array | int) -> list[tuple[Array, Array, Array | None]]:
        """A group's inputs, which are on their way while the group before it is worked on."""
        ats = [jnp.clip(piece * BACK_PIECE + n * BACK_GROUP + i, 0, tokens - 1) for i in range(BACK_GROUP)]
        begins = lambda at: None if refs.starts is None else refs.starts[row, at]
        return [(_load(refs.x.at[row, at, channels]), _load(refs.dout.at[row, at, channels]), begins(at)) for at in ats]

    def group(n: Array, carry: tuple) -> tuple:
        (history, pending, dtaps, depth, fetched), first = carry, piece * BACK_PIECE + n * BACK_GROUP
        ahead = fetch(n + 1)
        for i, (x, dout, begins) in enumerate(fetched):
            continues = first + i > 0 if begins is None else (first + i > 0) & (begins == 0)
            depth = jnp.where(continues, depth + 1, 0)  # How many tokens of its document come before it.
            window = [*(_wide(old, continues) for old in history), _wide(x)]
            y, sigmoid = _sum_and_sigmoid(window, taps)
            dy = _wide(dout, first + i < tokens) * sigmoid * (1 + y * (1 - sigmoid))
            dtaps = [total + dy * old for total, old in zip(dtaps, window, strict=True)]
            done, *pending = (dx + _wide(dy, depth >= width - 1 - j) * taps[j] for j, dx in enumerate(pending))
            history, pending, oldest = window[1:], [*pending, dy * taps[-1]], first + i - (width - 1)
            store = functools.partial(refs.dx.__setitem__, (row, oldest, channels), done.astype(refs.dx.dtype))
            pl.when((n >= 0) & (oldest >= 0) & (oldest < tokens))(store)
        return history, pending, [_wide(total, n >= 0) for total in dtaps], depth, ahead

    # The groups before the block's own only fill `history` and `pending`.
    zero = plgpu.layout_cast(jnp.zeros(_tile(size), jnp.float32), _layout(_tile(size)))
    groups = jnp.minimum(
        BACK_PIECE // BACK_GROUP, pl.cdiv(tokens + width - 1, BACK_GROUP) - piece * (BACK_PIECE // BACK_GROUP)
    )
    earliest = -pl.cdiv(2 * (width - 1), BACK_GROUP)
    start = ([zero] * (width - 1), [zero] * (width - 1), [zero] * width, jnp.int32(0), fetch(earliest))
    for i, total in enumerate(lax.fori_loop(earliest, groups, group, start)[2]):
        refs.dtaps[row, piece, i, channels] = total


def step(
    xs: Parts,
    logits: Parts,
    taps: Parts,
    decay: Parts,
    pools: Parts,
    indices: Sequence[Array | None] = (None,) * 4,
    *,
    max_beta: float,
) -> tuple[Parts, Parts, Parts]:
    """The convolved `xs [B, N, H, D]`, `(g, beta)` and the new `pools [B, slots, width − 1, H, D]`.

    `indices` are each row's `cu_seqlens`, `read_slots`, `slots` and `save_slots`. Without them a row is one sequence,
    in slot 0. Results are not written for tokens in no sequence, which the delta rule does not read.
    """
    memory = [in_place.new_ref(_flat(pool)) for pool in pools]
    inputs: dict[str, Any] = dict(zip(("offsets", "reads", "writes", "saves"), indices, strict=True))
    inputs |= dict(zip(("a", "b", "a_log", "dt_bias"), (*logits, *decay), strict=True))
    outputs = {"g": _like(logits[0]), "beta": _like(logits[1])}
    jobs: list[tuple[int, Callable[..., None]]] = []  # How many blocks each sequence needs for what.
    for part, x, w, pool in zip("qkv", map(_flat, xs), taps, memory, strict=True):
        inputs |= {part: x, f"{part}_taps": _flat(w), f"{part}_pool": pool}
        outputs[f"{part}_out"] = _like(x)
        jobs.append((x.shape[-1] // _tile(x.shape[-1], STEP_TILE), functools.partial(_step_convolve, part)))
    heads = len(decay[0])
    jobs.append((heads // math.gcd(heads, GATES), functools.partial(_step_gates, max_beta)))
    bounds = [0, *itertools.accumulate(count for count, _ in jobs)]

    def body(refs: Refs, row: Array, sequence: Array, block: Array) -> None:
        span = _span(refs, refs.q.shape[1], refs.q_pool.shape[1], row, sequence)
        for (_, job), (low, high) in zip(jobs, itertools.pairwise(bounds), strict=True):
            wanted = (block >= low) & (block < high) & (span[0] < span[1])
            pl.when(wanted)(functools.partial(job, refs, row, sequence, span, block - low))

    sequences = 1 if inputs["writes"] is None else inputs["writes"].shape[1]
    results = launch.launch(
        "block_step", body, grid=(len(xs[0]), sequences, bounds[-1]), inputs=inputs, outputs=outputs
    )
    outs = tuple(results[f"{part}_out"].reshape(x.shape) for part, x in zip("qkv", xs, strict=True))
    pools = tuple(in_place.freeze(ref).reshape(pool.shape) for ref, pool in zip(memory, pools, strict=True))
    return outs, (results["g"], results["beta"]), pools


def _inside(slot: Array, count: int) -> Array:
    return (slot >= 0) & (slot < count)


def _span(refs: Refs, tokens: int, count: int, row: Array, sequence: Array) -> tuple[Array, Array]:
    """A sequence's first token and its end. It is empty unless it writes one of the `count` slots."""
    if refs.offsets is None:
        return jnp.int32(0), jnp.int32(tokens)
    start, end = (jnp.clip(refs.offsets[row, sequence + i], 0, tokens) for i in range(2))
    return start, jnp.where(_inside(refs.writes[row, sequence], count), end, start)


def _step_convolve(part: str, refs: Refs, row: Array, sequence: Array, span: tuple[Array, Array], tile: Array) -> None:
    x, w, pool, out = (getattr(refs, part + suffix) for suffix in ("", "_taps", "_pool", "_out"))
    _, count, kept, size = pool.shape
    channels = _channels(tile, _tile(size, STEP_TILE))
    read, write = (jnp.int32(0) if ref is None else ref[row, sequence] for ref in (refs.reads, refs.writes))
    taps = [_wide(_load(w.at[i, channels])) for i in range(kept + 1)]

    def save(slot: Array, history: list[Array]) -> None:
        for i, old in enumerate(history):
            pool[row, slot, i, channels] = old.astype(pool.dtype)

    def token(n: Array, history: list[Array]) -> list[Array]:
        window = [*history, _wide(_load(x.at[row, n, channels]))]
        out[row, n, channels] = filtered(window, taps).astype(out.dtype)
        if refs.saves is not None:
            slot = refs.saves[row, n]
            pl.when(_inside(slot, count))(lambda: save(slot, window[1:]))
        return window[1:]

    source = jnp.where(_inside(read, count), read, write)  # Its own slot, which no other block writes.
    stored = [_load(pool.at[row, source, i, channels]).astype(x.dtype) for i in range(kept)]
    save(write, lax.fori_loop(*span, token, [_wide(old, _inside(read, count)) for old in stored]))


def _step_gates(
    max_beta: float, refs: Refs, row: Array, _sequence: Array, span: tuple[Array, Array], block: Array
) -> None:
    count = math.gcd(refs.a_log.shape[0], GATES)
    heads = [block * count + i for i in range(count)]
    decay = [(-jnp.exp(_wide(refs.a_log[h])), _wide(refs.dt_bias[h])) for h in heads]

    @pl.loop(*span)
    def _(n: Array) -> None:
        logits = [(refs.a[row, n, h], refs.b[row, n, h]) for h in heads]
        for h, (rate, bias), (a, b) in zip(heads, decay, logits, strict=True):
            refs.g[row, n, h] = rate * softplus_without_log1p(a + bias)
            refs.beta[row, n, h] = max_beta / (1 + jnp.exp(-b))


def norm_live(
    x: Array, weight: Array | None, offsets: Array, writes: Array, *, count: int, longest: int, eps: float
) -> tuple[Array, Array]:
    """`x [B, N, hidden]` with zeros for tokens in no sequence, and its RMS norm. A block takes one token."""
    rows, tokens, hidden = x.shape
    sequences = writes.shape[1]

    def body(refs: Refs, row: Array, n: Array) -> None:
        def holds(sequence: Array) -> Array:
            start, end = _span(refs, tokens, count, row, sequence)
            return ((start <= n) & (n < end)).astype(jnp.int32)

        values = _load(refs.x.at[row, n])
        scale = None if refs.weight is None else _load(refs.weight)
        # In a full batch the first guess is right, and no other sequence is looked at.
        guess = holds(jnp.minimum(launch.divide(n, longest)[0], sequences - 1))
        live = lax.fori_loop(0, (1 - guess) * sequences, lambda i, found: found | holds(i), guess)
        values = _wide(values, live != 0)
        refs.masked[row, n] = values.astype(x.dtype)
        if scale is not None:
            values = values * lax.rsqrt((values * values).sum() * (1 / hidden) + eps) * _wide(scale)
        refs.normed[row, n] = values.astype(x.dtype)

    results = launch.launch(
        "block_norm",
        body,
        grid=(rows, tokens),
        inputs={"x": x, "weight": weight, "offsets": offsets, "writes": writes},
        outputs={"masked": _like(x), "normed": _like(x)},
        reduction_bytes=THREADS,
    )
    return results["masked"], results["normed"]
