"""Softmax over tiles of scores, forward and backward. Exponents are kept in base 2."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from jaxkern._common import floats
from jaxkern._triton import rows
from jaxkern._triton.halves import Operand
from jaxkern._triton.products import dot, like, load, trans

LOG2_E = tl.constexpr(floats.LOG2_E)
# Where a row's maximum starts. It is finite so that a row of masked scores gives exp2(−inf), not exp2(NaN).
FLOOR = tl.constexpr(-1e30)
HIDDEN = tl.constexpr(-math.inf)


@triton.jit
def tanh(x: tensor) -> tensor:
    """For a soft cap. Near zero the quotient would cancel, and a large cap would multiply its error."""
    return tl.where(tl.abs(x) < 0.03, x - x * x * x * (1 / 3), 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def start(height: constexpr, width: constexpr) -> tuple[tensor, tensor, tensor]:
    """The state of each row: its weighted values, its largest logit, and the sum of `exp2(logit − peak)`."""
    return tl.zeros((height, width), tl.float32), tl.full((height,), FLOOR, tl.float32), tl.zeros((height,), tl.float32)


@triton.jit
def update(
    weighted: tensor, peak: tensor, total: tensor, scores: tensor, gain: tensor, values: "Operand"
) -> tuple[tensor, tensor, tensor]:
    """Takes in the logits `gain·scores`, for a positive gain, which is a constant or a scalar."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
    shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores * gain - new_peak[:, None])
    weighted = dot(like(weights, values), values, weighted * shrink[:, None])
    return weighted, new_peak, total * shrink + tl.sum(weights, 1)


@triton.jit
def finish(
    out: tensor, lse: tensor, own: tensor, weighted: tensor, peak: tensor, total: tensor, dim: constexpr
) -> None:
    """Writes the rows `own`. One that saw nothing gets 0 and −inf."""
    result = weighted * tl.where(total == 0, 0.0, 1 / total)[:, None]
    rows.store(out, own, tl.arange(0, weighted.shape[1]), dim, result)
    tl.store(lse + own, (peak + tl.log2(total)) * (1 / LOG2_E), mask=own >= 0)


@triton.jit
def within(columns: tensor, low: tensor, high: tensor) -> tensor:
    """Whether each column lies in each row's `[low, high)`, by one unsigned comparison."""
    length = tl.maximum(high - low, 0).to(tl.uint32)
    return (columns[None, :] - low[:, None]).to(tl.uint32) < length[:, None]


@triton.jit
def band(low: tensor, high: tensor) -> tuple[tensor, tensor]:
    """The range that holds every row's `[low, high)`."""
    end = tl.max(tl.where(low < high, high, 0), 0)
    return tl.min(tl.where(low < high, low, end), 0), end


@triton.jit
def factors(scales: tensor, batch: tensor, c: constexpr) -> tuple[tensor, tensor]:
    """A batch row's scale, which is `c.scale` unless there are `scales`; and the gain of its squashed products."""
    if c.has_scales:
        scale = tl.load(scales + batch)
        gain = scale * LOG2_E
    else:
        scale = tl.full((), c.scale, tl.float32)
        gain = tl.full((), c.scale * LOG2_E, tl.float32)
    if c.capped:
        gain = tl.full((), c.cap * LOG2_E, tl.float32)
    return scale, gain


@triton.jit
def squash(products: tensor, scale: tensor, c: constexpr) -> tensor:
    """What the gain turns into logits."""
    if c.capped:
        products = tanh(products * (scale * (1 / c.cap)))
    return products


@triton.jit
def pull_back(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, own: tensor, k_tile: "Operand", v_tile: "Operand",
    seen: tensor | None, dk: tensor, dv: tensor, scale: tensor, gain: tensor, c: constexpr,
) -> tuple[tensor, tensor, tensor]:  # fmt: skip
    """dQ of the query rows `own`, and dK and dV with their terms added. dQ and dK still lack the scale.

    Keys are the rows of Pᵀ = exp(logits − lse) and dSᵀ = Pᵀ ⊙ (V dOᵀ − delta). An absent query adds nothing.
    """
    q_tile = load(q, own, tl.arange(0, c.width), c.dim, c.split)
    d_tile = load(d_out, own, tl.arange(0, c.v_width), c.v_dim, c.split)
    squashed = squash(dot(k_tile, trans(q_tile)), scale, c)
    weights = tl.exp2(squashed * gain - rows.gather(lse, own)[None, :])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    dv = dot(like(weights, v_tile), d_tile, dv)
    if c.capped:
        weights *= 1 - squashed * squashed
    d_scores = like(weights * (dot(v_tile, trans(d_tile)) - rows.gather(delta, own)[None, :]), k_tile)
    return dot(trans(d_scores), k_tile), dot(d_scores, q_tile, dk), dv


@triton.jit
def pull_back_queries(
    q_tile: "Operand", d_tile: "Operand", lse: tensor, delta: tensor, k_tile: "Operand", v_tile: "Operand",
    seen: tensor | None, dq: tensor, scale: tensor, gain: tensor, c: constexpr,
) -> tensor:  # fmt: skip
    """dQ with the terms of these keys added. It still lacks the scale. Here queries are the rows."""
    squashed = squash(dot(q_tile, trans(k_tile)), scale, c)
    weights = tl.exp2(squashed * gain - lse[:, None])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    if c.capped:
        weights *= 1 - squashed * squashed
    d_scores = weights * (dot(d_tile, trans(v_tile)) - delta[:, None])
    return dot(like(d_scores, k_tile), k_tile, dq)
