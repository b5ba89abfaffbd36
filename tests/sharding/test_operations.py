"""Every operation on a mesh with `Auto` axes, and weights that are stored sharded along their columns."""

import dataclasses
import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from jaxkern import GatedDeltaNetParams, GatedDeltaNetState, LoraWeight, PagedKVCache, Projection, QuantizedWeight
from tests import offline
from tests.helpers import assert_close

ROWS, HEADS, POOL = P("data"), P("data", None, "model"), P(None, None, "model")


class Case(NamedTuple):
    f: Any
    make: Any  # From a function that draws floats of a shape, to the arguments.
    specs: tuple
    moved: tuple = ()  # The arguments that have gradients.
    pool: int | None = None
    has_kernel: bool = True


def numbers(*shape, below):
    return (jnp.arange(np.prod(shape), dtype=jnp.int32) * 7 % below).reshape(shape)


def tokens(draw, *lead):
    return draw(*lead, 2, 64), draw(*lead, 2, 64), draw(*lead, 4, 64), -abs(draw(*lead, 4)), abs(draw(*lead, 4))


def qkv(draw):
    return draw(2, 256, 4, 64), draw(2, 256, 2, 64), draw(2, 256, 2, 64)


def cache(draw):
    return PagedKVCache.from_arrays(draw(64, 64, 2, 64), draw(64, 64, 2, 64))


def with_means(draw):
    pages = cache(draw)
    empty = PagedKVCache.create(64, 64, 2, 64, k_format=pages.k_format, key_means=True)
    return jaxkern.append_kv(empty, pages.k_pages, pages.v_pages, jnp.arange(4096).reshape(64, 64))


def int4(w):
    return QuantizedWeight.quantize(w, "INT4")


def lora(draw, *shape):
    return LoraWeight(draw(*shape), draw(*shape[:-2], 8, shape[-1]), draw(*shape[:-1], 8))


def experts(draw, stack=lambda draw, *shape: draw(*shape)):
    return draw(2, 8, 128), numbers(2, 8, 2, below=5), draw(2, 8, 2), *(stack(draw, 4, 128, 128) for _ in range(3))


def block(draw):
    return GatedDeltaNetParams.init(jax.random.key(0), 128, 2, 4, 128, 128, dtype=draw().dtype)


def ragged(draw):
    return jnp.array([0, 1, 2], jnp.int32), jnp.array([5, 3], jnp.int32)


BLOCK = jax.eval_shape(lambda: block(lambda: jnp.zeros(()))).partition_specs("model")
STATES = GatedDeltaNetState(POOL, POOL, POOL, P(None, "model"))
ROUTED = (ROWS,) * 3 + (P("model"),) * 3
moba = lambda f: functools.partial(f, block_size=64, top_k=1)

