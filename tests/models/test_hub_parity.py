"""A folder gives transformers' token ids and logits, over grids of the settings in its files."""

import itertools
import json
import random

import numpy as np
import pytest
import tiny_llama
from helpers import assert_close, required

import minigrad as mg
from minigrad import models

pytestmark = pytest.mark.slow

ABSENT = ...
TEXTS = [
    "",
    "ok go",
    " ok  12\n\n3 go ",
    "<s>ok</s> go<unk>",
    "o <new> k<tool>g <late>ok<x> <y>",
    "犬 é<|endoftext|>ok",
]
MESSAGES = [{"role": "user", "content": "ok <new> go"}, {"role": "assistant", "content": " 12"}]
TEMPLATE = (
    "{{ bos_token }}{% set end = eos_token %}{% for m in messages %}\n"
    "  {% generation %}{% set end = 'k' %}{{ m.content }}{% endgeneration %}{{ end }}{{ m|tojson }}\n"
    "{% endfor %}{{ unk_token }}{{ pad_token }}{{ tool_token }}{{ 'go' if add_generation_prompt }}\n"
)


def token(content, **flags):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, **plain, **flags}


def typed(content, **flags):
    return token(content, **flags) | {"__type": "AddedToken"}


def stored_tokenizer(library, form):
    """A small tokenizer.json of each kind that Llama models come with. <tool> is added after the vocabulary."""
    split, steps, join = library.pre_tokenizers, library.normalizers, library.decoders
    bytewise = form.startswith("bytes")
    space = "Ġ" if bytewise else "▁"
    merges = [("o", "k"), ("g", "o"), (space, "ok"), (space, "go"), ("1", "2"), (space, space)]
    letters = sorted(split.ByteLevel.alphabet()) if bytewise else [*"▁okg12", *(f"<0x{n:02X}>" for n in range(256))]
    words = ["<unk>", "<s>", "</s>", "<x>", *letters, *map("".join, merges)]
    model = library.models.BPE({word: n for n, word in enumerate(words)}, merges, byte_fallback=not bytewise)
    made = library.Tokenizer(model)
    made.decoder = join.Sequence([join.Replace("▁", " "), join.ByteFallback(), join.Fuse(), join.Strip(" ", 1, 0)])
    if bytewise:
        made.pre_tokenizer = split.Sequence([split.Digits(True), split.ByteLevel(add_prefix_space=False)])
        made.decoder = join.ByteLevel()
    elif form == "normalizer":
        made.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    else:
        made.pre_tokenizer = split.Metaspace(prepend_scheme="first", split=False)
    made.add_special_tokens(["<unk>", "<s>", "</s>"])
    made.add_tokens(["<tool>"])
    if form == "bytes, padded":
        made.enable_padding(pad_token="<x>", length=9)
        made.enable_truncation(4)
    else:
        made.post_processor = library.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


USUAL = {str(n): token(text, special=True) for n, text in enumerate(["<unk>", "<s>", "</s>"])}
FORMS = ["normalizer", "metaspace", "bytes", "bytes, padded"]
CLASSES = [ABSENT, "PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast", "GPT2Tokenizer"]
CLASSES += ["CodeLlamaTokenizer", "TokenizersBackend"]
SETTINGS = {
    "legacy": [True, False, None],
    "add_prefix_space": [True, False, None],
    "add_bos_token": [True, False],
    "add_eos_token": [True, False],
    "split_special_tokens": [True, False],
    "clean_up_tokenization_spaces": [True],
    "model_max_length": [3],
    "bos_token": ["<s>", "<x>", None, typed("<s>", normalized=True), "<new>"],
    "eos_token": ["</s>", "<tool>", None, typed("<x>", lstrip=True, rstrip=True)],
    "unk_token": ["<unk>", typed("<unk>")],
    "pad_token": ["</s>", "<y>", None],
    "tool_token": ["<late>", typed("<tool>")],
    "additional_special_tokens": [[], ["<x>", "<new>"], [typed("<y>", lstrip=True)], None],
    "extra_special_tokens": [{}, [], ["<late>", "<tool>"], {"tool_token": "<y>"}],
    "added_tokens_decoder": [
        {},
        USUAL,
        USUAL | {"3": token("<x>", special=False, normalized=True)},
        USUAL | {"2": token("</s>", special=True, rstrip=True, normalized=True)},
        USUAL | {"1000": token("<late>", special=True), "999": token("<new>", special=False, lstrip=True)},
    ],
}
OLDER_FILES = {
    "special_tokens_map.json": [
        {"bos_token": "<x>", "eos_token": token("<tool>", rstrip=True)},
        {"eos_token": token("</s>", lstrip=True), "pad_token": token("<new>", normalized=True)},
        {"additional_special_tokens": ["<y>", "<x>"], "tool_token": "<new>"},
    ],
    "added_tokens.json": [{"<late>": 999, "<new>": 998}, {"<y>": 999, "<x>": 3}],
}


