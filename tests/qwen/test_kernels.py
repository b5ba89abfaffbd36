"""Whole models on the kernels: their values on a GPU, and their programs compiled for one."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxkern import Bundle, qwen
from jaxkern.qwen import generation
from tests import offline
from tests.helpers import assert_close, assert_same_bits
from tests.qwen import cases

DENSE = cases.KERNEL_SIZES | {"model_type": "qwen3_5", "intermediate_size": 512, "tie_word_embeddings": True}
MIXED = cases.KERNEL_SIZES | {"model_type": "qwen3_next", "intermediate_size": 512, "mlp_only_layers": [0]}
TOKENS = np.random.default_rng(0).integers(512, size=(2, 200))


def assert_as_close_as_xla(f, model):
    """Errors add up over a model, so the measure is how far bfloat16 takes the XLA form from float32."""
    exact = f(dataclasses.replace(model, dtype="float32"), implementation="xla")
    flat = lambda tree: np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])
    error = np.linalg.norm(flat(f(model, implementation="xla")) - flat(exact)) / np.linalg.norm(flat(exact))
    assert error < 0.05
    assert_close(flat(f(model, implementation=None)), flat(exact), 1.5 * error)


@pytest.mark.gpu
def test_gradients_of_packed_documents():
    ids = np.repeat([[0, 1, 1, -1], [0, 0, 0, 0]], 50, axis=1)
    f = lambda model, **options: cases.loss_and_gradients(model, TOKENS, TOKENS[::-1], segment_ids=ids, **options)[1]
    assert_as_close_as_xla(f, qwen.init(jax.random.key(0), MIXED))


@pytest.mark.gpu
def test_prefill_then_decode_with_packed_weights():
    @functools.partial(jax.jit, static_argnames="implementation")
    def f(model, implementation):
        state = qwen.State.create(model, 2, 8, k_format="bf16" if model.dtype == "bfloat16" else "fp32")
        step = functools.partial(qwen.step, model, slots=np.array([1, 0]), page_table=np.arange(8).reshape(2, 4))
        lengths, options = np.array([130, 70]), {"implementation": implementation}
        first, state = step(state, TOKENS[0], np.array([0, 130, 200]), kv_lens=lengths, **options)
        return first, step(state, TOKENS[1, :2], np.arange(3), kv_lens=lengths + 1, max_seqlen=1, **options)[0]

    assert_as_close_as_xla(f, qwen.init(jax.random.key(0), MIXED, weight_format="Q4_K"))


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "format"), [(DENSE, None), (MIXED, "Q4_K")])
def test_200_steps_give_the_same_bits_with_and_without_cuda_graphs(config, format):
    model = qwen.init(jax.random.key(0), config, weight_format=format)
    indices = np.arange(2), np.arange(1), np.arange(4)[None]
    step = lambda model, state, token, length: qwen.step(model, state, token, *indices, length, max_seqlen=1)

    def run(**options):
        compiled, state = jax.jit(step, donate_argnums=1, compiler_options=options), qwen.State.create(model, 1, 4)
        for n, token in enumerate(TOKENS[0]):
            logits, state = compiled(model, state, token[None], np.array([n + 1]))
            yield logits

    assert_same_bits(list(run()), list(run(xla_gpu_enable_command_buffer="")))


@pytest.mark.gpu
@pytest.mark.parametrize("donate", [(), (1,)])
def test_a_bundle_gives_the_same_steps(donate):
    model = qwen.init(jax.random.key(0), DENSE | {"num_hidden_layers": 4}, weight_format="Q4_K")
    indices = np.arange(2), np.arange(1), np.arange(4)[None]

    def run(weights, opened):
        step = lambda weights, state, token, n: qwen.step(opened(weights), state, token, *indices, n, max_seqlen=1)
        compiled, state = jax.jit(step, donate_argnums=donate), qwen.State.create(model, 1, 4)
        for n, token in enumerate(TOKENS[0, :5]):
            logits, state = compiled(weights, state, token[None], np.array([n + 1]))
        return logits, state

    assert_same_bits(run(Bundle.of(model), Bundle.open), run(model, lambda model: model))


@pytest.mark.gpu
def test_generate_follows_the_likeliest_tokens():
    model = qwen.init(jax.random.key(0), DENSE)
    (new,) = qwen.generate(model, [TOKENS[0, :150]], max_tokens=50, chunk_size=128)
    scores = np.asarray(cases.logits(model, np.array([*TOKENS[0, :150], *new])))[149:-1]
    assert np.all(scores[np.arange(50), new] > scores.max(-1) - 0.1)


@pytest.mark.gpu
def test_moba_decodes_as_it_trains():
    model = qwen.with_moba(qwen.init(jax.random.key(0), DENSE), block_size=64, top_k=1)
    (new,) = qwen.generate(model, [TOKENS[0, :150]], max_tokens=50, chunk_size=128)
    scores = np.asarray(cases.logits(model, np.array([*TOKENS[0, :150], *new])))[149:-1]
    # Rounding can change a pick between two blocks whose gates are close.
    assert np.mean(scores[np.arange(50), new] > scores.max(-1) - 0.1) > 0.9


@pytest.mark.offline
@pytest.mark.parametrize("moba", [{}, cases.slow({"moba_block_size": 128, "moba_top_k": 2})])
def test_decode_steps_are_in_place(moba):
    model = jax.eval_shape(lambda: qwen.init(jax.random.key(0), DENSE | moba))
    state = jax.eval_shape(lambda: qwen.State.create(model, 4096, 1024))
    table, tokens, kv_lens = (offline.array(*shape, dtype="int32") for shape in ((4, 16), (4,), (8, 4)))
    decode = functools.partial(generation._decode.__wrapped__, None)
    program = offline.compile(decode, model, state, table, (None, None, None), tokens, kv_lens, donate_argnums=1)
    program.assert_in_place(state)
    assert program.launches >= 12
