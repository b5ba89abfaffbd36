"""The steps around the delta rule, as kernels or in XLA, behind the shared transform rules.

Where a device's channels do not suit the kernels, the XLA form stands in for them, with a warning.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxkern._block import mosaic, mosaic_decode, mosaic_output, xla
from jaxkern._block.xla import Parts
from jaxkern._common import dispatch, transforms
from jaxkern._common.dispatch import Choice
from jaxkern._common.layout import Layout, place
from jaxkern._common.masking import only
from jaxkern._delta_rule.sequences import live_and_starts

# For `jax.checkpoint_policies.save_only_these_names`: the results of the convolution's and the gated norm's kernels.
GATED_DELTA_NET_RESIDUALS = "jaxkern_gated_delta_net_residuals"
STEP_TOKENS = 16  # Up to here a sequence is walked by one block of the step kernel.
_FOR_STEPS = f"the kernel is for a max_seqlen of up to {STEP_TOKENS}"

_HEADS, _TAPS, _POOL = "B . h .", ". h .", "B . . h ."
_INDICES = {"offsets": "B ."}
_layout = functools.partial(Layout, weights=("taps", "decay", "input_norm", "out_norm"))
_CONVOLVE = _layout({"qkv": _HEADS, "taps": _TAPS, "starts": "B ."}, (_HEADS,), differentiable=("qkv", "taps"))
_JOIN = {"convolved": _HEADS, "qkv": _HEADS, "taps": _TAPS}
_JOIN_ROWS = _layout({**_JOIN, "state": _HEADS, "segment_ids": "B ."}, (_HEADS, _HEADS))
_JOIN_POOL = _layout({**_JOIN, "pool": _POOL, **_INDICES}, (_HEADS, _POOL))
_STEP = {"qkv": _HEADS, "gates": "B . h", "taps": _TAPS, "decay": "h"}
_STEP_ROWS = _layout({**_STEP, "state": _HEADS}, (_HEADS, "B . h", _HEADS), differentiable=(*_STEP, "state"))
_STEP_POOL = _layout({**_STEP, "pool": _POOL, **_INDICES}, (_HEADS, "B . h", _POOL), differentiable=(*_STEP, "pool"))
_DECODE = _layout(
    {**_STEP, "z": _HEADS, "out_norm": ".", "histories": _POOL, "pool": "B . h . .", **_INDICES},
    (_HEADS, _POOL, "B . h . ."),
)
_INPUT = {"x": "B . .", "input_norm": "."}
_NORM = _layout({**_INPUT, "cu_seqlens": "B .", "slots": "B ."}, ("B . .", "B . ."), differentiable=tuple(_INPUT))
_GATED_NORM = _layout({"out": _HEADS, "z": _HEADS, "out_norm": "."}, (_HEADS,), differentiable=("out", "z", "out_norm"))
_ADD = Layout({"product": "B . n", "x": "B . n", "segment_ids": "B ."}, ("B . n",))


def no_kernel(choice: Choice, part: str, reason: str = "it has no kernel") -> None:
    """Notes a step that runs in XLA between the kernels."""
    if choice.implementation == "mosaic":
        dispatch.in_xla(choice.operation, part, reason)


def _convolution_falls_back(choice: Choice, taps: Parts) -> bool:
    return dispatch.falls_back(choice.operation, "convolution", mosaic.obstacle(taps))


def _hidden_size_falls_back(choice: Choice, part: str, x: Array, most: int | None = None) -> bool:
    size, needed = x.shape[-1], f"a multiple of {mosaic.THREADS}{f' up to {most}' if most else ''}"
    fits = size % mosaic.THREADS == 0 and size <= (most or size)
    obstacle = None if fits else f"x has {size} channels on a device, and the kernel needs {needed}"
    return dispatch.falls_back(choice.operation, part, obstacle)


def _either(
    choice: Choice, part: str, kernel: Callable[..., tuple], form: Callable[..., tuple], layout: Layout, *args: Any
) -> tuple:
    """Runs the chosen one. The kernel gets the form's gradient, for the layout's first arguments."""

    def forward(*args: Any, keep: bool) -> tuple:
        return kernel(*args)

    def backward(*args: Any) -> tuple:
        no_kernel(choice, f"backward pass of the {part}")
        varied, given = len(layout.differentiable), len(layout.inputs)
        return jax.vjp(lambda *xs: form(*xs, *args[varied:given]), *args[:varied])[1](args[given:])

    kernels = functools.partial(transforms.kernel_with_vjp, forward, backward, layout, name=GATED_DELTA_NET_RESIDUALS)
    return dispatch.run(choice, kernels, functools.partial(transforms.portable, form, layout), *args)


def _convolve_xla(xs: Parts, taps: Parts, starts: Array | None) -> tuple[Parts]:
    return (tuple(xla.convolve(x, w, starts) for x, w in zip(xs, taps, strict=True)),)


def _convolve(choice: Choice, xs: Parts, taps: Parts, starts: Array | None) -> Parts:
    def forward(xs: Parts, taps: Parts, starts: Array | None, keep: bool) -> tuple[Parts]:
        if _convolution_falls_back(choice, taps):
            return _convolve_xla(xs, taps, starts)
        return (tuple(mosaic.convolve(x, w, starts) for x, w in zip(xs, taps, strict=True)),)

    def backward(xs: Parts, taps: Parts, starts: Array | None, douts: Parts) -> tuple:
        if _convolution_falls_back(choice, taps):
            return jax.vjp(lambda xs, taps: _convolve_xla(xs, taps, starts)[0], xs, taps)[1](douts)
        parts = (mosaic.convolve_gradients(x, w, starts, dout) for x, w, dout in zip(xs, taps, douts, strict=True))
        return tuple(zip(*parts, strict=True))

    kernels = functools.partial(
        transforms.kernel_with_vjp, forward, backward, _CONVOLVE, name=GATED_DELTA_NET_RESIDUALS
    )
    portable = functools.partial(transforms.portable, _convolve_xla, _CONVOLVE)
    return dispatch.run(choice, kernels, portable, xs, taps, starts)[0]


def mix_rows(
    choice: Choice,
    max_beta: float,
    xs: Parts,
    logits: Parts,
    taps: Parts,
    decay: Parts,
    history: Parts | None,
    segment_ids: Array | None,
) -> tuple[Parts, Parts, Parts]:
    """The convolved `xs [B, T, H, D]`, `(g, beta)` and the new history."""

    def form(xs: Parts, logits: Parts, taps: Parts, decay: Parts, history: Parts) -> tuple:
        outs, history = xla.join_rows(*_convolve_xla(xs, taps, None), xs, taps, history, None)
        return outs, xla.gates(logits, decay, max_beta), history

    def kernel(xs: Parts, logits: Parts, taps: Parts, decay: Parts, history: Parts) -> tuple:
        if _convolution_falls_back(choice, taps):
            return form(xs, logits, taps, decay, history)
        *results, pools = mosaic.step(xs, logits, taps, decay, tuple(x[:, None] for x in history), max_beta=max_beta)
        return *results, tuple(pool[:, 0] for pool in pools)

    if xs[0].shape[-3] <= STEP_TOKENS and history is not None and segment_ids is None:
        return _either(choice, "convolution", kernel, form, _STEP_ROWS, xs, logits, taps, decay, history)
    no_kernel(choice, "gates", f"their kernel takes up to {STEP_TOKENS} tokens, with a state and no segment_ids")
    starts = None if segment_ids is None else xla.document_starts(segment_ids)
    outs = _convolve(choice, xs, taps, starts)
    outs, history = transforms.portable(xla.join_rows, _JOIN_ROWS, outs, xs, taps, history, segment_ids)
    return outs, xla.gates(logits, decay, max_beta), history


def _join_pool(outs: Parts, xs: Parts, taps: Parts, pools: Parts, indices: tuple) -> tuple[Parts, Parts]:
    join = jax.vmap(xla.join_pool, (0, 0, None, 0, 0, 0, 0, 0))
    outs, pools = zip(*(join(*part, *indices) for part in zip(outs, xs, taps, pools, strict=True)), strict=True)
    return outs, pools


def mix_pool(
    choice: Choice,
    max_beta: float,
    longest: int,
    xs: Parts,
    logits: Parts,
    taps: Parts,
    decay: Parts,
    pools: Parts,
    indices: tuple,
) -> tuple[Parts, Parts, Parts]:
    """`mix_rows` for a ragged batch. `indices` are `cu_seqlens`, `read_slots`, `slots` and `save_slots`."""
    starts = lambda offsets, _, slots, __: live_and_starts(len(xs[0]), len(pools[0]), offsets, slots)[1]
    if longest > STEP_TOKENS:
        no_kernel(choice, "gates", _FOR_STEPS)
        outs = _convolve(choice, xs, taps, starts(*indices))
        outs, pools = transforms.portable(_join_pool, _JOIN_POOL, outs, xs, taps, pools, indices)
        return outs, xla.gates(logits, decay, max_beta), pools

    def form(xs: Parts, logits: Parts, taps: Parts, decay: Parts, pools: Parts, indices: tuple) -> tuple:
        outs, pools = _join_pool(*_convolve_xla(xs, taps, jax.vmap(starts)(*indices)), xs, taps, pools, indices)
        return outs, xla.gates(logits, decay, max_beta), pools

    def kernel(xs: Parts, logits: Parts, taps: Parts, *rest: Any) -> tuple:
        run = form if _convolution_falls_back(choice, taps) else functools.partial(mosaic.step, max_beta=max_beta)
        return run(xs, logits, taps, *rest)

    return _either(choice, "convolution", kernel, form, _STEP_POOL, xs, logits, taps, decay, pools, indices)


def decode(choice: Choice, options: mosaic_decode.Options, apart: Callable[..., tuple], *args: Any) -> tuple:
    """`mosaic_decode.decode`. A gradient goes through `apart(choice, *args)`, which runs its steps one by one."""
    parts, fused = functools.partial(apart, choice), functools.partial(mosaic_decode.decode, options)
    kernels = functools.partial(transforms.kernel_for, parts, fused, _DECODE, name=choice.operation)
    portable = functools.partial(apart, dataclasses.replace(choice, implementation="xla", named=True))
    return dispatch.run(choice, kernels, dispatch.standing_by(portable), *args)


def norm_live(
    choice: Choice, eps: float, longest: int, count: int, x: Array, weight: Array | None, offsets: Array, slots: Array
) -> tuple[Array, Array]:
    """`x [N, hidden]` with zeros for the tokens of no sequence, and its norm. The pool has `count` slots."""

    def form(x: Array, weight: Array | None, offsets: Array, slots: Array) -> tuple[Array, Array]:
        x = only(jax.vmap(functools.partial(live_and_starts, x.shape[1], count))(offsets, slots)[0], x)
        return x, x if weight is None else xla.rms_norm(x, weight, eps).astype(x.dtype)

    def kernel(x: Array, *rest: Any) -> tuple:
        if longest > STEP_TOKENS:
            no_kernel(choice, "input norm", _FOR_STEPS)
            return form(x, *rest)
        if _hidden_size_falls_back(choice, "input norm", x, mosaic.MAX_HIDDEN):
            return form(x, *rest)
        return mosaic.norm_live(x, *rest, count=count, longest=longest, eps=eps)

    return _either(choice, "input norm", kernel, form, _NORM, x, weight, offsets, slots)


def gated_norm(choice: Choice, eps: float, gate: str, out: Array, z: Array, weight: Array) -> Array:
    """`xla.gated_norm`."""

    def form(*args: Array) -> tuple[Array]:
        return (xla.gated_norm(*args, eps, gate),)

    def forward(out: Array, z: Array, weight: Array, keep: bool) -> tuple[Array]:
        if dispatch.falls_back(choice.operation, "gated norm", mosaic_output.gated_norm_obstacle(weight)):
            return form(out, z, weight)
        return (mosaic_output.gated_norm(out, z, weight, eps, gate),)

    def backward(out: Array, z: Array, weight: Array, dy: Array) -> tuple:
        if dispatch.falls_back(choice.operation, "gated norm", mosaic_output.gated_norm_obstacle(weight)):
            return jax.vjp(form, out, z, weight)[1]((dy,))
        return mosaic_output.gated_norm_gradients(out, z, weight, dy, eps, gate)

    kernels = functools.partial(
        transforms.kernel_with_vjp, forward, backward, _GATED_NORM, name=GATED_DELTA_NET_RESIDUALS
    )
    return dispatch.run(choice, kernels, functools.partial(transforms.portable, form, _GATED_NORM), out, z, weight)[0]


def add_live(choice: Choice, product: Array, x: Array, live: Array) -> Array:
    """`product + only(live, x)`, for a `product [B, T, hidden]` that is zero on padding.

    Masking `x` is a pass over all of it. The kernel instead follows a plain sum, which XLA may make inside the product,
    and touches only the rows of padding.
    """

    def form(product: Array, x: Array, live: Array) -> Array:
        return product + only(live, x)

    def kernel(product: Array, x: Array, live: Array) -> tuple[Array]:
        if _hidden_size_falls_back(choice, "masking of padding", x):
            return (form(product, x, live),)
        return (mosaic_output.clear(product + x, live),)

    @jax.custom_vjp  # `kernel_with_vjp` would keep `product` and `x`, which the gradient does not need.
    def add(*args: Array) -> Array:
        return transforms.kernel(kernel, _ADD, *args, name=choice.operation)[0]

    add.defvjp(lambda *args: (add(*args), args[-1]), lambda live, dy: (dy, only(live, dy), None))
    kernels = lambda *args: add(*place(_ADD, transforms.vary_like(args, args)))
    portable = lambda *args: transforms.portable(lambda *a: (form(*a),), _ADD, *args)[0]
    return dispatch.run(choice, kernels, portable, product, x, live)
