"""Between text and token ids, through the `tokenizers` and `jinja2` packages."""

import functools
import importlib.util
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxkern._checkpoints import hf_folder

_TOKENIZER, _SETTINGS, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"


class Tokenizer:
    """A model's tokenizer and chat template. Needs the `qwen` extra.

    Args:
        source: a folder that has `tokenizer.json`, that file, or a name on the hub.

    Attributes:
        chat_template: its text, or None if the folder has none.
        end_ids: the tokenizer's own end-of-text token, if it names one. In a chat model that ends a turn.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not all(map(importlib.util.find_spec, ("tokenizers", "jinja2"))):
            raise ImportError("text needs the qwen extra: pip install tokenizers jinja2")
        try:
            path = Path(source).expanduser()
            if not path.is_file():
                path = hf_folder.locate(source, files=[_TOKENIZER, _SETTINGS, _TEMPLATE]) / _TOKENIZER
            self._tokenizer = _read(path)
            settings = hf_folder.optional_json(path.with_name(_SETTINGS))
            self.chat_template = _template(path.with_name(_TEMPLATE), settings.get("chat_template"))
        except ValueError as error:
            raise ValueError(f"cannot load the tokenizer of {source}: {error}") from None
        content = lambda token: token.get("content") if isinstance(token, dict) else token
        special = {key: content(token) for key, token in settings.items() if key.endswith("_token")}
        self._special = {key: token for key, token in special.items() if isinstance(token, str)}
        end = self._tokenizer.token_to_id(self._special["eos_token"]) if "eos_token" in self._special else None
        self.end_ids: tuple[int, ...] = () if end is None else (end,)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without the chat template."""
        return list(self._tokenizer.encode(text).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """A conversation, up to the start of the reply. `variables`, such as `enable_thinking`, go to the template."""
        import jinja2.sandbox

        def refuse(message: str) -> None:
            raise jinja2.TemplateError(message)

        if self.chat_template is None:
            raise ValueError("the tokenizer has no chat template")
        # The template comes from a file, so it runs in a sandbox. The options are those that transformers sets.
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        known = self._special | {"messages": messages, "add_generation_prompt": True, "raise_exception": refuse}
        try:
            text = jinja.from_string(self.chat_template).render(known | variables)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template failed: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Without the special tokens."""
        return self._tokenizer.decode([int(token) for token in ids])

    def decode_stream(self, ids: Iterable[int]) -> Iterator[str]:
        """The same text, piece by piece as `ids` arrive. A character waits until its last byte has come."""
        if hasattr(self._tokenizer, "decode_stream"):  # From tokenizers 1.0 on.
            step = self._tokenizer.decode_stream(skip_special_tokens=True).step
        else:
            decoders = importlib.import_module("tokenizers.decoders")
            step = functools.partial(decoders.DecodeStream(skip_special_tokens=True).step, self._tokenizer)
        return filter(None, (step(int(token)) for token in ids))


def _read(path: Path) -> Any:
    import tokenizers

    if not path.is_file():
        raise ValueError(f"it has no {path.name}")
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The package raises nothing narrower.
        raise ValueError(f"{path.name} is damaged: {error}") from None
    # A fine-tuning script can leave its truncation and padding in the file, and they would change the prompt.
    if not hasattr(tokenizer, "compile"):  # Before tokenizers 1.0.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer.compile()


def _template(path: Path, listed: Any) -> str | None:
    if path.is_file():
        return path.read_text(encoding="utf-8-sig")
    if isinstance(listed, list):
        return next((entry["template"] for entry in listed if entry["name"] == "default"), None)
    return listed
