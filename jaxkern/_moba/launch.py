"""Runs the kernels of one call: the dense ones on the own blocks, then the sparse ones, a box of queries at a time."""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._attention.dense import launch as dense
from jaxkern._attention.scoring import Scoring
from jaxkern._common.dispatch import Choice
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import Scale
from jaxkern._moba.blocks import MAX_TOP_K, MIN_SIZE, Blocks
from jaxkern._moba.config import MobaConfig
from jaxkern._moba.lists import Box, Lists, Pieces, invert
from jaxkern._moba.sums import ENTRIES_A_KEY, PartialSums


def kernels(choice: Choice) -> ModuleType:
    return importlib.import_module(f"jaxkern._moba.{choice.implementation}")


def obstacle(block_size: int, top_k: int) -> str | None:
    """Why the kernels cannot take these options, if they cannot."""
    if block_size < MIN_SIZE:
        return f"block_size is {block_size}, and the kernels take {MIN_SIZE} or more"
    if top_k > MAX_TOP_K:
        return f"each query picks {top_k} blocks, and the kernels take up to {MAX_TOP_K}"
    return None


def _largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(max(min(n, limit), 1), 0, -1) if n % d == 0)


def _repeat[T](count: int, step: Callable[[Any, T], T], state: T) -> T:
    return step(jnp.int32(0), state) if count == 1 else lax.fori_loop(jnp.int32(0), jnp.int32(count), step, state)


def _part(x: jax.Array, corner: tuple, shape: tuple[int, ...]) -> jax.Array:
    """A box of the first three axes."""
    corner = (*corner, *[jnp.int32(0)] * (x.ndim - 3))
    return lax.dynamic_slice(x, corner, (*shape, *x.shape[3:]), allow_negative_indices=False)


def _with_part(x: jax.Array, corner: tuple, part: jax.Array) -> jax.Array:
    corner = (*corner, *[jnp.int32(0)] * (x.ndim - 3))
    return lax.dynamic_update_slice(x, part.astype(x.dtype), corner, allow_negative_indices=False)


