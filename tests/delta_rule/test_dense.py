"""`gated_delta_rule` against the reference: shapes, dtypes, options and documents."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from tests.delta_rule.cases import TOKENS, Inputs, check, check_forward, forward, ids, inputs, with_gradients
from tests.helpers import assert_close, assert_same_bits, limit, only_kernels, upcast


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize("decay", [sweep(16), 4096], ids=["fast", "slow"])
def test_matches_the_reference(implementation, decay):
    check(implementation, inputs(decay=decay))


@pytest.mark.slow
def test_float16_batch_without_a_state(implementation):
    x = inputs((2, 40), sizes=(64, 64), dtype="float16")
    check(implementation, x._replace(state=None, beta=x.beta.astype("float16")), scale=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [sweep(1), sweep(63), sweep(65), sweep(200)])
def test_any_length(implementation, tokens):
    """Several rows, or for one token dbeta would be a single sum, whose relative error has no bound."""
    check(implementation, inputs((8, tokens)))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 63, 65, 200])
def test_any_length_forward(kernels, tokens):
    """The part of the test above that is quick enough to interpret."""
    check_forward("mosaic", inputs((1, tokens)))


@pytest.mark.slow
def test_prefill_and_then_single_steps_equal_one_call(implementation):
    x = inputs((1, 128))
    outs, state = [], x.state
    for part in [slice(100), *(slice(t, t + 1) for t in range(100, 128))]:
        out, state = forward(
            x.tokens(np.s_[:, part])._replace(state=state), None, implementation=implementation, config=None
        )
        outs.append(out)
    assert_close((np.concatenate(outs, axis=1), state), forward(x, implementation="reference"), limit("bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        ((1, 1), (96, 192)),
        sweep((2, 4), (64, 128)),
        sweep((1, 2), (256, 256)),
        sweep((1, 1), (256, 512)),
        sweep((16, 48), (128, 128)),
        sweep((1, 3), (20, 7)),
    ],
    ids=str,
)
def test_head_counts_and_sizes(implementation, heads, sizes):
    check(implementation, inputs((1, 70), heads, sizes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        DeltaRuleConfig(form="recurrent"),
        DeltaRuleConfig(form="chunked", v_splits=2, pieces=2),
        sweep(DeltaRuleConfig(form="chunked", v_splits=1, pieces=1)),
        sweep(DeltaRuleConfig(form="chunked", v_splits=4, pieces=7)),
        sweep(DeltaRuleConfig(form="recurrent", v_splits=2)),
        sweep(DeltaRuleConfig(form="recurrent", v_splits=4)),
    ],
    ids=lambda config: f"{config.form}-{config.v_splits}-{config.pieces}",
)
@only_kernels
def test_no_config_changes_the_result(implementation, config):
    tokens = 12 if config.form == "recurrent" else TOKENS
    x = inputs((1, tokens), decay=4096)
    check(implementation, x, ids((-1, 2), (0, tokens - 7), (1, 4), (-1, 1)), config=config)
    check_forward(implementation, x, config=config)  # Without gradients, a config can take other kernels.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lead", "heads", "pieces", "dtype"),
    [
        ((1, TOKENS), (1, 2), 1, "bfloat16"),
        sweep((2, 1000), (2, 6), 2, "float16"),
        sweep((2, 1000), (1, 8), 3, "bfloat16"),
        sweep((3, 200), (1, 5), 3, "bfloat16"),
    ],
    ids=str,
)
@pytest.mark.parametrize("implementation", ["mosaic"], indirect=True)
def test_a_block_for_each_whole_head(implementation, lead, heads, pieces, dtype):
    """The fused kernels, which larger inputs take unasked. With three pieces, 200 tokens leave the last one empty."""
    segment_ids = np.repeat(ids((-1, 2), (0, lead[1] - 40), (1, 30), (-1, 8)), lead[0], axis=0)
    x = inputs(lead, heads, dtype=dtype, unit=False, decay=4096)
    x.beta[:] /= 4
    for array in x[:5]:
        array[segment_ids < 0] = np.nan
    check(implementation, x, segment_ids, normalize_qk=True, config=DeltaRuleConfig(v_splits=1, pieces=pieces))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "pieces", "sizes"), [(450, 2, (64, 64)), sweep(1100, 3, (128, 128)), sweep(830, 2, (256, 64))], ids=str
)
@pytest.mark.parametrize("implementation", ["mosaic"], indirect=True)
def test_pieces_that_are_summarised_in_segments(implementation, monkeypatch, tokens, pieces, sizes):
    """The heads forget within a segment, within a piece, and never. No other test has these shapes."""
    monkeypatch.setattr("jaxkern._delta_rule.mosaic.sweep._SHORTEST_SEGMENT", 1)
    x = inputs((1, tokens), (1, 3), sizes, decay=1, unit=False)
    x.g[:] *= [1, 0.15, 0]
    x.beta[:] /= 16
    for f in (check, check_forward):
        f(implementation, x, normalize_qk=True, config=DeltaRuleConfig(pieces=pieces))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 330, 16, 16), (1, 3000, 16, 32)], ids=str)
@only_kernels
def test_enough_heads_to_fill_the_gpu(implementation, shape):
    x = inputs(shape[:2], shape[2:], decay=4096)
    x.beta[:] /= 16
    got, want = with_gradients(x, implementation=implementation), with_gradients(upcast(x), implementation="xla")
    assert_close(got[0], want[0], limit("bfloat16"))
    assert_close(got[1], want[1], limit("bfloat16", gradient=True))
    assert_close(forward(x, implementation=implementation), want[0], limit("bfloat16"))


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [16, 4096, np.inf], ids=["fast", "slow", "none"])
@pytest.mark.parametrize("pieces", [None, 1, 5])
@only_kernels
def test_long_sequences_with_few_heads(implementation, decay, pieces):
    x = inputs((1, 4100), (1, 2), decay=decay)
    x.beta[:] /= 16  # So that the first state lasts.
    check(implementation, x, config=DeltaRuleConfig(pieces=pieces))


@pytest.mark.gpu
@only_kernels
def test_results_repeat_bit_for_bit(implementation):
    """A race that the interpreter cannot see shows as a result that moves."""
    x = inputs((2, 2048), (16, 32))
    first = with_gradients(x, implementation=implementation)
    for _ in range(3):
        assert_same_bits(with_gradients(x, implementation=implementation), first)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["mosaic"], indirect=True)
def test_heads_add_their_key_gradients_in_order_under_scan(implementation):
    """There XLA merges the kernel with the slices around it, and no longer knows what it updates in place."""
    x = inputs((4, 1, 1000), (8, 32), decay=4096)
    config = DeltaRuleConfig(v_splits=1, pieces=1)
    layer = lambda x: jaxkern.gated_delta_rule(*x, implementation=implementation, config=config)[0]
    pull_back = lambda f: jax.jit(lambda x: jax.vjp(f, x)[1](x.v)[0])
    stacked, alone = pull_back(lambda x: jax.lax.map(layer, x))(x), pull_back(layer)
    for n in range(len(x.q)):
        assert_same_bits([a[n] for a in stacked], list(alone(Inputs(*(a[n] for a in x)))))


DOCUMENTS = {
    "inside_chunks": [(0, 5), (1, 1), (0, 70), (2, 54)],
    "at_chunk_edges": [(0, 63), (1, 1), (2, 64), (3, 2)],
    "padded_ends": [(-1, 66), (4, 30), (-2, 34)],
    "padding_ends_a_document": [(3, 20), (-1, 50), (3, 50), (-1, 10)],
}


def packed(segment_ids, seed=0):
    """Grouped heads and raw q and k, with NaN in the padding."""
    x = inputs(heads=(1, 2), unit=False, decay=256, seed=seed)
    for array in x[:5]:
        array[segment_ids < 0] = np.nan
    return x


@pytest.mark.slow
@pytest.mark.parametrize("runs", DOCUMENTS.values(), ids=DOCUMENTS)
def test_documents(implementation, runs):
    segment_ids = ids(*runs)
    (out, _), gradients = check(implementation, packed(segment_ids), segment_ids, normalize_qk=True)
    for array in (out, *gradients[:5]):
        assert not np.asarray(array)[segment_ids < 0].any()


@pytest.mark.slow
def test_a_row_of_padding_leaves_the_state(implementation):
    segment_ids = ids((-1, TOKENS))
    x = packed(segment_ids)
    (_, state), _ = check(implementation, x, segment_ids, normalize_qk=True)
    assert_same_bits(state, x.state)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_random_documents(implementation, seed):
    rng = np.random.default_rng(seed)
    segment_ids = rng.integers(-1, 3, TOKENS, np.int32)[np.cumsum(rng.random(TOKENS) < 0.5 ** (seed % 6 + 1)) % TOKENS][
        None
    ]
    check(implementation, packed(segment_ids, seed), segment_ids, normalize_qk=True)


@pytest.mark.slow
def test_zero_rows_under_normalize_qk(implementation):
    segment_ids = ids((0, TOKENS))
    x = packed(segment_ids)
    x.q[:, [0, 64, 77]] = 0
    x.k[:, [0, 5, 63, 129]] = 0
    check(implementation, x, segment_ids, normalize_qk=True)


def test_the_reference_gives_each_document_what_it_gives_alone():
    x = inputs((1, 12), sizes=(4, 4), dtype="float32")
    out, state = forward(x, ids((-1, 1), (0, 3), (-1, 1), (0, 3), (5, 3), (-1, 1)), implementation="reference")
    for start in (1, 5, 8):
        alone = x.tokens(np.s_[:, start : start + 3])._replace(state=x.state * (start == 1))
        own_out, end = forward(alone, implementation="reference")
        assert_close(out[:, start : start + 3], own_out, 1e-6)
    assert_close(state, end, 1e-6)


def test_a_worked_example():
    """S: 4 → halved, 2 → u = ½·(3 − 2), 2.5 → wiped, 0 → u = 1·(1 − 0), 2."""
    column = lambda *values: np.array(values, "f4").reshape(2, 1, 1)
    args = column(2, 1), column(1, 2), column(3, 1), column(np.log(0.5), -np.inf)[..., 0], column(0.5, 1)[..., 0]
    for implementation in ("reference", "xla"):
        out, state = forward((*args, np.full((1, 1, 1), 4, "f4")), implementation=implementation)
        np.testing.assert_allclose([*out.ravel(), *state.ravel()], [5, 2, 2], rtol=1e-6)


def test_float32_is_exact_across_spans():
    """Longer than the XLA form prepares at once, with two batch axes."""
    check("xla", inputs((2, 1, 1100), (2, 4), (16, 8), "float32", decay=4096))


def test_float64_stays_float64():
    with jax.enable_x64():
        x = jax.tree.map(lambda a: a.astype("f8"), inputs((70,), sizes=(8, 8)))
        got = jaxkern.gated_delta_rule(*x, implementation="xla")
        assert [a.dtype for a in got] == [jnp.float64] * 2
        assert_close(got, forward(x, implementation="reference"), 1e-12)


def test_wide_segment_ids_stay_distinct():
    x, wide = inputs((1, 6), sizes=(4, 4), dtype="float32"), np.array([[1, 1, 2**32 + 1, 2**31, 2**31, -(2**32)]])
    got = jaxkern.gated_delta_rule(*x, segment_ids=wide, implementation="xla")
    assert_close(got, forward(x, ids((0, 2), (1, 1), (2, 2), (-1, 1)), implementation="reference"), limit("float32"))


@pytest.mark.parametrize("lead", [(2, 0), sweep((0, 5))], ids=["no_tokens", "no_rows"])
def test_empty_inputs(implementation, lead):
    x = inputs(lead)
    out, state = jaxkern.gated_delta_rule(*x, implementation=implementation)
    assert out.shape == x.v.shape
    assert_same_bits(state, x.state)
