"""Holds a tree of many arrays in a few, since the host's time to launch a program grows with its arguments."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkern._common import checks, pytrees

_ALIGNMENT = 256  # Of the slices that XLA hands to a kernel without a copy.


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bundle[T]:
    """A pytree whose arrays of equal shape and dtype are stacked. Make one with `Bundle.of`.

    The host spends 2 µs or more on each array of a call, which for a model's weights can be longer than a decode step's
    kernels take. Pass the bundle to the jitted function instead, and `open` it there. It is for weights that are only
    read. To shard them, use the tree itself.

    Examples:
        >>> layers = [{"w": jnp.full((8, 16), i)} for i in range(24)]
        >>> bundle = jaxkern.Bundle.of(layers)
        >>> len(jax.tree.leaves(bundle)), int(jax.jit(lambda bundle: bundle.open()[5]["w"][0, 0])(bundle))
        (1, 5)
    """

    arrays: tuple[Any, ...]
    structure: Any = dataclasses.field(metadata={"static": True})
    # For each leaf, which of `arrays` has it, and its place in that if it is a stack.
    places: tuple[tuple[int, int | None], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: T, *, donate: bool = False) -> Self:
        """Copies the arrays into stacks. Those that are split over devices, or have no like, stay as they are.

        Args:
            tree: any pytree.
            donate: deletes each stack's arrays as soon as it is made, so that memory is needed for only one more stack.
                `tree` cannot be used afterwards.
        """
        leaves, structure = jax.tree.flatten(tree)
        donate, kinds = checks.flag("donate", donate), dict[Any, list[int]]()
        for i, leaf in enumerate(leaves):
            kinds.setdefault(_kind(leaf) or i, []).append(i)
        arrays, places = [], dict[int, tuple[int, int | None]]()
        for n, members in enumerate(kinds.values()):
            if len(members) == 1:
                arrays.append(leaves[members[0]])
                places[members[0]] = n, None
                continue
            arrays.append(_stack([leaves[i] for i in members]))
            places |= {i: (n, place) for place, i in enumerate(members)}
            if donate and not isinstance(arrays[-1], jax.core.Tracer):
                arrays[-1].block_until_ready()
                for i in members:
                    leaves[i].delete()
        return cls(tuple(arrays), structure, tuple(places[i] for i in range(len(leaves))))

    def open(self) -> T:
        """The tree. Under `jax.jit` the kernels read its arrays where they lie; outside, they are copied."""
        take = lambda x, place: x if place is None else jax.lax.index_in_dim(x, place, keepdims=False)
        return self.structure.unflatten([take(self.arrays[n], place) for n, place in self.places])

    def __repr__(self) -> str:
        return f"Bundle({len(self.places)} arrays in {len(self.arrays)})"


_stack = jax.jit(jnp.stack)


def _kind(leaf: Any) -> Any:
    """What a leaf shares with those that it can be stacked with, or None."""
    if not isinstance(leaf, jax.Array) or math.prod(leaf.shape) * leaf.dtype.itemsize % _ALIGNMENT:
        return None
    if isinstance(leaf, jax.core.Tracer):
        return jax.typeof(leaf)
    return (jax.typeof(leaf), leaf.sharding) if leaf.is_fully_replicated else None
