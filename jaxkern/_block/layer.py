"""The block's seven steps, on arguments that have been checked."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkern._block import forms, mosaic_decode, xla
from jaxkern._block.params import GatedDeltaNetParams as Params
from jaxkern._block.params import GatedDeltaNetState as State
from jaxkern._block.xla import Parts
from jaxkern._common import dispatch, transforms
from jaxkern._common.floats import wide_dtype, widened
from jaxkern._common.layout import Layout, auto_devices, shard_count, without_mesh
from jaxkern._common.masking import covered, for_gradients, only
from jaxkern._delta_rule import split
from jaxkern._delta_rule.api import gated_delta_rule, ragged_gated_delta_rule
from jaxkern._delta_rule.sequences import extents
from jaxkern._weights import dense_product
from jaxkern._weights.api import fused_projections, quantized_matmul
from jaxkern._weights.config import ProjectionConfig
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.mosaic import staging
from jaxkern._weights.projection import Projection, added_to
from jaxkern._weights.weight import QuantizedWeight, Weight

_MANY_ROWS = 1024
_SHARDED_OUT = Layout({"heads": "B h", "out_proj": ". h"}, ("B .",), weights=("out_proj",))
_SHARDED_LORA_OUT = Layout(
    {**_SHARDED_OUT.inputs, "out_proj.a": ". h", "out_proj.b": ". ."},
    ("B .",),
    weights=("out_proj", "out_proj.a", "out_proj.b"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    choice: dispatch.Choice
    residual: bool

    @property
    def delta_rule(self) -> dispatch.Implementation | None:
        """What it is asked for. Left to choose the XLA form, it would repeat the block's warning."""
        return self.choice.implementation if self.choice.named or self.choice.implementation == "xla" else None

    @property
    def projections(self) -> dispatch.Implementation | None:
        return "xla" if self.choice.implementation == "triton" else self.delta_rule

    @property
    def mixing(self) -> dispatch.Choice:
        """For the norms, the convolution and the gates. Like the projections, they have no Triton kernel."""
        is_triton = self.choice.implementation == "triton"
        return dataclasses.replace(self.choice, implementation="xla") if is_triton else self.choice


def convolutions(tree: Params | State) -> Parts:
    return tree.q_conv, tree.k_conv, tree.v_conv


def _is_long(params: Params, x: Array) -> bool:
    """Whether passes over `x` count for more than launches. Nothing may be sharded, since joining would gather it."""
    return math.prod(x.shape[:-1]) >= _MANY_ROWS and without_mesh(params, x)


def _gate_weights(params: Params, x: Array) -> list[AnyWeight]:
    """`a_proj` and `b_proj`, which for a long `x` are one matrix if they are dense."""
    a, b = params.a_proj, params.b_proj
    if isinstance(a, Array) and isinstance(b, Array) and _is_long(params, x):
        return [jnp.concatenate([a.astype(x.dtype), b.astype(x.dtype)])]
    return [a, b]


def _project(
    options: Options, params: Params, x: Array, norm: Array | None = None
) -> tuple[Array, tuple[Parts, Parts, Parts, Parts]]:
    """Z, and the arguments that the convolution and the gates start with."""
    gates = [Projection(w, dtype=wide_dtype(x.dtype)) for w in _gate_weights(params, x)]
    weights = [params.q_proj, params.k_proj, params.v_proj, params.z_proj]
    settings: dict[str, Any] = {"implementation": options.projections, "config": ProjectionConfig(jointly=True)}
    results = fused_projections(x, [*weights, *gates], input_norm=norm, eps=params.eps, **settings)
    flat, (a, b) = results[:4], results[4:] if len(gates) == 2 else jnp.split(results[4], 2, axis=-1)
    taps = convolutions(params)
    *qkv, z = (y.reshape(*y.shape[:-1], *w.shape[1:]) for y, w in zip(flat, (*taps, params.v_conv), strict=True))
    return z, (tuple(qkv), (a, b), taps, (params.a_log, params.dt_bias))


def _few_rows(weight: Weight) -> int:
    """Up to about this many, the product is a kernel that can add the residual. XLA takes a large dense one sooner."""
    return 96 if isinstance(weight, QuantizedWeight) or weight.size <= 2**20 else 16


