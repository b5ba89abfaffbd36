"""The kernels on the formats that `test_matmul` does not take through every size. See also `test_steps`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import quantized_matmul
from jaxkern._common import device
from jaxkern._weights import samples
from jaxkern._weights.mosaic import many_rows, route, unpack
from jaxkern._weights.weight import sort_columns
from tests import offline
from tests.helpers import assert_close, limit
from tests.weights.cases import normal, ragged, weight
from tests.weights.test_matmul import check, full_size


def test_act_order(implementation):
    check(implementation, "INT4_ORDER", 2, 16, 104, group=32)


@pytest.mark.gpu
@pytest.mark.parametrize("format", samples.OTHER_FORMATS)
def test_every_path(format):
    """The plain loop, the queue for codes of up to 4 bits, the many-row kernel, and unpacking."""
    w, dense = weight(format, 5 * 16 * device.sm_count() - 8, ragged(format, 1280))
    xs = [
        normal(0, rows, w.shape[1], dtype=dtype)
        for rows, dtype in ((1, "bfloat16"), (13, "float16"), (300, "bfloat16"))
    ]

    @jax.jit
    def products(w, one, few, many):
        gathered, plain = sort_columns(many, w)
        return (
            *(quantized_matmul(x, w, implementation="mosaic") for x in (one, few)),
            many_rows.multiply(gathered, [plain], many.dtype, route.Tiling(256, 2))[0],
            gathered @ unpack.unpack(plain, many.dtype).T,
        )

    assert_close(products(w, *xs), tuple(x.astype(np.float32) @ dense.T for x in (*xs, xs[-1])), limit(jnp.bfloat16))


@pytest.mark.offline
@pytest.mark.parametrize(("format", "rows"), [("Q2_K", 1), ("NVFP4_GLOBAL", 4096)])
def test_compiles_to_one_clean_launch(format, rows):
    program = offline.compile(quantized_matmul, offline.array(rows, 4096), full_size(format))
    program.assert_clean()
    assert (program.launches, program.temp_bytes) == (1, 0)
