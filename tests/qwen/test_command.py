"""`python -m jaxkern.qwen`, and the tokenizer."""

import json
import os
import shutil
import sys

import jax
import pytest

from jaxkern import qwen
from jaxkern.qwen.__main__ import main
from tests.qwen import cases

pytestmark = cases.float32
TEMPLATE = """{% for message in messages %}
{{ 'w1 ' if message.role == 'user' else 'w2 ' }}{{ message.content }} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}w3{% endif %}{% if enable_thinking is false %} w4{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    return cases.with_tokenizer(tmp_path, {"chat_template": TEMPLATE, "eos_token": {"content": "w0"}})


@pytest.mark.slow
def test_it_streams_what_transformers_generates(folder, capsys):
    want = cases.expected("qwen3_5")
    assert main([str(folder), cases.words(want["tokens"][0, :21]), "--raw", "--dtype=float32", "--max-tokens=8"]) == 0
    printed = capsys.readouterr()
    assert printed.out == cases.words(want["greedy"]) + "\n"
    assert "100%" in printed.err and "21 prompt tokens" in printed.err and "tokens a second" in printed.err


def test_a_chat_ends_at_the_tokenizers_end_of_text(folder, monkeypatch, capsys):
    def stream(model, prompts, *, stop_tokens, **options):
        assert prompts == [[2, 9, 0, 1, 5, 6, 0, 3, 4]] and stop_tokens == (0,)
        return iter([{0: 7}, {0: 8}, {0: 0}])

    monkeypatch.setattr(qwen, "stream", stream)
    assert main([str(folder), "w5 w6", "--system", "w9", "--no-think", "--dtype=float32"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "w7 w8\n" and "--max-tokens" not in printed.err


def test_the_template_file_wins_and_a_message_stays_text(folder):
    (folder / "chat_template.jinja").write_text("w7 {{ messages[0].content }}")
    assert qwen.Tokenizer(folder).encode_chat([{"role": "user", "content": "{{ 'w5' }} w6"}])[-2:] == [0, 6]
    (folder / "chat_template.jinja").write_text("{{ raise_exception('no user message') }}")
    with pytest.raises(ValueError, match="the chat template failed: no user message"):
        qwen.Tokenizer(folder / "tokenizer.json").encode_chat([])


def test_truncation_left_in_the_file_does_not_cut_a_prompt(folder):
    cut = {"truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}}
    (folder / "tokenizer.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text()) | cut))
    assert qwen.Tokenizer(folder).encode("w1 w2 w3") == [1, 2, 3]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda at, _: (at / "config.json").write_text('{"model_type": "llama"}'), "model_type is 'llama'"),
        (lambda at, _: (at / "tokenizer.json").unlink(), "it has no tokenizer.json"),
        (lambda at, _: (at / "tokenizer.json").write_text("{"), "tokenizer.json is damaged"),
        (lambda at, _: shutil.rmtree(at), "no such folder"),
        (lambda _, patch: patch.setitem(sys.modules, "tokenizers", None), "pip install tokenizers"),
        (lambda _, patch: patch.setattr(os, "sysconf", lambda _: 10), "does not fit"),
    ],
)
def test_a_fault_gets_one_line(folder, monkeypatch, capsys, fault, message):
    fault(folder, monkeypatch)
    with jax.default_device(jax.devices("cpu")[0]):
        assert main([str(folder), "w1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_a_gguf_file_asks_for_a_tokenizer(capsys):
    pytest.importorskip("gguf")
    assert main([str(cases.DATA / "qwen35.gguf"), "hello"]) == 1
    assert "needs --tokenizer" in capsys.readouterr().err
