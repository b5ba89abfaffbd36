"""`explain`, and the warnings for steps that fall to XLA. Nothing here is compiled."""

import functools
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxkern
from jaxkern._common import device, dispatch
from tests.helpers import run_example
from tests.interop import cases
from tests.offline import array

X, W = array(1, 256), array(16, 256)


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())


def outcomes(explanation):
    return {(step.operation, step.part): step.implementation for step in explanation.steps}


def test_the_manual_shows_what_its_example_prints(capsys):
    run_example("docs/jax.md")
    printed = capsys.readouterr().out
    assert "convolution" in printed and printed in (Path(__file__).parents[2] / "docs/jax.md").read_text("utf-8")


def test_each_card_gets_its_own_answer_past_jits_caches():
    f = jax.jit(lambda x, w: jaxkern.quantized_matmul(x, w))
    for card, chosen in [("H100", "mosaic"), ("rtx4090", "xla"), ("H100", "mosaic")]:
        [step] = (found := jaxkern.explain(f, X, W, device=card)).steps
        assert (step.operation, step.implementation, step.fallback) == ("quantized_matmul", chosen, chosen == "xla")
        assert found.device in step.reason
    assert jaxkern.explain(f, X, W).device == device.current().kind


def test_explaining_a_fallback_neither_warns_nor_uses_up_the_warning():
    args = array(1, 256, dtype="float32"), W
    [step] = jaxkern.explain(jaxkern.quantized_matmul, *args, device="H100").fallbacks
    with jaxkern.target("H100"), pytest.warns(jaxkern.FallbackWarning, match=step.reason):
        jax.eval_shape(jaxkern.quantized_matmul, *args)


def test_options_are_passed_as_they_are_and_raise_as_in_a_call():
    explain = functools.partial(jaxkern.explain, jaxkern.quantized_matmul, X, w=W, config=jaxkern.ProjectionConfig())
    assert outcomes(explain(implementation="xla", device="H100")) == {("quantized_matmul", None): "xla"}
    with pytest.raises(ValueError, match="need a Hopper GPU, and the device is NVIDIA A100"):
        explain(implementation="mosaic", device="A100")


@pytest.mark.parametrize("name", ["H1000", "", 90])
def test_an_unknown_card_is_refused(name):
    for ask in (jaxkern.target, lambda name: jaxkern.explain(jnp.sin, X, device=name)):
        with pytest.raises(ValueError, match="it should be one of 'H100', "):
            ask(name)


def test_a_call_without_operations_says_so():
    assert "no operation" in str(jaxkern.explain(jnp.sin, X, device="T4"))


def ragged_step(params, hidden, **how):
    pool = jax.eval_shape(lambda params: jaxkern.GatedDeltaNetState.zeros(params, 2, "bfloat16"), params)
    step = functools.partial(jaxkern.ragged_gated_delta_net, max_seqlen=1, **how)
    return step, params, array(8, hidden), pool, array(3, dtype="int32"), array(2, dtype="int32")


def test_steps_of_the_block_that_miss_their_kernels_warn_once_and_still_run():
    call = ragged_step(cases.block(40, 2, 12), 40, implementation="mosaic")
    with jaxkern.target("H100"), warnings.catch_warnings(record=True, action="always") as caught:
        warnings.simplefilter("error", jaxkern.FallbackWarning)  # As a program for the first release may have it.
        jax.eval_shape(*call)
    fallbacks = jaxkern.explain(*call, device="H100").fallbacks
    assert [step.part for step in fallbacks] == ["input norm", "convolution", "gated norm"]
    ours = [str(w.message) for w in caught if w.category is jaxkern.PartialFallbackWarning]
    assert all(step.reason in message for step, message in zip(fallbacks, ours, strict=True))


def test_a_block_without_kernels_is_one_fallback():
    found = jaxkern.explain(*ragged_step(cases.block(36, 1, 8), 36), device="H100")
    assert [step.operation for step in found.fallbacks] == ["ragged_gated_delta_net"]
    assert {step.reason for step in found.steps[1:]} == {"it is a step of ragged_gated_delta_net"}


def test_backward_passes_and_products_in_xla_show():
    def loss(x, w):
        q = jaxkern.quantized_matmul(x, w).reshape(-1, 1, 64)
        return jaxkern.qk_norm_rope(q, q, jnp.arange(len(q)), None, None)[0].astype(jnp.float32).sum()

    found = jaxkern.explain(jax.grad(loss), array(256, 64), array(64, 64), device="H100")
    assert not found.fallbacks
    assert outcomes(found) == {
        ("quantized_matmul", None): "mosaic",
        ("quantized_matmul", "product with [64, 64]"): "xla",
        ("quantized_matmul", "backward pass"): "xla",
        ("qk_norm_rope", None): "mosaic",
        ("qk_norm_rope", "backward pass"): "xla",
    }


@pytest.mark.parametrize(
    ("card", "size", "why"),
    [
        pytest.param("H100", 512, "the head size is 512", marks=pytest.mark.offline),
        pytest.param("A100", 64, "no Triton kernel", marks=pytest.mark.triton),
    ],
)
def test_a_paged_backward_pass_in_xla_is_a_fallback(card, size, why):
    cache = jax.eval_shape(lambda: jaxkern.PagedKVCache.create(2, 64, 1, size))
    loss = lambda *args: jaxkern.paged_attention(*args).astype(jnp.float32).sum()
    args = array(1, 1, 1, size), cache, array(1, 2, dtype="int32"), array(1, dtype="int32")
    [step] = jaxkern.explain(jax.grad(loss), *args, device=card).fallbacks
    assert step.part == "backward pass" and why in step.reason


@pytest.mark.triton
def test_a_triton_block_has_only_the_delta_rules_kernels():
    found = jaxkern.explain(*ragged_step(cases.block(), 128), device="A100")
    assert outcomes(found)["ragged_gated_delta_rule", None] == "triton"
    assert outcomes(found)["fused_projections", None] == "xla"
    assert outcomes(found)["ragged_gated_delta_net", "norms, convolution and gates"] == "xla"
