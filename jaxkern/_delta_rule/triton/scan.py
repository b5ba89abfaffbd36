"""The two kernels that carry a state along a sequence. A program has some value channels of one head of one sequence.

The chunked one holds the state transposed, as `[values, keys]`. Every product then has a computed left operand, which
stays in registers, and a loaded right one. In reverse it carries the state's gradient, takes dO for V, and gives dV:

    dV = solveᵀ·(scoresᵀ·dO + write ⊙ K dS)      dS ← 2^γlast·dS + Qᵀ(scale·2^γ ⊙ dO) − Kᵀ(2^γ ⊙ dV)
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._delta_rule.sequences import Span
from jaxkern._delta_rule.triton.prepare import CHUNK, chunk_tokens, exp2, item_of, load_gammas, scale_of
from jaxkern._triton import rows
from jaxkern._triton.products import dot

_FIELDS = tl.constexpr(len(Span._fields))
ROW, START, LENGTH, FIRST_CHUNK, READ, WRITE = map(tl.constexpr, range(len(Span._fields)))
_AT_ONCE = tl.constexpr(512)


@triton.jit
def share(spans: tensor, c: constexpr) -> tuple[tensor, tensor, tensor]:
    """This program's span, head and value channels."""
    program = tl.program_id(0)
    values = program % c.tiles * c.value_tile + tl.arange(0, c.value_tile)
    return spans + program // (c.tiles * c.heads) * _FIELDS, program // c.tiles % c.heads, values


@triton.jit
def _state_rows(slot: tensor, head: tensor, c: constexpr) -> tensor:
    keys = tl.arange(0, c.key_tile)
    return tl.where((slot >= 0) & (keys < c.key_size), (slot * c.heads + head) * c.key_size + keys, -1)


@triton.jit
def _first_state(first: tensor, last: tensor, span: tensor, head: tensor, values: tensor, c: constexpr) -> tensor:
    """`[keys, values]`. A pool is given as `last` alone."""
    state = tl.zeros((c.key_tile, c.value_tile), tl.float32)
    if c.pooled:
        state = rows.load(last, _state_rows(tl.load(span + READ), head, c), values, c.width).to(tl.float32)
    elif c.has_first:
        state = rows.load(first, _state_rows(tl.load(span + READ), head, c), values, c.width)
    return state


