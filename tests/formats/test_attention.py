"""Attention over a quantised cache equals the reference over its decoded values."""

import dataclasses

import jax
import numpy as np
import pytest

from jaxkern import PagedAttentionConfig
from tests.formats.cases import attend, check, check_gradients, quantize
from tests.helpers import assert_close, limit, run_example
from tests.paged.cases import problem, want

SPLIT = PagedAttentionConfig(blocks=2, min_split_keys=64)


@pytest.mark.slow
def test_decode_with_split_contexts_holes_and_sinks(implementation):
    p = problem(1, [200, 0, 5], heads=(6, 2), dim=128, sinks=True)
    p.table[0, 3] = -1
    check(p, "turbo4", "nvfp4", implementation, config=SPLIT)


def test_drafts_with_a_window_and_a_cap(implementation):
    p = problem(3, [90, 2], heads=(5, 1), dim=64, page=8, dtype="float16", window=20, soft_cap=2.0)
    check(p, "turbo8", "turbo3", implementation)


@pytest.mark.slow
def test_logits_that_keep_growing_past_float16_s_range(implementation):
    p = problem(1, [260], heads=(1, 1), dim=64)
    growth = np.repeat([0, 0.1, 0.25, 2, 2.1], 64)[: 16 * 17].reshape(17, 16, 1, 1)
    p.k[p.table[0, :17]] += (growth * p.q[0, 0].astype(np.float32)).astype(p.k.dtype)
    check(p, "bf16", "fp8", implementation, config=PagedAttentionConfig(blocks=1))


@pytest.mark.slow
def test_decode_gives_the_softmax_of_huge_logits(implementation):
    """Each head's largest logit has another size, and the last head's are all far below zero."""
    peaks = np.float32([[1e7], [2.1e7], [2.7e7], [5e7], [1.3e8], [1e10], [1e25], [-3e7]])
    p = problem(1, [70], heads=(8, 1), dim=64)
    p.k[..., 0], p.q[0, 0, :, 0] = 8, [0] * 7 + [-8]
    keys = p.k[p.table[0, :5]].astype(np.float32).reshape(-1, 64)[:70]
    p.q[0, 0] = p.q[0, 0] * peaks / ((p.q[0, 0].astype(np.float32) @ keys.T).max(1, keepdims=True) / 8)
    _, lse = check(p, "bf16", "turbo4", implementation)
    np.testing.assert_allclose(lse.ravel(), peaks.ravel(), rtol=3e-2)


@pytest.mark.slow
def test_a_mixed_batch_in_passes_with_gradients(implementation):
    p = problem([20, 1, 18], [45, 30, 18], heads=(4, 1), dim=64, page=24, sinks=True, tokens=40)
    check_gradients(p, "fp8", "turbo2", implementation, config=PagedAttentionConfig(blocks=1, scratch_bytes=40_000))


def test_float32_queries_on_a_cache_that_the_kernels_do_not_take():
    p = problem([2, 7], [11, 30], heads=(2, 1), dim=32, page=3, dtype="float32", causal=False, window=5)
    check(p, "turbo3", "fp32", "xla")


@pytest.mark.sweep
def test_64_bit_mode_and_strict_ranks(implementation):
    p = problem(1, [20], heads=(2, 1), dim=64, sinks=True)
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"):
        cache, decoded = quantize(p, "fp8", "turbo2")
        got = attend(p, cache, p.q, p.sinks, implementation=implementation)
    assert_close(got, want(decoded), limit(p.q.dtype))


@pytest.mark.sweep
def test_queries_and_keys_far_outside_float16_s_range(implementation):
    p = problem(1, [70, 9], heads=(2, 1), dim=64)
    huge = lambda x, factor: (x.astype(np.float32) * factor).astype(x.dtype)
    check(
        dataclasses.replace(p, q=huge(p.q, 1e-12), k=huge(p.k, 1e12), v=huge(p.v, 1e4)),
        "turbo8",
        "turbo2",
        implementation,
    )
    check(
        dataclasses.replace(p, q=huge(p.q, 1e5), k=huge(p.k, 1e-5), v=huge(p.v, 1e-20)),
        "turbo2",
        "turbo8",
        implementation,
    )


def test_the_manual_s_example_runs():
    names = run_example("docs/kv-formats.md")
    assert_close(names["out"], np.ones((1, 1, 8, 128)), 0.1)
