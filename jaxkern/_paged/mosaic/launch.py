"""Picks tile sizes, and runs the kernels of one call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common import in_place
from jaxkern._common.masking import covered
from jaxkern._flash.forward import THIRD_CONSUMER_ROWS
from jaxkern._flash.key_tile import Queries
from jaxkern._gpu import fragments
from jaxkern._paged import plan
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.cache import PagedKVCache
from jaxkern._paged.config import Tuning
from jaxkern._paged.mosaic import packed_decode, packed_pool, unpack
from jaxkern._paged.mosaic.combine import combine
from jaxkern._paged.mosaic.forward import forward
from jaxkern._paged.mosaic.packed_stage import run_bytes
from jaxkern._paged.mosaic.page_gradient import page_gradient
from jaxkern._paged.mosaic.query_gradient import query_gradient
from jaxkern._paged.mosaic.tiles import Paging, Schedule
from jaxkern._paged.mosaic.work import Work
from jaxkern._paged.packed import BLOCK

# By head size. The rings take whatever shared memory the queries leave.
PREFILL = {
    64: Schedule(2, 128, 4, 4, 64, 64),
    128: Schedule(2, 128, 3, 3, 128, 128),
    256: Schedule(2, 64, 3, 2, 256, 256, ping_pong=False),
    512: Schedule(2, 64, 4, 1, 128, 256, overlap=False),
}
DECODE = {
    64: Schedule(1, 128, 4, 4, 64, 64),
    128: Schedule(1, 128, 3, 3, 128, 128),
    256: Schedule(1, 64, 3, 3, 256, 256),
    512: Schedule(1, 64, 3, 2, 256, 256, overlap=False),
}
QUERY_GRADIENT = {
    64: Schedule(2, 128, 4, 4, 64, 64),
    128: Schedule(2, 128, 3, 2, 128, 128),
    256: Schedule(2, 64, 2, 1, 256, 256),
}
BACKWARD_HEAD_SIZES = tuple(QUERY_GRADIENT)
# Over a quantised cache. A call takes the first that holds its rows, or else the last.
PACKED_DECODE = {
    64: (packed_decode.Schedule(1, 2, 4), packed_decode.Schedule(2, 2, 4), packed_decode.Schedule(4, 2, 3)),
    128: (packed_decode.Schedule(1, 2, 4), packed_decode.Schedule(2, 2, 4), packed_decode.Schedule(4, 2, 2)),
    256: (packed_decode.Schedule(1, 2, 2), packed_decode.Schedule(2, 2, 2)),
}
PACKED_IN_FLIGHT = 32 * 1024  # An SM needs about this many bytes on their way to keep its share of the bandwidth.
_FEW_PAIRS = 2**14  # Of a token and a sequence.


def _packed_schedule(batch: Batch, longest: int) -> packed_decode.Schedule:
    choices = PACKED_DECODE[batch.q.shape[2]]
    schedule = next((x for x in choices if x.rows >= longest * batch.group), choices[-1])
    in_flight = schedule.warpgroups * schedule.keys // BLOCK * (run_bytes(batch.k_pages) + run_bytes(batch.v_pages))
    # With more tiles, a step is long enough as it is, and there are no registers to spare.
    return schedule._replace(blocks=4) if schedule.tiles == 1 and in_flight < PACKED_IN_FLIGHT else schedule


def _prefill_schedule(batch: Batch, longest: int) -> Schedule:
    """A third consumer leaves the producer the registers to look up a tile of pages of 16, but none smaller."""
    dim, page_size = batch.q.shape[2], batch.k_pages.shape[1]
    three = dim == 64 and longest * batch.group >= THIRD_CONSUMER_ROWS and page_size % 16 == 0
    return dataclasses.replace(PREFILL[dim], consumers=3) if three else PREFILL[dim]


def _limited(schedule: Schedule, tuning: Tuning) -> Schedule:
    return dataclasses.replace(schedule, keys=min(schedule.keys, tuning.tile_keys))


def obstacle(cache: PagedKVCache) -> str | None:
    """Why the kernels cannot take this cache, if they cannot."""
    if cache.quantized and (reason := packed_pool.obstacle(cache.k_pages)):
        return reason
    if cache.head_dim not in PREFILL:
        return f"the head size is {cache.head_dim}, and the kernels take {', '.join(map(str, PREFILL))}"
    if cache.page_size % 8:
        return f"the page size is {cache.page_size}, and the kernels take multiples of 8"
    return None


def _blank(filled: bool, shape: tuple[int, ...], fill: float, dtype: Any) -> Any:
    """A reference for the kernels to write. Only a ragged batch can have rows that they leave alone."""
    return in_place.new_ref(jnp.full(shape, fill, dtype) if filled else lax.empty(shape, dtype))


def attend(batch: Batch, options: Options, tuning: Tuning) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`. Sequences whose rows fit one warpgroup go to a decode kernel, and the rest to prefill."""
    (tokens, q_heads, dim), q_len = batch.q.shape, batch.sequences.q_len
    # A step's LSE is masked afterwards, which takes no launch if nobody reads it.
    masks_lse = options.ragged and tokens * len(q_len) <= _FEW_PAIRS
    results = (
        _blank(options.ragged, (tokens * q_heads, dim), 0, batch.q.dtype),
        _blank(options.ragged and not masks_lse, (tokens * q_heads,), -jnp.inf, jnp.float32),
    )

    def run(
        kernel: Callable[..., tuple],
        schedule: Any,
        align: int,
        max_runs: int,
        batch: Batch,
        longest: int,
        startup: int = 0,
    ) -> None:
        tiling = plan.Tiling.of(batch, options, tuning, schedule.rows, schedule.keys, align, max_runs, longest, startup)
        work = Work.of(batch, options, tiling, decode=longest <= short)
        written = kernel(work, schedule, results)
        if tiling.max_runs:
            used_rows = min(schedule.rows, longest * batch.group)
            combine(work.plan(written), batch, written[:2], results, schedule.rows, used_rows=used_rows)

    def run_floats(name: str, schedule: Schedule, longest: int, batch: Batch) -> None:
        schedule = _limited(schedule, tuning)
        max_runs = tuning.blocks // (batch.kv_heads * dim // schedule.v_width)
        kernel = functools.partial(forward, f"paged_attention_{name}")
        run(kernel, schedule, Paging.of(batch, schedule.keys).chunk, max_runs, batch, longest)

    def run_packed(longest: int, batch: Batch) -> None:
        schedule = _packed_schedule(batch, longest)
        max_runs = tuning.blocks * schedule.warpgroups // batch.kv_heads if tuning.blocks > 1 else 0
        align = schedule.chunk(batch.k_pages.shape[1])
        run(packed_decode.packed_decode, schedule, align, max_runs, batch, longest, packed_decode.STARTUP_KEYS)

    short = max(fragments.ROWS // batch.group, 1)
    if options.ragged or options.max_q_len <= short:
        longest, fewest = min(short, options.max_q_len), max(packed_decode.ROWS // batch.group, 1)
        if not batch.quantized:
            run_floats("decode", DECODE[dim], longest, batch.only(q_len <= short))
        elif options.ragged and _packed_schedule(batch, fewest).rows < _packed_schedule(batch, longest).rows:
            # Most sequences of a mixed batch have one token, and would pay for all the rows of a draft.
            run_packed(fewest, batch.only(q_len <= fewest))
            run_packed(longest, batch.only((q_len > fewest) & (q_len <= short)))
        else:
            run_packed(longest, batch.only(q_len <= short))
    if options.max_q_len > short:
        schedule = _prefill_schedule(batch, options.max_q_len)
        prefill = functools.partial(run_floats, "prefill", schedule, options.max_q_len)
        unpack.over_floats(prefill, batch.only(q_len > short), options, tuning.scratch_bytes)
    out, lse = map(in_place.freeze, results)
    if masks_lse:
        lse = jnp.where(covered(tokens, batch.sequences.q_start, q_len).repeat(q_heads), lse, -jnp.inf)
    return out, lse


def gradients(
    batch: Batch, options: Options, tuning: Tuning, d_out: jax.Array, lse: jax.Array, delta: jax.Array
) -> tuple[jax.Array, PagedKVCache | None]:
    """The gradient of q, and in float32 that of the cache, unless it is quantised."""
    tokens, q_heads, dim = batch.q.shape
    schedule = _limited(QUERY_GRADIENT[dim], tuning)
    dq_ref = _blank(options.ragged, (tokens * q_heads, dim), 0, batch.q.dtype)
    queries = Queries(batch.q.reshape(-1, dim), d_out.reshape(-1, dim), lse.reshape(-1), delta.reshape(-1))

    def write_dq(batch: Batch) -> tuple[Queries, jax.Array]:
        tiles = options.tile_bound(len(batch.table), tokens, batch.group, schedule.rows)
        tiling = plan.Tiling(schedule.rows, schedule.keys, Paging.of(batch, schedule.keys).chunk, tiles)
        items = plan.plan(batch.sequences, options, batch.group, tiling)
        padded_rows = plan.cdiv(batch.sequences.q_len * batch.group, schedule.rows) * schedule.rows
        first_packed = jnp.cumsum(padded_rows, dtype=jnp.int32) - padded_rows
        return query_gradient(items, batch, options, schedule, queries, first_packed, dq_ref), first_packed

    if batch.quantized:
        unpack.over_floats(write_dq, batch, options, tuning.scratch_bytes)
        return in_place.freeze(dq_ref), None
    d_pages = page_gradient(batch, options, *write_dq(batch), tuning.blocks)
    return in_place.freeze(dq_ref), PagedKVCache(*d_pages)
