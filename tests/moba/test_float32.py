"""The Triton kernels of dense attention and MoBA in float32."""

import numpy as np
import pytest

import jaxkern
from tests.helpers import on_gpu
from tests.moba.cases import check_dense, check_moba, check_routing, documents, problem, random_blocks

pytestmark = pytest.mark.usefixtures("triton_on_hopper")


@pytest.mark.parametrize(("tokens", "dim", "deterministic"), [(70, 24, True), on_gpu(3001, 128, False)])
def test_dense(tokens, dim, deterministic):
    p = problem(tokens, heads=(2, 1), dim=dim, dtype="float32", segment_ids=documents([-3, tokens - 20, 17]))
    check_dense(p, "triton", deterministic=deterministic)


@pytest.mark.parametrize(("tokens", "dim", "size"), [(70, 16, 20), on_gpu(3001, 128, 128)])
def test_moba(tokens, dim, size):
    p = problem(tokens, heads=(2, 1), dim=dim, dtype="float32")
    check_routing(p, "triton", block_size=size, top_k=2)
    check_moba(p, random_blocks(p, size, 2), "triton", block_size=size)


def test_wider_heads_are_refused():
    x = np.zeros((1, 8, 1, 256), np.float32)
    with pytest.raises(ValueError, match="in heads of up to 128"):
        jaxkern.attention(x, x, x, implementation="triton")
