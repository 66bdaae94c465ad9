"""A pretrained model's text side: its tokens, its chat template, and the tokens at which it stops."""

from __future__ import annotations

import datetime
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from minigrad.models import hub

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
    "generation_config.json",
)
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")  # a tag that only marks the text to train on


class Tokenizer:
    """Read from a folder, or by the model's hub name. The work is done by the tokenizers library."""

    def __init__(self, name: hub.Name) -> None:
        library, self._folder = hub.optional("tokenizers"), hub.folder_with(name, [*FILES, "config.json"])
        self.files = [path for file in FILES if (path := self._folder / file).is_file()]
        if not (path := self._folder / "tokenizer.json").is_file():
            raise ValueError(f"{name} has no tokenizer.json")
        try:
            self._tokens = library.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises this very class
            raise ValueError(f"cannot read {path}: {error}") from None
        self._tokens.no_truncation()
        self._tokens.no_padding()
        self._settings = self._read("special_tokens_map.json") | self._read("tokenizer_config.json")
        if self._settings.get("legacy") is False and _adds_a_space(self._tokens.normalizer):
            # Such a model expects that space before the whole text only, and not after each special token too.
            self._tokens.normalizer = library.normalizers.Sequence([])
            self._tokens.pre_tokenizer = library.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        given = (self._read(file).get("eos_token_id") for file in ("generation_config.json", "config.json"))
        stops: object = next((x for x in given if x is not None), [])
        self.stop_ids = tuple(x for x in (stops if isinstance(stops, list) else [stops]) if type(x) is int)

    def _read(self, file: str) -> dict[str, Any]:
        return hub.read_json(self._folder / file, required=False)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, it adds what the model expects around any text, which for some is a token at the start."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at position {error.start}") from None
        try:
            return self._tokens.encode(text, add_special_tokens=special).ids
        except Exception as error:
            raise ValueError(f"the tokenizer cannot encode the text: {error}") from None

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokens.decode(list(ids), skip_special_tokens=False)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they come. A character that takes several tokens is given once it is whole.

        A token's text can depend on the one before it, so pass the prompt as `after`.
        """
        pending, shown, done = [*after], self.decode(after), len(after)
        for token in ids:
            pending.append(token)
            if len(text := self.decode(pending)) > len(shown) and not text.endswith("\ufffd"):
                yield text[len(shown) :]
                pending = pending[done:]  # the piece just given, which starts and ends with whole characters
                shown, done = self.decode(pending), len(pending)
        if rest := self.decode(pending)[len(shown) :]:
            yield rest

    def chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The ids of a conversation in the model's own template, up to where the assistant's answer starts.

        A message has a "role" and a "content". The template runs in Jinja's sandbox, where it can only make text.
        """
        sandbox = hub.optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.datetime.now().strftime(form)
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        names = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and isinstance(token, (str, dict))
        }
        source = _GENERATION.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}", self._template())
        try:
            text = sandbox.from_string(source).render(
                names, messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template's arithmetic can raise anything
            raise ValueError(f"the model's chat template failed: {error}") from None
        return self.encode(text, special=False)

    def _template(self) -> str:
        if (path := self._folder / "chat_template.jinja").is_file():
            return path.read_text(encoding="utf-8")
        found = self._settings.get("chat_template")
        if isinstance(found, list):
            found = next((x.get("template") for x in found if isinstance(x, dict) and x.get("name") == "default"), None)
        if not isinstance(found, str):
            raise ValueError("this model has no chat template; give it a text to continue instead")
        return found


def _adds_a_space(normalizer: Any) -> bool:
    """Is it the one that SentencePiece models were converted with?"""
    steps = [] if normalizer is None else json.loads(normalizer.__getstate__()).get("normalizers", [])
    return [step["type"] for step in steps] == ["Prepend", "Replace"]


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
