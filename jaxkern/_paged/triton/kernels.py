"""Prefill and decode, with a program for each item of the plan and each KV head; and the merge of split tiles.

Each key's page is looked up by itself, so pages may have any size.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._paged.plan import Item
from jaxkern._triton import rows, softmax
from jaxkern._triton.softmax import FLOOR, HIDDEN, LOG2_E

_FIELDS = tl.constexpr(len(Item._fields))
_AT = Item(*map(tl.constexpr, range(len(Item._fields))))
_SEQUENCE, _Q_START, _Q_OFFSET, _ROWS, _FIRST_ROW, _, _HIGH, _FIRST_KEY, _STEPS, _SPLIT, _SPLITS = _AT
_NO_KEY = tl.constexpr(2**30)  # Past any position.
_RUNS_AT_ONCE, _PAGES_AT_ONCE = tl.constexpr(32), tl.constexpr(512)


@triton.jit
def _locate(item: tensor, row: tensor, kv_head: tensor, c: constexpr) -> tensor:
    """Each packed row's index in `[tokens · Hq]`, or −1 past the sequence's last."""
    own = ((tl.load(item + _Q_START) + row // c.group) * c.kv_heads + kv_head) * c.group + row % c.group
    return tl.where(row < tl.load(item + _ROWS), own, -1)


@triton.jit
def _pages(pages: tensor, first: tensor, end: tensor, c: constexpr) -> tensor:
    """The page of each key in a tile, or −1 from the key `end` on."""
    key = first + tl.arange(0, c.tile_keys)
    return tl.load(pages + key.to(tl.uint32) // c.page_size, mask=key < end, other=-1)


@triton.jit
def _in_pool(page: tensor, c: constexpr) -> tensor:
    return page.to(tl.uint32) < c.pool_pages


@triton.jit
def _first_hole(pages: tensor, start: tensor, end: tensor, c: constexpr) -> tensor:
    """Where the first page outside the pool begins, among those of the keys `[start, end)`."""
    hole, count = tl.full((_PAGES_AT_ONCE,), _NO_KEY, tl.int32), tl.cdiv(end, c.page_size)
    for first in range(start // c.page_size, count, _PAGES_AT_ONCE):
        index = first + tl.arange(0, _PAGES_AT_ONCE)
        page = tl.load(pages + index, mask=index < count, other=0)
        hole = tl.where(_in_pool(page, c), hole, tl.minimum(hole, index * c.page_size))
    return tl.min(hole, 0)


@triton.jit
def paged_attention_forward(
    q: tensor, k: tensor, v: tensor, sinks: tensor, table: tensor, heads: tensor, scale: tensor, plan: tensor,
    old_out: tensor, old_lse: tensor, out: tensor, lse: tensor, part: tensor, part_lse: tensor, c: constexpr,
) -> None:  # fmt: skip
    """A run that covers all of its rows' keys writes the output. The runs of a split tile write float32 parts."""
    item, kv_head = plan + tl.program_id(0) // c.kv_heads * _FIELDS, tl.program_id(0) % c.kv_heads
    if tl.load(item + _ROWS) > 0:
        place, channels = tl.arange(0, c.tile_rows), tl.arange(0, c.width)
        row, sequence, end = tl.load(item + _FIRST_ROW) + place, tl.load(item + _SEQUENCE), tl.load(item + _HIGH)
        own, position = _locate(item, row, kv_head, c), tl.load(item + _Q_OFFSET) + row // c.group
        high = tl.minimum(position + 1, end) if c.causal else tl.zeros_like(position) + end
        q_tile = rows.load(q, own, channels, c.dim)
        weighted, peak, total = softmax.start(c.tile_rows, c.width)
        if c.has_sinks:  # The sink counts once, in a tile's first run.
            sink = tl.load(sinks + (sequence * c.kv_heads + kv_head) * c.group + row % c.group) * LOG2_E
            sink = tl.where(tl.load(item + _SPLIT) == 0, sink, HIDDEN)
            peak = tl.maximum(sink, FLOOR)
            total = tl.exp2(sink - peak)

        pages, first_key = table + sequence.to(tl.int64) * c.table_width, tl.load(item + _FIRST_KEY)
        last_key = tl.minimum(first_key + tl.load(item + _STEPS) * c.tile_keys, end)
        low = tl.maximum(position - (c.window - 1), 0) if c.window else tl.zeros_like(position)
        # Every row sees every key in between, so only the tiles that reach outside pay for a mask.
        plain_from, plain_to = tl.max(low, 0), tl.minimum(tl.min(high, 0), _first_hole(pages, first_key, last_key, c))
        ahead = _pages(pages, first_key, end, c)
        pool_head = tl.load(heads + sequence) if c.has_heads else kv_head
        into_cap, gain = c.into_cap, c.gain
        if c.has_scale:  # The constants are those of a scale of 1.
            if c.capped:
                into_cap = tl.load(scale + sequence) * c.into_cap
            else:
                gain = tl.load(scale + sequence) * c.gain
        for first in range(first_key, last_key, c.tile_keys):
            key = first + tl.arange(0, c.tile_keys)
            # Looked up a step early. Otherwise Triton gives the lookup a pipeline stage, which K and V then lack.
            page, ahead = ahead, _pages(pages, first + c.tile_keys, end, c)
            slot = page * c.page_size + (key.to(tl.uint32) % c.page_size).to(tl.int32)
            key_rows = tl.where(_in_pool(page, c), rows.of_head(slot, pool_head, c.pool_heads), -1)
            scores = tl.dot(q_tile, tl.trans(rows.load(k, key_rows, channels, c.dim)))
            if c.capped:
                scores = softmax.tanh(scores * into_cap)
            if (first < plain_from) | (first + c.tile_keys > plain_to):
                # A second lookup, since `page` is laid out for the loads and not for the scores.
                present = tl.where(_in_pool(_pages(pages, first, end, c), c), key, _NO_KEY)
                scores = tl.where(softmax.within(present, low, high), scores, HIDDEN)
            values = rows.load(v, key_rows, channels, c.dim)
            weighted, peak, total = softmax.update(weighted, peak, total, scores, gain, values)

        whole = tl.load(item + _SPLITS) == 1
        softmax.finish(out, lse, tl.where(whole, own, -1), weighted, peak, total, c.dim)
        if c.has_part:
            in_part = tl.where(whole | (own < 0), -1, tl.program_id(0) * c.tile_rows + place)
            softmax.finish(part, part_lse, in_part, weighted, peak, total, c.dim)