@triton.jit
def delta_rule_scan(
    q: tensor, k: tensor, v: tensor, solve: tensor, scores: tensor, gammas: tensor, betas: tensor, spans: tensor,
    traced_scale: tensor, first: tensor, old_out: tensor, old_last: tensor,
    out: tensor, last: tensor, states: tensor, errors: tensor, c: constexpr,
) -> None:  # fmt: skip
    """Can also keep the state that each chunk starts from, as `[items, values, keys]`, and E."""
    dtype: constexpr = k.dtype.element_ty
    span, head, values = share(spans, c)
    scale = scale_of(traced_scale, c)
    row, length = tl.load(span + ROW), tl.load(span + LENGTH)
    start, first_item = row * c.tokens + tl.load(span + START), item_of(row, head, tl.load(span + FIRST_CHUNK), c)
    keys, place, chunks = tl.arange(0, c.key_tile), tl.arange(0, CHUNK), tl.cdiv(length, CHUNK)
    state = tl.trans(_first_state(first, last, span, head, values, c))

    for step in range(chunks):
        chunk = chunks - 1 - step if c.reverse else step
        tokens, item = chunk_tokens(start + chunk * CHUNK, length - chunk * CHUNK), first_item + chunk
        key_rows, value_rows = rows.of_head(tokens, head // c.group, c.key_heads), rows.of_head(tokens, head, c.heads)
        own = item * CHUNK + place
        k_tile = rows.load(k, key_rows, keys, c.key_size)
        v_tile = tl.trans(rows.load(v, value_rows, values, c.value_size))
        gamma, gamma_last = load_gammas(gammas, item, dtype)
        decay, write = exp2(gamma)[None, :], (exp2(gamma_last - gamma) * tl.load(betas + own))[None, :]

        narrow = state.to(dtype)
        if c.has_states:
            rows.store(states, tl.where(values < c.width, item * c.width + values, -1), keys, c.key_size, narrow)
        read = dot(narrow, tl.trans(k_tile))
        state *= exp2(gamma_last)
        if c.reverse:
            error = dot(v_tile, rows.load(scores, own, place, CHUNK), read * write)
            result = dot(error.to(dtype), rows.load(solve, own, place, CHUNK))
            state = dot((result * -decay).to(dtype), k_tile, state)
            state = dot((v_tile * (decay * scale)).to(dtype), rows.load(q, key_rows, keys, c.key_size), state)
            if c.has_out:
                rows.store(out, value_rows, values, c.value_size, tl.trans(result))
        else:
            error = dot((v_tile - read * decay).to(dtype), tl.trans(rows.load(solve, own, place, CHUNK)))
            state = dot((error * write).to(dtype), k_tile, state)
            if c.has_out:
                result = dot(narrow, tl.trans(rows.load(q, key_rows, keys, c.key_size))) * (decay * scale)
                result = dot(error.to(dtype), tl.trans(rows.load(scores, own, place, CHUNK)), result)
                rows.store(out, value_rows, values, c.value_size, tl.trans(result))
            if c.has_errors:
                rows.store(errors, own, values, c.value_size, tl.trans(error))

    rows.store(last, _state_rows(tl.load(span + WRITE), head, c), values, c.width, tl.trans(state))


@triton.jit
def _key_vector(array: tensor, row: tensor, c: constexpr) -> tensor:
    """One token's q or k, as a float32 column."""
    keys = tl.arange(0, c.key_tile)
    x = tl.load(array + row.to(tl.int64) * c.key_size + keys, mask=keys < c.key_size, other=0.0).to(tl.float32)
    if c.normalize:
        x *= tl.rsqrt(tl.sum(x * x, 0) + 1e-6)
    return x[:, None]


@triton.jit
def _clear(out: tensor, spans: tensor, token: tensor, c: constexpr) -> None:
    """Zeros a token's output if it is in no span. The spans all lie in one row."""
    place, covered = tl.arange(0, _AT_ONCE), tl.zeros((_AT_ONCE,), tl.int32)
    for first in range(0, c.sequences, _AT_ONCE):
        span = spans + tl.minimum(first + place, c.sequences - 1) * _FIELDS
        step = token - tl.load(span + START)
        covered |= ((step >= 0) & (step < tl.load(span + LENGTH))).to(tl.int32)
    if tl.max(covered, 0) == 0:
        for first in range(0, c.heads * c.width, _AT_ONCE):
            rows.store(out, token + tl.arange(0, 1), first + place, c.heads * c.width, tl.zeros((1, 1), tl.float32))


@triton.jit
def delta_rule_recurrent(
    q: tensor, k: tensor, v: tensor, g: tensor, beta: tensor, saves: tensor, spans: tensor,
    traced_scale: tensor, first: tensor, old_last: tensor, last: tensor, out: tensor, c: constexpr,
) -> None:  # fmt: skip
    """A token at a time, in float32. The log decay is natural. With a pool, further programs run `_clear`."""
    extra = tl.program_id(0) - c.sequences * c.heads * c.tiles
    if c.pooled and extra >= 0:
        _clear(out, spans, extra, c)
        return
    span, head, values = share(spans, c)
    scale = scale_of(traced_scale, c)
    start = tl.load(span + ROW) * c.tokens + tl.load(span + START)
    state = _first_state(first, last, span, head, values, c)

    for step in range(tl.load(span + LENGTH)):
        token = start + step
        key_row, row = rows.of_head(token, head // c.group, c.key_heads), rows.of_head(token, head, c.heads)
        channels, key = row.to(tl.int64) * c.width + values, _key_vector(k, key_row, c)
        state *= tl.exp(tl.load(g + row))
        error = tl.load(v + channels, mask=values < c.width, other=0.0) - tl.sum(state * key, 0)
        state += key * (tl.load(beta + row) * error)[None, :]
        result = tl.sum(state * _key_vector(q, key_row, c), 0) * scale
        tl.store(out + channels, result.to(out.dtype.element_ty), mask=values < c.width)
        if c.has_saves:
            rows.store(last, _state_rows(tl.load(saves + token), head, c), values, c.width, state)

    rows.store(last, _state_rows(tl.load(span + WRITE), head, c), values, c.width, state)
