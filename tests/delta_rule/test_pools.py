"""Pools in bfloat16 and float16."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxkern
from tests.delta_rule.cases import inputs
from tests.delta_rule.test_ragged import SLOTS, check, make, offsets, run
from tests.helpers import assert_close, assert_same_bits, error_ratio, limit

sweep = functools.partial(pytest.param, marks=pytest.mark.sweep)


def narrowed(x, dtype):
    return x._replace(state=x.state.astype(jnp.dtype(dtype)))


@pytest.mark.parametrize(
    ("batch", "dtype"), [("drafts", "bfloat16"), sweep("decode", "float16"), sweep("prefill", "bfloat16")]
)
def test_a_pool_is_rounded_once_a_call(implementation, batch, dtype):
    x, cu_seqlens, options = make(batch)
    x.state[3] = np.nan
    if batch == "drafts":
        options = options | {"save_slots": [4, 5, *[-1] * 10]}
    x, indices = narrowed(x, dtype), (cu_seqlens, [0, 1, 2, 3], [6, 1, 2, -1])
    out, pool = run(implementation, x, *indices, **options)
    want_out, want_pool = run(implementation, narrowed(x, "float32"), *indices, **options)
    assert_close((out, pool), (want_out, want_pool), limit(out.dtype))
    assert_same_bits(pool[[1, 6, 7]], x.state[[1, 6, 7]])
    # Two programs may differ in float32's last bit. A further rounding would move far more values than that does.
    assert (pool != want_pool.astype(x.state.dtype)).mean() < 1e-3


@pytest.mark.sweep
def test_heads_that_are_no_whole_number_of_windows(implementation):
    x = narrowed(inputs((3,), sizes=(48, 96), slots=SLOTS), "bfloat16")
    check(implementation, x, offsets([2, 0, 1]), [5, 1, 0], [6, 1, -1], max_seqlen=2)


def test_the_mosaic_kernels_say_which_heads_they_cannot_save(kernels):
    x = narrowed(inputs((3,), sizes=(48, 96), slots=SLOTS), "bfloat16")
    with pytest.raises(ValueError, match="save_slots with a bfloat16 pool needs K to be 64, 128 or 256"):
        run("mosaic", x, offsets([3]), [0], save_slots=[1, 2, 3])


@pytest.mark.slow
def test_drift_over_4096_steps():
    """`pytest -rP` shows the manual's table."""
    rates, steps = np.array([1, 0.1, 0.01, 0.001], np.float32), 4096
    x = inputs((steps,), (4, 4), slots=1, decay=1)
    tokens = [a[:, None] for a in x._replace(g=x.g * rates)[:5]]

    @functools.partial(jax.jit, static_argnums=0)
    def decode(dtype):
        def step(pool, token):
            options = {"max_seqlen": 1, "implementation": "xla"}
            token = (a.astype(jnp.float32) for a in token)
            return jaxkern.ragged_gated_delta_rule(*token, pool, jnp.arange(2), jnp.arange(1), **options)[::-1]

        return lax.scan(step, jnp.zeros(x.state.shape, dtype), tokens)[1][:, 0]

    exact = decode("float32")
    for dtype, bound in (("bfloat16", 3e-2), ("float16", 4e-3)):
        got = decode(dtype)
        for last in (1024, steps):
            at = slice(last - 256, last)
            errors = [float(error_ratio(got[at, head], exact[at, head])) for head in range(len(rates))]
            print(dtype, f"step {last}:", *(f"{error:.1e}" for error in errors))
            assert max(errors) < bound
