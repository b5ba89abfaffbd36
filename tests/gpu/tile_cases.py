"""The primitives on matrices of 64 rows."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import cp_async, masks, roles, rows, smem
from jaxkern._gpu.sm90 import progress, strips, tiles, wgmma, windows
from jaxkern._gpu.sm90.wgmma import Shared, Tile, Words
from tests.gpu.harness import Updated, case, distinct, exact, fill, floats, flush, held, zeros

BF16, F16, F32 = jnp.bfloat16, jnp.float16, np.float32
READY = plgpu.Barrier()


@case("masks.select", x=floats(64, 64), y=floats(64, 64))
def _(r):
    return [masks.select(relation, n, held(r.x), held(r.y)) for relation, n in (("ge", 1), ("ge", 0), ("eq", 0))]


@case("rows.gather", wide=floats(99, 64), narrow=exact(99, 128), vector=floats(99), index=distinct(64, 99))
def _(r):
    return [rows.gather(ref, held(r.index)) for ref in (r.wide, r.narrow, r.vector)]


@case(
    "rows.scatter",
    x=exact(64, 64, dtype=F32),
    index=distinct(64, 99),
    narrow=zeros(99, 64, dtype=BF16),
    vector=zeros(99),
    sums=Updated(exact(99, 64, dtype=F32)),
)
def _(r):
    rows.scatter(r.narrow, held(r.index), held(r.x).astype(BF16))
    rows.scatter(r.vector, held(r.index), held(r.x).sum(1))
    rows.scatter(r.sums, held(r.index), held(r.x), add=True)


@case("rows.store", x=floats(64, 128), index=distinct(64, 99), out=zeros(99, 128, dtype=F16))
def _(r):
    rows.store(r.out, held(r.index), held(r.x))


@case(
    "rows.fetch+wgmma.start+rows.store",
    x=exact(99, 88),
    index=distinct(64, 99),
    out=zeros(99, 88, dtype=BF16),
    s=smem.tiled(64, 128, dtype=BF16),
)
def _(r):
    """Rows that are narrower than their tile, as the depth of one product and the width of another."""
    rows.fetch(r.x, held(r.index), r.s)
    cp_async.commit()
    cp_async.wait(warpgroup=True)
    narrow = Shared(r.s, columns=96)
    rows.store(r.out, held(r.index), wgmma.product((Shared(r.s.at[:, :64]), narrow)))
    return [wgmma.product((narrow, narrow.T))]


@case(
    "rows.fetch",
    x=exact(99, 128),
    vector=floats(99),
    index=distinct(64, 99),
    s=smem.tiled(64, 128, dtype=BF16),
    values=plgpu.SMEM((64,), F32),
)
def _(r):
    rows.fetch(r.x, held(r.index), r.s)
    rows.fetch(r.vector, held(r.index), r.values)
    cp_async.commit()
    cp_async.wait(warpgroup=True)
    return r.s[...], held(r.values)


@case(
    "roles.share_among_warps",
    x=exact(64, 64),
    s=smem.tiled(64, 64, dtype=BF16),
    ready=plgpu.Barrier(num_arrivals=8),
)
def _(r):
    part = lambda ref, i: ref.at[pl.ds(8 * i, 8)]
    roles.share_among_warps(8, lambda i: plgpu.copy_gmem_to_smem(part(r.x, 7 - i), part(r.s, i), r.ready))
    plgpu.barrier_wait(r.ready)
    return [r.s[...]]


@case("tiles.load", x=exact(64, 64), s=tiles.shared(dtype=BF16), ready=READY)
def _(r):
    fill(r.ready, (r.x, r.s))
    return tiles.load(r.s), tiles.load(r.s, transposed=True)


@case("tiles.store", x=floats(64, 64), s=tiles.shared(2, dtype=F16), out=zeros(2, 64, 64, dtype=F16))
def _(r):
    tiles.store(r.s.at[0], held(r.x))
    tiles.store(r.s.at[1], held(r.x), transposed=True)
    flush(r.s, r.out)


case("tiles.widen", x=floats(64, 64).astype(BF16))(lambda r: [tiles.widen(held(r.x))])


@case("tiles.row_dots", a=exact(64, 64), b=exact(64, 64))
def _(r):
    return [tiles.row_dots(held(r.a).astype(F32).astype(t), held(r.b).astype(F32).astype(t)) for t in (BF16, F16)]


@case(
    "tiles.copy_rows",
    at=np.int32([5, 37]),
    x=exact(64, 64),
    s=tiles.shared(dtype=BF16),
    ready=READY,
    out=zeros(99, 128, dtype=BF16),
)
def _(r):
    fill(r.ready, (r.x, r.s))
    tiles.copy_rows(r.s, r.out.at[:, pl.ds(64, 64)], r.at[0], r.at[1])


@case(
    "tiles.add_rows",
    at=np.int32([0, 64]),
    x=exact(64, 64),
    s=tiles.shared(dtype=BF16),
    ready=READY,
    out=Updated(exact(99, 64)),
)
def _(r):
    fill(r.ready, (r.x, r.s))
    for n in range(2):
        tiles.add_rows(r.s, r.out, r.at[n])
    plgpu.wait_smem_to_gmem(0)


@case("tiles.store_column_sums", x=exact(64, 64, dtype=F32), s=plgpu.SMEM((4, 64), F32), out=zeros(4, 64))
def _(r):
    tiles.store_column_sums(r.s, held(r.x))
    flush(r.s, r.out)


STRIP, TILE = exact(64, 16, dtype=F16), {"x": exact(64, 64, dtype=F16), "s": tiles.shared(dtype=F16), "ready": READY}
case("strips.blockwise_product", a=STRIP, b=STRIP[::-1])(lambda r: [strips.blockwise_product(held(r.a), held(r.b))])


@case("strips.keep_squares", a=STRIP)
def _(r):
    return [strips.keep_squares(held(r.a), level, off_diagonal=off) for level in (1, 2, 3) for off in (False, True)]


@case("strips.times_block", a=STRIP, **TILE)
def _(r):
    fill(r.ready, (r.x, r.s))
    first = strips.times_block(held(r.a), r.s, 1, 3)
    return first, strips.times_block(held(r.a), r.s, 2, 0, onto=first)


@case("strips.load_diagonal", **TILE)
def _(r):
    fill(r.ready, (r.x, r.s))
    return [strips.load_diagonal(r.s)]


@case("strips.store_diagonal", a=STRIP, out=zeros(64, 64, dtype=F16), **TILE)
def _(r):
    fill(r.ready, (r.x, r.s))
    strips.store_diagonal(r.s, held(r.a))
    flush(r.s, r.out)


WINDOWS = windows.Tile(), windows.Tile(transposed=True), windows.Rows((64, 64))


@case("windows.load+windows.prefetch", x=floats(100, 76), out=zeros(6, 64, 64))
def _(r):
    windows.prefetch(r.x)
    for n, window in enumerate(WINDOWS):
        r.out[2 * n] = windows.load(r.x, window, 64, 64 * (n & 1))
        r.out[2 * n + 1] = windows.load(r.x, window, 0, 0, jnp.bool_(n != 1))


@case("windows.store", x=floats(64, 128), out=zeros(3, 100, 76), rounded=zeros(4, 100, 200, dtype=BF16))
def _(r):
    for n, window in enumerate(WINDOWS):
        x = plgpu.load(r.x.at[:, :64], layout=window.layout, optimized=False)
        windows.store(r.out.at[n], window, 64, 64 * (n & 1), x)
        windows.store(r.out.at[n], window, 0, 0, x, jnp.bool_(n != 1))
    for n, window in enumerate([windows.Tile(), *(windows.Rows((64, width)) for width in (32, 64, 128))]):
        x, width = windows.load(r.x, window, 0, 0), window.shape[1]
        windows.store(r.rounded.at[n], window, 64, 200 // width * width, x)
        windows.store(r.rounded.at[n], window, 0, 0, x, jnp.bool_(n != 1))


@case("windows.store_row", x=floats(128), out=zeros(2, 128, dtype=BF16))
def _(r):
    for n, width in enumerate((32, 128)):
        window, columns = windows.Rows((64, width)), pl.ds(0, width)
        x = plgpu.load(r.x.at[columns], layout=window.layout.reduce(0), optimized=False)
        windows.store_row(r.out.at[n, columns], window, x)


@case(
    "wgmma.start",
    x=exact(128, 128),
    y=exact(2, 64, 64, dtype=F16),
    words=exact(4, 128, 8).view(np.uint32),
    out=zeros(64, 64),
    outs=zeros(5, 64, 128),
    wide=smem.tiled(128, 128, dtype=BF16),
    narrow=tiles.shared(dtype=BF16, rows=128),
    pair=tiles.shared(2, dtype=F16),
    ready=READY,
)
def _(r):
    """Every kind of operand, in both layouts, each way round."""
    fill(r.ready, (r.x, r.wide), (r.x.at[:, pl.ds(64, 64)], r.narrow), (r.y, r.pair))
    whole, top, left = Shared(r.wide), Shared(r.wide.at[pl.ds(64, 64)]), Shared(r.wide.at[:, pl.ds(0, 64)])
    a, b = Tile(r.pair.at[0]), Tile(r.pair.at[1])
    words = Words([(held(r.words.at[n]), held(r.words.at[n + 1])) for n in (0, 2)])
    products = (
        [(top, whole.T)],
        [(left.T, whole)],
        [(held(r.x.at[pl.ds(0, 64)]), left)],
        [(a, b), (b.T, a), (a, a.T), (held(r.y.at[0]), b.T)],
        [(words, Tile(r.narrow).T)],
    )
    r.out[...] = wgmma.product((a, b), onto=wgmma.product((b, a)))
    for n, terms in enumerate(products):
        r.outs[n, :, : terms[0][1].shape[1]] = wgmma.product(*terms)


@case("wgmma.wait+wgmma.finish", x=exact(256, 64), s=tiles.shared(dtype=BF16, rows=256), ready=READY)
def _(r):
    """An operand of a long chain of wide products is cleared as soon as the wait returns."""
    results, head, tail = [], r.s.at[pl.ds(0, 64)], r.s.at[pl.ds(192, 64)]
    for wait, later in ((wgmma.wait, 0), (wgmma.finish, 1)):
        fill(r.ready, (r.x, r.s))
        products = [wgmma.start(*[(Tile(head), Tile(r.s).T)] * 4)]
        products += [wgmma.start((Tile(head), Tile(head))) for _ in range(later)]
        wait(products[0], later=later)
        roles.synchronize()
        tiles.store(tail, tiles.zeros())
        results += [x.sum(1) for x in wgmma.finish(*products)]
        plgpu.commit_smem()
    return results


@case(
    "progress.take_ticket+progress.wait+progress.publish",
    blocks=4,
    x=exact(4, 64, 64),
    counters=zeros(5, dtype=np.int32),
    out=zeros(64, 64, dtype=BF16),
    s=tiles.shared(dtype=BF16),
    ticket=plgpu.SMEM((1,), jnp.int32),
    ready=READY,
)
def _(r):
    """The first block is late, and overwrites what the others would add if they did not wait."""
    progress.take_ticket(r.counters, jnp.int32(4), 4, r.ticket)
    plgpu.commit_smem()
    ticket = r.ticket[0]
    pl.loop(0, jnp.where(ticket == 0, 8, 1))(lambda _: fill(r.ready, (r.x.at[ticket], r.s)))
    pl.when(ticket > 0)(lambda: progress.wait(r.counters, ticket - 1, ticket))
    lax.cond(ticket > 0, lambda: tiles.add_rows(r.s, r.out, jnp.int32(0)), lambda: plgpu.copy_smem_to_gmem(r.s, r.out))
    plgpu.wait_smem_to_gmem(0)
    progress.publish(r.counters, ticket, ticket + 1)


@case("wgmma.carry", x=exact(3, 64, 64), s=tiles.shared(3, dtype=BF16), ready=READY)
def _(r):
    fill(r.ready, (r.x, r.s))
    step = lambda n, sums: wgmma.carry(wgmma.start((Tile(r.s.at[n]), Tile(r.s.at[0])), onto=sums))[0]
    return wgmma.finish(lax.fori_loop(0, 3, step, wgmma.Pending(tiles.zeros())))


@case("tiles.store_steps", words=exact(4, 128, 8).view(np.uint32), s=tiles.shared(1, dtype=BF16))
def _(r):
    tiles.store_steps(r.s.at[0], [(held(r.words.at[n]), held(r.words.at[n + 1])) for n in (0, 2)])
    plgpu.commit_smem()
    return [tiles.load(r.s.at[0])]
