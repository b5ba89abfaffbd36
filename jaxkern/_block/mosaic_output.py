"""The block's kernels after the delta rule: the gated norm, its gradients, and the zeros for padding.

    y = out·rsqrt(mean(out²) + eps)·weight·gate(z)        gate(z) = z·sigmoid(z), or sigmoid(z)

A subwarp of up to 32 threads takes a head, 16 bytes in each thread, and sums the squares by shuffles. A step needs this
to be one launch, where XLA may take two. A long sequence is bound by memory, so a subwarp loads several heads before it
stores any.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._gpu import lane_floats, lanes, launch, warps
from jaxkern._gpu.launch import Refs
from jaxkern._weights.projection import sigmoid_root

WIDTH = 8  # Adjacent channels in a thread.
HEADS = 2  # For each subwarp.
TURNS = 8  # Of `HEADS` each, over which a subwarp sums the weight's gradient.
CLEARED = 16  # Tokens for a block of `clear`.


def gated_norm_obstacle(weight: Array) -> str | None:
    if weight.dtype.name not in lane_floats.DTYPES:
        return f"out_norm is {weight.dtype}, and the kernel takes {', '.join(lane_floats.DTYPES)}"
    if len(weight) % WIDTH or len(weight) > WIDTH * lanes.WARP:
        return f"V is {len(weight)}, and the kernel needs a multiple of {WIDTH} up to {WIDTH * lanes.WARP}"
    return None


def output_gate(z: Array, gate: str) -> Array:
    root = sigmoid_root(z)
    return (z * root if gate == "silu" else root) * root


def _head_sum(x: Array, subwarp: int) -> Array:
    return warps.sums(functools.reduce(jnp.add, lanes.columns(x)), subwarp)


def gated_norm(out: Array, z: Array, weight: Array, eps: float, gate: str) -> Array:
    """`xla.gated_norm`, for 16-bit `out` and `z`."""
    size = len(weight)
    rows, subwarp = out.size // size, pl.next_power_of_2(size // WIDTH)
    subwarps = lanes.THREADS // subwarp

    def body(refs: Refs, block: Array) -> None:
        thread = lanes.thread_ids()
        channel, first = (
            (thread & subwarp - 1) * WIDTH,
            block * (HEADS * subwarps) + (thread >> subwarp.bit_length() - 1),
        )
        places = [
            ((first + n * subwarps, channel, 0), (first < rows - n * subwarps) & (channel < size)) for n in range(HEADS)
        ]
        loaded = [[lane_floats.load_words(ref, at, WIDTH, on) for ref in (refs.out, refs.z)] for at, on in places]
        scale = lanes.stack(
            lane_floats.load(refs.weight, (channel, lanes.full(0, jnp.int32), 0), WIDTH, channel < size)
        )
        for (at, on), words in zip(places, loaded, strict=True):
            x, logit = (lanes.stack(lane_floats.widen(held, out.dtype)) for held in words)
            norm = lanes.stack([lax.rsqrt(_head_sum(x * x, subwarp) * (1 / size) + eps)] * WIDTH)
            gated = output_gate(logit, gate)
            lane_floats.store(refs.y, at, lanes.columns(x * norm * scale * gated), on)

    results = launch.launch(
        "block_gated_norm",
        body,
        grid=(pl.cdiv(rows, HEADS * subwarps),),
        inputs={"out": out.reshape(rows, size), "z": z.reshape(rows, size), "weight": weight},
        outputs={"y": jax.ShapeDtypeStruct((rows, size), out.dtype)},
    )
    return results["y"].reshape(out.shape)


def gated_norm_gradients(
    out: Array, z: Array, weight: Array, dy: Array, eps: float, gate: str
) -> tuple[Array, Array, Array]:
    """Those of `out`, `z` and `weight`. Each subwarp writes its own sum for the last, and XLA adds them."""
    size = len(weight)
    rows, subwarp = out.size // size, pl.next_power_of_2(size // WIDTH)
    subwarps = lanes.THREADS // subwarp
    turns = min(TURNS, pl.cdiv(rows, HEADS * subwarps))
    blocks = pl.cdiv(rows, turns * HEADS * subwarps)

    def body(refs: Refs, block: Array) -> None:
        thread = lanes.thread_ids()
        channel, own = (thread & subwarp - 1) * WIDTH, thread >> subwarp.bit_length() - 1
        scale = lanes.stack(
            lane_floats.load(refs.weight, (channel, lanes.full(0, jnp.int32), 0), WIDTH, channel < size)
        )

        def one_turn(turn: Array, dweight: Array) -> Array:
            heads = [((block * turns + turn) * HEADS + n) * subwarps + own for n in range(HEADS)]
            places = [((head, channel, 0), (head < rows) & (channel < size)) for head in heads]
            sources = refs.out, refs.z, refs.dy
            loaded = [[lane_floats.load_words(ref, at, WIDTH, on) for ref in sources] for at, on in places]
            for head, (at, on), words in zip(heads, places, loaded, strict=True):
                x, logit, dy = (lanes.stack(lane_floats.widen(held, out.dtype)) for held in words)
                norm = lax.rsqrt(_head_sum(x * x, subwarp) * (1 / size) + eps)
                norm = lanes.stack([jnp.where(head < rows, norm, 0.0)] * WIDTH)  # Past the end, `eps` may be all.
                root = sigmoid_root(logit)
                unit, sigmoid = x * norm, root * root
                gated, slope = sigmoid, sigmoid * (1 - sigmoid)
                if gate == "silu":
                    gated, slope = logit * sigmoid, sigmoid + logit * slope
                dunit = dy * gated * scale
                along = lanes.stack([_head_sum(dunit * unit, subwarp) * (1 / size)] * WIDTH)
                lane_floats.store(refs.dout, at, lanes.columns((dunit - unit * along) * norm), on)
                lane_floats.store(refs.dz, at, lanes.columns(dy * unit * scale * slope), on)
                dweight += dy * gated * unit
            return dweight

        sums = lanes.columns(lax.fori_loop(0, turns, one_turn, lanes.full(0, jnp.float32, WIDTH)))
        for n in range(0, WIDTH, 4):
            lane_floats.store(refs.dweight, (block * subwarps + own, channel, n), sums[n : n + 4], channel < size)

    flat = jax.ShapeDtypeStruct((rows, size), out.dtype)
    results = launch.launch(
        "block_gated_norm_gradients",
        body,
        grid=(blocks,),
        inputs={name: x.reshape(rows, size) for name, x in (("out", out), ("z", z), ("dy", dy))} | {"weight": weight},
        outputs={"dout": flat, "dz": flat, "dweight": jax.ShapeDtypeStruct((blocks * subwarps, size), jnp.float32)},
    )
    return results["dout"].reshape(out.shape), results["dz"].reshape(out.shape), results["dweight"].sum(0)


def clear(y: Array, live: Array) -> Array:
    """`only(live, y)` in place, for `y [B, T, hidden]` with a multiple of 128 channels. Live rows are not touched."""
    tokens, hidden = live.size, y.shape[-1]
    memory = in_place.new_ref(y.reshape(tokens, hidden))
    tile = math.gcd(hidden, WIDTH * lanes.THREADS)
    layout = plgpu.Layout.WG_STRIDED((tile,), vec_size=tile // lanes.THREADS)

    def body(refs: Refs, block: Array) -> None:
        @pl.loop(block * CLEARED, jnp.minimum((block + 1) * CLEARED, tokens))
        def _(token: Array) -> None:
            @pl.loop(0, (1 - refs.live[token]) * (hidden // tile))
            def _(n: Array) -> None:
                channels = pl.ds(pl.multiple_of(n * tile, tile), tile)
                refs.y[token, channels] = plgpu.layout_cast(jnp.zeros(tile, y.dtype), layout)

    inputs = {"y": memory, "live": live.astype(jnp.int32).ravel()}
    launch.launch("block_clear", body, grid=(pl.cdiv(tokens, CLEARED),), inputs=inputs, outputs={})
    return in_place.freeze(memory).reshape(y.shape)
