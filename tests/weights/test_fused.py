import functools

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern import LoraWeight, Projection, ProjectionConfig, fused_projections
from jaxkern._common import device
from jaxkern._weights import samples
from jaxkern._weights.mosaic import alike, route
from reference import projections as reference
from tests import offline
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu, run_example, upcast
from tests.weights.cases import normal, weight

K = 256
LIGHT = ("bfloat16", "INT4", "float32", "bfloat16", "float16", "bfloat16")  # Quick to interpret.
MIXED = ("Q4_K", "Q6_K", "bfloat16", "Q8_0", "FP8", "INT4_ZP")
SIZES = (40, 40, 16, 5, 24, 24)


def operands(rows):
    return {
        "a": normal(1, SIZES[3], dtype="float32"),
        "dt": normal(2, SIZES[3]),
        "hidden": normal(3, *rows, SIZES[4]),
        "moe": normal(4, *rows, SIZES[4], dtype="float32"),
        "gate": normal(5, *rows),
    }


def layer(w, a, dt, hidden, moe, gate):
    """A gate/up pair, and each epilogue."""
    return [
        Projection(w[0], w[1]),
        Projection(w[2]).sigmoid(),
        Projection(w[3], dtype=jnp.float32).decay_gate(a, dt),
        Projection(w[4]).residual(hidden),
        Projection(w[5]).shared_expert(hidden, moe, gate),
    ]


def expected(x, w, a, dt, hidden, moe, gate):
    y = [reference.project(x, matrix) for matrix in w]
    return (
        reference.project(x, w[0], w[1]),
        jax.nn.sigmoid(y[2]),
        reference.decay_gate(y[3], a, dt),
        reference.residual(y[4], hidden),
        reference.shared_expert(y[5], hidden, moe, gate),
    )


def weights(formats, k=K):
    return zip(*(weight(f, n, k, seed) for seed, (f, n) in enumerate(zip(formats, SIZES, strict=True))), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formats", "rows", "k"),
    [(LIGHT, (3,), K), on_gpu(MIXED, (1,), 2048), on_gpu(MIXED, (3, 7), 2304), on_gpu(MIXED, (2, 150), K)],
)
def test_matches_and_has_the_same_bits_as_alone(implementation, formats, rows, k):
    (w, dense), x, extra = weights(formats, k), normal(0, *rows, k), operands(rows)
    projections = layer(w, **extra)
    fused = jax.jit(functools.partial(fused_projections, implementation=implementation))
    got = fused(x, projections)
    assert [leaf.dtype for leaf in jax.tree.leaves(got)] == [x.dtype] * 2 + [jnp.float32] + [x.dtype] * 4
    assert_close(got, jax.jit(expected)(upcast(x), dense, **upcast(extra)), limit(x.dtype))
    assert_same_bits(got, [fused(x, [projection])[0] for projection in projections])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "rows", "sizes", "k"),
    [
        ("INT4", 3, (24, 21, 8, 5), 128),
        on_gpu("Q4_K", 1, (2056, 37, 4104, 70), 4096),
        on_gpu("Q4_K", 16, (8200, 32, 1032, 32), 2304),
        on_gpu("Q6_K", 19, (520, 70, 40, 5), 1024),
        on_gpu("bfloat16", 4, (2048, 16, 1001, 16), 1024),
    ],
)
def test_projections_that_share_code_have_the_same_bits_as_alone(kernels, format, rows, sizes, k):
    """Two kinds take turns, each with two sizes. One has an operand of its own width."""
    w, dense = zip(*(weight(("bfloat16" if i % 2 else format), n, k, i) for i, n in enumerate(sizes)), strict=True)
    x, hidden = normal(0, rows, k), {i: normal(i, rows, sizes[i]) for i in (1, 3)}
    projections = [Projection(w[i]).residual(hidden[i]) if i % 2 else Projection(w[i]) for i in range(4)]
    assert alike.groups(projections) == [[0, 2], [1, 3]]
    fused = jax.jit(
        functools.partial(fused_projections, implementation="mosaic", config=ProjectionConfig(max_few_rows=32))
    )
    got, y = fused(x, projections), [reference.project(upcast(x), matrix) for matrix in dense]
    want = tuple(reference.residual(y[i], upcast(hidden[i])) if i % 2 else y[i] for i in range(4))
    assert_close(got, want, limit(x.dtype))
    assert_same_bits(got, [fused(x, [projection])[0] for projection in projections])


def test_only_projections_that_differ_in_size_alone_share_code():
    w, taller, other = weight("INT4", 16, K)[0], weight("INT4", 48, K)[0], normal(0, 16, K)
    residuals = [Projection(w).residual(normal(0, 1, 16, dtype=dtype)) for dtype in ("bfloat16", "float32")]
    rest = [Projection(w, w), Projection(w, dtype="float32"), Projection(w).sigmoid(), *residuals]
    groups = alike.groups([Projection(w), Projection(other), Projection(taller), Projection(upcast(other)), *rest])
    assert groups == [[0, 2], [1], [3], [4], [5], [6], [7], [8]]


