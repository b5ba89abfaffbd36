"""The primitives on values that are laid out thread by thread."""

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import cp_async, fragments, lanes, roles, smem, warps
from jaxkern._weights.mosaic import alike
from tests.gpu.harness import HALVES, case, exact, fill, floats, held, integers, words, zeros


def pairs(*shape):
    """Words that hold two finite floats in either 16-bit type, near enough in size for float32 to add exactly."""
    return words(*shape) & np.uint32(0x81FF81FF) | np.uint32(0x3E003E00)


def on_words(name, f, make=words):
    case(name, a=make(128, 4), b=make(128, 4), c=make(128))(lambda r: f(held(r.a), held(r.b), held(r.c)))


case("lanes.thread_ids")(lambda r: [lanes.thread_ids()])
on_words("lanes.columns", lambda a, b, c: lanes.columns(a))
on_words("lanes.stack", lambda a, b, c: [lanes.stack([c, c + 1, c >> 3, c * 5])])
on_words("lanes.mask_or", lambda a, b, c: [lanes.mask_or(a, 0x0F0F3C01, c)])
on_words("lanes.blend", lambda a, b, c: [lanes.blend(a, 0x0F0F3C01, b)])
on_words("lanes.permute", lambda a, b, c: [lanes.permute(a, b, c), lanes.permute(a, 0x80FF017F, 0xB5E2)])
on_words("lanes.times", lambda a, b, c: [lanes.times(a, c)])
on_words("lanes.repeat", lambda a, b, c: [lanes.repeat(a, half) for half in range(2)])
on_words("lanes.pack", lambda a, b, c: [lanes.pack(a, b, dtype) for dtype in HALVES], floats)
on_words("lanes.widen", lambda a, b, c: [lanes.widen(a, half, t) for half in range(2) for t in HALVES], pairs)
on_words("lanes.widen_fp8", lambda a, b, c: [lanes.widen_fp8(a & np.uint32(0xFEFDFBF7), half) for half in range(2)])
on_words("lanes.subtract", lambda a, b, c: [lanes.subtract(a, c, dtype) for dtype in HALVES], pairs)
on_words("lanes.multiply", lambda a, b, c: [lanes.multiply(a, c, t, x) for t in HALVES for x in (None, b)], pairs)
on_words("lanes.fused_multiply_add", lambda a, b, c: [lanes.fused_multiply_add(a, b, c)], floats)
on_words(
    "lanes.multiply_subnormal",  # The factors lie between 2¹²¹ and 2¹²⁵, so the products are near 1.
    lambda a, b, c: [lanes.multiply_subnormal(a & 0x00C300C3, b & 0x01FF01FF | 0x7C007C00, c)],
    pairs,
)
on_words("warps.shuffle_xor", lambda a, b, c: [warps.shuffle_xor(a, distance) for distance in (1, 6, 16)], floats)
on_words(
    "warps.from_lane",
    lambda a, b, c: [
        warps.from_lane(c, (c >> 27).astype(jnp.int32)),
        *(warps.from_lane(a, lane, width) for width in (2, 4) for lane in range(width)),
    ],
)
case("warps.running_total", x=integers(-99, 99, 128))(lambda r: [warps.running_total(held(r.x))])


@case("warps.least", x=np.tile(integers(-99, 99, 32), 4))
def _(r):
    return [lanes.full(warps.least(held(r.x)), jnp.int32)]


@case("warps.total", x=np.tile(integers(-99, 99, 32), 4))  # The twin has one scalar for all warps.
def _(r):
    return [lanes.full(warps.total(held(r.x)), jnp.int32)]


@case("warps.any_of", x=np.tile(np.arange(32, dtype=np.int32), 4), row=np.tile(np.arange(16, dtype=np.int32), 4))
def _(r):
    votes = [warps.any_of(held(r.x) == n) for n in (0, 31, 32)]
    votes += [warps.any_of(held(r.row) == n, fragments.ROW) for n in (3, 12, 16)]
    return [lanes.full(vote.astype(jnp.int32), jnp.int32) for vote in votes]


@case(
    "warps.mma",
    sums=exact(128, 4, dtype=np.float32),
    **{jnp.dtype(dtype).name: exact(3, 128, 8, dtype=dtype).view(np.uint32) for dtype in HALVES},
)
def _(r):
    operands = {dtype: getattr(r, jnp.dtype(dtype).name) for dtype in HALVES}
    return [warps.mma(held(r.sums), *(held(ref.at[n]) for n in range(3)), dtype) for dtype, ref in operands.items()]


