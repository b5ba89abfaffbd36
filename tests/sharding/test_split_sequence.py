"""`axis_name=`: one sequence over several devices gives what it gives on one."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxkern import gated_delta_net, gated_delta_rule
from reference import delta_rule as reference
from tests import offline
from tests.block import cases
from tests.helpers import assert_close, limit, upcast

TIME = P(None, "time")
# Two tokens a device, which is fewer than the convolution sees.
DOCUMENTS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 1, 1, 1, 2, 2, 2],  # A document starts with a device.
        [-1, -1, -1, 3, 3, 3, -1, -1],  # The state crosses devices that hold only padding.
        [4, 4, -1, -1, 4, 4, 4, -1],  # Padding ends a document.
        [4, 4, -1, 4, 4, -1, 4, 4],
        [-1, -1, -1, -1, -1, -1, -1, -1],
        *np.random.default_rng(0).choice([-1, 0, 1], (26, 8), p=[0.3, 0.6, 0.1]),
    ]
)


def _split(f, devices, in_specs):
    mesh = jax.make_mesh((len(devices),), ("time",), (AxisType.Auto,), devices=devices)
    return jax.shard_map(f, mesh=mesh, in_specs=in_specs, out_specs=(TIME, P()))


def _rule(devices, **options):
    def local(tokens, state, ids):
        return gated_delta_rule(*tokens, state, normalize_qk=True, segment_ids=ids, axis_name="time", **options)

    return _split(local, devices, (TIME, P(), TIME))


def _block(devices, **options):
    local = lambda p, x, state, ids: gated_delta_net(p, x, state, segment_ids=ids, axis_name="time", **options)
    return _split(local, devices, (P(), TIME, P(), TIME))


def _rule_inputs(batch, tokens, size, dtype):
    q, k, v = (cases.normal(i, (batch, tokens, heads, size), dtype) for i, heads in enumerate((1, 1, 2)))
    g, beta = (np.abs(cases.normal(i, (batch, tokens, 2))).clip(0, 2) for i in (3, 4))
    return (q, k, v, -g / tokens, beta), cases.normal(5, (batch, 2, size, size))


def _compare(f, exact, args, dtype):
    got, want = cases.with_gradients(f)(*args), cases.with_gradients(exact)(*upcast(args))
    assert_close(got[0], want[0], limit(dtype))
    assert_close(got[1], want[1], limit(dtype, gradient=True))


def _exact_rule(ids):
    return lambda tokens, state: reference.gated_delta_rule(*tokens, state, normalize_qk=True, segment_ids=ids)


def test_the_rule_with_documents():
    tokens, state = _rule_inputs(*DOCUMENTS.shape, 8, jnp.float32)
    for x in tokens:
        x[DOCUMENTS < 0] = np.nan
    f = _rule(jax.devices("cpu")[:4], implementation="xla")
    _compare(lambda *args: f(*args, DOCUMENTS), _exact_rule(DOCUMENTS), (tokens, state), jnp.float32)


def test_the_rule_in_16_bits_on_three_devices_without_a_state():
    tokens, _ = _rule_inputs(1, 3 * 70, 16, jnp.bfloat16)
    got = jax.jit(_rule(jax.devices("cpu")[:3], implementation="xla"))(tokens, None, None)
    assert_close(got, jax.jit(_exact_rule(None))(upcast(tokens), None), limit(jnp.bfloat16))


@pytest.mark.slow
def test_the_block_with_documents():
    p, x, state = cases.inputs(cases.SMALL, jnp.float32, (len(DOCUMENTS),), DOCUMENTS.shape[1])
    x[DOCUMENTS < 0] = np.nan
    f, exact = (
        _block(jax.devices("cpu")[:4], implementation="xla"),
        functools.partial(cases.expected, segment_ids=DOCUMENTS),
    )
    _compare(lambda *args: f(*args, DOCUMENTS), exact, (p, x, state), jnp.float32)


@pytest.mark.gpu
def test_the_kernels_on_an_axis_of_vmap():
    """One GPU stands for four: `vmap` names an axis too."""
    p, x, state = cases.inputs(cases.FOR_KERNELS, jnp.bfloat16, (2,), 4 * 70)
    ids = np.repeat([[0, 0, 0, 0, 0, 0, 0, 0], [-1, 0, 0, 0, 1, 1, 1, -1]], 35, axis=1)

    def f(p, x, state):
        local = lambda x, ids: gated_delta_net(p, x, state, segment_ids=ids, residual=False, axis_name="time")
        y, last = jax.vmap(local, 1, (1, None), axis_name="time")(x.reshape(2, 4, 70, -1), ids.reshape(2, 4, 70))
        return y.reshape(x.shape), last

    _compare(f, functools.partial(cases.expected, segment_ids=ids, residual=False), (p, x, state), jnp.bfloat16)


@pytest.mark.gpu
def test_the_kernels_on_a_mesh_of_the_gpus():
    devices = jax.devices()
    p, x, state = cases.inputs(cases.FOR_KERNELS, jnp.bfloat16, (2,), 80 * len(devices))
    ids = np.repeat([[0, 0, 0, 0, 0, 0, 0, 0], [-1, 0, 0, 0, 1, 1, 1, -1]], 10 * len(devices), axis=1)
    x[ids < 0] = np.nan
    f, exact = _block(devices, implementation="mosaic"), functools.partial(cases.expected, segment_ids=ids)
    _compare(lambda *args: f(*args, ids), exact, (p, x, state), jnp.bfloat16)


@pytest.mark.offline
def test_the_kernels_exchange_nothing_larger_than_a_state():
    devices = offline.devices(count=4)
    mesh = jax.make_mesh((4,), ("time",), (AxisType.Auto,), devices=devices)
    place = lambda spec, tree: jax.tree.map(
        lambda a: offline.array(*a.shape, dtype=a.dtype, sharding=NamedSharding(mesh, spec)), tree
    )
    p, x, state = cases.inputs(cases.FOR_KERNELS, jnp.bfloat16, (1,), 4 * 256)
    ids = offline.array(1, 4 * 256, dtype="int32")
    program = offline.compile(_block(devices), place(P(), p), place(TIME, x), place(P(), state), place(TIME, ids))
    assert program.launches and program.collectives == {"collective-permute", "all-reduce"}
    sent = " ".join(re.findall(r"= (.*) (?:collective-permute|all-reduce)(?:-start)?\(", program.hlo))
    sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", sent)]
    assert max(sizes) <= sum(leaf.size for leaf in jax.tree.leaves(state))
