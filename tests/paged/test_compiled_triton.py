"""What the compilers make of paged attention's Triton kernels for each kind of card. No GPU is needed."""

import functools

import jax
import pytest

import jaxkern
from tests import offline_triton
from tests.offline import array
from tests.offline_triton import asked_of, cards

pytestmark = [pytest.mark.offline, pytest.mark.triton]

KERNELS = "paged_attention_forward", "paged_attention_combine"
compile = functools.partial(offline_triton.compile, kernels=KERNELS)


def cache_and_indices(sequences, kv_heads, dim, page=16):
    pool = array(2**19, page, kv_heads, dim)
    return jaxkern.PagedKVCache(pool, pool), array(sequences, 512, dtype="int32"), array(sequences, dtype="int32")


@cards
def test_decode_copies_no_pool(card):
    cache, *indices = cache_and_indices(16, 8, 128)
    f = functools.partial(jaxkern.paged_attention, **asked_of(card))
    compile(f, array(16, 1, 32, 128), cache, *indices, card=card).assert_not_copied(cache)


@cards
@pytest.mark.parametrize(
    ("dim", "options"),
    [(64, {"window": 128, "soft_cap": 30.0}), (128, {}), (256, {"window": 128, "soft_cap": 30.0})],
    ids=["narrow", "plain", "wide"],
)
def test_a_mixed_batch(card, dim, options):
    """It takes the tallest tiles of both decode and prefill."""

    def f(*args):
        return jaxkern.paged_attention(*args[:4], cu_q_lens=args[4], sinks=args[5], **options, **asked_of(card))

    rest = array(9, dtype="int32"), array(16, dtype="float32")
    compile(f, array(4096, 16, dim), *cache_and_indices(8, 2, dim), *rest, card=card)


def test_gradients_of_layers_over_mapped_pools():
    """The interpreter stands in for jax-triton's primitive, so only here does that meet the transforms."""

    def loss(q, caches, *indices):
        attend = jax.checkpoint(lambda q, cache: jaxkern.paged_attention(q, cache, *indices))
        return jax.lax.scan(lambda q, _: (jax.vmap(attend)(q, caches), None), q, length=2)[0].astype("float32").sum()

    pools, (_, *indices) = array(3, 64, 16, 2, 64), cache_and_indices(4, 2, 64)
    compile(jax.grad(loss), array(3, 4, 1, 8, 64), jaxkern.PagedKVCache(pools, pools), *indices, card="a100")


@pytest.mark.slow
def test_moba_with_a_traced_scale():
    f = lambda scale, *args: jaxkern.paged_moba_attention(*args, block_size=128, top_k=7, scale=scale)
    cache = jax.eval_shape(lambda: jaxkern.PagedKVCache.create(2**15, 16, 8, 128, key_means=True))
    args = array(dtype="float32"), array(2, 1, 32, 128), cache, *cache_and_indices(2, 8, 128)[1:]
    compile(f, *args, card="a100", kernels=("moba_route", *KERNELS)).assert_not_copied([cache.k_pages])
