"""Splits, reorders and stacks matrices, packed or dense, without decoding them."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._weights.formats.layout import TILE
from jaxkern._weights.weight import QuantizedWeight, Weight


def pick(weight: Weight, rows: np.ndarray) -> Weight:
    """These rows of `[..., N, K]`. Whole tiles of a quantised weight stay packed; other rows are decoded exactly."""
    rows = rows.ravel()
    if np.array_equal(rows, np.arange(weight.shape[-2])):
        return weight
    if not isinstance(weight, QuantizedWeight):
        return weight[..., rows, :]
    tiles = rows[::TILE] // TILE
    if not np.array_equal(rows, (tiles[:, None] * TILE + np.arange(TILE)).ravel()):
        return weight.take(rows)
    index = (*[slice(None)] * (weight.ndim - 2), tiles)
    return dataclasses.replace(jax.tree.map(lambda x: x[index], weight), fill=(0, weight.fill[1]))


def stack(weights: Mapping[str, Weight]) -> Weight:
    """Named matrices of one shape, along a new first axis. They have to be stored alike."""
    form = lambda weight: (jax.tree.structure(weight), [x.shape for x in jax.tree.leaves(weight)])
    kind = lambda weight: weight.codec if isinstance(weight, QuantizedWeight) else "dense"
    (first, model), *others = weights.items()
    for name, weight in others:
        if form(weight) != form(model):
            raise ValueError(
                f"{name} ({kind(weight)}) is not stored like {first} ({kind(model)}), so they cannot stack"
            )
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights.values())
