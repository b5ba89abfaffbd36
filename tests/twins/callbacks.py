"""Teaches the interpreter the accesses that twins need: scatters, vectors of rows, and atomics."""

import contextlib
import threading
from unittest import mock

import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.state import indexing
from jax.experimental import pallas as pl

ATOMIC = "atomic_access"  # The race detector ignores what happens under this scope.
# The interpreter has no scatter. A twin writes the whole ref under this scope, with a marker in the elements that it
# means to leave alone, and `install` turns the marker into a mask.
SCATTER = "lane_scatter"
UNTOUCHED = {2: np.uint16(0x7FA5), 4: np.uint32(0x7FA5A5A5)}


def _under(scope, source_info):
    return source_info is not None and scope in str(source_info.name_stack)


def _unless_under(check, *scopes):
    def checked(self, *args, source_info=None, **rest):
        if not any(_under(scope, source_info) for scope in scopes):
            check(self, *args, source_info=source_info, **rest)

    return checked


def _masked(swap):
    lock = threading.Lock()

    def masked_swap(token, location, thread, key, transforms, value, mask, **rest):
        if not _under(SCATTER, rest["source_info"]) or value.dtype.itemsize == 1:
            return swap(token, location, thread, key, transforms, value, mask, **rest)
        marker = UNTOUCHED[value.dtype.itemsize]
        written = np.asarray(value).view(marker.dtype) != marker
        with lock:  # The interpreter's own mask fails on an axis of size 1.
            token, old = swap(token, location, thread, key, transforms, value, None, **rest)
            token, _ = swap(token, location, thread, key, transforms, np.where(written, value, old), None, **rest)
        before = old[written].astype(np.float32)  # Outputs start as NaN, or as the 0 and −inf of rows left alone.
        fresh = before == 2**31 if old.dtype == np.int32 else np.isnan(before) | (before == 0) | (before == -np.inf)
        assert fresh.all(), "an element was written twice"
        return token, old

    return masked_swap


def _runs(transforms):
    """For an access by a vector of rows: each run of consecutive rows that are not negative, as a plain access."""
    *rest, last = transforms
    index, *others = last.indices
    index = np.asarray(index)
    for run in np.split(np.arange(len(index)), np.flatnonzero((np.diff(index) != 1) | (index[:-1] < 0)) + 1):
        if index[run[0]] >= 0:
            yield run, (*rest, indexing.NDIndexer((pl.ds(int(index[run[0]]), len(run)), *others), last.shape, ()))


def _by_rows(access, writes=False):
    """Teaches one of the interpreter's callbacks to take a vector of rows: a callback for each row is too slow."""

    def callback(token, location, thread, key, transforms, *args, **kwargs):
        if not transforms or not getattr(transforms[-1], "int_indexer_shape", ()):
            return access(token, location, thread, key, transforms, *args, **kwargs)
        buffer = gpu_callbacks._get_shared_memory().mem[gpu_callbacks.HostAllocationKey.from_array(key)]
        result = np.zeros(transforms[-1].get_indexer_shape(), buffer.dtype)
        for run, plain in _runs(transforms):
            values = [np.asarray(args[0])[run], *args[1:]] if writes else args
            result[run] = access(token, location, thread, key, plain, *values, **kwargs)[1]
        return token, result

    return callback


@contextlib.contextmanager
def install():
    races = gpu_callbacks.GPURaceDetectionState
    swap = _masked(_by_rows(gpu_callbacks._swap, writes=True))
    with (
        mock.patch.multiple(gpu_callbacks, _get=_by_rows(gpu_callbacks._get), _swap=swap),
        mock.patch.object(races, "check_read", _unless_under(races.check_read, ATOMIC)),
        mock.patch.object(races, "check_write", _unless_under(races.check_write, ATOMIC, SCATTER)),
    ):
        yield
