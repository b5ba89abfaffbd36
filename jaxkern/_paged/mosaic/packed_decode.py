"""Decode and short drafts over a quantised cache: `out = softmax(logits(Q Kᵀ)) V`, one item of the plan a warpgroup.

Unpacking, not the products, is the work here, so codes go from global memory to registers and from there to the
warp-level tensor-core instruction, with no shared memory and no barrier in the loop. The four warps take turns at the
keys, each with a softmax of its own, and merge at the end. A step's loads start as soon as the last step has
unpacked the registers that they fill, and the other warps of the SM cover the wait. A turbo format's rotations,
of Q and of the output, happen here too.

Thread `4g + t` of a warp holds, of every block of 8 keys and every tile of 8 rows:

    Q, out    quarter `t` of row `g`            K    quarter `t` of key `g`
    scores    row `g`, keys `2t` and `2t + 1`     V    eighth `g` of keys `2t` and `2t + 1`

The instruction has 16 rows. For scores, the lower 8 take a second set of Q's channels. For P·V it wants two keys of a
channel in each register, and has two channels of a key. So P goes in as `(p, 0)` in the upper rows and `(0, p)` in
the lower, which sum the even and the odd channels: twice the products, and no transposition.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._attention.softmax import FLOOR, LOG2_E, Logits, Softmax
from jaxkern._hopper import lane_extras, lane_floats, lanes
from jaxkern._hopper.launch import Refs, divide, launch, warpgroup
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.formats.base import GROUP, bits, floats
from jaxkern._paged.formats.rotation import rotate_parts
from jaxkern._paged.mosaic import packed_pool
from jaxkern._paged.mosaic.packed_pool import Raw, Reader
from jaxkern._paged.packed import BLOCK
from jaxkern._paged.plan import Item

ROWS = 8  # In a tile.
PARTS = lanes.THREADS // ROWS  # Before the loop and after it, this many threads share a row.
STARTUP_KEYS = 256  # The steps before and after the loop take about as long as this many keys in it.
HEADROOM = 14  # Weights go up to 2¹⁴, not 1, which keeps small ones out of float16's subnormal range.


class Schedule(NamedTuple):
    tiles: int  # Of rows, which share one unpacking.
    blocks: int  # Of keys, in a warp's step. It is even.
    warpgroups: int  # In a thread block. They fill an SM, and so set the compiler's limit on registers.
    ahead: int = 1  # Pages are looked up for this many steps. Those past the next are fetched into L2.

    @property
    def rows(self) -> int:
        return self.tiles * ROWS

    @property
    def keys(self) -> int:
        return self.blocks * BLOCK * lanes.WARPS

    def chunk(self, page_size: int) -> int:
        """How many of a warp's keys lie in one page."""
        return math.gcd(page_size, self.blocks * BLOCK)


class Queries(NamedTuple):
    """A tile of rows."""

    words: list[list[jax.Array]]  # For each group, its two halves.
    factor: jax.Array  # Turns their products with unpacked keys into `q·k`.
    low: jax.Array  # Each row sees the keys [low, high).
    high: jax.Array


class Sums(NamedTuple):
    """A warp's running result for a tile of rows. `total` counts only the thread's own keys."""

    out: list[jax.Array]  # For each pair of channels of an eighth: the even one of eighths 2t and 2t + 1, then the odd.
    peak: jax.Array
    total: jax.Array


