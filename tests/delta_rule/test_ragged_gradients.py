"""The gradients of `ragged_gated_delta_rule`, to the tokens and the pool."""

import functools

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from tests.delta_rule.cases import inputs
from tests.delta_rule.test_ragged import SLOTS, batches, exact, make, offsets
from tests.helpers import assert_close, limit, on_gpu, only_kernels, upcast


def with_gradients(f, x, cotangents):
    results, pull_back = jax.vjp(lambda x: f(*x), x)
    return results, pull_back(jax.tree.map(lambda dy, y: dy.astype(y.dtype), cotangents, results))[0]


def check(implementation, x, cu_seqlens, slots, read_slots, **options):
    """Tokens in no sequence, and their cotangents, hold NaN."""
    slots, rng = np.array(slots), np.random.default_rng(7)
    dout, dpool = (rng.standard_normal(a.shape).astype(a.dtype) for a in (x.v, x.state))
    dead = np.ones(len(x.q), bool)
    dead[cu_seqlens[0] : cu_seqlens[-1]] = np.repeat((slots < 0) | (slots >= len(x.state)), np.diff(cu_seqlens))
    options |= {"cu_seqlens": cu_seqlens, "slots": slots, "read_slots": np.array(read_slots)}
    want = with_gradients(functools.partial(exact, **options), *upcast((x, (dout, dpool))))
    for array in (*x[:5], dout):
        array[dead] = np.nan
    call = functools.partial(jaxkern.ragged_gated_delta_rule, **options, implementation=implementation)
    got = jax.jit(functools.partial(with_gradients, call))(x, (dout, dpool))
    assert [dx.dtype for dx in got[1]] == [a.dtype for a in x]
    rounded = min(x.q.dtype, x.state.dtype, key=lambda dtype: dtype.itemsize)
    assert_close(got[0], want[0], limit(rounded))
    assert_close(got[1], want[1], limit(rounded, gradient=True))
    assert not any(np.asarray(dx)[dead].any() for dx in got[1][:5])


@pytest.mark.slow
@batches
def test_float32(batch):
    x, cu_seqlens, options = make(batch, "float32")
    saves = {"save_slots": np.array([-1, 4, *[-1] * 10])} if batch == "drafts" else {}
    check("xla", x, cu_seqlens, [3, 2, 1, 0], [3, 2, -1, 2], **options, **saves)


@pytest.mark.slow
@only_kernels
def test_a_shared_prefix_and_a_skipped_sequence(implementation):
    x = inputs((80,), slots=4, unit=False)
    check(implementation, x, 2 + offsets([5, 3, 67]), [0, -1, 2], [3, 1, 3], normalize_qk=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "sizes", "pool", "config"),
    [
        ((1, 2), (128, 128), "float32", DeltaRuleConfig(v_splits=1)),
        ((1, 1), (128, 128), "bfloat16", DeltaRuleConfig(v_splits=1, pieces=2)),
        ((1, 1), (256, 64), "float32", DeltaRuleConfig(pieces=2)),
        ((1, 2), (48, 96), "float16", None),
    ],
    ids=["fused", "fused_in_pieces", "wide_in_pieces", "odd"],
)
@only_kernels
def test_every_backward_kernel(implementation, heads, sizes, pool, config):
    x = inputs((100,), heads, sizes, slots=4, decay=256, unit=False)
    x = x._replace(state=x.state.astype(jax.numpy.dtype(pool)))
    check(implementation, x, 1 + offsets([70, 0, 20]), [0, 1, 2], [3, 1, -1], normalize_qk=True, config=config)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [(1, 2), on_gpu((2, 16))], ids=str)
def test_the_fused_kernel_writes_whole_chunks_and_tails(kernels, heads):
    """Neighbours meet inside a tile, one ends with a whole chunk, and one is skipped."""
    x, config = inputs((150,), heads, (128, 128), slots=4, unit=False), DeltaRuleConfig(v_splits=1)
    check("mosaic", x, 3 + offsets([70, 64, 4, 9]), [0, 1, -1, 2], [3, 1, 0, -1], normalize_qk=True, config=config)


@pytest.mark.slow
def test_the_fused_kernel_passes_a_state_through_an_empty_piece(kernels):
    """A sequence of one chunk leaves its second piece nothing to do. Without `normalize_qk`, a barrier is absent."""
    x, config = inputs((40,), (1, 1), (128, 128), slots=2, decay=256), DeltaRuleConfig(v_splits=1, pieces=2)
    check("mosaic", x, offsets([30]), [0], [1], config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[70, 6100, 0, 2000], [2040] * 4, [1, 0, 64, 3], [0] * 4], ids=str)
@pytest.mark.parametrize("sizes", [(128, 128), (64, 64)], ids=str)
@only_kernels
def test_sequences_long_enough_to_split(implementation, lengths, sizes):
    x = inputs((8200,), (1, 2), sizes, slots=SLOTS, decay=4096)
    x.beta[:] /= 64  # So that the first state lasts.
    check(implementation, x, 5 + offsets(lengths), [6, 0, 2, 3], [6, 0, -1, 7])


@pytest.mark.sweep
def test_decode_under_vmap(implementation):
    rows = [inputs((3,), sizes=(64, 64), slots=3, seed=seed) for seed in range(2)]
    cu_seqlens, slots = np.array([[0, 1, 2], [1, 2, 3]]), np.array([[2, 0], [1, 2]])
    x = jax.tree.map(lambda *parts: np.stack(parts), *rows)
    call = functools.partial(jaxkern.ragged_gated_delta_rule, max_seqlen=1, implementation=implementation)
    got = jax.jit(lambda x: with_gradients(lambda *x: jax.vmap(call)(*x, cu_seqlens, slots), x, (x.v, x.state)))(x)
    for n, row in enumerate(upcast(rows)):
        want = with_gradients(
            functools.partial(exact, cu_seqlens=cu_seqlens[n], slots=slots[n]), row, (row.v, row.state)
        )
        assert_close(jax.tree.map(lambda a, n=n: a[n], got), want, limit("bfloat16", gradient=True))


@only_kernels
def test_the_kernels_refuse_gradients_with_save_slots(implementation):
    x, cu_seqlens, options = make("decode")
    options = options | {"save_slots": np.arange(4, 8), "implementation": implementation}
    call = lambda v: jaxkern.ragged_gated_delta_rule(*x._replace(v=v), cu_seqlens, np.arange(4), **options)[1].sum()
    with pytest.raises(TypeError, match=r"with save_slots .* pass implementation='xla'"):
        jax.eval_shape(jax.grad(call), x.v)
