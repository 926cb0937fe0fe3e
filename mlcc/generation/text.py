"""Text to tokens and back, with the settings that lie beside a `tokenizer.json`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from mlcc.errors import InputError, ToolchainError

# For a tokenizer that comes with no settings.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|end|>", "</s>", "<eos>", "[EOS]")
_EXTRA = "pip install 'mlcc[generate]'"


class Tokenizer:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        """`location` is a `tokenizer.json`, or its folder."""
        try:
            import tokenizers
        except ImportError as error:
            raise ToolchainError("generating text needs the package tokenizers", hint=_EXTRA) from error

        self._path = Path(location) / "tokenizer.json" if Path(location).is_dir() else Path(location)
        text = _read_text(self._path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It raises no narrower kind.
            raise InputError(f"{self._path} is not a tokenizer", found=str(error), needed="a tokenizer.json") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's turn, and the tokens end where the assistant's answer starts."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid UTF-8", found=error.reason) from error
        return list(self._tokenizer.encode(self._as_chat(text) if chat else text, add_special_tokens=not chat).ids)

    def decoder(self, prompt: Iterable[int]) -> Callable[[int], str]:
        """Gives the text that each further token adds, which is none until a character is complete."""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(list(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """All that the files beside the tokenizer name, or else those with one of the usual spellings."""
        stated = {*self._numbered_ends(), self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))}
        usual = set(map(self._tokenizer.token_to_id, _USUAL_ENDS))
        return frozenset(token for token in (stated - {None}) or usual if token is not None)

    def _numbered_ends(self) -> Iterator[int]:
        genai = self._settings("genai_config.json").get("model", {})
        for settings in (self._settings("generation_config.json"), self._settings("config.json"), genai):
            given = settings.get("eos_token_id")
            yield from (token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int))

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        settings = self._settings("special_tokens_map.json") | self._settings("tokenizer_config.json")
        tokens = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
        return {key: text for key, text in tokens.items() if key.endswith("_token") and isinstance(text, str)}

    def _as_chat(self, text: str) -> str:
        try:
            import jinja2.sandbox
        except ImportError as error:
            raise ToolchainError("--chat needs the package jinja2", hint=_EXTRA) from error

        # A template comes with a model, so it gets no more than the text.
        engine = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        engine.globals.update(raise_exception=_refuse, strftime_now=datetime.now().astimezone().strftime)
        try:
            template = engine.from_string(self._chat_template())
            turns = [{"role": "user", "content": text}]
            return template.render(messages=turns, add_generation_prompt=True, **self._special_tokens)
        except jinja2.TemplateError as error:
            raise InputError(f"the chat template beside {self._path} fails", found=str(error)) from error

    def _chat_template(self) -> str:
        if (file := self._path.with_name("chat_template.jinja")).is_file():
            return _read_text(file)
        given = self._settings("tokenizer_config.json").get("chat_template")
        if isinstance(given, list):
            given = next((entry["template"] for entry in given if entry.get("name") == "default"), None)
        if not isinstance(given, str):
            raise InputError(
                f"there is no chat template beside {self._path}",
                needed="chat_template.jinja, or a tokenizer_config.json with one",
                hint="leave out --chat",
            )
        return given

    def _settings(self, name: str) -> dict[str, Any]:
        if not (path := self._path.with_name(name)).is_file():
            return {}
        try:
            return dict(json.loads(_read_text(path)))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is not a JSON object", found=str(error)) from error


def _read_text(path: Path) -> str:
    """In any of JSON's encodings, with or without a byte order mark."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not text", found=error.reason, needed="UTF-8") from error


def _refuse(message: str) -> NoReturn:
    raise InputError("the chat template refuses the prompt", found=message)
