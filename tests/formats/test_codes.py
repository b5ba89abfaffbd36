"""What the formats keep of their values, and the bytes in which they keep it."""

import hashlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import PagedKVCache
from tests.formats.cases import FORMATS, SCALED, filled
from tests.helpers import assert_close, assert_same_bits

BITS = dict(zip(FORMATS, (8, 4.5, 9, 4.5, 3.5, 2.5), strict=True))
MSE = dict(zip(FORMATS, (0.0008, 0.0095, 0.0006, 0.0063, 0.026, 0.11), strict=True))
TURBO = [name for name in FORMATS if name not in SCALED]
NORMAL = np.random.default_rng(0).standard_normal((16, 16, 4, 128), np.float32)


def through(name, x):
    """`x`, shaped like `NORMAL`, after a stay in the cache. Every test shares one program for each format."""
    return np.array(filled(x, x, name, "bf16")[1])


def mse(name, x):
    return np.sum(np.square(through(name, x) - x, dtype=np.float64)) / np.sum(np.square(x, dtype=np.float64))


@pytest.mark.parametrize("name", FORMATS)
def test_size_and_error(name):
    cache = jax.eval_shape(lambda: PagedKVCache.create(*NORMAL.shape, k_format=name))
    assert cache.nbytes == 2 * NORMAL.size * BITS[name] / 8 + 2 * 4 * 4 * (name in SCALED)
    assert mse(name, NORMAL) <= MSE[name]


@pytest.mark.parametrize("name", TURBO)
def test_turbo_keeps_its_error_at_any_size_and_with_an_outlier(name):
    for sigma in np.geomspace(1e-3, 1e3, 12, dtype=np.float32):
        assert mse(name, NORMAL * sigma) <= MSE[name], sigma
    for channel in (0, 77):
        assert mse(name, NORMAL * np.where(np.arange(128) == channel, np.float32(100), np.float32(1))) <= MSE[name]


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros_huge_values_saturate_and_nan_is_kept(name):
    x = NORMAL.copy()
    x[0], x[1], x[2], x[3, 0, 0, 5], x[4, 0, 0, 5] = 0, x[1] * 1e30, x[2] * 1e-30, np.nan, -np.inf
    got = through(name, x)
    assert not got[0].any()
    assert np.isnan(got[3, 0, 0, 5])
    if name in SCALED:
        top = {"fp8": 448, "nvfp4": 6 * 448}[name]
        np.testing.assert_array_equal(got[1], top * np.sign(x[1]))
        assert got[4, 0, 0, 5] == -top
    else:
        assert np.sum(got[1] * NORMAL[1], dtype=np.float64) > 0
        assert np.isnan(got[4, 0, 0]).all()
    got[3:5, 0, 0] = 0
    assert np.isfinite(got).all()


def test_fp8_rounds_every_float16_as_the_cast_does():
    x = np.resize(np.arange(2**16, dtype=np.uint16).view(np.float16), NORMAL.shape).astype(np.float32)
    np.testing.assert_array_equal(through("fp8", x), x.clip(-448, 448).astype(jnp.float8_e4m3fn).astype(np.float32))


# The manual's layouts, read one channel at a time.

