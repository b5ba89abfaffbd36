"""The projections in `python -m jaxkern`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._common.accuracy import limit
from jaxkern._common.demo import Demo
from jaxkern._weights import samples
from jaxkern._weights.api import fused_projections, quantized_matmul
from jaxkern._weights.projection import Projection
from jaxkern._weights.weight import QuantizedWeight


def demos(on_gpu: bool) -> Iterator[Demo]:
    n, k = (4096, 2048) if on_gpu else (256, 512)
    rng = np.random.default_rng(0)
    x, hidden = (rng.standard_normal((4, size)).astype(jnp.bfloat16) for size in (k, n))
    dense = (rng.standard_normal((32, k)) * k**-0.5).astype(jnp.bfloat16)
    data, _ = samples.sources("Q8_0", n, k)
    blocks = data.reshape(n, -1, 34)  # A float16 scale, then 32 signed bytes.
    values = (blocks[..., :2].view("<f2").astype(np.float32) * blocks[..., 2:].view(np.int8)).reshape(n, k)
    w = QuantizedWeight.from_gguf(data, "Q8_0")

    yield Demo(
        f"quantized_matmul: 4 rows by a {n} x {k} Q8_0 weight",
        lambda x, w, values: quantized_matmul(x, w),
        lambda x, w, values: x.astype(jnp.float32) @ values.T,
        (x, w, values),
        limit(x.dtype),
    )

    def fused(x: jax.Array, w: QuantizedWeight, values: jax.Array, dense: jax.Array, hidden: jax.Array) -> Any:
        return fused_projections(x, [Projection(w).residual(hidden), Projection(dense).sigmoid()])

    def exact(x: jax.Array, w: QuantizedWeight, values: jax.Array, dense: jax.Array, hidden: jax.Array) -> Any:
        y, gates = (x.astype(jnp.float32) @ matrix.astype(jnp.float32).T for matrix in (values, dense))
        return (hidden + y, y), jax.nn.sigmoid(gates)

    title = "fused_projections: that weight with a residual, and a dense one with a sigmoid"
    yield Demo(title, fused, exact, (x, w, values, dense, hidden), limit(x.dtype))
