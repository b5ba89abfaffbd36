"""The norm and the gate that `fused_projections` applies to `x`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern import LoraWeight, Projection, ProjectionConfig, fused_projections
from reference import projections as reference
from tests import offline
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu, upcast
from tests.weights.cases import normal, weight

EPS = 0.01
QUEUED, SPLIT = ProjectionConfig(slabs=2, warpgroups=1), ProjectionConfig(slabs=1, warpgroups=2)


def inputs(rows, k, norm="float32", gate="bfloat16", dtype="bfloat16"):
    """Each row has a scale of its own, and the first is small enough for `eps` to count."""
    x = (normal(0, rows, k, dtype="float32") * np.geomspace(0.1, 50, rows)[:, None]).astype(jnp.dtype(dtype))
    return x, norm and normal(1, k, dtype=norm), gate and normal(2, rows, k, dtype=gate, scale=3)


def project(x, norm, gate, w, config=None, prologue=True, **options):
    config = dataclasses.replace(config or ProjectionConfig(), prologue=prologue)
    return fused_projections(x, w, input_norm=norm, eps=EPS, input_gate=gate, config=config, **options)


def prepared(x, norm, gate):
    x = x if norm is None else reference.input_norm(x, norm, EPS)
    return x if gate is None else reference.input_gate(x, gate)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("format", "rows", "k", "norm", "gate", "dtype", "config"),
    [
        ("bfloat16", 3, 1048, "float32", "bfloat16", "bfloat16", None),
        slow("INT4", 4, 1152, "float32", "bfloat16", "bfloat16", QUEUED),
        on_gpu("bfloat16", 2, 2056, "bfloat16", None, "bfloat16", QUEUED),
        on_gpu("INT4", 1, 128, None, "float32", "float16", QUEUED),
        on_gpu("bfloat16", 2, 64, "float32", "float16", "float16", None),
        on_gpu("bfloat16", 5, 64, "float32", "bfloat16", "bfloat16", None),
        on_gpu("Q2_K", 2, 2304, "float32", None, "bfloat16", QUEUED),
        on_gpu("Q4_K", 1, 4096, "float32", None, "bfloat16", QUEUED),
        on_gpu("Q6_K", 4, 3328, "float16", "float32", "bfloat16", None),
        on_gpu("Q4_K", 300, 512, "float32", "bfloat16", "bfloat16", None),
    ],
)
def test_matches_the_definition(implementation, format, rows, k, norm, gate, dtype, config):
    args, (w, dense) = inputs(rows, k, norm, gate, dtype), weight(format, 24, k)
    (got,) = project(*args, [w], implementation=implementation, config=config)
    assert got.dtype == args[0].dtype
    assert_close(list(got), list(reference.project(prepared(*upcast(args)), dense)), limit(dtype))


@pytest.mark.gpu
def test_bits_depend_on_neither_the_plan_nor_the_other_rows(kernels):
    (x, norm, gate), w = inputs(3, 2176), [weight("INT4", 16, 2176, seed)[0] for seed in range(2)]
    run = functools.partial(project, implementation="mosaic")
    (want,) = run(x[:1], norm, gate[:1], [Projection(*w)], config=QUEUED)
    x[1], gate[2] = np.nan, np.nan
    for config in SPLIT, ProjectionConfig(slabs=1, warpgroups=1):
        assert_same_bits(run(x, norm, gate, [Projection(*w), w[0]], config=config)[0][:1], want)


def loss(f, x, norm, gate, a, b):
    return sum((y * normal(3, *y.shape, dtype="float32")).sum() for y in f(x, norm, gate, a, b))


def expected(x, norm, gate, a, b):
    h = prepared(x, norm, gate)
    return reference.project(h, a, b), reference.project(h, a)


def both(x, norm, gate, a, b, **options):
    return project(x, norm, gate, [Projection(a, b), Projection(a, dtype=jnp.float32)], **options)


def gradients(f, *args):
    return jax.jit(jax.grad(functools.partial(loss, f), tuple(range(5))))(*args)


def test_gradients(implementation):
    args = *inputs(20, 64), weight("bfloat16", 16, 64)[0], weight("float32", 16, 64, 1)[0]
    f = functools.partial(both, implementation=implementation, config=ProjectionConfig(max_few_rows=0))
    assert_close(gradients(f, *args), gradients(expected, *upcast(args)), limit("bfloat16", gradient=True))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_gradients_with_rows_and_outputs_sharded(kind):
    args = upcast((*inputs(4, 64), weight("bfloat16", 16, 64)[0], weight("float32", 16, 64, 1)[0]))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))):
        placed = jax.device_put(args, (P("data"), P(), P("data"), P("model"), P("model")))
        got = gradients(functools.partial(both, implementation="xla"), *placed)
    assert_close(got, gradients(expected, *args), limit("float32", gradient=True))


def test_an_adapter_and_a_mapped_norm():
    x, norm, gate = upcast(inputs(3, 64))
    w = LoraWeight(weight("FP8", 16, 64)[0], *(normal(4, *shape, dtype="float32") for shape in ((2, 64), (16, 2))))
    norms, plain = np.stack([norm, norm[::-1]]), w.dequantize()
    got = jax.jit(jax.vmap(lambda n: [project(x, n, gate, [m], implementation="xla")[0] for m in (w, plain)]))(norms)
    want = jax.vmap(lambda n: reference.project(prepared(x, n, gate), plain))(norms)
    assert_close(got, [want, want], limit("float32"))


@pytest.mark.gpu
def test_the_kernel_maps_over_norms(kernels):
    (x, norm, gate), (w, dense) = inputs(2, 64), weight("bfloat16", 16, 64)
    norms = np.stack([norm, norm[::-1]])
    got = jax.vmap(lambda n: project(x, n, gate, [w], implementation="mosaic")[0])(norms)
    want = jax.vmap(lambda n: reference.project(prepared(upcast(x), n, upcast(gate)), dense))(norms)
    assert_close(got, want, limit(x.dtype))


@pytest.mark.parametrize(
    ("rows", "dtype", "prologue", "in_xla"),
    [(4, "bfloat16", None, 0), (4, "bfloat16", False, 1), (5, "bfloat16", None, 1), (1, "float16", True, 1)],
)
def test_explain_says_where_it_runs(rows, dtype, prologue, in_xla):
    args = *inputs(rows, 64, dtype=dtype), [weight(dtype, 16, 64)[0]]
    explanation = jaxkern.explain(project, *args, prologue=prologue, device="H100")
    assert [step.part for step in explanation.steps].count("input norm or gate") == in_xla


@pytest.mark.offline
@pytest.mark.parametrize(("rows", "config"), [(4, QUEUED), (1, SPLIT)])
def test_compiles_to_one_clean_launch(rows, config):
    w = [Projection(weight("Q4_K", 32, 2304)[0], weight("Q4_K", 32, 2304)[0]), weight("bfloat16", 5, 2304)[0]]
    program = offline.compile(functools.partial(project, config=config), *inputs(rows, 2304), w)
    program.assert_clean()
    assert program.launches == 1 and " fusion(" not in program.hlo


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_norm": np.ones(4, np.float32)}, ValueError, r"input_norm has shape \(4,\).*K = 8"),
        ({"input_gate": np.ones(8, np.float32)}, ValueError, r"input_gate has shape \(8,\)"),
        ({"input_norm": np.ones(8, np.int32)}, TypeError, "input_norm has dtype int32"),
        ({"eps": -1.0}, ValueError, "eps is -1.0"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        fused_projections(np.ones((2, 8), np.float32), [np.ones((4, 8), np.float32)], **options)
