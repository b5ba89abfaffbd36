"""`moba_attention` on a given selection, with gradients from both results."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern._moba.lists import Box, invert
from jaxkern._moba.sums import PartialSums
from reference import moba as reference
from tests.helpers import TRITON, assert_close, assert_same_bits, limit, on_triton_gpu, only_kernels, upcast
from tests.moba.cases import check_moba, check_routing, compare, documents, problem, random_blocks, results, select


@pytest.mark.slow
def test_a_block_that_all_pick_and_one_that_none_picks(implementation):
    """The busy block's list takes two runs."""
    p = problem(400, queries=140, dim=128)
    blocks, config = np.zeros((1, 140, 1, 1), int), jaxkern.MobaConfig(run_length=130)
    _, (_, dk, dv) = check_moba(p, blocks, implementation, block_size=128, config=config)
    assert not np.any(dk[0, 128:256]) and not np.any(dv[0, 128:256])


@pytest.mark.slow
def test_documents_padding_and_a_careless_selection_in_several_boxes(implementation):
    p = problem(300, queries=41, heads=(4, 2), segment_ids=documents([-5, 205, -4, 86]), kv_lens=[230])
    config = jaxkern.MobaConfig(workspace_bytes=25 * 4 * 128)
    check_moba(p, random_blocks(p, 64, 2), implementation, block_size=64, config=config)


@pytest.mark.slow
def test_one_query_reads_only_its_chosen_blocks(implementation):
    p = problem(1000, queries=1, heads=(2, 1), kv_lens=[900, 0])
    blocks = np.broadcast_to([[3, 1], [1, -1]], (2, 1, 2, 2))
    (want, _), _ = results(functools.partial(reference.moba_attention, blocks=blocks, block_size=192), upcast(p), False)
    p.v[:, :192] = p.v[:, 384:576] = np.nan
    got = jaxkern.moba_attention(
        *p[:3], block_size=192, top_k=2, blocks=blocks, **p.indices, implementation=implementation
    )
    assert_close(got, want, limit(p.q.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "block_size"),
    [
        ("xla", 1),
        ("xla", 48),
        ("xla", 100),
        pytest.param("mosaic", 64, marks=pytest.mark.gpu),
        pytest.param("triton", 64, marks=pytest.mark.triton),
    ],
    indirect=["implementation"],
)
def test_documents_of_781_and_1267_tokens(implementation, block_size):
    dtype, dim = ("float32", 8) if implementation == "xla" else ("bfloat16", 64)
    p = problem(2048, queries=1400, dim=dim, dtype=dtype, segment_ids=documents([781, 1267]))
    blocks = check_routing(p, implementation, block_size=block_size, top_k=3)
    (out, _), _ = check_moba(p, blocks, implementation, block_size=block_size, gradients=block_size in (48, 64))
    alone = (x[:, -1267:] for x in p[:3])
    want = jaxkern.moba_attention(*alone, block_size=block_size, top_k=3, implementation=implementation)
    assert_close(out[:, -1267:], want, limit(dtype))


@pytest.mark.parametrize("implementation", [TRITON], indirect=True)
@pytest.mark.parametrize("dim", [20, 136])
def test_odd_head_sizes(implementation, dim):
    p = problem(330, queries=50, heads=(3, 1), dim=dim)
    check_moba(p, check_routing(p, implementation, block_size=64, top_k=2), implementation, block_size=64)


@pytest.mark.slow
@pytest.mark.sweep
def test_small_blocks_that_all_pick_with_deterministic_gradients_and_a_traced_scale(implementation):
    """The first block's list takes two runs."""
    p = problem(170, queries=140, heads=(4, 1), dim=24, scale=-0.3)
    check_moba(
        p,
        np.zeros((1, 140, 4, 1), int),
        implementation,
        block_size=17,
        deterministic=True,
        config=jaxkern.MobaConfig(run_length=1),
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("block_size", "dim"), [(16, 64), (100, 128), (130, 256)])
@only_kernels
def test_blocks_that_end_within_a_tile(implementation, block_size, dim):
    p = problem(3 * block_size + 9, queries=20, dim=dim, segment_ids=documents([-3, 3 * block_size + 6]))
    check_moba(p, random_blocks(p, block_size, 2), implementation, block_size=block_size)


@pytest.mark.parametrize("seed", range(2))
def test_partial_sums_give_each_run_rows_of_its_own_and_lose_nothing(seed):
    rng, box, size, slots = np.random.default_rng(seed), Box(2, 30, 2, 2, 1), 3, 4
    picked = rng.choice(np.arange(-1, slots), (*box.shape, 1), p=[0.1, 0.6, 0.2, 0.1, 0])
    partials, values = PartialSums(box, slots * size, size, run_length=4 + seed), rng.integers(1, 9, (99, size, 1))

    @jax.jit
    def run(picked):
        lists = invert(picked, jnp.tile(jnp.arange(slots) * size, (2, 1)), box, (0, 0, 0), partials.run_length)
        return lists, partials.targets(lists)

    lists, targets = jax.device_get(run(picked))
    want, sums = (
        np.zeros((2, slots * size, 2, 1)),
        np.zeros((2 * slots * size * 2 + partials.spare_rows, 1), np.float32),
    )
    for (_, count, batch, head, key), (first, step), value in zip(lists.runs, targets, values, strict=False):
        if count:
            rows = first + step * np.arange(size)
            assert not sums[rows].any()
            sums[rows] = value
            want[batch, key : key + size, head] += value
    np.testing.assert_array_equal(
        jax.jit(partials.fold)(lists, sums).ravel(), np.pad(want.ravel(), (0, partials.spare_rows))
    )


