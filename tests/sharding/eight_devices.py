"""What `test_eight_devices.py` runs. Each case gives a function, its arguments, and how they are sharded."""

import dataclasses
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from tests.block import cases
from tests.block.cases import normal
from tests.helpers import assert_close, limit

TOKENS, HEADS = P("data", None, "model"), P("data", "model")
SIZES = (16, 4, 8, 4, 4)
IDS = np.array([[0, 0, 1, 1, 1], [-1, 0, 0, 0, 0]])


def _tokens(*heads):
    return [normal(i, (2, 5, count, 8)) for i, count in enumerate(heads)]


def delta_rule():
    gate = np.abs(normal(3, (2, 5, 8))).clip(0, 1)
    f = lambda *args: jaxkern.gated_delta_rule(*args, normalize_qk=True, segment_ids=IDS)
    return f, (*_tokens(4, 4, 8), -gate, gate, normal(4, (2, 8, 8, 8))), (*[TOKENS] * 5, HEADS)


def block():
    p, x, state = cases.inputs(SIZES, jnp.float32, (2,), 5)
    p = dataclasses.replace(p, v_proj=cases.adapted(p.v_proj, rank=3), out_proj=cases.adapted(p.out_proj, rank=3))
    specs = p.partition_specs("model"), P("data"), jaxkern.GatedDeltaNetState(TOKENS, TOKENS, TOKENS, HEADS)
    return lambda *args: jaxkern.gated_delta_net(*args, segment_ids=IDS), (p, x, state), specs


def ragged_block():
    p, x, _ = cases.inputs(SIZES, jnp.float32, (), 2)
    pool_specs = jaxkern.GatedDeltaNetState(*[P(None, None, "model")] * 3, P(None, "model"))
    f = lambda *args: jaxkern.ragged_gated_delta_net(*args, np.arange(3), np.array([2, 0]), max_seqlen=1)
    return f, (p, x, cases.state(p, (3,), jnp.float32)), (p.partition_specs("model"), P(), pool_specs)


def paged_attention():
    def f(q, k_pages, v_pages):
        cache = jaxkern.PagedKVCache.from_arrays(k_pages, v_pages)
        return jaxkern.paged_attention(q, cache, np.array([[0, 1], [1, 0]]), np.array([9, 6]))

    return f, _tokens(8, 4, 4), (TOKENS, *[P(None, None, "model")] * 2)


def moba():
    f = lambda *args: jaxkern.moba_attention(*args, block_size=1, top_k=1, segment_ids=IDS)
    return f, _tokens(8, 4, 4), (TOKENS,) * 3


def attention():
    return lambda *args: jaxkern.attention(*args, segment_ids=IDS), _tokens(8, 4, 4), (TOKENS,) * 3


def matmul():
    return jaxkern.quantized_matmul, (normal(0, (2, 5, 16)), normal(1, (8, 16))), (P("data"), P("model"))


def rope():
    f = lambda q, k, weight: jaxkern.qk_norm_rope(q, k, IDS + 1, weight, weight)
    return f, (*_tokens(8, 4), normal(2, 8)), (TOKENS, TOKENS, P())


def check(f, args, specs, *, differentiate):
    def loss(*args):
        results = f(*args)
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(results)), results

    both = jax.jit(jax.grad(loss, range(len(args)), has_aux=True) if differentiate else lambda *args: ((), f(*args)))
    want_gradients, want = both(*args)
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    placed = jax.device_put(tuple(args), jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with jax.set_mesh(mesh):
        compiled = both.lower(*placed).compile()
    gradients, got = compiled(*placed)
    assert_close(got, want, limit(jnp.float32))
    assert_close(gradients, want_gradients, limit(jnp.float32, gradient=True))
    assert not re.findall(r" (?:all-gather|all-to-all|collective-permute)[-(].*", compiled.as_text())


if __name__ == "__main__":
    for case in (delta_rule, block, ragged_block, paged_attention, moba, attention, matmul, rope):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(case.__name__, flush=True)
            check(*case(), differentiate=case is not ragged_block)  # That one is for serving.