CASES = {
    "gated_delta_rule": Case(jaxkern.gated_delta_rule, lambda d: tokens(d, 2, 64), (HEADS,) * 5, (0, 1, 2, 3, 4)),
    "ragged_gated_delta_rule": Case(
        functools.partial(jaxkern.ragged_gated_delta_rule, max_seqlen=1),
        lambda d: (*tokens(d, 2), d(64, 4, 64, 64).astype("f4"), *ragged(d)),
        (P(None, "model"),) * 6 + (P(), P()),
        pool=5,
    ),
    "gated_delta_net": Case(jaxkern.gated_delta_net, lambda d: (block(d), d(2, 256, 128)), (BLOCK, ROWS), (0, 1)),
    "ragged_gated_delta_net": Case(
        functools.partial(jaxkern.ragged_gated_delta_net, max_seqlen=1),
        lambda d: (block(d), d(2, 128), GatedDeltaNetState.zeros(block(d), 64), *ragged(d)),
        (BLOCK, P(), STATES, P(), P()),
        pool=2,
    ),
    "attention": Case(jaxkern.attention, qkv, (HEADS,) * 3, (0, 1, 2)),
    "moba_attention": Case(moba(jaxkern.moba_attention), qkv, (HEADS,) * 3, (0, 1, 2)),
    "moba_select": Case(moba(jaxkern.moba_select), lambda d: qkv(d)[:2], (HEADS,) * 2),
    "moba_weights": Case(moba(jaxkern.moba_weights), lambda d: qkv(d)[:2], (HEADS,) * 2, has_kernel=False),
    "paged_attention": Case(
        jaxkern.paged_attention,
        lambda d: (d(2, 4, 4, 64), cache(d), numbers(2, 2, below=64), jnp.array([100, 9])),
        (HEADS, POOL, ROWS, ROWS),
        (0, 1),
    ),
    "paged_moba_attention": Case(
        moba(jaxkern.paged_moba_attention),
        lambda d: (d(2, 1, 4, 64), with_means(d), numbers(2, 4, below=64), jnp.array([200, 9])),
        (HEADS, POOL, ROWS, ROWS),
    ),
    "append_kv_with_means": Case(
        jaxkern.append_kv,
        lambda d: (with_means(d), d(4, 2, 64), d(4, 2, 64), numbers(4, below=99)),
        (POOL, P(None, "model"), P(None, "model"), P()),
        pool=0,
        has_kernel=False,
    ),
    "append_kv": Case(
        jaxkern.append_kv,
        lambda d: (cache(d), d(4, 2, 64), d(4, 2, 64), numbers(4, below=99)),
        (POOL, P(None, "model"), P(None, "model"), P()),
        pool=0,
        has_kernel=False,
    ),
    "append_kv_quantised": Case(
        jaxkern.append_kv,
        lambda d: (
            PagedKVCache.create(64, 64, 2, 128, k_format="fp8"),
            d(4, 2, 128),
            d(4, 2, 128),
            numbers(4, below=99),
        ),
        (POOL, P(None, "model"), P(None, "model"), P()),
        pool=0,
    ),
    "copy_pages": Case(
        jaxkern.copy_pages,
        lambda d: (cache(d), *[ragged(d)[1] + i for i in (0, 1)]),
        (POOL, P(), P()),
        pool=0,
        has_kernel=False,
    ),
    "gather_kv": Case(jaxkern.gather_kv, lambda d: (cache(d), numbers(2, 2, below=64)), (POOL, ROWS), has_kernel=False),
    "merge_attention": Case(
        lambda out, lse: jaxkern.merge_attention([out, -out], [lse, 2 * lse]),
        lambda d: (d(2, 4, 4, 64), d(2, 4, 4).astype("f4")),
        (HEADS, HEADS),
        (0, 1),
        has_kernel=False,
    ),
    "qk_norm_rope": Case(
        jaxkern.qk_norm_rope,
        lambda d: (*qkv(d)[:2], numbers(2, 256, below=99), d(64), d(64)),
        (HEADS, HEADS, ROWS, P(), P()),
        (0, 1, 3, 4),
    ),
    "quantized_matmul": Case(
        jaxkern.quantized_matmul, lambda d: (d(2, 2, 256), int4(d(64, 256))), (ROWS, P("model")), (0,)
    ),
    "matmul_of_sharded_heads": Case(
        jaxkern.quantized_matmul, lambda d: (d(2, 2, 256), d(64, 256)), (HEADS, P(None, "model")), (0, 1)
    ),
    "adapter": Case(
        jaxkern.quantized_matmul,
        lambda d: (d(2, 2, 256), lora(d, 64, 256)),
        (ROWS, LoraWeight(P("model"), P(), P("model"))),
        (0, 1),
    ),
    "fused_projections": Case(
        lambda x, gate, up, odd, **how: jaxkern.fused_projections(x, [Projection(gate, up), odd], **how),
        lambda d: (d(2, 2, 256), d(64, 256), d(64, 256), int4(d(24, 256))),
        (ROWS, P("model"), P("model"), P()),
        (0, 1, 2),
    ),
    "routed_experts": Case(jaxkern.routed_experts, experts, ROUTED, (0, 2, 3, 4, 5)),
    "adapted_experts": Case(jaxkern.routed_experts, lambda d: experts(d, lora), ROUTED, (0, 2, 3, 4, 5)),
    "grouped_matmul": Case(
        jaxkern.grouped_matmul,
        lambda d: (d(32, 128), d(4, 128, 128), jnp.array([3, 0, 18, 7])),
        (ROWS, P("model"), P()),
        (0, 1),
    ),
}
COLUMNS = P(None, "data")
FSDP = {
    "dense": CASES["matmul_of_sharded_heads"]._replace(specs=(ROWS, P("model", "data"))),
    "quantised": Case(jaxkern.quantized_matmul, lambda d: (d(2, 2, 512), int4(d(64, 512))), (ROWS, COLUMNS), (0,)),
    "adapter": CASES["adapter"]._replace(specs=(ROWS, COLUMNS)),
    "experts": CASES["routed_experts"]._replace(specs=(ROWS,) * 3 + (P("model", None, "data"),) * 3),
    "grouped": CASES["grouped_matmul"]._replace(specs=(P(), P("model", None, "data"), P())),
    "block": Case(
        jaxkern.gated_delta_net,
        lambda d: (block(d), d(2, 8, 128)),
        (
            dataclasses.replace(
                BLOCK, q_proj=P("model", "data"), v_proj=P("model", "data"), out_proj=P("data", "model")
            ),
            ROWS,
        ),
        (0, 1),
    ),
}


