"""What the compilers make of a layer of Qwen3.5-35B-A3B for an H100."""

import functools
import re

import jax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern._weights import samples
from tests import offline
from tests.experts import cases
from tests.offline import array

pytestmark = pytest.mark.offline
HIDDEN, INNER, TOP = 2048, 512, 8


def layer(tokens, formats, count=256):
    def stack(format, rows, columns):
        if format == "bfloat16":
            return array(count, rows, columns)
        tile = jax.eval_shape(lambda: samples.weight(format, 16, columns))
        return jax.tree.map(lambda leaf: array(count, rows // 16, *leaf.shape[1:], dtype=leaf.dtype), tile)

    stacks = map(stack, formats, (INNER, INNER, HIDDEN), (HIDDEN, HIDDEN, INNER))
    return array(tokens, HIDDEN), array(tokens, TOP, dtype="int32"), array(tokens, TOP, dtype="float32"), *stacks


@pytest.mark.parametrize(("tokens", "launches"), [(1, 2), (64, 3)])
def test_decoding_reads_the_stacks_where_they_lie(tokens, launches):
    program = offline.compile(jaxkern.routed_experts, *layer(tokens, ("Q4_K", "Q4_K", "Q5_K")))
    program.assert_clean()
    assert program.launches == launches and not re.search(r" (fusion|sort|copy)\(", program.hlo)
    assert program.temp_bytes < 2 * tokens * TOP * (HIDDEN + INNER) + 2**12


def test_training_runs_the_forward_once_and_its_memory_follows_the_picks():
    def step(*args):
        policy = jax.checkpoint_policies.save_only_these_names(jaxkern.EXPERT_RESIDUALS)
        return cases.pullback(jax.checkpoint(jaxkern.routed_experts, policy=policy), args, args[0])

    program = offline.compile(step, *layer(1024, ("Q4_K", "bfloat16", "bfloat16")))
    program.assert_clean()
    assert program.launches == 4 + 6
    assert program.temp_bytes < 2 * 1024 * TOP * (2 * HIDDEN + 6 * INNER)


def test_sharded_experts_take_one_reduction():
    mesh = Mesh(offline.devices(count=4), ("expert",), axis_types=(jax.sharding.AxisType.Explicit,))
    place = lambda spec, x: array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec))
    args = layer(1, ["bfloat16"] * 3)
    args = *map(functools.partial(place, P()), args[:3]), *map(functools.partial(place, P("expert")), args[3:])
    program = offline.compile(jaxkern.routed_experts, *args)
    assert program.launches == 2 and program.collectives == {"all-reduce"}
    assert len(re.findall(r" all-reduce(?:-start)?\(", program.hlo)) == 1
