"""Runs Triton kernels on the CPU, by Triton's own interpreter, on a memory that checks every access.

It fails a kernel that reaches outside an array, writes an input, or touches an element that another program writes.
An output starts as NaN, or as a large integer. The fill-ins reach into Triton's private names, so they live here.
"""

import contextlib
import dataclasses
import functools
import threading
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from jaxkern._common import device
from jaxkern._triton import launch

A100 = device.Device("gpu", "interpreted A100", sms=108, capability=80)
_TYPES = {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32, "int32": tl.int32}
_SPACING = 48  # Array `n` lies at the address `(2n + 1) << 48`.
_NOBODY, _SEVERAL = -1, -2
_lock = threading.Lock()  # The interpreter is global, and XLA runs callbacks side by side.
_faults, _races = [], []


def _values(handle):
    """The interpreter holds bfloat16 as uint16."""
    return handle.data.view(jnp.bfloat16) if handle.dtype.scalar == tl.bfloat16 else handle.data


def _handle(values, dtype):
    if dtype == tl.bfloat16:
        return interpreter.TensorHandle(values.astype(jnp.bfloat16).view(np.uint16), dtype)
    return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)


def _in_bfloat16(x):
    """Three terms that add up to a float32."""
    terms = []
    for _ in range(3):
        terms.append(x.astype(jnp.bfloat16).astype("f4"))
        x = x - terms[-1]
    return terms


class _Array:
    def __init__(self, name, values, writable):
        self.name, self.values, self.writable = name, values, writable
        self.flat = values.reshape(-1).view(np.uint16) if values.dtype == jnp.bfloat16 else values.reshape(-1)
        self.users = {kind: np.full(values.size * writable, _NOBODY, np.int32) for kind in ("read", "write", "add")}

    def touch(self, kind, index, program):
        assert not index.size or 0 <= index.min() <= index.max() < self.flat.size, f"a {kind} outside {self.name}"
        assert self.writable or kind == "read", f"a {kind} to the input {self.name}"
        for other, users in self.users.items() if self.writable else ():
            earlier = users[index]
            others = (earlier != _NOBODY) & (earlier != program)
            if (other != kind or kind == "write") and others.any():
                _races.append(f"one program's {kind} of {self.name} meets another's {other}")
            if other == kind:
                users[index] = np.where(others, _SEVERAL, program)


class _Builder:
    """What replaces the methods of the interpreter's builder."""

    def __init__(self, arrays):
        self.arrays, self.program = arrays, 0

    def _access(self, kind, pointers, mask):
        mask = np.broadcast_to(mask.data, pointers.data.shape)
        addresses = pointers.data[mask].astype(np.int64)
        number = int(pointers.data.flat[0]) >> (_SPACING + 1)
        array = self.arrays[number]
        index = (addresses - ((2 * number + 1) << _SPACING)) // array.flat.itemsize
        array.touch(kind, index, self.program)
        if pointers.get_element_ty() == tl.float32 and array.flat.itemsize == 2:  # Through a cast pointer.
            assert not (index % 2).any(), f"a misaligned {kind} of {array.name}"
            array.touch(kind, index + 1, self.program)
            return array.flat.view(np.float32), index // 2, mask
        return array.flat, index, mask

    def create_masked_load(self, pointers, mask, other, *_):
        flat, index, mask = self._access("read", pointers, mask)
        assert other is not None or mask.all(), "a masked load has no `other`"
        values = np.zeros(mask.shape, flat.dtype) if other is None else np.array(other.data, flat.dtype)
        values[mask] = flat[index]
        return interpreter.TensorHandle(values, pointers.get_element_ty())

    def create_masked_store(self, pointers, values, mask, *_):
        flat, index, mask = self._access("write", pointers, mask)
        flat[index] = values.data[mask]

    def create_atomic_rmw(self, operation, pointers, values, mask, *_):
        assert operation.name == "FADD"
        flat, index, mask = self._access("add", pointers, mask)
        np.add.at(flat, index, values.data[mask])
        return values

    def cast_impl(self, source, dtype):
        return _handle(_values(source), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding):
        return self.cast_impl(source, dtype)

    def create_dot(self, a, b, onto, precision, *_):
        if a.dtype.primitive_bitwidth == 16:
            return _handle(_values(a).astype("f4") @ _values(b).astype("f4") + onto.data, tl.float32)
        assert precision.name == "BF16x6", "a GPU would round float32 operands"
        a, b = _in_bfloat16(a.data), _in_bfloat16(b.data)
        products = (a[n] @ b[order - n] for order in (2, 1, 0) for n in range(order + 1))
        return _handle(sum(products) + onto.data, tl.float32)

    def get_bf16(self, value):
        return _handle(np.array([value]), tl.bfloat16)

    def create_fadd(self, a, b):
        return _handle(_values(a) + _values(b), a.dtype.scalar)

    def create_fsub(self, a, b):
        return _handle(_values(a) - _values(b), a.dtype.scalar)

    def create_fmul(self, a, b):
        return _handle(_values(a) * _values(b), a.dtype.scalar)


