"""Every head size with every option, at sizes that only a GPU has time for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests.helpers import assert_close, assert_same_bits, limit, on_triton_gpu, only_kernels, upcast
from tests.paged import cases
from tests.paged.cases import check, check_gradients, problem

pytestmark = pytest.mark.gpu

MIXED = [1, 300, 0, 4, 77, 1], [3000, 1111, 50, 700, 40, 0]


@pytest.mark.parametrize(
    ("dim", "heads", "page", "options"),
    [
        (64, (14, 2), 8, {"window": 200, "sinks": True, "dtype": "float16"}),
        (128, (6, 2), 48, {"soft_cap": 2.0}),
        (128, (8, 2), 256, {"causal": False, "window": 130}),
        (256, (5, 1), 16, {"sinks": True, "window": 500, "soft_cap": 3.0}),
        (512, (4, 2), 64, {"sinks": True}),
    ],
)
@only_kernels
def test_mixed_batch_with_holes_and_shared_pages(implementation, dim, heads, page, options):
    dim = min(dim, 256) if implementation == "triton" else dim
    p = problem(*MIXED, tokens=400, dim=dim, heads=heads, page=page, **options)
    p.table[1, 900 // page], p.table[0, 2900 // page] = -1, 10**9
    p.table[3, 600 // page - 1] = p.table[1, 1100 // page - 1]
    check_gradients(p, implementation)


@pytest.mark.parametrize(
    ("q_len", "kv_lens", "dim", "heads"),
    [
        (1, [20000, 3, 0, 129], 128, (8, 2)),
        (1, [5000, 64], 64, (71, 1)),
        (8, [9000, 8, 5], 256, (16, 2)),
        (40, [9000], 128, (4, 1)),
        (1000, [1000, 2500], 64, (4, 4)),
    ],
)
@only_kernels
def test_padded_batch(implementation, q_len, kv_lens, dim, heads):
    p = problem(q_len, kv_lens, dim=dim, heads=heads, sinks=True)
    assert_same_bits(check(p, implementation), check(p, implementation))


@only_kernels
def test_64_bit_mode(implementation):
    p = problem(40, [600, 90], sinks=True, window=50)
    with jax.enable_x64():
        check_gradients(p, implementation)


@only_kernels
def test_random_batches(implementation):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        q_lens = [int(rng.choice([0, 1, 1, 5, 17, 33, rng.integers(100)])) for _ in range(6)]
        kv_lens, q_offsets = rng.integers(0, 1500, 6), rng.integers(-50, 1500, 6)
        sizes = {"tokens": 600, "pages": 60, "page": 24, "dim": 128, "heads": (6, 2)}
        check_gradients(problem(q_lens, kv_lens, q_offsets=q_offsets, window=700, seed=seed, **sizes), implementation)


@only_kernels
def test_more_sequences_than_a_grid_axis_holds(implementation):
    if implementation == "triton" and not on_triton_gpu():
        pytest.skip("needs a GPU")
    p = problem(1, [5, 16, 9, 1], heads=(2, 1), pages=1)
    many = lambda x: np.tile(x, (17000,) + (1,) * (x.ndim - 1))
    got = cases.attend((many(p.q), *p.floats[1:]), jax.tree.map(many, p.indices), implementation=implementation)
    assert_close(got, jax.tree.map(many, cases.want(p)), limit(p.q.dtype))


@pytest.mark.huge
def test_high_pages_in_a_pool_past_2_to_the_31(implementation):
    p = problem([1, 40], [300, 100], heads=(16, 8), dim=128, page=64)
    shift = 2**31 // p.k[0].size + 5
    cache = jaxkern.PagedKVCache.create(shift + len(p.k), 64, 8, 128)
    slots = np.arange(shift * 64, cache.num_pages * 64).reshape(-1, 64)
    cache = jax.jit(jaxkern.append_kv, donate_argnums=0)(cache, p.k, p.v, slots)
    table = np.where((p.table >= 0) & (p.table < len(p.k)), p.table + np.int64(shift), -1)
    assert_same_bits(jaxkern.gather_kv(cache, table[:, :1]), (p.k[p.table[:, 0]], p.v[p.table[:, 0]]))

    def loss(q, attend):
        return jnp.sum(attend(q).astype(jnp.float32) ** 2)

    @jax.jit
    def ours(q, cache):
        attend = lambda q: jaxkern.paged_attention(
            q, cache, table, p.kv_lens, **p.arrays, implementation=implementation
        )
        return attend(q), jax.grad(loss)(q, attend)

    exact = lambda q: cases.exact((q, *p.floats[1:]), p.indices)[0]
    assert_close(ours(p.q, cache), (exact(p.q), jax.grad(loss)(upcast(p.q), exact)), limit(p.q.dtype, gradient=True))
