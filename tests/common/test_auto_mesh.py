"""Meshes with `Auto` axes, on the toy operation."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from tests import offline
from tests.common import toy
from tests.common.test_transforms import forms, gradients, inputs
from tests.helpers import assert_close

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SPECS = P("data", None, "model"), P("model"), P("data", None, "model")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


def mesh_of(*kinds, shape=(2, 2), devices=None):
    return jax.make_mesh(shape, ("data", "model"), kinds or (AUTO, AUTO), devices=devices or jax.devices("cpu"))


def put(mesh, args, specs=SPECS):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(args, specs, strict=True)]


def check(transform, f, args, placed, mesh=None, gathers=False):
    want = jax.jit(transform(toy.definition))(*args)
    with jax.set_mesh(mesh):
        compiled = jax.jit(transform(f)).lower(*placed).compile()
        assert_close(compiled(*placed), want, 1e-5)
    assert bool(re.search("all-gather|all-to-all|collective-permute", compiled.as_text())) == gathers


def layers(f):
    layer = jax.checkpoint(f)
    return gradients(lambda x, w, bias: lax.scan(lambda x, w: (layer(x, w, bias), None), x, jnp.stack([w, -w]))[0])


TRANSFORMS = {
    "call": lambda f: f,
    "grad_of_vmap": lambda f: gradients(jax.vmap(f, (0, None, 0))),
    "vmap_of_grad": lambda f: jax.vmap(gradients(f), (0, None, 0)),
    "scan_of_checkpoint": layers,
}


@forms
@pytest.mark.parametrize("transform", [name if name == "grad_of_vmap" else slow(name) for name in TRANSFORMS])
@pytest.mark.parametrize(
    ("kinds", "in_context"),
    [((AUTO, AUTO), False), slow((EXPLICIT, AUTO), True)],
    ids=["auto", "mixed"],
)
def test_nothing_is_gathered(f, transform, kinds, in_context):
    args, mesh = inputs((4, 3)), mesh_of(*kinds)
    check(TRANSFORMS[transform], f, args, put(mesh, args), mesh if in_context else None)


@forms
@pytest.mark.parametrize(
    ("manual", "specs"), [("data", (P("data"), P())), slow("model", (P(None, None, "model"), P("model")))]
)
def test_inside_a_shard_map_over_the_other_axis(f, manual, specs):
    args, mesh = inputs((4, 3)), mesh_of()
    options = {"mesh": mesh, "in_specs": (*specs, specs[0]), "out_specs": specs[0], "axis_names": {manual}}
    check(lambda g: gradients(jax.shard_map(g, **options) if g is f else g), f, args, put(mesh, args))


@forms
def test_explicit_beside_auto_axes(f):
    args = inputs((4, 3))
    check(gradients, f, args, put(mesh_of(AUTO, EXPLICIT), args))


@pytest.mark.slow
def test_the_portable_form_has_higher_derivatives():
    args, mesh = inputs((4, 3)), mesh_of()

    def second(f):
        pushed = lambda *args: jax.vmap(lambda *tangents: jax.jvp(f, args, tangents)[1])(*(x[None] for x in args))
        return lambda *args: (jax.jvp(gradients(f), args, args), gradients(pushed)(*args))

    check(second, toy.portable, args, put(mesh, args), mesh)


@forms
@pytest.mark.slow
def test_without_jit(f):
    args = inputs((4, 3))
    assert_close(f(*put(mesh_of(), args)), toy.definition(*args), 1e-5)


def test_an_axis_that_has_to_stay_whole_is_gathered_with_a_warning():
    args = inputs((4,))
    placed = put(mesh_of(), args, (P("data", None, "model"), P(), P()))
    with pytest.warns(jaxkern.FallbackWarning, match=r"x has shape \(4, 2, 128\).* axis 2 is sharded"):
        check(lambda f: f, toy.stand_in, args, placed, gathers=True)


def test_fewer_heads_than_devices():
    """The reshape leaves half of the mesh axis on the heads, and half on the channels."""
    x, w, bias = inputs((4,))
    args = x.reshape(4, -1), w, bias
    placed = put(mesh_of(shape=(1, 4)), args, (P(None, "model"), P(), P()))
    with pytest.warns(jaxkern.FallbackWarning, match="axis 2 is sharded"):
        check(lambda f: lambda flat, *rest: f(flat.reshape(x.shape), *rest), toy.stand_in, args, placed, gathers=True)


@forms
@pytest.mark.parametrize("transform", [lambda f: f, gradients], ids=["call", "grad"])
def test_a_mesh_that_tracing_cannot_see_is_reported(f, transform):
    shardings = [NamedSharding(mesh_of(), spec) for spec in SPECS]
    with pytest.warns(jaxkern.FallbackWarning, match="jax.set_mesh"):
        jax.jit(transform(f), in_shardings=shardings).lower(*inputs((4, 3)))


def test_an_export_is_right_and_says_that_it_gathers():
    args = inputs((4, 3))
    placed = put(mesh_of(), args)
    with pytest.warns(jaxkern.FallbackWarning, match="exported program"):
        exported = jax.export.export(jax.jit(toy.stand_in), platforms=["cpu"])(*placed)
    assert_close(exported.call(*placed), toy.definition(*args), 1e-5)


def test_one_device_has_no_callback():
    mesh = mesh_of(shape=(1, 1), devices=jax.devices("cpu")[:1])
    for args in (inputs((4, 3)), put(mesh, inputs((4, 3)))):
        assert "CustomSPMDPartitioning" not in jax.jit(gradients(toy.stand_in)).lower(*args).as_text()


def test_a_cache_key_without_pointers_still_sees_the_function():
    flag = "jax_remove_custom_partitioning_ptr_from_cache_key"
    jax.config.update(flag, True)
    try:
        text = jax.jit(lambda *args: toy.stand_in(*args)).lower(*put(mesh_of(), inputs((4, 3)))).as_text()
    finally:
        jax.config.update(flag, False)
    assert "CustomSPMDPartitioning" in text and "tanh" in text


@pytest.mark.offline
def test_a_real_kernel_gathers_nothing():
    mesh = mesh_of(devices=offline.devices(count=4))
    shapes = zip(inputs((4, 3)), SPECS, strict=True)
    args = [offline.array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec)) for x, spec in shapes]
    program = offline.compile(gradients(toy.real), *args)
    assert program.launches == 1 and program.collectives == {"all-reduce"}
