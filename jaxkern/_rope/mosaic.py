"""RMS norm and rotation of q and k in one launch.

    y = x·rsqrt(mean(x²) + eps)·w        out[c] = y[c]·cos(θ) ± y[partner of c]·sin(θ)

A subwarp of up to 32 threads takes a few heads of one token, each thread the same adjacent channels
(16 bytes where the sizes allow) of all of them, so that a sine and cosine serve several heads. The
subwarp sums the squares by shuffles. A partner channel in another thread is simply loaded again, from L1.
The first blocks of the grid take q and the rest k. Nothing passes through shared memory.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import lane_floats, lanes, launch, warps
from jaxkern._rope.options import Options, mrope_position

HEADS = 4  # For each subwarp. It is enough to hide the trigonometry behind the memory traffic.
MAX_RUNS = 4


@dataclasses.dataclass(frozen=True)
class _Plan:
    channels: int
    rotary: int
    interleaved: bool

    @property
    def width(self) -> int:
        """Adjacent channels in a thread. They are all rotated or none is, and all on one side of their pairs."""
        return math.gcd(8, self.channels, self.rotary if self.interleaved else self.rotary // 2)

    @property
    def subwarp(self) -> int:
        return min(pl.next_power_of_2(self.channels // self.width), lanes.WARP)

    @property
    def runs(self) -> int:
        """How many such runs of channels a thread has in each head."""
        return pl.cdiv(self.channels, self.subwarp * self.width)


def obstacle(channels: int, rotary: int, interleaved: bool) -> str | None:
    plan = _Plan(channels, rotary, interleaved)
    if plan.width == 1:
        return f"the head size is {channels} and rotary_dim {rotary}, and the kernel needs multiples of 2 and 4"
    if plan.runs <= MAX_RUNS:
        return None
    most = MAX_RUNS * lanes.WARP * plan.width
    return f"the head size is {channels}, and with rotary_dim {rotary} the kernel takes up to {most}"


def norm_rope(
    q: jax.Array,
    k: jax.Array,
    positions: jax.Array,
    q_weight: jax.Array | None,
    k_weight: jax.Array | None,
    inv_freq: jax.Array,
    *,
    options: Options,
) -> tuple[jax.Array, jax.Array]:
    """For q, k `[tokens, H, D]` and positions `[tokens]`, or `[tokens, 3]` for M-RoPE."""
    plan = _Plan(q.shape[-1], 2 * len(inv_freq), options.interleaved)
    subwarps = lanes.THREADS // plan.subwarp
    q_blocks, k_blocks = (pl.cdiv(len(x) * pl.cdiv(x.shape[1], HEADS), subwarps) for x in (q, k))

    def body(refs: launch.Refs, block: jax.Array) -> None:
        rotate = functools.partial(_rotate_heads, plan, options, refs.positions, refs.inv_freq)
        pl.when(block < q_blocks)(lambda: rotate(block, refs.q, refs.q_weight, refs.new_q))
        pl.when(block >= q_blocks)(lambda: rotate(block - q_blocks, refs.k, refs.k_weight, refs.new_k))

    results = launch.launch(
        "qk_norm_rope",
        body,
        grid=(q_blocks + k_blocks,),
        inputs=dict(q=q, k=k, positions=positions, inv_freq=inv_freq, q_weight=q_weight, k_weight=k_weight),
        outputs={"new_q": jax.ShapeDtypeStruct(q.shape, q.dtype), "new_k": jax.ShapeDtypeStruct(k.shape, k.dtype)},
    )
    return results["new_q"], results["new_k"]


def _rotate_heads(
    plan: _Plan,
    options: Options,
    positions_ref: Any,
    freq_ref: Any,
    block: jax.Array,
    x_ref: Any,
    w_ref: Any,
    out_ref: Any,
) -> None:
    tokens, heads, channels = x_ref.shape
    thread, zero, groups = lanes.thread_ids(), lanes.full(0, jnp.int32), jnp.int32(pl.cdiv(heads, HEADS))
    subwarp = block * (lanes.THREADS // plan.subwarp) + lax.div(thread, jnp.int32(plan.subwarp))
    token, first_head = lax.div(subwarp, groups), lax.rem(subwarp, groups) * HEADS
    positions = [
        lanes.load(positions_ref, (token, zero, axis), 4, token < tokens).astype(jnp.int32).astype(jnp.float32)
        for axis in range(math.prod(positions_ref.shape[1:]))
    ]
    runs = [
        _Run.make(
            plan, options, ((thread & plan.subwarp - 1) + i * plan.subwarp) * plan.width, positions, freq_ref, w_ref
        )
        for i in range(plan.runs)
    ]

    def place(head: int, channel: jax.Array, on: jax.Array) -> tuple[lanes.Index, jax.Array]:
        exists = on & (token < tokens) & (first_head < heads - head)
        return (token, first_head * channels + channel, head * channels), exists

    def load(head: int, channel: jax.Array, on: jax.Array) -> jax.Array:
        index, exists = place(head, channel, on)
        return lanes.stack(lane_floats.load(x_ref, index, plan.width, exists))

    def load_both(head: int, run: _Run) -> tuple[jax.Array, jax.Array]:
        own = load(head, run.channel, run.channel < channels)
        return own, _swap_neighbours(own) if plan.interleaved else load(head, run.partner, run.channel < plan.rotary)

    # All loads come before the first store, which the compiler would not move them across.
    loaded = [[load_both(head, run) for run in runs] for head in range(min(heads, HEADS))]
    for head, values in enumerate(loaded):
        if w_ref is not None:
            squares = functools.reduce(jnp.add, lanes.columns(functools.reduce(jnp.add, (x * x for x, _ in values))))
            squares = warps.sums(squares, plan.subwarp)
            scale = lanes.stack([lax.rsqrt(squares * (1 / channels) + options.eps)] * plan.width)
        for run, (x, partner) in zip(runs, values, strict=True):
            y = x * run.own_factor + partner * run.partner_factor
            index, exists = place(head, run.channel, run.channel < channels)
            lane_floats.store(out_ref, index, lanes.columns(y if w_ref is None else y * scale), exists)


@dataclasses.dataclass(frozen=True)
class _Run:
    """Adjacent channels of a thread: where they and their partners start, and what multiplies each."""

    channel: jax.Array
    partner: jax.Array
    own_factor: jax.Array
    partner_factor: jax.Array

    @classmethod
    def make(
        cls, plan: _Plan, options: Options, channel: jax.Array, positions: list[jax.Array], freq_ref: Any, w_ref: Any
    ) -> "_Run":
        half, width, zero, rotated = plan.rotary // 2, plan.width, lanes.full(0, jnp.int32), channel < plan.rotary
        partner = jnp.where(channel < half, channel + half, channel - half)
        # Past the rotary channels the frequency loads as 0, which rotates nothing.
        if plan.interleaved:
            first, offsets = channel >> 1, [i // 2 for i in range(width)]
            freqs = lane_floats.load(freq_ref, (first, zero, 0), width // 2, rotated)
            signed = [f for freq in freqs for f in (-freq, freq)]
        else:
            first, offsets = jnp.minimum(channel, partner), list(range(width))
            freqs = lane_floats.load(freq_ref, (first, zero, 0), width, rotated)
            signed = [jnp.where(channel < half, -freq, freq) for freq in freqs]
        section = options.mrope_section
        turning = [positions[0] if section is None else mrope_position(section, first + i, positions) for i in offsets]
        angles = _within_a_turn(lanes.stack(turning) * lanes.stack(signed))
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if options.attention_factor != 1:
            factor = jnp.where(rotated, lanes.full(options.attention_factor, jnp.float32), lanes.full(1, jnp.float32))
            cos, sin = (x * lanes.stack([factor] * width) for x in (cos, sin))
        if w_ref is None:
            return cls(channel, partner, cos, sin)
        own = lanes.stack(lane_floats.load(w_ref, (channel, zero, 0), width, channel < plan.channels))
        if plan.interleaved:
            return cls(channel, partner, cos * own, sin * _swap_neighbours(own))
        other = lanes.stack(lane_floats.load(w_ref, (partner, zero, 0), width, rotated))
        return cls(channel, partner, cos * own, sin * other)


def _within_a_turn(angles: jax.Array) -> jax.Array:
    """The same angles in [−π, π], where the hardware's sine is good to 5e-7.

    The precise sine has a long branch for large angles, and a decode step would spend microseconds fetching its code.
    """
    high = float(np.float32(math.tau))
    for _ in range(2):  # float32 cannot count a large angle's turns exactly, so the first round may leave a few.
        turns = jnp.round(angles * (1 / math.tau))
        for part in (high, math.tau - high):
            angles = lanes.fused_multiply_add(turns, lanes.full(-part, jnp.float32), angles)
    return angles


def _swap_neighbours(x: jax.Array) -> jax.Array:
    values = lanes.columns(x)
    return lanes.stack([values[i ^ 1] for i in range(len(values))])
