"""A pretrained model's text side: its tokens, its chat template, and the tokens at which it stops."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from minigrad.models import chat_template, hub, tokenizer_config
from minigrad.models.memory import require_memory

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "generation_config.json"),
)
_OTHER_DEFAULT = "additional_chat_templates/default.jinja"
_WORKING_BYTES = 200  # what the tokenizers library needs for each byte of a text; it aborts if it cannot have them


class Tokenizer:
    """Read from a folder, or by the model's hub name. The work is done by the tokenizers library."""

    def __init__(self, name: hub.Name) -> None:
        self._folder = folder = hub.folder_with(name, [*FILES, "config.json", _OTHER_DEFAULT])
        self.files = [folder / file for file in FILES if os.path.lexists(folder / file)]
        config = hub.read_json(folder / "config.json", required=False)
        self._settings = hub.read_json(folder / "tokenizer_config.json", required=False)
        generation = hub.read_json(folder / "generation_config.json", required=False)
        kind = self._settings.get("tokenizer_class") or config.get("tokenizer_class")
        self._tokens, self._named = tokenizer_config.build(folder, kind, self._settings)

        given: Any = next((x["eos_token_id"] for x in (generation, config) if x.get("eos_token_id") is not None), [])
        stops = given if isinstance(given, list) else [given]
        if not all(type(x) is int for x in stops):
            wanted = "a token's id or a list of ids"
            raise ValueError(f"cannot load {name}: eos_token_id must be {wanted}, got {given!r:.80}")
        if "eos_token" in self._named:
            stops.append(self._tokens.token_to_id(self._named["eos_token"]))
        self.stop_ids = tuple(dict.fromkeys(stops))
        # What a config.json must say for a copy of `files` to give this tokenizer again.
        self.config_fields = {"eos_token_id": list(self.stop_ids) or None, "tokenizer_class": kind}

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, it adds what the model expects around any text, which for some is a token at the start."""
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at position {error.start}") from None
        if size > 100_000:
            require_memory(f"tokenizing {size:,} bytes of text", size * _WORKING_BYTES)
        if (gap := self._named.get("fill_token")) and gap in text:
            raise ValueError(f"the text holds the fill_token {gap}, and filling in a gap is not supported")
        try:
            return self._tokens.encode(text, add_special_tokens=special).ids
        except Exception as error:  # the library raises this very class
            raise ValueError(f"the tokenizer cannot encode the text: {error}") from None

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with special tokens written out."""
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

        A message has a "role" and a "content".
        """
        hub.optional("jinja2")
        text = chat_template.render(self._template(), [*map(dict, messages)], self._named)
        return self.encode(text, special=False)

    def _template(self) -> str:
        if os.path.lexists(other := self._folder / _OTHER_DEFAULT):  # which transformers would prefer
            raise ValueError(f"{other} is not supported; move it to {self._folder / 'chat_template.jinja'}")
        path = self._folder / "chat_template.jinja"
        found: Any = hub.read_text(path) if path in self.files else self._settings.get("chat_template")
        if isinstance(found, list):
            found = next((x.get("template") for x in found if isinstance(x, dict) and x.get("name") == "default"), None)
        if not (isinstance(found, str) and found):
            raise ValueError("this model has no chat template; give it a text to continue instead")
        return found
