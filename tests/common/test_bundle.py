import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import Bundle, QuantizedWeight
from tests.helpers import assert_same_bits


def tree():
    rng = np.random.default_rng(0)
    normal = lambda *shape, dtype="float32": jnp.asarray(rng.standard_normal(shape), dtype)
    packed = lambda: QuantizedWeight.from_fp8(normal(64, 32, dtype="float8_e4m3fn"), normal(64))
    layers = [{"w": normal(4, 16), "half": normal(8, 16, dtype="bfloat16"), "q": packed()} for _ in range(3)]
    return {"layers": layers, "unaligned": [normal(5), normal(5)], "alone": normal(64, 1), "host": np.ones(64, "f")}


@pytest.mark.parametrize("donate", [False, True])
def test_it_opens_as_the_tree_that_it_was(donate):
    given = tree()
    bundle = Bundle.of(given, donate=donate)
    assert len(jax.tree.leaves(bundle)) == len(jax.tree.leaves(given["layers"][0])) + 4
    assert_same_bits(jax.jit(Bundle.open)(bundle), tree())
    assert given["layers"][0]["w"].is_deleted() == donate and not given["alone"].is_deleted()


def test_an_array_that_is_there_twice_can_be_donated():
    x = jnp.arange(64.0)
    assert_same_bits(Bundle.of([x, x], donate=True).open(), [np.arange(64, dtype="f")] * 2)


def test_split_arrays_stay_as_they_are_and_whole_ones_keep_their_devices():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu"))
    place = lambda spec: [jax.device_put(jnp.full(128, i), jax.NamedSharding(mesh, spec)) for i in range(2)]
    given = place(jax.P("x")), place(jax.P()), [jax.device_put(jnp.ones(64), d) for d in jax.devices("cpu")[:2]]
    bundle = Bundle.of(given)
    assert len(bundle.arrays) == 5
    assert_same_bits(bundle.open(), given)
    assert [x.devices() for x in jax.tree.leaves(bundle.open())] == [x.devices() for x in jax.tree.leaves(given)]
