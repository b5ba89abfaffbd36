"""What the compilers make of MoBA's Triton kernels, the dense ones among them, for each kind of card."""

import functools

import jax
import pytest

import jaxkern
from tests import offline_triton
from tests.offline import array
from tests.offline_triton import asked_of, cards

pytestmark = [pytest.mark.offline, pytest.mark.triton]

KERNELS = "attention_forward", "attention_backward", "moba_route", "moba_forward", "moba_backward"


@cards
@pytest.mark.parametrize(
    ("dim", "block_size", "top_k"), [(64, 192, 32), (128, 128, 7), (256, 512, 3)], ids=["narrow", "plain", "wide"]
)
def test_training(card, dim, block_size, top_k):
    def f(q, k, v, d_out):
        attend = functools.partial(jaxkern.moba_attention, block_size=block_size, top_k=top_k, **asked_of(card))
        out, pull_back = jax.vjp(attend, q, k, v)
        return out, pull_back(d_out)

    q, k = array(1, 65536, 16, dim), array(1, 65536, 8, dim)
    offline_triton.compile(f, q, k, k, q, card=card, kernels=KERNELS)


@cards
@pytest.mark.parametrize(("dim", "block_size"), [(128, 20), (256, 100)], ids=["plain", "wide"])
@pytest.mark.slow
def test_options_with_a_traced_scale(card, dim, block_size):
    def loss(q, k, scale, sinks):
        how = {"scale": scale, "deterministic": True, **asked_of(card)}
        out = jaxkern.moba_attention(q, k, k, block_size=block_size, top_k=64, **how)
        return jaxkern.attention(out, k, k[..., :96], soft_cap=30.0, sinks=sinks, **how).astype("float32").sum()

    args = array(1, 8192, 4, dim), array(1, 8192, 2, dim), array(dtype="float32"), array(4)
    offline_triton.compile(jax.grad(loss, range(4)), *args, card=card, kernels=(*KERNELS, "attention_dq"))


@pytest.mark.slow
def test_training_in_float32():
    def loss(q, k):
        out = jaxkern.moba_attention(q, k, k, block_size=128, top_k=7, implementation="triton")
        return jaxkern.attention(out, k, k, deterministic=True, implementation="triton").sum()

    q, k = (array(1, 8192, heads, 128, dtype="float32") for heads in (4, 2))
    kernels = *KERNELS, "split_rows", "attention_dq", "moba_dq"
    offline_triton.compile(jax.grad(loss, (0, 1)), q, k, card="h100", kernels=kernels)


def test_layers_under_scan_checkpoint_and_vmap_in_several_boxes():
    """The interpreter stands in for jax-triton's primitive, so only here does that meet the transforms."""
    config = jaxkern.MobaConfig(workspace_bytes=2**18)
    attend = jax.vmap(functools.partial(jaxkern.moba_attention, block_size=64, top_k=2, config=config))

    def loss(q, k):
        layer = jax.checkpoint(lambda q, _: (attend(q, k, k), None))
        return jax.lax.scan(layer, q, length=2)[0].astype("float32").sum()

    x = array(2, 1000, 2, 64)
    offline_triton.compile(jax.grad(loss, (0, 1)), x, x, card="a100", kernels=KERNELS)
