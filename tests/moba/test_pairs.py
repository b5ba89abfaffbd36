"""`attention` with `mask` and `bias`, against `jax.nn.dot_product_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern
from tests.helpers import assert_close, limit
from tests.moba.cases import problem

attention = functools.partial(jaxkern.attention, implementation="xla")


def operands(tokens, queries):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((2, n, h, 8), np.float32) for n, h in ((queries, 4), (tokens, 2), (tokens, 2))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "queries", "mask_shape", "bias_shape", "window"),
    [(9, 5, (2, 1, 1, 9), (4, 5, 9), None), (300, 300, (300, 300), (2, 4, 300, 1), 20), (6, 6, (2, 4, 6, 6), (), None)],
)
def test_results_and_gradients(tokens, queries, mask_shape, bias_shape, window):
    rng, back = np.random.default_rng(1), np.arange(queries)[:, None] - np.arange(tokens)
    mask, bias = rng.random(mask_shape) < 0.7, np.asarray(rng.standard_normal(bias_shape), np.float32)
    mask |= back == 0 if mask_shape[-2] > 1 else np.arange(tokens) == 0  # Every query sees some key.
    band = True if window is None else (back >= 0) & (back < window)
    full = lambda x: jnp.broadcast_to(x, (2, 4, queries, tokens))

    def ours(q, k, v, bias):
        return attention(q, k, v, mask=mask, bias=bias, causal=window is not None, window=window)

    def theirs(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, full(bias), full(mask & band))

    def with_gradients(f, *args):
        out, pull_back = jax.vjp(f, *args)
        return out, pull_back(out)

    with jax.default_matmul_precision("highest"):
        got, want = (
            jax.jit(with_gradients, static_argnums=0)(f, *operands(tokens, queries), bias) for f in (ours, theirs)
        )
    assert_close(got[0], want[0], limit("float32"))
    assert_close(got[1], want[1], limit("float32", gradient=True), floor=1.0)


def test_a_query_that_sees_nothing_gives_zeros_and_finite_gradients():
    mask, bias = np.arange(4)[:, None] != 1, np.where(np.arange(4) == 2, -np.inf, 0).astype(np.float32)[:, None]
    f = lambda *args: attention(*args[:3], mask=mask, bias=args[3], return_lse=True)
    (out, lse), pull_back = jax.vjp(f, *operands(4, 4), bias)
    assert not out[:, 1:3].any() and (lse[:, 1:3] == -np.inf).all() and np.isfinite(lse[:, ::3]).all()
    assert all(np.isfinite(x).all() for x in pull_back((jnp.ones_like(out), jnp.zeros_like(lse))))


def test_heads_and_rows_shard_and_map():
    args, bias = operands(4, 4), np.random.default_rng(1).standard_normal((4, 4, 4), np.float32)
    f = jax.jit(lambda q, k, v, mask: attention(q, k, v, mask=mask, bias=bias))
    mask = np.arange(4) <= np.array([1, 3]).reshape(2, 1, 1, 1)
    want = f(*args, mask)
    assert_close(jax.vmap(f)(*args, mask), want, limit("float32"))
    with jax.set_mesh(jax.make_mesh((2, 2), ("rows", "heads"), devices=jax.devices("cpu"))):
        got = f(*jax.device_put(args, P("rows", None, "heads")), mask)
    assert got.sharding.spec[:3] == ("rows", None, "heads")
    assert_close(got, want, limit("float32"))


def test_bad_ones_are_refused_and_the_kernels_say_why_they_are_not_used(kernels):
    p = problem(6)
    with pytest.raises(ValueError, match=r"mask has shape \(5, 6\); it should broadcast"):
        attention(*p[:3], mask=np.ones((5, 6), bool))
    with pytest.raises(ValueError, match="as bias"):
        attention(*p[:3], mask=np.triu(np.full((6, 6), -1e9, np.float32), 1))
    with pytest.raises(TypeError, match="bias has dtype bool"):
        attention(*p[:3], bias=np.ones((6, 6), bool))
    with pytest.raises(ValueError, match="the kernels take no mask or bias"):
        jaxkern.attention(*p[:3], mask=np.ones((6, 6), bool), implementation="mosaic")
