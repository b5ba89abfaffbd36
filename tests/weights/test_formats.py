import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight
from jaxkern._weights import samples
from jaxkern._weights.formats import layout
from jaxkern._weights.weight import GGUF_TYPES
from tests.weights import cases

ROWS, COLUMNS = 24, 1280


@pytest.mark.parametrize("format", GGUF_TYPES)
def test_random_blocks_equal_the_gguf_package(format):
    """Every bit is random, so the factors have both signs and are subnormal too."""
    columns = cases.ragged(format, COLUMNS)
    data, _ = samples.sources(format, ROWS, columns)
    blocks = np.random.default_rng(1).integers(0, 256, data.shape, np.uint8).reshape(-1, GGUF_TYPES[format][2])
    for start in samples.FACTORS[format]:
        blocks[blocks[:, start + 1] & 0x7C == 0x7C, start + 1] &= 0x83  # Not finite: make it subnormal.
    data = blocks.reshape(data.shape)
    w = QuantizedWeight.from_gguf(data, format)
    assert (w.shape, w.format, w.dequantize().dtype) == ((ROWS, columns), format, jnp.float32)
    with np.errstate(over="ignore"):  # MXFP4's largest scales overflow, and its smallest give subnormal values.
        got, want = np.asarray(w.dequantize()), cases.values(format, data)
    np.testing.assert_array_equal(got, np.where((np.abs(want) < np.finfo(np.float32).tiny) & (got == 0), 0, want))


def test_every_fp8_code():
    codes = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn)[np.arange(3 * 91).reshape(3, 91) % 256]
    scales = np.array([1e-6, -0.3, 700.0], np.float32)
    for shaped in (scales, scales[:, None]):
        got = QuantizedWeight.from_fp8(codes, shaped).dequantize()
        np.testing.assert_array_equal(got, cases.values("FP8", codes, scales))


@pytest.mark.parametrize(
    ("format", "rows", "columns", "group", "dtype"),
    [("INT4", 5, 72, 72, "float32"), ("INT4_ZP", 21, 96, 32, "float16"), ("INT4_ZP", 16, 24, 4, "bfloat16")],
)
def test_int4(format, rows, columns, group, dtype):
    packed, scales, *zeros = samples.sources(format, rows, columns, group=group)
    sources = packed, (scales.astype(np.float32) * 1.001).astype(jnp.dtype(dtype)), *zeros
    np.testing.assert_array_equal(QuantizedWeight.from_int4(*sources).dequantize(), cases.values(format, *sources))


def test_int4_nibble_order():
    packed, zero_points = np.array([[0x76543210], [-1]], np.int32), np.array([[0x29]], np.int32)
    got = QuantizedWeight.from_int4(packed, np.array([[2.0], [1.0]], np.float32), zero_points).dequantize()
    np.testing.assert_array_equal(got, [2 * (np.arange(8) - 9), [13] * 8])


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_of_any_width_and_shape_round_trip(bits):
    rng = np.random.default_rng(bits)
    rows, columns = rng.integers(1, 40), rng.integers(1, 600)
    codes = rng.integers(0, 2**bits, (rows, columns), np.uint8)
    got = np.asarray(jax.jit(lambda codes: layout.unpack_codes(layout.pack_codes(codes, bits), bits))(codes))
    np.testing.assert_array_equal(got, np.pad(codes, [(0, a - b) for a, b in zip(got.shape, codes.shape, strict=True)]))


@pytest.mark.parametrize("format", [format for format in samples.ALL_FORMATS if format != "INT4_ORDER"])
def test_stays_within_a_tenth_of_the_files_size(format):
    for columns, group in ((4096, 128), (768, 128 if format == "FP8_BLOCKS" else 32)):
        sources = samples.sources(format, 32, columns, group=group)
        w = jax.eval_shape(lambda sources=sources: samples.build(format, *sources))
        assert w.nbytes <= 1.1 * sum(x.nbytes for x in sources if isinstance(x, np.ndarray))


@pytest.mark.parametrize("format", ["Q5_K", "Q8_0", "FP8", "INT4_ZP", "Q2_K", "NVFP4_GLOBAL", "INT4_ORDER"])
def test_take(format):
    w, values = cases.weight(format, ROWS, COLUMNS)
    rows = np.array([[23, 0, 8, 8], [15, -1, 24, 2**32]])
    inside = (rows >= 0) & (rows < ROWS)
    np.testing.assert_array_equal(w.take(rows), np.where(inside[..., None], values[rows % ROWS], 0))
    assert (w.take([]).shape, w.take([[], []]).shape, w.take(()).dtype) == ((0, COLUMNS), (2, 0, COLUMNS), jnp.float32)


def test_take_decodes_nothing_else():
    w = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1024, *x.shape[1:]), x.dtype), cases.weight("Q6_K", 16, 256)[0])
    program = jax.jit(lambda w, rows: w.take(rows)).lower(w, np.arange(4)).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes / 10


