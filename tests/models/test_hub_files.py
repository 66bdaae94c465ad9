"""A model's files as people save them, with mistakes in them, and past their limits."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tiny_llama
from helpers import required

from minigrad import models

TEXT_FILES = ["config.json", "generation_config.json", "model.safetensors.index.json", "tokenizer.json"]
TEXT_FILES += ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
MESSAGES = [{"role": "user", "content": "a"}]


@pytest.fixture
def folder(tmp_path):
    """It has every file that is read, and each of them changes the result."""
    tiny_llama.write(folder := tmp_path / "tiny", shards=2, num_hidden_layers=1)
    tiny_llama.write_tokenizer(folder, required("tokenizers"))
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<unused>"}')
    (folder / "added_tokens.json").write_text('{"<犬>": 260}', encoding="utf-8")
    template = "{{ bos_token }}\n{% for m in messages %}\n{{ m.content + '\n' }}<犬>{% endfor %}{{ eos_token }}\n"
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def read_all(folder):
    model, tokenizer = models.load_llama(folder), models.Tokenizer(folder)
    return model.config, tokenizer.stop_ids, tokenizer.chat(MESSAGES)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_windows_saves_them(folder, encoding):
    config, stops, ids = expected = read_all(folder)
    assert stops == (7, 259) and models.Tokenizer(folder).decode(ids) == "<s>\na\n<犬><unused>" and 260 in ids
    for path in (folder / name for name in TEXT_FILES):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            text = json.dumps(json.loads(text), indent="\t", ensure_ascii=False) + "\n"
        path.write_text(text, encoding=encoding, newline="\r\n")
    assert read_all(folder) == expected
    models.save_llama(models.load_llama(folder), saved := folder / "saved", models.Tokenizer(folder))
    assert read_all(saved) == (config, stops, ids)
    assert all(json.loads(path.read_text(encoding="utf-8")) for path in saved.glob("*.json"))  # as transformers reads


@pytest.mark.parametrize("name", [*TEXT_FILES, "model-00001-of-00002.safetensors"])
def test_a_file_that_cannot_be_read_is_named_with_the_cause(folder, name):
    def refused(words):
        with pytest.raises(ValueError, match=f"{re.escape(name)} .*{words}"):
            read_all(folder)

    (path := folder / name).write_text(POINTER)
    refused("Git LFS pointer")
    if name in TEXT_FILES:
        path.write_bytes('{"é": 1}'.encode("cp1252"))
        refused("not UTF-8")
        os.truncate(path, 100_000_001 if name == "tokenizer.json" else 10_000_001)
        refused("the limit is")
    if path.suffix == ".json":
        for text, words in (
            ("", "empty"),
            ('{\n"a": 1,\n}', "line"),
            ("[]", "JSON object"),
            ("[" * 10**5, "not valid"),
        ):
            path.write_text(text)
            refused(words)
    path.unlink()
    path.symlink_to("../blobs/gone")
    refused("link")


def test_it_stops_at_the_end_token_of_the_tokenizer_and_of_the_config(folder):
    (folder / "generation_config.json").unlink()
    assert models.Tokenizer(folder).stop_ids == (258, 259)


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"}, "tokenizer_class = 'T5Tokenizer'"),
        ("config.json", {"tokenizer_class": ["T5Tokenizer"]}, "tokenizer_class"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own", None]}}, "auto_map"),
        ("tokenizer_config.json", {"fix_mistral_regex": True}, "fix_mistral_regex"),
        ("tokenizer_config.json", {"legacy": "false"}, "legacy must be a bool"),
        ("tokenizer_config.json", {"bos_token": 1}, "bos_token holds 1"),
        ("tokenizer_config.json", {"additional_special_tokens": "<a>"}, "additional_special_tokens must be a list"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"<a>": 3}}, "added_tokens_decoder"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"3": {"lstrip": True}}}, "added_tokens_decoder"),
        ("special_tokens_map.json", {"legacy": True}, "legacy of special_tokens_map.json"),
        ("added_tokens.json", {"<a>": "3"}, "added_tokens.json"),
        ("generation_config.json", {"eos_token_id": "2"}, "eos_token_id"),
    ],
)
def test_a_tokenizer_setting_that_is_not_understood_is_named(folder, name, fields, words):
    (folder / name).write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=re.escape(words)):
        models.Tokenizer(folder)


def capped(code, *arguments):
    """The last line that `code` prints or raises, in a process that may take 1 GiB more than it starts with."""
    start = (
        "import resource, sys, minigrad as mg; from minigrad import models\n"
        "size = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize() + 2**30\n"
        "resource.setrlimit(resource.RLIMIT_AS, (size, size))\n"
    )
    if not os.path.exists("/proc/self/statm"):
        pytest.skip("needs Linux")
    command, alone = [sys.executable, "-c", start + code, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=alone, cwd=Path(__file__).parents[2]
    )
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 3 seconds"),
        ("{{ 9 ** (9 ** 9) > 1 }}", "limit of 3 seconds"),
        ("{{ 'x ' * 50000000 }}", "limit"),
        ("{{ 'x' * 1_100_000 }}", "1,100,000 characters, and the limit"),
        ("{{ 'x'|center(10 ** 10) }}", "limit of 512 MiB"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('no\n' * 10 ** 6) }}", "failed: no no no"),
    ],
)
def test_a_chat_template_is_stopped_at_its_limits(folder, template, words):
    (folder / "chat_template.jinja").write_text(template)
    line = capped(f"models.Tokenizer(sys.argv[1]).chat({MESSAGES})", folder)
    assert line.startswith("ValueError: the model's chat template") and words in line and len(line) < 600


@pytest.mark.slow
def test_a_long_conversation_is_within_the_limits(folder):
    assert len(models.Tokenizer(folder).chat([{"role": "user", "content": "a" * 100}] * 12_000)) == 12_000 * 102 + 3


@pytest.mark.slow
def test_a_text_too_long_to_tokenize_is_refused(folder):
    line = capped("models.Tokenizer(sys.argv[1]).encode('x ' * 50_000_000)", folder)
    assert line.startswith("MemoryError: tokenizing 100,000,000 bytes")


@pytest.mark.slow
def test_a_huge_context_costs_only_what_is_used(tmp_path):
    tiny_llama.write(tmp_path, rope_scaling={"type": "linear", "factor": 2}, max_position_embeddings=3 * 10**7)
    code = "print(len(list(models.generate(models.load_llama(sys.argv[1]), [1], int(sys.argv[2]), eager=True))))"
    assert capped(code, tmp_path, "3") == "3"
    assert capped(code, tmp_path, str(10**9)).startswith("MemoryError: a cache for 60,000,000 tokens needs at least")


@pytest.mark.slow
@pytest.mark.parametrize("node", [{"array": "a"}, {"array": "a", "pairs": True}, {"tensor": "a", "device": "cpu"}])
def test_a_tree_that_names_one_array_5000_times(tmp_path, node):
    metadata = {"format": "minigrad", "version": "1", "tree": json.dumps([node] * 5000)}
    safetensors.numpy.save_file({"a": np.ones((500_000, 2), np.float32)}, tmp_path / "file", metadata)
    assert capped("x = mg.load(sys.argv[1]); print(len(x), len(x[-1]))", tmp_path / "file") == "5000 500000"


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(1, 700 << 20), (700, 1 << 20), (1, 1 << 36)])
def test_a_file_that_does_not_fit_in_memory(tmp_path, count, size):
    header = {
        f"x{i}": {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]} for i in range(count)
    }
    header = json.dumps(header).encode()
    (path := tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + count * size)  # a hole, which takes no room on the disk
    assert re.match("MemoryError: .*(bytes of memory; |too many to map)", capped("mg.load(sys.argv[1])", path))
