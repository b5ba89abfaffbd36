"""What the compilers make of MoBA and dense attention for an H100. No GPU is needed."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxkern
from tests import offline
from tests.offline import array

pytestmark = pytest.mark.offline

SPILL_BUDGET = 16  # Bytes stored, by any one kernel.
moba = functools.partial(jaxkern.moba_attention, block_size=128, top_k=7)


@pytest.fixture(autouse=True)
def no_sort(monkeypatch):
    """Without a GPU, XLA swaps the library's radix sort for dozens of kernels that are slow to compile."""
    monkeypatch.setattr(jax.lax, "sort_key_val", lambda *pair: jax.lax.optimization_barrier(pair))


def with_backward(f):
    def run(q, k, v, d_out):
        out, pull_back = jax.vjp(f, q, k, v)
        return out, pull_back(d_out)

    return run


def test_training_at_64k_fits_7_gb_and_checkpoint_repeats_no_kernel():
    policy = jax.checkpoint_policies.save_only_these_names(jaxkern.ATTENTION_RESIDUALS, jaxkern.MOBA_BLOCKS)
    x = array(2, 65536, 16, 128)
    program = offline.compile(with_backward(jax.checkpoint(jax.vmap(moba), policy=policy)), x, x, x, x)
    program.assert_clean(SPILL_BUDGET)
    assert program.launches == 5
    assert 8 * 2 * x.size + program.temp_bytes < 7e9


@pytest.mark.parametrize(("dim", "top_k"), [(64, 32), (256, 7)])
def test_other_head_sizes_on_an_explicit_mesh(dim, top_k):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2, devices=offline.devices(count=4))
    x = array(2, 8192, 2, dim, sharding=NamedSharding(mesh, P("data", None, "model")))
    program = offline.compile(with_backward(functools.partial(moba, top_k=top_k, implementation="mosaic")), x, x, x, x)
    program.assert_clean(SPILL_BUDGET)
    assert not program.collectives


@pytest.mark.parametrize(
    ("f", "dims", "launches"),
    [
        (functools.partial(jaxkern.attention, soft_cap=30.0, sinks=np.zeros(4, np.float32)), (192, 128), 3),
        (functools.partial(moba, block_size=32, top_k=64, deterministic=True), (96, 96), 6),
    ],
    ids=["dense", "moba"],
)
def test_options_with_a_traced_scale(f, dims, launches):
    q, k, v, d_out = (array(2, 4096, *x) for x in ((4, dims[0]), (2, dims[0]), (2, dims[1]), (4, dims[1])))
    run = lambda scale, *args: with_backward(functools.partial(f, scale=scale, implementation="mosaic"))(*args)
    program = offline.compile(run, array(dtype="float32"), q, k, v, d_out)
    program.assert_clean()
    assert program.launches == launches


def test_segment_ids_cost_no_copy():
    run = lambda ids, *args: with_backward(functools.partial(jaxkern.attention, segment_ids=ids))(*args)
    x = array(1, 1024, 16, 64)
    program = offline.compile(run, array(1, 1024, dtype="int32"), x, x, x, x)
    program.assert_clean(SPILL_BUDGET)
    assert program.temp_bytes < 4 * x.size + x.size  # The float32 sum of dq, and less than half of one input.


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_whole_rows_compute_no_table(deterministic):
    x, f = array(4, 4096, 4, 128), functools.partial(jaxkern.attention, deterministic=deterministic)
    program = offline.compile(with_backward(f), x, x, x, x)
    program.assert_clean()
    tables = re.findall(r"= \(?s32\[\d+,.* fusion\(.*", program.hlo)
    assert all("broadcast" in line for line in tables)  # XLA still fills one that has a single value.


@pytest.mark.slow
def test_each_layer_clears_its_own_sums():
    x, layers = array(1, 1024, 16, 64), lambda q, k, v: jaxkern.attention(jaxkern.attention(q, k, v), k, v)
    assert not re.search(r"= f32\[1,1024,1024\]\S* copy\(", offline.compile(with_backward(layers), x, x, x, x).hlo)


def test_a_decode_step_copies_neither_keys_nor_values():
    k, indices = array(2, 100_001, 8, 128), (array(2, dtype="int32"), array(2, 100_001, dtype="int32"))
    step = lambda q, k, v, kv_lens, ids: (
        moba(q, k, v, kv_lens=kv_lens),
        moba(q, k, v, kv_lens=kv_lens, segment_ids=ids),
    )
    program = offline.compile(step, array(2, 1, 32, 128), k, k, *indices)
    assert program.temp_bytes < 0.2 * 2 * k.size


@pytest.mark.parametrize("f", [moba, jaxkern.attention], ids=["moba", "dense"])
def test_the_xla_forms_have_linear_memory(f):
    x = array(1, 2**18, 2, 64)
    program = offline.compile(with_backward(functools.partial(f, implementation="xla")), x, x, x, x)
    assert program.temp_bytes < 60 * 2 * x.size  # The scores would be 8192 times q, and the gates 64 times.


def test_the_kernels_lower_under_shard_map_and_vmap():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=offline.devices(count=4))
    spec, config = P("data", None, "model"), jaxkern.MobaConfig(workspace_bytes=10**6)
    x = array(2, 2048, 4, 64, sharding=NamedSharding(mesh, spec))
    f = jax.shard_map(jax.vmap(functools.partial(moba, config=config)), mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.default_device(offline.devices()[0]):
        text = jax.jit(with_backward(f)).lower(x, x, x, x).as_text()
    assert text.count("custom_call @mosaic_gpu") == 5 and "all_gather" not in text
