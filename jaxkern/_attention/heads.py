"""The head sizes of the Mosaic kernels. Any other is padded with zeros to the next one, which changes no product."""

import jax
import jax.numpy as jnp

from jaxkern._common.dispatch import Choice

SIZES = 64, 128, 256
UNEQUAL = 192, 128  # Of keys and of values. Only the dense forward kernel has it.


def obstacle(dim: int) -> str | None:
    return f"the head size is {dim}, and the kernels take up to {SIZES[-1]}" if dim > SIZES[-1] else None


def fitted(choice: Choice, dim: int, v_dim: int, *, backward: bool = False) -> tuple[int, int]:
    """The sizes at which the chosen form runs keys and values."""
    if choice.implementation != "mosaic":
        return dim, v_dim
    if not backward and v_dim <= UNEQUAL[1] < dim <= UNEQUAL[0]:
        return UNEQUAL
    size = next(size for size in SIZES if size >= max(dim, v_dim))
    return size, size


def padding(choice: Choice, dim: int, v_dim: int) -> str | None:
    """A sentence on what is padded, if anything is."""
    forward, backward = (fitted(choice, dim, v_dim, backward=backward) for backward in (False, True))
    if backward == (dim, v_dim):
        return None
    name = lambda dim, v_dim: str(dim) if dim == v_dim else f"{dim} with values of {v_dim}"
    later = "" if forward == backward else f", and at {name(*backward)} in the backward pass"
    return f"the head size is {name(dim, v_dim)}, and the kernels run at {name(*forward)}{later}"


def pad(x: jax.Array, dim: int) -> jax.Array:
    return x if x.shape[-1] == dim else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, dim - x.shape[-1])])
