"""`attention`, with gradients from both results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from reference import moba as reference
from tests.helpers import assert_close, limit, only_kernels, upcast
from tests.moba.cases import check_dense, documents, problem


def test_the_reference_is_jaxs_attention():
    p = problem(20, heads=(4, 2), dim=8, dtype="float32")
    with jax.default_matmul_precision("highest"):
        want = jax.nn.dot_product_attention(*p[:3], is_causal=True, local_window_size=(4, 0))
    assert_close(reference.attention(*p[:3], window=5)[0], want, limit("float32"))


def test_causal_with_grouped_heads_and_fewer_queries(implementation):
    check_dense(problem(270, queries=70, heads=(2, 1)), implementation)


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


@pytest.mark.sweep
def test_a_traced_scale_has_a_gradient(implementation):
    p = problem(30)
    loss = lambda f, *x: jax.jit(jax.grad(lambda scale: f(*x, scale=scale)[1].sum()))(jnp.float32(0.25))
    f = lambda *x, scale: jaxkern.attention(*x, scale=scale, return_lse=True, implementation=implementation)
    assert_close(loss(f, *p[:3]), loss(reference.attention, *upcast(p[:3])), limit("bfloat16", gradient=True))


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