MAGNITUDES = {
    "nvfp4": [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    "turbo4": [0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
    "turbo3": [0.2451, 0.7560, 1.3440, 2.1520],
    "turbo2": [0.4528, 1.5104],
}
PLANES = dict(zip(FORMATS, ([16], [8, 1], [16, 2], [8, 1], [4, 2, 1], [4, 1]), strict=True))
SIGNS = {
    "S1": "1ce24ceaad3ff883b72f9994e765d15add8a0f89d5e517daa043e507d8f132c5",
    "S2": "83c46187b190014f518d09b8e664962ebbd35af3ad09338601ad969f8ed7f757",
}


def as_float(bits, dtype):
    return float(np.array(bits, f"u{np.dtype(dtype).itemsize}").view(dtype))


def by_the_manual(name, planes, c):
    """Channel `c` of a group, whose bytes of each plane are given as a little-endian integer."""
    codes, scale = planes[0], planes[-1]
    if name in ("fp8", "turbo8"):
        code = as_float(codes >> 8 * c & 255, jnp.float8_e4m3fn)
        return code if name == "fp8" else code * as_float(scale, jnp.bfloat16)
    if name in ("nvfp4", "turbo4"):
        index, sign = codes >> 4 * c & 7, codes >> 32 * (c // 8) + 8 * (c % 4) + 7 - 4 * (c // 4 % 2) & 1
    elif name == "turbo3":
        index, sign = codes >> 16 * (c // 8) + 4 * (c % 4) + 2 * (c // 4 % 2) & 3, planes[1] >> 4 * (c % 4) + c // 4 & 1
    else:
        sign, index = divmod(codes >> 8 * (c % 4) + 2 * (c // 4) & 3, 2)
    scale = as_float(scale, jnp.float8_e4m3fn) if name == "nvfp4" else as_float(scale << 7, np.float16)
    return (-1) ** sign * MAGNITUDES[name][index] * scale


def rotation(dim):
    i = np.arange(dim)
    s1, s2 = (np.array([(-1) ** (bytes.fromhex(SIGNS[s])[n // 8] >> n % 8 & 1) for n in range(dim)]) for s in SIGNS)
    return s2[:, None] * (-1.0) ** np.bitwise_count(i[:, None] & i) * s1 / np.sqrt(dim)


def test_the_sign_vectors_are_the_manual_s():
    assert {s: hashlib.shake_128(f"jaxkern {s}".encode()).hexdigest(32) for s in SIGNS} == SIGNS


@pytest.mark.parametrize(("name", "dim", "page", "block"), [
    ("fp8", 32, 16, 8), ("nvfp4", 48, 12, 4), ("turbo8", 32, 8, 8), ("turbo4", 256, 16, 8), ("turbo3", 64, 16, 8),
    ("turbo2", 32, 3, 1),
])  # fmt: skip
def test_fixed_bytes_decode_as_the_manual_says(name, dim, page, block):
    shape = 2, page // block, 2, block * sum(PLANES[name]) * dim // 16
    data = np.frombuffer(hashlib.shake_128(name.encode()).digest(np.prod(shape)), np.uint8).reshape(shape).copy()
    data[data & 0x70 == 0x70] ^= 0x40  # No code or scale is NaN or near overflow.
    scale = np.float32([0.5, 3]) if name in SCALED else np.ones(2)
    side = {"format": name, "pages": data, "shape": np.array([2, page, 2, dim]), "scale": scale}
    saved = {"version": 1, **{f"{s}_{key}": x for s in "kv" for key, x in side.items()}}

    want = np.zeros((2, page, 2, dim))
    for p, token, head, group in np.ndindex(2, page, 2, dim // 16):
        run, planes = data[p, token // block, head], []
        for size in PLANES[name]:
            plane, run = np.split(run, [block * size * dim // 16])
            planes.append(int.from_bytes(plane.reshape(block, -1, size)[token % block, group].tobytes(), "little"))
        want[p, token, head, 16 * group :][:16] = [by_the_manual(name, planes, c) * scale[head] for c in range(16)]
    want = want if name in SCALED else want @ rotation(dim)
    got = jaxkern.gather_kv(PagedKVCache.from_dict(saved), np.arange(2)[:, None])[0]
    size = np.abs(want).max(axis=-1, keepdims=True)
    assert_close(np.asarray(got) / size, want / size, 1e-6)


PINNED = {
    "fp8": "44ba2d4e9d0041cb3834c049c40a4cb2",
    "nvfp4": "2df1006c1a64851f39",
    "turbo8": "74e7735c6f6e59f0e27ef3f9f4ddf1d0973c",
    "turbo4": "14832238f85b8c8b84",
    "turbo3": "454134259cec87",
    "turbo2": "a092a0b889",
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_fixed_vector_is_stored_as_fixed_bytes(name):
    x = np.float32([3, -1.25, 0.4, 7, -0.1, 0, 2.2, -5.5, 1, 0.75, -2, 4.4, -3.1, 0.02, 6, -0.6]).reshape(1, 1, 16)
    cache = jaxkern.append_kv(
        PagedKVCache.create(1, 1, 1, 16, k_format=name, v_format="bf16"), x, x, np.arange(1), implementation="xla"
    )
    assert cache.to_dict()["k_pages"].tobytes().hex() == PINNED[name]


def test_appending_skipping_copying_and_saving():
    x = NORMAL[:3, :12, :2, :32]
    whole = filled(x, x, "nvfp4", "turbo3", k_scale=np.float32([0.5, 0.25]))[0]
    cache = PagedKVCache.create(3, 12, 2, 32, k_format="nvfp4", v_format="turbo3", k_scale=[0.5, 0.25])
    slots = np.array([17, -1, 36, 2**31 - 1, 12, 23])
    rows = x.reshape(36, 2, 32)[slots % 36]
    cache = jaxkern.copy_pages(
        jaxkern.append_kv(cache, rows, rows, slots, implementation="xla"), np.array([1, 5]), np.array([2, 0])
    )

    file = io.BytesIO()
    np.savez(file, **cache.to_dict())
    restored = PagedKVCache.from_dict(np.load(io.BytesIO(file.getvalue())))
    assert jax.tree.structure(restored) == jax.tree.structure(cache)
    assert_same_bits(restored, cache)

    written = np.isin(np.arange(48), [12, 17, 23, 24, 29, 35])[:, None, None]
    want = [np.where(written, side, 0) for side in jaxkern.gather_kv(whole, np.ones(4, int))]
    assert_close(list(jaxkern.gather_kv(restored, np.array([0, 1, 2, -1]))), want, 1e-6)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1), (2,), (2, 1, 1)], ids=str)
def test_scales_are_taken_as_checkpoints_store_them(shape):
    scale = np.resize([0.5, 3], shape).astype(jnp.bfloat16)
    saved = PagedKVCache.create(1, 4, 2, 32, k_format="fp8", v_format="nvfp4", k_scale=scale, v_scale=scale).to_dict()
    assert saved["k_scale"].tolist() == saved["v_scale"].tolist() == [0.5, 3 if 2 in shape else 0.5]
