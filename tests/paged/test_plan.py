"""The kernels' plan, which is plain JAX and so can be checked on far more batches than the interpreter has time for."""

import functools

import jax
import numpy as np
import pytest

from jaxkern._paged import plan
from jaxkern._paged.batch import Options, Sequences, owners


def items(sequences, options, group, tiling):
    rows = np.asarray(_planner(options, group, tiling)(sequences))
    return [(index, item) for index, item in enumerate(plan.Item(*row) for row in rows) if item.rows]


@functools.cache
def _planner(*static):
    return jax.jit(lambda sequences: plan.plan(sequences, *static))


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 21), (False, 50)])
def test_each_visible_pair_is_covered_once_and_no_step_is_idle(causal, window):
    options, group = Options(causal, window, 1.0, None, max_q_len=20, ragged=True), 3
    tiling = plan.Tiling(rows=16, keys=16, align=4, tiles=options.tile_bound(4, 80, group, 16), max_runs=24)
    for seed in range(100):
        rng = np.random.default_rng(seed)
        q_len, q_offset, kv_len = (rng.integers(*span, 4, np.int32) for span in ((0, 21), (-20, 200), (0, 200)))
        position, key = q_offset[:, None, None] + np.arange(64)[:, None] // group, np.arange(256)
        sees = (np.arange(64)[:, None] < group * q_len[:, None, None]) & (key < kv_len[:, None, None])
        sees &= ((key <= position) | (not causal)) & (position - key < (window or 999))
        covered, written = np.zeros(sees.shape, int), np.zeros((4, 64), int)
        for index, item in items(Sequences(q_len.cumsum() - q_len, q_len, q_offset, kv_len), options, group, tiling):
            rows = item.sequence, slice(item.first_row, item.first_row + 16)
            covered[*rows, item.first_key : item.first_key + 16 * item.steps] += 1
            written[rows] += item.split == 0
            assert item.splits == 1 or index < tiling.max_runs
            if sees[rows].any():
                assert all(sees[*rows, item.first_key + 16 * step :][:, :16].any() for step in range(item.steps))
        assert (covered[sees] == 1).all()
        assert (written[np.arange(64) < group * q_len[:, None]] == 1).all()


@pytest.mark.parametrize("size", [1, 4, 50, 3000])
def test_items_are_dealt_out_in_order(size):
    counts = np.random.default_rng(0).integers(0, 4, size, np.int32)
    owner, rank, needed = map(np.asarray, jax.jit(owners, static_argnums=1)(counts, int(counts.sum()) + 2))
    assert list(zip(owner[needed], rank[needed], strict=True)) == [
        (i, r) for i in range(size) for r in range(counts[i])
    ]
    assert owner.max() < size


def test_no_run_of_a_large_batch_is_over_half_of_a_block_s_share():
    kv_len = np.array([4096] * 63 + [32768], np.int32)
    sequences = Sequences(np.arange(64, dtype=np.int32), np.ones(64, np.int32), kv_len - 1, kv_len)
    tiling = plan.Tiling(rows=64, keys=128, align=16, tiles=64, max_runs=16).in_waves(capacity=32768)
    steps = [item.steps for _, item in items(sequences, Options(True, None, 1.0, None, 1, False), 4, tiling)]
    assert sum(steps) == kv_len.sum() // 128 and max(steps) <= sum(steps) / 16 / 2


def test_a_long_context_takes_most_of_the_blocks():
    kv_len = np.array([300] * 7 + [100_000], np.int32)
    sequences = Sequences(np.arange(8, dtype=np.int32), np.ones(8, np.int32), kv_len - 1, kv_len)
    tiling = plan.Tiling(rows=64, keys=128, align=16, tiles=8, max_runs=32)
    found = [item for _, item in items(sequences, Options(True, None, 1.0, None, 1, False), 4, tiling)]
    assert [item.sequence for item in found] == [7] * 31 + list(range(7))
    assert max(item.steps for item in found) == 26


@pytest.mark.parametrize(("count", "splits"), [(64, 1), (70, 3), (40, 3), (8, 8)])
def test_a_kernel_bound_by_arithmetic_gets_waves_that_are_nearly_full(count, splits):
    kv_len = np.full(count, 4096, np.int32)
    sequences = Sequences(np.arange(count, dtype=np.int32), np.ones(count, np.int32), kv_len - 1, kv_len)
    tiling = plan.Tiling(rows=8, keys=64, align=16, tiles=count, max_runs=66, startup=256).in_waves(capacity=4096)
    found = [item for _, item in items(sequences, Options(True, None, 1.0, None, 1, False), 4, tiling)]
    assert {item.splits for item in found} == {splits} and sum(item.steps for item in found) == count * 64
