"""Twins of `lanes` and `warps`: what each PTX instruction does, in `jax.numpy`. Each replaces its namesake."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._gpu import lanes, warps
from tests.twins.callbacks import SCATTER, UNTOUCHED

THREADS = 128
F32, U32 = jnp.float32, jnp.uint32


def _halves(words, dtype):
    return lax.bitcast_convert_type(words, dtype)


def _words(halves):
    return lax.bitcast_convert_type(halves, U32)


def _broadcast(*args):
    rank = max(a.ndim for a in args)
    return jnp.broadcast_arrays(*(a[:, None] if a.ndim < rank else a for a in args))


def on_host(f, shape, dtype, *args):
    """NumPy can raise where the GPU would fault, and it leaves XLA less to compile."""
    call = lambda *args: f(*jax.tree.map(np.asarray, args))
    return jax.pure_callback(call, jax.ShapeDtypeStruct(shape, dtype), *args)


def _bytes_touched(ref, major, minor, constant, nbytes, where):
    """The threads that take part, and the offsets of their bytes."""
    on = np.ones(THREADS, bool) if where is None else where
    major, minor = major[on].astype(np.int64), minor[on].astype(np.int64)
    offset = (minor + constant) * ref.dtype.itemsize
    row = math.prod(ref.shape[1:]) * ref.dtype.itemsize
    end = row if ref.ndim > 1 else ref.nbytes - major * row
    assert np.all((major >= 0) & (major < ref.shape[0]) & (minor >= 0) & (offset + nbytes <= end)), "out of range"
    assert not np.any((major * row + offset) % min(nbytes, 16)), "misaligned"
    return on, (major * row + offset)[:, None] + np.arange(nbytes)


def thread_ids():
    return jnp.arange(THREADS, dtype=jnp.int32)


def columns(x):
    return [x] if x.ndim == 1 else list(x.T)


def stack(xs):
    return xs[0] if len(xs) == 1 else jnp.stack(xs, 1)


def address(refs, which, *, writable=False):
    """Each word holds the index. The twins of the accesses go by a `Picked`'s own."""
    return jnp.full((THREADS, 2), which, U32)


def _on_picked(access, ref, *args):
    return lax.switch(ref.which, [functools.partial(access, own, *args) for own in ref.refs])


