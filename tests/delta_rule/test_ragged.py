"""`ragged_gated_delta_rule` against the reference. Each batch shape is compiled once; the indices are values."""

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from jaxkern._delta_rule.mosaic import pieces
from reference import delta_rule as reference
from tests.delta_rule.cases import STATIC, inputs
from tests.helpers import TRITON, assert_close, assert_same_bits, limit, only_kernels, upcast

SLOTS = 8
LARGEST = 2**31 - 1
_ragged = jax.jit(jaxkern.ragged_gated_delta_rule, static_argnames=(*STATIC, "max_seqlen"))

# Tokens, the lengths of four sequences of which the second is empty, and options.
BATCHES = {
    "prefill": (80, [5, 0, 70, 1], {}),
    "decode": (4, [1, 0, 1, 1], {"max_seqlen": 1, "normalize_qk": True}),
    "drafts": (12, [4, 0, 3, 2], {"max_seqlen": 4, "scale": 0.5}),
}
batches = pytest.mark.parametrize("batch", BATCHES)


def offsets(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def make(batch, dtype="bfloat16", seed=0):
    tokens, lengths, options = BATCHES[batch]
    heads = (1, 1) if batch == "prefill" else (1, 2)  # A chunk is slow to interpret.
    x = inputs((tokens,), heads, dtype=dtype, slots=SLOTS, unit="normalize_qk" not in options, seed=seed)
    return x, offsets(lengths), options


def run(implementation, x, cu_seqlens, slots, read_slots=None, save_slots=None, **options):
    int32 = lambda indices: None if indices is None else np.array(indices, np.int32)
    options |= {"read_slots": int32(read_slots), "save_slots": int32(save_slots), "implementation": implementation}
    if read_slots is None:  # The same program with and without.
        options["read_slots"] = int32(slots)
    return jax.device_get(_ragged(*x, int32(cu_seqlens), int32(slots), **options))


def exact(*args, max_seqlen=None, config=None, **options):
    return reference.ragged_gated_delta_rule(*args, **options)


def check(implementation, x, cu_seqlens, slots, read_slots=None, **options):
    """Compares token by token and slot by slot. What nobody writes has to keep its bits, and zeros to be exact."""
    out, pool = run(implementation, x, cu_seqlens, slots, read_slots, **options)
    want_out, want_pool = jax.device_get(exact(*upcast(x), cu_seqlens, slots, read_slots=read_slots, **options))
    assert out.dtype == x.v.dtype
    assert_close(list(out), list(want_out), limit(out.dtype))
    for got, want, before in zip(pool, want_pool, x.state, strict=True):
        if want.tobytes() == before.tobytes():
            assert_same_bits(got, before)
        else:
            assert_close(got, want, limit(out.dtype))
    return out, pool


@pytest.mark.slow
@batches
def test_empty_and_skipped_sequences(implementation, batch):
    x, cu_seqlens, options = make(batch)
    for array in x[:5]:
        array[cu_seqlens[2] : cu_seqlens[3]] = array[cu_seqlens[4] :] = np.nan
    x.state[4:] = np.nan
    out, pool = check(implementation, x, cu_seqlens, [3, 2, -1, 0], **options)
    assert_same_bits(pool[1:3], x.state[1:3])
    assert not out[cu_seqlens[2] : cu_seqlens[3]].any()


@pytest.mark.slow
@batches
def test_a_reused_slot_starts_from_zero(implementation, batch):
    x, cu_seqlens, options = make(batch)
    x.state[[0, 3, 5, SLOTS - 1]] = np.nan
    check(implementation, x, cu_seqlens, [3, 2, 5, 1], [-1, -1, SLOTS, 1], **options)


@batches
def test_a_shared_prefix(implementation, batch):
    x, cu_seqlens, options = make(batch)
    check(implementation, x, cu_seqlens, [0, 1, 2, 3], [6, 6, 6, 6], **options)


@batches
def test_slots_far_outside_the_pool(implementation, batch):
    x, cu_seqlens, options = make(batch)
    check(implementation, x, cu_seqlens, [LARGEST, 1, SLOTS, 7], [0, 0, 0, -LARGEST - 1], **options)


@pytest.mark.slow
@batches
def test_nan_in_one_sequence_stays_there(implementation, batch):
    x, cu_seqlens, options = make(batch)
    want_out, want_pool = check(implementation, x, cu_seqlens, [0, 1, 2, 3], **options)
    for array in x[:5]:
        array[cu_seqlens[2] : cu_seqlens[3]] = np.nan
    out, pool = run(implementation, x, cu_seqlens, [0, 1, 2, 3], **options)
    others = np.r_[: cu_seqlens[2], cu_seqlens[3] : len(out)]
    assert_same_bits((out[others], pool[[0, 3]]), (want_out[others], want_pool[[0, 3]]))


@pytest.mark.slow
@batches
@pytest.mark.parametrize(
    "rest",
    [[LARGEST, 2, LARGEST], *(pytest.param(x, marks=pytest.mark.sweep) for x in ([2, 2, -LARGEST - 1], [80, 80, 80]))],
    ids=["overlapping", "decreasing", "too_long"],
)
@pytest.mark.conflicts
def test_bad_offsets_harm_only_their_own_sequences(implementation, batch, rest):
    x, _, options = make(batch)
    want_out, want_pool = exact(*upcast(x), [0, 1], [0], **options)
    out, pool = run(implementation, x, [0, 1, *rest], [0, 1, 2, 3], **options)
    assert_close((out[0], pool[0]), (want_out[0], want_pool[0]), limit(out.dtype))
    assert_same_bits(pool[4:], x.state[4:])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", [TRITON], indirect=True)
def test_gaps_among_more_sequences_and_channels_than_are_cleared_at_once(implementation):
    lengths, slots = np.zeros(515, int), np.full(515, -1)
    lengths[[0, 300, 513, 514]], slots[[0, 514]] = 1, (2, 5)
    x = inputs((6,), (1, 5), (64, 128), slots=SLOTS)
    out, _ = check(implementation, x, offsets(lengths), slots, max_seqlen=1)
    assert list(out.any((1, 2))) == [True, False, False, True, False, False]


def test_tokens_in_no_sequence_are_zero_wherever_they_lie(implementation):
    """Before the first sequence, in a skipped one and after the last, with sequences across multiples of 16."""
    x = inputs((52,), (1, 1), slots=SLOTS)
    out, _ = check(implementation, x, [15, 17, 20, 26, 31, 33, 33], [0, 1, -1, SLOTS, 3, 4], max_seqlen=8)
    np.testing.assert_array_equal(np.flatnonzero(out.any((1, 2))), np.r_[15:20, 31:33])


def test_drafts_can_be_rolled_back(implementation):
    x, cu_seqlens, options = make("drafts")
    save_slots = [4, 5, -1, SLOTS, 1, 1, 1, 6, -1, 7, 7, 7]  # Those of skipped and unused tokens count for nothing.
    _, pool = check(implementation, x, cu_seqlens, [0, 2, -1, 3], save_slots=save_slots, **options)
    assert_same_bits(pool[[1, 7]], x.state[[1, 7]])


@pytest.mark.slow
@only_kernels
def test_only_the_sequences_that_save_go_a_token_at_a_time(implementation):
    """The prefill has the bits that it has without `save_slots`, which the recurrent form would not give."""
    x, cu_seqlens, _ = make("prefill")
    save_slots = np.full(len(x.q), -1)
    save_slots[[1, 4, 20, 30, 77]] = 4, 5, SLOTS, -2, 6
    out, pool = check(implementation, x, cu_seqlens, [0, 1, 2, 3], [7, 1, 7, -1], save_slots=save_slots)
    plain_out, plain_pool = run(implementation, x, cu_seqlens, [0, 1, 2, 3], [7, 1, 7, -1])
    assert_same_bits((out[5:], pool[2:4]), (plain_out[5:], plain_pool[2:4]))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(6))
