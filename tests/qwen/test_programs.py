"""What the published shapes cost, read from programs that are traced or compiled for an H100."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxkern
from jaxkern import qwen
from jaxkern._gpu import launch
from tests import offline
from tests.qwen import cases

TOKENS = 8192


def shapes(name, layers, **options):
    config = qwen.PRESETS[f"Qwen3.5-{name}"] | {"num_hidden_layers": layers}
    return jax.eval_shape(lambda: qwen.init(jax.random.key(0), config, **options))


def step_arguments(model, tokens):
    state = jax.eval_shape(lambda: qwen.State.create(model, 1, TOKENS // 64))
    sizes = (tokens,), (2,), (1,), (1, TOKENS // 64), (1,)
    return model, state, *(offline.array(*shape, dtype="int32") for shape in sizes)


def compile_step(model, tokens):
    step = functools.partial(qwen.step, max_seqlen=tokens)
    return offline.compile(step, *step_arguments(model, tokens), donate_argnums=1)


@pytest.mark.slow
@pytest.mark.offline
def test_training_has_bfloat16_products_and_fits_14_gb():
    model, tokens = shapes("0.8B", 4), offline.array(1, TOKENS, dtype="int32")
    program = offline.compile(jax.value_and_grad(qwen.loss), model, tokens, tokens)
    types = dict(re.findall(r"%(\S+) = (\w+)\[", program.hlo))
    factors = re.findall(r"(?: dot| custom-call(?=.*cublas))\(%(\S+), %([^,)]+)", program.hlo)
    assert len(factors) > 80 and {types[name] for pair in factors for name in pair} == {"bf16"}
    written = re.findall(r"^.* = (.*) (?:fusion|custom-call)\(", program.hlo[program.hlo.index("ENTRY") :], re.M)
    assert not any(f"{TOKENS},3584]" in shape for result in written for shape in re.findall(r"f32\[.*?\]", result))
    assert not re.search(r"f32\[(1,)?2048,248320\]", program.hlo)
    # The head's gradient and a piece's odds are the same at any depth.
    fixed = (4 + 4) * model.embedding.size
    assert fixed + 24 / 4 * (program.temp_bytes - fixed) < 14e9


@pytest.mark.offline
def test_prefill_holds_one_layer_at_a_time():
    """The MLP's join of 201 MB is the largest array. Each delta-rule layer that lingered would add 134 MB."""
    assert compile_step(shapes("9B", 3), TOKENS).temp_bytes < 0.55e9


@pytest.mark.offline
def test_decode_launches():
    """A layer's norms and gate are in its projections. A delta-rule layer takes 5 launches, and attention 10."""
    hlo = compile_step(shapes("0.8B", 4), 1).hlo
    launches = re.findall(r" (?:fusion|custom-call|copy)\(.*", hlo[hlo.index("ENTRY") :])
    assert sum("AllocateBuffer" not in line for line in launches) <= 3 * 5 + 10 + 7
    assert sum("few_row_projections" in line for line in launches) == 4 * 4 + 1


@pytest.mark.offline
@pytest.mark.slow
def test_kernels_read_a_bundle_where_it_lies():
    model = shapes("0.8B", 3, weight_format="Q4_K")
    step = lambda bundle, *rest: qwen.step(bundle.open(), *rest, max_seqlen=1)
    rest = step_arguments(model, 1)[1:]
    program = offline.compile(step, jax.eval_shape(jaxkern.Bundle.of, model), *rest, donate_argnums=1)
    assert program.temp_bytes < model.layers[0].mixer.q_proj.nbytes / 10
    assert len(re.findall(r" (?:fusion|custom-call|copy)\(", program.hlo[program.hlo.index("ENTRY") :])) <= 3 * 5 + 7


def test_kernels_are_traced_once_whatever_the_depth(monkeypatch):
    traced, real = collections.Counter(), launch.launch
    monkeypatch.setattr(launch, "launch", lambda name, *args, **kw: traced.update([name]) or real(name, *args, **kw))
    config = cases.KERNEL_SIZES | {"model_type": "qwen3_5", "intermediate_size": 768, "num_hidden_layers": 6}
    model = jax.eval_shape(lambda: qwen.init(jax.random.key(0), config, dtype=jnp.bfloat16))
    jaxkern.explain(qwen.step, *step_arguments(model, 1), max_seqlen=1, device="H100")
    assert traced.pop("few_row_projections") == 7  # Two for each kind of mixer and the MLP, and the head.
    assert set(traced.values()) == {1}
