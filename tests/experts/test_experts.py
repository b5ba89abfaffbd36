"""Values and gradients, on every implementation. The `gpu` cases are those that would take long to interpret."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import ExpertsConfig, LoraWeight
from jaxkern._experts import forms
from jaxkern._experts.schedule import Groups
from jaxkern._weights import samples
from reference import experts as reference
from tests.experts import cases
from tests.helpers import assert_close, assert_same_bits, limit, on_hopper, only_kernels, upcast
from tests.weights.cases import normal

FORWARD, BACKWARD = limit("bfloat16"), limit("bfloat16", gradient=True)
SIZES = [[70, 0, 129, 1], [0, 0, 0, 0], [0, 222, 0, 0], [-5, 64, 2**31 - 1, 2**31 - 1]]


def routed(implementation, **config):
    return functools.partial(jaxkern.routed_experts, implementation=implementation, config=ExpertsConfig(**config))


def grouped(implementation, **config):
    return functools.partial(jaxkern.grouped_matmul, implementation=implementation, config=ExpertsConfig(**config))


def routings(f, args):
    """Each run of the interpreter takes seconds, so it gets only the hardest."""
    hard = cases.hard_routings(args)
    return hard.values() if on_hopper() or f.keywords["implementation"] == "xla" else [hard["out of range"]]


def check_routings(f, args):
    for hard in routings(f, args):
        assert_close(f(*hard), cases.routed(*hard), FORWARD)


def check_gradients(f, args):
    call, dy = jax.jit(functools.partial(cases.pullback, f)), normal(9, *args[0].shape)
    for hard in routings(f, args):
        (y, gradients), want = call(hard, dy), cases.routed_pullback(hard, dy)
        assert_close(y, want[0], FORWARD)
        assert_close(gradients, want[1], BACKWARD)


def check_groups(f, x, w):
    call, dy = jax.jit(functools.partial(cases.pullback, f)), normal(9, len(x), w.shape[1])
    for sizes in SIZES:
        ends = np.minimum(np.cumsum(np.maximum(sizes, 0)), len(x))
        hard = jnp.asarray(x).at[ends[-1] :].set(jnp.nan), w
        want = cases.grouped_pullback((*hard, np.diff(ends, prepend=0)), dy)
        assert_close(call((*hard, np.array(sizes, np.int32)), dy), want, FORWARD)


def test_one_token(implementation):
    check_routings(routed(implementation), cases.layer(1, top=3, formats=("bfloat16", "bfloat16", "FP8")))


@only_kernels
def test_a_decoding_batch(implementation):
    check_routings(routed(implementation, path="panels"), cases.layer(3, count=2))


def test_gradients(implementation):
    interpreted = implementation == "mosaic" and not on_hopper()
    check_gradients(routed(implementation), cases.layer(3 if interpreted else 70, count=2))


@pytest.mark.sweep
def test_groups(implementation):
    check_groups(grouped(implementation), normal(0, 222, 64), cases.stack("bfloat16", 4, 128, 64))


@pytest.mark.sweep
def test_adapters_and_act_order(implementation):
    x, experts, weights, gate, up, down = cases.layer(50, inner=128, formats=("bfloat16", "bfloat16", "INT4_ORDER"))
    factors, dy = (normal(3, 4, 5, 64, scale=0.2), normal(4, 4, 128, 5, scale=0.2)), normal(9, 50, 64)

    def pullback(f, prepare, *args):
        layer = lambda x, a, b: f(*prepare([x, experts, weights, LoraWeight(gate, a, b), up, down]))
        return cases.pullback(layer, args, dy)

    got = jax.jit(functools.partial(pullback, routed(implementation), list))(x, *factors)
    want = jax.jit(functools.partial(pullback, reference.routed_experts, cases.exact))(*upcast((x, *factors)))
    assert_close(got, want, BACKWARD)


@pytest.mark.gpu
class TestOnTheGpu:
    @pytest.mark.parametrize("path", ["split_k", "panels", "sorted"])
    @pytest.mark.parametrize("first", range(0, len(samples.ALL_FORMATS), 3))
    def test_every_format(self, path, first):
        formats = (samples.ALL_FORMATS * 2)[first : first + 3]
        formats = [name.replace("INT4_ORDER", "float32") for name in formats]  # It would take the unfused path.
        args = cases.layer(3 if path == "split_k" else 150, count=6, top=3, hidden=768, inner=256, formats=formats)
        check_routings(routed("mosaic", path=path), args)

    @pytest.mark.parametrize(
        ("tokens", "options"),
        [
            (1, {"top": 1}),
            (1500, {"count": 40, "top": 4, "hidden": 1088, "inner": 576, "dtype": "float16"}),
            (300, {"hidden": 320, "inner": 192}),  # In tiles of 192 rows.
            (333, {"top": 13, "hidden": 512, "inner": 256, "formats": ("Q4_K", "Q6_K", "FP8_BLOCKS")}),
            (70001, {"count": 3, "top": 1}),  # XLA sorts these.
        ],
    )
    def test_gradients(self, tokens, options):
        check_gradients(routed("mosaic"), cases.layer(tokens, **options))

    @pytest.mark.parametrize(("format", "rows"), [("float32", 64), ("INT4_ZP", 128)])
    def test_groups(self, format, rows):
        check_groups(grouped("mosaic", rows=rows), normal(0, 222, 320), cases.stack(format, 4, 448, 320))

    def test_groups_of_a_device_that_holds_the_middle_experts(self):
        x, w = normal(0, 222, 64), cases.stack("bfloat16", 4, 128, 64)
        groups = Groups(jnp.array([70, 75, 75, 140]), jnp.array([75, 75, 140, 141]))
        (y,) = jax.jit(lambda *args: forms.grouped_forward(ExpertsConfig(), *args, keep=False))(x, w, groups)
        assert not y[:70].any()
        assert_close(y[70:], cases.grouped(x[70:], w, groups.ends - groups.starts), FORWARD)

    def test_vmap_inside_and_outside_a_gradient(self):
        args, dy, f = cases.layer(120), normal(9, 120, 64), routed("mosaic")
        split, shared = lambda x: x.reshape(3, 40, -1), (0, 0, 0, None, None, None)

        def outside(*args):
            mapped = lambda *a: jax.vmap(f, shared)(*map(split, a[:3]), *a[3:]).reshape(120, -1)
            return cases.pullback(mapped, args, dy)

        def inside(*args):
            each = jax.vmap(functools.partial(cases.pullback, f), (shared, 0))
            y, gradients = each((*map(split, args[:3]), *args[3:]), split(dy))
            whole = {n: g.reshape(120, -1) if n < 3 else upcast(g).sum(0) for n, g in gradients.items()}
            return y.reshape(120, -1), whole

        for composition in (outside, inside):
            assert_close(jax.jit(composition)(*args), cases.routed_pullback(args, dy), BACKWARD)

    def test_a_tokens_bits_do_not_depend_on_the_others(self):
        x, experts, *rest = cases.layer(500, count=8, top=4, hidden=256, inner=128)
        others = np.concatenate([experts[:9], experts[:8:-1]])
        assert_same_bits(*(routed("mosaic")(x, picks, *rest)[:9] for picks in (experts, others)))


@pytest.mark.huge
@pytest.mark.parametrize("format", ["bfloat16", "Q8_0"])
def test_stacks_past_two_to_the_31(format):
    """Only the last expert is picked, and all the others are zero."""
    count, size = 2200, 1024
    x, experts, weights, *small = cases.layer(200, count=1, hidden=size, inner=size, formats=[format] * 3)
    stacks = jax.tree.map(lambda leaf: jnp.pad(leaf, [(count - 1, 0)] + [(0, 0)] * (leaf.ndim - 1)), small)
    args, dy = (x, experts + count - 1, weights, *stacks), normal(9, 200, size)
    y, gradients = cases.routed_pullback((x, experts, weights, *small), dy)
    for path in ("split_k", "panels"):
        assert_close(routed("mosaic", path=path)(*args), y, FORWARD)
    got = jax.jit(functools.partial(cases.pullback, routed("mosaic")))(args, dy)
    assert_close((got[0], {n: g[-1:] if n > 2 else g for n, g in got[1].items()}), (y, gradients), BACKWARD)
