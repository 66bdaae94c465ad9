"""Tokenizers that are made from the training text: characters, bytes, or byte-pair encoding (BPE)."""

import codecs
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minigrad.models.hub import optional
from minigrad.training.text import decoded

KINDS = ("char", "byte", "bpe")
BPE_VOCABULARY = 4096
# BPE learns from a sample, in pieces spread over the text. The library needs up to 150 times the sample's size.
SAMPLED_A_TOKEN, SAMPLED_BYTES, SAMPLED_PIECES = 512, (1 << 21, 1 << 24), 256
CACHED_WORDS = 1 << 19
# No token crosses a word's end. Python's re and the library's engine read this pattern alike.
WORD = re.compile(r"[ \n]{0,16}[^ \n]{1,32}|[ \n]{1,32}")
Content = bytes | bytearray


class Tokenizer:
    """One token for each byte. `pieces` has the UTF-8 bytes of each token."""

    kind, unit = "byte", "byte"
    pieces: Sequence[bytes] = [bytes([value]) for value in range(256)]
    stored: tuple[str, ...] = ("kind",)  # the attributes that `restore` needs

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(len(self.pieces) - 1)

    def encode(self, content: Content) -> np.ndarray:
        return np.frombuffer(content, np.uint8)

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """A character comes when its last byte does. Bytes that make none come as U+FFFD."""
        return codecs.iterdecode((self.pieces[token] for token in tokens), "utf-8", "replace")

    def state(self) -> dict[str, str]:
        return {name: getattr(self, name) for name in self.stored}


class Characters(Tokenizer):
    kind, unit, stored = "char", "character", ("kind", "alphabet")

    def __init__(self, alphabet: str) -> None:
        self.alphabet, self.pieces = alphabet, [character.encode() for character in alphabet]

    def encode(self, content: Content) -> np.ndarray:
        table, tokens = np.full(sys.maxunicode + 1, -1, np.int32), bytearray()
        table[_code_points(self.alphabet)] = range(len(self.alphabet))
        for chunk in decoded(content):
            if ((found := table.take(_code_points(chunk))) < 0).any():
                unknown = "".join(sorted(set(chunk) - set(self.alphabet)))
                advice = "one trained with --tokenizer byte or bpe takes any text"
                raise ValueError(f"the model has never seen the characters {unknown[:40]!r}; {advice}")
            tokens += found.astype(self.dtype).tobytes()
        return np.frombuffer(tokens, self.dtype)


class BytePairs(Tokenizer):
    """Its first 256 tokens are the bytes, so it takes any text."""

    kind, unit, stored = "bpe", "token", ("kind", "definition")

    def __init__(self, definition: str) -> None:
        library = optional("tokenizers")
        try:
            self._library = _around(library.Tokenizer.from_str(definition).model)
        except Exception as error:  # the library has no class of its own
            raise ValueError(f"its tokenizer is damaged ({error})") from None
        # The library writes a visible byte as its Latin-1 character, and the others in order from U+0100 on.
        visible = sorted(c for c in map(ord, library.pre_tokenizers.ByteLevel.alphabet()) if c < 256)
        hidden = dict(enumerate(sorted(set(range(256)).difference(visible)), 256))
        names = map(self._library.id_to_token, range(self._library.get_vocab_size()))
        self.definition, self.pieces = definition, [name.translate(hidden).encode("latin-1") for name in names]

    def encode(self, content: Content) -> np.ndarray:
        """The library's record of a token is large and slow to make, so it sees each word only once."""
        known: dict[str, bytes] = {}
        tokens, dtype = bytearray(), self.dtype
        for words in _words(content):
            if len(known) > CACHED_WORDS:
                known.clear()
            new = [*set(words).difference(known)]
            for word, found in zip(new, self._library.encode_batch_fast(new), strict=True):
                known[word] = np.array(found.ids, dtype).tobytes()
            tokens += b"".join(map(known.__getitem__, words))
        return np.frombuffer(tokens, dtype)


def learn(kind: str, content: Content, vocabulary: int | None = None) -> Tokenizer:
    if kind == "bpe":
        return BytePairs(_learn_pairs(content, vocabulary or BPE_VOCABULARY))
    if kind == "byte":
        return Tokenizer()
    seen = np.zeros(sys.maxunicode + 1, bool)
    for chunk in decoded(content):
        seen[_code_points(chunk)] = True
    return Characters("".join(map(chr, np.flatnonzero(seen))))


def restore(state: Any) -> Tokenizer:
    match state:
        case {"kind": "byte"}:
            return Tokenizer()
        case {"kind": "char", "alphabet": str(alphabet)}:
            return Characters(alphabet)
        case {"kind": "bpe", "definition": str(definition)}:
            return BytePairs(definition)
    raise ValueError("its tokenizer is damaged")


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def _words(content: Content) -> Iterator[list[str]]:
    """A chunk's last word may go on in the next."""
    last: list[str] = []
    for chunk in decoded(content):
        words = WORD.findall("".join([*last, chunk]))
        yield words[:-1]
        last = words[-1:]
    yield last


def _around(model: Any) -> Any:
    """The library's tokenizer for a model. The other steps are always these, so a file cannot ask for slower ones."""
    library = optional("tokenizers")
    steps, tokenizer = library.pre_tokenizers, library.Tokenizer(model)
    split = steps.Split(library.Regex(WORD.pattern), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = library.decoders.ByteLevel()
    return tokenizer


def _learn_pairs(content: Content, vocabulary: int) -> str:
    library = optional("tokenizers")
    tokenizer = _around(library.models.BPE())
    sampled = min(max(vocabulary * SAMPLED_A_TOKEN, SAMPLED_BYTES[0]), SAMPLED_BYTES[1])
    size = sampled // SAMPLED_PIECES
    starts = range(0, len(content), max(size, len(content) // SAMPLED_PIECES))
    trainer = library.trainers.BpeTrainer(
        vocab_size=min(vocabulary, 256 + min(len(content), sampled)),  # it reserves room for as many
        min_frequency=2,
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((content[at : at + size].decode(errors="ignore") for at in starts), trainer)
    return tokenizer.to_str()
