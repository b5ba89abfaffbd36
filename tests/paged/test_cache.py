"""The cache and its helpers."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import PagedKVCache
from tests.helpers import assert_same_bits

SHAPE = 5, 3, 2, 4


def pages(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal((2, *shape), np.float32)


def test_create_gives_zeros_in_each_format():
    cache = PagedKVCache.create(*SHAPE, k_format="fp16", v_format="fp32")
    assert (cache.num_pages, cache.page_size, cache.num_kv_heads, cache.head_dim) == SHAPE
    assert (cache.k_format, cache.v_format, cache.nbytes) == ("fp16", "fp32", 120 * 6)
    assert_same_bits(cache, (np.zeros(SHAPE, np.float16), np.zeros(SHAPE, np.float32)))
    assert PagedKVCache.create(*SHAPE).v_format == "bf16"
    assert PagedKVCache.create(*SHAPE, k_format="fp16").v_format == "fp16"


def test_from_arrays_copies_nothing():
    k, v = map(jnp.asarray, pages())
    cache = PagedKVCache.from_arrays(k, v)
    assert cache.k_pages is k and cache.v_pages is v


def test_append_writes_its_slots_and_skips_those_outside_the_pool():
    old, new = pages().astype(jnp.bfloat16), pages(1, (2, 3, 2, 4))
    slots = np.array([[14, -1, 4], [15, 2**32 + 1, -15]])
    cache = jaxkern.append_kv(PagedKVCache.from_arrays(*old), *new, slots)
    expected = old.copy()
    expected[:, 4, 2], expected[:, 1, 1] = new[:, 0, 0], new[:, 0, 2]
    assert_same_bits(cache, tuple(expected))


def test_append_is_differentiable():
    new, slots, cotangent = pages(1, (3, 2, 4)), np.array([4, -1, -1]), pages(2)
    new[:, 1:] = np.nan
    _, pull_back = jax.vjp(lambda *args: jaxkern.append_kv(*args, slots), PagedKVCache.from_arrays(*pages()), *new)
    d_old, d_new = cotangent.copy(), np.zeros_like(new)
    d_old[:, 1, 1], d_new[:, 0] = 0, cotangent[:, 1, 1]
    assert_same_bits(pull_back(PagedKVCache.from_arrays(*cotangent)), (*d_old, *d_new))


def test_slots_follow_the_table():
    cache, table = PagedKVCache.create(*SHAPE), np.array([[4, 0], [-1, 5]])
    slots = jaxkern.kv_slots(cache, table, np.array([[0], [1], [2], [-2]]), np.array([-1, 0, 2, 4, 6]))
    np.testing.assert_array_equal(slots, [[-1, 12, 14, 1, -1]] + [[-1] * 5] * 3)
    assert jaxkern.kv_slots(cache, table[:, :0], 0, 0) == -1


def test_copy_pages_reads_before_it_writes():
    old = pages()
    cache = jaxkern.copy_pages(PagedKVCache.from_arrays(*old), np.array([0, 1, -1, 2, 5]), np.array([1, 0, 2, -1, 3]))
    assert_same_bits(cache, tuple(old[:, [1, 0, 2, 3, 4]]))


def test_gather_gives_zeros_outside_the_pool():
    stored = pages()
    expected = np.zeros((2, 2, 6, 2, 4), np.float32)
    expected[:, 0, :3], expected[:, 1, 3:] = stored[:, 3], stored[:, 0]
    assert_same_bits(jaxkern.gather_kv(PagedKVCache.from_arrays(*stored), np.array([[3, -1], [5, 0]])), tuple(expected))


@pytest.mark.parametrize("dtypes", [(jnp.bfloat16, np.float16), (np.float32, jnp.bfloat16)])
def test_a_cache_survives_savez_bit_for_bit(dtypes):
    rng = np.random.default_rng(0)
    k, v = (np.frombuffer(rng.bytes(120 * np.dtype(dtype).itemsize), dtype).reshape(SHAPE) for dtype in dtypes)
    file = io.BytesIO()
    np.savez(file, **PagedKVCache.from_arrays(k, v).to_dict())
    file.seek(0)
    assert_same_bits(PagedKVCache.from_dict(np.load(file, allow_pickle=False)), (k, v))


def test_layout_version_1_stays_readable():
    saved = {
        "version": np.array(1),
        "k_format": np.array("bf16"),
        "k_pages": np.array([[[[0x3F80, 0xC000]]]], "<u2"),
        "v_format": np.array("fp16"),
        "v_pages": np.array([[[[0x3800, 0x4200]]]], ">u2"),
    }
    cache = PagedKVCache.from_dict(saved)
    assert [np.asarray(x, np.float32).ravel().tolist() for x in jax.tree.leaves(cache)] == [[1, -2], [0.5, 3]]
    np.testing.assert_equal(cache.to_dict(), saved)
