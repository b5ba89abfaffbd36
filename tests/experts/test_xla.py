"""What only the XLA form does: float32, forward mode and higher derivatives, any shape, and meshes on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern
from reference import experts as reference
from tests.experts import cases
from tests.helpers import assert_close, limit, run_example
from tests.weights.cases import normal

routed = functools.partial(jaxkern.routed_experts, implementation="xla")
grouped = functools.partial(jaxkern.grouped_matmul, implementation="xla")
ODD = {"hidden": 10, "inner": 7, "dtype": "float32"}


def test_forward_mode_and_second_derivatives():
    x, w = normal(0, 40, 10, dtype="float32"), cases.stack("float32", 3, 7, 10)

    def derivatives(f, x, w):
        gradient = jax.grad(lambda x, w: jnp.sin(f(x, w, np.array([30, 0, 7]))).sum(), (0, 1))
        size = lambda x, w: sum((g**2).sum() for g in gradient(x, w))
        return jax.jvp(gradient, (x, w), (x[::-1], w[::-1])), jax.grad(size, (0, 1))(x, w)

    got, want = (jax.jit(derivatives, static_argnums=0)(f, x, w) for f in (grouped, reference.grouped_matmul))
    assert_close(got, want, limit("float32", gradient=True))


def test_gradient_of_a_vmap_in_float32_at_odd_sizes():
    args, dy = cases.layer(40, top=3, **ODD), normal(9, 40, 10, dtype="float32")

    def mapped(*args):
        split = [x.reshape(4, 10, -1) for x in args[:3]]
        return jax.vmap(routed, (0, 0, 0, None, None, None))(*split, *args[3:]).reshape(40, -1)

    got = jax.jit(lambda *a: cases.pullback(mapped, a, dy))(*args)
    assert_close(got, cases.routed_pullback(args, dy), limit("float32"))


def test_work_follows_the_picks_and_not_the_experts():
    def costs(count):
        stack = jax.ShapeDtypeStruct((count, 1024, 1024), jnp.float32)
        x, experts, weights, *_ = cases.layer(8, hidden=1024, inner=1, dtype="float32")
        program = jax.jit(routed).lower(x, experts, weights, stack, stack, stack).compile()
        return np.array([program.cost_analysis()["flops"], program.memory_analysis().temp_size_in_bytes])

    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU, XLA leaves the products out of its count.
        assert (costs(256) < 1.1 * costs(16)).all()


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
class TestMeshes:
    def test_tokens_and_experts_sharded(self):
        args, dy = cases.layer(40, top=3, **ODD), normal(9, 40, 10, dtype="float32")
        want = cases.routed_pullback(args, dy)
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "expert"))):
            placed = *jax.device_put(args[:3], P("data")), *jax.device_put(args[3:], P("expert"))
            got = jax.jit(functools.partial(cases.pullback, routed))(placed, jax.device_put(dy, P("data")))
        assert got[0].sharding.spec[0] == "data" and got[1][3].sharding.spec[0] == "expert"
        assert_close(got, want, limit("float32"))

    def test_the_callers_own_shard_map(self):
        args = cases.layer(40, top=3, **ODD)
        mesh = jax.make_mesh((4,), ("expert",), (jax.sharding.AxisType.Auto,))

        @jax.shard_map(mesh=mesh, in_specs=(P(),) * 3 + (P("expert"),) * 3, out_specs=P())
        def layer(x, experts, *rest):
            return jax.lax.psum(routed(x, experts - jax.lax.axis_index("expert"), *rest), "expert")

        assert_close(jax.jit(layer)(*args), cases.routed(*args), limit("float32"))

    def test_groups_of_sharded_quantised_experts(self):
        args = normal(0, 40, 64), cases.stack("Q8_0", 4, 16, 64), np.array([3, 20, 0, 9], np.int32)
        want = cases.grouped(*args)
        with jax.set_mesh(jax.make_mesh((4,), ("expert",))):
            got = grouped(args[0], *jax.device_put(args[1:], P("expert")))
        assert_close(got, want, limit("bfloat16"))


def test_the_manuals_example():
    assert run_example("docs/experts.md")["y"].shape == (10, 128)
