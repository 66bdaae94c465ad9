"""Text as people have it, and the tokenizers of `minigrad train`."""

import codecs
import json
import os
import random
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import TEXT, TINY, metrics, required

import minigrad as mg
from minigrad.training import source, text, tokens
from minigrad.training.corpus import VALIDATION_TOKENS, Corpus
from minigrad.training.folder import RUN_FILES

CLEAN = "Déjà vu, naïve café.\n吾輩は猫である。\n\n👩‍👩‍👧 🎉 ok\n" * 9
WESTERN = "“Déjà vu” – 5 €, naïve café and so on.\n" * 9


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK", 7)  # so that chunks end inside characters, and between \r and \n

    def read(content, encoding=None, name="file"):
        (path := tmp_path / name).write_bytes(content)
        return text.read([path], encoding).content.decode()

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, line_end):
    given = CLEAN.replace("\n", line_end)
    assert read(given.encode()) == CLEAN
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        marked = ("\ufeff" + given).encode(encoding)
        assert read(marked) == read(marked, "cp1251") == read(given.encode(encoding), encoding) == CLEAN


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (WESTERN, "cp1252"),
        ("Zażółć gęślą jaźń, and more words.\n", "iso8859-2"),
        ("Příliš žluťoučký kůň, and more words.\n", "cp1250"),
        ("The Russian for frost is мороз.\n", "koi8-r"),
        ("The Chinese for a cat is 猫咪.\n", "gbk"),
    ],
    ids=lambda value: value if value.isascii() else "",
)
def test_no_encoding_is_guessed(read, words, encoding):
    content = f"Title\r\n\r\n{words}".encode(encoding)
    with pytest.raises(
        ValueError, match=r"^\S*file is not valid UTF-8 in line 3; give its encoding with --encoding.*$"
    ):
        read(content)
    assert read(content, encoding) == f"Title\n\n{words}"


