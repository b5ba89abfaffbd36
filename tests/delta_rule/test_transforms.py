"""The delta rule under JAX's transforms.

The interpreter is slow and has one device. So every combination runs on a stand-in for the kernels, which takes the
same path through the transform rules, and those that fit one device run on the kernels too.
"""

import functools
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern._common import device
from jaxkern._delta_rule import batches, forms, xla
from reference import delta_rule as reference
from tests.delta_rule.cases import Inputs, ids, inputs
from tests.helpers import TRITON, assert_close, enable, limit, upcast

TOKENS = 12


def _forward(q, k, v, g, beta, state, segment_ids, *, config, keep, **options):
    chex.assert_rank([q, k, v, g, beta], [4, 4, 4, 3, 3])
    out, end = xla.dense(q, k, v, g, beta, state, segment_ids, **options)
    return out, end, (g.swapaxes(1, 2),) * keep


def _backward(q, k, v, g, beta, state, segment_ids, residuals, dout, dstate, *, config, **options):
    state = jnp.zeros(dstate.shape) if state is None else state
    call = functools.partial(xla.dense, segment_ids=segment_ids, **options)
    return jax.vjp(call, q, k, v, residuals[0].swapaxes(1, 2), beta, state)[1]((dout, dstate))


def _ragged(*args, rows, longest, config, keep, **options):
    return *xla.ragged(*args, max_seqlen=longest, **options), (args[3].T[None],) * keep


def _ragged_backward(*args, rows, longest, config, **options):
    q, k, v, _, beta, pool, starts, lengths, reads, writes, _, (g,), dout, dlast = args
    inside, own = lambda slots: (slots >= 0) & (slots < len(pool)), jnp.arange(len(starts))
    first = jnp.where(inside(reads)[:, None, None, None], pool[reads], 0)
    call = lambda *x: xla.ragged(
        *x, starts, lengths, own, jnp.where(inside(writes), own, -1), None, max_seqlen=longest, **options
    )
    return jax.vjp(call, q, k, v, g[0].T, beta, first)[1]((dout, dlast))


def _decode(*args, longest, config, onto, **options):
    return batches.as_one(functools.partial(xla.ragged, max_seqlen=longest, **options), *args)


STAND_IN = types.SimpleNamespace(
    forward=_forward, backward=_backward, ragged=_ragged, ragged_backward=_ragged_backward, decode=_decode
)


@pytest.fixture(params=["xla", "stand_in", pytest.param("mosaic", marks=[pytest.mark.kernel, pytest.mark.gpu]), TRITON])
def form(request, monkeypatch):
    """The implementation to ask for, the head size, and the devices to shard over."""
    if request.param in ("mosaic", "triton"):
        devices = np.array([jax.devices()[:1]])
        return types.SimpleNamespace(implementation=enable(request, request.param), sizes=(64, 64), devices=devices)
    if request.param == "stand_in":  # The device's name is part of the key under which the trace is cached.
        monkeypatch.setattr(device, "current", lambda: device.Device("gpu", "stand-in", is_hopper=True))
        monkeypatch.setattr(forms, "_kernels", lambda _: STAND_IN)
    implementation = "xla" if request.param == "xla" else "mosaic"
    return types.SimpleNamespace(
        implementation=implementation, sizes=(8, 4), devices=np.reshape(jax.devices("cpu"), (2, 2))
    )


def grad(f):
    def loss(*args):
        out, state = f(*args)
        return jnp.sin(out.astype(jnp.float32)).sum() + jnp.sin(state).sum()

    return jax.grad(loss, range(6))


def scanned(f):
    """Over the first batch axis, passing the state on."""

    def run(*args):
        state, out = lax.scan(lambda state, tokens: f(*tokens, state)[::-1], args[5][0], args[:5])
        return out, state

    return run


def saving(f):
    return jax.checkpoint(f, policy=jax.checkpoint_policies.save_only_these_names(jaxkern.DELTA_RULE_RESIDUALS))


