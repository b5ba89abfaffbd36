"""A warp's arithmetic in `packed_decode`: scores, online softmax and P·V on codes that it unpacks in registers.

`mma.sync` multiplies 16 × 16 by 16 × 8, and its time adds to the unpacking's. So the cache takes the larger
operand: the products are `K Qᵀ` and `Vᵀ Pᵀ`. Thread `4g + t` of a warp holds, of every block of 8 keys and every tile
of 4 rows:

    Q         quarter `t` of row `g // 2`       K    quarter `t` of key `g`
    scores    row `t`, key `g`                  V    eighth `g` of keys `t` and `t + 4`
    out       eighth `g` of row `t`

Two tiles share a product for the scores: one has the even columns, and one the odd. For `Vᵀ Pᵀ` the instruction wants
two keys of a channel in each register, and has two channels of a key. So a row of P goes in as `(p, 0)` in an even
column and `(0, p)` in the next, which sum the even and the odd channels with no transposition.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._flash.softmax import Softmax
from jaxkern._gpu import lanes, smem, warps
from jaxkern._paged.formats.base import GROUP, bits, floats
from jaxkern._paged.formats.rotation import rotate_parts
from jaxkern._paged.mosaic import packed_pool
from jaxkern._paged.mosaic.packed_pool import Raw, Reader

HEADROOM = 14  # Weights go up to 2¹⁴, not 1, which keeps small ones out of float16's subnormal range.
HIGHEST = 15.9  # And they may grow to two to this power before the sums are scaled down.


class Queries(NamedTuple):
    """The thread's row of a tile."""

    factor: jax.Array  # Turns its products with unpacked keys into `q·k`.
    low: jax.Array  # It sees the keys [low, high).
    high: jax.Array


class Sums(NamedTuple):
    """A warp's running result for a tile of rows. `total` counts only the thread's own keys."""

    out: list[jax.Array]  # Four channels each.
    peak: jax.Array
    total: jax.Array


def _across(operation: Callable[..., jax.Array], x: jax.Array, distances: Sequence[int] = (4, 8, 16)) -> jax.Array:
    """Reduces over threads; by default, those of a warp that have the same `t`."""
    for distance in distances:
        x = operation(x, warps.shuffle_xor(x, distance))
    return x


def _largest(xs: Sequence[jax.Array]) -> jax.Array:
    return packed_pool.over_columns(jnp.maximum, xs)


def share_queries(rows: Sequence[list], keys: Reader, scratch: Any) -> tuple[list[list], list[jax.Array]]:
    """From each tile's channels as the warps loaded them: the operands for each two tiles, and `Queries.factor`.

    The operands have the keys' type and basis. Rows are brought near 1, to fit float16.
    """
    shown = []
    for channels in rows:
        largest = _across(jnp.maximum, _largest([jnp.abs(x) for x in channels]), (1, 2, 4, 8, 16))
        unit = bits(jnp.clip(largest, 2.0**-100, 2.0**100)) & 0x7F800000
        q = lanes.stack(channels) * lanes.stack([1 / floats(unit)] * len(channels))
        q = rotate_parts(q, lanes.WARP) if keys.format.rotated else q
        shown += [*packed_pool.to_words(q, keys.format.dtype), unit]

    read, lane = smem.share(lanes.stack(shown), scratch), lanes.warp_and_lane()[1]
    g, t, pitch, operands = lane >> 2, lane & 3, len(shown) // len(rows), []
    for tile in range(0, len(rows), 2):
        source, first = (g >> 1) * lanes.WARP + 8 * t, (tile + (g & min(len(rows) - 1, 1))) * pitch
        words = [word for i in range(8) for word in lanes.columns(read(source + i, first, pitch - 1))]
        operands.append([lanes.stack(words[i : i + 4]) for i in range(0, len(words), 4)])
    units = [read(t * lanes.WARP, 0 * t + (tile + 1) * pitch - 1, 1) for tile in range(len(rows))]
    return operands, [floats(unit) * keys.scale for unit in units]


