"""A gate for each key channel."""

import functools

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from tests.delta_rule import cases, test_ragged, test_ragged_gradients
from tests.delta_rule.cases import check, check_forward, ids
from tests.delta_rule.test_ragged import offsets
from tests.helpers import MOSAIC, assert_close, limit, upcast

inputs = functools.partial(cases.inputs, by_channel=True)
both = pytest.mark.parametrize("implementation", ["xla", MOSAIC], indirect=True)
only_mosaic = pytest.mark.parametrize("implementation", [MOSAIC], indirect=True)
SMALL = (1, 70), (1, 1), (64, 64)


def test_equal_channels_are_one_gate():
    x = cases.inputs((2, 21), (1, 2), (8, 4), "float32")
    repeated = x._replace(g=np.repeat(x.g[..., None], 8, axis=-1))
    for implementation in ("reference", "xla"):
        got = cases.forward(repeated, implementation=implementation)
        assert_close(got, cases.forward(x, implementation="reference"), limit("float32"))


def half_at_minus_90(x):
    x.g[..., ::2], x.g[..., 1::2] = 0, -90


def one_at_minus_infinity(x):
    x.g[..., 3] = x.g[0, 40, :, 5] = -np.inf


def equal_keys(x):
    x.k[:, 10:50] = x.k[:, :1]


def small_after_large(x):
    """As a difference of running sums, the small ones would be lost."""
    x.g[:] /= 64
    x.g[:, :9] = -3000


def strong(x):
    x.g[:] *= 300


HARD = [half_at_minus_90, one_at_minus_infinity, equal_keys, small_after_large, strong]


@pytest.mark.parametrize("harden", HARD)
def test_hard_gates_in_float32(harden):
    x = inputs(*SMALL[:2], (16, 8), "float32")
    harden(x)
    check("xla", x)


@pytest.mark.slow
@only_mosaic
@pytest.mark.parametrize("harden", [HARD[0], *(pytest.param(f, marks=pytest.mark.sweep) for f in HARD[1:])])
def test_hard_gates(implementation, harden):
    x = inputs(*SMALL)
    harden(x)
    check(implementation, x)


@pytest.mark.sweep
@both
def test_documents_and_shared_keys(implementation):
    x, segment_ids = inputs((1, 70), (1, 2), (96, 40), unit=False), ids((-1, 2), (0, 30), (1, 35), (-1, 3))
    for array in x[:5]:
        array[segment_ids < 0] = np.nan
    check(implementation, x, segment_ids, normalize_qk=True)


@pytest.mark.gpu
@only_mosaic
@pytest.mark.parametrize(
    ("dtype", "config"), [("bfloat16", DeltaRuleConfig(pieces=3)), ("float16", DeltaRuleConfig(v_splits=1))], ids=str
)
def test_pieces_and_two_consumers(implementation, dtype, config):
    check(implementation, inputs(dtype=dtype, decay=256), config=config, scale=0.3)


@pytest.mark.gpu
@only_mosaic
@pytest.mark.parametrize("decay", [1, 4096])
def test_at_a_models_size(implementation, decay):
    check(implementation, inputs((2, 4100), (4, 4), decay=decay, unit=False), normalize_qk=True)


@both
def test_drafts_in_a_pool(implementation):
    x = inputs((5,), (1, 2), (64, 64), slots=5, unit=False)
    x.g[1, :, 7] = -np.inf
    options = {"save_slots": [3, -1, -1, -1, -1], "max_seqlen": 3, "normalize_qk": True}
    test_ragged.check(implementation, x, offsets([3, 1]), [0, 2], [4, -1], **options)


@pytest.mark.sweep
@both
def test_a_few_tokens(implementation):
    check_forward(implementation, inputs((2, 3), sizes=(48, 64)), np.array([[0, 1, 1], [-1, 0, 0]]))


@pytest.mark.sweep
@both
def test_gradients_in_a_pool(implementation):
    x = inputs((80,), sizes=(64, 64), slots=4)
    test_ragged_gradients.check(implementation, x, 2 + offsets([5, 3, 67]), [0, -1, 2], [3, 1, 3])


@pytest.mark.parametrize("seed", range(3))
def test_a_sequence_can_be_continued_anywhere(seed):
    x = upcast(inputs((1, 40), (1, 2), (8, 4), decay=1, seed=seed))
    cut = np.random.default_rng(seed).integers(1, 40)
    first, second = (np.where(own, 0, -1)[None] for own in (np.arange(40) < cut, np.arange(40) >= cut))
    out, state = cases.forward(x, first, implementation="xla")
    rest, state = cases.forward(x._replace(state=state), second, implementation="xla")
    assert_close((out + rest, state), cases.forward(x, implementation="reference"), limit("float32"))


@pytest.mark.parametrize(
    ("device", "size", "reason"), [("H100", 256, "g has 256 channels a head"), ("A100", 64, "no Triton kernel")]
)
def test_what_has_no_kernel_says_so(device, size, reason):
    x = jax.tree.map(np.asarray, inputs(sizes=(size, 64)))
    (step,) = jaxkern.explain(jaxkern.gated_delta_rule, *x, device=device).fallbacks
    assert reason in step.reason
