"""The Triton kernels in float32. `test_hard_inputs` runs them too."""

import numpy as np
import pytest

import jaxkern
from tests.delta_rule import test_ragged, test_ragged_gradients
from tests.delta_rule.cases import check, ids, inputs
from tests.delta_rule.test_ragged import offsets

pytestmark = pytest.mark.usefixtures("triton_on_hopper")


def test_many_documents_in_a_chunk():
    segment_ids = ids(*((n, 3) for n in range(12)), (-1, 4), (0, 40))
    check("triton", inputs((1, 80), (1, 2), (80, 24), "float32", unit=False), segment_ids, normalize_qk=True)


@pytest.mark.slow
def test_two_pieces():
    x = inputs((1, 130), (1, 1), (128, 32), "float32", decay=256)
    check("triton", x, config=jaxkern.DeltaRuleConfig(pieces=2))


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [1, 4096])
def test_a_long_sequence_in_pieces(decay):
    check("triton", inputs((1, 8200), (2, 4), dtype="float32", decay=decay, unit=False), normalize_qk=True)


def test_a_pool():
    x = inputs((30,), (1, 1), (32, 16), "float32", slots=4)
    test_ragged.check("triton", x, offsets([2, 1]), [0, 2], [3, -1], max_seqlen=2)
    test_ragged_gradients.check("triton", x, offsets([20, 7]), [0, 2], [3, -1])


def test_wider_keys_are_refused():
    with pytest.raises(ValueError, match="in heads of up to 128"):
        jaxkern.gated_delta_rule(*inputs(sizes=(256, 64), dtype=np.float32), implementation="triton")
