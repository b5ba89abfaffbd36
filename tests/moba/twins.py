"""Interpreted twins of the helpers that move scattered rows and search tiles."""

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks import GPURaceDetectionState

from jaxkern._hopper import ranks, scattered

ATOMIC = "atomic_addition"


def fetch(ref, rows, target):
    target[...] = ref[rows]


def store(ref, rows, values):
    ref[rows] = values.astype(ref.dtype)


def add(ref, index, values):
    """Right only while one simulated thread at a time touches these elements: blocks run one after another."""
    with jax.named_scope(ATOMIC):
        ref[index] += values


def _unless_atomic(check):
    def checked(self, *args, source_info=None):
        if source_info is None or ATOMIC not in str(source_info.name_stack):
            check(self, *args, source_info=source_info)

    return checked


def strike_first(values, targets):
    columns = jnp.arange(values.shape[1], dtype=jnp.int32)
    first = jnp.where(values == targets[:, None], columns[None], len(columns)).min(1)
    return jnp.where(columns[None] == first[:, None], -jnp.inf, values), first


TWINS = {
    scattered: {
        "fetch": fetch,
        "fetch_values": fetch,
        "_instruction": lambda text: None,
        "store": store,
        "add": add,
        "add_tile": lambda tile, target: add(target, ..., tile[...]),
    },
    ranks: {"strike_first": strike_first, "any_in_warp": jnp.any},
    GPURaceDetectionState: {
        name: _unless_atomic(getattr(GPURaceDetectionState, name)) for name in ("check_read", "check_write")
    },
}
