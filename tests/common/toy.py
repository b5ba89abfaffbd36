"""A small operation with every kind of argument, on which the shared machinery is tested.

`y = tanh(x · w) + bias`, with x, bias [B, H, D] and a shared w [H, D].
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import dispatch, transforms
from jaxkern._common.layout import Layout

D = 128
LAYOUT = Layout({"x": "B h .", "w": "h .", "bias": "B h ."}, ("B h .",), ("B h ...",), ("x", "w", "bias"))


def definition(x, w, bias=None):
    return jnp.tanh(x * w) + (0 if bias is None else bias)


def _tanh_kernel(x, w):
    def body(x_ref, w_ref, y_ref):
        row, head = lax.axis_index("row"), lax.axis_index("head")
        y_ref[row, head] = jnp.tanh(x_ref[row, head] * w_ref[head])

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return plgpu.kernel(body, out_type=out_type, grid=x.shape[:2], grid_names=("row", "head"))(x, w)


def _tanh_stand_in(x, w):
    """The interpreter runs on one device only, so tests on several use this."""
    chunks = lax.map(lambda row: jnp.tanh(row * w), x)  # Wrong unless there is exactly one batch axis.
    return lax.optimization_barrier(chunks)


def _forward(tanh, x, w, bias, *, keep):
    assert x.ndim == 3 and w.ndim == 2
    t = tanh(x, w)
    y = t if bias is None else t + bias
    return (y, t) if keep else (y,)


def _backward(x, w, bias, t, dy):
    inner = dy * (1 - t * t)
    return inner * w, (inner * x).sum(0), dy


def _with_vjp(tanh, x, w, bias=None):
    return transforms.kernel_with_vjp(functools.partial(_forward, tanh), _backward, LAYOUT, x, w, bias, name="toy")[0]


def portable(x, w, bias=None):
    return transforms.portable(functools.partial(_forward, _tanh_stand_in, keep=False), LAYOUT, x, w, bias)[0]


def without_vjp(x, w, bias=None):
    forward = functools.partial(_forward, _tanh_stand_in, keep=False)
    return transforms.kernel(forward, LAYOUT, x, w, bias, name="toy")[0]


real = functools.partial(_with_vjp, _tanh_kernel)
stand_in = functools.partial(_with_vjp, _tanh_stand_in)


def dispatched(x, w, implementation=None, obstacle=None):
    return dispatch.run(dispatch.choose("toy", implementation, obstacle), real, portable, x, w)
