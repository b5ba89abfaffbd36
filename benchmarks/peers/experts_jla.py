"""The products of a layer of experts by jax-linear-attention's `ragged_dot`, on rows that are sorted beforehand."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import jla
from jla.ops.mosaic_gpu.ragged_dot import ragged_dot

from benchmarks import clock, noise, timing
from benchmarks.peers.serve import serve
from jaxkern._common.accuracy import error_ratio


def _inputs(sizes: tuple[int, ...], inner: int, hidden: int) -> tuple:
    """Gate and up are one product."""
    normal = lambda *shape: noise.normal(len(shape), *shape, dtype=jnp.bfloat16)
    shapes = (2 * inner, hidden), (hidden, inner)
    return [(normal(sum(sizes), k), normal(len(sizes), k, n) * k**-0.5) for n, k in shapes], jnp.array(sizes)


@functools.cache
def _programs(*shape: Any) -> tuple[Any, Any]:
    make = jax.jit(functools.partial(_inputs, *shape))
    run = jax.jit(lambda operands, sizes: [ragged_dot(x, w, sizes, full_groups=True) for x, w in operands])
    return make.lower().compile(), run.lower(*jax.eval_shape(make)).compile()


def answer(sizes: list[int], inner: int, hidden: int, stage: str) -> dict[str, Any]:
    make, run = _programs(tuple(sizes), inner, hidden)
    if stage == "compile":
        return {"version": jla.__version__}
    args = make()
    results, step = run(*args), functools.partial(run, *args)
    if stage == "profile":
        return timing.kernel_times(step, 1)
    first, rows = next((expert, size) for expert, size in enumerate(sizes) if size)
    exact = lambda x, w: jax.device_get(x[:rows]).astype("float32") @ jax.device_get(w[first]).astype("float32")
    error = max(error_ratio(y[:rows], exact(*operands)) for y, operands in zip(results, args[0], strict=True))
    return {"error": error} | clock.measure(step, jax.block_until_ready)


if __name__ == "__main__":
    serve(answer)
