"""A cache's `key_means` are always those of the keys that it stores."""

import dataclasses
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import PagedKVCache
from jaxkern._paged import means
from tests.helpers import assert_same_bits


def assert_right(cache):
    k = np.asarray(jaxkern.gather_kv(cache, np.arange(cache.num_pages)[:, None])[0], np.float32)
    np.testing.assert_allclose(cache.key_means, k.mean(1, keepdims=True), rtol=0, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize(("format", "pages", "tokens"), [("bf16", 9, 2), ("turbo3", 7, 7), ("fp8", 5, 12)])
def test_random_appends_and_copies(monkeypatch, format, pages, tokens):
    monkeypatch.setattr(means, "STEP_ELEMENTS", 2 * 4 * 2 * 16)  # Two pages at a time.
    rng, scales = np.random.default_rng(0), {"k_scale": [0.5, 0.1]} if format == "fp8" else {}
    cache = PagedKVCache.create(pages, 4, 2, 16, k_format=format, v_format="bf16", key_means=True, **scales)
    for step in range(30):
        slots = np.arange(-5, 4 * pages + 5)
        slots = (rng.permutation(slots) if step % 2 else np.roll(slots, rng.integers(99)))[:tokens]
        k = rng.standard_normal((tokens, 2, 16), np.float32)
        k[0] *= np.nan if step % 7 == 0 else 1
        cache = jaxkern.append_kv(cache, k, k, slots)
        cache = jaxkern.copy_pages(cache, *rng.integers(-1, pages + 1, (2, 1)))
        assert_right(cache)
    assert np.nan_to_num(cache.key_means).any()


@pytest.mark.sweep
@pytest.mark.parametrize("implementation", ["mosaic"], indirect=True)
@pytest.mark.kernel
def test_after_the_append_kernel(implementation):
    k = np.random.default_rng(0).standard_normal((11, 2, 64), np.float32)
    cache = PagedKVCache.create(3, 8, 2, 64, k_format="turbo4", key_means=True)
    assert_right(jaxkern.append_kv(cache, k, k, np.arange(7, 18), implementation=implementation))


def test_a_stack_of_layers_is_appended_to_saved_and_pickled():
    one, k = PagedKVCache.create(2, 2, 1, 16, k_format="fp8", key_means=True), np.arange(96.0).reshape(2, 3, 1, 16) % 7
    stacked, file = jax.vmap(lambda k: jaxkern.append_kv(one, k, k, np.arange(3)))(k), io.BytesIO()
    assert_right(jax.tree.map(lambda x: x[1], stacked))
    np.savez(file, **stacked.to_dict())
    file.seek(0)
    for loaded in (PagedKVCache.from_dict(np.load(file)), pickle.loads(pickle.dumps(stacked))):
        assert jax.tree.structure(loaded) == jax.tree.structure(stacked)
        assert_same_bits(loaded, stacked)


def test_a_cache_without_them_has_no_trace_of_them():
    cache = PagedKVCache.create(2, 2, 1, 8)
    assert cache.key_means is None and b"means" not in pickle.dumps(cache)
    assert [field.name for field in dataclasses.fields(cache)] == ["k_pages", "v_pages"]
    assert set(cache.to_dict()) == {"version", "k_format", "v_format", "k_pages", "v_pages"}


def test_they_take_no_gradient_and_pass_on_none():
    cache, k = PagedKVCache.create(1, 2, 1, 4, k_format="fp32", key_means=True), np.ones((1, 1, 4), np.float32)
    total = lambda cache, k: sum(map(jnp.sum, jax.tree.leaves(jaxkern.append_kv(cache, k, k, np.arange(1)))))
    d_cache, dk = jax.jit(jax.grad(total, (0, 1)))(cache, k)
    assert_same_bits((d_cache.key_means, dk), (cache.key_means, 2 * k))


def test_means_that_do_not_fit_are_refused():
    cache = PagedKVCache.create(2, 2, 1, 8, key_means=True)
    with pytest.raises(ValueError, match=r"key_means has shape \(1, 1, 1, 8\).*num_pages = 2"):
        PagedKVCache.from_dict(cache.to_dict() | {"key_means": np.zeros((1, 1, 1, 8), np.float32)})
    with pytest.raises(TypeError, match=r"cache\.key_means has dtype bfloat16"):
        jaxkern.gather_kv(jax.tree.map(lambda x: x.astype(jnp.bfloat16), cache), np.arange(2))
    with pytest.raises(TypeError, match="key_means is 1; it should be True or False"):
        PagedKVCache.create(2, 2, 1, 8, key_means=1)
