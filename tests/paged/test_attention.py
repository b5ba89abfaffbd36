"""`paged_attention` and `merge_attention` against the reference."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern._paged import xla
from tests.helpers import TRITON, assert_close, limit, on_gpu, run_example
from tests.paged.cases import attend, check, check_gradients, exact, problem, want

Config = jaxkern.PagedAttentionConfig


def test_a_long_context_among_short_ones_is_split(implementation):
    p = problem(1, [400, 30, 300], heads=(2, 1), page=64, sinks=True, dtype="float16")
    check(p, implementation, config=Config(blocks=6, min_split_keys=64))


def test_a_prefill_chunk_at_any_offset_goes_round_the_rings(implementation):
    p = problem(50, [420], heads=(2, 1), dim=128, page=64, q_offsets=[333], window=290, soft_cap=2.0)
    check(p, implementation, config=Config(tile_keys=64, blocks=1))


@pytest.mark.slow
@pytest.mark.parametrize("blocks", [1, 8])
def test_prefill_by_three_consumers(kernels, monkeypatch, blocks):
    """As long prefills of narrow heads have. No other test has these shapes."""
    monkeypatch.setattr("jaxkern._paged.mosaic.launch.THIRD_CONSUMER_ROWS", 1)
    p = problem(71, [403], heads=(3, 1), dim=64, page=16, sinks=True, window=300)
    check(p, "mosaic", config=Config(blocks=blocks, min_split_keys=64))


@pytest.mark.parametrize(
    ("dim", "options"),
    [pytest.param(64, {"window": 70}, marks=pytest.mark.slow), on_gpu(128, {"causal": False}), on_gpu(256, {})],
)
def test_two_blocks_share_the_gradient_of_a_tile_of_keys(kernels, monkeypatch, dim, options):
    """As in few waves of long blocks. No other test has these shapes."""
    monkeypatch.setattr("jaxkern._paged.mosaic.page_gradient._STEPS_FOR_EACH_WAVE", 0)
    check_gradients(problem(83, [131], heads=(3, 1), dim=dim, page=64, **options), "mosaic")


WIDEST = {"xla": 512, "mosaic": 512, "triton": 256}


@pytest.mark.slow
def test_the_widest_head(implementation):
    check(problem(65, [130], heads=(1, 1), dim=WIDEST[implementation], page=64), implementation)


@pytest.mark.parametrize("implementation", ["xla", TRITON], indirect=True)
def test_an_odd_head_size_with_a_cap_too_large_to_matter(implementation):
    check(problem([1, 70], [600, 90], dim=40, page=5, soft_cap=1e9), implementation)


@pytest.mark.parametrize("implementation", [TRITON], indirect=True)
def test_a_hole_among_tiles_that_need_no_other_mask(implementation):
    """One hole is at the end of a tile. The other is among the second lot of pages that the kernel searches."""
    p = problem(1, [800, 800], heads=(1, 1), page=1)
    p.table[0, 127], p.table[1, 600] = -1, 10**9
    lse = check(p, implementation, config=Config(blocks=1))[1]
    np.testing.assert_allclose(lse, want(p)[1], atol=1e-4)  # One key in 800 is within the usual limit.


def test_gradients_with_a_window_and_a_cap(implementation):
    check_gradients(
        problem(50, [100], heads=(3, 1), dim=256, page=64, pages=2, window=40, soft_cap=2.0), implementation
    )


@pytest.mark.sweep
def test_gradients_of_the_widest_head(implementation):
    check_gradients(
        problem(2, [9], heads=(2, 1), dim=WIDEST[implementation], page=64, pages=1, causal=False, window=3),
        implementation,
    )


@pytest.mark.slow
@pytest.mark.sweep
def test_random_ragged_batches(implementation):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        q_lens, kv_lens = rng.choice([0, 1, 2, 19, 40], 4).tolist(), rng.integers(0, 330, 4)
        sizes = {"tokens": 160, "pages": 20, "heads": (6, 2), "q_offsets": rng.integers(-20, 300, 4)}
        check_gradients(
            problem(q_lens, kv_lens, seed=seed, window=37, sinks=True, **sizes), implementation, max_q_len=40
        )


@pytest.mark.slow
def test_float32_over_several_blocks_and_groups(monkeypatch):
    monkeypatch.setattr(xla, "GROUP_ELEMENTS", 2**16)
    p = problem([1, 200, 30], [600, 300, 10], dim=20, page=5, dtype="float32", sinks=True, soft_cap=4.0, scale=0.4)
    check_gradients(p, "xla")


def test_the_xla_form_and_its_gradients_take_linear_memory():
    tokens, shaped = 2**18, jax.ShapeDtypeStruct
    q, pool = shaped((tokens, 2, 64), np.float32), shaped((tokens // 16, 16, 1, 64), np.float32)
    loss = lambda *args: jaxkern.paged_attention(*args, implementation="xla").sum()
    args = q, jaxkern.PagedKVCache(pool, pool), shaped((tokens // 16,), np.int32), shaped((), np.int32)
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * 4 * q.size  # The scores would be 4096 times q.


def test_the_cache_is_cast_to_the_dtype_of_q_even_if_that_is_float64():
    p = problem([3, 1, 1, 1, 1], [20] * 5, dim=8)
    p.q, p.v = p.q.astype(np.float64), p.v.astype(np.float16)
    with jax.enable_x64():
        with jax.numpy_rank_promotion("raise"):
            got = attend(p.floats, p.indices, implementation="xla")
        p.k, p.v = p.k.astype(np.float64), p.v.astype(np.float64)
        assert_close(got, want(p), 1e-12)


@pytest.mark.sweep
def test_a_traced_scale_may_be_negative_and_has_a_gradient(implementation):
    p = problem([3], [20], tokens=4)
    loss = lambda f, scale: jnp.sum(f(p.floats, p.indices, scale=scale)[0].astype(jnp.float32) ** 2)
    ours = functools.partial(attend, implementation=implementation)
    got, wanted = (jax.jit(jax.value_and_grad(functools.partial(loss, f)))(-0.2) for f in (ours, exact))
    assert_close(got, wanted, limit(p.q.dtype, gradient=True))


@pytest.mark.sweep
def test_two_halves_of_a_context_merge_into_the_whole(implementation):
    """The sink goes with a half that sees no key in the second sequence."""
    p = problem(2, [60, 20], pages=4, sinks=True)
    run = lambda sinks, first: attend(
        (*p.floats[:3], sinks),
        {"page_table": p.table[:, first:][:, :2], "kv_lens": p.kv_lens - 16 * first},
        q_offsets=p.kv_lens - 2 - 16 * first,
        implementation=implementation,
    )
    outs, lses = zip(run(np.full_like(p.sinks, -np.inf), 0), run(p.sinks, 2), strict=True)
    assert_close(jaxkern.merge_attention(outs, lses), want(p), limit(p.q.dtype))
    assert_close(jaxkern.merge_attention(np.stack(outs), np.stack(lses)), want(p), limit(p.q.dtype))


def test_nothing_to_attend(implementation):
    p = problem([2], [5], heads=(1, 1), page=64)
    run = functools.partial(jaxkern.paged_attention, cache=p.cache, return_lse=True, implementation=implementation)
    assert run(p.q[None, :0], page_table=p.table, kv_lens=p.kv_lens)[0].shape == (1, 0, 1, 64)
    no_sequences = {"page_table": p.table[:0], "kv_lens": p.kv_lens[:0], "cu_q_lens": np.zeros(1, int)}
    for indices in (no_sequences, p.indices | {"page_table": p.table[:, :0]}):
        out, lse = run(p.q, **indices)
        assert not np.any(out) and np.all(lse == -np.inf)


def test_the_manual_s_example_runs():
    names = run_example("docs/paged-attention.md")
    assert names["lengths"].tolist() == [22, 22] and np.all(names["out"] == 1)


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_one_sequence_needs_no_batch_axis(self):
        p = problem(3, [20])
        got = self.variant(lambda *args: jaxkern.paged_attention(*args))(p.q[0], p.cache, p.table[0], p.kv_lens[0])
        assert_close(got, want(p)[0][0], limit(p.q.dtype))
