"""The kernel of `loss`, against the softmax in float32."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import qwen
from jaxkern.qwen import mosaic_loss
from tests import offline
from tests.helpers import assert_close, limit, on_gpu, upcast
from tests.qwen import cases


def inputs(tokens, vocabulary, hidden, spread):
    rng = np.random.default_rng(0)
    head = jnp.asarray(rng.normal(size=(vocabulary, hidden)) * hidden**-0.5, jnp.bfloat16)
    h = jnp.asarray(rng.normal(size=(tokens, hidden)) * spread, jnp.bfloat16)
    targets = rng.integers(vocabulary, size=tokens, dtype=np.int32)
    targets[:3] = 0, vocabulary - 1, -1
    return head, h, targets


@jax.jit
def expected(head, h, targets):
    def loss(head, h):
        scores = jax.nn.log_softmax(jnp.einsum("tk,nk->tn", h, head, precision="highest"))
        return -jnp.where(targets < 0, 0, jnp.take_along_axis(scores, targets[:, None], 1)[:, 0]).sum()

    return jax.value_and_grad(loss, (0, 1))(*upcast((head, h)))


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "hidden", "spread"),
    [
        (9, 264, 72, 1),
        pytest.param(130, 256, 320, 50, marks=pytest.mark.slow),  # Logits beyond the range of `exp`.
        on_gpu(1000, 20_008, 1024, 3),
        on_gpu(2048, 16_384, 1024, 50),
    ],
)
def test_loss_and_gradients(kernels, tokens, vocabulary, hidden, spread):
    args = inputs(tokens, vocabulary, hidden, spread)
    (loss, *gradients), (want, wanted) = jax.jit(mosaic_loss.loss_and_gradients)(*args), expected(*args)
    assert_close(loss, want, 1e-5)
    assert_close(tuple(gradients), wanted, limit(jnp.bfloat16))
    assert not np.any(gradients[1][2])
    if spread > 1:
        assert_close(jax.jit(mosaic_loss.loss)(*args)[0], want, 1e-5)


@pytest.mark.slow
def test_confident_tokens_keep_their_small_gradients(kernels):
    head, _, targets = inputs(9, 264, 72, 1)
    h = 14 * head[targets]
    _, *gradients = jax.jit(mosaic_loss.loss_and_gradients)(head, h, targets)
    assert_close(tuple(gradients), expected(head, h, targets)[1], limit(jnp.bfloat16))


@pytest.mark.slow
def test_targets_that_do_not_count_or_do_not_exist(kernels):
    head, h, targets = inputs(9, 264, 72, 1)
    run = jax.jit(mosaic_loss.loss_and_gradients)
    assert not any(map(np.any, run(head, h * np.nan, np.full_like(targets, -1))))
    assert run(head, h, np.full_like(targets, 264))[0] == np.inf


@pytest.mark.offline
@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "vocabulary"), [(2048, 248_320), (1000, 151_936)])
def test_compiles_cleanly_and_holds_the_odds_once(tokens, vocabulary):
    args = offline.array(vocabulary, 1024), offline.array(tokens, 1024), offline.array(tokens, dtype="int32")
    program = offline.compile(mosaic_loss.loss_and_gradients, *args)
    program.assert_clean()
    assert program.temp_bytes < 1.5 * 2 * tokens * vocabulary


def without_layers():
    return dataclasses.replace(qwen.init(jax.random.key(0), cases.KERNEL_SIZES), layers=())


def test_explain_names_only_what_runs():
    model, tokens = jax.eval_shape(without_layers), offline.array(1, 8, dtype="int32")
    steps = jaxkern.explain(jax.grad(qwen.loss), model, tokens, tokens, device="H100").steps
    assert {step.operation for step in steps} == {"qwen.loss"}
    assert {(step.part, step.implementation) for step in steps} == {
        (None, "mosaic"),
        ("products of the gradient", "xla"),
    }


@pytest.mark.gpu
def test_the_public_loss_alone_differentiated_and_mapped(kernels):
    model, (tokens, targets) = without_layers(), np.random.default_rng(0).integers(-1, 512, size=(2, 3, 2, 301))

    @functools.partial(jax.jit, static_argnums=1)
    def run(model, implementation):
        loss = functools.partial(qwen.loss, implementation=implementation)
        mapped = jax.vmap(jax.grad(loss), (None, 0, 0))(model, tokens, targets)
        return loss(model, tokens[0], targets[0]), jax.tree.leaves((jax.grad(loss)(model, tokens, targets), mapped))

    assert_close(run(model, "mosaic"), run(model, "xla"), limit(jnp.bfloat16))


@pytest.mark.offline
@pytest.mark.slow
def test_the_public_loss_compiles_without_gradients_and_inside_other_transforms():
    model, tokens = jax.eval_shape(without_layers), offline.array(2, 1, 3, dtype="int32")

    def run(model, tokens):
        summed = lambda model: jax.lax.map(lambda row: jax.checkpoint(qwen.loss)(model, row, row), tokens).sum()
        return qwen.loss(model, tokens, tokens), jax.grad(summed)(model)

    offline.compile(run, model, tokens).assert_clean()
