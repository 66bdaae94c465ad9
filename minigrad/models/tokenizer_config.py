"""The tokenizer that transformers 5 makes of a folder. That is often not the one in tokenizer.json.

For the classes in `_DEFAULT_TOKENS`, only the vocabulary, the merges and what goes around a text come from that file.
The class decides the rest. For every class, the other files can then add tokens, and say which are special.
"""

import json
from pathlib import Path
from typing import Any

from minigrad.models import hub

Fields = dict[str, Any]  # of a JSON file
Token = dict[str, Any]  # its "content", and some of _FLAGS
_AS_STORED = ("PreTrainedTokenizer", "TokenizersBackend", "BloomTokenizer")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_DEFAULT_TOKENS: dict[str, dict[str, Any]] = {
    "LlamaTokenizer": _LLAMA_TOKENS,
    "CodeLlamaTokenizer": _LLAMA_TOKENS
    | {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
    | {"fill_token": "<FILL_ME>"},
    "GPT2Tokenizer": dict.fromkeys(_LLAMA_TOKENS, "<|endoftext|>") | {"pad_token": None},
}
# In the order in which they get new ids, if the vocabulary lacks them.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_EXTRA, _ADDITIONAL = "extra_special_tokens", "additional_special_tokens"  # the newer name of a list, and the older
_TYPES: dict[str, tuple[type, ...]] = dict.fromkeys(("legacy", "add_prefix_space", "split_special_tokens"), (bool,))
_TYPES |= {_EXTRA: (list, dict), _ADDITIONAL: (list,), "model_specific_special_tokens": (dict,)}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# transformers acts on these too. Fields that it does not know leave its ids alone, and so they do here.
_UNSUPPORTED = (
    *("auto_map", "fast_tokenizer_files", "fix_mistral_regex", "sanitize_control_tokens", "init_inputs"),
    *("gguf_file", "post_processor", "tokenizer_padding"),
)


def build(folder: Path, kind: Any, settings: Fields) -> tuple[Any, dict[str, str]]:
    """The library's tokenizer, and its special tokens by name. `settings` are those of tokenizer_config.json."""
    library = hub.optional("tokenizers")
    stored = hub.read_json(folder / "tokenizer.json", limit=hub.MAX_TOKENIZER_BYTES)
    # Older versions of transformers kept the added tokens in these two files. The newer field replaces them.
    older, numbered = (
        {} if "added_tokens_decoder" in settings else hub.read_json(folder / file, required=False)
        for file in ("special_tokens_map.json", "added_tokens.json")
    )
    try:
        _check(settings, older, numbered)
        kind = _class_of(kind, stored)
        tokenizer = _read(library, stored, kind, settings)
        defaults = {"pad_token": (tokenizer.padding or {}).get("pad_token")} | _DEFAULT_TOKENS.get(kind, {})
        named, unnamed = _special_tokens(defaults, settings, older)
        _add(library, tokenizer, _numbered_tokens(stored, settings, older, numbered), named, unnamed)
    except ValueError as error:
        raise ValueError(f"cannot load the tokenizer in {folder}: {error}") from None
    names = {name: token["content"] for name, token in named.items()}
    if kind == "CodeLlamaTokenizer":  # it always starts a text with its start token, and adds nothing else
        start = [(names["bos_token"], tokenizer.token_to_id(names["bos_token"]))] if "bos_token" in names else []
        pieces = [*(text for text, _ in start), "$A"]
        tokenizer.post_processor = library.processors.TemplateProcessing(pieces, special_tokens=start)
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer, names


def _check(settings: Fields, older: Fields, numbered: Fields) -> None:
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise ValueError(f"the field {name} = {settings[name]!r:.80} is not supported")
    for name, given in (*settings.items(), *older.items()):
        if name in _TYPES and not (given is None or isinstance(given, _TYPES[name])):
            raise ValueError(f"{name} must be a {_TYPES[name][0].__name__}, got {given!r:.80}")
    decoder = settings.get("added_tokens_decoder", {})
    if not (isinstance(decoder, dict) and all(map(str.isdecimal, decoder))):
        raise ValueError("added_tokens_decoder must map ids to tokens")
    for name in older:
        if not (name == _ADDITIONAL or name.endswith("_token")):
            raise ValueError(f"the field {name} of special_tokens_map.json is not supported")
    if not all(type(number) is int for number in numbered.values()):
        raise ValueError("added_tokens.json must map tokens to ids")


def _class_of(given: Any, stored: Fields) -> str:
    kind = str(given or _AS_STORED[0]).removesuffix("Fast")
    if kind not in (*_AS_STORED, *_DEFAULT_TOKENS):
        advice = "set it to 'PreTrainedTokenizerFast' to use tokenizer.json as it stands"
        raise ValueError(f"tokenizer_class = {given!r:.80} is not supported; {advice}")
    steps = [stored.get(part) for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder")]
    # Many a folder with Llama 3's kind of tokenizer names the class of Llama 2's.
    return _AS_STORED[0] if kind == "LlamaTokenizer" and '"ByteLevel"' in json.dumps(steps) else kind


def _read(library: Any, stored: Fields, kind: str, settings: Fields) -> Any:
    """tokenizer.json, with the steps that its class puts in place of the file's."""
    if kind in _DEFAULT_TOKENS:
        if not (isinstance(model := stored.get("model"), dict) and "merges" in model):
            raise ValueError(f"tokenizer_class is {kind}, but tokenizer.json holds no BPE model")
        model = {"type": "BPE", "vocab": model.get("vocab"), "merges": model["merges"]}
        model["byte_fallback"] = model["fuse_unk"] = kind != "GPT2Tokenizer"
        if kind == "CodeLlamaTokenizer":
            model["unk_token"] = _token("unk_token", settings.get("unk_token") or "<unk>")["content"]
        stored = stored | {"model": model, "normalizer": None, "added_tokens": []}
    try:
        tokenizer = library.Tokenizer.from_str(json.dumps(stored))
    except Exception as error:  # the library raises this very class; its line and column are not the file's
        raise ValueError(f"cannot read tokenizer.json: {str(error).partition(' at line ')[0]:.200}") from None
    split, join, space = library.pre_tokenizers, library.decoders, settings.get("add_prefix_space")
    if kind == "GPT2Tokenizer":
        tokenizer.pre_tokenizer, tokenizer.decoder = split.ByteLevel(add_prefix_space=bool(space)), join.ByteLevel()
    elif kind in _DEFAULT_TOKENS:
        # A text starts with a space. With `legacy`, so does each piece of it that follows a special token.
        scheme = "always" if settings.get("legacy") and kind == "LlamaTokenizer" else "first"
        tokenizer.pre_tokenizer = split.Metaspace(prepend_scheme="never" if space is False else scheme, split=False)
        strip = [] if space is False and kind == "LlamaTokenizer" else [join.Strip(" ", 1, 0)]
        tokenizer.decoder = join.Sequence([join.Replace("▁", " "), join.ByteFallback(), join.Fuse(), *strip])
    return tokenizer


def _token(field: str, given: Any) -> Token:
    """A file may also give a token as its plain text."""
    if isinstance(given, str):
        return {"content": given, "special": True}
    if isinstance(given, dict) and isinstance(given.get("content"), str):
        flags = {flag: given[flag] for flag in _FLAGS if flag in given}
        if all(type(value) is bool for value in flags.values()):
            return {"content": given["content"], **flags}
    raise ValueError(f"{field} holds {given!r:.80}, which is not a token")


def _special_tokens(defaults: Fields, settings: Fields, older: Fields) -> tuple[dict[str, Token], list[Token]]:
    """Those that have a name, such as bos_token, and those that are only listed."""
    named = dict.fromkeys(_ROLES) | defaults
    for name, given in settings.items():
        if name in _ROLES or (name.endswith("_token") and isinstance(given, dict)):
            named[name] = given
    for name, given in older.items():
        if name != _ADDITIONAL:
            named[name] = given | {"special": True} if isinstance(given, dict) else given
    for name, given in settings.items():  # a name that the model made up is not overridden, if it is plain text
        if name not in _ROLES and name.endswith("_token") and isinstance(given, str):
            named[name] = given
    named |= settings.get("model_specific_special_tokens") or {}
    if isinstance(extra := _extra(settings), dict):  # more names
        named, extra = named | extra, (settings | older).get(_ADDITIONAL)
    unnamed = [_token(f"{_EXTRA} or {_ADDITIONAL}", given) for given in extra or ()]
    return {name: _token(name, given) for name, given in named.items() if given not in (None, "")}, unnamed


def _extra(settings: Fields) -> Any:
    newer = settings.get(_EXTRA, {})
    return newer or settings.get(_ADDITIONAL, newer)


def _numbered_tokens(stored: Fields, settings: Fields, older: Fields, numbered: dict[str, int]) -> list[Token]:
    """The added tokens for which the folder gives ids, in that order."""
    if "added_tokens_decoder" in settings:
        found = {int(n): _token("added_tokens_decoder", x) for n, x in settings["added_tokens_decoder"].items()}
    else:
        # One of added_tokens.json is special if the settings give its plain text, or special_tokens_map.json names it.
        mapped = {role: _token(role, x)["content"] for role, x in older.items() if role in _ROLES and x}
        extra = _extra(settings)
        given = [*map((settings | older | mapped).get, _ROLES), *(extra if isinstance(extra, list) else ())]
        plain = numbered.keys() - {x for x in given if isinstance(x, str)}
        found = {n: {"content": x, "special": x not in plain, "normalized": x in plain} for x, n in numbered.items()}
        listed = stored.get("added_tokens", [])
        if not (isinstance(listed, list) and all(isinstance(x, dict) and type(x.get("id")) is int for x in listed)):
            raise ValueError("added_tokens in tokenizer.json must list tokens with their ids")
        found |= {x["id"]: _token("added_tokens", x) for x in listed}
    return [found[n] for n in sorted(found)]


def _add(library: Any, tokenizer: Any, numbered: list[Token], named: dict[str, Token], unnamed: list[Token]) -> None:
    """A token that is in the vocabulary keeps its id there. Any other gets the next id that is free."""
    known = {x.content for x in tokenizer.get_added_tokens_decoder().values()} | {x["content"] for x in numbered}
    others = {repr(x): x for x in (*named.values(), *unnamed) if x["content"] not in known}  # each of them once
    special = {x["content"]: {"special": True} for x in named.values()}
    tokens = [x | special.get(x["content"], {}) for x in (*numbered, *others.values())]
    tokenizer.add_tokens([library.AddedToken(**x) for x in tokens])