def sharing(*shared):
    """`vmap`, with the arguments at these positions unbatched."""
    axes = tuple(None if i in shared else 0 for i in range(6))
    return lambda f: lambda *args: jax.vmap(f, axes)(*(x[0] if i in shared else x for i, x in enumerate(args)))


TRANSFORMS = {
    "grad_of_vmap_sharing_the_state": lambda f: grad(sharing(5)(f)),
    "vmap_of_grad_over_v_alone": lambda f: sharing(0, 1, 3, 4, 5)(grad(f)),
    "nested_vmaps": lambda f: sharing(0, 1)(sharing(3, 5)(f)),
    "grad_of_scan_of_checkpoint": lambda f: grad(scanned(saving(f))),
    "grad_of_checkpoint_of_vmap": lambda f: grad(jax.checkpoint(jax.vmap(f))),
}


def check(transform, implementation, x, placed=None, exact=None):
    got = jax.jit(transform(functools.partial(jaxkern.gated_delta_rule, implementation=implementation)))(*placed or x)
    assert_close(
        got, jax.jit((exact or transform)(reference.gated_delta_rule))(*upcast(x)), limit("bfloat16", gradient=True)
    )
    return got


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_on_one_device(form, transform):
    check(transform, form.implementation, inputs((2, 2, TOKENS), (1, 2), form.sizes))


@pytest.mark.slow
def test_all_at_once_on_the_kernels(kernels):
    check(lambda f: grad(scanned(saving(sharing(0, 1)(f)))), "mosaic", inputs((2, 2, TOKENS), sizes=(64, 64)))


def test_vmap_over_segment_ids_alone(form):
    segment_ids = np.concatenate([ids((0, 5), (1, 7)), ids((-1, 3), (2, 9))])
    transform = lambda f: lambda *args: jax.vmap(lambda row: f(*args, segment_ids=row))(segment_ids)
    check(transform, form.implementation, inputs((TOKENS,), (1, 2), form.sizes))


def test_the_xla_form_has_forward_and_second_derivatives():
    x = inputs((70,), (1, 2), (8, 4), "float32")
    x.g[30] = -np.inf
    second = lambda f: jax.jit(
        lambda: jax.jvp(grad(f), tuple(x), tuple(inputs((70,), (1, 2), (8, 4), "float32", seed=1)))
    )()
    got = second(functools.partial(jaxkern.gated_delta_rule, implementation="xla"))
    assert_close(got, second(reference.gated_delta_rule), limit("float32", gradient=True))


def mesh_of(form, kind):
    return jax.sharding.Mesh(form.devices, ("data", "model"), axis_types=(kind, kind))


def place(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


BY_HEAD, STATE = P("data", None, "model"), P("data", "model")


def test_shard_map_with_a_key_head_and_a_state_that_devices_share(form):
    """Their gradients have to be summed over the devices."""
    specs = Inputs(P("data"), P("data"), BY_HEAD, BY_HEAD, BY_HEAD, P("model"))
    x = inputs((2, TOKENS), (1, 2), form.sizes)
    x = x._replace(state=x.state[0])
    each_row = lambda f: jax.vmap(f, (0, 0, 0, 0, 0, None))
    mesh = mesh_of(form, AxisType.Auto)
    sharded = lambda f: jax.shard_map(each_row(saving(f)), mesh=mesh, in_specs=tuple(specs), out_specs=(BY_HEAD, STATE))
    check(lambda f: grad(sharded(f)), form.implementation, x, place(mesh, x, specs), lambda f: grad(each_row(f)))


def test_shard_map_without_a_state(form):
    x, mesh = inputs((2, TOKENS), (2, 2), form.sizes)._replace(state=None), mesh_of(form, AxisType.Auto)
    sharded = lambda f: jax.shard_map(f, mesh=mesh, in_specs=BY_HEAD, out_specs=(BY_HEAD, STATE))
    check(lambda f: grad(sharded(f)), form.implementation, x, [*place(mesh, x[:5], [BY_HEAD] * 5), None], grad)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key_heads", "transform"), [(2, grad), (1, lambda f: grad(jax.vmap(f)))], ids=["grad", "vmap"]
)
def test_explicit_mesh(form, key_heads, transform):
    x, mesh = inputs((2, TOKENS), (key_heads, 4), form.sizes), mesh_of(form, AxisType.Explicit)
    keys = BY_HEAD if key_heads == 2 else P("data")
    placed = place(mesh, x, Inputs(keys, keys, BY_HEAD, BY_HEAD, P("data"), STATE))
    gradients = check(transform, form.implementation, x, placed)
    for gradient, arg in zip(gradients, placed, strict=True):
        assert gradient.sharding.is_equivalent_to(arg.sharding, arg.ndim)