@batches
def test_random_batches(implementation, batch, seed):
    x, _, options = make(batch, seed=seed)
    rng = np.random.default_rng(seed)
    lengths = np.minimum(np.diff(np.sort(rng.integers(0, len(x.q) + 1, 5))), options.get("max_seqlen", LARGEST))
    slots = rng.permutation(np.arange(-1, 6))[:4]
    read_slots = np.where(rng.random(4) < 0.5, slots, rng.choice([-1, 6, 7], 4))
    x.g[rng.integers(len(x.g))] = -np.inf
    start = rng.integers(len(x.q) - lengths.sum() + 1)
    check(implementation, x, start + offsets(lengths), slots, read_slots, **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "config"),
    [
        ((2, 4), (128, 128), "bfloat16", None),
        ((1, 2), (128, 128), "float16", DeltaRuleConfig(form="chunked", v_splits=2, pieces=3)),
        ((1, 2), (256, 256), "bfloat16", DeltaRuleConfig(form="recurrent", v_splits=4)),
        ((2, 2), (96, 192), "bfloat16", DeltaRuleConfig(form="chunked")),
        ((2, 6), (96, 192), "float16", DeltaRuleConfig(form="recurrent")),
        ((1, 2), (64, 64), "bfloat16", None),
    ],
)
@only_kernels
def test_long_and_short_sequences_together(implementation, heads, sizes, dtype, config):
    lengths = [1, 700, 64, 0, 129, 1, 63]
    x = inputs((sum(lengths) + 3,), heads, sizes, dtype, slots=SLOTS, decay=4096)
    check(implementation, x, offsets(lengths), [6, 0, 2, 3, -1, 5, 1], [6, 0, -1, 3, 0, 7, 7], config=config)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths", [[70, 6100, 0, 2000], [2040, 2040, 2040, 2040], [1, 0, 64, 3], [0, 0, 0, 0]], ids=str
)
@only_kernels
def test_sequences_long_enough_to_split(implementation, lengths):
    x = inputs((8200,), (4, 8), slots=SLOTS, decay=4096)
    x.beta[:] /= 64  # So that the first state lasts.
    check(implementation, x, 5 + offsets(lengths), [6, 0, 2, 3], [6, 0, -1, 7])


@pytest.mark.parametrize("room", [2, 4, 9, 33])
def test_pieces_by_length_cover_each_sequence_once(room):
    rng, cut = np.random.default_rng(room), jax.jit(lambda spans: pieces.by_length(spans, room, 8)[1])
    for _ in range(50):
        spans = np.repeat(np.arange(6, dtype=np.int32)[:, None], 6, axis=1)
        spans[:, 2] = rng.choice([0, 1, 640, 6400, *rng.integers(20000, size=2)], 6)
        table = np.asarray(cut(spans))
        for span in spans:
            (rows,) = np.nonzero((table[:, :6] == span).all(1))
            assert table[rows, 6:].tolist() == [[row - rows[0], len(rows)] for row in rows] != []
            assert len(rows) == 1 or rows[-1] < pieces.most_split(room)
        assert not table[table[:, 5] < 0, 2].any()


@pytest.mark.parametrize(("tokens", "sequences", "slots"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_nothing_to_do(implementation, tokens, sequences, slots):
    x, indices = inputs((tokens,), slots=slots), np.arange(sequences + 1)
    out, pool = jaxkern.ragged_gated_delta_rule(*x, indices, indices[:-1], implementation=implementation)
    assert_same_bits((out, pool), (np.zeros_like(x.v), x.state))
