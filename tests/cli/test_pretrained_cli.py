"""`minigrad generate` with a pretrained model, its tokenizer, and the fine-tuning example.

The tests of the real model fetch 270 MB from the hub, so they run only with MINIGRAD_TEST_HUB=1.
"""

import json
import os
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_llama
from helpers import NOT_ON_XPU, required

import minigrad as mg
from minigrad import models

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_the_hub = pytest.mark.skipif(not os.environ.get("MINIGRAD_TEST_HUB"), reason="set MINIGRAD_TEST_HUB=1")
GREEDY = ("--temperature", 0, "--max-new-tokens", 12)


@pytest.fixture
def tiny(tmp_path):
    """The folder, its tokenizer, and the formula's greedy continuation of some ids."""
    config, weights = tiny_llama.write(folder := tmp_path / "tiny")
    tiny_llama.write_tokenizer(folder, required("tokenizers"))

    def continued(ids):
        found = []
        while len(found) < 12 and (token := int(tiny_llama.logits(config, weights, ids + found)[-1].argmax())) != 258:
            found.append(token)
        return found

    return SimpleNamespace(folder=folder, tokenizer=models.Tokenizer(folder), continued=continued)


def shown(text):
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


@NOT_ON_XPU
def test_the_prompt_goes_in_as_typed_or_in_the_template(run, tiny, device):
    prompt, tokenizer = " a {{ 1 }} über", tiny.tokenizer
    command = ["generate", "--model", tiny.folder, "--prompt", prompt, "--device", device.type, "--dtype", "float32"]
    assert tokenizer.decode(ids := tokenizer.encode(prompt)) == f"<s>{prompt}"
    assert run(*command, *GREEDY) == shown(prompt + tokenizer.decode(tiny.continued(ids))) + "\n"
    ids = tokenizer.chat([{"role": "user", "content": prompt}])
    assert tokenizer.decode(ids) == f"<s>[user]{prompt}</s>[assistant]"
    assert run(*command, *GREEDY, "--chat", "--eager") == shown(tokenizer.decode(tiny.continued(ids))) + "\n"


def test_options_reach_the_sampler_and_the_model(run, tiny):
    command = ["generate", "--model", tiny.folder, "--prompt", "ab", "--device", "cpu", "--eager", "--seed", 1]
    greedy, hot = run(*command, *GREEDY), [*command, "--max-new-tokens", 12, "--temperature", 5]
    assert run(*hot) == run(*hot) != greedy == run(*hot, "--top-p", 1e-6) == run(*hot, "--top-k", 1)
    with mg.profile() as counted:
        run(*command, *GREEDY, "--quantize", "int4")
    assert "weight_only_linear" in counted.kernels and "matmul" not in counted.kernels
    third = tiny.continued(tiny.tokenizer.encode("ab"))
    (tiny.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [999, third[2]]}))
    assert run(*command, *GREEDY) == shown("ab" + tiny.tokenizer.decode(third[: third.index(third[2])])) + "\n"


def test_streaming_gives_whole_characters(tiny):
    text = "né 犬 🌧️! " * 3
    ids = tiny.tokenizer.encode(text, special=False)
    assert list(tiny.tokenizer.stream(ids, after=ids)) == list(text)
    assert list(tiny.tokenizer.stream(ids[:2])) == ["n", "\ufffd"]


