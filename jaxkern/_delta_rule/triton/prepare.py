"""The part of the chunked form that does not depend on the state. A program takes one chunk of one key head.

With γ the running sum of the log decay, in base 2, and D[i, j] = 2^(γi − γj), the chunked kernels compute

    solve  = (I + strict_lower(K Kᵀ ⊙ D)·diag(β))⁻¹      E = solve·(V − 2^γ ⊙ K S)
    scores = scale·lower(Q Kᵀ ⊙ D)·diag(β)               O = scale·2^γ ⊙ Q S + scores·E
    write  = 2^(γlast − γ)·β                             S ← 2^γlast·S + Kᵀ(write ⊙ E)

Keeping β out of E lets the backward pass find dβ without dividing by β. An item is one chunk of one value head.

After one large decay, differences of γ in float32 are too coarse for float32 results. For those, `gammas` holds the
log decays themselves, and each kernel sums them in float64.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._delta_rule import sequences
from jaxkern._triton import rows
from jaxkern._triton.products import dot

CHUNK = tl.constexpr(sequences.CHUNK)


@triton.jit
def item_of(row: tensor, head: tensor, chunk: tensor, c: constexpr) -> tensor:
    return (row * c.heads + head) * c.chunks + chunk


@triton.jit
def scale_of(traced_scale: tensor, c: constexpr) -> tensor:
    if c.has_traced_scale:
        return tl.load(traced_scale)
    else:
        return tl.full((), c.scale, tl.float32)


@triton.jit
def chunk_tokens(origin: tensor, count: tensor) -> tensor:
    """−1 past the first `count`."""
    place = tl.arange(0, CHUNK)
    return tl.where(place < count, origin + place, -1)


@triton.jit
def load_gammas(gammas: tensor, item: tensor, dtype: constexpr) -> tuple[tensor, tensor]:
    """γ and γlast."""
    stored = tl.load(gammas + (item * CHUNK + tl.arange(0, CHUNK)))
    if dtype == tl.float32:
        return tl.cumsum(stored.to(tl.float64), 0), tl.sum(stored.to(tl.float64), 0)
    else:
        return stored, tl.load(gammas + item * CHUNK + (CHUNK - 1))


@triton.jit
def exp2(x: tensor) -> tensor:
    return tl.exp2(x.to(tl.float32))


@triton.jit
def decay_matrix(gamma: tensor) -> tensor:
    """D, with zeros above the diagonal."""
    place = tl.arange(0, CHUNK)
    return tl.where(place[:, None] >= place[None, :], exp2(gamma[:, None] - gamma[None, :]), 0.0)


@triton.jit
def grams(q: tensor, k: tensor, key_rows: tensor, scale: tensor, c: constexpr) -> tuple[tensor, tensor]:
    """scale·Q Kᵀ, and K Kᵀ without its diagonal."""
    place = tl.arange(0, CHUNK)
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    width: constexpr = 16 if k.dtype.element_ty == tl.float32 else 64
    for first in range(0, c.key_size, width):
        keys = rows.load(k, key_rows, first + tl.arange(0, width), c.key_size)
        qk = dot(rows.load(q, key_rows, first + tl.arange(0, width), c.key_size), tl.trans(keys), qk)
        kk = dot(keys, tl.trans(keys), kk)
    return qk * scale, tl.where(place[:, None] == place[None, :], 0.0, kk)


@triton.jit
def _invert(lower: tensor, dtype: constexpr) -> tensor:
    """(I + L)⁻¹ for a strictly lower triangular L, with operands of `dtype`.

    X starts as the inverses of the 2 × 2 squares on the diagonal, and a round merges these in pairs: X ← X − X·L_off·X,
    where L_off is the square of L between the two. A Neumann series would not be stable when keys repeat.
    """
    place = tl.arange(0, CHUNK)
    apart = place[:, None] ^ place[None, :]
    x = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(dtype)
    minus_lower = (-lower).to(dtype)
    for level in tl.range(1, 6, disable_licm=dtype == tl.float32):  # Its terms leave no registers for the masks.
        between = tl.where(apart >> level == 1, minus_lower, tl.zeros_like(minus_lower))
        x += dot(dot(x, between).to(dtype), x).to(dtype)
    return x


@triton.jit
def delta_rule_prepare(
    q: tensor, k: tensor, g: tensor, beta: tensor, origins: tensor, counts: tensor, traced_scale: tensor,
    solve: tensor, scores: tensor, gammas: tensor, betas: tensor, c: constexpr,
) -> None:  # fmt: skip
    exact: constexpr = k.dtype.element_ty == tl.float32
    chunk, key_head = tl.program_id(0) // c.key_heads, tl.program_id(0) % c.key_heads
    tokens, place = chunk_tokens(tl.load(origins + chunk), tl.load(counts + chunk)), tl.arange(0, CHUNK)
    key_rows = rows.of_head(tokens, key_head, c.key_heads)
    if not exact:
        qk, kk = grams(q, k, key_rows, scale_of(traced_scale, c), c)

    for member in tl.range(c.group, disable_licm=exact):
        head = key_head * c.group + member
        own = item_of(chunk // c.chunks, head, chunk % c.chunks, c) * CHUNK + place
        log_decay = rows.gather(g, rows.of_head(tokens, head, c.heads))
        gamma = tl.cumsum(log_decay.to(tl.float64 if exact else tl.float32), 0)
        weight = rows.gather(beta, rows.of_head(tokens, head, c.heads))
        tl.store(gammas + own, log_decay if exact else gamma)
        tl.store(betas + own, weight)
        if exact:  # Its inverse leaves no registers to keep them in.
            qk, kk = grams(q, k, key_rows, scale_of(traced_scale, c), c)
        decay = decay_matrix(gamma) * weight[None, :]
        rows.store(scores, own, place, CHUNK, qk * decay)
        rows.store(solve, own, place, CHUNK, _invert(kk * decay, tl.float32 if exact else tl.float16))