def ragged_batch(form, **options):
    x = inputs((TOKENS,), (2, 2), form.sizes, slots=3)
    return x, functools.partial(jaxkern.ragged_gated_delta_rule, implementation=form.implementation, **options)


def test_vmap_of_the_ragged_form_keeps_its_rows_apart(form):
    x, call = ragged_batch(form)
    cu_seqlens, slots = np.array([[0, 5, 99], [-7, 4, 9]]), np.array([[3, 1], [0, -1]])
    got = jax.jit(jax.vmap(lambda cu, slots: call(*x, cu, slots, read_slots=slots - 1)))(cu_seqlens, slots)
    for i in range(2):
        want = reference.ragged_gated_delta_rule(*upcast(x), cu_seqlens[i], slots[i], read_slots=slots[i] - 1)
        assert_close((got[0][i], got[1][i]), want, limit("bfloat16"))


@pytest.mark.parametrize("kind", [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit], ids=str)
def test_ragged_gradients_sharded_by_head(form, kind):
    x, call = ragged_batch(form)
    indices = {"cu_seqlens": np.array([1, 5, TOKENS]), "slots": np.array([3, 1]), "read_slots": np.array([0, 0])}
    mesh = mesh_of(form, kind)
    with jax.set_mesh(mesh):
        got = jax.jit(grad(functools.partial(call, **indices)))(*place(mesh, x, [P(None, "model")] * 6))
    want = grad(functools.partial(reference.ragged_gated_delta_rule, **indices))(*upcast(x))
    assert_close(got, want, limit("bfloat16", gradient=True))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["shard_map", "explicit"])
def test_a_decode_loop_over_a_pool_sharded_by_head(form, kind):
    x, call = ragged_batch(form, max_seqlen=1)
    mesh, spec, slots = mesh_of(form, kind), P(None, "model"), np.array([2, 0])

    def loop(*args):
        step = lambda pool, tokens: call(*tokens, pool, np.arange(3), slots)[::-1]
        pool, out = lax.scan(step, args[5], [a.reshape(2, -1, *a.shape[1:]).swapaxes(0, 1) for a in args[:5]])
        return out.swapaxes(0, 1).reshape(args[2].shape), pool

    f = jax.shard_map(loop, mesh=mesh, in_specs=spec, out_specs=spec) if kind == AxisType.Auto else loop
    got = jax.jit(f, donate_argnums=5)(*place(mesh, x, [spec] * 6))
    want = reference.ragged_gated_delta_rule(*upcast(x), [0, TOKENS // 2, TOKENS], slots)
    assert_close(got, want, limit("bfloat16"))


def test_the_default_follows_the_arrays_to_the_cpu():
    x = inputs((1, TOKENS), sizes=(64, 64))
    check(grad, None, x, jax.device_put(x, jax.devices("cpu")[0]))


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_jitted_or_not_with_jax_or_numpy_arrays(self):
        x = inputs((1, TOKENS), sizes=(64, 64))
        got = self.variant(lambda *args: jaxkern.gated_delta_rule(*args))(*x)
        assert_close(got, jax.jit(reference.gated_delta_rule)(*upcast(x)), limit("bfloat16"))