def test_a_large_dense_weight_leaves_the_launch(kernels):
    (large, large_values), (small, small_values) = weight("bfloat16", 4104, K), weight("bfloat16", 5, K)
    x, hidden = normal(0, 17, K), normal(1, 17, 5)
    got = fused_projections(x, [small, large, Projection(small).residual(hidden)], implementation="mosaic")
    y = upcast(x) @ small_values.T
    assert_close(got, (y, upcast(x) @ large_values.T, (upcast(hidden) + y, y)), limit(x.dtype))


def test_more_work_than_sms(kernels, monkeypatch):
    """Then the warpgroups of one block serve different projections."""
    monkeypatch.setattr(device, "sm_count", lambda: 2)
    (w, dense), x = zip(weight("INT4", 104, 128), weight("bfloat16", 7, 128), strict=True), normal(0, 2, 128)
    want = tuple(upcast(x) @ matrix.T for matrix in dense)
    assert_close(fused_projections(x, w, implementation="mosaic"), want, limit(x.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "rows", "sizes", "k"),
    [
        ("INT4", 17, (72, 8, 16), 256),
        on_gpu("Q4_K", 61, (12288, 2056, 4096), 4096),
        on_gpu("Q6_K", 100, (520,) * 3, 1024),
    ],
)
def test_weights_share_a_launch_of_the_many_row_kernel(kernels, format, rows, sizes, k):
    w, dense = zip(*(weight(format, n, k, seed) for seed, n in enumerate((sizes[0], *sizes))), strict=True)
    x, config = normal(0, rows, k), ProjectionConfig(max_few_rows=0, jointly=True)
    projections = [Projection(w[2], dtype=x.dtype), Projection(*w[:2], dtype=x.dtype), Projection(w[3], dtype=x.dtype)]
    assert [launch.members for launch in route.shared(x, projections, config)] == [[0, 2], [1]]
    assert [launch.members for launch in route.shared(x, projections, ProjectionConfig(max_few_rows=0))] == [[1]]
    want = tuple(reference.project(upcast(x), *own) for own in (dense[2:3], dense[:2], dense[3:]))
    assert_close(fused_projections(x, projections, implementation="mosaic", config=config), want, limit(x.dtype))


def test_float32():
    (w, dense), x, extra = weights(LIGHT), normal(0, 3, K, dtype="float32"), upcast(operands((3,)))
    got = fused_projections(x, layer(w, **extra), implementation="xla")
    assert_close(got, jax.jit(expected)(x, dense, **extra), limit(x.dtype))


def test_the_decay_gate_keeps_its_digits_at_both_ends(implementation):
    dt = np.linspace(-60, 100, 48, dtype=np.float32)
    projection = Projection(np.zeros((48, 8), np.float32), dtype="float32").decay_gate(np.ones_like(dt), dt)
    (got,) = fused_projections(normal(0, 8), [projection], implementation=implementation)
    np.testing.assert_allclose(got, np.logaddexp(0, dt.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize(
    ("implementation", "formats", "config"),
    [("xla", LIGHT, None), ("mosaic", LIGHT, ProjectionConfig(max_few_rows=0)), on_gpu("mosaic", MIXED, None)],
    indirect=["implementation"],
)
def test_gradients(implementation, formats, config):
    (w, dense), x, extra = weights(formats), normal(0, 3, K), operands((3,))

    def gradients(f, w, x, trained, extra):
        def loss(x, trained, extra):
            results = f(x, (*w[:2], trained, *w[3:]), **extra)
            return sum((y * normal(i, *y.shape, dtype="float32")).sum() for i, y in enumerate(jax.tree.leaves(results)))

        return jax.jit(jax.grad(loss, (0, 1, 2)))(x, trained, extra)

    def fused(x, w, **extra):
        return fused_projections(x, layer(w, **extra), implementation=implementation, config=config)

    want = gradients(expected, dense, *upcast((x, dense[2], extra)))
    assert_close(gradients(fused, w, x, w[2], extra), want, limit(x.dtype, gradient=True))


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield {x.aval.dtype.name for x in equation.invars}
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from products(inner)


@pytest.mark.parametrize("form", ["xla", "mosaic"])
def test_no_product_of_the_backward_pass_has_a_float32_factor(form):
    (w, _), x, extra = weights(LIGHT), normal(0, 200, K), operands((200,))
    adapted = LoraWeight(w[1], normal(6, 2, K), normal(7, SIZES[1], 2))

    def loss(x, w):
        results = fused_projections(x, [*layer(w, **extra), Projection(w[0], adapted)], implementation=form)
        return sum(y.astype(jnp.float32).sum() for y in jax.tree.leaves(results))

    with jaxkern.target("H100"):
        found = list(products(jax.make_jaxpr(jax.grad(loss, (0, 1), allow_int=True))(x, w).jaxpr))
    assert len(found) > 16 and set().union(*found) == {"bfloat16"}


def test_derivatives_of_a_float32_result():
    """Forward and second derivatives pass through its rule too. A float16 one takes cotangents below its range."""
    x, w = normal(0, 3, K), normal(1, 8, K)
    ours = lambda x, w: fused_projections(x, [Projection(w, dtype=jnp.float32)], implementation="xla")[0]

    def derivatives(f, x, w):
        gradient = jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))
        return jax.jit(lambda *args: jax.jvp(gradient, args, (x[::-1], w[::-1])))(x, w)

    assert_close(
        derivatives(ours, x, w), derivatives(reference.project, *upcast((x, w))), limit(x.dtype, gradient=True)
    )
    x, w = x.astype(np.float16), (upcast(w) * 1e4).astype(np.float16)
    got = jax.jit(jax.grad(lambda x: 1e-8 * ours(x, w).sum()))(x)
    assert_close(got[0], 1e-8 * upcast(w).sum(0), limit(x.dtype, gradient=True))


