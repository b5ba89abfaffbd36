"""`y[t] = Σ_j weights[t, j]·z[rows[t, j]]`, in float32 and in the order of j. Memory sets the time.

A block takes 1,024 columns of one token, and each thread starts its 16-byte loads from 8 rows before it adds any.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._gpu import lane_floats, lanes, launch

_RUN = 8  # Columns of a thread.
_MOST_LOADS = 12  # In flight for each thread.


def combine(z: jax.Array, rows: jax.Array, weights: jax.Array | None, *, experts: int | None = None) -> jax.Array:
    """Without `weights`, a plain sum. A negative row adds nothing.

    If `experts` is given, `rows` holds each pick's expert instead, and `z` has a row for each pick.
    """
    (tokens, top), columns = rows.shape, z.shape[1]
    steps = pl.cdiv(top, _MOST_LOADS)
    each = pl.cdiv(top, steps)

    def body(refs: launch.Refs, token: jax.Array, part: jax.Array) -> None:
        column, zero = (lanes.thread_ids() + part * lanes.THREADS) * _RUN, lanes.full(0, jnp.int32)

        def find(j: Any) -> tuple[jax.Array, jax.Array, Any]:
            pick = lanes.full(token * top + jnp.minimum(j, top - 1), jnp.int32)
            row = lanes.load(refs.rows, (pick, zero, 0), 4).astype(jnp.int32)
            counts = (row >= 0) & (column < columns) & (j < top)
            if experts is not None:
                row, counts = pick, counts & (row < experts)
            weight = 1 if weights is None else lane_floats.load(refs.weights, (pick, zero, 0), 1, None)[0]
            return row, counts, jnp.where(counts, weight, 0) if weights is not None else 1

        def step(n: Any, sums: list[jax.Array]) -> list[jax.Array]:
            found = [find(n * each + j) for j in range(each)]
            loaded = [lanes.load(refs.z, (row, column, 0), 16, counts, once=True) for row, counts, _ in found]
            for words, (_, _, weight) in zip(loaded, found, strict=True):
                terms = lane_floats.widen(lanes.columns(words), z.dtype)
                sums = [total + term * weight for total, term in zip(sums, terms, strict=True)]
            return sums

        sums = lax.fori_loop(0, steps, step, [lanes.full(0, jnp.float32)] * _RUN)
        lane_floats.store(refs.y, (lanes.full(token, jnp.int32), column, 0), sums, column < columns)

    return launch.launch(
        "expert_combine",
        body,
        grid=(tokens, pl.cdiv(columns, lanes.THREADS * _RUN)),
        inputs={"z": z, "rows": rows.reshape(-1), "weights": None if weights is None else weights.reshape(-1)},
        outputs={"y": jax.ShapeDtypeStruct((tokens, columns), z.dtype)},
    )["y"]
