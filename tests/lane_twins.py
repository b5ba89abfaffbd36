"""Interpreted twins of `jaxkern._hopper.lanes`: what each PTX instruction does, in `jax.numpy`."""

import contextlib
import math
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

from jaxkern._hopper import lanes

THREADS = 128
F32, U32 = jnp.float32, jnp.uint32

# The interpreter has no scatter. `store` writes the whole ref under this scope, with a marker in the
# elements that it means to leave alone, and `install` turns the marker into a mask.
_SCATTER = "lane_scatter"
_UNTOUCHED = {2: np.uint16(0x7FA5), 4: np.uint32(0x7FA5A5A5)}


@contextlib.contextmanager
def install():
    swap, check_write = gpu_callbacks._swap, gpu_callbacks.GPURaceDetectionState.check_write
    lock = threading.Lock()
    is_scatter = lambda source_info: source_info is not None and _SCATTER in str(source_info.name_stack)

    def masked_swap(token, location, thread, key, transforms, value, mask, **rest):
        if not is_scatter(rest["source_info"]) or value.dtype.itemsize == 1:
            return swap(token, location, thread, key, transforms, value, mask, **rest)
        marker = _UNTOUCHED[value.dtype.itemsize]
        written = np.asarray(value).view(marker.dtype) != marker
        with lock:  # The interpreter's own mask fails on an axis of size 1.
            token, old = swap(token, location, thread, key, transforms, value, None, **rest)
            token, _ = swap(token, location, thread, key, transforms, np.where(written, value, old), None, **rest)
        before = old[written].astype(np.float32)  # Outputs start as NaN, or as the 0 and −inf of rows left alone.
        assert (np.isnan(before) | (before == 0) | (before == -np.inf)).all(), "an element was written twice"
        return token, old

    def check_other_writes(self, *args, source_info=None, **rest):
        if not is_scatter(source_info):
            check_write(self, *args, source_info=source_info, **rest)

    twins = {name: globals()[name] for name in _TWINS}
    with (
        mock.patch.multiple(lanes, **twins),
        mock.patch.object(gpu_callbacks, "_swap", masked_swap),
        mock.patch.object(gpu_callbacks.GPURaceDetectionState, "check_write", check_other_writes),
    ):
        yield


def _halves(words, dtype):
    return lax.bitcast_convert_type(words, dtype)


def _words(halves):
    return lax.bitcast_convert_type(halves, U32)


def _broadcast(*args):
    rank = max(a.ndim for a in args)
    return jnp.broadcast_arrays(*(a[:, None] if a.ndim < rank else a for a in args))


def _on_host(f, shape, dtype, *args):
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


def load(ref, index, nbytes, where=None, *, once=False):
    shape = (THREADS, nbytes // 4) if nbytes > 4 else (THREADS,)

    def gather(values, major, minor, where):
        on, offsets = _bytes_touched(values, major, minor, index[2], nbytes, where)
        got = np.zeros((THREADS, max(nbytes, 4)), np.uint8)
        got[on, :nbytes] = values.ravel().view(np.uint8)[offsets]
        return got.view(np.uint32).reshape(shape)

    return _on_host(gather, shape, U32, ref[...], *index[:2], where)


def store(ref, index, words, nbytes, where=None):
    shape, dtype = ref.shape, ref.dtype

    def scatter(words, major, minor, where, old):
        values = np.full(shape, _UNTOUCHED[dtype.itemsize]) if old is None else old.copy()
        on, offsets = _bytes_touched(values, major, minor, index[2], nbytes, where)
        assert np.unique(offsets).size == offsets.size, "two threads write one element"
        values.ravel().view(np.uint8)[offsets] = words.ravel().view(np.uint8).reshape(THREADS, -1)[on, :nbytes]
        return values.view(dtype)

    # Bytes have no value to spare for a marker, so they are read and written back: right for one warpgroup at a time.
    values = _on_host(scatter, shape, dtype, words, *index[:2], where, ref[...] if dtype.itemsize == 1 else None)
    with jax.named_scope(_SCATTER):
        ref[...] = values


def mask_or(words, mask, other):
    words, other = _broadcast(words, other)
    return words & U32(mask) | other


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


def exchange(x, distance):
    return x[jnp.arange(THREADS) ^ distance]


def from_quad(x, member):
    return jnp.repeat(x[member::4], 4, 0)


def from_pair(x, member):
    return jnp.repeat(x[member::2], 2, 0)


def mma(acc, top, bottom, x, dtype):
    def multiply(acc, *operands):
        top, bottom, x = (words.ravel().view(dtype).astype(np.float32).reshape(4, 8, 32) for words in operands)
        return acc + np.einsum("hwgk,wtck->wgthc", [top, bottom], x.reshape(4, 4, 2, 32)).reshape(THREADS, 4)

    return _on_host(multiply, acc.shape, F32, acc, top, bottom, x)


_TWINS = [name for name, f in list(globals().items()) if callable(f) and name in vars(lanes) and name[0] != "_"]