def test_many_rows_in_xla():
    (w, dense), x, extra = weights(LIGHT), normal(0, 20, K), operands((20,))
    got = fused_projections(x, layer(w, **extra), implementation="xla")
    assert_close(got, jax.jit(expected)(upcast(x), dense, **upcast(extra)), limit(x.dtype))


def test_bare_weights_and_none_at_all():
    (w, dense), x = weight("INT4", 24, K), normal(0, K)
    want = upcast(x) @ dense.T
    assert_close(fused_projections(x, (w, dense), implementation="xla"), (want, want), limit(x.dtype))
    assert fused_projections(x, [], implementation="xla") == ()


def test_a_sharded_weight_beside_a_replicated_one():
    (w, dense), (small, small_dense) = weight("INT4", 64, K), weight("float32", 5, K)
    x = normal(0, 3, K, dtype="float32")
    loss = lambda x, *w: sum((y**2).sum() for y in fused_projections(x, w, implementation="xla"))
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))):
        got = jax.jit(jax.grad(loss))(x, jax.device_put(w, P("model")), jax.device_put(small, P()))
    assert_close(got, 2 * x @ (dense.T @ dense + small_dense.T @ small_dense), limit(x.dtype))


def test_part_of_a_tile_cannot_be_sharded():
    (w, _), x, hidden = weight("INT4", 24, K), normal(0, K), normal(1, 24)
    with jax.set_mesh(
        jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    ):
        for projection in (jax.device_put(w, P("model")), Projection(w).residual(jax.device_put(hidden, P("model")))):
            with pytest.raises(ValueError, match=r"\(24, 256\).*multiple of 16"):
                fused_projections(x, [projection], implementation="xla")


@pytest.mark.offline
def test_compiles_to_one_clean_launch():
    sources = [samples.sources(format, n, 2048) for format, n in zip(samples.FORMATS, SIZES, strict=False)]
    w = jax.eval_shape(lambda: [samples.build(format, *s) for format, s in zip(samples.FORMATS, sources, strict=False)])
    w[2] = offline.array(SIZES[2], 2048)
    extra = operands((16,))
    program = offline.compile(lambda x, w, e: fused_projections(x, layer(w, **e)), offline.array(16, 2048), w, extra)
    program.assert_clean()
    assert program.launches == 1 and " fusion(" not in program.hlo


X, W = np.zeros((2, 8), np.float32), np.zeros((4, 8), np.float32)
Y = X[:, :4]


@pytest.mark.parametrize(
    ("projections", "error", "message"),
    [
        (W, TypeError, "projections is ndarray; it should be a list or tuple"),
        ([W, W[:, :4]], ValueError, r"projections\[1\] has shape \(4, 4\).*K = 8"),
        ([(W, W)], TypeError, r"projections\[0\] is tuple"),
        ([Projection(W, W[:3])], ValueError, r"projections\[0\].up has shape \(3, 8\).*N = 4"),
        ([Projection(W).decay_gate(X[0], Y[0])], ValueError, r"projections\[0\]'s a has shape \(8,\)"),
        ([Projection(W).residual(Y[0])], ValueError, r"hidden has shape \(4,\)"),
        ([Projection(W).shared_expert(Y, Y, Y)], ValueError, r"gate has shape \(2, 4\)"),
        ([Projection(W, dtype=jnp.int8)], TypeError, "dtype is int8"),
        ([Projection(W, epilogue="relu")], ValueError, "epilogue 'relu'"),
    ],
)
def test_bad_input(projections, error, message):
    with pytest.raises(error, match=message):
        fused_projections(X, projections)


def test_one_epilogue_only():
    with pytest.raises(ValueError, match="only one"):
        Projection(W).sigmoid().residual(Y)


def test_the_manuals_example_runs():
    names = run_example("docs/weights.md")
    assert_close(upcast(names["added"]), upcast(names["x"]) @ names["w"].dequantize().T, limit("bfloat16"))
