import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from jaxkern import Projection, ProjectionConfig, QuantizedWeight, fused_projections, quantized_matmul
from jaxkern._common import device
from jaxkern._weights import samples
from jaxkern._weights.mosaic import many_rows, route
from tests import offline
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu
from tests.weights.cases import normal, values, weight

MANY_ROWS = ProjectionConfig(max_few_rows=0)


def check(implementation, format, rows, n, k, dtype="bfloat16", group=128, config=None):
    (w, dense), x = weight(format, n, k, group=group), normal(rows, rows, k, dtype=dtype)
    got = quantized_matmul(x, w, implementation=implementation, config=config)
    assert got.dtype == x.dtype
    assert_close(got, x.astype(np.float32) @ dense.T, limit(dtype))


@pytest.mark.parametrize(
    ("format", "rows", "n", "k", "dtype", "group"),
    [
        ("Q3_K", 1, 24, 1280, "bfloat16", None),
        ("Q4_K", 16, 16, 2048, "bfloat16", None),
        ("Q5_K", 3, 24, 1280, "float16", None),
        ("Q6_K", 8, 48, 256, "bfloat16", None),
        ("Q8_0", 2, 16, 10944, "bfloat16", None),
        ("FP8", 5, 1, 40, "bfloat16", None),
        ("INT4", 19, 33, 384, "bfloat16", 128),
        ("INT4_ZP", 4, 21, 360, "float16", 24),
        ("float32", 1, 17, 264, "bfloat16", None),
    ],
)
def test_matches_the_dense_product(implementation, format, rows, n, k, dtype, group):
    check(implementation, format, rows, n, k, dtype, group or 128)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [*samples.FORMATS, "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("rows", "n", "k", "dtype"), [(1, 48, 4096, "float16"), (13, 4100, 2304, "bfloat16"), (300, 1000, 1280, "float16")]
)
def test_every_format_on_every_path(format, rows, n, k, dtype):
    check("mosaic", format, rows, n, k, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["Q3_K", "Q4_K", "Q8_0", "INT4", "INT4_ZP"])
@pytest.mark.parametrize("rows", [3, 13])
def test_weights_of_five_slabs_for_each_sm(format, rows):
    """These take the queue, units of three slabs, or one strand at a time."""
    check("mosaic", format, rows, 5 * 16 * device.sm_count() - 9, 2304, "bfloat16")


@pytest.mark.parametrize("seed", [0, *map(on_gpu, range(1, 5))])
def test_random_shapes(kernels, seed):
    rng = np.random.default_rng(seed)
    rows, n, group, groups = (int(rng.integers(1, top)) for top in (24, 40, 9, 24))
    check("mosaic", "INT4_ZP", rows, n, 8 * group * groups, group=8 * group)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group", "scale_dtype"), [(16, "float32"), (32, "float16"), (96, "bfloat16"), (768, "float32")]
)
def test_int4_groups(group, scale_dtype):
    packed, scales, zero_points = samples.sources("INT4_ZP", 40, 768, group=group)
    sources, x = (packed, scales.astype(jnp.dtype(scale_dtype)), zero_points), normal(0, 2, 768)
    got = quantized_matmul(x, QuantizedWeight.from_int4(*sources), implementation="mosaic")
    assert_close(got, x.astype(np.float32) @ values("INT4", *sources).T, limit(x.dtype))


@pytest.mark.parametrize(
    ("format", "n", "k"), [("Q6_K", 24, 1280), ("FP8", 3, 40), on_gpu("Q8_0", 48, 10944), on_gpu("Q4_K", 16, 256)]
)
def test_many_rows(kernels, format, n, k):
    check("mosaic", format, 40, n, k, config=MANY_ROWS)


def check_tiling(format, rows, n, k, tiling, dtype="bfloat16", result=None):
    (w, dense), x = weight(format, n, k, group=96), normal(rows, rows, k, dtype=dtype)
    got = jax.jit(lambda x, w: many_rows.multiply(x, [w], jnp.dtype(result or dtype), tiling)[0])(x, w)
    assert got.dtype == (result or dtype)
    assert_close(got, x.astype(np.float32) @ dense.T, limit(dtype))