def load(ref, index, nbytes, where=None, *, once=False):
    if isinstance(ref, lanes.Picked):
        return _on_picked(load, ref, index, nbytes, where)
    shape = (THREADS, nbytes // 4) if nbytes > 4 else (THREADS,)

    def gather(values, major, minor, where):
        on, offsets = _bytes_touched(values, major, minor, index[2], nbytes, where)
        got = np.zeros((THREADS, max(nbytes, 4)), np.uint8)
        got[on, :nbytes] = values.ravel().view(np.uint8)[offsets]
        return got.view(np.uint32).reshape(shape)

    return on_host(gather, shape, U32, ref[...], *index[:2], where)


def store(ref, index, words, nbytes, where=None):
    if isinstance(ref, lanes.Picked):
        return _on_picked(store, ref, index, words, nbytes, where)
    shape, dtype = ref.shape, ref.dtype

    def scatter(words, major, minor, where, old):
        values = np.full(shape, UNTOUCHED[dtype.itemsize]) if old is None else old.copy()
        on, offsets = _bytes_touched(values, major, minor, index[2], nbytes, where)
        assert np.unique(offsets).size == offsets.size, "two threads write one element"
        values.ravel().view(np.uint8)[offsets] = words.ravel().view(np.uint8).reshape(THREADS, -1)[on, :nbytes]
        return values.view(dtype)

    # Bytes have no value to spare for a marker, so they are read and written back: right for one warpgroup at a time.
    values = on_host(scatter, shape, dtype, words, *index[:2], where, ref[...] if dtype.itemsize == 1 else None)
    with jax.named_scope(SCATTER):
        ref[...] = values


def mask_or(words, mask, other):
    words, other = _broadcast(words, other)
    return words & U32(mask) | other


def blend(words, mask, others):
    return words & np.uint32(mask) | others & ~np.uint32(mask)


def permute(low, high, selector):
    words = [jnp.asarray(np.uint32(x) if isinstance(x, int) else x) for x in (low, high, selector)]
    rank = max(x.ndim for x in words)
    low, high, selector = (x.reshape(*x.shape, *[1] * (rank + 1 - x.ndim)) for x in words)
    nibbles = selector >> 4 * jnp.arange(4, dtype=jnp.uint32)
    picked = jnp.where(nibbles & 4, high, low) >> 8 * (nibbles & 3) & 0xFF
    picked = jnp.where(nibbles & 8, (picked >> 7) * 0xFF, picked)
    return jnp.sum(picked << 8 * jnp.arange(4, dtype=jnp.uint32), axis=-1)


def times(words, factor):
    return (words.T * factor).T


def pack(first, second, dtype):
    return _words(jnp.stack(_broadcast(first, second), -1).astype(dtype))


def widen(words, half, dtype):
    return _halves(words, dtype)[..., half].astype(F32)


def widen_fp8(words, half):
    return _words(_halves(words, jnp.float8_e4m3fn)[..., 2 * half : 2 * half + 2].astype(jnp.float16))


def repeat(words, half):
    return (words >> 16 * half & 0xFFFF) * U32(0x10001)


def subtract(a, b, dtype):
    a, b = (_halves(w, dtype).astype(F32) for w in _broadcast(a, b))
    return _words((a - b).astype(dtype))


def multiply(a, b, dtype, plus=None):
    a, b, *rest = (_halves(w, dtype).astype(F32) for w in _broadcast(a, b, *([] if plus is None else [plus])))
    return _words(sum(rest, a * b).astype(dtype))


def multiply_subnormal(bytes_, b, plus):
    """XLA takes a subnormal for 0."""
    bytes_, b, plus = _broadcast(bytes_, b, plus)
    b, plus = (_halves(w, jnp.bfloat16).astype(F32) for w in (b, plus))
    small = lax.optimization_barrier(_halves(bytes_, jnp.uint16).astype(F32) * 2.0**-120)
    return _words((lax.optimization_barrier(small * b) * 2.0**-13 + plus).astype(jnp.bfloat16))


def fused_multiply_add(a, b, plus):
    a, b, plus = _broadcast(a, b, plus)
    return on_host(lambda a, b, plus: (a.astype(np.float64) * b + plus).astype(np.float32), a.shape, F32, a, b, plus)


def shuffle_xor(x, distance):
    return x[jnp.arange(THREADS) ^ distance]


def from_lane(x, lane, width=32):
    return x[(thread_ids() & -width) + lane]


def any_of(flags, layout=None):
    """The interpreter has one scalar for all four warps."""
    return jnp.any(flags)


def total(x):
    return jnp.sum(x[:32], dtype=jnp.int32)


def least(x):
    return jnp.min(x[:32])


def running_total(x):
    return jnp.cumsum(x.reshape(4, 32), axis=1, dtype=jnp.int32).ravel()


def mma(acc, top, bottom, x, dtype):
    def multiply(acc, *operands):
        top, bottom, x = (words.ravel().view(dtype).astype(np.float32).reshape(4, 8, 32) for words in operands)
        return acc + np.einsum("hwgk,wtck->wgthc", [top, bottom], x.reshape(4, 4, 2, 32)).reshape(THREADS, 4)

    return on_host(multiply, acc.shape, F32, acc, top, bottom, x)


_FUNCTIONS = {name: f for name, f in globals().items() if getattr(f, "__module__", None) == __name__ and name[0] != "_"}
TWINS = {module: {name: f for name, f in _FUNCTIONS.items() if name in vars(module)} for module in (lanes, warps)}
