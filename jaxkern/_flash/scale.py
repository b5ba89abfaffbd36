"""The `scale=` argument of the attention functions. It is never rounded into a 16-bit `q`.

    scale = checked_scale(q, scale)     # a Python float, or a traced scalar
    q, size = split_scale(q, scale)     # for the kernels, outside their `custom_vjp`

An XLA form multiplies its float32 logits by `scale`, and is done. A kernel folds the scale into its exponent, after
it has masked the scores and taken their maximum, so it needs a positive one. `split_scale` moves the sign into `q`,
which is exact. The scale's whole gradient flows through that `q`, so a kernel treats `size` as a constant:

- A Python float is compiled in.
- An array is one more input, with no gradient. Broadcast it to the batch and give it the pattern `"B"`, so that `vmap`
  folds it like any other. A Mosaic kernel builds `Logits(read_scale(size, refs.scale, row), cap)`, with the input
  `scale_input(size)`. A Triton kernel loads it, and hands it to `_triton.softmax` where it would hand a constant.

The delta rule's kernels read a traced scale in the same way, but need no `split_scale`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._common import checks, promotion
from jaxkern._common.floats import wide_dtype, widened

type Scale = float | jax.Array

# A smaller size could be flushed to zero, and 0 · −inf is NaN. Such a scale goes into `q` whole.
_SMALLEST = 2.0**-100


def checked_scale(q: jax.Array, scale: Any) -> Scale:
    """A traced scale comes back in the dtype of the logits."""
    if scale is None:
        return q.shape[-1] ** -0.5
    if isinstance(scale, jax.core.Tracer):
        return checks.Shapes().floats("scale", scale * 1.0, "").astype(wide_dtype(q.dtype))
    return checks.number("scale", scale)


def split_scale(q: jax.Array, scale: Scale) -> tuple[jax.Array, Scale]:
    """`q` times 1, −1 or 0, and a positive size, whose product is `q · scale`."""
    if isinstance(scale, float):
        size = abs(scale) if abs(scale) >= _SMALLEST else 1.0
        return (q if size == scale else _scaled(q, scale / size)), size
    traced = lax.stop_gradient(jnp.where(abs(scale) >= _SMALLEST, abs(scale), 1))
    return _scaled(q, scale / traced), traced


def scale_input(scale: Scale) -> jax.Array | None:
    """What a kernel's launch takes for it."""
    return None if isinstance(scale, float) else scale


def read_scale(scale: Scale, ref: Any, row: jax.Array | int = 0) -> Scale:
    """In a Mosaic kernel: the scale of a batch row, where `ref` holds `scale_input(scale)`."""
    return scale if ref is None else ref[row]


@jax.custom_jvp
@promotion.standard
def _scaled(q: jax.Array, scale: Any) -> jax.Array:
    return (widened(q) * scale).astype(q.dtype)


@_scaled.defjvp
@promotion.standard
def _(primals: tuple, tangents: tuple) -> tuple:
    (q, scale), (dq, d_scale) = primals, tangents
    wide = wide_dtype(q.dtype)
    finite = jnp.where(jnp.isfinite(q), q, 0).astype(wide)  # NaN in padding rows must not reach the scale's gradient.
    return _scaled(q, scale), (dq.astype(wide) * scale + finite * d_scale).astype(q.dtype)
