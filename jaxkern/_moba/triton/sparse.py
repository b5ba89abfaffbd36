"""A run of one block's queries against its keys. Each entry's result goes to a row of its own, to be merged afterwards.

The forward kernel takes the whole block. The backward one keeps a piece of it, and adds dK and dV atomically.
In float32, registers hold only one gradient: it runs once for dK and once for dV, and dQ has a kernel of its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct
from triton.language import constexpr, tensor

from jaxkern._attention.dense.triton import sizes, weighing
from jaxkern._attention.scoring import Scoring
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import Scale, scale_input
from jaxkern._moba.lists import Box, Lists, Pieces, Run
from jaxkern._triton import rows, softmax
from jaxkern._triton.launch import Tile, launch, padded
from jaxkern._triton.products import dot
from jaxkern._triton.softmax import HIDDEN

_FIELDS = tl.constexpr(len(Run._fields))
_FIRST, _COUNT, _BATCH, _KV_HEAD, _FIRST_KEY = map(tl.constexpr, range(len(Run._fields)))


@triton.jit
def _corner(run: tensor, origin: tensor, c: constexpr) -> tuple[tensor, tensor]:
    """The box's first row in q, and the first row in k of the run's block."""
    batch, kv_head = tl.load(origin), tl.load(origin + 2)
    key = (batch + tl.load(run + _BATCH)) * c.keys + tl.load(run + _FIRST_KEY)
    first_query = rows.of_head(batch * c.tokens + tl.load(origin + 1), kv_head * c.group, c.heads)
    return first_query, rows.of_head(key, kv_head + tl.load(run + _KV_HEAD), c.kv_heads)


@triton.jit
def _queries(entries: tensor, first: tensor, end: tensor, first_query: tensor, c: constexpr) -> tuple[tensor, tensor]:
    """A tile of entries and their rows in q; −1 past the end."""
    place = first + tl.arange(0, c.tile_rows)
    entry = tl.load(entries + place, mask=place < end, other=-1)
    in_box, heads = entry // c.picks, c.box_kv_heads * c.group
    return entry, tl.where(entry < 0, -1, first_query + rows.of_head(in_box // heads, in_box % heads, c.heads))


@triton.jit
def _in_block(places: tensor, keys: tensor, c: constexpr) -> tensor:
    """The rows `places` of a block's `keys`, with −1 past its end."""
    if c.ragged:
        places = tl.where(keys < c.block_size, places, -1)
    return places


@triton.jit
def moba_forward(
    q: tensor, k: tensor, v: tensor, entries: tensor, runs: tensor, origin: tensor, scales: tensor,
    out: tensor, lse: tensor, c: constexpr,
) -> None:  # fmt: skip
    run, channels = runs + tl.program_id(0) * _FIELDS, tl.arange(0, c.width)
    first_query, first_key = _corner(run, origin, c)
    _, gain = softmax.factors(scales, tl.load(origin) + tl.load(run + _BATCH), c)
    start = tl.load(run + _FIRST)
    end = start + tl.load(run + _COUNT)
    for first in range(start, end, c.tile_rows):
        entry, own = _queries(entries, first, end, first_query, c)
        q_tile = rows.load(q, own, channels, c.dim)
        weighted, peak, total = softmax.start(c.tile_rows, c.width)
        for key in range(0, c.block_size, c.tile_keys):
            keys = key + tl.arange(0, c.tile_keys)
            key_rows = _in_block(first_key + keys * c.kv_heads, keys, c)
            scores = dot(q_tile, tl.trans(rows.load(k, key_rows, channels, c.dim)))
            if c.ragged:
                scores = tl.where((keys < c.block_size)[None, :], scores, HIDDEN)
            values = rows.load(v, key_rows, channels, c.dim)
            weighted, peak, total = softmax.update(weighted, peak, total, scores, gain, values)
        softmax.finish(out, lse, entry, weighted, peak, total, c.dim)


@triton.jit
def moba_backward(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor,
    entries: tensor, runs: tensor, origin: tensor, scales: tensor, targets: tensor, old_dk: tensor, old_dv: tensor,
    dk: tensor, dv: tensor, dq: tensor, c: constexpr,
) -> None:  # fmt: skip
    run, piece = runs + tl.program_id(0) // c.pieces * _FIELDS, tl.program_id(0) % c.pieces
    start = tl.load(run + _FIRST)
    end = start + tl.load(run + _COUNT)
    if end > start:
        first_query, first_key = _corner(run, origin, c)
        key, channels = piece * c.tile_keys + tl.arange(0, c.tile_keys), tl.arange(0, c.width)
        key_rows = _in_block(first_key + key * c.kv_heads, key, c)
        seen = (key < c.block_size)[:, None] if c.ragged else None
        scale, gain = softmax.factors(scales, tl.load(origin) + tl.load(run + _BATCH), c)
        k_tile, v_tile = rows.load(k, key_rows, channels, c.dim), rows.load(v, key_rows, channels, c.dim)
        k_sum, v_sum = tl.zeros((c.tile_keys, c.width), tl.float32), tl.zeros((c.tile_keys, c.width), tl.float32)
        for first in range(start, end, c.tile_rows):
            entry, own = _queries(entries, first, end, first_query, c)
            term, k_sum, v_sum = softmax.pull_back(
                q, d_out, lse, delta, own, k_tile, v_tile, seen, k_sum, v_sum, scale, gain, c
            )
            if c.has_dq:
                rows.store(dq, entry * c.pieces + piece, channels, c.dim, term * scale)
        if c.has_targets:
            target = targets + tl.program_id(0) // c.pieces * 2
            in_box = tl.load(target) + key * tl.load(target + 1)
        else:
            token = key + (tl.load(run + _BATCH) * c.keys + tl.load(run + _FIRST_KEY))
            in_box = rows.of_head(token, tl.load(run + _KV_HEAD), c.box_kv_heads)
        in_box = _in_block(in_box, key, c)
        if c.adds_dk:
            rows.add(dk, in_box, channels, c.dim, k_sum * scale)
        if c.adds_dv:
            rows.add(dv, in_box, channels, c.dim, v_sum)


