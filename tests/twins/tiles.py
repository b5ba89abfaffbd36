"""Twins of the primitives on tiles in registers and in shared memory."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import masks
from jaxkern._gpu.sm90 import strips, tiles
from tests.twins.memory import atomic_add


def _load(ref, *, transposed=False):
    return ref[...].T if transposed else ref[...]


def _store(ref, x, *, transposed=False):
    ref[...] = (x.T if transposed else x).astype(ref.dtype)


def _store_steps(ref, steps):
    rows = lambda words: lax.bitcast_convert_type(words, ref.dtype).reshape(4, 8, 32)
    ref[...] = jnp.concatenate([jnp.concatenate(list(map(rows, step)), 1) for step in steps], 2).reshape(tiles.SHAPE)


def _copy_rows(ref, target, row, count):
    @pl.loop(0, count)
    def _(n):
        target[row + n] = ref[n]


def _add_rows(ref, target, row):
    length = target.shape[0]
    for count in {min(length, tiles.SIZE), length % tiles.SIZE} - {0}:

        @pl.when(jnp.minimum(length - row, tiles.SIZE) == count)
        def _(count=count):
            atomic_add(target, pl.ds(row, count), ref[:count])

    plgpu.commit_smem()  # TMA would have read the tile, and needed no fence.


def _store_column_sums(ref, x):
    ref[...] = x.reshape(4, 16, -1).sum(1)


def _select(relation, offset, x, otherwise):
    i, j = jnp.indices(x.shape)
    return jnp.where(getattr(lax, relation)(i - j, jnp.int32(offset)), x, otherwise)


def _block(ref, row, column):
    return ref.at[pl.ds(16 * row, 16), pl.ds(16 * column, 16)]


def _times_block(a, ref, row, column, onto=None):
    return jnp.dot(a, _block(ref, row, column)[...], preferred_element_type=jnp.float32) + (0 if onto is None else onto)


def _blockwise_product(a, b):
    return jnp.matmul(a.reshape(4, 16, 16), b.reshape(4, 16, 16), preferred_element_type=jnp.float32).reshape(a.shape)


def _load_diagonal(ref):
    tile = ref[...]
    return jnp.concatenate([tile[n : n + 16, n : n + 16] for n in range(0, 64, 16)])


def _store_diagonal(ref, x):
    for n in range(4):
        _block(ref, n, n)[...] = x[16 * n : 16 * n + 16]


def _keep_squares(x, level, *, off_diagonal):
    i, j = jnp.indices(x.shape)
    return jnp.where((i % 16 ^ j) >> level == off_diagonal, x, 0)


TWINS = {
    tiles: {
        "load": _load,
        "store": _store,
        "store_steps": _store_steps,
        "widen": lambda x: x.astype(jnp.float32),
        "row_dots": lambda a, b: (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(1),
        "add_rows": _add_rows,
        "copy_rows": _copy_rows,
        "store_column_sums": _store_column_sums,
    },
    masks: {"select": _select},
    strips: {
        "times_block": _times_block,
        "blockwise_product": _blockwise_product,
        "load_diagonal": _load_diagonal,
        "store_diagonal": _store_diagonal,
        "keep_squares": _keep_squares,
    },
}
