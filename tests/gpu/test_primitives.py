"""Each primitive that the interpreter cannot run gives, on a GPU, the very bits that its twin gives."""

import re
from unittest import mock

import jax
import numpy as np
import pytest
from jaxlib.mlir.dialects import llvm

from tests import interpreter, offline
from tests.gpu import lane_cases, tile_cases  # noqa: F401 (They fill `CASES`.)
from tests.gpu.harness import CASES
from tests.twins import TWINS


def by_twins(case):
    with jax.default_device(jax.devices("cpu")[0]), interpreter.interpret():
        return jax.device_get(jax.jit(lambda arrays: case(arrays))(case.arrays))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_its_twin(name):
    case = CASES[name]
    got, want = jax.device_get(jax.jit(lambda arrays: case(arrays))(case.arrays)), by_twins(case)
    assert any(x.any() for x in want.values())
    for key, x in want.items():
        assert not np.isnan(x.astype(np.float32)).any()
        np.testing.assert_array_equal(got[key], x, err_msg=f"{name}: {key}")


def test_every_twin_has_a_case():
    twinned = {f"{module.__name__.rpartition('.')[2]}.{name}" for module, twins in TWINS.items() for name in twins}
    assert not twinned - {name for names in CASES for name in names.split("+")}


@pytest.mark.offline
def test_all_compile_and_what_a_warp_does_together_is_convergent():
    arrays = {name: case.arrays for name, case in CASES.items()}
    with mock.patch.object(llvm, "inline_asm", wraps=llvm.inline_asm) as emitter:
        program = offline.compile(lambda arrays: [case(arrays[name]) for name, case in CASES.items()], arrays)
    assert program.launches == len(CASES)
    ours = [call for call in emitter.call_args_list if len(call.args) > 3 and "~{memory}" in call.args[3]]
    for word in ("shfl", "mma", "wgmma", "ldmatrix", "stmatrix", "movmatrix", "vote", "redux", "bar"):
        marks = {call.kwargs.get("convergent") for call in ours if re.search(rf"\b{word}\.", call.args[2])}
        assert marks == {True}, word
