"""How a weight lies in memory: in the order in which a warp's threads consume it.

Rows come in tiles of 16 and columns in steps of 32, which is one `warps.mma`. Thread `4g + t` of a
warp owns columns `8t` to `8t + 7` of every step, in rows `g` and `g + 8` of the tile: a row pair.
Every stored array is `[tiles, chunks, 8, width]`, with the row pair on the third axis and the chunks
running along K. The last tile is filled with zero rows.

Integer codes are `uint32 [tiles, words, 8, 16]`. Word `4t + p` of a chunk serves columns `8t + 2p`
(low half) and `8t + 2p + 1` (high half), so one mask yields both operands of a packed instruction.
Along the chunks, each half is a bit stream of codes, lowest bits first: row `g` of step 0, row
`g + 8` of step 0, row `g` of step 1, and so on. No bit is wasted at any width, and a warp reads each
chunk as 512 adjacent bytes.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

TILE = 16
PAIRS = 8
STEP = 32
BLOCK = 256
STEPS = BLOCK // STEP


def to_pairs(x: jax.Array) -> jax.Array:
    """`[N, chunks, ...]` to `[tiles, chunks, 8, 2, ...]`, with zero rows to fill the last tile."""
    x = jnp.pad(x, [(0, -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1))
    return jnp.swapaxes(x.reshape(len(x) // TILE, 2, PAIRS, *x.shape[1:]), 1, 3)


def from_pairs(x: jax.Array) -> jax.Array:
    """`[tiles, chunks, pairs, 2, ...]` to `[tiles·2·pairs, chunks, ...]`."""
    x = jnp.swapaxes(x, 1, 3)
    return x.reshape(math.prod(x.shape[:3]), *x.shape[3:])


def pieces(code: int, bits: int) -> Iterator[tuple[int, int, int]]:
    """Where a stream's `code`-th code lies: (word, right shift, mask) for each of its one or two pieces."""
    word, shift = divmod(code * bits, 16)
    here = (1 << min(bits, 16 - shift)) - 1
    yield word, shift, here
    if shift + bits > 16:
        yield word + 1, shift - 16, (1 << bits) - 1 - here


def shift_right(x: jax.Array, amount: int) -> jax.Array:
    """`x >> amount`, for an amount of either sign."""
    return x >> amount if amount > 0 else x << -amount if amount else x


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Unsigned codes `[N, K]` to their stored form. K is filled up with zeros to end on a whole word."""
    count, words = _period(bits)
    codes = jnp.pad(codes, ((0, 0), (0, -codes.shape[1] % (STEP * count // 2))))
    paired = to_pairs(codes.reshape(len(codes), -1, count // 2, STEP // 2, 2))  # tile, period, g, half, step, ...
    halves = [jnp.zeros((), jnp.uint32)] * words
    for code in range(count):
        for word, shift, mask in pieces(code, bits):
            halves[word] |= shift_right(paired[:, :, :, code % 2, code // 2].astype(jnp.uint32) & mask, -shift)
    packed = jnp.stack([h[..., 0] | h[..., 1] << 16 for h in halves], 2)
    return packed.reshape(len(packed), -1, PAIRS, STEP // 2)


def unpack_codes(packed: jax.Array, bits: int) -> jax.Array:
    """The inverse of `pack_codes`, as int32 and with the fill still on."""
    count, words = _period(bits)
    tiles, chunks, pairs, _ = packed.shape
    periods = packed.reshape(tiles, chunks // words, words, pairs, STEP // 2, 1)
    halves = periods >> jnp.array([0, 16], jnp.uint32)
    codes = [sum(shift_right(halves[:, :, w], s) & m for w, s, m in pieces(code, bits)) for code in range(count)]
    steps = jnp.stack(codes, 2).reshape(tiles, chunks // words * count // 2, 2, pairs, STEP)
    rows = from_pairs(jnp.swapaxes(steps, 2, 3))
    return rows.reshape(len(rows), rows.shape[1] * STEP).astype(jnp.int32)


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes of a stream that fill whole words, and how many words they fill."""
    count = 16 // math.gcd(16, bits)
    return count, count * bits // 16
