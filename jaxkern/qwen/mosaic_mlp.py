"""A dense MLP for training, in which neither the join of gate and up nor its gradient is a pass of its own.

    forward      gate, up = h·Wᵀ for the norm h of x      inner = silu(gate) ⊙ up      y = x + inner·downᵀ
    backward     dinner = dy·down      dgate = dinner ⊙ up ⊙ silu′(gate)      dup = dinner ⊙ silu(gate)

The elementwise steps are the epilogues of each line's first product, and `x` is added in the epilogue of its own where
that pays. The other products are XLA's. The backward pass keeps `gate` and `up`. Its epilogue also makes `inner` again,
for the gradient of `down`.
"""

import functools

import jax
from jax import Array, lax

from jaxkern._common import transforms
from jaxkern._common.layout import Layout
from jaxkern._gpu.launch import Refs
from jaxkern._weights import dense_product, xla
from jaxkern._weights.dense_product import Place
from jaxkern._weights.forms import PROJECTION_RESIDUALS
from jaxkern._weights.projection import Projection, sigmoid_without_division
from jaxkern._weights.prologue import Prologue

_INPUTS = {"x": "B .", "norm": ".", "gate_proj": ". .", "up_proj": ". .", "down_proj": ". ."}
_LAYOUT = Layout(_INPUTS, ("B .",), residuals=("B .", "B ."), differentiable=tuple(_INPUTS))


def mlp(eps: float, x: Array, norm: Array, gate_proj: Array, up_proj: Array, down_proj: Array) -> Array:
    """`y`, for a bfloat16 `x [..., hidden]`."""
    weights = (weight.astype(x.dtype) for weight in (gate_proj, up_proj, down_proj))
    passes = functools.partial(_forward, eps), functools.partial(_backward, eps)
    return transforms.kernel_with_vjp(*passes, _LAYOUT, x, norm, *weights, name=PROJECTION_RESIDUALS)[0]


def _products(x: Array, *weights: Array) -> list[Array]:
    return xla.project(x, [Projection(weight, dtype=x.dtype) for weight in weights])


def _forward(eps: float, x: Array, norm: Array, gate_proj: Array, up_proj: Array, down: Array, keep: bool) -> tuple:
    inner, *kept = dense_product.gated(Prologue(norm, eps=eps).apply(x), gate_proj, up_proj, keep=keep)
    is_large = dense_product.suits_added(len(x), down)
    return dense_product.added(inner, down, x) if is_large else x + _products(inner, down)[0], *kept


def _backward(
    eps: float, x: Array, norm: Array, gate_proj: Array, up_proj: Array, down: Array, gate: Array, up: Array, dy: Array
) -> tuple:
    x, down, dy = lax.optimization_barrier((x, down, dy))  # Or XLA keeps the forward pass's norm.
    inner, dgate, dup = _join_gradients(dy, down, gate, up)
    (ddown,) = jax.vjp(functools.partial(_products, inner), down)[1]([dy])
    h, pull_back = Prologue(norm, eps=eps).vjp(x)
    dh, *dweights = jax.vjp(_products, h, gate_proj, up_proj)[1]([dgate, dup])
    dx, dprologue = pull_back(dh)
    return dx + dy, dprologue.norm, *dweights, ddown


def _join_gradients(dy: Array, down: Array, gate: Array, up: Array) -> tuple[Array, ...]:
    """`inner`, `dgate` and `dup`."""

    def finish(refs: Refs, place: Place, sums: list[Array]) -> None:
        for n, dinner in enumerate(sums):
            g, u = place.load(n)
            sigmoid = sigmoid_without_division(g)
            silu = g * sigmoid
            results = silu * u, dinner * u * (sigmoid + silu * (1 - sigmoid)), dinner * silu
            # Rounded before the first store, they take half the registers.
            rounded = [result.astype(gate.dtype) for result in results]
            for target, values in zip((refs.inner, refs.dgate, refs.dup), rounded, strict=True):
                place.store(target, n, values)

    outputs = dict.fromkeys(("inner", "dgate", "dup"), jax.ShapeDtypeStruct(gate.shape, gate.dtype))
    epilogue = lambda *at: functools.partial(finish, *at)
    results = dense_product.multiply("gated_gradients", epilogue, dy, [down.T], {}, outputs, beside=(gate, up))
    return tuple(results.values())
