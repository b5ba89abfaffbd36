import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import offline
from tests.common import toy
from tests.helpers import assert_close

forms = pytest.mark.parametrize("f", [toy.stand_in, toy.portable], ids=["kernel", "portable"])


def inputs(x=(), w=(), bias=None, heads=2):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(*lead, heads, toy.D)).astype("f4") for lead in (x, w, x if bias is None else bias)]


def gradients(f):
    return jax.grad(lambda *args: (f(*args) ** 2).sum(), argnums=(0, 1, 2))


def check(transform, f, args):
    assert_close(jax.jit(transform(f))(*args), jax.jit(transform(toy.definition))(*args), 1e-5)


def cpu_mesh(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices("cpu"))


@forms
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,)])
def test_batch_axes(f, batch):
    check(lambda f: lambda *args: (f(*args), gradients(f)(*args)), f, inputs(batch))


@forms
@pytest.mark.parametrize("axes", [(0, None, None), (None, None, 0), (None, 0, None), (0, 0, 0), (1, None, 0)])
def test_vmap(f, axes):
    args = inputs(*[own if axis is None else (3, *own) for axis, own in zip(axes, [(3,), (), (3,)], strict=True)])
    check(lambda f: jax.vmap(f, axes), f, args)
    check(lambda f: gradients(jax.vmap(f, axes)), f, args)
    check(lambda f: jax.vmap(gradients(f), axes), f, args)


@forms
@pytest.mark.parametrize("inner", [(None, None, 0), (None, 0, None)])
def test_nested_vmaps_over_different_arguments(f, inner):
    args = inputs((4,), (3,) * (inner[1] == 0), (3,) * (inner[2] == 0))
    check(lambda f: gradients(jax.vmap(jax.vmap(f, inner), (0, None, None))), f, args)


def test_an_absent_argument_has_no_gradient():
    check(lambda f: jax.grad(lambda x, w: f(x, w).sum(), (0, 1)), toy.stand_in, inputs((2,))[:2])


def test_a_kernel_without_gradients_says_so():
    x, w, bias = inputs((2, 3))
    check(lambda f: jax.vmap(f, (0, None, 0)), toy.without_vjp, (x, w, bias))
    with pytest.raises(TypeError, match=r"toy cannot be differentiated; pass implementation='xla'"):
        gradients(toy.without_vjp)(x, w, bias)


def test_the_portable_form_has_higher_derivatives():
    second = lambda f: lambda *args: jax.jvp(gradients(f), args, args)
    check(second, toy.portable, inputs((2,)))


@forms
@pytest.mark.parametrize("bias", [P("data", "model"), P(None, "model")])
def test_shard_map(f, bias):
    specs = (P("data", "model"), P("model"), bias)
    sharded = lambda f: jax.shard_map(f, mesh=cpu_mesh(AxisType.Auto), in_specs=specs, out_specs=specs[0])
    check(lambda f: gradients(sharded(jax.checkpoint(f))), f, inputs((4,), (), (4 if bias[0] else 2,)))


@pytest.mark.slow
@forms
@pytest.mark.parametrize("in_context", [True, False])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        gradients,
        lambda f: gradients(jax.vmap(f, (0, None, 0))),
        lambda f: jax.vmap(gradients(f), (0, None, 0)),
    ],
    ids=["call", "grad", "grad_of_vmap", "vmap_of_grad"],
)
def test_explicit_mesh(f, transform, in_context):
    args, mesh = inputs((4, 3)), cpu_mesh(AxisType.Explicit)
    specs = (P("data", None, "model"), P(), P("data", None, "model"))
    placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]
    want = jax.jit(transform(toy.definition))(*args)
    with jax.set_mesh(mesh if in_context else None):
        compiled = jax.jit(transform(f)).lower(*placed).compile()
        assert_close(compiled(*placed), want, 1e-5)


@forms
def test_an_axis_that_has_to_stay_whole_is_refused(f):
    x, w, _ = inputs((2,))
    x = jax.device_put(x, NamedSharding(cpu_mesh(AxisType.Explicit), P(None, None, "model")))
    with pytest.raises(ValueError, match=r"x is .*; its axis 2 should not be sharded"):
        jax.jit(f)(x, w)


def test_a_real_kernel(kernels):
    check(lambda f: jax.vmap(gradients(jax.checkpoint(f)), (0, None, 0)), toy.real, inputs((2, 1), heads=1))


@pytest.mark.offline
def test_vmap_is_one_launch_and_shares_the_weight():
    x, w = offline.array(3, 2, 64, toy.D, dtype="float32"), offline.array(64, toy.D, dtype="float32")
    program = offline.compile(jax.vmap(toy.real, (0, None)), x, w)
    program.assert_clean()
    program.assert_not_copied(w)
    assert program.launches == 1


@pytest.mark.offline
@pytest.mark.parametrize(("saved", "launches"), [((), 2), (("toy",), 1)])
def test_saving_the_residuals_spares_the_second_forward(saved, launches):
    f = jax.checkpoint(toy.real, policy=jax.checkpoint_policies.save_only_these_names(*saved))
    assert offline.compile(gradients(f), *inputs((2,))).launches == launches


@pytest.mark.offline
def test_vmap_of_a_kernel_over_a_sharded_axis():
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=offline.devices(count=4))
    array = lambda *shape, spec: offline.array(*shape, toy.D, dtype="float32", sharding=NamedSharding(mesh, spec))
    x, w = array(4, 2, spec=P("data", "model")), array(2, spec=P("model"))
    program = offline.compile(jax.vmap(gradients(toy.real), (0, None, 0)), x, w, x)
    assert program.launches == 1 and not program.collectives


@pytest.mark.offline
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "shard_map"])
def test_sharded_kernels_gather_nothing(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=offline.devices(count=4))
    specs = (P("data", "model"), P("model"))
    array = functools.partial(offline.array, dtype="float32")
    x, w = (
        array(4, 2, toy.D, sharding=NamedSharding(mesh, specs[0])),
        array(2, toy.D, sharding=NamedSharding(mesh, specs[1])),
    )
    f = toy.dispatched
    if kind == AxisType.Auto:
        f = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=specs[0])
    program = offline.compile(lambda x, w: jax.vjp(f, x, w)[1](x), x, w)
    assert program.launches == 1
    assert program.collectives == {"all-reduce"}  # Of the shared weight's gradient.


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
        lambda f: lambda x: jax.linearize(f, x)[1](x),
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
    ],
    ids=["jvp", "linearize", "jacfwd", "hessian", "grad_of_grad"],
)
def test_a_derivative_that_kernels_lack_names_the_xla_form(derivative, wrap):
    x, w, _ = inputs(heads=1)
    with pytest.raises(TypeError, match="for jvp or a higher derivative, pass implementation='xla'"):
        wrap(derivative(wrap(lambda x: (toy.stand_in(x, w) ** 2).sum())))(x)
