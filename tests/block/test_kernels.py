"""The block's own kernels alone, at more sizes than the whole block can be interpreted at, and compiled."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, gated_delta_net, ragged_gated_delta_net
from jaxkern._block import forms, mosaic, mosaic_output, xla
from jaxkern._common import dispatch
from jaxkern._weights import samples
from tests import offline
from tests.block import cases
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu, upcast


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


@pytest.mark.parametrize(
    ("heads", "size", "dtype", "weight_dtype", "gate"),
    [
        (19, 128, "bfloat16", "float32", "silu"),
        (3, 96, "float16", "float16", "sigmoid"),
        on_gpu(300, 8, "bfloat16", "bfloat16", "sigmoid"),
        on_gpu(9, 256, "bfloat16", "float32", "silu"),
    ],
)
def test_gated_norm(kernels, heads, size, dtype, weight_dtype, gate):
    out, z = (cases.normal(seed, (1, 1, heads, size), jnp.dtype(dtype)) for seed in range(2))
    out[0, 0, 0], z[0, 0, 1, :2] = 0, (-1e4, 100)
    weight = cases.normal(2, size, jnp.dtype(weight_dtype))
    got = jax.jit(functools.partial(mosaic_output.gated_norm, eps=1e-2, gate=gate))(out, z, weight)
    want = xla.gated_norm(*upcast((out, z, weight)), 1e-2, gate)
    assert_close(list(np.asarray(got)[0, 0]), list(np.asarray(want)[0, 0]), limit(out.dtype))  # Head by head.


@pytest.mark.parametrize(
    ("heads", "size", "dtype", "gate", "eps"),
    [
        (19, 128, "bfloat16", "silu", 0.0),
        pytest.param(3, 96, "float16", "sigmoid", 1e-2, marks=pytest.mark.slow),
        on_gpu(3000, 8, "bfloat16", "sigmoid", 1e-2),
        on_gpu(999, 256, "bfloat16", "silu", 1e-6),
    ],
)
def test_gated_norm_gradients(kernels, heads, size, dtype, gate, eps):
    out, z, dy = (cases.normal(seed, (1, 1, heads, size), jnp.dtype(dtype)) for seed in range(3))
    z[0, 0, 1, :2] = -1e4, 100
    weight = cases.normal(3, size)
    got = jax.jit(functools.partial(mosaic_output.gated_norm_gradients, eps=eps, gate=gate))(out, z, weight, dy)
    want = jax.vjp(lambda *args: xla.gated_norm(*args, eps, gate), *upcast((out, z, weight)))[1](upcast(dy))
    assert_close(got, want, limit(out.dtype))


@pytest.mark.parametrize("hidden", [384, on_gpu(2048)])
def test_the_residual_and_its_gradient_leave_out_padding(kernels, hidden):
    product, x = (cases.normal(seed, (2, 9, hidden), jnp.bfloat16) for seed in range(2))
    live = ~np.isin(np.arange(18), [0, 8, 15, 17]).reshape(2, 9)
    product[~live], x[~live] = 0, np.nan
    add = lambda name: functools.partial(forms.add_live, dispatch.choose("add", name), live=live)
    got, want = (cases.with_gradients(add(name))(product, x) for name in ("mosaic", "xla"))
    assert_same_bits(got, want)
    assert not np.asarray(got[0])[~live].any()


@pytest.mark.slow
def test_a_long_call_equals_its_rows_alone():
    """From 1,024 tokens on, the gates share a product and the projections take the norm."""
    params, x = GatedDeltaNetParams.init(jax.random.key(0), 32, 1, 2, 8, 8), cases.normal(0, (2, 512, 32))
    whole = lambda params, x: gated_delta_net(params, x, implementation="xla")[0]
    apart = lambda params, x: jax.lax.map(lambda row: whole(params, row[None])[0], x)
    got, want = (jax.jit(jax.grad(lambda *a, f=f: jnp.sin(f(*a)).sum(), (0, 1)))(params, x) for f in (whole, apart))
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), limit(x.dtype, gradient=True))


def _qwen(batch):
    p = jax.eval_shape(lambda: GatedDeltaNetParams.init(jax.random.key(0), 2048, 16, 32, dtype=jnp.bfloat16))
    return p, jax.eval_shape(lambda: GatedDeltaNetState.zeros(p, batch, jnp.bfloat16))


def _all_launches(program):
    return len(re.findall(r" (?:fusion|custom-call|copy)\(", program.hlo[program.hlo.index("\nENTRY") :]))


@pytest.mark.offline
@pytest.mark.parametrize(
    ("batch", "format", "launches", "kernels_among_them"), [(1, None, 4, 3), (8, None, 4, 4), (96, "INT4", 7, 7)]
)
def test_a_step_in_a_pool_takes_few_launches_and_copies_nothing(batch, format, launches, kernels_among_them):
    p, pool = _qwen(2048)
    if format is not None:
        names = (f"{part}_proj" for part in ("q", "k", "v", "z", "out"))
        p = dataclasses.replace(p, **{name: samples.weight(format, *getattr(p, name).shape) for name in names})
    indices = offline.array(batch + 1, dtype="int32"), offline.array(batch, dtype="int32")
    step = functools.partial(ragged_gated_delta_net, max_seqlen=1)
    program = offline.compile(step, p, offline.array(batch, 2048), pool, *indices, donate_argnums=2)
    program.assert_clean(0 if batch <= 8 else 64)  # With 16 rows a pass, the projections spill a few registers.
    program.assert_in_place(pool)
    assert program.temp_bytes < pool.q_conv.size * 2
    assert (_all_launches(program), program.launches) == (launches, kernels_among_them)


@pytest.mark.offline
def test_an_adapter_leaves_its_base_on_the_packed_kernels():
    p, pool = _qwen(8)
    names = (f"{part}_proj" for part in ("q", "k", "v", "z", "out"))
    bases = {name: jax.eval_shape(functools.partial(samples.weight, "INT4", *getattr(p, name).shape)) for name in names}
    p = dataclasses.replace(p, **{name: cases.adapted(base) for name, base in bases.items()})
    indices = offline.array(2, dtype="int32"), offline.array(1, dtype="int32")
    step = functools.partial(ragged_gated_delta_net, max_seqlen=1)
    program = offline.compile(step, p, offline.array(1, 2048), pool, *indices, donate_argnums=2)
    assert program.launches == 3 and program.temp_bytes < p.q_proj.base.nbytes


@pytest.mark.offline
@pytest.mark.parametrize("batch", [1, 8])
def test_a_dense_step_takes_at_most_eight_launches(batch):
    p, state = _qwen(batch)
    program = offline.compile(gated_delta_net, p, offline.array(batch, 1, 2048), state, donate_argnums=2)
    assert _all_launches(program) <= 8


@pytest.mark.offline
def test_documents_cost_no_pass_over_x():
    p, _ = _qwen(1)
    f = lambda p, x, ids: gated_delta_net(p, x, segment_ids=ids)
    hlo = offline.compile(f, p, offline.array(1, 4096, 2048), offline.array(1, 4096, dtype="int32")).hlo
    passes = re.findall(r"%(\S+) = bf16\[(?:1,)?4096,2048\]\S* (?:fusion|copy)\(", hlo[hlo.index("\nENTRY") :])
    assert len([name for name in passes if not name.startswith("gemm")]) == 1, passes  # The input norm.


@pytest.mark.offline
def test_the_convolution_and_the_sigmoid_gate_do_not_spill():
    x, taps, starts = offline.array(1, 4099, 32, 128), offline.array(4, 32, 128), offline.array(1, 4099, dtype=bool)
    offline.compile(mosaic.convolve, x, taps, starts).assert_clean()
    offline.compile(mosaic.convolve_gradients, x, taps, starts, x).assert_clean()
    gated_norm = functools.partial(mosaic_output.gated_norm, eps=1e-6, gate="sigmoid")
    offline.compile(gated_norm, x, x, offline.array(128)).assert_clean()


@pytest.mark.offline
def test_a_step_sharded_by_head_sums_its_output_and_gathers_nothing():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=offline.devices(count=4))
    p, pool = _qwen(512)
    args = p, offline.array(8, 2048), pool, offline.array(9, dtype="int32"), offline.array(8, dtype="int32")
    pool_specs = GatedDeltaNetState(*[P(None, None, "model")] * 3, P(None, "model"))
    place = lambda x, spec: offline.array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec))
    placed = jax.tree.map(place, args, (p.partition_specs("model"), P(), pool_specs, P(), P()))
    program = offline.compile(functools.partial(ragged_gated_delta_net, max_seqlen=1), *placed, donate_argnums=2)
    assert program.launches == 4 and program.collectives == {"all-reduce"}


@pytest.mark.offline
@pytest.mark.parametrize(
    ("tokens", "x_spec", "out_spec", "wanted"),
    [
        (8192, P("data"), P(), "added_product"),
        (2048, P("data"), P(), "block_clear"),
        (2048, P(), P("data"), "block_clear"),
    ],
    ids=["each device has full waves", "only the whole batch has", "only the whole weight has"],
)
def test_a_mesh_adds_the_residual_inside_a_product(tokens, x_spec, out_spec, wanted):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=offline.devices(count=4))
    place = lambda x, spec=None: offline.array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec or P()))
    p = jax.eval_shape(lambda: GatedDeltaNetParams.init(jax.random.key(0), 1024, 4, 4, dtype=jnp.bfloat16))
    p = dataclasses.replace(jax.tree.map(place, p), out_proj=place(p.out_proj, out_spec))
    x, ids = place(offline.array(4, tokens, 1024), x_spec), place(offline.array(4, tokens, dtype="int32"), x_spec)
    with jax.default_device(offline.devices()[0]), jax.set_mesh(mesh):
        traced = str(jax.make_jaxpr(lambda p, x, ids: gated_delta_net(p, x, segment_ids=ids))(p, x, ids))
    assert set(re.findall("added_product|block_clear", traced)) == {wanted}
