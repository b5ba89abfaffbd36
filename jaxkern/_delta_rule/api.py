"""The public functions of the gated delta rule: their meaning, their checks, and the choice of implementation."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion
from jaxkern._common.dispatch import Implementation
from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import shard_count
from jaxkern._delta_rule import forms, sequences, split
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._delta_rule.scale import rescale, separate
from jaxkern._flash.scale import checked_scale

_MOST_KEY_CHANNELS, _MOST_VALUE_CHANNELS = 256, 512
_MOST_GATED_CHANNELS = 128  # Key channels with a gate each.


@promotion.standard
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: ArrayLike | None = None,
    *,
    scale: float | Array | None = None,
    normalize_qk: bool = False,
    segment_ids: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    implementation: Implementation | None = None,
    config: DeltaRuleConfig | None = None,
) -> tuple[Array, Array]:
    """The gated delta rule over a batch of sequences. For each token and value head::

        S ← exp(g)·S      u = beta·(v − Sᵀk)      S ← S + k uᵀ      out = scale·Sᵀq

    Value head `h` reads key head `h // (Hv / Hk)`. `B` is zero or more batch axes.

    Args:
        q: `[B, T, Hk, K]`. Its dtype, which `k` and `v` share, is the output's.
        k: `[B, T, Hk, K]`.
        v: `[B, T, Hv, V]`.
        g: `[B, T, Hv]`, the log decay, at most 0. `-inf` wipes the state. `[B, T, Hv, K]` gives each key channel its
            own, `S ← diag(exp(g))·S`, as in Kimi Delta Attention.
        beta: `[B, T, Hv]`, in [0, 2].
        state: `[B, Hv, K, V]` float32, key-major. Zeros by default.
        scale: `K ** -0.5` by default.
        normalize_qk: first apply `x·rsqrt(Σx² + 1e-6)` to q and k.
        segment_ids: `[B, T]` integers. A run of equal ids is a document, and a negative id is padding, whose output is
            zero. `state` starts the first document, later ones start from zero, and the last one's state is returned.
        axis_name: inside `shard_map`, the mesh axis over which `T` is split, in order. `state` is then the whole
            sequence's first, and its last is returned on every device.
        implementation: `"mosaic"`, `"triton"` or `"xla"`; by default the fastest that applies.
        config: overrides the kernels' heuristics.

    Returns:
        The output `[B, T, Hv, V]` and the final state `[B, Hv, K, V]`. Both are differentiable.

    Examples:
        With one unit key, no decay and `beta = 0.5`, each token moves the state halfway to its value:

        >>> q = k = jnp.ones((3, 1, 1))
        >>> v, g, beta = jnp.full((3, 1, 1), 8.0), jnp.zeros((3, 1)), jnp.full((3, 1), 0.5)
        >>> out, state = jaxkern.gated_delta_rule(q, k, v, g, beta)
        >>> print(out.ravel(), state.ravel())
        [4. 6. 7.] [7.]
    """
    split.check_axis(axis_name)
    shapes, given_ids = checks.Shapes(), segment_ids
    q, k, v, g, beta = _tokens(shapes, "*B T", q, k, v, g, beta)
    first = None if state is None else shapes.floats("state", state, "*B Hv K V").astype(g.dtype)
    if segment_ids is not None:
        segment_ids = shapes.segment_ids("segment_ids", segment_ids, "*B T")
    options, given, factor = _options("gated_delta_rule", q, v, g, scale, normalize_qk, implementation, config)
    if shapes["T"] == 0:
        empty = jnp.zeros((*shapes.batch(), shapes["Hv"], shapes["K"], shapes["V"]), g.dtype)
        return jnp.zeros_like(v), empty if first is None else first
    q, k = _one_key_head_a_device(q, k, v)
    rule = lambda values, start: forms.gated_delta_rule(options, given, q, k, values, g, beta, start, segment_ids)
    if axis_name is None:
        out, last = rule(v, first)
    else:  # Renumbered ids could not be compared between devices.
        out, last = split.across_devices(rule, v, shapes["K"], first, jax.tree.map(jnp.asarray, given_ids), axis_name)
    return rescale(out, factor, None if segment_ids is None else segment_ids >= 0), last


@promotion.standard
def ragged_gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    pool: ArrayLike,
    cu_seqlens: ArrayLike,
    slots: ArrayLike,
    *,
    read_slots: ArrayLike | None = None,
    save_slots: ArrayLike | None = None,
    max_seqlen: int | None = None,
    scale: float | Array | None = None,
    normalize_qk: bool = False,
    implementation: Implementation | None = None,
    config: DeltaRuleConfig | None = None,
) -> tuple[Array, Array]:
    """`gated_delta_rule` for serving: sequences of any lengths, each continuing a state in a pool.

    Donate `pool` to the enclosing `jax.jit` and it is updated in place. Gradients reach the tokens and the pool; with
    `save_slots`, only under `implementation="xla"`. The arguments not listed here are those of `gated_delta_rule`.

    Args:
        q: `[N, Hk, K]`, the tokens of all sequences, end to end.
        k: `[N, Hk, K]`.
        v: `[N, Hv, V]`.
        g: `[N, Hv]` or `[N, Hv, K]`.
        beta: `[N, Hv]`.
        pool: `[slots, Hv, K, V]`, float32, bfloat16 or float16. It keeps its dtype, and is rounded once a call.
        cu_seqlens: `[S + 1]`. Sequence `i` is tokens `cu_seqlens[i]:cu_seqlens[i + 1]`. An empty one writes nothing.
        slots: `[S]`, the state that each sequence continues and replaces. A slot outside the pool skips the sequence.
        read_slots: `[S]`, slots to start from instead; outside the pool means a zero state. Several sequences may read
            a slot that no other sequence of the call writes.
        save_slots: `[N]`. The state after token `n` is also stored in slot `save_slots[n]`, if that is in the pool.
            A sequence with such a token runs a token at a time.
        max_seqlen: a static bound on the lengths; 1 means pure decode.

    Returns:
        The output `[N, Hv, V]`, zero for skipped sequences and for tokens in no sequence, and the new pool.

    Examples:
        Two tokens continue slot 2, and one continues slot 0:

        >>> q = k = jnp.ones((3, 1, 1))
        >>> v, g, beta = jnp.full((3, 1, 1), 8.0), jnp.zeros((3, 1)), jnp.full((3, 1), 0.5)
        >>> pool, cu_seqlens, slots = jnp.zeros((3, 1, 1, 1)), jnp.array([0, 2, 3]), jnp.array([2, 0])
        >>> out, pool = jaxkern.ragged_gated_delta_rule(q, k, v, g, beta, pool, cu_seqlens, slots)
        >>> print(out.ravel(), pool.ravel())
        [4. 6. 4.] [4. 0. 6.]
    """
    shapes = checks.Shapes()
    q, k, v, g, beta = _tokens(shapes, "N", q, k, v, g, beta)
    states = shapes.floats("pool", pool, "slots Hv K V", pool_dtypes(q))
    indices = ragged_indices(shapes, cu_seqlens, read_slots, slots, save_slots)
    if max_seqlen is not None:
        max_seqlen = checks.integer("max_seqlen", max_seqlen)
    options, given, factor = _options(
        "ragged_gated_delta_rule",
        q,
        v,
        g,
        scale,
        normalize_qk,
        implementation,
        config,
        saving_obstacle(states, save_slots),
    )
    if 0 in (shapes["N"], shapes["S"], shapes["slots"]):
        return jnp.zeros_like(v), states
    q, k = _one_key_head_a_device(q, k, v)
    out, states = forms.ragged_gated_delta_rule(options, max_seqlen, given, q, k, v, g, beta, states, *indices)
    live = None if factor is None else sequences.live_and_starts(len(q), len(states), indices[0], indices[2])[0]
    return rescale(out, factor, live), states


def pool_dtypes(q: Array) -> tuple[str, ...]:
    return wide_dtype(q.dtype).name, "bfloat16", "float16"


def saving_obstacle(pool: Array, save_slots: Any) -> str | None:
    """For the Mosaic kernels, which can save to a 16-bit pool only whole windows."""
    if save_slots is None or sequences.in_whole_windows(pool):
        return None
    return f"save_slots with a {pool.dtype} pool needs K to be 64, 128 or 256, and V a multiple of 64"


def ragged_indices(
    shapes: checks.Shapes, cu_seqlens: Any, read_slots: Any, slots: Any, save_slots: Any
) -> tuple[Array, Array, Array, Array | None]:
    """The same four, checked, as int32."""
    slots = shapes.indices("slots", slots, "S")
    cu_seqlens = shapes.indices("cu_seqlens", cu_seqlens, "S+1")
    if shapes["S+1"] != shapes["S"] + 1:
        raise ValueError(f"cu_seqlens has shape {cu_seqlens.shape}; it should be one longer than slots, {slots.shape}")
    read_slots = slots if read_slots is None else shapes.indices("read_slots", read_slots, "S")
    if save_slots is not None:
        save_slots = shapes.indices("save_slots", save_slots, "N")
    return cu_seqlens, read_slots, slots, save_slots


def _tokens(
    shapes: checks.Shapes, lead: str, q: ArrayLike, k: ArrayLike, v: ArrayLike, g: ArrayLike, beta: ArrayLike
) -> tuple[Array, Array, Array, Array, Array]:
    """The per-token arguments, checked, with the gates in the state's dtype."""
    q = shapes.floats("q", q, f"{lead} Hk K")
    k, v = shapes.floats("k", k, f"{lead} Hk K"), shapes.floats("v", v, f"{lead} Hv V")
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {x.dtype}; it should be {q.dtype}, as q is")
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} has shape {x.shape}; it should have at least one head and one channel")
    if shapes["Hv"] % shapes["Hk"]:
        raise ValueError(f"v has {shapes['Hv']} heads; that should be a multiple of the {shapes['Hk']} of q and k")
    wide = jnp.float64 if q.dtype == jnp.float64 else jnp.float32
    g = shapes.floats("g", g, f"{lead} Hv K" if getattr(g, "ndim", None) == v.ndim else f"{lead} Hv")
    beta = shapes.floats("beta", beta, f"{lead} Hv")
    return q, k, v, g.astype(wide), beta.astype(wide)


