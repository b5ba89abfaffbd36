"""The head sizes of the Mosaic kernels. Any other is filled up with zeros, which change no product."""

import jax
import jax.numpy as jnp

from jaxkern._common.dispatch import Choice

SIZES = 64, 128, 256  # Of the kernels' tiles, and of MoBA's heads.
STEP = 8  # Dense attention takes its multiples.
FORWARD_ONLY = (192, 128), (192, 192)  # Of keys and of values, in the dense forward kernel.


def obstacle(dim: int) -> str | None:
    return f"the head size is {dim}, and the kernels take up to {SIZES[-1]}" if dim > SIZES[-1] else None


def tile_widths(dim: int, v_dim: int, *, backward: bool = False) -> tuple[int, int]:
    """The columns of the kernels' tiles of keys and of values."""
    pairs = [*zip(SIZES, SIZES, strict=True), *(() if backward else FORWARD_ONLY)]
    return min(pair for pair in pairs if pair[0] >= dim and pair[1] >= v_dim)


def fitted(choice: Choice, dim: int, v_dim: int, *, dense: bool) -> tuple[int, int]:
    """The sizes at which the chosen form takes keys and values, for `dense` attention or for MoBA."""
    if choice.implementation != "mosaic":
        return dim, v_dim
    return (dim + -dim % STEP, v_dim + -v_dim % STEP) if dense else tile_widths(dim, v_dim, backward=True)


def padding(choice: Choice, dim: int, v_dim: int, *, dense: bool) -> str | None:
    """A sentence on what is padded, if anything is."""
    if (sizes := fitted(choice, dim, v_dim, dense=dense)) == (dim, v_dim):
        return None
    name = lambda dim, v_dim: str(dim) if dim == v_dim else f"{dim} with values of {v_dim}"
    return f"the head size is {name(dim, v_dim)}, and the kernels run at {name(*sizes)}"


def pad(x: jax.Array, dim: int) -> jax.Array:
    return x if x.shape[-1] == dim else jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, dim - x.shape[-1])])