def products(operands: Sequence[list], keys: Reader, raw: Sequence[Raw]) -> list[list[jax.Array]]:
    """For each of an even number of tiles, the thread's product with every block of keys."""
    results: list[list[jax.Array]] = [[] for _ in range(2 * len(operands))]
    for block in range(0, len(raw), 2):
        sums = [lanes.full(0, jnp.float32, 4)] * len(operands)
        for group in range(keys.groups):
            pairs = [lanes.columns(pair) for pair in keys.unpack(raw[block : block + 2], [group])]
            for half in range(2):
                upper, lower = (lanes.stack([pair[i] for pair in pairs[4 * half : 4 * half + 4]]) for i in range(2))
                for n, q in enumerate(operands):
                    sums[n] = warps.mma(sums[n], upper, lower, q[2 * group + half], keys.format.dtype)
        for tile, own in enumerate(results):
            own += lanes.columns(sums[tile // 2])[tile % 2 :: 2]
    return results


def _raise_peak(sums: Sums, largest: jax.Array) -> Sums:
    """`largest` is that of the thread's own new logits."""
    top = _across(jnp.maximum, largest)
    lowered = top - HEADROOM  # From 2²⁵ on, float32 can round this so far down that a weight would overflow.
    peak = jnp.maximum(sums.peak, jnp.where(top - lowered <= HIGHEST, lowered, top))
    shrink = jnp.exp2(sums.peak - peak)
    each = lanes.stack([shrink] * 4)
    return Sums([x * each for x in sums.out], peak, sums.total * shrink)


def weigh(sums: list[Sums], logits: Sequence[list]) -> tuple[list[Sums], list[list[jax.Array]]]:
    """A step of the online softmax, for each tile. Peaks stay as they are until a weight would overflow float16.

    The logits come in base 2, already rounded. A multiply-add in the exponent would not round them as their maximum is.
    """
    largest = [_largest(own) for own in logits]
    excess = _largest([x - own.peak for x, own in zip(largest, sums, strict=True)])
    raised = lambda sums: [_raise_peak(*both) for both in zip(sums, largest, strict=True)]
    sums = lax.cond(warps.any_of(~(excess <= HIGHEST)), raised, lambda same: same, sums)
    weights = [[jnp.exp2(logit - own.peak) for logit in row] for own, row in zip(sums, logits, strict=True)]
    return [own._replace(total=sum(row, own.total)) for own, row in zip(sums, weights, strict=True)], weights


def _as_operand(first: jax.Array, second: jax.Array, dtype: Any) -> jax.Array:
    """A tile's weights for two blocks of keys, in the order of the thread's keys of V."""
    lane, both = lanes.warp_and_lane()[1], lanes.pack(first, second, dtype)
    words = [warps.from_lane(both, 4 * ((lane & 3) + key) + (lane >> 3)) for key in (0, 4)]
    odd = lane & 4 != 0
    selectors = [jnp.where(odd, lanes.full(x << 8 | 0x44, jnp.uint32), np.uint32(0x4400 | x)) for x in (0x10, 0x32)]
    return lanes.stack([lanes.permute(word, 0, selector) for selector in selectors for word in words])


def add_values(sums: Sequence[Sums], weights: Sequence[list], values: Reader, raw: Sequence[Raw]) -> list[Sums]:
    outs, dtype = [list(own.out) for own in sums], values.format.dtype
    for block in range(0, len(raw) // 2, 2):
        operands = [_as_operand(own[block], own[block + 1], dtype) for own in weights]
        for group in range(values.groups):
            pairs = values.unpack(raw[2 * block : 2 * block + 4], [group])
            for n, (upper, lower) in enumerate(zip(pairs[::2], pairs[1::2], strict=True), start=group * GROUP // 4):
                for out, p in zip(outs, operands, strict=True):
                    out[n] = warps.mma(out[n], upper, lower, p, dtype)
    return [own._replace(out=out) for own, out in zip(sums, outs, strict=True)]


def merge(sums: Sums, sink: jax.Array, dim: int, scratch: Any) -> tuple[jax.Array, Softmax]:
    """The thread's part of its warp's row, not yet normalised, and the row's softmax over all four warps' keys."""
    (row, lane), count = lanes.warp_and_lane(), dim // lanes.WARP
    # An eighth of a head of 64 is half a group. There, two threads have each unpacked the whole group.
    channels = [channel for four in sums.out for channel in lanes.columns(four)]
    read = smem.share(lanes.stack([sums.peak, _across(jnp.add, sums.total), *channels]), scratch)

    sources = [warp * lanes.WARP + (lane & 28) + row for warp in range(lanes.WARPS)]
    peaks, totals = zip(*(lanes.columns(read(source, 0 * lane, 2)) for source in sources), strict=True)
    peak = _largest([*peaks, sink])
    out, total = lanes.full(0, jnp.float32, count), jnp.exp2(sink - peak)
    for source, own_peak, own_total in zip(sources, peaks, totals, strict=True):
        weight = jnp.exp2(own_peak - peak)
        out += read(source, 2 + (lane * count & len(channels) - 1), count) * lanes.stack([weight] * count)
        total += own_total * weight
    return out, Softmax(peak, total)