@pytest.mark.parametrize(
    ("content", "encoding", "words"),
    [
        (CLEAN.encode() + b"\xff!", None, "not valid UTF-8 in line 37"),
        (CLEAN.encode() + b"\xe7\x8c", None, "not valid UTF-8 in line 37"),
        (WESTERN.encode("cp1252"), "utf-8", "not valid utf-8 in line 1"),
        (codecs.BOM_UTF8 + WESTERN.encode("cp1252"), "cp1252", "byte-order mark names that encoding"),
        (WESTERN.encode("utf-16-le"), None, "--encoding utf-16-le"),
        (WESTERN.encode("utf-16-be"), None, "--encoding .* utf-16-be"),
        (WESTERN.encode("utf-16-le"), "utf-16", "not valid utf-16"),
        (codecs.BOM_UTF16_LE + b"a\0b", None, "not valid utf-16"),
        (b"a" * 99 + b"\0", None, "is binary"),
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n", None, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read(read, content, encoding, words):
    with pytest.raises(ValueError, match=words):
        read(content, encoding)


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.ndjson", "a.json"])
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n")])
def test_json_lines_give_their_texts(read, name, encoding, line_end):
    texts = ["Привет 🎉", "two\r\nlines\n", "", 'a "quote"\u2028\\n']
    for escaped in (True, False):
        content = line_end.join(json.dumps({"id": 1, "text": each}, ensure_ascii=escaped) for each in texts)
        assert read(content.encode(encoding), name=name) == 'Привет 🎉\ntwo\nlines\na "quote"\u2028\\n'
    array = json.dumps([{"text": each} for each in texts[:2]], indent=2).replace("\n", line_end)
    assert read(array.encode(encoding), name=name) == "Привет 🎉\ntwo\nlines\n"
    assert read(b'\n{"text": "a"}\n\xef\xbb\xbf{"text": "b"}', name=name) == "a\nb"
    assert read(b'{"text": "a"}\n', name="a.txt") == '{"text": "a"}\n'
    assert read(b'{"name": "a"}\n', name="a.json") == '{"name": "a"}\n'


@pytest.mark.parametrize(
    "content", ['[{"text": "a"}, {"text": null}]', '[{"text": "a"},]', '{"data": [{"text": "a"}]}', '{}\n{"text": "a"}']
)
def test_json_with_texts_in_another_form_is_not_read_as_it_is(read, content):
    with pytest.raises(ValueError, match="not a list of records"):
        read(content.encode(), name="a.json")


@pytest.mark.parametrize(
    "line",
    ['{"text": "cut', '{"body": "b"}', '{"text": null}', '{"text": ["b"]}', '"b"', r'{"text": "\ud83d"}', "[" * 9999],
    ids=range(7),
)
def test_a_bad_record_is_named(read, line):
    with pytest.raises(ValueError, match=r"line 3 of .*a\.jsonl is not a JSON object"):
        read(f'{{"text": "a"}}\n\n{line}\n{{"text": "c"}}'.encode(), name="a.jsonl")
    with pytest.raises(ValueError, match=r'a\.jsonl is JSON Lines with no "text"'):
        read(line.encode(), name="a.jsonl")


def test_all_in_a_folder_is_read_or_named(run, recwarn):
    run("train", "--data", "text.txt", *TINY, "--steps", 1, "--device", "cpu", "--eager", "--out", "data/run")
    read = {
        "data/a/z.md": "one\r\n".encode("utf-16"),
        "data/b.txt": b"two",
        "elsewhere/x.txt": b"three",
        "data/metrics.jsonl": b'{"text": "four"}',
        "data/run/notes.txt": b"five",
    }
    skipped = {"c.png": b"\x89PNG\0", "c2.png": b"\0", "d": b"", ".git/config": b"x", "e/metrics.jsonl": b'{"loss": 1}'}
    for name, content in (read | {f"data/{name}": content for name, content in skipped.items()}).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content)
    for name, target in {"linked": "../elsewhere", "broken": "absent", "loop": ".", "up": "..", "self": "self"}.items():
        Path("data", name).symlink_to(target)
    os.mkfifo("data/pipe")
    assert source.read([Path("data"), Path("data/b.txt")], None).content == b"one\ntwo\nthree\nfour\nfive\ntwo"
    named = {name for notice in recwarn for name in re.findall(r"data/([^\s,:]+)", str(notice.message))}
    assert named == {
        *("c.png", "c2.png", "d", ".git", "e/metrics.jsonl", "broken", "loop", "up", "self", "pipe"),
        *(f"run/{name}" for name in RUN_FILES),
    }
    with pytest.raises(ValueError, match="holds no text file"):
        source.read([Path("data/e")], None)
    Path("data/f.txt").write_bytes(WESTERN.encode("cp1252"))
    with pytest.raises(ValueError, match=r"f\.txt is not valid UTF-8"):
        source.read([Path("data")], None)


@pytest.mark.parametrize("kind", tokens.KINDS)
def test_tokens_give_the_text_back(kind, monkeypatch):
    if kind == "bpe":
        required("tokenizers")
    monkeypatch.setattr(text, "CHUNK", 50)
    choose = random.Random(0).choices
    words = CLEAN + "".join(
        choose([" " * 19, "\n", "\t", "ab" * 20, "é", " ", *map(chr, range(0x4E00, 0x4F40))], k=900)
    )
    tokenizer = tokens.restore(tokens.learn(kind, words.encode(), 400).state())
    ids = tokenizer.encode(words.encode())
    assert "".join(tokenizer.decode(ids)) == words
    assert (ids.itemsize, len(tokenizer.pieces)) == {"char": (2, len(set(words))), "byte": (1, 256), "bpe": (2, 400)}[
        kind
    ]
    if kind == "bpe":
        assert ids.tolist() == required("tokenizers").Tokenizer.from_str(tokenizer.definition).encode(words).ids


def test_a_file_as_found_trains_like_the_clean_one(run):
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    for name in ("text", "windows"):
        run("train", "--data", f"{name}.txt", *TINY, "--steps", 3, "--device", "cpu", "--out", name)
    assert metrics("text") == metrics("windows")


@pytest.mark.slow
@pytest.mark.parametrize("options", [["byte"], ["bpe", "--vocabulary", 270]], ids=["byte", "bpe"])
def test_bytes_and_pairs_take_any_prompt(run, options):
    required("tokenizers")
    train = "train", "--data", "text.txt", *TINY, "--device", "cpu", "--out", "out"
    run(*train, "--steps", 150, "--tokenizer", *options)
    generate = "generate", "--model", "out", "--device", "cpu", "--temperature", 0, "--max-new-tokens", 12, "--prompt"
    start = "🎉" + TEXT[: TEXT.index(" 犬")]
    assert run(*generate, start).startswith(start.replace("\x1b", "\\x1b") + " 犬.\nthe")
    assert f"nats a {'byte' if options == ['byte'] else 'token'}" in Path("out/loss.svg").read_text()


def test_bpe_without_its_library(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "tokenizers is not installed" in run("train", "--data", "text.txt", "--tokenizer", "bpe", status=1)


@pytest.mark.parametrize("kind", ["char", "byte"])
def test_memory_is_a_small_multiple_of_the_file(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHUNK", 1 << 16)
    size = (path := tmp_path / "file").write_bytes(b"plain words " * 600_000 + "🎉".encode())
    tracemalloc.start()
    content = text.read([path]).content
    corpus = Corpus(tokens.learn(kind, content).encode(content), 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3.2 * size
    assert (len(corpus.validation), corpus.train.dtype) == (VALIDATION_TOKENS, np.uint8)


def test_a_prompt_is_ids():
    with pytest.raises(TypeError, match="token ids"):
        mg.models.generate(None, "text", 1)
    sizes = mg.models.TransformerConfig(vocabulary=256, layers=1, width=8, heads=2, hidden=8, context=4)
    model = mg.models.Transformer(sizes)
    found = [[*mg.models.generate(model, prompt, 3, seed=0, eager=True)] for prompt in (b"ab", [97, 98])]
    assert found[0] == found[1]