@triton.jit
def paged_attention_combine(
    part: tensor, part_lse: tensor, plan: tensor, old_out: tensor, old_lse: tensor,
    out: tensor, lse: tensor, c: constexpr,
) -> None:  # fmt: skip
    """One row of a split tile. The tile has at least two runs, and just one of its first two is at an even place."""
    program, channels = tl.program_id(0), tl.arange(0, c.width)
    index, kv_head = program // (c.used_rows * c.kv_heads) * 2, program // c.used_rows % c.kv_heads
    item, place = plan + index * _FIELDS, program % c.used_rows
    own = _locate(item, tl.load(item + _FIRST_ROW) + place, kv_head, c)
    split, splits = tl.load(item + _SPLIT), tl.load(item + _SPLITS)
    if (tl.load(item + _ROWS) > 0) & (own >= 0) & (splits > 1) & (split < 2):
        weighted, peak, total = softmax.start(1, c.width)
        for first in range(0, splits, _RUNS_AT_ONCE):
            run = first + tl.arange(0, _RUNS_AT_ONCE)
            source = tl.where(run < splits, ((index - split + run) * c.kv_heads + kv_head) * c.tile_rows + place, -1)
            logits = tl.load(part_lse + source, mask=source >= 0, other=HIDDEN) * LOG2_E
            new_peak = tl.maximum(peak, tl.max(logits, 0))
            shrink, weights = tl.exp2(peak - new_peak), tl.exp2(logits - new_peak)
            added = tl.sum(weights[:, None] * rows.load(part, source, channels, c.dim), 0)
            weighted, total = weighted * shrink[:, None] + added[None, :], total * shrink + tl.sum(weights, 0)
            peak = new_peak
        softmax.finish(out, lse, own + tl.arange(0, 1), weighted, peak, total, c.dim)
