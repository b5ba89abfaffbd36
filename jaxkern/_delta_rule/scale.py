"""A traced `scale=`. Every form takes a static one, so the call runs at the default and its output is rescaled.

At the default, `K ** -0.5`, a normalised query gives an output no larger than the state. Any other query in float16
first takes the power of two nearest to the ratio, which is exact, so that the output has its final range at once.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxkern._common import checks
from jaxkern._common.masking import only


def separate(q: Array, scale: float | Array | None, normalize_qk: bool) -> tuple[Array, float, Array | None]:
    """`q`, a static scale, and the factor, if any, that `rescale` needs."""
    default = q.shape[-1] ** -0.5
    if not isinstance(scale, jax.core.Tracer):
        return q, default if scale is None else checks.number("scale", scale), None
    checks.Shapes().match("scale", scale.shape, "")
    factor = scale.astype(jnp.promote_types(q.dtype, jnp.float32)) / default
    if q.dtype != jnp.float16 or normalize_qk:
        return q, default, factor
    size = lax.stop_gradient(jnp.abs(jnp.where(factor == 0, 1, factor)))
    power = jnp.ldexp(jnp.float32(1), jnp.log2(size).round().clip(-14, 14).astype(jnp.int32))
    return (q * power).astype(q.dtype), default, factor / power


def rescale(out: Array, factor: Array | None, live: Array | None = None) -> Array:
    """A cotangent that is not `live` may be NaN, and must not reach the factor's gradient."""
    if factor is None:
        return out
    out = (out * factor).astype(out.dtype)
    return out if live is None else only(live, out)
