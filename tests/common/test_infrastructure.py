"""The checks that guard the kernels have to be able to fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from tests import interpreter, offline
from tests.helpers import assert_close, on_hopper

ROW = jax.ShapeDtypeStruct((128,), jnp.float32)


@pytest.mark.kernel
def test_a_race_fails_the_test():
    if on_hopper():
        pytest.skip("races are found by the interpreter")

    def body(x_ref, out_ref):
        out_ref[...] = x_ref[lax.axis_index("warpgroup")]

    with pytest.raises(Exception, match=r"(?i)\brace"), interpreter.interpret():
        plgpu.kernel(body, out_type=ROW, num_threads=2, thread_name="warpgroup")(jnp.ones((2, 128))).block_until_ready()


@pytest.mark.offline
def test_spills_are_seen_however_often_a_kernel_is_compiled():
    def body(x_ref, out_ref):
        out_ref[...] = lax.fori_loop(0, x_ref[0].astype(jnp.int32), lambda _, x: x * x + 1, x_ref[...])

    x = offline.array(128 * 320, dtype="float32")
    f = plgpu.kernel(body, out_type=x)
    for _ in range(2):
        with pytest.raises(AssertionError, match="over the budget"):
            offline.compile(f, x).assert_clean()


@pytest.mark.offline
def test_a_copy_of_a_pool_is_seen():
    def update(pool):
        ref = jax.new_ref(pool)

        def body():
            ref[0] = ref[1]

        plgpu.kernel(body, out_type=())()
        return jax.freeze(ref)

    pool = offline.array(1024, 128, dtype="float32")
    offline.compile(update, pool, donate_argnums=0).assert_in_place(pool)
    with pytest.raises(AssertionError, match="the pool is copied"):
        offline.compile(update, pool).assert_in_place(pool)


@pytest.mark.parametrize(("got", "want"), [(np.nan, 1.0), (np.nan, np.nan), (1e-9, 0.0), (1.0, -np.inf), (1.1, 1.0)])
def test_wrong_values_never_pass(got, want):
    with pytest.raises(AssertionError):
        assert_close(np.array([got]), np.array([want]), 1e-2)
