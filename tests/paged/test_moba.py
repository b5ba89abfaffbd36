"""`paged_moba_attention` equals the reference. Every `problem` has NaN in all its padding, and junk in its table."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from benchmarks import crossover, paged_moba
from jaxkern import PagedAttentionConfig, PagedKVCache
from jaxkern._moba.paged import parts
from tests.helpers import KERNELS, MOSAIC, assert_close, assert_same_bits, limit, on_gpu, run_example
from tests.paged.cases import problem
from tests.paged.moba_cases import agreeing, attend, check, check_gradients, exact, filled
from tests.paged.test_transforms import BY_HEAD, POOL, mesh_for

UNSPLIT = PagedAttentionConfig(blocks=1, tile_keys=64)  # Less to interpret.
marked = lambda mark: ["xla", *(pytest.param(*case.values, marks=[*case.marks, mark]) for case in KERNELS)]
XLA_AND_ON_A_GPU = marked(pytest.mark.gpu)


@pytest.mark.parametrize("implementation", marked(pytest.mark.slow), indirect=True)
def test_decode_with_blocks_that_a_group_shares_and_blocks_that_it_does_not(implementation):
    p = agreeing(problem(1, [400], heads=(4, 2), page=64, seed=1, block_size=64, top_k=2))
    gates = p.q[0, 0].reshape(2, 2, 64) @ p.k[p.table[0, :6]].astype(np.float32).mean(1).transpose(1, 2, 0)
    assert all(len(set(picks.ravel())) == 3 for picks in np.argsort(gates)[..., -2:])
    check(p, implementation, config=UNSPLIT)


@pytest.mark.parametrize("implementation", XLA_AND_ON_A_GPU, indirect=True)
def test_a_mixed_batch_in_turns(implementation):
    p = problem([1, 150, 0, 5], [100, 170, 40, 3], tokens=160, pages=11, block_size=32, top_k=2)
    check(p, implementation, config=PagedAttentionConfig(scratch_bytes=300_000))


@pytest.mark.sweep
@pytest.mark.parametrize("implementation", ["xla", MOSAIC], indirect=True)
@pytest.mark.parametrize(
    ("q_lens", "formats"),
    [(1, ("fp8", "turbo4")), on_gpu([70], ("turbo3", "nvfp4"))],
    ids=["decode", "prefill"],
)
def test_quantised_caches(implementation, q_lens, formats):
    p = agreeing(problem(q_lens, [130], heads=(4, 2), page=32, pages=5, block_size=32, top_k=2))
    check(p, implementation, *formats, config=UNSPLIT)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", KERNELS, indirect=True)
@pytest.mark.parametrize("seed", range(12))
def test_random_batches(implementation, seed):
    rng = np.random.default_rng(seed)
    pick = lambda *choices: choices[rng.integers(len(choices))]
    page, (group, kv_heads) = pick(8, 16, 48, 64), pick((1, 3), (3, 1), (4, 2), (8, 2))
    q_lens = pick(1, 4, [1, 0, 3, 1], [300, 1, 0, 90])
    options = {"block_size": page * pick(1, 2, 4), "top_k": pick(1, 3, 7), "dim": pick(64, 128, 256), "seed": seed}
    p = problem(q_lens, rng.integers(300, 3000, 4), heads=(group * kv_heads, kv_heads), page=page, **options)
    formats = pick((), ("turbo4", "fp8"), ("bf16", "turbo2")) if implementation == "mosaic" else ()
    check(agreeing(p), implementation, *formats)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, on_gpu(1000)], ids=["by block", "by query"])
def test_gradients_in_turns(monkeypatch, rows):
    monkeypatch.setattr(parts, "BY_QUERY_ROWS", rows)
    options = {"heads": (4, 2), "dim": 8, "page": 3, "dtype": "float32", "block_size": 6, "top_k": 2}
    p = agreeing(problem([9, 0, 5], [40, 7, 3], tokens=16, pages=15 + bool(rows), **options))
    check_gradients(p, "xla", config=PagedAttentionConfig(scratch_bytes=8000))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", KERNELS, indirect=True)
def test_gradients_through_the_kernels(implementation):
    check_gradients(problem(2, [100], heads=(1, 1), page=32, block_size=32, top_k=1), implementation)


def test_it_equals_moba_over_gather_kv_with_means_or_without():
    p = problem(3, [50, 20], heads=(2, 2), dim=8, page=4, dtype="float32", block_size=8, top_k=2, scale=-0.7)
    run = lambda cache: attend(p.q, cache, p.indices, implementation="xla", **p.options)
    got, (k, v) = run(filled(p.k, p.v)), jaxkern.gather_kv(p.cache, p.table)
    how = {"kv_lens": p.kv_lens, "return_lse": True, "implementation": "xla"}
    assert_close(got, jaxkern.moba_attention(p.q, k, v, **how, **p.options), limit(p.q.dtype))
    assert_same_bits(run(p.cache), got)


@pytest.mark.parametrize(
    ("implementation", "dtype"),
    [("xla", "float32"), pytest.param("mosaic", "bfloat16", marks=[pytest.mark.kernel, pytest.mark.slow])],
    indirect=["implementation"],
)
def test_rolled_back_drafts_a_shared_prefix_and_a_reused_page_of_nan(implementation, dtype):
    rng, options = np.random.default_rng(0), {"block_size": 16, "top_k": 1}
    normal = lambda *shape: rng.standard_normal((*shape, 2, 64), np.float32).astype(jnp.dtype(dtype))
    q, table = normal(2, 1), np.int32([[3, 0, 7, 5], [3, 9, 2, 4]])
    nan = np.full((12, 16, 2, 64), np.nan, q.dtype)

    def write(cache, row, positions, k):
        slots = np.full(32, -1)
        slots[: len(positions)] = table[row, np.array(positions) // 16] * 16 + np.array(positions) % 16
        return jaxkern.append_kv(cache, k.astype(q.dtype), normal(32), slots)

    cache = write(filled(nan, nan), 0, range(24), normal(32))
    cache = write(cache, 0, range(24, 44), normal(32) - 1e30 * q[0])  # Drafts, which would bar their blocks.
    cache = jaxkern.copy_pages(cache, table[0, 1], table[1, 1])  # The second sequence forks off after 24 tokens.
    for row in range(2):
        cache = write(cache, row, range(24, 56), normal(32) + q[row])
    indices = {"page_table": table, "kv_lens": np.int32([56, 56])}
    got = attend(q, cache, indices, implementation=implementation, config=UNSPLIT, **options)
    assert_close(got, exact(q, cache, indices, **options), limit(q.dtype))


def test_ties_go_to_the_lower_block_and_pages_outside_the_pool_are_not_seen():
    v = np.arange(4, dtype=np.float32).reshape(4, 1, 1, 1)
    indices = {"page_table": np.int32([[2, 1, 0, 3], [-1, 9, 0, 3], [0, 1, 2, 3]]), "kv_lens": np.int32([99, 4, -5])}
    out, lse = attend(
        np.ones((3, 1, 1, 1), np.float32), filled(0 * v, v), indices, block_size=1, top_k=2, implementation="xla"
    )
    assert_close((out.ravel(), jnp.exp(lse.ravel())), (np.float32([2, 3, 0]), np.float32([3, 1, 0])), 1e-6)


@pytest.mark.parametrize(("block_size", "top_k"), [(8, None), (8, 0), (8, -1), (8, 3), (2**40, 1)])
def test_picking_every_block_is_paged_attention(block_size, top_k):
    p = problem(2, [30], heads=(1, 1), dim=8, page=8, pages=4, dtype="float32")
    want = jaxkern.paged_attention(p.q, p.cache, return_lse=True, implementation="xla", **p.indices)
    assert_same_bits(attend(p.q, p.cache, p.indices, block_size=block_size, top_k=top_k, implementation="xla"), want)


@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (2, 0)])
def test_an_empty_batch(batch, tokens):
    indices = {"page_table": np.zeros((batch, 4), int), "kv_lens": np.zeros(batch, int)}
    q, cache = jnp.zeros((batch, tokens, 1, 64), jnp.bfloat16), PagedKVCache.create(1, 8, 1, 64, key_means=True)
    assert [x.shape for x in attend(q, cache, indices, block_size=8, top_k=1)] == [q.shape, q.shape[:-1]]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", XLA_AND_ON_A_GPU, indirect=True)
def test_vmap_over_caches_and_scales_in_64_bit_mode(implementation):
    problems = [problem(1, [70], heads=(2, 1), pages=5, seed=seed) for seed in range(2)]
    options, scales = {"block_size": 16, "top_k": 2}, np.float32([0.3, -0.1])
    calls = [(p.q, filled(p.k, p.v), p.indices) for p in problems]
    want = [exact(*args, scale=scale, **options) for args, scale in zip(calls, scales, strict=True)]
    stack = functools.partial(jax.tree.map, lambda *xs: np.stack(xs))
    call = lambda args, scale: attend(*args, scale=scale, implementation=implementation, **options)
    with jax.enable_x64():
        got = jax.jit(jax.vmap(call))(stack(*calls), scales)
    assert_close(got, stack(*want), limit(jnp.bfloat16))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_size": 24}, ValueError, "block_size is 24; it should be a multiple of the cache's page size, 16"),
        ({"block_size": 0}, ValueError, "block_size is 0; it should be at least 1"),
        ({"top_k": 1.5}, TypeError, "top_k is 1.5; it should be a Python integer"),
        ({"max_q_len": 1}, ValueError, "max_q_len is 1; without cu_q_lens"),
        ({"config": jaxkern.MobaConfig()}, TypeError, "it should be a PagedAttentionConfig"),
    ],
)
def test_bad_arguments(options, error, message):
    p = problem(2, [70])
    with pytest.raises(error, match=message):
        attend(p.q, p.cache, p.indices, **{"block_size": 16, "top_k": 1} | options)


@pytest.mark.parametrize(
    ("key_means", "dim", "top_k", "slower"),
    [(True, 64, 2, []), (False, 64, 2, ["key means"]), (True, 512, 2, ["routing"]), (True, 64, 65, ["routing"])],
)
def test_a_slower_step_says_so(monkeypatch, key_means, dim, top_k, slower):
    monkeypatch.setattr(
        parts, "attend", lambda _, batch, *__, **___: (batch.q, batch.q[..., 0].astype("f4"))
    )  # Quicker.
    cache = PagedKVCache.create(1, 8, 1, dim, key_means=key_means)
    args = jnp.zeros((1, 1, 1, dim), jnp.bfloat16), cache, np.zeros((1, 99), int), np.zeros(1, int)
    found = jaxkern.explain(jaxkern.paged_moba_attention, *args, block_size=8, top_k=top_k, device="H100")
    assert [step.part for step in found.fallbacks] == slower


@pytest.mark.slow
def test_a_prefill_inside_shard_map():
    p = problem(40, [70, 50], dim=8, page=4, dtype="float32", block_size=8, top_k=2)
    mesh, specs = mesh_for("xla", jax.sharding.AxisType.Auto), (BY_HEAD, POOL, jax.P("data"))
    call = functools.partial(attend, implementation="xla", **p.options)
    got = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=BY_HEAD))(p.q, p.cache, p.indices)
    assert_close(got, exact(p.q, p.cache, p.indices, **p.options), limit(p.q.dtype))


@pytest.mark.slow
def test_the_manual_s_example_serves_what_moba_gives():
    names = run_example("docs/moba.md", 0, 1)
    assert_close(names["served"], names["step"], limit(jnp.bfloat16))


@pytest.mark.slow
def test_the_chart_of_decode_has_every_context(tmp_path):
    pytest.importorskip("matplotlib")
    entries = {"jaxkern": {"us": 9, "run": {"device": "a card"}}}
    crossover.draw([{"name": case.name, "entries": entries} for case in paged_moba.cases()], tmp_path)
    assert re.findall(r">(\d+)K<", (tmp_path / crossover.DECODE_CHART).read_text("utf-8")) == ["2", "8", "32", "128"]
