"""`mask` and `bias`, which have a value for each query and key. Axes that broadcast keep their size of 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._common import checks


def checked(shapes: checks.Shapes, mask: Any, bias: Any) -> tuple[jax.Array | None, jax.Array | None]:
    """Each as `[B, Hq, Tq, T]`, or without `B` if the whole batch shares it. The mask is boolean."""
    if mask is not None:
        given = checks.Shapes().array("mask", mask, "*any")
        # Flax's masks are floats. One that is meant to be added would be read upside down.
        if given.dtype != bool and not isinstance(given, jax.core.Tracer) and not np.isin(given, (0, 1)).all():
            raise ValueError("mask has values other than 0 and 1; pass one that is added to the logits as bias")
        mask = _with_all_axes(shapes, "mask", jnp.asarray(given).astype(bool))
    return mask, None if bias is None else _with_all_axes(shapes, "bias", checks.Shapes().floats("bias", bias, "*any"))


def _with_all_axes(shapes: checks.Shapes, name: str, x: jax.Array) -> jax.Array:
    full = *shapes.batch(), shapes["Hq"], shapes["Tq"], shapes["T"]
    if x.ndim > len(full) or any(size not in (1, want) for size, want in zip(x.shape[::-1], full[::-1], strict=False)):
        raise ValueError(f"{name} has shape {x.shape}; it should broadcast to [*B, Hq, Tq, T] = {full}")
    x = jnp.expand_dims(x, range(len(full) - x.ndim))
    if all(size == 1 for size in x.shape[:-3]):
        return x.reshape(x.shape[-3:])
    return jnp.broadcast_to(x, full[:-3] + x.shape[-3:])


def pattern(x: jax.Array | None) -> str:
    """For a `Layout`."""
    return "..." if x is None else f"{'B ' * (x.ndim > 3)}{'h' if x.shape[-3] > 1 else '.'} . ."


def window(x: jax.Array, kv_heads: int, query: jax.Array, key: jax.Array) -> jax.Array:
    """The values for the queries `[t]` and each row's keys `[B, s]`, to broadcast to `[B, Hkv, group, t, s]`."""
    x = x if x.ndim == 4 else x[None]
    if x.shape[2] > 1:
        x = jnp.take(x, query, axis=2, mode="clip")
    if x.shape[3] > key.shape[1]:
        x = jnp.take_along_axis(x, key[:, None, None], axis=3, mode="clip")
    heads = (kv_heads, x.shape[1] // kv_heads) if x.shape[1] > 1 else (1, 1)
    return x.reshape(len(x), *heads, *x.shape[2:])