def _sum_over_heads(options: Options, out: Array, weight: AnyWeight) -> Array:
    """Each device multiplies its own heads, and the products are summed. An adapter's `b` is whole on each."""
    matmul = lambda x, w: (quantized_matmul(x, w, implementation=options.projections),)
    if not isinstance(weight, LoraWeight):
        return transforms.portable(matmul, _SHARDED_OUT, out, weight)[0]
    adapted = lambda x, base, a, b: matmul(x, LoraWeight(base, a, b))
    return transforms.portable(adapted, _SHARDED_LORA_OUT, out, weight.base, weight.a, weight.b)[0]


def _out_eps(params: Params) -> float:
    return params.eps if params.out_eps is None else params.out_eps


def _base(weight: AnyWeight) -> Weight:
    return weight.base if isinstance(weight, LoraWeight) else weight


def _adds_in_kernel(options: Options, weight: AnyWeight, heads: Array) -> bool:
    """Whether the product of `heads [..., Hv, V]` with `weight` gets the residual as its epilogue."""
    is_whole = shard_count(heads, -2) == 1 and auto_devices(heads, weight) == 1
    is_large = options.choice.implementation == "mosaic" and _fills_each_device(weight, heads)
    return options.residual and is_whole and (is_large or math.prod(heads.shape[:-2]) <= _few_rows(_base(weight)))


