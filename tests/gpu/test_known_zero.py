"""Steps on half of a word, where ptxas knows the word: it does for a load that is always masked."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._gpu import lanes, launch


def halves_of_a_known_zero(ones):
    def body(refs, _):
        thread, zero = lanes.thread_ids(), lanes.full(0, jnp.int32)
        one = lanes.load(refs.ones, (thread, zero, 0), 4)
        words = [lanes.load(refs.ones, (thread, zero, 0), 4, zero != 0) for _ in range(4)]  # The fault needs several.
        results = []
        for word, half in itertools.product(words, range(2)):
            results += [lanes.widen_fp8(word, half), lanes.repeat(word, half)]
            for dtype in (jnp.bfloat16, jnp.float16):
                results.append(jax.lax.bitcast_convert_type(lanes.widen(word, half, dtype), jnp.uint32))
                results.append(lanes.multiply(one, lanes.repeat(word, half), dtype))
        for n, result in enumerate(results):
            lanes.store(refs.out, (thread, zero, n), result, 4)

    out = jax.ShapeDtypeStruct((lanes.THREADS, 48), jnp.float32)
    return launch.launch("halves", body, grid=(1,), inputs={"ones": ones}, outputs={"out": out})["out"]


def test_both_halves_of_a_known_zero_are_zero(kernels):
    """ptxas 13.0 made garbage, even NaN, of the high one in the columns that a narrow FP8 weight lacks."""
    got = jax.jit(halves_of_a_known_zero)(np.ones((lanes.THREADS, 2), jnp.bfloat16))
    np.testing.assert_array_equal(np.asarray(got).view(np.uint32), 0)