@case("lanes.load", x=words(128, 64).view(np.uint8), row=integers(0, 128, 128))
def _(r):
    row, thread = held(r.row), lanes.thread_ids()
    loads = [lanes.load(r.x, (row, (thread & 7) * 16, 32), size, thread & 3 != 1) for size in (1, 2, 4, 8, 16)]
    return [*loads, lanes.load(r.x, (row, 0 * row, 16), 16, once=True)]


@case("lanes.store", x=pairs(128, 4), out=zeros(128, 64, dtype=jnp.bfloat16))
def _(r):
    thread, x = lanes.thread_ids(), held(r.x)
    for n, size in enumerate((2, 4, 8, 16)):
        lanes.store(r.out, (127 - thread, (thread & 1) * 8, 16 * n), x, size, None if n == 1 else thread & 3 != n)


@case(
    "lanes.address",
    **{f"x{n}": words(128 + n, 8 * n + 4) for n in range(3)},
    **{f"out{n}": zeros(128 + n, 12 - 4 * n, dtype=jnp.uint32) for n in range(3)},
    order=np.array([2, 0, 1], np.int32),
    s=plgpu.SMEM((1024,), jnp.uint32),
)
def _(r):
    """Each access goes to the last row and column of a picked ref, whose shape is its own."""
    thread, results = lanes.thread_ids(), []
    for n in range(3):
        x = alike.pick([r.x0, r.x1, r.x2], r.order[n])
        out = alike.pick([r.out0, r.out1, r.out2], r.order[(n + 1) % 3], writable=True)
        last = lambda ref: (ref.shape[0] - 1 - thread, 0 * thread + ref.shape[1] - 4, 0)
        lanes.store(out, last(out), lanes.load(x, last(x), 16), 16)
        cp_async.copy(x, last(x), r.s, _place(r.s, thread * 16), 16, thread >= 0)
        cp_async.commit()
        cp_async.wait()
        results.append(smem.load(r.s, _place(r.s, thread * 16), 16))
    return results


def _set(scratch, x):
    scratch[...] = x[...]
    plgpu.commit_smem()


def _place(scratch, byte):
    return smem.address(scratch) + byte, 16


@case("smem.address+smem.load", x=words(1024), s=plgpu.SMEM((1024,), jnp.uint32))
def _(r):
    _set(r.s, r.x)
    thread = lanes.thread_ids()
    return [smem.load(r.s, _place(r.s, (127 - thread) * 16), size, thread & 3 != 1) for size in (1, 2, 4, 8, 16)]


@case("smem.share", x=floats(128, 4), source=integers(0, 128, 128), s=plgpu.SMEM((smem.share_words(4),), jnp.uint32))
def _(r):
    read, source = smem.share(held(r.x), r.s), held(r.source)
    return [read(source, source & 1, 2), read(source, source & 3, 1)]


@case("smem.load_word_matrices", x=words(4, 3, 8, 16), s=smem.word_matrices(4, 3), ready=plgpu.Barrier())
def _(r):
    fill(r.ready, (r.x, r.s))
    return smem.load_word_matrices(r.s)


@case(
    "cp_async.copy+cp_async.commit+cp_async.wait+cp_async.hold_order+warps.synchronize+ptx.statement",
    x=words(4, 128, 1024),
    before=words(2048),
    s=plgpu.SMEM((2048,), jnp.uint32),
)
def _(r):
    """Each thread reads what its neighbour copied, from rows far apart, as soon as the wait lets it."""
    _set(r.s, r.before)
    thread, results = lanes.thread_ids(), []
    ways = [(16, {}), (16, {"fill": True, "l1": True}), (4, {})]
    for n, (size, options) in enumerate(ways):
        index = lanes.full(n, jnp.int32), thread * 1024, 8
        cp_async.copy(r.x, index, r.s, _place(r.s, 2048 * n + thread * 16), size, thread & 3 != 1, **options)
        cp_async.commit()
        cp_async.hold_order()
    for n in range(len(ways)):
        cp_async.wait(len(ways) - 1 - n)
        results.append(smem.load(r.s, _place(r.s, 2048 * n + (thread ^ 1) * 16), 16))
    return results


@case("roles.synchronize", chain=integers(0, 4096, 4096, 64), s=plgpu.SMEM((128,), jnp.uint32))
def _(r):
    """The last warp is late, since it follows a chain of loads."""
    thread = value = lanes.thread_ids()
    for _ in range(8):
        value = lanes.load(r.chain, (value, 0 * thread, 0), 4, thread >= 96).astype(jnp.int32)
    r.s[...] = (value + thread).astype(jnp.uint32)
    roles.synchronize()
    return [smem.load(r.s, (smem.address(r.s) + (127 - thread) * 4, 0), 4)]