def cases(table, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in table]


def arguments(case, dtype):
    rng = np.random.default_rng(0)
    return case.make(lambda *shape: jnp.asarray(rng.normal(size=shape) / 8, dtype))


def place(put, case, args, devices, kinds=(AxisType.Auto,) * 2):
    mesh = jax.make_mesh((2, 2), ("data", "model"), kinds, devices=devices)
    each = lambda spec, tree: jax.tree.map(lambda x: put(x, NamedSharding(mesh, spec)), tree)
    return jax.tree.map(each, case.specs, args)


def with_gradients(case):
    def loss(*args):
        results = case.f(*args)
        return sum((y.astype("f4") ** 2).sum() for y in jax.tree.leaves(results)), results

    return jax.grad(loss, case.moved, has_aux=True) if case.moved else case.f


def check_placed(f, args, placed):
    """Holds `f` on the mesh to its results on one device, and returns its HLO."""
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(f).lower(*placed).compile()
        assert_close(compiled(*placed), jax.jit(f)(*args), 1e-4)
    return compiled.as_text()


def check_values(case, **options):
    args = arguments(case, "float32")
    return check_placed(with_gradients(case), args, place(jax.device_put, case, args, jax.devices("cpu"), **options))


def gathers(hlo):
    return re.findall("all-gather|all-to-all|collective-permute", hlo)


def compile_for_h100s(case, **options):
    args = jax.eval_shape(lambda: arguments(case, "bfloat16"))
    placed = place(lambda x, sharding: x.update(sharding=sharding), case, args, offline.devices(count=4), **options)
    donated = () if case.pool is None else case.pool
    return offline.compile(with_gradients(case), *placed, donate_argnums=donated), placed


@pytest.mark.parametrize("name", cases(CASES, quick=("matmul_of_sharded_heads",)))
def test_the_xla_forms_match_and_gather_nothing(name):
    assert not gathers(check_values(CASES[name]))


@pytest.mark.offline
@pytest.mark.parametrize(
    "name",
    cases(
        CASES,
        quick=set(CASES) - {"gated_delta_net", "gated_delta_rule", "moba_attention", "adapter", "adapted_experts"},
    ),
)
def test_four_h100s_gather_nothing(name):
    case = CASES[name]
    program, args = compile_for_h100s(case)
    assert program.collectives <= {"all-reduce"}
    assert bool(program.launches) == case.has_kernel
    if case.pool is not None:
        program.assert_in_place(
            jax.tree.map(lambda x: offline.array(*x.sharding.shard_shape(x.shape), dtype=x.dtype), args[case.pool])
        )


@pytest.mark.offline
def test_a_pool_stays_in_place_as_a_carry():
    step = CASES["ragged_gated_delta_rule"]

    def loop(*args):
        return jax.lax.scan(lambda pool, _: step.f(*args[:5], pool, *args[6:])[::-1], args[5], length=3)

    program, _ = compile_for_h100s(step._replace(f=loop))
    assert program.launches == 1 and not program.collectives
    program.assert_in_place(offline.array(64, 2, 64, 64, dtype="float32"))


@pytest.mark.offline
def test_jvp_through_a_real_kernel_names_the_xla_form():
    x, positions = offline.array(8, 2, 64), offline.array(8, dtype="int32")
    with pytest.raises(TypeError, match="pass implementation='xla'"):
        offline.compile(lambda x, at: jax.jvp(lambda x: jaxkern.qk_norm_rope(x, x, at), (x,), (x,)), x, positions)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("name", cases(FSDP, quick=("dense",)))
def test_weights_sharded_along_their_columns_are_gathered(name, kind):
    assert "all-gather" in check_values(FSDP[name], kinds=(kind, kind))
