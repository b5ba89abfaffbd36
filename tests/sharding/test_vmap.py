"""Every operation under a `vmap` over an explicitly sharded axis, which JAX keeps out of `shard_map`'s reach."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import offline
from tests.sharding.test_operations import CASES, arguments, cases, check_placed, gathers, with_gradients

NAMES = [name for name in CASES if name != "matmul_of_sharded_heads"]  # Explicit axes refuse that one.
MESHES = {"alone": {"data": 2}, "beside_heads": {"data": 2, "model": 2}}


def mapped(case, dtype):
    """The case over a new axis. Weights, and pools that are only read, are shared where it has a batch."""
    axes = tuple(0 if "data" in jax.tree.leaves(spec)[0] else None for spec in case.specs)
    axes = axes if 0 in axes and case.pool is None else (0,) * len(axes)
    twice = lambda x: jnp.stack([x, x / 2 if jnp.issubdtype(x.dtype, jnp.floating) else x])
    args = [x if axis is None else jax.tree.map(twice, x) for x, axis in zip(arguments(case, dtype), axes, strict=True)]
    return with_gradients(case._replace(f=jax.vmap(case.f, axes))), args, axes


def place(put, case, args, axes, sizes, devices):
    mesh = jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Explicit,) * len(sizes), devices=devices)

    def one(axis, spec, tree):
        heads = [name if name == "model" and name in sizes else None for name in spec]
        return jax.tree.map(lambda x: put(x, NamedSharding(mesh, P(*["data"] * (axis == 0), *heads))), tree)

    return [jax.tree.map(functools.partial(one, axis), *own) for axis, *own in zip(axes, case.specs, args, strict=True)]


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", cases(NAMES, quick=("gather_kv",)))
def test_the_xla_forms_match_and_gather_nothing(name, mesh):
    f, args, axes = mapped(CASES[name], "float32")
    placed = place(jax.device_put, CASES[name], args, axes, MESHES[mesh], jax.devices("cpu"))
    assert not gathers(check_placed(f, args, placed))


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize(("name", "mesh"), [("qk_norm_rope", "alone"), *((name, "beside_heads") for name in NAMES)])
def test_h100s_keep_the_kernels_and_gather_nothing(name, mesh):
    case = CASES[name]
    f, args, axes = mapped(case, "bfloat16")
    put = lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    program = offline.compile(f, *place(put, case, args, axes, MESHES[mesh], offline.devices(count=4)))
    assert program.collectives <= {"all-reduce"}
    assert bool(program.launches) == case.has_kernel
