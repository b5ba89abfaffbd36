"""What the compilers make of paged MoBA. No GPU is needed."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxkern
from tests import offline
from tests.offline import array

pytestmark = [pytest.mark.offline, pytest.mark.slow]

OPTIONS = {"block_size": 128, "top_k": 7}


def arguments(sequences, keys, *formats):
    shape, names = (sequences * keys // 64, 64, 8, 128), dict(zip(("k_format", "v_format"), formats, strict=True))
    cache = jax.eval_shape(lambda: jaxkern.PagedKVCache.create(*shape, **names, key_means=True))
    return cache, array(sequences, keys // 64, dtype="int32"), array(sequences, dtype="int32")


def pools(cache):
    return [getattr(pages, "data", pages) for pages in (cache.k_pages, cache.v_pages)]


def decode_loop(q, cache, table, lengths):
    def step(state, _):
        q, cache, lengths = state
        cache = jaxkern.copy_pages(cache, table[:, 0], table[:, 1])
        slots = jaxkern.kv_slots(cache, table, jnp.arange(len(table)), lengths)
        cache = jaxkern.append_kv(cache, q[:, 0, :8], q[:, 0, 8:16], slots)
        return (jaxkern.paged_moba_attention(q, cache, table, lengths + 1, **OPTIONS), cache, lengths + 1), None

    return lax.scan(step, (q, cache, lengths), length=4)[0]


def test_a_decode_loop_copies_neither_the_pool_nor_its_means():
    cache, *indices = arguments(8, 131072, "bf16", "bf16")
    program = offline.compile(decode_loop, array(8, 1, 32, 128), cache, *indices, donate_argnums=1)
    program.assert_clean()
    program.assert_in_place([*pools(cache), cache.key_means])
    assert program.temp_bytes < 100e6  # The blocks' means, as the routing kernel takes them.


def test_a_mixed_batch_on_a_quantised_cache_keeps_to_its_scratch():
    def step(q, cache, table, lengths, bounds, slots):
        cache = jaxkern.append_kv(cache, q[:, :8], q[:, 8:16], slots)
        return jaxkern.paged_moba_attention(q, cache, table, lengths, cu_q_lens=bounds, **OPTIONS), cache

    cache, *indices = arguments(32, 131072, "fp8", "turbo4")
    indices += array(33, dtype="int32"), array(16384, dtype="int32")
    program = offline.compile(step, array(16384, 32, 128), cache, *indices, donate_argnums=1)
    program.assert_clean()
    program.assert_in_place(pools(cache))
    assert program.temp_bytes < 2.5 * jaxkern.PagedAttentionConfig().scratch_bytes