@triton.jit
def moba_dq(
    q: tensor, d_out: tensor, lse: tensor, delta: tensor, k: tensor, v: tensor,
    entries: tensor, runs: tensor, origin: tensor, scales: tensor, dq: tensor, c: constexpr,
) -> None:  # fmt: skip
    run, channels = runs + tl.program_id(0) * _FIELDS, tl.arange(0, c.width)
    first_query, first_key = _corner(run, origin, c)
    scale, gain = softmax.factors(scales, tl.load(origin) + tl.load(run + _BATCH), c)
    start = tl.load(run + _FIRST)
    end = start + tl.load(run + _COUNT)
    for first in tl.range(start, end, c.tile_rows, disable_licm=True):
        entry, own = _queries(entries, first, end, first_query, c)
        q_tile, d_tile = rows.load(q, own, channels, c.dim), rows.load(d_out, own, channels, c.dim)
        own_lse, own_delta = rows.gather(lse, own), rows.gather(delta, own)
        q_sum = tl.zeros((c.tile_rows, c.width), tl.float32)
        for key in range(0, c.block_size, c.tile_keys):
            keys = key + tl.arange(0, c.tile_keys)
            key_rows = _in_block(first_key + keys * c.kv_heads, keys, c)
            k_tile, v_tile = rows.load(k, key_rows, channels, c.dim), rows.load(v, key_rows, channels, c.dim)
            seen = (keys < c.block_size)[None, :] if c.ragged else None
            q_sum = softmax.pull_back_queries(
                q_tile, d_tile, own_lse, own_delta, k_tile, v_tile, seen, q_sum, scale, gain, c
            )
        rows.store(dq, entry, channels, c.dim, q_sum * scale)


def forward_keys(block_size: int, dim: int) -> int:
    return block_size


def backward_keys(block_size: int, k: jax.Array) -> int:
    if k.dtype == jnp.float32:
        return block_size
    keys = Tile.for_gradients(k.shape[3], k.dtype).keys
    return keys if block_size % keys == 0 else min(keys, 64, padded(block_size))


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, lists: Lists, box: Box, cut: Pieces, scale: Scale
) -> tuple[jax.Array, jax.Array]:
    """Out `[*box.shape, picks, 1, D]` and its LSE. Only picks are written."""
    shape, dim = (*box.shape, box.picks, cut.number), q.shape[3]
    tile = Tile.for_queries(min(box.tokens * box.group, 128 if q.dtype == jnp.float32 else 64), dim, q.dtype)
    tile = tile._replace(keys=min(tile.keys, padded(cut.size)))
    results = launch(
        moba_forward,
        len(lists.runs),
        {"q": q, "k": k, "v": v, **lists._asdict(), "scales": scale_input(scale)},
        {"out": ShapeDtypeStruct((*shape, dim), q.dtype), "lse": ShapeDtypeStruct(shape, jnp.float32)},
        **sizes(q, k, tile),
        **weighing(v, Scoring(scale)),
        box_kv_heads=box.kv_heads,
        picks=box.picks,
        block_size=cut.size,
        ragged=cut.size % tile.keys != 0,
    )
    return results["out"], results["lse"]


def backward(
    queries: Queries,
    k: jax.Array,
    v: jax.Array,
    lists: Lists,
    box: Box,
    cut: Pieces,
    scale: Scale,
    sums: Any,
    targets: jax.Array | None,
) -> tuple[jax.Array, ...]:
    """dQ `[*box.shape, picks, pieces, D]`, of which only picks are written; and `sums` with dK and dV added."""
    dim, (dk, dv) = k.shape[3], sums
    inputs = {**queries._asdict(), "k": k, "v": v, **lists._asdict(), "scales": scale_input(scale)}
    dq = ShapeDtypeStruct((*box.shape, box.picks, cut.number, dim), k.dtype)

    def constants(tile: Tile) -> dict[str, Any]:
        own = {"box_kv_heads": box.kv_heads, "picks": box.picks, "block_size": cut.size}
        return sizes(queries.q, k, tile) | weighing(v, Scoring(scale)) | own | {"ragged": cut.size % tile.keys != 0}

    def by_keys(keys: int, outputs: dict[str, Any], adds_dk: bool = True, adds_dv: bool = True) -> dict[str, Any]:
        pieces = Pieces(cut.size, keys).number
        return launch(
            moba_backward,
            len(lists.runs) * pieces,
            inputs | {"targets": targets},
            outputs,
            **constants(Tile.for_gradients(dim, k.dtype)._replace(keys=keys)),
            pieces=pieces,
            adds_dk=adds_dk,
            adds_dv=adds_dv,
        )

    if k.dtype != jnp.float32:
        results = by_keys(cut.keys, {"dk": dk, "dv": dv, "dq": dq})
        return results["dq"], results["dk"], results["dv"]
    keys = Tile.for_gradients(dim, k.dtype).keys
    results = by_keys(keys, by_keys(keys, {"dk": dk, "dv": dv, "dq": None}, adds_dv=False), adds_dk=False)
    tile = Tile.for_dq(box.tokens * box.group, dim, k.dtype)
    return launch(moba_dq, len(lists.runs), inputs, {"dq": dq}, **constants(tile))["dq"], results["dk"], results["dv"]
