"""The Triton kernels of dense attention and MoBA in float32."""

import functools

import jax
import numpy as np
import pytest

import jaxkern
from reference import moba as reference
from tests.helpers import error_ratio, limit, on_gpu
from tests.moba.cases import check_dense, check_moba, check_routing, documents, problem, random_blocks

pytestmark = pytest.mark.usefixtures("triton_on_hopper")


@pytest.mark.parametrize(("tokens", "dim", "deterministic"), [(70, 24, True), on_gpu(3001, 128, False)])
def test_dense(tokens, dim, deterministic):
    p = problem(tokens, heads=(2, 1), dim=dim, dtype="float32", segment_ids=documents([-3, tokens - 20, 17]))
    check_dense(p, "triton", deterministic=deterministic)


HARD = {
    "large logits": lambda q, k, v, d: (30 * q, k, v, d),
    "near-equal values": lambda q, k, v, d: (q, k, v + 30 * v[:, :1], d),
    "near-equal keys": lambda q, k, v, d: (q, k + 10 * k[:, :1], v, d),
    "past float16": lambda q, k, v, d: (1e12 * q, 1e-12 * k, 1e9 * v, 1e-20 * d),
    "uneven channels": lambda q, k, v, d: (q * UNEVEN, k / UNEVEN, v * UNEVEN, d / UNEVEN),
    "a huge last value": lambda q, k, v, d: (q, k, v * np.where(LAST, 1e15, 1), d * ~LAST),
}
UNEVEN, LAST = np.logspace(0, 6, 128), np.arange(150)[:, None, None] == 149


@pytest.mark.slow
@pytest.mark.parametrize("name", HARD)
def test_dense_on_hard_inputs(name):
    q, k, v, d_out = (x.astype("f4") for x in HARD[name](*np.random.default_rng(0).normal(size=(4, 1, 150, 1, 128))))
    out, pull_back = jax.vjp(functools.partial(jaxkern.attention, implementation="triton"), q, k, v)
    got = out[:, :-1], *pull_back(d_out)
    with jax.enable_x64():
        out, pull_back = jax.vjp(lambda *x: reference.attention(*x)[0], *(x.astype("f8") for x in (q, k, v)))
        want = out[:, :-1], *pull_back(d_out.astype("f8"))
    errors = list(map(error_ratio, got, want))
    assert errors[0] < limit("float32")
    assert all(error < limit("float32", gradient=True) for error in errors[1:])


@pytest.mark.parametrize(("tokens", "dim", "size"), [(70, 16, 20), on_gpu(3001, 128, 128)])
def test_moba(tokens, dim, size):
    p = problem(tokens, heads=(2, 1), dim=dim, dtype="float32")
    check_routing(p, "triton", block_size=size, top_k=2)
    check_moba(p, random_blocks(p, size, 2), "triton", block_size=size)


def test_wider_heads_are_refused():
    x = np.zeros((1, 8, 1, 256), np.float32)
    with pytest.raises(ValueError, match="in heads of up to 128"):
        jaxkern.attention(x, x, x, implementation="triton")
