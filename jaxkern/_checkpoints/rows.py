"""Splits and stacks the matrices that a loader may meet: dense, packed, or under an adapter."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._weights import weight as packed
from jaxkern._weights.lora import AnyWeight, LoraWeight
from jaxkern._weights.weight import QuantizedWeight


def pick(weight: AnyWeight, rows: np.ndarray) -> AnyWeight:
    """These rows of `[..., N, K]`. Whole tiles of a quantised weight stay packed; other rows are decoded exactly."""
    if isinstance(weight, LoraWeight):
        return LoraWeight(packed.select_rows(weight.base, rows), weight.a, weight.b[..., rows.ravel(), :])
    return packed.select_rows(weight, rows)


def stack(weights: Mapping[str, Any]) -> AnyWeight:
    """Named matrices of one shape, along a new first axis. They have to be stored alike."""
    (first, model), *others = weights.items()
    for name, weight in others:
        if _form(weight) != _form(model):
            raise ValueError(f"{name} ({_form(weight)}) is not stored like {first} ({_form(model)}); they cannot stack")
    if isinstance(model, QuantizedWeight):
        return packed.stack(list(weights.values()))
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights.values())


def _form(weight: AnyWeight) -> str:
    if isinstance(weight, LoraWeight):
        return f"{_form(weight.base)} under an adapter of rank {weight.b.shape[-1]}"
    return f"{weight.codec} in {len(weight.arrays)} arrays" if isinstance(weight, QuantizedWeight) else "dense"