def _sum_parts(parts: jax.Array, picked: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Over the picks and pieces of `parts [B, T, H, picks, pieces, D]`, leaving out the rows that were not written."""
    weighted = parts.astype(jnp.float32) if weights is None else parts * weights[..., None]
    return jnp.where(picked[..., None, None], weighted, 0).sum((3, 4))


@dataclasses.dataclass(frozen=True)
class _Walk:
    """The boxes of a selection."""

    picks: jax.Array
    blocks: Blocks
    box: Box
    pieces: Pieces
    run_length: int

    @staticmethod
    def of(k: jax.Array, picks: jax.Array, blocks: Blocks, config: MobaConfig, keys: int, head_bytes: int) -> "_Walk":
        """For pieces of `keys`. Beside its partial results, each KV head of a box takes `head_bytes`."""
        (batch, tokens, heads, count), (*_, kv_heads, dim) = picks.shape, k.shape
        group, room, pieces = heads // kv_heads, config.workspace_bytes, Pieces(blocks.size, keys)
        fit = max(room // (group * count * pieces.number * dim * k.dtype.itemsize), 1)
        whole_heads = min(fit // tokens, room // max(head_bytes, 1))
        extent = (
            _largest_divisor(batch, whole_heads // kv_heads),
            pl.cdiv(tokens, pl.cdiv(tokens, fit)),
            _largest_divisor(kv_heads, whole_heads),
        )
        box = Box(*extent, group, count)
        return _Walk(picks, blocks, box, pieces, min(config.run_length, box.entries))

    def over_heads[T](self, visit: Callable[[jax.Array, jax.Array, T], T], state: T) -> T:
        """Calls `visit(first batch row, first KV head, state)`."""
        box, (batch, _, heads, _) = self.box, self.picks.shape
        across = heads // box.shape[2]
        step = lambda n, state: visit(n // across * box.batch, n % across * box.kv_heads, state)
        return _repeat(batch // box.batch * across, step, state)

    def over_tokens[T](
        self, batch: jax.Array, kv_head: jax.Array, visit: Callable[[tuple, jax.Array, Lists, T], T], state: T
    ) -> T:
        """Calls `visit(the box's corner in q, which of its entries are picks, their lists, state)`."""
        box, tokens = self.box, self.picks.shape[1]
        first_keys = lax.dynamic_slice_in_dim(self.blocks.first_keys(), batch, box.batch)

        def step(n: jax.Array, state: T) -> T:
            token = jnp.minimum(n * box.tokens, tokens - box.tokens)  # The last box overlaps the one before it.
            corner = batch, token, kv_head * box.group
            picks = _part(self.picks, corner, box.shape)
            picked = (picks >= 0) & (token + lax.broadcasted_iota(jnp.int32, picks.shape, 1) >= n * box.tokens)
            first_slot = lax.dynamic_slice(self.blocks.earlier().low, (batch, token), box.shape[:2])[..., None, None]
            slots = jnp.where(picked, first_slot + picks, -1)
            return visit(
                corner, picked, invert(slots, first_keys, box, (batch, token, kv_head), self.run_length), state
            )

        return _repeat(pl.cdiv(tokens, box.tokens), step, state)


def attend(
    choice: Choice,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    picks: jax.Array,
    blocks: Blocks,
    scale: Scale,
    config: MobaConfig,
) -> tuple[jax.Array, jax.Array]:
    """`(out, lse)`, for picks that are distinct earlier blocks or −1."""
    walk = _Walk.of(k, picks, blocks, config, kernels(choice).forward_keys(blocks.size, k.shape[3]), head_bytes=0)

    def merge(corner: tuple, picked: jax.Array, lists: Lists, results: tuple) -> tuple:
        parts, part_lse = kernels(choice).forward(q, k, v, lists, walk.box, walk.pieces, scale)
        own, own_lse = (_part(x, corner, walk.box.shape) for x in results)
        part_lse = jnp.where(picked[..., None], part_lse, -jnp.inf)
        lse = jnp.logaddexp(own_lse, jax.nn.logsumexp(part_lse, axis=(3, 4)))
        finite = jnp.where(lse == -jnp.inf, 0, lse)
        weights = jnp.exp(own_lse - finite), jnp.exp(part_lse - finite[..., None, None])
        own_weight, weights = lax.optimization_barrier(weights)  # Once a row, not once an element.
        out = own * own_weight[..., None] + _sum_parts(parts, picked, weights)
        return _with_part(results[0], corner, out), _with_part(results[1], corner, lse)

    results = dense.attend(choice, q, k, v, blocks.spans.within_blocks(blocks.size), Scoring(scale))
    return walk.over_heads(lambda batch, kv_head, results: walk.over_tokens(batch, kv_head, merge, results), results)


def gradients(
    choice: Choice,
    queries: Queries,
    k: jax.Array,
    v: jax.Array,
    picks: jax.Array,
    blocks: Blocks,
    scale: Scale,
    config: MobaConfig,
    deterministic: bool,
) -> tuple[jax.Array, ...]:
    """`(dq, dk, dv)`."""
    _, keys, _, dim = k.shape
    if deterministic:
        config = dataclasses.replace(config, run_length=max(config.run_length, ENTRIES_A_KEY * blocks.size))
    piece = kernels(choice).backward_keys(blocks.size, k)
    walk = _Walk.of(k, picks, blocks, config, piece, head_bytes=2 * 4 * keys * dim)
    box = walk.box
    shape, partials = (box.batch, keys, box.kv_heads), PartialSums(box, keys, blocks.size, walk.run_length)
    spare = partials.spare_rows if deterministic else 0

    def add_box(corner: tuple, picked: jax.Array, lists: Lists, state: tuple) -> tuple:
        dq, *sums = state
        targets = partials.targets(lists) if spare else None
        parts, *sums = kernels(choice).backward(queries, k, v, lists, box, walk.pieces, scale, sums, targets)
        dq = _with_part(dq, corner, _part(dq, corner, box.shape) + _sum_parts(parts, picked))
        return dq, *(partials.fold(lists, x) if spare else x for x in sums)

    def add_heads(batch: jax.Array, kv_head: jax.Array, totals: tuple) -> tuple:
        corner = batch, jnp.int32(0), kv_head
        sums = [_part(x, corner, shape).astype(jnp.float32).reshape(-1, dim) for x in totals[1:]]
        sums = [jnp.pad(x, ((0, spare), (0, 0))) if spare else x for x in sums]
        dq, *sums = walk.over_tokens(batch, kv_head, add_box, (totals[0], *sums))
        sums = [x[: len(x) - spare].reshape(*shape, dim) for x in sums]
        return dq, *(_with_part(x, corner, new) for x, new in zip(totals[1:], sums, strict=True))

    own = dense.gradients(choice, queries, k, v, blocks.spans.within_blocks(blocks.size), Scoring(scale), deterministic)
    return walk.over_heads(add_heads, own)
