"""The examples that run whole Qwen models, at tiny sizes."""

import numpy as np
import pytest

pytest.importorskip("tqdm")

from examples import generate, serve
from jaxkern import qwen
from tests.qwen import cases

pytestmark = cases.float32


@pytest.mark.slow
def test_generate(tmp_path, capsys):
    want, folder = cases.expected("qwen3_5"), cases.with_tokenizer(tmp_path, {})
    prompt = cases.words(want["tokens"][0, :21]) + " "
    generate.main([str(folder), prompt, "--steps=8", "--dtype=float32"])
    assert capsys.readouterr().out.endswith(f"with prefill\n\n{prompt}{cases.words(want['greedy'])}\n")


@pytest.mark.slow
def test_serving_with_a_shared_prefix_and_drafts_is_greedy_decoding():
    model, rng = cases.model("qwen3_5"), np.random.default_rng(0)
    prefix, *prompts = (rng.integers(48, size=size).tolist() for size in (70, 1, 140, 9, 30, 58))
    server = serve.Server(model, prefix, 70 + 140 + 40, rows=2, drafts=3, kv_format="fp32")
    free = len(server.pages.free), len(server.slots.free)
    for prompt, new in zip(prompts, server.serve(prompts, 40), strict=True):
        text = prefix + prompt + new
        likeliest = np.argmax(cases.logits(model, np.resize(text, 250)), -1)
        assert new == likeliest[len(text) - 41 : len(text) - 1].tolist()
    assert 0 < server.kept < server.guessed
    assert (len(server.pages.free), len(server.slots.free)) == free


@pytest.mark.slow
def test_lora_learns_resumes_and_merges(tmp_path):
    for package in "optax", "orbax.checkpoint", "matplotlib":
        pytest.importorskip(package)
    from examples import lora

    (tmp_path / "text").write_text(cases.words([*range(1, 6)] * 20))
    paths = {"model": cases.with_tokenizer(tmp_path, {})} | {name: tmp_path / name for name in ("text", "checkpoint")}
    options = [f"--{name}={path}" for name, path in paths.items()] + ["--format=FP8", "--tokens=8", "--rate=0.02"]
    options += [f"--plot={tmp_path}/loss.png", f"--merged={tmp_path}/merged"]
    first = lora.main([*options, "--steps=20"])
    both = lora.main([*options, "--steps=22"])
    assert both[:20] == first and len(both) == 22 and both[20] < first[0] / 2
    assert (tmp_path / "loss.png").stat().st_size
    tokens = np.resize(np.arange(1, 6), (1, 9))
    assert cases.logits(qwen.load(tmp_path / "merged"), tokens)[0, :-1].argmax(-1).tolist() == tokens[0, 1:].tolist()
    with pytest.raises(SystemExit, match="from another run"):
        lora.main([*options, "--rank=2"])
