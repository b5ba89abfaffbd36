"""The `scale=` argument of the attention functions."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._common import checks, promotion


def fold_scale(q: jax.Array, scale: Any) -> tuple[jax.Array, float]:
    """`q`, and a static, positive scale, which the kernels fold into their exponent. Any other goes into `q`."""
    if scale is None:
        return q, q.shape[-1] ** -0.5
    if isinstance(scale, jax.core.Tracer):
        return _scaled(q, checks.Shapes().floats("scale", scale * 1.0, "")), 1.0
    scale = checks.number("scale", scale)
    return (q, scale) if scale > 0 else (_scaled(q, scale), 1.0)


@jax.custom_jvp
@promotion.standard
def _scaled(q: jax.Array, scale: Any) -> jax.Array:
    return (q.astype(jnp.promote_types(q.dtype, jnp.float32)) * scale).astype(q.dtype)


@_scaled.defjvp
@promotion.standard
def _(primals: tuple, tangents: tuple) -> tuple:
    (q, scale), (dq, d_scale) = primals, tangents
    wide = jnp.promote_types(q.dtype, jnp.float32)
    finite = jnp.where(jnp.isfinite(q), q, 0).astype(wide)  # NaN in padding rows must not reach the scale's gradient.
    return _scaled(q, scale), (dq.astype(wide) * scale + finite * d_scale).astype(q.dtype)
