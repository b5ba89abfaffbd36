"""Our pytrees through `jax.export`, Flax and orbax. Those of the last two are skipped without their library."""

import dataclasses
import importlib
import io
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxkern
from jaxkern import qwen
from jaxkern._common import imports
from tests.interop import cases
from tests.interop.cases import assert_same_tree, everything, filled


def test_the_cases_hold_every_public_pytree():
    def kinds(structure):
        own = {structure.node_data()[0]} if structure.node_data() else set()
        return own.union(*map(kinds, structure.children()))

    public = {getattr(package, name) for package in (jaxkern, qwen) for name in package.__all__ if name != "PRESETS"}
    pytrees = {x for x in public if dataclasses.is_dataclass(x) and jax.tree_util.is_tree_node(x)}
    assert len(pytrees) > 10 and pytrees <= kinds(jax.tree.structure(everything()))


def test_an_export_takes_and_returns_every_pytree():
    saved = jax.export.export(jax.jit(lambda tree: tree))(everything()).serialize()
    tree = filled(everything())
    assert_same_tree(jax.export.deserialize(saved).call(tree), tree)


def test_an_export_refuses_a_weight_of_another_format():
    weight = everything()["weights"]["IQ4_NL"]
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda w: w))(weight).serialize())
    other = dataclasses.replace(filled(weight), codec=everything()["weights"]["Q4_1"].codec)
    with pytest.raises(ValueError, match="same pytree structure"):
        exported.call(other)


@pytest.mark.parametrize("name", [b"jaxkern._weights.formats.kquant.KQuanz", b"subprocess.Popen".ljust(38)])
def test_an_export_can_name_only_a_class_of_ours(name):
    saved = jax.export.export(jax.jit(lambda w: w))(everything()["weights"]["Q4_K"]).serialize()
    with pytest.raises(ValueError, match="this release of jaxkern does not know"):
        jax.export.deserialize(saved.replace(b"jaxkern._weights.formats.kquant.KQuant", name))


@pytest.mark.parametrize(("k_format", "v_format"), [("bf16", "fp32"), ("fp8", "turbo3"), ("fp16", "nvfp4")])
@pytest.mark.parametrize("layers", [(), (3,), (2, 1)])
def test_stacked_caches_round_trip(k_format, v_format, layers):
    one = jax.eval_shape(lambda: jaxkern.PagedKVCache.create(2, 4, 2, 64, k_format=k_format, v_format=v_format))
    stacked, file = filled(jax.tree.map(lambda x: x.update(shape=layers + x.shape), one)), io.BytesIO()
    np.savez(file, **stacked.to_dict())
    file.seek(0)
    assert_same_tree(jaxkern.PagedKVCache.from_dict(np.load(file)), stacked)


@pytest.mark.parametrize("key", ["k_pages", "v_pages", "v_scale"])
def test_a_stack_with_a_layer_missing_is_refused(key):
    one = jax.eval_shape(lambda: jaxkern.PagedKVCache.create(2, 4, 2, 64, v_format="fp8"))
    saved = filled(jax.tree.map(lambda x: x.update(shape=(3, *x.shape)), one)).to_dict()
    with pytest.raises(ValueError, match=rf"{key[2:]} has shape"):
        jaxkern.PagedKVCache.from_dict(saved | {key: saved[key][:2]})


def test_an_action_waits_for_its_import(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("value = 3", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    imports.when_imported("imported_late", lambda module: seen.append(module.value))
    assert importlib.util.find_spec("imported_late") and not seen
    assert type(importlib.import_module("imported_late").__loader__) is importlib.machinery.SourceFileLoader
    imports.when_imported("imported_late", lambda module: seen.append(-module.value))
    assert seen == [3, -3]


def test_flax_restores_every_pytree():
    flax, tree = pytest.importorskip("flax.serialization"), filled(everything())
    assert_same_tree(flax.from_bytes(everything(), flax.to_bytes(tree)), tree)


def test_flax_restores_the_saved_format_and_refuses_another_class():
    flax, tree = pytest.importorskip("flax.serialization"), filled(everything())
    weight = tree["weights"]["IQ4_NL"]
    target = dataclasses.replace(weight, codec=tree["weights"]["Q4_1"].codec)
    assert_same_tree(flax.from_bytes(target, flax.to_bytes(weight)), weight)
    with pytest.raises(ValueError, match="a LoraWeight needs"):
        flax.from_bytes(tree["adapter"], flax.to_bytes(weight))


def test_flax_saves_a_module_that_holds_parameters():
    flax, nnx = pytest.importorskip("flax.serialization"), pytest.importorskip("flax.nnx")
    first, second = (nnx.Dict(params=nnx.Param(filled(cases.block(16, 1, 8), seed))) for seed in (0, 1))
    saved = flax.to_bytes(nnx.to_pure_dict(nnx.state(first)))
    nnx.update(second, flax.from_bytes(nnx.to_pure_dict(nnx.state(second)), saved))
    assert_same_tree(second.params.get_value(), first.params.get_value())


@pytest.mark.parametrize("first", ["import flax", "import jaxkern; assert not {'flax', 'orbax'} & set(sys.modules)"])
def test_flax_may_be_imported_before_or_after(first):
    pytest.importorskip("flax.serialization")
    code = f"import sys; {first}; import flax, jaxkern; assert flax.serialization.is_serializable(jaxkern.LoraWeight)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_orbax_restores_every_pytree(tmp_path):
    orbax, tree = pytest.importorskip("orbax.checkpoint"), jax.device_put(filled(everything()))
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "tree", tree)
        checkpointer.wait_until_finished()
        assert_same_tree(checkpointer.restore(tmp_path / "tree", everything()), tree)
