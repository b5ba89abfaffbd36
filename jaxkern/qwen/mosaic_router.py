"""What the routed experts need for a few tokens, in one launch where XLA takes five: their input, picks and weights.

    h = RMS norm of x        picks = the k highest scores, the lowest number first among equals
    weights = softmax of the scores, over the picks or over all experts

A block takes a token. Each of its warps holds all the scores, as integers in the reverse order, and finds each pick
with two reductions: the least, and then the first expert that has it. Lane `j` keeps pick `j`.
"""

import functools
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import lane_floats, lanes, launch, warps
from jaxkern._gpu.launch import Refs
from jaxkern._weights.mosaic import staging
from jaxkern.qwen.config import Config

_MAX_EXPERTS, _MAX_HIDDEN = 1024, 16384
_LAST = 2**31 - 1


def suits(config: Config, x: Array) -> bool:
    """The router's projection has to take the norm as its prologue, or `h` would be needed before the scores."""
    hidden = x.shape[-1]
    few = x.dtype == jnp.bfloat16 and 0 < x.size <= staging.MAX_ROWS * hidden
    fits = config.num_experts <= _MAX_EXPERTS and config.num_experts_per_tok <= lanes.WARP
    return few and fits and hidden % lanes.THREADS == 0 and hidden <= _MAX_HIDDEN


def _key(bits: Array) -> Array:
    """From a float's bits, an int32 that falls as the float rises."""
    return jnp.where(bits < 0, bits & _LAST, ~bits)


def _score(key: Array) -> Array:
    """The inverse of `_key`."""
    return _as_float(jnp.where(key < 0, ~key, key | ~_LAST))


def _as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _least(values: Iterable[Array]) -> Array:
    """Of all that the warp holds."""
    return lanes.full(warps.least(functools.reduce(jnp.minimum, values)), jnp.int32)


def route(config: Config, x: Array, norm: Array, scores: Array) -> tuple[Array, Array, Array]:
    """`h`, the weights and the picks, for `x [N, hidden]` and float32 `scores [N, experts]`."""
    (tokens, hidden), experts, k = x.shape, scores.shape[1], config.num_experts_per_tok
    layout = plgpu.Layout.WG_STRIDED((hidden,), vec_size=math.gcd(hidden // lanes.THREADS, 8))

    def body(refs: Refs, token: Array) -> None:
        thread, lane, row = lanes.thread_ids(), lanes.warp_and_lane()[1], lanes.full(token, jnp.int32)
        last = lanes.full(_LAST, jnp.int32)  # Mosaic takes a choice between an array and a scalar for unsigned.
        numbers = [lane + first for first in range(0, experts, lanes.WARP)]
        words = [lanes.load(refs.scores, (row, n, 0), 4, n < experts) for n in numbers]
        values, scale = (plgpu.load(ref, layout=layout, optimized=False) for ref in (refs.x.at[token], refs.norm))

        def pick(j: Array, carry: tuple) -> tuple:
            keys, best, chosen = carry
            key = _least(keys)
            holders = (jnp.where(own == key, n, last) for own, n in zip(keys, numbers, strict=True))
            number = _least(holders)
            keys = [jnp.where(n == number, last, own) for own, n in zip(keys, numbers, strict=True)]
            return keys, jnp.where(lane == j, key, best), jnp.where(lane == j, number, chosen)

        pairs = list(zip(words, numbers, strict=True))
        keys = [jnp.where(n < experts, _key(word.astype(jnp.int32)), last) for word, n in pairs]
        _, best, chosen = lax.fori_loop(0, k, pick, (keys, lane, lane))
        score = _score(best)
        top = warps.from_lane(score, lanes.full(0, jnp.int32))
        odds = jnp.where(lane < k, jnp.exp(score - top), 0.0)
        everyone = (jnp.where(n < experts, jnp.exp(_as_float(word) - top), 0.0) for word, n in pairs)
        total = warps.sums(odds if config.norm_topk_prob else functools.reduce(jnp.add, everyone))
        lane_floats.store(refs.weights, (row, thread, 0), [odds / total], thread < k)
        lanes.store(refs.picks, (row, thread, 0), chosen.astype(jnp.uint32), 4, thread < k)

        values = values.astype(jnp.float32)
        root = lax.rsqrt((values * values).sum() * (1 / hidden) + config.rms_norm_eps)
        refs.h[token] = (values * root * scale.astype(jnp.float32)).astype(x.dtype)

    picks = functools.partial(jax.ShapeDtypeStruct, (tokens, k))
    results = launch.launch(
        "qwen_router",
        body,
        grid=(tokens,),
        inputs={"x": x, "norm": norm, "scores": scores},
        outputs={"h": jax.ShapeDtypeStruct(x.shape, x.dtype), "weights": picks(jnp.float32), "picks": picks(jnp.int32)},
        reduction_bytes=lanes.THREADS,
    )
    return results["h"], results["weights"], results["picks"]