@pytest.mark.parametrize(
    ("format", "rows", "n", "k", "consumers", "result"),
    [("Q6_K", 70, 72, 256, 2, None), ("INT4_ZP", 20, 67, 288, 1, "float32")],
)
def test_one_block_makes_several_tiles(kernels, monkeypatch, format, rows, n, k, consumers, result):
    monkeypatch.setattr(device, "sm_count", lambda: 1)
    check_tiling(format, rows, n, k, route.Tiling(64, consumers), result=result)


@pytest.mark.slow
def test_blocks_split_k(kernels):
    check_tiling("INT4_ZP", 20, 72, 960, route.Tiling(64, 1, splits=2))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "tiling", "rows", "n", "k", "dtype", "result"),
    [
        ("Q3_K", (256, 2), 1300, 4104, 1280, "float16", None),
        ("Q4_K", (192, 2), 1001, 4099, 768, "bfloat16", "float32"),
        ("Q5_K", (128, 2), 700, 4104, 512, "bfloat16", None),
        ("Q4_K", (64, 2, 4), 61, 4099, 3072, "bfloat16", "float32"),
        ("Q6_K", (64, 3), 61, 4099, 1024, "bfloat16", "float32"),
        ("INT4", (128, 3, 2), 100, 1000, 1536, "float16", None),
        ("Q8_0", (128, 1, 3), 130, 520, 1312, "float16", None),
        ("Q6_K", (64, 2), 3, 8, 256, "float16", None),
        ("Q8_0", (256, 2), 600, 520, 10944, "bfloat16", None),
        ("FP8", (256, 1), 5, 1, 32, "float16", "float32"),
        ("INT4", (128, 1), 1300, 1000, 96, "bfloat16", None),
        ("INT4_ZP", (64, 1), 600, 1000, 1056, "float16", None),
    ],
)
def test_every_format_and_tiling(format, tiling, rows, n, k, dtype, result):
    check_tiling(format, rows, n, k, route.Tiling(*tiling), dtype, result)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["Q4_K", "Q8_0"])
def test_a_weight_that_fills_the_gpu(format):
    for rows in (1, 16, 500):
        check("mosaic", format, rows, 16 * 5 * device.sm_count() + 8, 2304)


@pytest.mark.gpu
def test_many_rows_by_stacked_weights():
    packed, scales = samples.sources("INT4", 2, 2, 4096, 1024)
    w, x = QuantizedWeight.from_int4(packed, scales), normal(0, 512, 1024)
    assert route.tiling(x, w[0, 0], x.dtype)
    dense = values("INT4", packed.reshape(-1, 128), scales.reshape(-1, 8)).reshape(w.shape)
    got = jax.vmap(jax.vmap(functools.partial(quantized_matmul, x)))(w)
    assert_close(got, x.astype(np.float32) @ dense.mT, limit(x.dtype))


@pytest.mark.parametrize("format", ["Q5_K", "INT4_ZP"])
def test_float32_is_not_narrowed(format):
    check("xla", format, 3, 24, 1280, "float32")


def test_leading_axes_and_no_rows(implementation):
    w, dense = weight("bfloat16", 16, 64)
    for shape in [(), (1, 1), (2, 0)]:
        x = normal(0, *shape, 64)
        assert_close(quantized_matmul(x, w, implementation=implementation), x.astype(np.float32) @ dense.T, 1e-2)


def test_a_nan_stays_in_its_row_or_column(implementation):
    codes, scales = samples.sources("FP8", 20, 40)
    codes[3, 7] = np.nan
    x = normal(0, 3, 40)
    x[1, 0] = np.nan
    got = quantized_matmul(x, QuantizedWeight.from_fp8(codes, scales), implementation=implementation)
    np.testing.assert_array_equal(np.isnan(got), (np.arange(3) == 1)[:, None] | (np.arange(20) == 3))


@pytest.mark.parametrize("format", ["INT4", on_gpu("Q4_K")])
def test_per_example_gradients_under_checkpoint(implementation, format):
    (w, dense), x = weight(format, 24, 256), normal(0, 2, 3, 256)

    def gradients(product, x):
        return jax.vmap(jax.grad(jax.checkpoint(lambda x: jnp.sin(product(x).astype(jnp.float32)).sum())))(x)

    got = jax.jit(functools.partial(gradients, lambda x: quantized_matmul(x, w, implementation=implementation)))(x)
    want = gradients(lambda x: jnp.matmul(x, dense.T, precision="highest"), x.astype(np.float32))
    assert got.dtype == x.dtype
    assert_close(got, want, limit(x.dtype, gradient=True))