def present(fields):
    return {name: value for name, value in fields.items() if value is not ABSENT}


def compare_tokenizers(folder, form, settings, files=()):
    transformers = required("transformers")
    folder.mkdir()
    stored_tokenizer(required("tokenizers"), form).save(str(folder / "tokenizer.json"))
    settings = present(settings) | {"chat_template": TEMPLATE}
    if settings.get("tokenizer_class") == "GPT2Tokenizer" and settings.get("add_prefix_space") is None:
        settings.pop("add_prefix_space", None)  # transformers fails on a null there
    files = {"config.json": {"model_type": "llama"}, "tokenizer_config.json": settings} | dict(files)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.save_pretrained(folder / "again")
    for path in (folder, folder / "again"):
        theirs, ours = transformers.AutoTokenizer.from_pretrained(path), models.Tokenizer(path)
        for text, special in itertools.product(TEXTS, (True, False)):
            ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, special=special) == ids, (path, text, form, files)
            assert ours.decode(ids) == theirs.decode(ids), (path, text, form, files)
        assert theirs.eos_token_id is None or theirs.eos_token_id in ours.stop_ids
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    assert models.Tokenizer(folder).chat(MESSAGES) == expected, (form, files)


def test_a_template_that_transformers_would_prefer_is_not_passed_over(tmp_path):
    compare_tokenizers(folder := tmp_path / "model", "bytes", {})
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/default.jinja").write_text("other")
    with pytest.raises(ValueError, match=r"default\.jinja is not supported"):
        models.Tokenizer(folder).chat(MESSAGES)


@pytest.mark.parametrize("name", SETTINGS)
def test_each_tokenizer_setting_alone(tmp_path, name):
    kinds = [("normalizer", "LlamaTokenizer"), ("bytes", "GPT2Tokenizer"), ("normalizer", "PreTrainedTokenizerFast")]
    for n, ((form, kind), value) in enumerate(itertools.product(kinds, SETTINGS[name])):
        compare_tokenizers(tmp_path / str(n), form, {"tokenizer_class": kind, name: value})


