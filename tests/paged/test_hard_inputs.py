"""Inputs that have broken other kernels. Every `problem` also has NaN in all its padding, and junk in its table."""

import collections
import re

import jax
import numpy as np
import pytest

import jaxkern
from tests.helpers import assert_close, assert_same_bits, limit
from tests.paged.cases import attend, check, check_gradients, problem, want

SMALL_TILES = jaxkern.PagedAttentionConfig(tile_keys=64)  # Fewer copies to interpret.


@pytest.mark.slow
def test_a_window_counts_its_keys_exactly_and_ignores_what_lies_left_of_it(implementation):
    p = problem(1, [127, 128, 129, 300], heads=(1, 1), page=64, window=128)
    assert np.isnan(p.v[p.table[3, :2]].astype(np.float32)).all()
    p.q[...] = 0
    _, lse = check(p, implementation)
    np.testing.assert_allclose(np.exp(lse.ravel()), [127, 128, 128, 128], rtol=1e-4)


def test_empty_contexts_and_more_queries_than_keys(implementation):
    p = problem(5, [20, 0, 3], heads=(1, 1), page=64)
    blind = np.array([[0] * 5, [1] * 5, [1, 1, 0, 0, 0]], bool)
    p.q[blind] = np.nan
    out, lse = check(p, implementation)
    np.testing.assert_array_equal(lse[..., 0] == -np.inf, blind)
    np.testing.assert_array_equal((out == 0).all((2, 3)), blind)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "page"), [(3, 1), (5, 8), (7, 48)])
def test_odd_groups_and_pages(implementation, group, page):
    if page == 1 and implementation == "mosaic":  # Only the XLA form takes this page size.
        page = 24
    check(problem(11, [61], heads=(2 * group, 2), page=page), implementation, config=SMALL_TILES)


def test_pages_outside_the_pool_are_masked(implementation):
    p = problem(2, [256, 128], heads=(1, 1), page=64, causal=False)
    p.table[0, 1], p.table[0, 3], p.table[1, :2] = -1, len(p.k), [2**31 - 1, -5]
    p.q[...] = 0
    _, lse = check(p, implementation)
    np.testing.assert_allclose(np.exp(lse[..., 0]), [[128, 128], [0, 0]], rtol=1e-4)


@pytest.mark.slow
def test_gradients_of_shared_pages_add_and_padding_gets_none(implementation):
    p = problem([2, 40, 3], [100, 170, 2], tokens=48, heads=(2, 1), page=64, pages=3, sinks=True)
    p.table[1, 0], p.table[1, 1] = p.table[0, 0], -1
    p.q[42] = np.nan  # It comes before its sequence's first key.
    _, dk, dv, _ = check_gradients(p, implementation, config=jaxkern.PagedAttentionConfig(blocks=1))
    padding = np.isnan(p.k.astype(np.float32))
    assert not dk[padding].any() and not dv[padding].any()


def test_merging_with_a_part_that_saw_nothing():
    rng = np.random.default_rng(0)
    out, lse = rng.standard_normal((3, 2, 8), np.float32), rng.standard_normal((3, 2), np.float32)
    lse[0], out[0] = -np.inf, 0
    parts = [np.full_like(out, np.nan), out], [np.full_like(lse, -np.inf), lse]
    merged, pull_back = jax.vjp(jaxkern.merge_attention, *parts)
    assert_same_bits(merged, (out, lse))
    d_outs, d_lses = pull_back((np.ones_like(out), np.ones_like(lse)))
    seen = np.isfinite(lse).astype(np.float32)
    assert_close(d_outs, [0 * out, seen[..., None] + 0 * out], 1e-6)
    assert_close(d_lses, [0 * seen, seen], 1e-5)


def test_wild_indices_spoil_only_their_own_sequences(implementation):
    p = problem([2, 2, 2, 2], [64, 9, 9, 30], heads=(1, 1), page=64, pages=1, q_offsets=[62, 0, 0, 28])
    expected = [x[np.r_[:2, 6:8]] for x in want(p)]
    wild = {
        "cu_q_lens": np.array([-9, 2, -(2**31), 6, 2**31 - 1], np.int32),
        "kv_lens": np.array([2**31 - 1, -(2**31), 9, 30], np.int32),
        "q_offsets": np.array([62, 2**31 - 1, -(2**31), 28], np.int32),
    }
    got = attend(p.floats, p.indices | wild, implementation=implementation, max_q_len=2)
    assert_close([np.asarray(x)[np.r_[:2, 6:8]] for x in got], expected, limit(p.q.dtype))


@pytest.mark.parametrize("soft_cap", [None, pytest.param(500.0, marks=[pytest.mark.slow, pytest.mark.sweep])])
def test_a_traced_scale_is_as_accurate_as_a_static_one(implementation, soft_cap):
    """The logits have a deviation of 100. A scale that was rounded into q would move the LSE by tenths."""
    p = problem(2, [60], heads=(4, 1), page=64, pages=1, scale=12.3, soft_cap=soft_cap)
    call = lambda scale: attend(p.floats, p.indices, scale=scale, soft_cap=soft_cap, implementation=implementation)
    (out, lse), wanted = jax.jit(call)(12.3), want(p)
    assert_close(out, wanted[0], 3e-3)
    assert_close(lse, wanted[1], 5e-5 if soft_cap else 1e-6)


def test_the_xla_gradient_does_nothing_of_the_pool_s_size_in_its_loops():
    """It once added up a whole pool for each block of the table, seen or not."""
    p, pool = problem(4, [100], pages=64), jax.ShapeDtypeStruct((5121, 16, 2, 64), "bfloat16")
    loss = lambda cache: jaxkern.paged_attention(p.q, cache, **p.indices, implementation="xla").astype("f4").sum()
    program = jax.jit(jax.grad(loss)).lower(jaxkern.PagedKVCache(pool, pool)).compile()
    made = collections.Counter(re.findall(r"= f32\[5121,16,2,64\]\S* ([a-z-]+)\(", program.as_text()))
    assert made["scatter"] == 2 and not made["add"] and made["broadcast"] + made["copy"] <= 2, made
