"""Dense attention in Triton, with the interface of `forward`, `backward` and `query_gradient`.

The forward kernel's rows are (token, head) pairs, so the query heads of a KV head share each read of it. The backward
kernel keeps a tile of keys, streams their queries past, and adds dQ atomically, unless that is left to a third kernel.
float32 operands are first split by `halves`. Registers hold only one gradient, so dQ, dK and dV each take a launch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from triton.language import constexpr, tensor

from jaxkern._attention.scoring import Scoring, scaled
from jaxkern._attention.spans import Ranges, Real
from jaxkern._common.masking import only
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import scale_input
from jaxkern._triton import rows, softmax
from jaxkern._triton.halves import split_float32
from jaxkern._triton.launch import Tile, launch, padded
from jaxkern._triton.products import dot, load, trans
from jaxkern._triton.softmax import FLOOR, HIDDEN, LOG2_E


def sizes(q: jax.Array, k: jax.Array, tile: Tile) -> dict[str, Any]:
    """What every launch takes."""
    (_, tokens, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    return {
        **{"tokens": tokens, "keys": keys, "heads": heads, "kv_heads": kv_heads, "group": heads // kv_heads},
        **{"dim": dim, "width": padded(dim), "tile_rows": tile.rows, "tile_keys": tile.keys},
        **{"warps": tile.warps, "stages": tile.stages, "split": tile.split},
    }


def weighing(v: jax.Array, scoring: Scoring) -> dict[str, Any]:
    """What every launch but the routing takes too. A traced scale is the input `scales`."""
    static = scoring.scale if isinstance(scoring.scale, float) else 1.0
    return {
        **{"v_dim": v.shape[3], "v_width": padded(v.shape[3])},
        **{"scale": static, "capped": scoring.cap is not None, "cap": scoring.cap or 1.0},
    }


@triton.jit
def query_tile(low: tensor, high: tensor, c: constexpr) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """This program's batch row, KV head and rows of q, and those rows' ranges. The longest tiles start first."""
    program = tl.program_id(0)
    batch, kv_head = program // (c.tiles * c.kv_heads), program // c.tiles % c.kv_heads
    row = (c.tiles - 1 - program % c.tiles) * c.tile_rows + tl.arange(0, c.tile_rows)
    token = tl.where(row < c.tokens * c.group, batch * c.tokens + row // c.group, -1)
    own = rows.of_head(token, kv_head * c.group + row % c.group, c.heads)
    return batch, kv_head, own, rows.gather(low, token), rows.gather(high, token)


@triton.jit
def attention_forward(
    q: tensor, k: tensor, v: tensor, low: tensor, high: tensor, scales: tensor, sinks: tensor,
    out: tensor, lse: tensor, c: constexpr,
) -> None:  # fmt: skip
    batch, kv_head, own, lows, highs = query_tile(low, high, c)
    start, end = softmax.band(lows, highs)
    scale, gain = softmax.factors(scales, batch, c)
    channels, v_channels = tl.arange(0, c.width), tl.arange(0, c.v_width)
    q_tile = load(q, own, channels, c.dim, c.split)
    weighted, peak, total = softmax.start(c.tile_rows, c.v_width)
    if c.has_sinks:
        sink = rows.gather(sinks, own) * LOG2_E
        peak = tl.maximum(sink, FLOOR)
        total = tl.exp2(sink - peak)
    for first in range(start, end, c.tile_keys):
        key = first + tl.arange(0, c.tile_keys)
        key_rows = tl.where(key < end, rows.of_head(batch * c.keys + key, kv_head, c.kv_heads), -1)
        scores = softmax.squash(dot(q_tile, trans(load(k, key_rows, channels, c.dim, c.split))), scale, c)
        scores = tl.where(softmax.within(key, lows, highs), scores, HIDDEN)
        values = load(v, key_rows, v_channels, c.v_dim, c.split)
        weighted, peak, total = softmax.update(weighted, peak, total, scores, gain, values)
    softmax.finish(out, lse, own, weighted, peak, total, c.v_dim)


@triton.jit
def attention_backward(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor, low: tensor, high: tensor,
    scales: tensor, old_dq: tensor, dq: tensor, dk: tensor, dv: tensor, c: constexpr,
) -> None:  # fmt: skip
    program, channels, v_channels = tl.program_id(0), tl.arange(0, c.width), tl.arange(0, c.v_width)
    batch, kv_head = program // (c.tiles * c.kv_heads), program // c.tiles % c.kv_heads
    key = program % c.tiles * c.tile_keys + tl.arange(0, c.tile_keys)
    key = tl.where(key < c.keys, batch * c.keys + key, -1)
    lows, highs, key_rows = rows.gather(low, key), rows.gather(high, key), rows.of_head(key, kv_head, c.kv_heads)
    start, end = softmax.band(lows, highs)
    scale, gain = softmax.factors(scales, batch, c)
    k_tile, v_tile = load(k, key_rows, channels, c.dim, c.split), load(v, key_rows, v_channels, c.v_dim, c.split)
    k_sum, v_sum = tl.zeros((c.tile_keys, c.width), tl.float32), tl.zeros((c.tile_keys, c.v_width), tl.float32)
    for first in range(start * c.group, end * c.group, c.tile_rows):
        row = first + tl.arange(0, c.tile_rows)
        token = row // c.group
        own = tl.where(
            token < end, rows.of_head(batch * c.tokens + token, kv_head * c.group + row % c.group, c.heads), -1
        )
        seen = softmax.within(token, lows, highs)
        term, k_sum, v_sum = softmax.pull_back(
            q, d_out, lse, delta, own, k_tile, v_tile, seen, k_sum, v_sum, scale, gain, c
        )
        if c.has_dq:  # Otherwise the compiler drops its product.
            rows.add(dq, own, channels, c.dim, term)
    if c.has_dk:
        rows.store(dk, key_rows, channels, c.dim, k_sum * scale)
    if c.has_dv:
        rows.store(dv, key_rows, v_channels, c.v_dim, v_sum)


@triton.jit
def attention_dq(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor, low: tensor, high: tensor,
    scales: tensor, dq: tensor, c: constexpr,
) -> None:  # fmt: skip
    batch, kv_head, own, lows, highs = query_tile(low, high, c)
    start, end = softmax.band(lows, highs)
    scale, gain = softmax.factors(scales, batch, c)
    channels, v_channels = tl.arange(0, c.width), tl.arange(0, c.v_width)
    q_tile, d_tile = load(q, own, channels, c.dim, c.split), load(d_out, own, v_channels, c.v_dim, c.split)
    own_lse, own_delta = rows.gather(lse, own), rows.gather(delta, own)
    q_sum = tl.zeros((c.tile_rows, c.width), tl.float32)
    for first in range(start, end, c.tile_keys):
        key = first + tl.arange(0, c.tile_keys)
        key_rows = tl.where(key < end, rows.of_head(batch * c.keys + key, kv_head, c.kv_heads), -1)
        k_tile = load(k, key_rows, channels, c.dim, c.split)
        v_tile = load(v, key_rows, v_channels, c.v_dim, c.split)
        seen = softmax.within(key, lows, highs)
        q_sum = softmax.pull_back_queries(
            q_tile, d_tile, own_lse, own_delta, k_tile, v_tile, seen, q_sum, scale, gain, c
        )
    rows.store(dq, own, channels, c.dim, q_sum * scale)


def _cleared(real: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if real is None else only(real, x)


def _operands(queries: Queries, k: jax.Array, v: jax.Array, real: Real) -> dict[str, jax.Array]:
    """With zeros for padding, since zero times NaN is NaN."""
    q, d_out = (split_float32(_cleared(real.queries, x)) for x in (queries.q, queries.d_out))
    k, v = (split_float32(_cleared(real.keys, x)) for x in (k, v))
    return {**queries._asdict(), "q": q, "d_out": d_out, "k": k, "v": v}


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, real: Real, seen: Ranges, scoring: Scoring
) -> tuple[jax.Array, jax.Array]:
    packed, each = q.shape[1] * q.shape[2] // k.shape[2], q.shape[:3]
    dim = max(q.shape[3], v.shape[3])
    tile = Tile.for_halves(packed) if q.dtype == jnp.float32 else Tile.for_queries(packed, dim, q.dtype)
    tiles = -(-packed // tile.rows)
    results = launch(
        attention_forward,
        len(q) * k.shape[2] * tiles,
        {
            "q": split_float32(q),
            "k": split_float32(k),
            "v": split_float32(_cleared(real.keys, v)),
            **seen._asdict(),
            "scales": scale_input(scoring.scale),
            "sinks": scoring.sinks,
        },
        {"out": ShapeDtypeStruct((*each, v.shape[3]), q.dtype), "lse": ShapeDtypeStruct(each, jnp.float32)},
        **sizes(q, k, tile),
        **weighing(v, scoring),
        tiles=tiles,
    )
    return results["out"], results["lse"]


def backward(
    queries: Queries, k: jax.Array, v: jax.Array, real: Real, seen_by: Ranges, scoring: Scoring, *, with_dq: bool
) -> tuple:
    dim = max(k.shape[3], v.shape[3])
    tile = Tile.for_halves_of_keys() if k.dtype == jnp.float32 else Tile.for_gradients(dim, k.dtype)
    tiles, like = -(-k.shape[1] // tile.keys), lambda x: ShapeDtypeStruct(x.shape, x.dtype)
    inputs = {**_operands(queries, k, v, real), **seen_by._asdict(), "scales": scale_input(scoring.scale)}

    def run(dq: jax.Array | None = None, dk: Any = None, dv: Any = None) -> dict[str, Any]:
        return launch(
            attention_backward,
            len(k) * k.shape[2] * tiles,
            inputs,
            {"dq": dq, "dk": dk, "dv": dv},
            **sizes(queries.q, k, tile),
            **weighing(v, scoring),
            tiles=tiles,
        )

    if k.dtype == jnp.float32:
        assert not with_dq
        return None, run(dk=like(k))["dk"], run(dv=like(v))["dv"]
    results = run(jnp.zeros(queries.q.shape, jnp.float32) if with_dq else None, like(k), like(v))
    return scaled(results["dq"], scoring.scale).astype(k.dtype) if with_dq else None, results["dk"], results["dv"]


def query_gradient(
    queries: Queries, k: jax.Array, v: jax.Array, real: Real, seen: Ranges, scoring: Scoring
) -> jax.Array:
    q = queries.q
    packed = q.shape[1] * q.shape[2] // k.shape[2]
    dim = max(k.shape[3], v.shape[3])
    tile = Tile.for_halves(packed) if q.dtype == jnp.float32 else Tile.for_dq(packed, dim, q.dtype)
    tiles = -(-packed // tile.rows)
    return launch(
        attention_dq,
        len(q) * k.shape[2] * tiles,
        {**_operands(queries, k, v, real), **seen._asdict(), "scales": scale_input(scoring.scale)},
        {"dq": ShapeDtypeStruct(q.shape, q.dtype)},
        **sizes(q, k, tile),
        **weighing(v, scoring),
        tiles=tiles,
    )["dq"]
