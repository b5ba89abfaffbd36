"""`partition_specs`: values on CPU devices and over two processes, and programs for eight H100s."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxkern import qwen
from jaxkern.qwen import sharding
from tests import offline
from tests.helpers import assert_close, run_two_processes
from tests.qwen import cases

pytestmark = cases.float32
EVERYTHING = {"tensor": "model", "experts": "model", "fsdp": "data"}


def mesh_of(devices, *shape):
    return Mesh(np.reshape(devices, shape), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)


def place(model, mesh, **axes):
    return jax.device_put(
        model, jax.tree.map(lambda spec: NamedSharding(mesh, spec), qwen.partition_specs(model, **axes))
    )


@pytest.mark.parametrize("axes", [{}, {"tensor": "model"}, {"experts": "model"}, {"fsdp": "data"}], ids=str)
def test_gradients_are_split_as_their_weights_are(axes):
    model, mesh = cases.model("qwen3_next"), mesh_of(jax.devices("cpu"), 2, 2)
    placed, tokens = place(model, mesh, **axes), jax.device_put(np.zeros((2, 8), int), NamedSharding(mesh, P("data")))
    gradients = jax.eval_shape(jax.grad(qwen.loss), placed, tokens, tokens)
    assert jax.tree.map(sharding.axes, gradients).layers[1].mlp.experts.up_proj == (
        axes.get("experts"),
        axes.get("fsdp"),
        None,
    )
    assert jax.tree.leaves(jax.tree.map(sharding.axes, gradients)) == jax.tree.leaves(
        jax.tree.map(sharding.axes, placed)
    )


@pytest.mark.slow
def test_gradients_with_every_kind_of_parallelism_match_transformers():
    batch = [cases.expected("qwen3_next")[key] for key in ("tokens", "targets")]
    with jax.set_mesh(mesh := mesh_of(jax.devices("cpu"), 2, 2)):
        model = place(cases.model("qwen3_next"), mesh, **EVERYTHING)
        *batch, ids = jax.device_put([*batch, 0 * batch[0]], P("data"))
        got = cases.loss_and_gradients(model, *batch, segment_ids=ids, recompute=True)
    cases.assert_as_transformers("qwen3_next", *got)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "FP8"])
def test_adapters_over_dense_and_packed_weights(format):
    sizes = {"vocab_size": 64, "head_dim": 32, "intermediate_size": 64, "hidden_size": 64, "linear_key_head_dim": 16}
    model = qwen.init(jax.random.key(0), cases.config("qwen3_5") | sizes, dtype="float32", weight_format=format)
    model, tokens = cases.with_adapters(model), cases.expected("qwen3_5")["tokens"][:, :8]
    with jax.set_mesh(mesh := mesh_of(jax.devices("cpu"), 2, 2)):
        placed, rows = place(model, mesh, **EVERYTHING), jax.device_put(tokens, P("data"))
        got, gradients = (
            cases.logits(placed, rows),
            jax.eval_shape(jax.grad(qwen.loss, allow_int=True), placed, rows, rows),
        )
    assert_close(got, cases.logits(model, tokens), 1e-4)
    assert sharding.axes(gradients.embedding.b) == ("model", None)


@pytest.mark.slow
def test_generate_with_heads_and_experts_split():
    want = cases.expected("qwen3_next")
    model = place(cases.model("qwen3_next"), mesh_of(jax.devices("cpu")[:2], 1, 2), tensor="model", experts="model")
    assert all(not x.is_fully_replicated for x in jax.tree.leaves(qwen.State.create(model, 1, 1)))
    assert qwen.generate(model, [want["tokens"][0, :21]], max_tokens=8, chunk_size=16) == [want["greedy"].tolist()]


def test_fsdp_needs_an_axis_that_splits_the_batch():
    model = place(cases.model("qwen3_5"), mesh_of(jax.devices("cpu"), 2, 2), fsdp="data")
    with pytest.raises(ValueError, match="split for FSDP over 'data'"):
        qwen.generate(model, [[1]], max_tokens=1)
    with pytest.raises(ValueError, match="split for FSDP over 'data'"):
        jax.eval_shape(qwen.logits, model, np.zeros((2, 4), int))
    with pytest.raises(ValueError, match="fsdp is 'model'"):
        qwen.partition_specs(cases.model("qwen3_5"), tensor="model", fsdp="model")


@pytest.mark.slow
def test_two_processes_train_and_save(tmp_path):
    run_two_processes("tests.qwen.two_processes", tmp_path)
    got, want = cases.load_tensors(tmp_path), cases.expected("qwen3_5")
    assert_close(
        got, {name: x - 100 * want[f"gradient of {name}"] for name, x in cases.tensors("qwen3_5").items()}, 1e-4
    )


@pytest.mark.offline
def test_compiles_for_eight_h100s():
    config = qwen.PRESETS["Qwen3.5-35B-A3B"] | {"num_hidden_layers": 2, "full_attention_interval": 2}
    model, mesh = jax.eval_shape(lambda: qwen.init(jax.random.key(0), config)), mesh_of(offline.devices(count=8), 4, 2)
    shaped = lambda x, spec: offline.array(*x.shape, dtype=x.dtype, sharding=NamedSharding(mesh, spec))
    placed = jax.tree.map(shaped, model, qwen.partition_specs(model, **EVERYTHING))
    tokens = shaped(offline.array(4, 4096, dtype="int32"), P("data"))
    program = offline.compile(jax.grad(functools.partial(qwen.loss, recompute=True)), placed, tokens, tokens)
    assert program.launches >= 10 and {"all-gather", "all-reduce"} <= program.collectives
    whole = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))
    assert program.compiled.memory_analysis().argument_size_in_bytes < whole / 7.5
