"""The public functions of the Gated DeltaNet block: their meaning, their checks, and the choice of implementation."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern._block import layer, xla
from jaxkern._block.params import GatedDeltaNetParams, GatedDeltaNetState
from jaxkern._common import checks, dispatch, promotion
from jaxkern._common.dispatch import Implementation
from jaxkern._common.floats import wide_dtype
from jaxkern._delta_rule import api as delta_rule
from jaxkern._delta_rule import split
from jaxkern._weights.lora import LoraWeight
from jaxkern._weights.weight import QuantizedWeight


@promotion.standard
def gated_delta_net(
    params: GatedDeltaNetParams,
    x: ArrayLike,
    state: GatedDeltaNetState | None = None,
    *,
    segment_ids: ArrayLike | None = None,
    residual: bool = True,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
) -> tuple[Array, GatedDeltaNetState]:
    """One Gated DeltaNet block over a batch of sequences: for training, prefill and decode alike. It computes::

        h = rms_norm(x)        q, k, v = silu(conv(h·W))        o = gated_delta_rule(q, k, v, g(h), beta(h))
        y = x + (rms_norm(o)·output_gate(h·Wz))·Wout

    Args:
        params: the weights. Matrices are rounded to the dtype of `x`.
        x: `[B, T, hidden]`, where `B` is zero or more batch axes. Its dtype is the output's.
        state: what came before; zeros by default.
        segment_ids: `[B, T]` integers. A run of equal ids is a document, and a negative id is padding, whose output is
            zero. `state` starts the first document, later ones start from zero, and the last one's state is returned.
        residual: whether to add `x` to the output.
        axis_name: inside `shard_map`, the mesh axis over which `T` is split, as for `gated_delta_rule`.
        implementation: `"mosaic"`, `"triton"` (for the delta rule alone) or `"xla"`; by default the fastest.

    Returns:
        The output `[B, T, hidden]` and the state after it. Both are differentiable.

    Examples:
        >>> params = jaxkern.GatedDeltaNetParams.init(jax.random.key(0), 64, 2, 4, key_dim=16, value_dim=16)
        >>> y, state = jaxkern.gated_delta_net(params, jnp.ones((2, 10, 64), jnp.bfloat16))
        >>> y.shape, state.delta.shape
        ((2, 10, 64), (2, 4, 16, 16))
    """
    shapes = checks.Shapes()
    params = _params(shapes, params)
    x = shapes.floats("x", x, "*B T hidden")
    if state is not None:
        state = _state(shapes, "state", state, "*B", x, delta_rule.pool_dtypes(x)[:1])
    if segment_ids is not None:
        check = shapes.segment_ids if axis_name is None else shapes.integers  # Devices have to agree on the numbers.
        segment_ids = jnp.asarray(check("segment_ids", segment_ids, "*B T"))
    split.check_axis(axis_name)
    options = _options("gated_delta_net", shapes, x, residual, implementation)
    if x.size == 0:
        return x, GatedDeltaNetState.zeros(params, shapes.batch(), x.dtype) if state is None else state
    with dispatch.within(options.choice):
        return layer.dense(options, axis_name, params, x, state, segment_ids)


@promotion.standard
def ragged_gated_delta_net(
    params: GatedDeltaNetParams,
    x: ArrayLike,
    pool: GatedDeltaNetState,
    cu_seqlens: ArrayLike,
    slots: ArrayLike,
    *,
    read_slots: ArrayLike | None = None,
    save_slots: ArrayLike | None = None,
    max_seqlen: int | None = None,
    residual: bool = True,
    implementation: Implementation | None = None,
) -> tuple[Array, GatedDeltaNetState]:
    """`gated_delta_net` for serving: sequences of any lengths, each continuing a state in a pool.

    Donate `pool` to the enclosing `jax.jit` and it is updated in place. The indices, `max_seqlen` and the gradients
    are as for `ragged_gated_delta_rule`.

    Args:
        x: `[N, hidden]`, the tokens of all sequences, end to end.
        pool: a state whose one batch axis counts the slots. Its `delta` may be bfloat16 or float16.
        cu_seqlens: `[S + 1]`. Sequence `i` is tokens `cu_seqlens[i]:cu_seqlens[i + 1]`.
        slots: `[S]`, the state that each sequence continues and replaces. A slot outside the pool skips the sequence.
        read_slots: `[S]`, slots to start from instead; outside the pool means a zero state.
        save_slots: `[N]`. The state after token `n` is also stored in slot `save_slots[n]`, if that is in the pool.
        max_seqlen: a static bound on the lengths. Give it for decode: it picks the path with the fewest launches.

    Returns:
        The output `[N, hidden]`, zero for skipped sequences and for tokens in no sequence, and the new pool.
    """
    shapes = checks.Shapes()
    params = _params(shapes, params)
    x = shapes.floats("x", x, "N hidden")
    pool = _state(shapes, "pool", pool, "slots", x, delta_rule.pool_dtypes(x))
    indices = delta_rule.ragged_indices(shapes, cu_seqlens, read_slots, slots, save_slots)
    longest = len(x) if max_seqlen is None else min(len(x), checks.integer("max_seqlen", max_seqlen))
    options = _options("ragged_gated_delta_net", shapes, x, residual, implementation)
    if 0 in (shapes["N"], shapes["S"], shapes["slots"]):
        return jnp.zeros_like(x), pool
    with dispatch.within(options.choice):
        return layer.ragged(options, longest, params, x, pool, indices)


def _params(shapes: checks.Shapes, params: Any) -> GatedDeltaNetParams:
    params = checks.instance("params", params, GatedDeltaNetParams)
    fields: dict[str, Any] = {}

    def check(name: str, pattern: str) -> None:
        value = getattr(params, name)
        if isinstance(value, QuantizedWeight | LoraWeight) and name.endswith("proj"):
            if isinstance(value, LoraWeight):
                value.checked_factors(f"params.{name}")
            shapes.match(f"params.{name}", value.shape, pattern)
        else:
            value = fields[name] = shapes.floats(f"params.{name}", value, pattern)
        if 0 in value.shape:
            raise ValueError(f"params.{name} has shape {value.shape}; it should not be empty")

    small = {"q_conv": "width Hk K", "k_conv": "width Hk K", "v_conv": "width Hv V"}
    for name, pattern in (small | {"a_log": "Hv", "dt_bias": "Hv", "out_norm": "V"}).items():
        check(name, pattern)
    if shapes["width"] < 2:
        raise ValueError(f"params.q_conv has shape {params.q_conv.shape}; it should have at least two taps")
    if shapes["Hv"] % shapes["Hk"]:
        raise ValueError(f"params.v_conv has {shapes['Hv']} heads; that should be a multiple of Hk = {shapes['Hk']}")
    keys, values = shapes["Hk"] * shapes["K"], shapes["Hv"] * shapes["V"]
    for part, rows in zip("qkvzba", (keys, keys, values, values, "Hv", "Hv"), strict=True):
        check(f"{part}_proj", f"{rows} hidden")
    check("out_proj", f"hidden {values}")
    if params.input_norm is not None:
        check("input_norm", "hidden")
    for name in ("eps", "max_beta", *["out_eps"] * (params.out_eps is not None)):
        fields[name] = checks.number(f"params.{name}", getattr(params, name), positive=True)
    if fields["max_beta"] > 2:
        raise ValueError(f"params.max_beta is {params.max_beta}; it should be at most 2")
    xla.check_output_gate("params.output_gate", params.output_gate)
    return dataclasses.replace(params, tiled_out=checks.flag("params.tiled_out", params.tiled_out), **fields)


def _state(shapes: checks.Shapes, name: str, state: Any, lead: str, x: Array, dtypes: tuple) -> GatedDeltaNetState:
    state = checks.instance(name, state, GatedDeltaNetState)
    wide = wide_dtype(x.dtype).name
    exact = tuple(dict.fromkeys((x.dtype.name, wide)))  # Any other would round the inputs that it keeps.
    q, k, v = (
        shapes.floats(f"{name}.{part}_conv", old, f"{lead} {shapes['width'] - 1} {heads}", exact)
        for part, old, heads in zip("qkv", layer.convolutions(state), ("Hk K", "Hk K", "Hv V"), strict=True)
    )
    return GatedDeltaNetState(q, k, v, shapes.floats(f"{name}.delta", state.delta, f"{lead} Hv K V", dtypes))


def _options(name: str, shapes: checks.Shapes, x: Array, residual: bool, implementation: Any) -> layer.Options:
    shared = dispatch.needs_16_bits("x", x), delta_rule.too_wide(shapes["K"], shapes["V"])
    obstacles = list(shared)
    for what, size in (("the hidden size", shapes["hidden"]), ("Hv·V", shapes["Hv"] * shapes["V"])):
        obstacles.append(f"{what} is {size}, and the kernels need a multiple of 8" if size % 8 else None)
    choice = dispatch.choose(name, implementation, *obstacles, triton=shared)
    if choice.implementation == "triton":
        dispatch.in_xla(name, "norms, convolution and gates", "they have no Triton kernel")
    return layer.Options(choice, checks.flag("residual", residual))