def _fills_each_device(weight: AnyWeight, heads: Array) -> bool:
    """Whether the dense product suits one device's part, which is all that the projection will see."""
    if not isinstance(weight, Array) or shard_count(weight, 0) > 1:
        return False
    rows = math.prod(size // shard_count(heads, axis) for axis, size in enumerate(heads.shape[:-2]))
    return dense_product.suits_added(rows, weight)


def _finish(options: Options, params: Params, x: Array, out: Array, live: Array | None) -> Array:
    """Step 7. `x` counts as zero where it is not `live`. There `out` is zero too, unless `_adds_in_kernel`."""
    (*lead, heads, size), weight = out.shape, params.out_proj
    sharded, base, in_kernel = shard_count(out, -2) > 1, _base(weight), _adds_in_kernel(options, weight, out)
    if sharded and (params.tiled_out or isinstance(base, QuantizedWeight)):
        raise ValueError("params.out_proj is quantised or tiled; with sharded heads it should be a plain dense array")
    if params.tiled_out:
        key_heads = params.k_conv.shape[1]
        out = out.reshape(*lead, key_heads, heads // key_heads, size).swapaxes(-3, -2)
    out = out.reshape(*lead, heads * size)
    if sharded:
        y = _sum_over_heads(options, out, weight)
    elif in_kernel:
        return fused_projections(out, [added_to(x, weight, live)], implementation=options.projections)[0]
    else:  # On `Auto` axes, a bare product can be split by heads.
        y = quantized_matmul(out, weight, implementation=options.projections)
    if not options.residual:
        return y
    return x + y if live is None else forms.add_live(options.mixing, y, x, live)


def _halo(xs: Parts, history: Parts | None, width: int, ids: Array | None, axis_name: Any) -> tuple[Parts, Parts]:
    """The convolution's history at the start of this device's tokens, and at the end of all.

    A device's tokens shift the history along and add their own. That is an affine map, as the delta rule's is.
    """
    *batch, tokens, _, _ = xs[0].shape
    layout, fresh = (
        Layout({"x": "B . h .", "history": "B . h .", "ids": "B ."}, ("B . h .",)),
        split.fresh(ids, axis_name),
    )

    def after(x: Array, old: Array) -> Array:  # As `[B, H, width − 1, D]`, for matrices to act on.
        return widened(transforms.portable(lambda *a: (xla.last_inputs(*a),), layout, x, old, ids)[0]).swapaxes(-3, -2)

    eye = jnp.broadcast_to(jnp.eye(width - 1, dtype=xs[0].dtype)[:, None], (*batch, width - 1, 1, width - 1))
    shift, ends = after(jnp.zeros((*batch, tokens, 1, width - 1), eye.dtype), eye), []
    for x, old in zip(xs, history or (None,) * len(xs), strict=True):
        own = after(x, jnp.zeros((*batch, width - 1, *x.shape[-2:]), x.dtype))
        first = None if old is None else old.astype(own.dtype).swapaxes(-3, -2)
        both = split.relay(shift, own, first, fresh, axis_name)
        ends.append([end.swapaxes(-3, -2).astype(x.dtype if old is None else old.dtype) for end in both])
    entering, last = zip(*ends, strict=True)
    return entering, last


@functools.partial(jax.jit, static_argnums=(0, 1))
def dense(
    options: Options, axis_name: Any, params: Params, x: Array, state: State | None, segment_ids: Array | None
) -> tuple[Array, State]:
    live = None if segment_ids is None else segment_ids >= 0
    normed = x if live is None else only(live, x)
    # Given the norm, the projections make it again for the backward pass, and need not keep it.
    norm = params.input_norm if _is_long(params, x) else None
    if params.input_norm is not None and norm is None:
        forms.no_kernel(options.mixing, "input norm")
        normed = xla.rms_norm(normed, params.input_norm, params.eps).astype(x.dtype)
    z, inputs = _project(options, params, normed, norm)
    history, last = None if state is None else convolutions(state), None
    if axis_name is not None:
        history, last = _halo(inputs[0], history, len(params.q_conv), segment_ids, axis_name)
    (q, k, v), (g, beta), history = forms.mix_rows(options.mixing, params.max_beta, *inputs, history, segment_ids)
    out, delta = gated_delta_rule(
        *(q, k, v, g, beta, None if state is None else state.delta),
        normalize_qk=True,
        segment_ids=segment_ids,
        axis_name=axis_name,
        implementation=options.delta_rule,
    )
    q_conv, k_conv, v_conv = last or history
    out = forms.gated_norm(options.mixing, _out_eps(params), params.output_gate, out, z, params.out_norm)
    return _finish(options, params, x, out, live), State(q_conv, k_conv, v_conv, delta)


@functools.partial(jax.jit, static_argnums=(0, 1))
def ragged(
    options: Options, longest: int, params: Params, x: Array, pool: State, indices: tuple
) -> tuple[Array, State]:
    choice, (cu_seqlens, _, slots, _) = options.mixing, indices
    count, live = len(pool.delta), None
    if choice.implementation == "mosaic" and len(x) <= staging.MAX_ROWS and x.dtype == jnp.bfloat16:
        # The projections' kernel takes the norm. Padding stays in its own rows, and the last kernel clears those.
        live = covered(len(x), *extents(len(x), count, cu_seqlens, slots))
        x = for_gradients(live, x)
        z, inputs = _project(options, params, x, params.input_norm)
    else:
        x, normed = forms.norm_live(choice, params.eps, longest, count, x, params.input_norm, cu_seqlens, slots)
        z, inputs = _project(options, params, normed)
    if live is not None and not _adds_in_kernel(options, params.out_proj, z):
        x, z, live = only(live, x), only(live, z), None
    step = mosaic_decode.Options(longest, params.max_beta, _out_eps(params), params.output_gate)
    args = *inputs, z, params.out_norm, convolutions(pool), pool.delta, indices
    apart = lambda choice, *args: _mix_apart(dataclasses.replace(options, choice=choice), step, *args)
    if choice.implementation == "mosaic" and mosaic_decode.suits(inputs[2], params.out_norm, len(slots), longest):
        out, history, delta = forms.decode(choice, step, apart, *args)
    else:
        out, history, delta = _mix_apart(options, step, *args)
    q_conv, k_conv, v_conv = history
    return _finish(options, params, x, out, live), State(q_conv, k_conv, v_conv, delta)


def _mix_apart(options: Options, step: mosaic_decode.Options, *args: Any) -> tuple[Array, Parts, Array]:
    """Steps 3 to 6 of a ragged batch, one by one, for the arguments of `mosaic_decode.decode`."""
    xs, logits, taps, decay, z, out_norm, histories, pool, indices = args
    cu_seqlens, read_slots, slots, save_slots = indices
    qkv, gates, histories = forms.mix_pool(
        options.mixing, step.max_beta, step.longest, xs, logits, taps, decay, histories, indices
    )
    out, pool = ragged_gated_delta_rule(
        *(*qkv, *gates, pool, cu_seqlens, slots),
        read_slots=read_slots,
        save_slots=save_slots,
        max_seqlen=step.longest,
        normalize_qk=True,
        implementation=options.delta_rule,
    )
    return forms.gated_norm(options.mixing, step.eps, step.gate, out, z, out_norm), histories, pool
