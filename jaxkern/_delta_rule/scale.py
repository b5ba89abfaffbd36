"""A traced `scale=`. The forms take it as a constant input, so that they keep the range and accuracy of a static one.

Its gradient flows through a factor on the output, which is 1, or for a scale of 0 is 0.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxkern._common.masking import only
from jaxkern._flash.scale import Scale

_SMALLEST = 2.0**-100  # The factor divides by the constant.


def separate(scale: Scale) -> tuple[Array | None, Array | None]:
    """The forms' input, of shape `[1]`, and the factor for `rescale`. A static scale needs neither."""
    if isinstance(scale, float):
        return None, None
    constant = lax.stop_gradient(jnp.where(abs(scale) >= _SMALLEST, scale, 1))
    return constant[None], scale / constant


def rescale(out: Array, factor: Array | None, live: Array | None = None) -> Array:
    """A cotangent that is not `live` may be NaN, and must not reach the factor's gradient."""
    if factor is None:
        return out
    out = (out * factor).astype(out.dtype)
    return out if live is None else only(live, out)
