"""Each format's `fetch` and `unpack`, on the twins of their instructions and outside any kernel, which is quick."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import QuantizedWeight
from jaxkern._gpu import lanes
from jaxkern._weights import samples
from jaxkern._weights.formats.base import Cursor
from tests import interpreter
from tests.helpers import assert_close
from tests.weights import cases

ROWS = 24
TILES, BLOCKS = np.array([0, 1, 0, 0]), np.array([0, 3, 4, 5])  # For each warp. K ends within block 4, if it can.
COVERED = ("Q4_1", "Q5_0", "NVFP4", "INT8", "INT4_ORDER")  # Other formats take all their steps.


@pytest.fixture(autouse=True)
def eager_twins():
    full = lambda value, dtype, *registers: jnp.full((lanes.THREADS, *registers), value, dtype)
    with (
        jax.default_device(jax.devices("cpu")[0]),
        interpreter.interpret(),
        mock.patch.object(lanes, "full", full),
        mock.patch.object(jax, "pure_callback", lambda f, _, *args: jnp.asarray(f(*args))),
    ):
        yield


def unpacked(w, dtype, for_wgmma):
    """The block that each warp is at, `[4, 16, 256]`."""
    tile, block = (jnp.asarray(np.repeat(x, 32), jnp.int32) for x in (TILES, BLOCKS))
    at = Cursor(tile, block, lanes.thread_ids() & 31, w.shape[1], may_overrun=True, for_wgmma=for_wgmma)
    swap = lambda words: np.asarray(words).reshape(32, 4, 4).mT.reshape(128, 4) if for_wgmma else np.asarray(words)
    words, scales = w.codec.fetch(w.arrays, at)
    steps = w.codec.unpack(([jnp.asarray(swap(word)) for word in words], scales), dtype)
    values = np.array([[swap(half) for half in step] for step in steps]).view(jnp.dtype(dtype))
    return values.reshape(8, 2, 4, 8, 32).transpose(2, 1, 3, 0, 4).reshape(4, 16, 256).astype(np.float32)


def assert_unpacks(w, dense, dtype, for_wgmma):
    """Each weight on its own is within the roundings of its scale, its offset and itself."""
    padded = np.pad(dense, [(0, 32 - ROWS), (0, 6 * 256 - dense.shape[1])], constant_values=np.nan)
    want, got = padded.reshape(2, 16, 6, 256)[TILES, :, BLOCKS], unpacked(w, dtype, for_wgmma)
    exists, eps = ~np.isnan(want), float(jnp.finfo(dtype).eps)
    assert np.isfinite(got).all()
    assert np.abs(got - want)[exists].max() <= 2 * eps * np.abs(dense).max()
    assert_close(got[exists], want[exists], eps)


@pytest.mark.parametrize(("dtype", "for_wgmma"), [("bfloat16", False), ("float16", True)])
@pytest.mark.parametrize("format", [format for format in samples.OTHER_FORMATS if format not in COVERED])
def test_unpacks(format, dtype, for_wgmma):
    assert_unpacks(*cases.weight(format, ROWS, cases.ragged(format, 1280)), dtype, for_wgmma)


@pytest.mark.parametrize("format", ["Q2_K", "Q4_K", "Q6_K", "Q5_1", "Q8_0"])
def test_unpacks_with_a_scale_for_each_row(format):
    """Rows of differently scaled tensors can come together."""
    data, _ = samples.sources(format, ROWS, cases.ragged(format, 1280))
    w, gains = QuantizedWeight.from_gguf(data, format, scale=1.0), np.linspace(-2, 2, 32, dtype=np.float32)
    stored = gains.reshape(2, 1, 2, 8).swapaxes(2, 3)
    w = QuantizedWeight((*w.arrays[:-1], jnp.asarray(stored)), w.codec, w.fill)
    assert_unpacks(w, cases.values(format, data) * gains[:ROWS, None], "bfloat16", for_wgmma=False)


def test_a_zero_point_of_sixteen():
    sources = *samples.sources("INT4_ORDER", ROWS, 1248)[:5], None
    assert (sources[2] == 16).any()
    assert_unpacks(samples.build("INT4_ORDER", *sources), cases.values("INT4_ORDER", *sources), "bfloat16", False)
