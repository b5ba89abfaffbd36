"""What the compilers make of the delta rule's Triton kernels for each kind of card. No GPU is needed."""

import functools

import jax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxkern
from tests.delta_rule.test_compiled import meshes, shapes, sharded, with_backward
from tests.offline import array
from tests.offline_triton import asked_of, cards, compile

pytestmark = [pytest.mark.offline, pytest.mark.triton]

CHUNKED = "delta_rule_prepare", "delta_rule_scan"
TRAINING = *CHUNKED, "delta_rule_gradients"


@cards
@pytest.mark.parametrize(
    ("lead", "heads", "sizes"),
    [
        ((1, 32768), (16, 32), (128, 128)),
        ((1, 32768), (2, 8), (128, 128)),
        ((4, 1000), (16, 16), (64, 64)),
        ((4, 1000), (8, 16), (256, 256)),
        ((4, 4096), (6, 6), (256, 512)),
    ],
    ids=["long", "in_pieces", "narrow", "wide", "widest"],
)
def test_training(card, lead, heads, sizes):
    f, x = functools.partial(jaxkern.gated_delta_rule, **asked_of(card)), shapes(lead, heads, sizes)
    assert compile(with_backward(f), x, (x.v, x.state), card=card, kernels=TRAINING).temp_bytes < 2e9


def test_training_in_float32():
    f, x = functools.partial(jaxkern.gated_delta_rule, implementation="triton"), shapes((1, 8192), (16, 32))
    x = jax.tree.map(lambda a: a.update(dtype="float32"), x)
    kernels = "delta_rule_prepare", "delta_rule_scan_float32", "delta_rule_gradients"
    compile(with_backward(f), x, (x.v, x.state), card="h100", kernels=kernels)


@meshes
def test_sharded_layers_under_scan_checkpoint_and_vmap(kind):
    """The interpreter stands in for jax-triton's primitive, so only here does that meet the transforms."""

    def layers(q, k, v, g, beta, state):
        mapped = jax.vmap(functools.partial(jaxkern.gated_delta_rule, implementation="triton"))
        layer = jax.checkpoint(lambda carry, _: (mapped(q, k, carry[0], g, beta, carry[1]), None))
        return lax.scan(layer, (v, state), length=2)[0]

    specs = [P("data", None, "model")] * 5 + [P("data", "model")]
    f, x = sharded(kind, layers, shapes((4, 200), (2, 4), (64, 64)), specs)
    assert not compile(with_backward(f), x, (x.v, x.state), card="h100", kernels=TRAINING).collectives


@cards
@pytest.mark.parametrize(
    ("length", "kernels"), [(1, ["delta_rule_recurrent"]), (100, CHUNKED)], ids=["step", "prefill"]
)
def test_a_loop_updates_a_pool_past_int32_in_place(card, length, kernels):
    def loop(q, k, v, g, beta, pool, *indices):
        def step(carry, _):
            options = {"max_seqlen": length, "normalize_qk": True, **asked_of(card)}
            return jaxkern.ragged_gated_delta_rule(q, k, carry[0], g, beta, carry[1], *indices, **options), None

        return lax.scan(step, (v, pool), length=4)[0]

    x, indices = shapes((64 * length,), (16, 32), slots=5001), (array(65, dtype="int32"), array(64, dtype="int32"))
    compile(loop, *x, *indices, card=card, kernels=kernels, donate_argnums=5).assert_in_place(x.state)