@pytest.mark.sweep
def test_more_than_512_blocks(implementation):
    p = problem(64 * 530 + 5, queries=9)
    check_moba(p, select(p, implementation, block_size=64, top_k=4), implementation, block_size=64)


@pytest.mark.sweep
@pytest.mark.parametrize(("block_size", "top_k"), [(64, None), (64, 2), (2**40, 1)])
def test_a_dense_setting_is_dense_attention(implementation, block_size, top_k):
    options = {"block_size": block_size, "top_k": top_k, "return_lse": True, "implementation": implementation}
    compare(functools.partial(jaxkern.moba_attention, **options), reference.attention, problem(150), gradients=False)


def test_a_negative_scale_does_not_turn_the_routing_round():
    p, options = problem(40, dim=8, dtype="float32"), {"block_size": 4, "scale": -0.5}
    want = reference.moba_attention(*p[:3], reference.moba_select(*p[:2], block_size=4, top_k=2), **options)[0]
    assert_close(jaxkern.moba_attention(*p[:3], top_k=2, implementation="xla", **options), want, limit("float32"))
    weights = np.asarray(jaxkern.moba_weights(*p[:2], top_k=2, **options))  # A GPU's `@` would round to TF32.
    assert_close(weights[0, :, 0] @ p.v[0, :, 0], want[0, :, 0], limit("float32"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_problems_in_the_xla_form(seed, monkeypatch):
    monkeypatch.setattr("jaxkern._moba.xla.CHUNK_ELEMENTS", 2000)
    rng = np.random.default_rng(seed)
    ids, lengths = rng.integers(-1, 3, (3, 6)).repeat(9, 1), rng.integers(-5, 70, 3)
    p = problem(
        54, queries=int(rng.integers(20, 55)), heads=(4, 2), dim=5, dtype="float32", segment_ids=ids, kv_lens=lengths
    )
    size = int(rng.integers(2, 6))
    check_routing(p, "xla", block_size=size, top_k=2)
    check_moba(p, random_blocks(p, size * 3, 3), "xla", block_size=size, scale=0.7)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "heads", "block_size", "top_k", "dtype"),
    [
        (64, (3, 1), 128, 32, "float16"),
        (128, (2, 2), 512, 3, "bfloat16"),
        (128, (2, 1), 192, 2, "bfloat16"),
        (256, (4, 2), 128, 3, "bfloat16"),
        (64, (4, 1), 16, 64, "bfloat16"),
        (128, (4, 2), 32, 28, "bfloat16"),
        (96, (2, 1), 200, 2, "float16"),
        (256, (2, 1), 100, 3, "bfloat16"),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
@only_kernels
def test_sweep(implementation, dim, heads, block_size, top_k, dtype, deterministic):
    p = problem(3001, heads=heads, dim=dim, dtype=dtype, segment_ids=documents([3001], [-70, 781, 1500, -2, 1, 647]))
    blocks = random_blocks(p, block_size, top_k)
    blocks[..., 0] = 0
    check_moba(p, blocks, implementation, block_size=block_size, deterministic=deterministic)


@pytest.mark.gpu
@only_kernels
def test_what_the_manual_calls_reproducible_is(implementation):
    if implementation == "triton" and not on_triton_gpu():
        pytest.skip("the interpreter always repeats itself")
    p = problem(4096, heads=(4, 2), dim=128)

    @jax.jit
    def run(q, k, v, d_out):
        out, pull_back = jax.vjp(functools.partial(jaxkern.attention, implementation=implementation), q, k, v)
        options = {"block_size": 128, "top_k": 7, "return_lse": True, "implementation": implementation}
        return out, pull_back(d_out)[1:], jaxkern.moba_attention(q, k, v, **options)

    first = run(*p[:4])
    for _ in range(20):
        assert_same_bits(run(*p[:4]), first)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [None, {"block_size": 32, "top_k": 7}], ids=["dense", "moba"])
def test_deterministic_gradients_repeat(implementation, sizes):
    if implementation == "triton" and not on_triton_gpu():
        pytest.skip("the interpreter always repeats itself")
    p = problem(8192, heads=(8, 2), dim=128, scale=0.1)
    p.q[..., 0], p.k[:, :32, :, 0] = 4, 4  # Every query picks the first block.
    f = jaxkern.attention if sizes is None else functools.partial(jaxkern.moba_attention, **sizes)
    f = functools.partial(f, deterministic=True, return_lse=True, implementation=implementation)
    run = jax.jit(lambda p: results(f, p, gradients=True))
    first = run(p)
    for _ in range(20):
        assert_same_bits(run(p), first)