@pytest.mark.parametrize("kind", CLASSES, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_tokenizer_settings_together(tmp_path, form, kind, count=5):
    """The first folder has no settings. The others draw theirs, and the older files too."""
    if tuple(map(int, required("transformers").__version__.split(".")[:2])) < (5, 27):
        pytest.skip("earlier versions of transformers read some of these settings in other ways")
    compare_tokenizers(tmp_path / "bare", form, {"tokenizer_class": kind})
    draw = random.Random(f"{form} {kind}")
    for n in range(count):
        settings, files = (
            {name: draw.choice(values) for name, values in grid.items() if draw.random() < 0.45}
            for grid in (SETTINGS, OLDER_FILES)
        )
        compare_tokenizers(tmp_path / str(n), form, settings | {"tokenizer_class": kind}, files)


def test_the_class_may_be_named_in_config_json_and_is_saved(tmp_path):
    config = tiny_llama.CONFIG | {"tokenizer_class": "LlamaTokenizer"}
    compare_tokenizers(folder := tmp_path / "a", "normalizer", {}, {"config.json": config})
    tiny_llama.write(folder, **config)
    models.save_llama(models.load_llama(folder), tmp_path / "b", tokenizer := models.Tokenizer(folder))
    saved = required("transformers").AutoTokenizer.from_pretrained(tmp_path / "b"), models.Tokenizer(tmp_path / "b")
    assert [x.encode("o</s>k") for x in saved] == [tokenizer.encode("o</s>k")] * 2


IDS = np.random.default_rng(1).integers(0, 260, 120).tolist()  # more than max_position_embeddings
LINEAR = {"rope_type": "linear", "factor": 2.5}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 48}
ROPE = {
    "rope_theta": [ABSENT, 500],
    "rope_scaling": [ABSENT, None, {}, {"type": "linear", "factor": 4}, LLAMA3, LINEAR | {"rope_theta": 70}],
    "rope_parameters": [ABSENT, None, {"rope_type": "default", "rope_theta": 500}, LINEAR, LLAMA3 | {"rope_theta": 90}],
}
SHAPES = [{"num_key_value_heads": 1}, {"num_key_value_heads": 4, "head_dim": 6}, {"attention_bias": True}]
SHAPES += [{"mlp_bias": True, "tie_word_embeddings": False}, {"shards": 4}]
OTHERS = [{"rms_norm_eps": ABSENT}, {"max_position_embeddings": ABSENT}, {"hidden_act": "swish"}, {"is_causal": True}]
OTHERS += [{"hidden_act": ABSENT}, {"pretraining_tp": 2}, {"attention_dropout": 0.5}, {"pad_token_id": IDS[3]}]
OTHERS += [{"sliding_window": None}, {"rope_interleaved": False}, {"partial_rotary_factor": 1.0}, {"head_dim": None}]
OTHERS += [{"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, {"_attn_implementation": "eager"}]


def their_logits(folder):
    torch, transformers = required("torch"), required("transformers")
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([IDS])).logits[0].numpy()


@mg.no_grad
def compare_logits(folder, config):
    (folder / "config.json").write_text(json.dumps(present(config)))
    assert_close(models.load_llama(folder)(mg.tensor([IDS]))[0], their_logits(folder), 5e-4, str(config))


def test_every_spelling_of_rope(tmp_path):
    config, refused = tiny_llama.write(tmp_path)[0], []
    for values in itertools.product(*ROPE.values()):
        try:
            compare_logits(tmp_path, config | dict(zip(ROPE, values, strict=True)))
        except ValueError as error:
            assert "rope_scaling hides the rope_theta in rope_parameters" in str(error)
            refused.append(values)
    assert len(refused) == 10 and all(scaling and "rope_theta" in newer for _, scaling, newer in refused)


def test_other_fields_of_config_json(tmp_path):
    for n, changes in enumerate(SHAPES):
        config, _ = tiny_llama.write(tmp_path / str(n), **changes)
        compare_logits(tmp_path / str(n), config)
    config, _ = tiny_llama.write(tmp_path)
    for changes in OTHERS:
        compare_logits(tmp_path, config | changes)


def test_linear_scaling_decodes_past_max_position_embeddings(tmp_path):
    tiny_llama.write(tmp_path, rope_scaling=LINEAR)
    expected, model = their_logits(tmp_path), models.load_llama(tmp_path)
    decoder = models.Decoder(model, 120)
    for count in range(94, 121):
        assert_close(mg.tensor(decoder.logits(IDS[:count])), expected[count - 1], 5e-4)
    assert decoder.step.compilations == 1 and decoder.step._jit.history.counts["re-ran"] == 1
    assert len(list(models.generate(model, IDS * 2, 9, eager=True))) == 1  # 96 x 2.5 positions
