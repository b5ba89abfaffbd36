"""The kernels on the formats that `test_matmul` does not take through every size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import ProjectionConfig, QuantizedWeight, quantized_matmul
from jaxkern._common import device
from jaxkern._weights import samples
from jaxkern._weights.mosaic import many_rows, route, unpack
from jaxkern._weights.weight import GGUF_TYPES, sort_columns
from tests import offline
from tests.helpers import assert_close, limit, on_gpu
from tests.weights.cases import normal, weight
from tests.weights.test_matmul import check, check_tiling, full_size


def ragged(format, columns):
    """The most columns below a multiple of 256 that the format allows."""
    return columns - (GGUF_TYPES[format][1] % 256 if format in GGUF_TYPES else 32)


def assert_unpacks(w, dense, dtype):
    """Each weight on its own is within the roundings of its scale, its offset and itself."""
    got = np.asarray(jax.jit(unpack.unpack, static_argnums=1)(w, dtype), np.float32)
    assert (np.abs(got - dense) <= 2 * jnp.finfo(dtype).eps * np.abs(dense).max(1, keepdims=True)).all()
    assert_close(got, dense, float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("Q2_K", "bfloat16"),
        ("Q4_0", "float16"),
        ("Q5_1", "bfloat16"),
        ("IQ4_NL", "float16"),
        ("IQ4_XS", "bfloat16"),
        ("MXFP4", "bfloat16"),
        ("NVFP4_GLOBAL", "float16"),
        ("FP8_BLOCKS", "bfloat16"),
        ("INT8_ZP", "bfloat16"),
    ],
)
def test_unpacks(kernels, format, dtype):
    assert_unpacks(*weight(format, 13, ragged(format, 512)), dtype)


@pytest.mark.parametrize("format", ["Q8_0", "Q4_K", on_gpu("Q2_K"), on_gpu("Q5_1")])
def test_unpacks_with_a_gguf_scale(kernels, format):
    w = QuantizedWeight.from_gguf(*samples.sources(format, 13, 256), scale=-0.3)
    assert_unpacks(w, weight(format, 13, 256)[1] * np.float32(-0.3), "bfloat16")


def test_the_queued_loop(kernels):
    check("mosaic", "NVFP4_GLOBAL", 2, 20, 1040, config=ProjectionConfig(slabs=2, warpgroups=1))


def test_half_steps_in_the_many_row_kernel(kernels):
    check_tiling("Q2_K", 3, 16, 256, route.Tiling(64, 1))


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
            many_rows.multiply(gathered, plain, many.dtype, route.Tiling(256, 2)),
            gathered @ unpack.unpack(plain, many.dtype).T,
        )

    assert_close(products(w, *xs), tuple(x.astype(np.float32) @ dense.T for x in (*xs, xs[-1])), limit(jnp.bfloat16))


@pytest.mark.offline
@pytest.mark.parametrize(("format", "rows"), [("Q2_K", 1), ("IQ4_XS", 1), ("NVFP4_GLOBAL", 4096), ("INT8_ZP", 4096)])
def test_compiles_to_one_clean_launch(format, rows):
    program = offline.compile(quantized_matmul, offline.array(rows, 4096), full_size(format))
    program.assert_clean()
    assert (program.launches, program.temp_bytes) == (1, 0)
