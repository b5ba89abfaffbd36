"""Dense attention in Triton, with the interface of `forward` and `backward`.

The forward kernel's rows are (token, head) pairs, so the query heads of a KV head share each read of it. The backward
kernel keeps a tile of keys, streams their queries past, and adds dQ atomically.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from triton.language import constexpr, tensor

from jaxkern._attention.spans import Ranges
from jaxkern._flash.backward import Queries
from jaxkern._triton import rows, softmax
from jaxkern._triton.launch import Tile, launch, padded
from jaxkern._triton.softmax import HIDDEN, LOG2_E


def sizes(q: jax.Array, k: jax.Array, tile: Tile) -> dict[str, Any]:
    """What every launch takes."""
    (_, tokens, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    return {
        **{"tokens": tokens, "keys": keys, "heads": heads, "kv_heads": kv_heads, "group": heads // kv_heads},
        **{"dim": dim, "width": padded(dim), "tile_rows": tile.rows, "tile_keys": tile.keys},
        **{"warps": tile.warps, "stages": tile.stages},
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
    q: tensor, k: tensor, v: tensor, low: tensor, high: tensor, out: tensor, lse: tensor, c: constexpr
) -> None:
    batch, kv_head, own, lows, highs = query_tile(low, high, c)
    start, end = softmax.band(lows, highs)
    channels = tl.arange(0, c.width)
    q_tile = rows.load(q, own, channels, c.dim)
    weighted, peak, total = softmax.start(c.tile_rows, c.width)
    for first in range(start, end, c.tile_keys):
        key = first + tl.arange(0, c.tile_keys)
        key_rows = tl.where(key < end, rows.of_head(batch * c.keys + key, kv_head, c.kv_heads), -1)
        scores = tl.dot(q_tile, tl.trans(rows.load(k, key_rows, channels, c.dim)))
        scores = tl.where(softmax.within(key, lows, highs), scores, HIDDEN)
        values = rows.load(v, key_rows, channels, c.dim)
        weighted, peak, total = softmax.update(weighted, peak, total, scores, c.scale * LOG2_E, values)
    softmax.finish(out, lse, own, weighted, peak, total, c.dim)


@triton.jit
def attention_backward(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor, low: tensor, high: tensor,
    old_dq: tensor, dq: tensor, dk: tensor, dv: tensor, c: constexpr,
) -> None:  # fmt: skip
    program, channels = tl.program_id(0), tl.arange(0, c.width)
    batch, kv_head = program // (c.tiles * c.kv_heads), program // c.tiles % c.kv_heads
    key = program % c.tiles * c.tile_keys + tl.arange(0, c.tile_keys)
    key = tl.where(key < c.keys, batch * c.keys + key, -1)
    lows, highs, key_rows = rows.gather(low, key), rows.gather(high, key), rows.of_head(key, kv_head, c.kv_heads)
    start, end = softmax.band(lows, highs)
    k_tile, v_tile = rows.load(k, key_rows, channels, c.dim), rows.load(v, key_rows, channels, c.dim)
    k_sum, v_sum = tl.zeros((c.tile_keys, c.width), tl.float32), tl.zeros((c.tile_keys, c.width), tl.float32)
    for first in range(start * c.group, end * c.group, c.tile_rows):
        row = first + tl.arange(0, c.tile_rows)
        token = row // c.group
        own = tl.where(
            token < end, rows.of_head(batch * c.tokens + token, kv_head * c.group + row % c.group, c.heads), -1
        )
        seen = softmax.within(token, lows, highs)
        term, k_sum, v_sum = softmax.pull_back(q, d_out, lse, delta, own, k_tile, v_tile, seen, k_sum, v_sum, c)
        rows.add(dq, own, channels, c.dim, term)
    rows.store(dk, key_rows, channels, c.dim, k_sum * c.scale)
    rows.store(dv, key_rows, channels, c.dim, v_sum)


def forward(q: jax.Array, k: jax.Array, v: jax.Array, seen: Ranges, scale: float) -> tuple[jax.Array, jax.Array]:
    packed = q.shape[1] * q.shape[2] // k.shape[2]
    tile = Tile.for_queries(packed, q.shape[3])
    tiles = -(-packed // tile.rows)
    results = launch(
        attention_forward,
        len(q) * k.shape[2] * tiles,
        {"q": q, "k": k, "v": v, **seen._asdict()},
        {"out": ShapeDtypeStruct(q.shape, q.dtype), "lse": ShapeDtypeStruct(q.shape[:3], jnp.float32)},
        **sizes(q, k, tile),
        tiles=tiles,
        scale=scale,
    )
    return results["out"], results["lse"]


def backward(queries: Queries, k: jax.Array, v: jax.Array, seen_by: Ranges, scale: float) -> tuple[jax.Array, ...]:
    tile, like_k = Tile.for_gradients(k.shape[3]), ShapeDtypeStruct(k.shape, k.dtype)
    tiles = -(-k.shape[1] // tile.keys)
    results = launch(
        attention_backward,
        len(k) * k.shape[2] * tiles,
        {**queries._asdict(), "k": k, "v": v, **seen_by._asdict()},
        {"dq": jnp.zeros(queries.q.shape, jnp.float32), "dk": like_k, "dv": like_k},
        **sizes(queries.q, k, tile),
        tiles=tiles,
        scale=scale,
    )
    return (results["dq"] * scale).astype(k.dtype), results["dk"], results["dv"]
