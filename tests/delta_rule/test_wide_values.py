"""Values of more than 256 channels, for which the gradient kernel loops over its panels."""

import numpy as np
import pytest

from jaxkern import DeltaRuleConfig
from tests.delta_rule import test_ragged, test_ragged_gradients
from tests.delta_rule.cases import check, ids, inputs
from tests.delta_rule.test_ragged import offsets
from tests.helpers import on_gpu, only_kernels

pytestmark = pytest.mark.slow


@only_kernels
@pytest.mark.parametrize(
    ("heads", "sizes", "pieces"),
    [((1, 2), (64, 300), 1), on_gpu((2, 2), (256, 512), 2), on_gpu((1, 2), (128, 512), 2)],
    ids=str,
)
def test_documents_and_their_gradients(implementation, heads, sizes, pieces):
    segment_ids = ids((-1, 2), (0, 50 * pieces), (1, 15), (-1, 3))
    x = inputs(segment_ids.shape, heads, sizes, decay=256, unit=False)
    check(implementation, x, segment_ids, normalize_qk=True, config=DeltaRuleConfig(pieces=pieces))


@pytest.mark.gpu
def test_a_gate_for_each_channel(kernels):
    check("mosaic", inputs((1, 70), (1, 1), (128, 512), by_channel=True))


@pytest.mark.gpu
@only_kernels
def test_gradients_to_a_pool(implementation):
    x = inputs((100,), (1, 1), (256, 512), slots=4, decay=256, unit=False)
    test_ragged_gradients.check(implementation, x, 1 + offsets([70, 0, 20]), [0, 1, 2], [3, 1, -1], normalize_qk=True)


@only_kernels
def test_decode(implementation):
    x = inputs((2,), (1, 1), (256, 512), slots=3)
    test_ragged.check(implementation, x, np.arange(3), [2, 0], max_seqlen=1)
