"""`attention`, with gradients from both results."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern._attention.dense import forward, launch
from jaxkern._attention.dense.bands import Bands
from jaxkern._attention.spans import Spans
from jaxkern._common import dispatch
from reference import moba as reference
from tests.helpers import assert_close, limit, on_gpu, only_kernels, upcast
from tests.moba.cases import check_dense, documents, problem


def test_the_reference_is_jaxs_attention():
    p = problem(20, heads=(4, 2), dim=8, dtype="float32")
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(*p[:3], is_causal=True, local_window_size=(4, 0))
    assert_close(reference.attention(*p[:3], window=5)[0], want, limit("float32"))


def test_causal_with_grouped_heads_and_fewer_queries(implementation):
    check_dense(problem(270, queries=70, heads=(2, 1)), implementation)


@pytest.mark.parametrize(("keys", "queries"), [(270, 70), pytest.param(100, 300, marks=pytest.mark.slow)])
def test_constant_ranges_are_the_computed_ones(keys, queries):
    with jaxkern.target("H100"):
        choice = dispatch.choose("attention", "mosaic")

    def tables(segment_ids):
        q, k, options = np.empty((1, queries)), np.empty((1, keys)), itertools.product([True, False], [None, 90])
        spans = [Spans.of(q, k, segment_ids, None, *pair) for pair in options]
        return [Bands.of(f(choice, x), 128, 64) for x in spans for f in (launch._seen, launch._seen_by)]

    pairs = zip(*map(jax.tree.leaves, (tables(None), jax.jit(tables)(np.zeros((1, keys), np.int32)))), strict=True)
    for constant, computed in pairs:
        assert isinstance(constant, np.ndarray)
        np.testing.assert_array_equal(constant, np.asarray(computed), strict=True)


@pytest.mark.parametrize("deterministic", [on_gpu(False), pytest.param(True, marks=pytest.mark.slow)])
def test_a_batch_shares_one_row_of_ranges(kernels, deterministic):
    check_dense(problem(200, batch=2, queries=70), "mosaic", window=90, deterministic=deterministic)


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "deterministic"), [(128, False), on_gpu(64, False), (256, True), (200, False)])
def test_a_block_takes_many_tiles_some_of_them_empty(kernels, monkeypatch, dim, deterministic):
    """On one SM. No other test has these shapes."""
    monkeypatch.setattr("jaxkern._common.device.sm_count", lambda: 1)
    p = problem(259, heads=(2, 2), dim=dim, segment_ids=documents([100, -157, 2]))
    check_dense(p, "mosaic", deterministic=deterministic)


@pytest.mark.parametrize(
    ("atomic", "dim"),
    [
        pytest.param(True, 40, marks=pytest.mark.slow),
        *(on_gpu(atomic, dim) for atomic in (False, True) for dim in (64, 96, 128)),
    ],
)
def test_each_way_to_sum_dq(kernels, monkeypatch, atomic, dim):
    monkeypatch.setattr("jaxkern._attention.dense.sums.atomic_is_faster", lambda *_: atomic)
    jax.clear_caches()
    check_dense(problem(201, heads=(4, 2), dim=dim, segment_ids=documents([130, -9, 62])), "mosaic")


@pytest.mark.parametrize(
    ("dim", "options"),
    [
        pytest.param(64, {}, marks=pytest.mark.slow),
        on_gpu(32, {"window": 70}),
        on_gpu(56, {"causal": False, "soft_cap": 3.0}),
    ],
)
def test_three_consumers(kernels, monkeypatch, dim, options):
    """As long rows of narrow heads have. No other test has these shapes."""
    monkeypatch.setattr(forward, "schedule", lambda widths, _, usual=forward.schedule: usual(widths, 2**20))
    monkeypatch.setattr("jaxkern._common.device.sm_count", lambda: 1)
    p = problem(403, heads=(2, 1), dim=dim, sinks=[1, -np.inf], segment_ids=documents([200, -9, 194]))
    check_dense(p, "mosaic", **options)


@pytest.mark.parametrize(
    ("heads", "dim", "options"),
    [
        pytest.param((3, 1), 192, {"window": 90}, marks=pytest.mark.slow),
        on_gpu((10, 2), 256, {}),
        on_gpu((7, 1), 128, {"causal": False}),
        on_gpu((14, 2), 64, {}),
        on_gpu((6, 2), 160, {}),
    ],
)
def test_tiles_of_an_odd_group_straddle_tokens_and_documents(kernels, monkeypatch, heads, dim, options):
    monkeypatch.setattr("jaxkern._common.device.sm_count", lambda: 2)
    p = problem(309, heads=heads, dim=dim, segment_ids=documents([60, -70, 179]))
    check_dense(p, "mosaic", deterministic=True, **options)


@pytest.mark.slow
def test_documents_and_padding_without_causality(implementation):
    p = problem(110, dim=256, dtype="float16", segment_ids=documents([-3, 70, -5, 1, 31]))
    check_dense(p, implementation, causal=False, scale=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "queries", "window"), [(300, 300, 128), (500, 3, 1)])
def test_a_window_counts_keys_exactly(implementation, tokens, queries, window):
    p = problem(tokens, queries=queries)
    _, lse = jaxkern.attention(p.q * 0, p.k, p.v, window=window, return_lse=True, implementation=implementation)
    np.testing.assert_allclose(np.exp(lse[0, :, 0]), np.arange(1, tokens + 1).clip(0, window)[-queries:], rtol=1e-5)


@pytest.mark.sweep
def test_a_window_over_documents_hides_no_later_key(implementation):
    p = problem(400, queries=270, segment_ids=documents([250, -20, 130], [-400]))
    check_dense(p, implementation, causal=False, window=70)


@pytest.mark.sweep
def test_gradients_of_a_few_queries_in_a_window(implementation):
    check_dense(problem(300, queries=20, segment_ids=documents([270, -15, 15])), implementation, window=70)


@pytest.mark.parametrize(
    "f", [jaxkern.attention, functools.partial(jaxkern.moba_attention, block_size=64, top_k=1)], ids=["dense", "moba"]
)
@pytest.mark.sweep
def test_large_logits_lose_nothing_to_a_traced_or_negative_scale(implementation, f):
    p, scale = problem(200, queries=30, dim=128), 128**-0.5
    q, k = p.q * p.q.dtype.type(10), p.k * p.q.dtype.type(10)
    call = lambda q, scale: f(q, k, p.v, scale=scale, return_lse=True, implementation=implementation)
    want = call(q, scale)
    assert_close(jax.jit(lambda: call(q, 1 / jnp.sqrt(128.0)))(), want, 5e-4)  # Rounded into q, it costs 2e-2.
    if f is jaxkern.attention:  # Turning q round would change MoBA's picks.
        assert_close(call(-q, -scale), want, 5e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("scale", [0.25, 0.0])
def test_a_traced_scale_has_a_gradient(implementation, scale):
    check_dense(problem(30, scale=scale, kv_lens=[25]), implementation)


@pytest.mark.slow
@pytest.mark.sweep
def test_each_mapped_example_has_its_own_scale_and_sinks(implementation):
    p, scales, sinks = problem(20), np.float32([0.1, -0.3]), np.float32([[1], [3]])
    both = lambda f, args: jax.jit(jax.vmap(lambda scale, sinks: f(*args, scale=scale, sinks=sinks)))(scales, sinks)
    f = functools.partial(jaxkern.attention, return_lse=True, implementation=implementation)
    assert_close(both(f, p[:3]), both(reference.attention, upcast(p[:3])), limit("bfloat16"))


def test_a_cap_sinks_a_traced_scale_and_lengths_with_deterministic_gradients(implementation):
    p = problem(
        150,
        queries=40,
        heads=(2, 1),
        dim=40,
        v_dim=24,
        scale=-0.4,
        sinks=[2, -np.inf],
        kv_lens=[140],
        segment_ids=documents([120, -5, 25]),
    )
    check_dense(p, implementation, soft_cap=3.0, deterministic=True)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("deterministic", [False, True])
def test_more_queries_than_keys_some_of_which_are_hidden(implementation, deterministic):
    """The second row has no keys, and so only its sinks."""
    p = problem(40, queries=70, causal=False, kv_lens=[33, 0], sinks=[0.5])
    (out, lse), _ = check_dense(p, implementation, causal=False, soft_cap=2.0, deterministic=deterministic)
    assert not np.any(out[1]) and np.allclose(lse[1], 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "v_dim", "deterministic"),
    [(192, 128, False), (8, 136, True), (96, 96, True), (80, 80, False), (24, 20, False), (200, 256, False)],
)
@only_kernels
def test_head_sizes_between_those_of_the_kernels(implementation, dim, v_dim, deterministic):
    p = problem(650, queries=200, heads=(2, 1), dim=dim, v_dim=v_dim)
    check_dense(p, implementation, deterministic=deterministic)


def test_explain_tells_of_padded_heads():
    q, v = (jax.ShapeDtypeStruct((1, 8, 1, dim), "bfloat16") for dim in (190, 128))
    said = str(jaxkern.explain(jaxkern.attention, q, q, v, device="H100"))
    assert "is 190 with values of 128, and the kernels run at 192 with values of 128" in " ".join(said.split())


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a short row has several stretches and reaches. No other test has these tests' shapes."""
    monkeypatch.setattr("jaxkern._attention.xla.CHUNK", 4)
    monkeypatch.setattr("jaxkern._attention.xla.STRETCH", 3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_random_problems_in_the_xla_form(seed, small_chunks):
    rng, causal = np.random.default_rng(seed), seed % 2 == 1
    ids = np.cumsum(rng.random((2, 47)) < np.linspace(0.6, -0.3, 47), 1) % 5 - 1  # Documents that grow longer.
    sizes = {"queries": int(rng.integers(35, 48)), "heads": (4, 2), "dim": 5, "v_dim": 3, "dtype": "float32"}
    p = problem(
        47,
        **sizes,
        causal=causal,
        scale=0.7,
        sinks=rng.normal(size=4),
        segment_ids=ids,
        kv_lens=rng.integers(35, 55, 2),
    )
    check_dense(p, "xla", causal=causal, window=[9, None, 30][seed % 3], soft_cap=2.0)


def test_the_xla_form_reads_no_distant_document_even_under_vmap_and_jvp(small_chunks):
    """A value that is read spoils the result, if only by a product with zero."""
    p = problem(41, dim=3, dtype="float32", segment_ids=documents([3] * 13 + [2], [2] + [3] * 13))
    ids, spoilt = p.indices["segment_ids"], np.where(np.arange(41)[:, None, None] < 3, np.nan, p.v)
    f = jax.vmap(lambda q, k, v, ids: jaxkern.attention(q, k, v, segment_ids=ids, implementation="xla"))
    exact = lambda *args: reference.attention(*args[:3], segment_ids=ids)[0]
    late = lambda f, v: jax.jit(lambda q: jax.jvp(lambda q: f(q, p.k, v, ids)[:, 12:], [q], [p.d_out]))(p.q)
    assert_close(late(f, spoilt), late(exact, p.v), limit("float32"))


@pytest.mark.slow
@pytest.mark.sweep
def test_unsigned_segment_ids_are_never_padding(implementation):
    check_dense(problem(40, segment_ids=np.uint32([[2**32 - 1] * 25 + [0] * 15])), implementation)


def test_wide_segment_ids_stay_apart():
    p, ids = problem(6, dim=4, dtype="float32"), np.array([[0, 0, 1, 1, 2, 2]])
    got = jaxkern.attention(*p[:3], segment_ids=ids << 32, implementation="xla")
    assert_close(got, reference.attention(*p[:3], segment_ids=ids)[0], limit("float32"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "heads", "options"), [(64, (5, 1), {"causal": False}), (128, (4, 2), {}), (256, (3, 1), {"window": 1000})]
)
@only_kernels
def test_sweep(implementation, dim, heads, options):
    p = problem(3001, heads=heads, dim=dim, segment_ids=documents([3001], [-70, 781, 1267, -300, 1, 582]))
    check_dense(p, implementation, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("soft_cap", [None, 5.0])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@only_kernels
def test_sweep_of_options(implementation, dim, v_dim, soft_cap, deterministic):
    indices = {"segment_ids": documents([1501], [-70, 781, -30, 1, 619]), "kv_lens": [1501, 1400]}
    p = problem(1501, heads=(3, 1), dim=dim, v_dim=v_dim, scale=-0.15, sinks=[-1, 2, 6], **indices)
    check_dense(p, implementation, soft_cap=soft_cap, deterministic=deterministic)
