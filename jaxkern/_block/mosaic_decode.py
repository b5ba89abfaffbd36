"""Everything between the block's projections in one launch, for a few short sequences whose states are in a pool.

    q, k, v = silu(convolution)        S ← exp(g)·S + beta·k·(v − exp(g)·Sᵀk)ᵀ        y = gated norm of Sᵀq

Such a step is bound by its launches. A block takes one key head of one sequence, with a warpgroup for each of its value
heads, so that all who read a convolution's history can meet before it is replaced.

A thread owns one channel of q, k, v and y. Its warp holds the 32 rows of the state that belong to its channels of k,
four columns in each lane. So Sᵀk and Sᵀq are summed across warps through shared memory, and the update comes back the
same way.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._block import mosaic, mosaic_output
from jaxkern._block.xla import Parts
from jaxkern._common import device, in_place
from jaxkern._delta_rule import sequences
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import recurrent
from jaxkern._delta_rule.sequences import Span
from jaxkern._gpu import lanes, launch, roles, smem, warps
from jaxkern._gpu.launch import Refs
from jaxkern._gpu.ptx import Ref
from jaxkern._weights.projection import softplus_without_log1p

SIZE = lanes.THREADS  # Of a head.
_MAX_GROUP = 2  # A third warpgroup would leave too few registers for a state.
_ACROSS = SIZE // lanes.WARP  # A lane's columns of the state.
_ROWS = SIZE // lanes.WARPS  # A warp's rows of it.


class Options(NamedTuple):
    longest: int
    max_beta: float
    eps: float
    gate: str


class _Shared(NamedTuple):
    """A warpgroup's vectors of words. Each has one value for each thread, or for the first two one for each column."""

    recalled: Any
    queried: Any
    k: Any
    q: Any
    update: Any
    kk: Any
    qq: Any
    qk: Any
    squares: Any


def suits(taps: Parts, weight: Array, count: int, longest: int) -> bool:
    """For `count` sequences. With more blocks than SMs, separate kernels overlap their loads and stores better."""
    (_, key_heads, keys), (_, heads, values) = taps[1].shape, taps[2].shape
    return (
        keys == values == SIZE
        and heads <= _MAX_GROUP * key_heads
        and mosaic.obstacle(taps) is None
        and mosaic_output.gated_norm_obstacle(weight) is None
        and sequences.is_recurrent(DeltaRuleConfig(), longest)
        and count * key_heads <= device.sm_count()
    )


def decode(
    options: Options,
    xs: Parts,
    logits: Parts,
    taps: Parts,
    decay: Parts,
    z: Array,
    weight: Array,
    histories: Parts,
    pool: Array,
    indices: Sequence[Array | None],
) -> tuple[Array, Parts, Array]:
    """The gated norm's result, zero for tokens in no sequence, and the new pools. The arguments are `mosaic.step`'s."""
    (rows, tokens, heads, _), key_heads = z.shape, xs[1].shape[2]
    memories = [in_place.new_ref(x) for x in histories]
    memory = in_place.new_ref(pool.reshape(*pool.shape[:3], lanes.WARPS, _ROWS, SIZE))
    inputs: dict[str, Any] = dict(zip(("offsets", "reads", "writes", "saves"), indices, strict=True))
    clearing, work = pl.cdiv(tokens, recurrent.CLEARED), (inputs["writes"].shape[1], key_heads)
    inputs |= {"xs": xs, "logits": logits, "taps": taps, "decay": decay, "z": z, "weight": weight}
    group = heads // key_heads

    def body(refs: Refs, row: Array, block: Array) -> None:
        is_clearer = (block < clearing) & (launch.warpgroup() == 0)
        pl.when(is_clearer)(lambda: recurrent.clear(refs, row, block * recurrent.CLEARED, options.longest))

        @pl.when(block >= clearing)
        def _() -> None:
            sequence, key_head = launch.unravel(block - clearing, work)
            span, head = recurrent.find_span(refs, row, sequence), key_head * group + launch.warpgroup()
            pl.when(span.length > 0)(lambda: _run(options, refs, span, key_head, head))

    words = [_ACROSS * SIZE] * 2 + [SIZE] * (len(_Shared._fields) - 2)
    out = launch.launch(
        "block_decode",
        body,
        grid=(rows, clearing + math.prod(work)),
        inputs=inputs | {"histories": memories, "pool": memory},
        outputs={"out": jax.ShapeDtypeStruct((rows, tokens, heads * SIZE), z.dtype)},
        scratch={
            "shared": [plgpu.SMEM((group, size), jnp.uint32) for size in words],
            "convolved": plgpu.Barrier(num_arrivals=group),
        },
        warpgroups=group,
    )["out"]
    return out.reshape(z.shape), tuple(map(in_place.freeze, memories)), in_place.freeze(memory).reshape(pool.shape)


