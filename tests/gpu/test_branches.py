from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu

from jaxkern._gpu import launch
from tests import offline

X = np.arange(4 * 128, dtype=np.float32).reshape(4, 128)


def double_odd_rows(x):
    def body(refs, row):
        @pl.when(row > 0)
        def _():
            refs.out[row] = lax.cond(row & 1 == 1, lambda: refs.x[row] * 2, lambda: refs.x[row])

        pl.when(row == 0)(lambda: refs.out.__setitem__(row, -refs.x[row]))

    outputs = {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    return launch.launch("double_odd_rows", body, grid=(len(x),), inputs={"x": x}, outputs=outputs)["out"]


def test_each_branch_is_taken_where_its_predicate_says(kernels):
    np.testing.assert_array_equal(jax.jit(double_odd_rows)(jnp.asarray(X)), X * [[-1], [2], [1], [2]])


@pytest.mark.offline
def test_no_predicate_is_converted():
    with mock.patch.object(mgpu.FragmentedArray, "astype", autospec=True, side_effect=mgpu.FragmentedArray.astype) as f:
        offline.compile(double_odd_rows, X).assert_clean()
    assert "i1" not in {str(call.args[0].mlir_dtype) for call in f.call_args_list}
