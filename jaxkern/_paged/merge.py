"""Merges attention over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._common import checks, promotion
from jaxkern._common.floats import wide_dtype


@promotion.standard
def merge_attention(
    outs: Sequence[ArrayLike] | ArrayLike, lses: Sequence[ArrayLike] | ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """The attention over all the keys of several partial results. Differentiable.

    A part whose LSE is −inf counts for nothing, whatever its output holds. An LSE includes the sink, so pass `sinks`
    to one part only.

    Args:
        outs: the parts' outputs `[..., D]`, as a sequence or stacked on a first axis.
        lses: their LSEs `[...]`, likewise.

    Returns:
        `(out, lse)`. `out` has the first part's dtype.

    Examples:
        One key with the value 2, and three with a mean of 6, all of score 0:

        >>> out, lse = jaxkern.merge_attention(jnp.array([[2.0], [6.0]]), jnp.log(jnp.array([1.0, 3.0])))
        >>> print(f"{out[0]:.2f} {jnp.exp(lse):.2f}")
        5.00 4.00
    """
    shapes = checks.Shapes()
    logits = [shapes.floats(f"lses[{i}]", x, "*rows") for i, x in enumerate(_parts("lses", lses))]
    values = [shapes.floats(f"outs[{i}]", x, "*rows D") for i, x in enumerate(_parts("outs", outs))]
    if len(values) != len(logits):
        raise ValueError(f"lses has {len(logits)} parts; it should have {len(values)}, as outs has")
    return _merge(values, logits)


def _parts(name: str, parts: Any) -> list[Any]:
    if not isinstance(parts, list | tuple) and not getattr(parts, "ndim", 0):
        raise TypeError(f"{name} is {type(parts).__name__}; it should be a sequence of arrays, or an array of parts")
    if not len(parts):
        raise ValueError(f"{name} is empty; it should have at least one part")
    return list(parts)


@jax.jit
def _merge(outs: list[jax.Array], lses: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    wide = wide_dtype(outs[0].dtype)
    logits = jnp.stack(lses).astype(wide)
    peak = lax.stop_gradient(logits.max(axis=0))
    empty = peak == -jnp.inf
    weights = jnp.exp(logits - jnp.where(empty, 0, peak))
    total = jnp.where(empty, 1, weights.sum(axis=0))
    out = sum(
        (weight / total)[..., None] * jnp.where((logit == -jnp.inf)[..., None], 0, part.astype(wide))
        for weight, logit, part in zip(weights, logits, outs, strict=True)
    )
    out = jnp.where(empty[..., None], 0, out)
    return out.astype(outs[0].dtype), jnp.where(empty, -jnp.inf, peak + jnp.log(total))
