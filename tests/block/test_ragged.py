"""`ragged_gated_delta_net` against the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkern import GatedDeltaNetState, ragged_gated_delta_net
from jaxkern._weights import samples
from tests.block import cases
from tests.helpers import assert_close, assert_same_bits, limit, on_gpu
from tests.weights.cases import force_dense_products

BATCHES = {
    "decode": dict(lengths=[1, 0, 1, 1], slots=[3, 2, -1, 0], read_slots=[3, 2, 1, -1], max_seqlen=1),
    "prefill": dict(lengths=[5, 0, 20, 1, 2, 18], slots=[3, 2, 2**31 - 1, 0, 4, 5], read_slots=[3, 2, 2, -1, 1, 1]),
    "drafts": dict(lengths=[4, 2, 2], slots=[3, 6, 4], save_slots=[0, -1, 1, 6, 2, 2, 5, -1, 2, 2], max_seqlen=4),
    "long drafts": dict(lengths=[17, 2], slots=[3, 4], save_slots=[0] + [-1] * 14 + [1, -1, 5, -1, 2, 2]),
}


def _batch(sizes, dtype, lengths, max_seqlen=None, **indices):
    """Two tokens lie past the last sequence. They, skipped sequences and slots that are not read hold NaN."""
    indices = {name: np.array(x) for name, x in indices.items()} | {"cu_seqlens": np.cumsum([0, *lengths])}
    p, x, _ = cases.inputs(sizes, dtype, (), sum(lengths) + 2)
    pool, runs = cases.state(p, (6,), dtype), np.isin(indices["slots"], range(6)) & (np.array(lengths) > 0)
    dead = ~np.append(np.repeat(runs, lengths), [False, False])
    x[dead] = np.nan
    for states in jax.tree.leaves(pool):
        states[~np.isin(range(6), indices.get("read_slots", indices["slots"])[runs])] = np.nan
    return (p, x, pool), indices, max_seqlen, dead


def _check(implementation, sizes, dtype, batch, format=None, gates=None, delta_dtype=np.float32, **options):
    (p, *args), indices, max_seqlen, dead = _batch(sizes, dtype, **batch)
    args[1] = dataclasses.replace(args[1], delta=args[1].delta.astype(delta_dtype))
    names = [f"{part}_proj" for part in ("q", "k", "v", "z", "out") if format is not None]
    packed = {name: samples.weight(format, *getattr(p, name).shape, seed=i) for i, name in enumerate(names)}
    args = dataclasses.replace(p, **packed, **(gates or {})), *args
    y, pool = ragged_gated_delta_net(*args, **indices, **options, max_seqlen=max_seqlen, implementation=implementation)
    want_y, want = cases.expected_ragged(*args, **indices, **options)
    written = ~np.isclose(want.delta, args[2].delta.astype(np.float32), equal_nan=True).all((1, 2, 3))
    slots = lambda tree, chosen: jax.tree.map(lambda states: np.asarray(states)[chosen], tree)
    assert_close((y, slots(pool, written)), (want_y, slots(want, written)), max(limit(dtype), limit(delta_dtype)))
    assert_same_bits(slots(pool, ~written), slots(args[2], ~written))
    assert not np.asarray(y)[dead].any()


@pytest.mark.slow
def test_decode(implementation):
    _check(implementation, *cases.setting(implementation), BATCHES["decode"])


@pytest.mark.slow
@pytest.mark.parametrize("residual", [True, False])
def test_a_few_tokens_are_normalised_inside_the_projections(kernels, residual):
    batch = dict(lengths=[1, 0, 1], slots=[-1, 2, 3], max_seqlen=1)
    _check("mosaic", *cases.setting("mosaic"), batch, residual=residual)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["prefill", "drafts", pytest.param("long drafts", marks=pytest.mark.gpu)])
def test_longer_sequences(implementation, name):
    gates = cases.OTHER_GATES if name == "drafts" else None
    _check(implementation, *cases.setting(implementation), BATCHES[name], gates=gates, residual=name != "prefill")


@pytest.mark.sweep
def test_a_16_bit_pool(implementation):
    sizes, dtype = cases.setting(implementation)
    empty = GatedDeltaNetState.zeros(cases.params(sizes, dtype), 6, dtype, delta_dtype=jnp.bfloat16)
    _check(implementation, sizes, dtype, BATCHES["decode"], delta_dtype=empty.delta.dtype)


@pytest.mark.sweep
def test_random_batches(implementation):
    rng = np.random.default_rng(0)
    for _ in range(10):
        lengths, slots = rng.multinomial(46, rng.dirichlet([0.4] * 6)), rng.permutation(8)[:6] - 1
        batch = dict(lengths=lengths, slots=slots, read_slots=np.where(rng.random(6) < 0.3, -1, slots))
        _check(implementation, *cases.setting(implementation), batch, residual=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "dtype", "name", "delta_dtype", "residual"),
    [
        ((1, 2), "bfloat16", "decode", "float32", True),
        ((1, 1), "float16", "drafts", "bfloat16", False),
        on_gpu((16, 32), "bfloat16", "drafts", "float32", True),
        on_gpu((3, 3), "bfloat16", "decode", "float16", False),
    ],
)
def test_a_few_short_sequences_in_one_launch(kernels, heads, dtype, name, delta_dtype, residual):
    sizes, gates = (128, *heads, 128, 128), cases.OTHER_GATES if name == "drafts" else None
    _check("mosaic", sizes, jnp.dtype(dtype), BATCHES[name], None, gates, jnp.dtype(delta_dtype), residual=residual)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [cases.QWEN, (40, 1, 3, 48, 96)])
def test_decode_at_other_sizes(sizes):
    _check("mosaic", sizes, jnp.bfloat16, BATCHES["decode"])


@pytest.mark.gpu
def test_a_large_output_projection_adds_the_residual(kernels, monkeypatch):
    launched = force_dense_products(monkeypatch)
    _check("mosaic", cases.FOR_KERNELS, jnp.bfloat16, BATCHES["prefill"] | {"lengths": [5, 0, 20, 1, 2, 200]})
    assert set(launched) == {"added_product"}


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "name"), [("INT4", "decode"), ("Q4_K", "prefill")])
def test_quantized_weights(format, name):
    _check("mosaic", (256, 1, 2, 128, 128), jnp.bfloat16, BATCHES[name], format, residual=False)


@pytest.mark.sweep
@pytest.mark.parametrize("wide", [False, True])
def test_vmap_over_pools(implementation, wide):
    sizes, dtype = cases.setting(implementation, wide)
    p, x, _ = cases.inputs(sizes, dtype, (2,), 3)
    pools, offsets, slots = cases.state(p, (2, 3), dtype), np.arange(4), np.array([[2, 0, 1], [1, 3, 0]])
    f = lambda x, pool, slots: ragged_gated_delta_net(p, x, pool, offsets, slots, implementation=implementation)
    got = jax.jit(jax.vmap(f))(x, pools, slots)
    for i in range(2):
        row = functools.partial(jax.tree.map, lambda a, i=i: np.asarray(a)[i])
        assert_close(row(got), cases.expected_ragged(p, x[i], row(pools), offsets, slots[i]), limit(dtype))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("lengths", "wide"),
    [([2, 0], False), ([2, 0], True), ([3, 2], False), on_gpu([20, 2], False)],
    ids=["few", "one launch", "step", "prefill"],
)
def test_gradients_that_padding_does_not_reach(implementation, lengths, wide):
    sizes, dtype = cases.setting(implementation, wide)
    (p, x, pool), indices, _, dead = _batch(sizes, dtype, lengths=lengths, slots=[1, -1])

    def on_slot_1(f):
        def run(p, x, first):
            y, new = f(p, x, jax.tree.map(lambda states, own: jnp.asarray(states).at[1].set(own), pool, first))
            return y, jax.tree.map(lambda states: states[1], new)

        return run

    first = jax.tree.map(lambda states: states[1], pool)
    got = cases.with_gradients(
        on_slot_1(functools.partial(ragged_gated_delta_net, **indices, implementation=implementation))
    )
    want = cases.with_gradients(functools.partial(cases.expected, segment_ids=-dead.astype(int)))
    assert_close(got(p, x, first), want(p, x, first), limit(dtype, gradient=True))