def test_a_quantised_weight_is_frozen():
    (w, _), x = weight("INT4", 24, 256), normal(0, 256)
    gradient = jax.grad(lambda w: quantized_matmul(x, w, implementation="xla").sum(), allow_int=True)(w)
    assert not gradient.arrays[1].any()


def test_forward_mode():
    (w, dense), x = weight("INT4", 24, 256), normal(0, 256, dtype="float32")
    _, tangent = jax.jvp(lambda x: quantized_matmul(x, w, implementation="xla"), (x,), (x[::-1],))
    assert_close(tangent, dense @ x[::-1], limit(x.dtype))


def test_stacked_weights_under_vmap_and_scan(implementation):
    packed, scales = samples.sources("INT4", 2, 16, 128)
    w, x = QuantizedWeight.from_int4(packed, scales), normal(0, 3, 128)
    product = functools.partial(quantized_matmul, x, implementation=implementation)
    mapped, scanned = jax.jit(lambda w: (jax.vmap(product)(w), jax.lax.map(product, w)))(w)
    want = np.stack([x.astype(np.float32) @ values("INT4", *layer).T for layer in zip(packed, scales, strict=True)])
    assert_close((mapped, scanned), (want, want), limit(x.dtype))


@pytest.mark.parametrize("explicit", [True, False])
def test_sharded_rows_and_outputs(explicit):
    (w, dense), x = weight("INT4", 64, 256), normal(0, 4, 256, dtype="float32")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    product = functools.partial(quantized_matmul, implementation="xla")
    if not explicit:
        product = jax.shard_map(product, in_specs=(P("data"), P("model")), out_specs=P("data", "model"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, P("data")), jax.device_put(w, P("model"))
        y, dx = jax.jit(lambda x, w: (product(x, w), jax.grad(lambda x: (product(x, w) ** 2).sum())(x)))(*placed)
    assert y.sharding.spec == P("data", "model")
    assert_close((y, dx), (x @ dense.T, 2 * x @ dense.T @ dense), limit(x.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "rows", "n", "k"),
    [
        ("INT4", 2, 40, 2176),
        ("INT4_ZP", 9, 16, 2176),
        on_gpu("INT4_ZP", 8, 1000, 128),
        on_gpu("Q2_K", 3, 1000, 2304),
        on_gpu("Q3_K", 5, 1000, 5376),
        on_gpu("Q5_K", 9, 1000, 5376),
    ],
)
def test_the_plan_changes_no_bit(kernels, format, rows, n, k):
    (w, dense), x = weight(format, n, k), normal(0, rows, k)
    configs = ProjectionConfig(slabs=1, warpgroups=2), ProjectionConfig(slabs=2, warpgroups=1)
    projections = [Projection(w, dtype=jnp.float32)]
    got, other = (fused_projections(x, projections, implementation="mosaic", config=config) for config in configs)
    assert_same_bits(got, other)
    assert_close(got[0], x.astype(np.float32) @ dense.T, limit(x.dtype))


@pytest.mark.parametrize("fields", [{"slabs": 3}, {"warpgroups": True}, {"max_few_rows": -1}])
def test_a_bad_config(fields):
    with pytest.raises(ValueError, match=f"{next(iter(fields))} is"):
        ProjectionConfig(**fields)


@pytest.mark.gpu
def test_the_same_bits_every_time_and_in_any_batch():
    (w, _), x = weight("Q4_K", 4100, 2304), normal(0, 40, 2304)
    whole = quantized_matmul(x, w)
    for rows in (40, 1, 9):
        assert_same_bits(quantized_matmul(x[:rows], w), whole[:rows])


@pytest.mark.huge
def test_past_two_to_the_31_elements():
    (w, dense), x = weight("INT4", 16, 8192), normal(0, 2, 8192)
    tiles = 2**14 + 1
    huge = jax.tree.map(lambda a: jnp.pad(a, [(tiles - 1, 0), (0, 0), (0, 0), (0, 0)]), w)
    for config in (None, MANY_ROWS):
        got = quantized_matmul(x, huge, config=config)
        assert_close(got[:, -16:], x.astype(np.float32) @ dense.T, limit(x.dtype))
        assert not got[:, :-16].any()
    got = quantized_matmul(x, jnp.pad(dense.astype(x.dtype), [(16 * (tiles - 1), 0), (0, 0)]))
    assert_close(got[:, -16:], x.astype(np.float32) @ dense.T, limit(x.dtype))


def full_size(format, n=12288, k=4096):
    sources = samples.sources(format, 16, k)
    small = jax.eval_shape(lambda: samples.build(format, *sources))
    return jax.tree.map(lambda x: offline.array(n // 16, *x.shape[1:], dtype=x.dtype), small)


@pytest.mark.offline
@pytest.mark.parametrize("format", samples.FORMATS)
def test_compiles_to_one_clean_launch(format):
    for rows in (1, 16):
        program = offline.compile(quantized_matmul, offline.array(rows, 4096), full_size(format))
        program.assert_clean()
        assert (program.launches, program.temp_bytes) == (1, 0)


@pytest.mark.offline
def test_four_blocks_fit_on_an_sm_where_a_weight_needs_them():
    (kernel,) = offline.compile(quantized_matmul, offline.array(16, 4096), full_size("Q6_K", 14336)).kernels
    assert kernel.registers <= 128


@pytest.mark.offline
@pytest.mark.parametrize("format", ["Q6_K", "FP8"])  # They need the most registers.
def test_many_rows_need_no_scratch(format):
    program = offline.compile(quantized_matmul, offline.array(4096, 4096), full_size(format))
    program.assert_clean()
    assert (program.launches, program.temp_bytes) == (1, 0)


@pytest.mark.offline
def test_vmap_is_one_launch_that_shares_the_weight():
    program = offline.compile(jax.vmap(quantized_matmul, (0, None)), offline.array(4, 2, 4096), full_size("INT4"))
    assert (program.launches, program.temp_bytes) == (1, 0)


@pytest.mark.offline
def test_training_holds_one_unpacked_weight_at_a_time():
    def loss(x, layers):
        return functools.reduce(lambda x, w: jnp.tanh(quantized_matmul(x, w)), layers, x).astype(jnp.float32).sum()

    program = offline.compile(jax.grad(loss), offline.array(256, 4096), [full_size("INT4", 4096)] * 4)
    program.assert_clean()
    assert program.temp_bytes < 2 * (4096 * 4096 * 2)


@pytest.mark.offline
def test_a_sharded_kernel_gathers_nothing():
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2, devices=offline.devices(count=4)
    )
    place = lambda axis, x: offline.array(*x.shape, dtype=x.dtype, sharding=jax.NamedSharding(mesh, P(axis)))
    w = jax.tree.map(functools.partial(place, "model"), full_size("INT4"))
    program = offline.compile(quantized_matmul, place("data", offline.array(4, 4096)), w)
    assert (program.launches, program.collectives) == (1, set())


@pytest.mark.offline
def test_compiles_past_two_to_the_31_elements():
    offline.compile(quantized_matmul, offline.array(1, 8192), full_size("INT4", 2**18 + 16, 8192)).assert_clean()


X, W = np.zeros((2, 256), np.float32), np.zeros((4, 256), np.float32)


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((X[:, :8], W), {}, ValueError, r"w has shape \(4, 256\).*K = 8, as in x"),
        ((X, W[None]), {}, ValueError, "w has shape"),
        ((X, W[:0]), {}, ValueError, "at least one row"),
        ((X, W.astype(np.uint8)), {}, TypeError, "w has dtype uint8"),
        ((X, {"weight": W}), {}, TypeError, "w is dict; it should be a QuantizedWeight or an array"),
        ((X.astype(np.int32), W), {}, TypeError, "x has dtype int32"),
        ((X, W), {"config": 2}, TypeError, "config is 2"),
        ((X, W), {"implementation": "mosaic"}, ValueError, "x is float32"),
        ((X[:, :12].astype(np.float16), W[:, :12]), {"implementation": "mosaic"}, ValueError, "K is 12"),
    ],
)
def test_bad_input(args, options, error, message):
    with pytest.raises(error, match=message):
        quantized_matmul(*args, **options)
