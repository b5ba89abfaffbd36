"""dq, dk, dg and dβ, once both scans have run. A program takes one item, a panel of channels at a time.

With S the state that the chunk starts from, and dS the gradient of the one that it ends with:

    A = dO Eᵀ ⊙ D·scale        dq = scale·2^γ ⊙ dO Sᵀ + A·diag(β)·K
    B = −strict(dV Eᵀ ⊙ D)     dk = write ⊙ E dSᵀ − 2^γ ⊙ dV Sᵀ + (A·diag(β))ᵀ Q + (B·diag(β) + its transpose)·K

Each factor 2^γi passes its term's product with its own gradient to γi, and dg is the sum of dγ over later tokens.
In float32, registers cannot hold A and B beside the products with S and dS. One launch then gives the terms `of_pairs`
of tokens, and another those `of_states`.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._delta_rule.triton.prepare import CHUNK, chunk_tokens, decay_matrix, exp2, grams, load_gammas, scale_of
from jaxkern._triton import rows
from jaxkern._triton.products import dot


@triton.jit
def _sums(terms: tensor, beta: tensor) -> tuple[tensor, tensor]:
    """What the pairs of tokens give to dβ and to dγ."""
    return tl.sum(terms, 0), tl.sum(terms * beta[None, :], 1)


@triton.jit
def delta_rule_gradients(
    q: tensor, k: tensor, gammas: tensor, betas: tensor, states: tensor, dstates: tensor, errors: tensor,
    dout: tensor, dv: tensor, origins: tensor, counts: tensor, traced_scale: tensor,
    dq: tensor, dk: tensor, dg: tensor, dbeta: tensor, c: constexpr,
) -> None:  # fmt: skip
    """dq and dk have a row for each value head, to be summed over its group. dg is for the natural log decay."""
    dtype: constexpr = k.dtype.element_ty
    item, place, panel = tl.program_id(0), tl.arange(0, CHUNK), tl.arange(0, c.value_panel)
    row, head, origin = item // (c.heads * c.chunks), item // c.chunks % c.heads, item % c.chunks * CHUNK
    if c.has_origins:  # Sequences share the one row.
        tokens = chunk_tokens(tl.load(origins + item % c.chunks), tl.load(counts + item % c.chunks))
    else:
        tokens = chunk_tokens(row * c.tokens + origin, c.tokens - origin)
    own = item * CHUNK + place
    key_rows, value_rows = rows.of_head(tokens, head // c.group, c.key_heads), rows.of_head(tokens, head, c.heads)
    gamma, gamma_last = load_gammas(gammas, item, dtype)
    beta, scale = tl.load(betas + own), scale_of(traced_scale, c)

    if c.of_pairs:
        a, b = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        for first in range(0, c.value_size, c.value_panel):
            error = tl.trans(rows.load(errors, own, first + panel, c.value_size))
            a = dot(rows.load(dout, value_rows, first + panel, c.value_size), error, a)
            b = dot(rows.load(dv, value_rows, first + panel, c.value_size), error, b)
        decay = decay_matrix(gamma)
        a, b = a * decay, tl.where(place[:, None] == place[None, :], 0.0, -b * decay)
        qk, kk = grams(q, k, key_rows, scale, c)
        if dtype == tl.float32:  # One at a time, to spare registers. The compiler drops the product that is not used.
            by_beta, by_gamma = _sums(a * qk, beta)
            _, kk = grams(q, k, key_rows, scale, c)
            more_by_beta, more_by_gamma = _sums(b * kk, beta)
            by_beta, by_gamma = by_beta + more_by_beta, by_gamma + more_by_gamma
        else:
            by_beta, by_gamma = _sums(a * qk + b * kk, beta)
        narrow_a, b = (a * (beta * scale)[None, :]).to(dtype), b * beta[None, :]
        narrow_b = (b + tl.trans(b)).to(dtype)
    else:
        by_beta, by_gamma = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)

    since_start, until_end = exp2(gamma)[:, None], exp2(gamma_last - gamma)[:, None]
    written, carried = tl.zeros((CHUNK,), tl.float32), tl.zeros((c.value_panel,), tl.float32)
    for first_key in tl.range(0, c.key_size, c.key_panel, disable_licm=dtype == tl.float32):
        keys = first_key + tl.arange(0, c.key_panel)
        by_query = tl.zeros((CHUNK, c.key_panel), tl.float32)
        by_read, by_write = tl.zeros_like(by_query), tl.zeros_like(by_query)
        if c.of_states:
            for first in range(0, c.value_size, c.value_panel):
                values = first + panel
                state_rows = tl.where(values < c.value_size, item * c.value_size + values, -1)
                state = rows.load(states, state_rows, keys, c.key_size)
                dstate = rows.load(dstates, state_rows, keys, c.key_size)
                by_query = dot(rows.load(dout, value_rows, values, c.value_size), state, by_query)
                by_read = dot(rows.load(dv, value_rows, values, c.value_size), state, by_read)
                by_write = dot(rows.load(errors, own, values, c.value_size), dstate, by_write)
                carried += tl.sum(state.to(tl.float32) * dstate.to(tl.float32), 1)

        q_tile, k_tile = rows.load(q, key_rows, keys, c.key_size), rows.load(k, key_rows, keys, c.key_size)
        if c.of_states:
            by_query, by_read, by_write = by_query * (since_start * scale), by_read * since_start, by_write * until_end
            by_gamma += tl.sum(by_query * q_tile - by_read * k_tile, 1)
            written += tl.sum(by_write * k_tile, 1)
        if c.of_pairs:
            by_query = dot(narrow_a, k_tile, by_query)
        rows.store(dq, value_rows, keys, c.key_size, by_query)
        by_key = by_write * beta[:, None] - by_read if c.of_states else by_write
        if c.of_pairs:
            by_key = dot(narrow_b, k_tile, by_key)
            by_key = dot(tl.trans(narrow_a), q_tile, by_key)
        rows.store(dk, value_rows, keys, c.key_size, by_key)

    # A token's write decays with each later one. (For a B200, Triton 3.6 cannot compile a plain sum of `written`.)
    by_writes = 0.0
    if c.of_states:
        by_writes = tl.cumsum(written * beta, 0) - written * beta + exp2(gamma_last) * tl.sum(carried, 0)
    tl.store(dg + value_rows, tl.cumsum(by_gamma - beta * by_beta, 0, reverse=True) + by_writes, mask=tokens >= 0)
    tl.store(dbeta + value_rows, by_beta + written, mask=tokens >= 0)