def _load(ref: Ref) -> Array:
    """In equal runs for the threads."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.prod(ref.shape) // lanes.THREADS)
    return plgpu.load(ref, layout=layout, optimized=False)


def _wide[T](tree: T) -> T:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def _show(scratch: Ref, x: Array) -> None:
    scratch[...] = lax.bitcast_convert_type(x, jnp.uint32).reshape(-1)


def _read(scratch: Ref, word: Any, constant: int = 0, count: int = 1) -> Array:
    place = smem.address(scratch) + 4 * word, 4 * constant
    return lax.bitcast_convert_type(smem.load(scratch, place, 4 * count), jnp.float32)


def _show_sum(scratch: Ref, x: Array) -> None:
    """Each warp's share of a sum over the threads, for `_total`."""
    _show(scratch, warps.sums(x))


def _total(scratch: Ref, word: Any = 0) -> Array:
    """Adds up word `word` of each warp's part."""
    part = scratch.shape[0] // lanes.WARPS
    return functools.reduce(jnp.add, (_read(scratch, word, warp * part) for warp in range(lanes.WARPS)))


def _by_row(scratch: Ref) -> list[Array]:
    """The values that the warp's threads have shown, each in all of them."""
    first = lanes.warp_and_lane()[0] * lanes.WARP
    return [x for n in range(0, lanes.WARP, 4) for x in lanes.columns(_read(scratch, first, n, 4))]


def _advance(
    shared: _Shared, barrier: Any, state: list[Array], q: Array, k: Array, v: Array, decay: Array, beta: Array
) -> tuple[Array, list[Array]]:
    """One token's output, in the thread's channel, and the new state. The block's warpgroups meet on the way."""
    thread, zeros = lanes.thread_ids(), lanes.full(0, jnp.float32, _ACROSS)
    _show(shared.k, k)
    _show(shared.q, q)
    for scratch, product in ((shared.kk, k * k), (shared.qq, q * q), (shared.qk, q * k)):
        _show_sum(scratch, product)
    roles.synchronize()
    add_product = lambda total, pair: lanes.fused_multiply_add(pair[0], pair[1], total)
    for scratch, vector in ((shared.recalled, shared.k), (shared.queried, shared.q)):
        pairs = zip(state, _by_row(vector), strict=True)
        _show(scratch, functools.reduce(add_product, pairs, zeros))
    roles.meet(barrier)
    k_norm, q_norm = (lax.rsqrt(_total(scratch) + 1e-6) for scratch in (shared.kk, shared.qq))
    update = (v - _total(shared.recalled, thread) * decay * k_norm) * (beta * k_norm)
    out = (_total(shared.queried, thread) * decay + update * _total(shared.qk)) * (q_norm * SIZE**-0.5)
    _show(shared.update, update)
    _show_sum(shared.squares, out * out)
    roles.synchronize()
    update = _read(shared.update, lanes.warp_and_lane()[1] * _ACROSS, count=_ACROSS)
    rows = zip(state, _by_row(shared.k), strict=True)
    return out, [lanes.fused_multiply_add(update, key, row * decay) for row, key in rows]