@functools.cache
def _rewritten(f):
    return interpreter.InterpretedFunction(f).rewrite()


@contextlib.contextmanager
def _language(builder):
    """Inside, `tl` computes with NumPy, and a `triton.jit` function can be called."""
    real = interpreter.interpreter_builder
    methods = {name: getattr(builder, name) for name in vars(_Builder) if not name.startswith("_")}
    options = dataclasses.replace(
        real.options, sanitize_overflow=False, allowed_dot_input_precisions=("tf32", "bf16x6")
    )
    scope = interpreter._patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))
    try:
        with (
            mock.patch.multiple(real, create=True, options=options, **methods),
            mock.patch.object(triton.JITFunction, "__call__", lambda f, *args, **more: _rewritten(f.fn)(*args, **more)),
            mock.patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item()),
            np.errstate(all="ignore"),
        ):
            yield real
    finally:
        scope.restore()


def _run(kernel, programs, c, inputs, outputs):
    arrays = [_Array(name, np.asarray(x), False) for name, x in inputs.items()]
    arrays += [_Array(name, np.array(x), True) for name, x in outputs.items()]
    builder, pointers = _Builder(arrays), dict.fromkeys(kernel.arg_names[:-1])
    for number, array in enumerate(arrays):
        dtype = tl.pointer_type(_TYPES[array.values.dtype.name])
        address = np.array([(2 * number + 1) << _SPACING], np.uint64)
        pointers[array.name] = tl.tensor(interpreter.TensorHandle(address, dtype), dtype)
    with _lock, _language(builder) as real:
        real.set_grid_dim(programs, 1, 1)
        try:
            for builder.program in range(programs):
                real.set_grid_idx(builder.program, 0, 0)
                kernel(**{name: pointers[name] for name in kernel.arg_names[:-1]}, c=c)
        except Exception:  # Raised inside XLA, it would fail the tests after this one.
            _faults.append(traceback.format_exc())
    return {array.name: array.values for array in arrays if array.writable}


def _call(kernel, programs, inputs, outputs, warps, stages, c):
    def start(x):
        poison = jnp.nan if jnp.issubdtype(x.dtype, jnp.floating) else 2**30
        return jnp.full(x.shape, poison, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else x

    inputs = {name: x for name, x in inputs.items() if x is not None}
    outputs = {name: start(x) for name, x in outputs.items() if x is not None}
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
    return jax.pure_callback(functools.partial(_run, kernel, programs, c), types, inputs, outputs)


@contextlib.contextmanager
def interpret(*, races=False):
    """Inside, dispatch sees an A100. Its name is part of every choice, so no real compilation reuses these traces."""
    _faults.clear()
    _races.clear()
    with mock.patch.object(device, "current", lambda: A100), mock.patch.object(launch, "_call", _call):
        yield
    assert not _faults, _faults[0]
    assert races or not _races, _races[0]