def test_leading_axes():
    data, _ = samples.sources("Q4_K", 2, 3, 20, 256)
    w, values = QuantizedWeight.from_gguf(data, "Q4_K"), cases.values("Q4_K", data)
    assert (w.shape, w[1].shape, w[:, 1:].shape) == ((2, 3, 20, 256), (3, 20, 256), (2, 2, 20, 256))
    np.testing.assert_array_equal(w.dequantize(), values)
    np.testing.assert_array_equal(jax.jit(lambda w, i: w[1, i].dequantize())(w, 2), values[1, 2])
    np.testing.assert_array_equal(w[0].take(7), values[0, :, 7])
    assert w[0, 0].take(np.zeros(0, np.int32)).shape == (0, 256)
    for index in (2, (0, 0, 0), ..., None):
        with pytest.raises(IndexError, match=r"\(2, 3, 20, 256\)"):
            w[index]


@pytest.mark.parametrize(
    ("format", "checksum"),
    [
        ("Q3_K", 0x146355B3),
        ("Q4_K", 0x6C5F08B1),
        ("Q5_K", 0x77787334),
        ("Q6_K", 0x4572CF5F),
        ("Q8_0", 0x2974BD2F),
        ("FP8", 0xD9E0DF86),
        ("INT4", 0xB305FA89),
        ("INT4_ZP", 0xA5D006BC),
        ("Q2_K", 0xBBBB5B68),
        ("Q4_0", 0x1068B207),
        ("Q4_1", 0x4CE75C4A),
        ("Q5_0", 0xDB2908C9),
        ("Q5_1", 0xEF895D95),
        ("IQ4_NL", 0xC6A628C1),
        ("IQ4_XS", 0xE7F6FB91),
        ("MXFP4", 0x500454F2),
        ("NVFP4", 0xF823764C),
        ("NVFP4_GLOBAL", 0x001BFFC9),
        ("FP8_BLOCKS", 0x7E38F7B7),
        ("INT8_ZP", 0x78F05AB9),
    ],
)
def test_the_stored_layout_does_not_change(format, checksum):
    """Users save these leaves."""

    def counting(x):  # NumPy does not promise to keep its random streams.
        if not isinstance(x, np.ndarray):
            return x
        bytes_ = (np.arange(x.nbytes) ** 2 // 7 % 251).astype(np.uint8) & 0xFB | 8  # No float is NaN or subnormal.
        values = bytes_.view(x.dtype).reshape(x.shape)
        return values % 257 if x.dtype == np.int16 else values  # Zero points.

    columns = COLUMNS if format in samples.FORMATS else cases.ragged(format, COLUMNS)
    w = samples.build(format, *map(counting, samples.sources(format, ROWS, columns)))
    assert zlib.crc32(b"".join(f"{x.shape}{x.dtype}".encode() + x.tobytes() for x in jax.tree.leaves(w))) == checksum


def zeros(*shape, dtype):
    return np.zeros(shape, jnp.dtype(dtype))


BYTES, CODES, PACKED = zeros(4, 144, dtype="uint8"), zeros(4, 8, dtype="float8_e4m3fn"), zeros(9, 4, dtype="int32")


@pytest.mark.parametrize(
    ("constructor", "args", "error", "message"),
    [
        ("from_gguf", (BYTES, "IQ2_S"), ValueError, "format is 'IQ2_S'; it should be one of Q2_K"),
        ("from_gguf", (BYTES, "Q5_K"), ValueError, r"data has shape \(4, 144\).*176 bytes"),
        ("from_gguf", (BYTES[0], "Q4_K"), ValueError, "data has shape"),
        ("from_gguf", (BYTES[:0], "Q4_K"), ValueError, "at least one row"),
        ("from_gguf", (BYTES.view(np.int8), "Q4_K"), TypeError, "data has dtype int8; it should be uint8"),
        ("from_gguf", (b"GGUF", "Q4_K"), TypeError, "data is bytes"),
        ("from_fp8", (CODES.view(np.uint8), np.ones(4)), TypeError, "codes has dtype uint8"),
        ("from_fp8", (CODES, np.ones(8)), ValueError, "scales has shape .* N = 4"),
        ("from_fp8", (CODES, np.ones((4, 2))), ValueError, "scales has shape"),
        ("from_int4", (PACKED.astype(np.int64), np.ones((9, 1))), TypeError, "packed has dtype int64"),
        ("from_int4", (PACKED, np.ones((9, 3))), ValueError, "should divide K = 32"),
        ("from_int4", (PACKED, np.ones((9, 4)), PACKED), ValueError, r"zero_points has shape \(9, 4\).*2, K/group"),
    ],
)
def test_bad_input(constructor, args, error, message):
    with pytest.raises(error, match=message):
        getattr(QuantizedWeight, constructor)(*args)