def _over(threads: int, operation: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """Reduces over each run of neighbouring threads."""
    for bit in range(threads.bit_length() - 1):
        x = operation(x, lanes.exchange(x, 1 << bit))
    return x


def _largest(xs: Sequence[jax.Array]) -> jax.Array:
    return packed_pool.over_columns(jnp.maximum, xs)


def _load_queries(q_ref: Any, row: jax.Array, keys: Reader, scratch: Any) -> tuple[list, jax.Array]:
    """`Queries.words` in the keys' type and basis, and their factor. Rows are brought near 1, to fit float16."""
    thread, count = lanes.thread_ids(), q_ref.shape[1] // PARTS
    q = lanes.stack(lane_floats.load(q_ref, (jnp.maximum(row, 0), (thread & PARTS - 1) * count, 0), count, row >= 0))
    largest = _over(PARTS, jnp.maximum, _largest(lanes.columns(jnp.abs(q))))
    unit = bits(jnp.clip(largest, 2.0**-100, 2.0**100)) & 0x7F800000
    q *= lanes.stack([1 / floats(unit)] * count)
    words = packed_pool.to_words(rotate_parts(q, PARTS) if keys.format.rotated else q, keys.format.dtype)

    read, first, zero = lane_extras.share(lanes.stack([*words, unit]), scratch), (thread & 31) * 4, 0 * thread
    pairs = [word for i in range(4) for word in lanes.columns(read(first + i, zero, len(words)))]
    halves = [[lanes.stack(pairs[i : i + 4]), lanes.stack(pairs[i + 4 : i + 8])] for i in range(0, len(pairs), 8)]
    return halves, floats(read(first, zero + len(words), 1)) * keys.scale


def _products(queries: Sequence[Queries], keys: Reader, raw: Sequence[Raw]) -> list[list[jax.Array]]:
    """For each tile, the thread's two products with every block of keys."""
    pairs = [lanes.columns(pair) for pair in keys.unpack(raw, range(keys.groups))]
    products: list[list[jax.Array]] = [[] for _ in queries]
    for block in range(len(raw)):
        sums = [[lanes.full(0, jnp.float32, 4)] * 2 for _ in queries]
        for group in range(keys.groups):
            for half in range(2):
                k = lanes.stack([pair[block * keys.groups + group] for pair in pairs[4 * half : 4 * half + 4]])
                for tile, both in zip(queries, sums, strict=True):
                    upper, lower = tile.words[group]
                    both[half] = lanes.mma(both[half], upper, lower, k, keys.format.dtype)
        for own, (first, second) in zip(products, sums, strict=True):
            own += [a + b for a, b in zip(lanes.columns(first)[:2], lanes.columns(second)[2:], strict=True)]
    return products


def _weigh(sums: Sums, scores: Sequence[jax.Array], gain: float) -> tuple[Sums, list[jax.Array]]:
    """A step of the online softmax."""
    peak = jnp.maximum(sums.peak, _over(4, jnp.maximum, _largest(scores)) * gain - HEADROOM)
    shrink, weights = jnp.exp2(sums.peak - peak), [jnp.exp2(score * gain - peak) for score in scores]
    each = lanes.stack([shrink] * 4)
    return Sums([x * each for x in sums.out], peak, sum(weights, sums.total * shrink)), weights


def _add_values(sums: Sequence[Sums], weights: Sequence[list], values: Reader, raw: Sequence[Raw]) -> list[Sums]:
    outs, zero, dtype = [list(own.out) for own in sums], lanes.full(0, jnp.float32), values.format.dtype
    for first in range(0, len(raw), 4):
        fours = [lanes.stack(own[first : first + 4]) for own in weights]
        padded = [(lanes.pack(p, zero, dtype), lanes.pack(zero, p, dtype)) for p in fours]
        for group in range(values.groups):
            for pair, v in enumerate(values.unpack(raw[first : first + 4], [group]), start=group * GROUP // 2):
                for out, (upper, lower) in zip(outs, padded, strict=True):
                    out[pair] = lanes.mma(out[pair], upper, lower, v, dtype)
    return [own._replace(out=out) for own, out in zip(sums, outs, strict=True)]


def _merge(sums: Sums, sink: jax.Array, dim: int, scratch: Any) -> tuple[jax.Array, Softmax]:
    """The thread's part of its row, not yet normalised, and the row's softmax over all four warps' keys."""
    thread, count, pairs = lanes.thread_ids(), dim // PARTS, [lanes.columns(x) for x in sums.out]
    # An eighth of a head of 64 is half a group. There, two threads have each unpacked the whole group.
    quarter = [pair[eighth + 2 * odd] for eighth in range(2) for pair in pairs for odd in range(2)][: dim // 4]
    read = lane_extras.share(lanes.stack([sums.peak, _over(4, jnp.add, sums.total), *quarter]), scratch)

    sources = [warp * lanes.WARP + (thread >> 2) for warp in range(lanes.WARPS)]
    peaks, totals = zip(*(lanes.columns(read(source, 0 * thread, 2)) for source in sources), strict=True)
    peak = _largest([*peaks, sink])
    out, total = lanes.full(0, jnp.float32, count), jnp.exp2(sink - peak)
    for source, own_peak, own_total in zip(sources, peaks, totals, strict=True):
        weight = jnp.exp2(own_peak - peak)
        out += read(source, 2 + (thread & 3) * count, count) * lanes.stack([weight] * count)
        total += own_total * weight
    return out, Softmax(peak, total)


def packed_decode(
    plan: jax.Array, batch: Batch, options: Options, schedule: Schedule, results: tuple, *, parts: int
) -> tuple[jax.Array, ...]:
    """The arguments and results are those of `forward`."""
    (_, q_heads, dim), kv_heads, (pages, page_size) = batch.q.shape, batch.kv_heads, batch.k_pages.shape[:2]
    logits, chunk = Logits(options.scale, options.soft_cap), schedule.chunk(page_size)
    chunks, warp_keys = range(0, schedule.blocks * BLOCK, chunk), schedule.blocks * BLOCK

    def attend(refs: Refs, item: Item, index: jax.Array, kv_head: jax.Array) -> None:
        warp, lane = lanes.warp_and_lane()
        g, t = lane >> 2, lane & 3
        keys = Reader.of(batch.k_pages, refs.k, kv_head, g, t * (dim // 64), dim // 64)
        values = Reader.of(batch.v_pages, refs.v, kv_head, 2 * t, g * (dim // GROUP) >> 3, max(dim // 128, 1))
        # Not a scalar: Mosaic takes `where(vector, scalar, 0)` to be unsigned.
        high = lanes.full(jnp.minimum(item.high, item.first_key + item.steps * schedule.keys), jnp.int32)
        first_key = lambda step: item.first_key + step * schedule.keys + warp * warp_keys

        def locate_rows(item: Item, tile: int) -> tuple[jax.Array, jax.Array]:
            return item.locate(item.first_row + tile * ROWS + (lanes.thread_ids() >> 4), kv_head, batch)

        def look_up(step: Any) -> list[jax.Array]:
            starts = [first_key(step) + i for i in chunks]
            return [packed_pool.look_up(refs.table, item.sequence, key, page_size, key < high) for key in starts]

        def locate(step: Any, found: Sequence[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
            """Each block's row in the pool, and the end of its real keys. A page outside the pool has none."""
            blocks, ends = [], []
            for i, page in zip(chunks, found, strict=True):
                block = packed_pool.block_of(jnp.where(page < pages, page, 0), first_key(step) + i, page_size)
                blocks += [block + n for n in range(chunk // BLOCK)]
                ends += [jnp.where(page < pages, high, 0)] * (chunk // BLOCK)
            return blocks, ends

        def within(step: Any, low: jax.Array, ends: Sequence[jax.Array]) -> list[jax.Array]:
            """Whether the thread's two keys of each block lie from `low` up to that block's end."""
            first = first_key(step) + 2 * t
            places = [(n * BLOCK + i, end) for n, end in enumerate(ends) for i in range(2)]
            if options.window is None:
                return [end - first > place for place, end in places]
            return [(end - first > place) & (low - first <= place) for place, end in places]

        def load_values(step: Any, blocks: Sequence[jax.Array], ends: Sequence[jax.Array]) -> list[Raw]:
            # Padding is read as zeros: a weight of zero would not hide a NaN.
            return [values.load(blocks[n // 2], on, later=n % 2) for n, on in enumerate(within(step, item.low, ends))]

        def prefetch(step: Any, found: Sequence[jax.Array]) -> None:
            blocks = locate(step, found)[0]
            for first, second in zip(blocks[::2], blocks[1::2], strict=True):
                for reader in (keys, values):
                    reader.prefetch(jnp.where(lane < 16, first, second))

        def advance(step: jax.Array, carry: tuple) -> tuple:
            sums, k_raw, v_raw, ends, found = carry
            if schedule.ahead > 1:
                prefetch(step + schedule.ahead, found[-1])
            products = _products(queries, keys, k_raw)
            blocks, next_ends = locate(step + 1, found[0])
            k_raw, found = [keys.load(block) for block in blocks], [*found[1:], look_up(step + schedule.ahead + 1)]
            weighed = []
            for tile, own, row in zip(queries, sums, products, strict=True):
                sees = within(step, tile.low, [jnp.minimum(end, tile.high) for end in ends])
                scores = [logits.squash(x * tile.factor) for x in row]
                scores = [jnp.where(on, x, -jnp.inf) for on, x in zip(sees, scores, strict=True)]
                weighed.append(_weigh(own, scores, logits.gain))
            sums = _add_values([own for own, _ in weighed], [weights for _, weights in weighed], values, v_raw)
            return sums, k_raw, load_values(step + 1, blocks, next_ends), next_ends, found

        found = [look_up(step) for step in range(schedule.ahead + 1)]
        blocks, ends = locate(0, found[0])
        zeros = [lanes.full(0, jnp.float32, 4)] * (values.groups * GROUP // 2)
        empty = [Sums(zeros, lanes.full(FLOOR, jnp.float32), lanes.full(0, jnp.float32))] * schedule.tiles
        start = empty, [keys.load(block) for block in blocks], load_values(0, blocks, ends), ends, found[1:]
        for step in range(1, schedule.ahead):
            prefetch(step, found[step])
        queries = [
            Queries(
                *_load_queries(refs.q, locate_rows(item, tile)[0], keys, refs.queries.at[warpgroup(), tile]),
                *options.visible(item.position(item.first_row + tile * ROWS + g, batch.group), item.high),
            )
            for tile in range(schedule.tiles)
        ]
        sums = lax.fori_loop(0, item.steps, advance, start)[0]

        def finish(tile: int) -> None:
            item = Item.load(refs.plan, index)  # Anew, so that it takes no registers in the loop.
            (row, head), part = locate_rows(item, tile), lanes.thread_ids() & PARTS - 1
            sink = lanes.full(-jnp.inf, jnp.float32)
            if refs.sinks is not None:  # The sink counts once, in a tile's first run.
                sink = lane_floats.load(refs.sinks, (item.sequence * q_heads + head, 0 * t, 0), 1, row >= 0)[0] * LOG2_E
                sink += jnp.where(item.split == 0, jnp.float32(0), -jnp.inf)
            out, softmax = _merge(sums[tile], sink, dim, refs.sums.at[warpgroup(), tile])
            out *= lanes.stack([jnp.where(softmax.total == 0, 0.0, values.scale / softmax.total)] * (dim // PARTS))
            channels = lanes.columns(rotate_parts(out, PARTS, back=True) if values.format.rotated else out)

            def write(out_ref: Any, lse_ref: Any, place: jax.Array) -> None:
                each = 16 // out_ref.dtype.itemsize
                for i in range(0, len(channels), each):
                    lane_floats.store(out_ref, (place, part * len(channels), i), channels[i : i + each], row >= 0)
                lane_floats.store(lse_ref, (place, 0 * t, 0), [softmax.lse()], (row >= 0) & (part == 0))

            if parts:
                in_part = (index * kv_heads + kv_head) * schedule.rows + tile * ROWS + (lanes.thread_ids() >> 4)
                pl.when(item.splits > 1)(lambda: write(refs.part, refs.part_lse, in_part))
            pl.when(item.splits == 1)(lambda: write(refs.results[0], refs.results[1], row))

        for tile in range(schedule.tiles):
            finish(tile)

    def body(refs: Refs, position: jax.Array) -> None:
        index, kv_head = divide(position * schedule.warpgroups + warpgroup(), kv_heads)
        item = Item.load(refs.plan, jnp.minimum(index, len(plan) - 1))
        pl.when((item.rows > 0) & (index < len(plan)))(lambda: attend(refs, item, index, kv_head))

    part_rows = parts * kv_heads * schedule.rows
    shapes = {"part": (part_rows, dim), "part_lse": (part_rows,)} if parts else {}
    shared = lambda n, dtype: plgpu.SMEM((schedule.warpgroups, schedule.tiles, lane_extras.scratch_words(n)), dtype)
    written = launch(
        "paged_attention_packed_decode",
        body,
        grid=(pl.cdiv(len(plan) * kv_heads, schedule.warpgroups),),
        inputs={
            "plan": plan,
            "q": batch.q.reshape(-1, dim),
            "sinks": None if batch.sinks is None else batch.sinks.reshape(-1),
            "results": results,
            "k": packed_pool.arrays(batch.k_pages),
            "v": packed_pool.arrays(batch.v_pages),
            "table": batch.table,
        },
        outputs={key: jax.ShapeDtypeStruct(shape, jnp.float32) for key, shape in shapes.items()},
        scratch={"queries": shared(dim // 32 + 1, jnp.uint32), "sums": shared(dim // 4 + 2, jnp.float32)},
        warpgroups=schedule.warpgroups,
    )
    return tuple(written.values())
