"""The steps before and after a forward kernel, alone: whole calls with this many items are too slow to interpret."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import PagedKVCache
from jaxkern._common import in_place
from jaxkern._gpu.launch import launch
from jaxkern._paged import plan
from jaxkern._paged.batch import Batch, Options
from jaxkern._paged.mosaic.combine import combine
from jaxkern._paged.mosaic.work import Work
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("kernels")


def batch_of(options, q_lens, kv_lens, q_offsets=None):
    """Six query heads on two KV heads of 64."""
    pool, table = jnp.zeros((1, 16, 2, 64), jnp.bfloat16), jnp.zeros((1, len(kv_lens), 1000), jnp.int32)
    q, bounds = jnp.zeros((1, sum(q_lens), 6, 64), jnp.bfloat16), np.cumsum([[0, *q_lens]], axis=1, dtype=np.int32)
    lengths, offsets = (None if x is None else np.array([x], np.int32) for x in (kv_lens, q_offsets))
    return Batch.of(options, q, PagedKVCache.from_arrays(pool, pool), None, table, lengths, bounds, offsets)


def test_blocks_find_the_items_that_xla_plans():
    q_lens, kv_lens = [0] * 70, [900] * 70
    for number, q_len, kv_len in [(1, 1, 50), (31, 2, 9000), (32, 2, -4), (40, 1, 2**30), (69, 1, 300)]:
        q_lens[number], kv_lens[number] = q_len, kv_len
    options = Options(True, 12000, 1.0, None, max_q_len=2, ragged=True)
    tiling = plan.Tiling(rows=4, keys=64, align=16, tiles=7, max_runs=12, waves=2, startup=256)

    @jax.jit
    def both():
        batch = batch_of(options, q_lens, kv_lens)
        work = Work.of(batch, options, tiling, decode=True)

        def body(refs, index):
            for field, value in enumerate(work.item(refs, index, index >= 0)):
                refs.items[index, field] = value

        outputs = {"items": jax.ShapeDtypeStruct((work.items, len(plan.Item._fields)), jnp.int32)} | work.outputs
        found = launch("items", body, grid=(work.items,), inputs={"work": work.inputs}, outputs=outputs)
        return found["items"], found["plan"], plan.plan(batch.sequences, options, batch.group, tiling)

    got, recorded, want = map(np.asarray, both())
    rows, splits = plan.Item(*want.T).rows, plan.Item(*want.T).splits
    assert set(splits[rows > 0]) > {1} and (rows == 0).any()
    np.testing.assert_array_equal(plan.Item(*got.T).rows, rows)
    np.testing.assert_array_equal(got[rows > 0], want[rows > 0])
    np.testing.assert_array_equal(recorded, got[: tiling.max_runs])


@pytest.mark.parametrize("splits", [(3, 19), pytest.param((2, 10, 37, 73, 150), marks=pytest.mark.gpu)], ids=str)
def test_combine_merges_any_number_of_runs(splits):
    rng, options = np.random.default_rng(0), Options(True, None, 1.0, None, max_q_len=1, ragged=True)
    items = [plan.Item(i, i, 0, 3, 0, 0, 0, 0, 0, run, n) for i, n in enumerate(splits) for run in range(n)]
    parts, lses = (rng.standard_normal((len(items), 2, 4, *more), np.float32) for more in ((64,), ()))
    parts[:, :, 3], lses[:, :, 3], lses[1] = np.nan, np.nan, -np.inf

    @jax.jit
    def merge(items, parts, lses):
        results = [in_place.new_ref(jnp.zeros((6 * len(splits), *more), jnp.float32)) for more in ((64,), ())]
        batch = batch_of(options, [1] * len(splits), splits)
        combine(items, batch, (parts.reshape(-1, 64), lses.reshape(-1)), tuple(results), 4, used_rows=3)
        return [in_place.freeze(x) for x in results]

    starts, weights = np.cumsum([0, *splits[:-1]]), np.exp(lses[:, :, :3])
    total = np.add.reduceat(weights, starts)
    out = np.add.reduceat(weights[..., None] * parts[:, :, :3], starts) / total[..., None]
    assert_close(merge(np.array(items, np.int32), parts, lses), [out.reshape(-1, 64), np.log(total).ravel()], 1e-5)
