import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxkern import LoraWeight, Projection, QuantizedWeight, fused_projections, quantized_matmul, trainable
from reference import projections as reference
from tests import offline
from tests.helpers import assert_close, assert_same_bits, limit, run_example
from tests.weights.cases import normal, weight
from tests.weights.test_matmul import full_size

N, K, RANK = 32, 64, 4


def factors(seed, *leading):
    return normal(seed, *leading, RANK, K, dtype="float32", scale=K**-0.5), normal(
        seed, *leading, N, RANK, dtype="float32"
    )


@pytest.mark.sweep
def test_a_packed_base_with_gradients(implementation):
    (w, dense), x = weight("FP8", N, K), normal(0, 3, K)

    def results(product, x):
        y, pullback = jax.vjp(product, x, *factors(1))
        return y, pullback(normal(2, 3, N).astype(y.dtype))

    adapted = lambda x, a, b: quantized_matmul(x, LoraWeight(w, a, b), implementation=implementation)
    y, gradients = jax.jit(functools.partial(results, adapted))(x)
    want = jax.jit(functools.partial(results, lambda x, a, b: reference.project(x, dense + b @ a)))(
        x.astype(np.float32)
    )
    assert [leaf.dtype for leaf in (y, *gradients)] == [x.dtype, x.dtype, np.float32, np.float32]
    assert_close(y, want[0], limit(x.dtype))
    assert_close(gradients, want[1], limit(x.dtype, gradient=True))


def test_every_epilogue_beside_plain_projections():
    (w, dense), (ordered, values) = weight("FP8", N, K), weight("INT4_ORDER", N, K, group=32)
    x, hidden, vector, gate = (normal(i, *s, dtype="float32") for i, s in enumerate([(3, K), (3, N), (N,), (3,)]))

    def results(x, a, b, merge):
        first = dense + jnp.matmul(b, a, precision="highest") if merge else LoraWeight(w, a, b)
        second = values + jnp.matmul(b, -a, precision="highest") if merge else LoraWeight(ordered, -a, b)
        projections = [
            Projection(first, second),
            Projection(dense).residual(hidden),
            Projection(dense, values if merge else ordered).sigmoid(),
            Projection(first).decay_gate(vector, vector),
            Projection(second).residual(hidden),
            Projection(first).shared_expert(hidden, hidden, gate),
        ]
        return fused_projections(x, projections, implementation="xla")

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(merge):
        y, pullback = jax.vjp(functools.partial(results, merge=merge), x, *factors(1))
        return y, pullback(y)

    assert_close(with_gradients(False), with_gradients(True), limit(x.dtype))


def test_an_adapter_for_each_example():
    (w, dense), x, (a, b) = weight("FP8", N, K), normal(0, 2, 3, K, dtype="float32"), factors(1, 2)
    product = jax.vmap(functools.partial(quantized_matmul, implementation="xla"), (0, LoraWeight(None, 0, 0)))
    assert_close(jax.jit(product)(x, LoraWeight(w, a, b)), x @ (dense + b @ a).mT, limit(x.dtype))


@pytest.mark.parametrize("explicit", [True, False])
def test_sharded_rows_and_outputs(explicit):
    (w, dense), x, (a, b) = weight("INT4_ORDER", N, K, group=32), normal(0, 4, K, dtype="float32"), factors(1)
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    product = plain = functools.partial(quantized_matmul, implementation="xla")
    specs = P("model")
    if not explicit:
        specs = LoraWeight(jax.tree.map(lambda x: P("model") if x.ndim > 1 else P(), w), P(), P("model"))
        product = jax.shard_map(plain, in_specs=(P("data"), specs), out_specs=P("data", "model"))

    @jax.jit
    def results(x, w):
        y, pullback = jax.vjp(lambda x, a, b: product(x, LoraWeight(w.base, a, b)), x, w.a, w.b)
        return y, pullback(y)

    with jax.set_mesh(mesh):
        y, gradients = results(jax.device_put(x, P("data")), jax.device_put(LoraWeight(w, a, b), specs))
        with pytest.raises(ValueError, match="`order` the spec"):
            jax.shard_map(plain, in_specs=(P(), P("model")), out_specs=P(None, "model"))(
                x, jax.device_put(w, P("model"))
            )
    assert y.sharding.spec == P("data", "model")
    want = x @ (dense + b @ a).T
    assert_close((y, gradients), (want, (want @ (dense + b @ a), b.T @ want.T @ x, want.T @ x @ a.T)), limit(x.dtype))


def test_members():
    (packed, dense), (a, b) = weight("FP8", N, K), factors(1, 2)
    for base in (packed, dense):
        w = LoraWeight(jax.tree.map(lambda x: np.stack([x, x]), base), a, b)
        assert (w.shape, w.ndim, w[1].shape) == ((2, N, K), 3, (N, K))
        assert w.nbytes == 2 * base.nbytes + a.nbytes + b.nbytes
        got = jax.jit(lambda w: (w.dequantize(), w.take([5, -1, N])))(w)
        assert_close(got, (dense + b @ a, (dense + b @ a)[:, [5, 0, 0]] * np.float32([[1], [0], [0]])), 1e-6)


def test_only_quantised_weights_are_frozen():
    (w, dense), (a, b) = weight("INT4_ORDER", N, K, group=32), factors(1)
    tree = {"adapted": LoraWeight(w, a, b), "dense": [dense, None]}
    assert jax.tree.structure(trainable(tree)) == jax.tree.structure(tree)
    assert jax.tree.leaves(trainable(tree)) == [False] * 4 + [True] * 3


def test_the_manuals_recipe_keeps_a_quantised_weights_bits():
    pytest.importorskip("optax")
    names = run_example("docs/weights.md", 1)
    before, after = names["params"]["up"], names["trained"]["up"]
    assert isinstance(after.base, QuantizedWeight)
    assert_same_bits(after.base, before.base)
    assert (after.a != before.a).any() and names["loss"](names["trained"]) < names["loss"](names["params"])


@pytest.mark.offline
def test_the_base_stays_packed_and_shares_its_launch():
    w = LoraWeight(full_size("INT4"), offline.array(16, 4096, dtype="float32"), offline.array(12288, 16))
    program = offline.compile(quantized_matmul, offline.array(1, 4096), w)
    program.assert_clean()
    assert program.launches == 1 and program.temp_bytes < w.base.nbytes / 4


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w, a, b: (w, a.T, b), ValueError, r"w.a has shape \(64, 4\).*K = 64, as in w.base"),
        (lambda w, a, b: (w, a, b[:, :1]), ValueError, r"w.b has shape \(32, 1\).*r = 4, as in w.a"),
        (lambda w, a, b: (w, a[:0], b[:, :0]), ValueError, "rank r should be at least 1"),
        (lambda w, a, b: (w, None, b), TypeError, "w.a is NoneType"),
        (lambda w, a, b: (LoraWeight(w, a, b), a, b), TypeError, "w.base is LoraWeight"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        quantized_matmul(normal(0, K), LoraWeight(*change(weight("FP8", N, K)[0], *factors(1))))
