"""`moba_select`. Attention is tested apart, on a given selection, since near-ties can flip."""

import numpy as np
import pytest

import jaxkern
from tests.helpers import only_kernels
from tests.moba.cases import check_routing, documents, problem, select


def test_packed_documents_and_grouped_heads(implementation):
    p = problem(600, queries=200, heads=(2, 1), segment_ids=documents([-3, 430, -7, 160]))
    check_routing(p, implementation, block_size=64, top_k=3)


def test_more_than_512_blocks(implementation):
    check_routing(problem(64 * 520, queries=3), implementation, block_size=64, top_k=9)


@pytest.mark.slow
def test_64_picks_of_small_blocks_with_padded_heads(implementation):
    check_routing(problem(20 * 140, queries=3, dim=24), implementation, block_size=20, top_k=64)


def test_ties_go_to_the_lower_index(implementation):
    p = problem(64 * 70, queries=2)
    gates = np.zeros(70)
    gates[[68, 66, 65, 40, 3]] = 2, 1, 1, 1, 1
    q, k = np.zeros_like(p.q), np.zeros_like(p.k)
    q[0, 0], k[0, :, 0, 0] = 1, gates.repeat(64)
    picks = select(p._replace(q=q, k=k), implementation, block_size=64, top_k=4)
    np.testing.assert_array_equal(np.sort(picks[0, :, 0]), [[3, 40, 65, 68], [0, 1, 2, 3]])


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1.0), ("float16", 2.0**-9)])
def test_gates_that_differ_in_their_21st_bit(implementation, dtype, size):
    p = problem(64 * 5, queries=1, dtype=dtype)
    q, k = np.zeros_like(p.q), np.zeros_like(p.k)
    q[..., 0], k[0, :, 0, 0] = 1, size
    k[0, ::64, 0, 0], k[0, 1::64, 0, 0] = size / 128, size * 2.0**-15 * np.array([1, 2, 3, 2, 0])
    assert select(p._replace(q=q, k=k), implementation, block_size=64, top_k=1).item() == 2


@pytest.mark.parametrize("top_k", [None, 0, -1, 3, 40])
def test_a_dense_setting_picks_every_earlier_block(implementation, top_k):
    picks = select(problem(200, segment_ids=documents([150, -10, 40])), implementation, block_size=64, top_k=top_k)
    block, earlier = np.arange(max(top_k or 0, 3)), np.r_[np.arange(150) // 64, np.zeros(50)][:, None]
    np.testing.assert_array_equal(picks[0, :, 0], np.where(block < earlier, block, -1))


def test_top_k_1_with_three_blocks_is_sparse(implementation):
    p = problem(192, queries=8)
    picks = check_routing(p, implementation, block_size=64, top_k=1)
    weights = np.asarray(jaxkern.moba_weights(p.q, p.k, block_size=64, top_k=1))
    np.testing.assert_array_equal(
        weights.reshape(8, 3, 64).any(2), (np.arange(3) == picks[0, :, 0]) | [False, False, True]
    )
    out = jaxkern.moba_attention(*p[:3], block_size=64, top_k=1, implementation=implementation)
    np.testing.assert_allclose(np.float32(out[0, :, 0]), weights[0, :, 0] @ np.float32(p.v[0, :, 0]), atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "heads", "block_size", "top_k", "dtype"),
    [
        (64, (3, 1), 64, 32, "bfloat16"),
        (128, (2, 2), 128, 7, "float16"),
        (256, (4, 2), 192, 12, "bfloat16"),
        (128, (4, 1), 16, 64, "bfloat16"),
        (256, (2, 1), 50, 40, "float16"),
    ],
)
@only_kernels
def test_sweep(implementation, dim, heads, block_size, top_k, dtype):
    ids = documents([9001], [-70, 781, 5000, -2, 1, 3147])
    p = problem(9001, queries=3000, heads=heads, dim=dim, dtype=dtype, segment_ids=ids, kv_lens=[9001, 7000])
    check_routing(p, implementation, block_size=block_size, top_k=top_k)
