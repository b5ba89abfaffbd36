"""The constructors for what quantisation libraries write, and rearranging what they make."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight
from jaxkern._weights import samples
from jaxkern._weights.weight import select_rows, stack
from tests.weights import cases


@pytest.mark.parametrize(
    ("format", "rows", "columns", "group"),
    [
        ("FP8_BLOCKS", 40, 72, 32),
        ("FP8_BLOCKS", 5, 20, 128),
        ("INT8", 5, 72, 72),
        ("INT8_ZP", 21, 100, 32),
        ("INT4_ORDER", 21, 100, 32),
        ("NVFP4_GLOBAL", 21, 272, 16),
    ],
)
def test_stacks_decode_exactly(format, rows, columns, group):
    sources = samples.sources(format, 2, rows, columns, group=group)
    matrices = ([x[i] if isinstance(x, np.ndarray) else x for x in sources] for i in range(2))
    w = samples.build(format, *sources)
    assert (w.shape, w.format) == ((2, rows, columns), format.split("_")[0])
    np.testing.assert_array_equal(w.dequantize(), [cases.values(format, *own) for own in matrices])


def test_one_fp8_scale_for_a_matrix_is_stored_as_one_for_each_row():
    codes, _ = samples.sources("FP8", 2, 3, 8)
    each = np.array([0.5, 3], np.float32)
    for scales in (0.5, np.float16(0.5), each[:1], each, each[:, None], each[:, None, None]):
        by_row = np.broadcast_to(np.reshape(scales, (-1, 1)), (2, 3)).astype(np.float32)
        got, want = (QuantizedWeight.from_fp8(codes, x) for x in (scales, by_row))
        jax.tree.map(np.testing.assert_array_equal, got, want)


def test_a_gguf_scale_multiplies():
    data, _ = samples.sources("NVFP4", 2, 3, 64)
    for scale in (0.3, np.array([0.3], np.float32), np.array([0.3, -7], np.float32)):
        w = QuantizedWeight.from_gguf(data, "NVFP4", scale=scale)
        want = cases.values("NVFP4", data) * np.reshape(scale, (-1, 1, 1)).astype(np.float32)
        np.testing.assert_array_equal(w.dequantize(), want)
    assert (w.format, w.shape) == ("NVFP4", (2, 3, 64))


def test_every_nvfp4_scale():
    packed, scales = samples.sources("NVFP4_GLOBAL", 16, 256)[0], np.arange(256, dtype=np.uint8).reshape(16, 16)
    sources = packed, scales.view(jnp.float8_e4m3fn), np.float32(0.3)
    want = cases.values("NVFP4_GLOBAL", *sources)
    want[[7, 15]] = np.nan
    np.testing.assert_array_equal(QuantizedWeight.from_nvfp4(*sources).dequantize(), want)


def test_groups_in_order_need_no_gather_and_stack_with_others():
    codes, scales, zeros, _, _, index = samples.sources("INT4_ORDER", 21, 100, group=32)
    indices = index, np.sort(index)
    weights = [QuantizedWeight.from_integers(codes, scales, zeros, bits=4, group_index=i) for i in indices]
    assert weights[1].order is None
    want = [cases.values("INT4_ORDER", codes, scales, zeros, 4, 32, i) for i in indices]
    np.testing.assert_array_equal(stack(weights).dequantize(), want)
    with pytest.raises(ValueError, match="should be alike"):
        stack([weights[0], QuantizedWeight.from_integers(codes, scales, bits=4, group_size=32)])


def test_whole_tiles_of_rows_stay_packed():
    w = samples.weight("INT4_ORDER", 2, 40, 72, group=32)
    values, tiles, others = np.asarray(w.dequantize()), np.r_[16:32, 0:16], np.array([39, 3])
    np.testing.assert_array_equal(select_rows(w, tiles).dequantize(), values[:, tiles])
    np.testing.assert_array_equal(select_rows(w, others), values[:, others])


BYTES, ONES = np.zeros((4, 16), np.uint8), np.ones((4, 2), np.float32)
FP8, INDEX = BYTES.view(jnp.float8_e4m3fn), np.arange(16) % 2


@pytest.mark.parametrize(
    ("constructor", "args", "options", "error", "message"),
    [
        ("from_gguf", (np.zeros((4, 18), np.uint8), "Q4_0"), {"scale": ONES[:, 0]}, ValueError, "be one number"),
        ("from_fp8", (FP8, ONES[:2]), {}, ValueError, r"pass block=\(rows, columns\)"),
        (
            "from_fp8",
            (FP8, ONES),
            {"block": (3, 8)},
            ValueError,
            r"scales has shape \(4, 2\); it should be \[\*B, 2, 2\]",
        ),
        ("from_fp8", (FP8, ONES), {"block": 8}, TypeError, "block is 8"),
        ("from_fp8", (FP8, ONES), {"block": (0, 8)}, ValueError, r"block\[0\] is 0"),
        ("from_integers", (BYTES, ONES), {"bits": 3}, ValueError, "bits is 3; it should be one of 4, 8"),
        ("from_integers", (BYTES.view(np.int8), ONES), {"bits": 8}, TypeError, "codes has dtype int8"),
        ("from_integers", (BYTES + 16, ONES), {"bits": 4}, ValueError, "codes has values from 16 to 16"),
        ("from_integers", (BYTES, ONES, np.full((4, 2), 17)), {"bits": 4}, ValueError, "from 0 to 16"),
        ("from_integers", (BYTES, ONES, np.full((4, 2), -1)), {"bits": 8}, ValueError, "from 0 to 256"),
        ("from_integers", (BYTES, ONES, ONES), {"bits": 4}, TypeError, "zero_points has dtype float32"),
        ("from_integers", (BYTES[:, 1:], ONES), {"bits": 4}, ValueError, "should divide K = 15"),
        ("from_integers", (BYTES, ONES), {"bits": 4, "group_size": 4}, ValueError, "group_size⌉ = 4"),
        ("from_integers", (BYTES, ONES), {"bits": 4, "group_index": INDEX * 2}, ValueError, "from 0 to 1"),
        ("from_integers", (BYTES, ONES), {"bits": 4, "group_index": INDEX | 1}, ValueError, "unequal sizes"),
        ("from_nvfp4", (BYTES, FP8[:, :1], 1.0), {}, ValueError, "scales has shape"),
        ("from_nvfp4", (BYTES, ONES, 1.0), {}, TypeError, "scales has dtype float32"),
        ("from_nvfp4", (BYTES[:, :4], FP8[:, :1], 1.0), {}, ValueError, "K = 8 should be a multiple of 16"),
        ("from_nvfp4", (BYTES, FP8[:, :2], None), {}, TypeError, "global_scale is NoneType"),
        ("quantize", (ONES, "Q4_K"), {}, ValueError, "K should be a multiple of 256"),
        ("quantize", (ONES, "MXFP4"), {}, ValueError, "it should be one of FP8"),
        ("quantize", (BYTES, "FP8"), {}, TypeError, "dense has dtype uint8"),
        ("quantize", (ONES[:0], "FP8"), {}, ValueError, "at least one row"),
    ],
)
def test_bad_input(constructor, args, options, error, message):
    with pytest.raises(error, match=message):
        getattr(QuantizedWeight, constructor)(*args, **options)


def test_a_traced_group_index_is_refused():
    with pytest.raises(TypeError, match="group_index is a traced value"):
        jax.eval_shape(lambda index: QuantizedWeight.from_integers(BYTES, ONES, bits=4, group_index=index), INDEX)
