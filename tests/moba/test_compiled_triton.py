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
    offline_triton.compile(f, q, k, k, q, card=card, kernels=KERNELS, spill_bytes=0)
