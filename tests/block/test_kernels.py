"""The block's own kernels alone, at more sizes than the whole block can be interpreted at, and compiled."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, gated_delta_net, ragged_gated_delta_net
from jaxkern._block import mosaic, xla
from tests import offline
from tests.block import cases
from tests.helpers import assert_close, limit, upcast


@pytest.mark.parametrize(("tokens", "heads", "width", "packed"), [(69, 1, 4, True), (8, 3, 2, False)])
def test_convolve(kernels, tokens, heads, width, packed):
    x, taps = cases.normal(0, (1, tokens, heads, 128), jnp.bfloat16), cases.normal(1, (width, heads, 128))
    starts = np.isin(np.arange(tokens), [1, 2, 30, 62, 67])[None] if packed else None
    got, want = jax.jit(mosaic.convolve)(x, taps, starts), jax.jit(xla.convolve)(upcast(x), taps, starts)
    assert_close(list(np.asarray(got)[0]), list(np.asarray(want)[0]), limit(x.dtype))  # Token by token.


@pytest.mark.parametrize(
    ("tokens", "width", "packed"), [(134, 4, True), (3, 6, False), pytest.param(255, 5, False, marks=pytest.mark.gpu)]
)
def test_convolve_gradients(kernels, tokens, width, packed):
    x, dout = (cases.normal(seed, (1, tokens, 1, 128), jnp.bfloat16) for seed in range(2))
    taps = cases.normal(2, (width, 1, 128))
    starts = np.isin(np.arange(tokens), [1, 2, 30, 126, 131])[None] if packed else None
    dx, dtaps = jax.jit(mosaic.convolve_gradients)(x, taps, starts, dout)
    want = jax.jit(lambda x, taps: jax.vjp(lambda *a: xla.convolve(*a, starts), x, taps)[1](upcast(dout)))(
        upcast(x), taps
    )
    assert_close((list(np.asarray(dx)[0]), dtaps), (list(np.asarray(want[0])[0]), want[1]), limit(x.dtype))


def _qwen(batch):
    p = jax.eval_shape(lambda: GatedDeltaNetParams.init(jax.random.key(0), 2048, 16, 32, dtype=jnp.bfloat16))
    return p, jax.eval_shape(lambda: GatedDeltaNetState.zeros(p, batch, jnp.bfloat16))


def _all_launches(program):
    return len(re.findall(r" (?:fusion|custom-call|copy)\(", program.hlo[program.hlo.index("\nENTRY") :]))


@pytest.mark.offline
def test_a_step_in_a_pool_takes_eight_launches_and_copies_nothing():
    p, pool = _qwen(512)
    indices = offline.array(9, dtype="int32"), offline.array(8, dtype="int32")
    step = functools.partial(ragged_gated_delta_net, max_seqlen=1)
    program = offline.compile(step, p, offline.array(8, 2048), pool, *indices, donate_argnums=2)
    program.assert_clean()
    program.assert_in_place(pool)
    assert program.temp_bytes < pool.q_conv.size * 2
    assert _all_launches(program) <= 8


@pytest.mark.offline
def test_a_dense_step_takes_eight_launches():
    p, state = _qwen(8)
    assert _all_launches(offline.compile(gated_delta_net, p, offline.array(8, 1, 2048), state, donate_argnums=2)) <= 8


@pytest.mark.offline
def test_the_convolution_does_not_spill():
    x, taps, starts = offline.array(1, 4099, 32, 128), offline.array(4, 32, 128), offline.array(1, 4099, dtype=bool)
    offline.compile(mosaic.convolve, x, taps, starts).assert_clean()
    offline.compile(mosaic.convolve_gradients, x, taps, starts, x).assert_clean()


@pytest.mark.offline
def test_a_step_sharded_by_head_sums_its_output_and_gathers_nothing():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=offline.devices(count=4))
    p, pool = _qwen(512)
    args = p, offline.array(8, 2048), pool, offline.array(9, dtype="int32"), offline.array(8, dtype="int32")
    pool_specs = GatedDeltaNetState(*[P(None, None, "model")] * 3, P(None, "model"))
    place = lambda x, spec: offline.array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec))
    placed = jax.tree.map(place, args, (p.partition_specs("model"), P(), pool_specs, P(), P()))
    program = offline.compile(functools.partial(ragged_gated_delta_net, max_seqlen=1), *placed, donate_argnums=2)
    assert program.launches == 5 and program.collectives == {"all-reduce"}