def _run(options: Options, refs: Refs, span: Span[Array], key_head: Array, head: Array) -> None:
    """One value head of a sequence that has tokens."""
    shared, heads = _Shared(*(ref.at[launch.warpgroup()] for ref in refs.shared)), (key_head, key_head, head)
    row, kept, dtype = span.row, refs.taps[0].shape[0] - 1, refs.out.dtype
    taps = [[_load(ref.at[i, h]) for i in range(kept + 1)] for ref, h in zip(refs.taps, heads, strict=True)]
    constants: tuple[Any, ...] = taps, _load(refs.weight), *(ref[head] for ref in refs.decay)

    def fetch(token: Array) -> list[Array]:
        token = jnp.minimum(token, refs.out.shape[1] - 1)
        vectors = [_load(ref.at[row, token, h]) for ref, h in zip((*refs.xs, refs.z), (*heads, head), strict=True)]
        return [*vectors, *(ref[row, token, head] for ref in refs.logits)]

    def restore() -> tuple[list[list[Array]], list[Array]]:
        pools = zip(refs.histories, heads, strict=True)
        history = [[_load(ref.at[row, span.read, i, h]) for i in range(kept)] for ref, h in pools]
        state = [_load(refs.pool.at[row, span.read, head, :, n]) for n in range(_ROWS)]
        return _wide((history, [part.reshape(-1, _ACROSS) for part in state]))

    def zeros() -> tuple[list[list[Array]], list[Array]]:
        return [[lanes.full(0, jnp.float32)] * kept] * len(heads), [lanes.full(0, jnp.float32, _ACROSS)] * _ROWS

    def save(slot: Array, history: list[list[Array]], state: list[Array]) -> None:
        def save_history(*parts: int) -> None:
            for part, i in itertools.product(parts, range(kept)):
                refs.histories[part][row, slot, i, heads[part]] = history[part][i].astype(refs.histories[part].dtype)

        pl.when(launch.warpgroup() == 0)(lambda: save_history(0, 1))
        save_history(2)
        for n, part in enumerate(state):
            refs.pool[row, slot, head, :, n] = part.reshape(lanes.WARPS, SIZE).astype(refs.pool.dtype)

    def step(token: Array, carry: tuple) -> tuple:
        (*xs, z, a, b), history, state = _wide(carry)
        taps, weight, a_log, dt_bias = _wide(constants)  # Any sooner, it would hold up the state's loads.
        narrow = lambda x: x.astype(dtype).astype(jnp.float32)  # The history may be stored in float32.
        windows = [[*map(narrow, old), x] for old, x in zip(history, xs, strict=True)]
        q, k, v = (mosaic.filtered(window, own) for window, own in zip(windows, taps, strict=True))
        decay = jnp.exp(-jnp.exp(a_log) * softplus_without_log1p(a + dt_bias))
        out, state = _advance(shared, refs.convolved, state, q, k, v, decay, options.max_beta / (1 + jnp.exp(-b)))
        norm = lax.rsqrt(_total(shared.squares) * (1 / SIZE) + options.eps)
        y = out * norm * weight * mosaic_output.output_gate(z, options.gate)
        refs.out[row, token, pl.ds(pl.multiple_of(head * SIZE, SIZE), SIZE)] = y.astype(dtype)
        history = [window[1:] for window in windows]
        if refs.saves is not None:
            slot = sequences.in_pool(refs.saves[row, token], refs.pool.shape[1])
            pl.when(slot >= 0)(lambda: save(slot, history, state))
        roles.synchronize()  # Every warp has read what the next token overwrites.
        return fetch(token + 1), history, state

    start = fetch(span.start), *lax.cond(span.read >= 0, restore, zeros)
    save(span.write, *lax.fori_loop(span.start, span.start + span.length, step, start)[1:])
