"""Twins of the primitives that move data and keep it in order."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import cp_async, lanes, ptx, roles, rows, smem
from jaxkern._gpu.sm90 import progress, windows
from tests.twins import lanes as lane_twins
from tests.twins.callbacks import ATOMIC


def gather(ref, index):
    return ref[index]


def scatter(ref, index, values, *, add=False):
    if add:
        atomic_add(ref, index, values)
    else:
        ref[index] = values


def atomic_add(ref, index, values):
    """Right only while one simulated thread at a time touches these elements: blocks run one after another."""
    with jax.named_scope(ATOMIC):
        ref[index] += values


def fetch(ref, rows, target):
    x = ref[rows]
    if x.shape != target.shape:  # What lies past the next multiple of 64 columns is not written.
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % 64)))
        x = jnp.pad(x, ((0, 0), (0, target.shape[1] - x.shape[1])), constant_values=jnp.nan)
    target[...] = x


def store(ref, rows, values):
    ref[rows] = values[:, : ref.shape[1]].astype(ref.dtype)


def share(x, scratch):
    def read(thread, first, count):
        got = x[thread[:, None], (first + 0 * thread)[:, None] + jnp.arange(count)[None]]
        return got if count > 1 else got[:, 0]

    return read


def copy(ref, index, scratch, place, nbytes, where, *, fill=False, l1=False):
    """Lands at once, so that a stage that is filled too early gives wrong values."""

    def land(old, words, target, where):
        new, on = old.copy(), where | fill
        new[(target[on, None] + place[1]) // 4 + np.arange(nbytes // 4)] = words.reshape(len(on), -1)[on]
        assert not np.any((target[on] + place[1]) % nbytes), "misaligned"
        return new

    words = lane_twins.load(ref, index, nbytes, where)
    scratch[...] = lane_twins.on_host(land, scratch.shape, scratch.dtype, scratch[...], words, place[0], where)


def load_shared(scratch, place, nbytes, where=None):
    as_bytes = lax.bitcast_convert_type(scratch[...], jnp.uint8).reshape(1, -1)
    return lane_twins.load(as_bytes, (0 * place[0], *place), nbytes, where)


def load_word_matrices(ref):
    words = ref[...].reshape(*ref.shape[:3], 4, 4).swapaxes(3, 4)
    return [words[:, n].reshape(128, 4) for n in range(ref.shape[1])]


def take_ticket(counters, index, blocks, ticket):
    with jax.named_scope(ATOMIC):
        number = counters[index]
        counters[index] = (number + 1) % blocks
    ticket[0] = number


@jax.named_scope(ATOMIC)
def publish(counters, index, count):
    counters[index] = count


def wait_for(counters, index, count):
    """Blocks are interpreted in order, so this never waits. It hangs, as a GPU would, if the count never comes."""
    read = jax.named_scope(ATOMIC)(lambda _: counters[index])
    lax.while_loop(lambda seen: seen < count, read, jnp.int32(0))


def visit_window(matrix, window, row, column, enabled, visit, otherwise):
    """Calls `visit` on the part of the window inside the matrix. Its shape is one of a few static ones."""
    result = otherwise
    sizes = [{min(size, extent), extent % size} - {0} for size, extent in zip(window.shape, matrix.shape, strict=True)]
    for height in sizes[0]:
        for columns in sizes[1]:
            fits = jnp.minimum(matrix.shape[0] - row, window.shape[0]) == height
            fits &= jnp.minimum(matrix.shape[1] - column, window.shape[1]) == columns
            part = matrix.at[pl.ds(jnp.int32(row), height), pl.ds(jnp.int32(column), columns)]
            result = lax.cond(fits & enabled, lambda _, part=part: visit(part), lambda x: x, result)
    return result


def load_window(matrix, window, row, column, enabled=True):
    zeros = jnp.zeros(window.shape, jnp.float32)
    pad = lambda part: lax.dynamic_update_slice(zeros, part[...], (0, 0))
    x = visit_window(matrix, window, row, column, enabled, pad, zeros)
    return x.T if window.transposed else x


def store_window(matrix, window, row, column, x, enabled=True):
    def write(part):
        part[...] = (x.T if window.transposed else x)[: part.shape[0], : part.shape[1]].astype(part.dtype)

    visit_window(matrix, window, row, column, enabled, write, None)


def store_row(target, window, x):
    target[...] = x.astype(target.dtype)


TWINS = {
    ptx: {"statement": lambda text: None},  # Those only put things in order, and twins act at once.
    cp_async: {"copy": copy},
    progress: {"take_ticket": take_ticket, "publish": publish, "wait": wait_for},
    roles: {
        "share_among_warps": lambda count, copy: [copy(i) for i in range(count)],  # Threads for warps are slow.
        "synchronize": lambda: None,  # The interpreter runs a warpgroup as one thread.
    },
    rows: {"gather": gather, "scatter": scatter, "fetch": fetch, "store": store},
    smem: {
        "address": lambda scratch: jnp.zeros(lanes.THREADS, jnp.int32),
        "load": load_shared,
        "share": share,
        "load_word_matrices": load_word_matrices,
    },
    windows: {"prefetch": lambda matrix: None, "load": load_window, "store": store_window, "store_row": store_row},
}