def _options(
    operation: str,
    q: Array,
    v: Array,
    g: Array,
    scale: float | Array | None,
    normalize_qk: bool,
    implementation: Implementation | None,
    config: DeltaRuleConfig | None,
    for_mosaic: str | None = None,
) -> tuple[forms.Options, Array | None, Array | None]:
    """The static options, and what `separate` makes of the scale. `for_mosaic` is an obstacle to those kernels."""
    normalize_qk = checks.flag("normalize_qk", normalize_qk)
    scale = checked_scale(q, scale)
    config = DeltaRuleConfig() if config is None else checks.instance("config", config, DeltaRuleConfig)
    obstacles = dispatch.needs_16_bits_or_triton(implementation, q, q.shape[-1]), too_wide(q.shape[-1], v.shape[-1])
    for_triton = None
    if g.ndim == v.ndim:
        for_triton = "a gate for each channel has no Triton kernel"
        if q.shape[-1] > _MOST_GATED_CHANNELS:
            for_mosaic = f"g has {q.shape[-1]} channels a head, and the kernels take up to {_MOST_GATED_CHANNELS}"
    choice = dispatch.choose(operation, implementation, *obstacles, for_mosaic, triton=(*obstacles, for_triton))
    return forms.Options(choice, scale if isinstance(scale, float) else 1.0, normalize_qk, config), *separate(scale)


def too_wide(keys: int, values: int) -> str | None:
    """The obstacle that heads of these sizes are to the kernels."""
    for kind, size, most in (("key", keys, _MOST_KEY_CHANNELS), ("value", values, _MOST_VALUE_CHANNELS)):
        if size > most:
            return f"a {kind} head has {size} channels, and the kernels take up to {most}"
    return None


def _one_key_head_a_device(q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """Repeats key heads where an explicit mesh splits the value heads further than they can be split."""
    *lead, heads, size = q.shape
    copies = math.lcm(heads, shard_count(v, -2)) // heads
    if copies == 1:
        return q, k
    repeat = lambda x: jnp.broadcast_to(x[..., None, :], (*lead, heads, copies, size)).reshape(*lead, -1, size)
    return repeat(q), repeat(k)