def test_a_sentencepiece_tokenizer_with_byte_fallback(tmp_path):
    """Llama 2's kind. Its decoder drops the first space, and spoils a run of bytes that starts inside a character."""
    library = required("tokenizers")
    words = ["</s>", "▁", "o", "k", *(f"<0x{byte:02X}>" for byte in range(256))]
    made = library.Tokenizer(library.models.BPE({x: i for i, x in enumerate(words)}, [], byte_fallback=True))
    steps, undo = library.normalizers, library.decoders
    made.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    made.decoder = undo.Sequence([undo.Replace("▁", " "), undo.ByteFallback(), undo.Fuse(), undo.Strip(" ", 1, 0)])
    made.add_special_tokens(["</s>"])
    made.save(str(tmp_path / "tokenizer.json"))
    tokenizer, text = models.Tokenizer(tmp_path), "ok 你好世界再见  😀\n😀\n😀 ok"
    ids = tokenizer.encode(text)
    for cut, start in ((0, 0), (3, 2), (13, 6)):
        assert "".join(tokenizer.stream(ids[cut:], after=ids[:cut])) == text[start:]
    assert tokenizer.encode("o</s>k") == [1, 2, 0, 1, 3]
    template = (
        "{%- generation %}{{ messages[0].content }}{% endgeneration -%} </s>{{ 'k'|tojson(sort_keys=true)|first }}"
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert models.Tokenizer(tmp_path).chat([{"role": "user", "content": "o k"}]) == [1, 2, 1, 3, 0, 4 + ord('"')]


def test_mistakes_get_one_line(run, tiny, monkeypatch):
    def error(*options, model=tiny.folder, prompt="a"):
        (line,) = run("generate", "--model", model, "--prompt", prompt, *options, status=1).splitlines()
        return line

    assert "from 1 to 96 tokens, and has 101" in error(prompt="a" * 100)
    assert "not valid Unicode" in error(prompt="\udcff")
    assert "is for pretrained models" in error("--chat", model=Path(__file__).parents[1] / "data/run-v1.safetensors")
    assert "there is no model at tiny/typo" in error(model="tiny/typo")
    (tiny.folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    assert "chat template failed" in error("--chat")
    (tiny.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "from 1 to 96 tokens, and has 0" in error("--chat", prompt="")
    (tiny.folder / "chat_template.jinja").write_text("")
    assert "no chat template" in error("--chat")
    (tiny.folder / "chat_template.jinja").unlink()
    (tiny.folder / "tokenizer_config.json").unlink()
    assert "no chat template" in error("--chat")
    (tiny.folder / "tokenizer.json").write_text("{}")
    assert "cannot read" in error()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install '.[hub]'" in error(model="someone/model")


def test_the_example_learns_a_text_and_saves_a_model_that_loads(run, tiny, monkeypatch, capsys):
    options = ["--model", tiny.folder, "--steps", 60, "--context", 24, "--batch", 8, "--lr", 0.02]
    monkeypatch.setattr(sys, "argv", [*map(str, ["finetune.py", "text.txt", "tuned", *options])])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"), run_name="__main__")
    before, after = map(float, re.findall(r"held-out loss \w+: (\S+)", capsys.readouterr().out))
    assert after < before / 4
    assert models.Tokenizer("tuned").stop_ids == (258,)
    assert run("generate", "--model", "tuned", "--prompt", "the quick br", *GREEDY, "--eager").startswith(
        "the quick brown"
    )


def test_the_example_names_the_option_for_another_encoding(run, tiny, monkeypatch, capsys):
    def error(*options):
        monkeypatch.setattr(sys, "argv", ["finetune.py", "text.txt", "tuned", "--model", str(tiny.folder), *options])
        with pytest.raises(SystemExit):
            runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"), run_name="__main__")
        return capsys.readouterr().err.splitlines()[-1]

    Path("text.txt").write_text("né", encoding="utf-16")
    assert "--encoding" in error() and "the text has 4 tokens" in error("--encoding", "utf-16")
    Path("text.txt").write_text("né", encoding="utf-8-sig")
    assert "the text has 4 tokens" in error()


@needs_the_hub
def test_the_real_model(run):
    prompt, continuation = "The capital of France is", " Paris. Paris is the largest city in France and the capital"
    tokenizer, model = models.Tokenizer(REAL), models.load_llama(REAL)
    ids = tokenizer.encode(prompt)
    assert ids == [504, 3575, 282, 4649, 314]
    theirs, text = required("transformers").AutoTokenizer.from_pretrained(REAL), "In  1999,\n\n2 犬<|im_end|> ate."
    assert tokenizer.encode(text) == theirs.encode(text)
    messages = [{"role": "user", "content": text}]
    assert tokenizer.chat(messages) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with mg.no_grad():
        values, indices = model(mg.tensor([ids]))[0, -1].topk(3)
    assert indices.tolist() == [7042, 260, 3807]
    np.testing.assert_allclose(values.numpy(), [15.9655, 15.3967, 14.2348], rtol=0, atol=1e-3)
    assert tokenizer.decode(models.generate(model, ids, 12, temperature=0)) == continuation
    question = "What is the capital of France?"
    assert "Paris" in run("generate", "--model", REAL, "--prompt", question, *GREEDY, "--chat", "--quantize", "int8")
