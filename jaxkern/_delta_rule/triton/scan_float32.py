"""`scan`'s chunked kernel for float32, with the same arguments and equations, for up to 128 key channels.

A float32 product holds three terms of each operand, which that kernel's tiles leave no registers for. Here the state
is `[keys, values]`, in two panels of 64 keys. Every product then has a loaded 64 × 64 tile on the left, and on the
right a computed one that is as narrow as the program's share of the values.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._delta_rule.triton.prepare import CHUNK, chunk_tokens, exp2, item_of, load_gammas, scale_of
from jaxkern._delta_rule.triton.scan import FIRST_CHUNK, LENGTH, READ, ROW, START, WRITE, share
from jaxkern._triton import rows
from jaxkern._triton.products import dot

_PANEL = tl.constexpr(64)


@triton.jit
def _keys(panel: constexpr) -> tensor:
    return tl.arange(0, _PANEL) + panel * _PANEL


@triton.jit
def _state_rows(slot: tensor, head: tensor, panel: constexpr, c: constexpr) -> tensor:
    keys = _keys(panel)
    return tl.where((slot >= 0) & (keys < c.key_size), (slot * c.heads + head) * c.key_size + keys, -1)


@triton.jit
def _first_panel(
    first: tensor, last: tensor, slot: tensor, head: tensor, values: tensor, panel: constexpr, c: constexpr
) -> tensor:
    state = tl.zeros((_PANEL, c.value_tile), tl.float32)
    if c.pooled:
        state = rows.load(last, _state_rows(slot, head, panel, c), values, c.width).to(tl.float32)
    elif c.has_first:
        state = rows.load(first, _state_rows(slot, head, panel, c), values, c.width)
    return state


@triton.jit
def _read(x: tensor, key_rows: tensor, upper: tensor, lower: tensor, c: constexpr) -> tensor:
    """X S, where X is Q or K."""
    result = dot(rows.load(x, key_rows, _keys(0), c.key_size), upper)
    if c.key_size > _PANEL:
        result = dot(rows.load(x, key_rows, _keys(1), c.key_size), lower, result)
    return result


@triton.jit
def _write(
    x: tensor, key_rows: tensor, update: tensor, upper: tensor, lower: tensor, c: constexpr
) -> tuple[tensor, tensor]:
    """S + Xᵀ·update."""
    upper = dot(tl.trans(rows.load(x, key_rows, _keys(0), c.key_size)), update, upper)
    if c.key_size > _PANEL:
        lower = dot(tl.trans(rows.load(x, key_rows, _keys(1), c.key_size)), update, lower)
    return upper, lower


@triton.jit
def delta_rule_scan_float32(
    q: tensor, k: tensor, v: tensor, solve: tensor, scores: tensor, gammas: tensor, betas: tensor, spans: tensor,
    traced_scale: tensor, first: tensor, old_out: tensor, old_last: tensor,
    out: tensor, last: tensor, states: tensor, errors: tensor, c: constexpr,
) -> None:  # fmt: skip
    span, head, values = share(spans, c)
    scale = scale_of(traced_scale, c)
    row, length = tl.load(span + ROW), tl.load(span + LENGTH)
    start, first_item = row * c.tokens + tl.load(span + START), item_of(row, head, tl.load(span + FIRST_CHUNK), c)
    place, chunks = tl.arange(0, CHUNK), tl.cdiv(length, CHUNK)
    upper = _first_panel(first, last, tl.load(span + READ), head, values, 0, c)
    lower = _first_panel(first, last, tl.load(span + READ), head, values, 1, c)

    for step in tl.range(chunks, disable_licm=True):  # Addresses that are kept from step to step would spill.
        chunk = chunks - 1 - step if c.reverse else step
        tokens, item = chunk_tokens(start + chunk * CHUNK, length - chunk * CHUNK), first_item + chunk
        key_rows, value_rows = rows.of_head(tokens, head // c.group, c.key_heads), rows.of_head(tokens, head, c.heads)
        own = item * CHUNK + place
        v_tile = rows.load(v, value_rows, values, c.value_size)
        gamma, gamma_last = load_gammas(gammas, item, tl.float32)
        decay, write = exp2(gamma)[:, None], (exp2(gamma_last - gamma) * tl.load(betas + own))[:, None]
        across = exp2(gamma_last)

        if c.has_states:
            kept = tl.where(values < c.width, item * c.width + values, -1)
            rows.store(states, kept, _keys(0), c.key_size, tl.trans(upper))
            rows.store(states, kept, _keys(1), c.key_size, tl.trans(lower))
        read = _read(k, key_rows, upper, lower, c)
        if c.reverse:
            error = dot(tl.trans(rows.load(scores, own, place, CHUNK)), v_tile, read * write)
            result = dot(tl.trans(rows.load(solve, own, place, CHUNK)), error)
            if c.has_out:
                rows.store(out, value_rows, values, c.value_size, result)
            upper, lower = _write(q, key_rows, v_tile * (decay * scale), upper * across, lower * across, c)
            upper, lower = _write(k, key_rows, result * -decay, upper, lower, c)
        else:
            if c.has_out:
                result = _read(q, key_rows, upper, lower, c) * (decay * scale)
            error = dot(rows.load(solve, own, place, CHUNK), v_tile - read * decay)
            if c.has_errors:
                rows.store(errors, own, values, c.value_size, error)
            if c.has_out:
                result = dot(rows.load(scores, own, place, CHUNK), error, result)
                rows.store(out, value_rows, values, c.value_size, result)
            upper, lower = _write(k, key_rows, error * write, upper * across, lower * across, c)

    rows.store(last, _state_rows(tl.load(span + WRITE), head, 0, c), values, c.width, upper)
    rows.store(last, _state_rows(tl.load(span + WRITE), head, 1, c), values, c.width, lower)
