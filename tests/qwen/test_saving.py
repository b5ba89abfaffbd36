"""`save`. `make_transformers_data.py` can also have transformers itself read a saved folder."""

import dataclasses
import itertools
import json
import os

import jax
import pytest

from jaxkern import qwen
from jaxkern.qwen import saving
from tests.helpers import assert_close
from tests.qwen import cases

pytestmark = cases.float32


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_it_writes_what_transformers_wrote(tmp_path, name):
    qwen.save(cases.model(name), tmp_path / "new")
    assert sorted(os.listdir(tmp_path / "new")) == ["config.json", "model.safetensors"]
    assert len({path.stat().st_mode for path in (tmp_path / "new").iterdir()}) == 1
    assert_close(cases.load_tensors(tmp_path / "new"), cases.tensors(name), 1e-6)
    got, want = json.loads((tmp_path / "new" / "config.json").read_text()), cases.config(name)
    assert got.pop("rope_parameters").items() >= want["rope_parameters"].items()
    assert got.items() <= want.items()


@pytest.mark.slow
def test_adapters_are_merged_only_on_request(tmp_path):
    model, tokens = cases.with_adapters(cases.model("qwen3_5")), cases.expected("qwen3_5")["tokens"]
    with pytest.raises(ValueError, match="pass merge_adapters=True"):
        qwen.save(model, tmp_path)
    qwen.save(model, tmp_path, merge_adapters=True)
    assert_close(cases.logits(qwen.load(tmp_path, dtype="float32"), tokens), cases.logits(model, tokens), 1e-4)


@pytest.mark.slow
def test_a_gguf_model_saved_dense_still_matches_llama_cpp(tmp_path):
    qwen.save(cases.model("qwen35moe.gguf"), tmp_path)
    want = cases.expected("qwen35moe.gguf")
    assert_close(cases.logits(qwen.load(tmp_path, dtype="float32"), want["tokens"]), want["exact"], 1e-4)


def test_a_block_that_transformers_lacks_is_refused(tmp_path):
    model = cases.model("qwen3_5")
    first = dataclasses.replace(model.layers[0], mixer=dataclasses.replace(model.layers[0].mixer, max_beta=2.0))
    with pytest.raises(ValueError, match="max_beta"):
        qwen.save(dataclasses.replace(model, layers=(first, model.layers[1])), tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("old_shard", "new_shard"), [(40_000, 40_000), (10**9, 40_000), (40_000, 10**9)])
def test_an_interrupted_save_leaves_the_old_model_or_none(tmp_path, monkeypatch, old_shard, new_shard):
    """Stops at each file operation in turn. The new model differs from the old in its config and in every weight."""
    old = cases.model("qwen3_5")
    new = jax.tree.map(lambda x: jax.device_get(x) * 2, old)
    new = dataclasses.replace(new, config=dataclasses.replace(old.config, rope_theta=7.0))
    (tmp_path / "tokenizer.json").write_text("kept")

    def interrupting(f, calls, stop):
        def call(*args, **options):
            if next(calls) == stop:
                raise KeyboardInterrupt
            return f(*args, **options)

        return call

    outcomes = set()
    for stop in itertools.count():
        monkeypatch.setattr(saving, "SHARD_BYTES", old_shard)
        qwen.save(old, tmp_path)
        monkeypatch.setattr(saving, "SHARD_BYTES", new_shard)
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for name in "rename", "replace", "unlink":
                patch.setattr(os, name, interrupting(getattr(os, name), calls, stop))
            try:
                qwen.save(new, tmp_path)
                break
            except KeyboardInterrupt:
                pass
        outcomes.add(loads := (tmp_path / "config.json").exists())
        if loads:
            got = qwen.load(tmp_path, dtype="float32")
            assert_close(got, old, 1e-6)
    assert outcomes == {True, False}
    assert_close(qwen.load(tmp_path, dtype="float32"), new, 1e-6)
    assert (tmp_path / "tokenizer.json").read_text() == "kept"
    assert (tmp_path / "model.safetensors").exists() == (new_shard == 10**9) != (tmp_path / saving.INDEX).exists()
