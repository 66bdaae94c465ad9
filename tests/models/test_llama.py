"""Llama models in the hub's format: loading, the cache, decoding, quantizing and saving."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy
import tiny_llama
from formulas import quantized, softmax
from helpers import EVERY_DEVICE, NOT_ON_XPU, assert_close, required

import minigrad as mg
from minigrad import models
from minigrad.core.dispatch import apply
from minigrad.models.generation import TokenSampler

IDS = np.random.default_rng(1).integers(0, 260, 80).tolist()
UNTIED = {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "head_dim": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 48}


@pytest.mark.parametrize("changes", [{}, UNTIED | {"shards": 3}], ids=["tied", "untied-sharded"])
def test_logits(device, tmp_path, changes):
    config, weights = tiny_llama.write(tmp_path, **changes)
    model = models.load_llama(tmp_path)
    assert sum(p.numel() for p in model.parameters()) == sum(x.size for x in weights.values())
    with mg.no_grad(), mg.strict():
        assert_close(model(mg.tensor([IDS[:9]]))[0], tiny_llama.logits(config, weights, IDS[:9]), 1e-4)


@NOT_ON_XPU
@pytest.mark.parametrize(("quantize", "bits", "group_size"), [(None, 0, 0), ("int8", 8, None), ("int4", 4, 32)])
def test_one_compiled_step_serves_every_position_and_updates_in_place(device, tmp_path, quantize, bits, group_size):
    config, weights = tiny_llama.write(tmp_path, max_position_embeddings=4096)
    for name, w in weights.items():
        if quantize and w.ndim == 2:
            weights[name] = quantized(w.astype(np.float32), *((8, None) if "embed" in name else (bits, group_size)))
    expected = tiny_llama.logits(config, weights, IDS)
    decoder = models.Decoder(models.load_llama(tmp_path, quantize=quantize), 4096)
    for count in (*range(5, 80), 3, 4):  # and then a new text
        assert_close(mg.tensor(decoder.logits(IDS[:count])), expected[count - 1], 2e-4, f"{count} tokens")
    assert decoder.step.compilations == 1 and decoder.step._jit.history.counts["re-ran"] == 1
    cached = [x for layer in decoder.cache.layers for x in layer]
    addresses = [device.backend().address(x._cell.value.data) for x in cached]
    with mg.profile() as counted:
        decoder.logits(IDS[:5])
    assert addresses == [device.backend().address(x._cell.value.data) for x in cached]
    moved = {name: row.bytes_moved for name, row in counted.kernels.items()}
    assert moved["put_rows"] < 2000 and not any("copy" in name for name in moved)
    assert any("weight_only_linear" in name for name in moved) == bool(quantize) != any("matmul" in x for x in moved)


@NOT_ON_XPU
def test_decoding_in_bfloat16(device, tmp_path):
    config, weights = tiny_llama.write(tmp_path)
    decoder = models.Decoder(models.load_llama(tmp_path, dtype=mg.bfloat16), 16)
    found = np.stack([decoder.logits(IDS[:count]) for count in range(3, 12)])
    expected = tiny_llama.logits(config, weights, IDS[:11])[2:]
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


@mg.no_grad
def test_each_sequence_of_a_batch_has_its_own_positions(device, tmp_path):
    config, weights = tiny_llama.write(tmp_path, num_hidden_layers=1)
    model, texts = models.load_llama(tmp_path), [IDS[:7], IDS[20:25]]
    cache = models.KVCache(model, 8, batch=2)
    model(mg.tensor([text[:5] for text in texts]), cache=cache)
    found = model(mg.tensor([text[-2:] for text in texts]), mg.tensor([[5, 6], [3, 4]]), cache)
    assert_close(found, [tiny_llama.logits(config, weights, text)[-2:] for text in texts], 1e-4)
    for position in (8, -1):
        with pytest.raises(IndexError):
            model(mg.tensor([[1], [1]]), mg.tensor([position]), cache).tolist()


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
@mg.no_grad
def test_nan_in_the_cache_beyond_the_position_has_no_effect(device, tmp_path, dtype):
    config, weights = tiny_llama.write(tmp_path, num_hidden_layers=1)
    model = models.load_llama(tmp_path, dtype=dtype)
    cache = models.KVCache(model, 8)
    for stored in cache.layers[0]:
        stored.fill_(np.nan)
    model(mg.tensor([IDS[:3]]), cache=cache)
    found = model(mg.tensor([IDS[3:5]]), mg.tensor([3, 4]), cache)
    assert_close(found[0], tiny_llama.logits(config, weights, IDS[:5])[3:], 1e-4)


@EVERY_DEVICE
@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
def test_nan_in_the_cache_reaches_just_the_queries_that_see_it(device, mode, dtype):
    q, k, v = mg.randn(1, 3, 4, 4, dtype=dtype), *(mg.randn(1, 5, 2, 4, dtype=dtype) for _ in "kv")
    attend = mode(lambda q, k, v, at: apply("cached_attention", q, k, v, at, scale=0.5))
    expected = attend(q, k, v, at := mg.tensor([[0, 1, 2]])).numpy().copy()
    v[0, 1, 0, 3], k[0, 2, 1, 0], k[0, 3], v[0, 4] = np.nan, np.nan, np.inf, -np.inf
    expected[0, 1:, :2, 3] = expected[0, 2, 2:] = np.nan
    np.testing.assert_allclose(attend(q, k, v, at).numpy(), expected, rtol=1e-5)


def test_scaled_rope_is_exact_far_into_a_huge_context(device, tmp_path):
    """Only the distance between two positions counts, so a text gives the same logits wherever it stands."""
    tiny_llama.write(tmp_path, num_hidden_layers=1, rope_scaling=LLAMA3, max_position_embeddings=10**15)
    model, ids = models.load_llama(tmp_path), mg.tensor([IDS[:6]])
    with mg.no_grad():
        assert_close(model(ids, mg.arange(6) + 3 * 10**7), model(ids).numpy(), 1e-4)


def test_generate_is_greedy_stops_and_ends_with_the_context(tmp_path):
    config, weights = tiny_llama.write(tmp_path, max_position_embeddings=12)
    model, expected = models.load_llama(tmp_path), IDS[:4]
    while len(expected) <= 12:
        expected.append(int(tiny_llama.logits(config, weights, expected)[-1].argmax()))
    assert list(models.generate(model, IDS[:4], 100, temperature=0, eager=True)) == expected[4:]
    stopped = models.generate(model, IDS[:4], 100, temperature=0, eager=True, stop_ids=[expected[7]])
    assert list(stopped) == expected[4 : expected.index(expected[7], 4)]
    with pytest.raises(ValueError, match="13 tokens, and there is room for 12"):
        models.generate(model, IDS[:13], 1)


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(None, None, range(6)), (3, None, [1, 4, 2]), (None, 0.6, [1, 4]), (None, 0.7, [1, 4, 2]), (2, 0.6, [1])],
)
def test_sampling_frequencies(top_k, top_p, kept):
    """Tokens 2 and 5 tie. top_p applies to what top_k has left, after the temperature."""
    chances = np.array([0.04, 0.4, 0.15, 0.01, 0.25, 0.15])
    draw, logits = TokenSampler(0.5, top_k, top_p, seed=0), (np.log(chances) / 2 + 7).astype(np.float32)
    found = np.bincount([draw(logits) for _ in range(3000)], minlength=6) / 3000
    assert set(np.flatnonzero(found)) == set(kept)
    np.testing.assert_allclose(found[kept], softmax(np.log(chances[kept])), atol=0.03)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"model_type": "gpt2"}, "model_type = 'gpt2'"),
        ({"sliding_window": 16}, "sliding_window = 16 is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"type": "yarn", "factor": 2}}, "rope_scaling = {'type': 'yarn'"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_parameters": {"rope_theta": 9, "beta": 1}}, "rope_parameters.beta"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-320}}, "rope_scaling.factor must be at least 1"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 5}}, "high_freq_factor must not be below"),
        ({"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 9}}, "rope_scaling hides the rope_theta"),
        ({"rope_scaling": LLAMA3, "head_dim": 2**40}, "q_proj.weight has shape (64, 64)"),
        ({"rms_norm_eps": None}, "rms_norm_eps must be a number"),
        ({"is_causal": False}, "is_causal = False"),
        ({"vocab_size": 10**30}, "embed_tokens.weight has shape (260, 64)"),
        ({"rope_theta": 10**400}, "rope_theta must be a number"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000, and the limit is 1,000"),
        ({"num_hidden_layers": 1000}, "too few"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 2**40}, "gate_proj.weight has shape (96, 64)"),
        ({"num_hidden_layers": 1}, "no place for the tensor model.layers.1."),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, changes, words):
    config, _ = tiny_llama.write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=re.escape(words)):
        models.load_llama(tmp_path)


def test_damaged_folders(tmp_path):
    def refused(words):
        with pytest.raises(ValueError, match=words):
            models.load_llama(tmp_path)

    refused("no config.json")
    config, _ = tiny_llama.write(tmp_path, shards=2, tie_word_embeddings=False)
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    refused("tie_word_embeddings is true, but lm_head.weight differs")
    shard, index = tmp_path / "model-00002-of-00002.safetensors", tmp_path / "model.safetensors.index.json"
    shard.write_bytes(shard.read_bytes()[:-100])
    refused(f"{shard.name} is truncated")
    shard.write_bytes((tmp_path / "model-00001-of-00002.safetensors").read_bytes())
    refused(f"is in {shard.name} and in another shard")
    shard.unlink()
    refused(f"{shard.name} is missing")
    index.write_text(json.dumps({"weight_map": {"x": "../elsewhere.safetensors"}}))
    refused("must name files beside it")
    index.rename(tmp_path / "pytorch_model.bin")
    refused("pickled weights are not read")
    (tmp_path / "config.json").write_text("{")
    refused("not valid JSON")


def test_a_model_that_cannot_fit_is_refused(tmp_path, monkeypatch):
    size = 4 * sum(x.size for x in tiny_llama.write(tmp_path, **UNTIED)[1].values())
    monkeypatch.setattr(type(mg.device("cpu")), "free_bytes", lambda _: size - 1)
    with pytest.raises(MemoryError, match=f"needs at least {size / 1024:,.1f} KiB on cpu"):
        models.load_llama(tmp_path)
    assert models.load_llama(tmp_path, dtype=mg.bfloat16).model.norm.weight.dtype is mg.bfloat16


def test_saving(tmp_path):
    _, weights = tiny_llama.write(tmp_path / "a", rope_scaling=LLAMA3, **UNTIED)
    model = models.load_llama(tmp_path / "a", dtype=mg.bfloat16)
    models.save_llama(model, tmp_path / "b")
    stored = safetensors.numpy.load_file(tmp_path / "b" / "model.safetensors")
    assert stored.keys() == weights.keys() and all(np.array_equal(stored[key], weights[key]) for key in stored)
    assert models.load_llama(tmp_path / "b").config == model.config
    with pytest.raises(ValueError, match="is not empty"):
        models.save_llama(model, tmp_path / "a")
    with pytest.raises(ValueError, match="quantized"):
        models.save_llama(model.quantize_(8), tmp_path / "c")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.parametrize("tied", [True, False])
def test_a_head_that_was_tied_or_untied_later_is_saved_as_it_is(tmp_path, tied):
    tiny_llama.write(tmp_path / "a", tie_word_embeddings=not tied)
    model = models.load_llama(tmp_path / "a")
    model.lm_head.weight = model.model.embed_tokens.weight if tied else mg.nn.Parameter(mg.ones(260, 64))
    models.save_llama(model, tmp_path / "b")
    assert models.load_llama(tmp_path / "b").lm_head.weight.equal(model.lm_head.weight)


@pytest.mark.slow
def test_transformers_agrees_on_scaled_rope_and_reads_what_we_write(tmp_path):
    torch, transformers = required("torch"), required("transformers")
    for name, scaling in {"llama3": LLAMA3, "linear": {"rope_type": "linear", "factor": 3.0}}.items():
        tiny_llama.write(tmp_path / name, rope_scaling=scaling)
        models.save_llama(models.load_llama(tmp_path / name), tmp_path / name / "ours")
        theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path / name / "ours")
        theirs.save_pretrained(tmp_path / name / "theirs")
        with torch.no_grad():
            expected = theirs(torch.tensor([IDS])).logits[0].numpy()
        decoder = models.Decoder(models.load_llama(tmp_path / name / "theirs"), 80, eager=True)
        assert decoder.model.config.rope_scaling == scaling
        assert_close(mg.tensor(np.stack([decoder.logits(IDS[:n]) for n in (79, 80)])), expected[-2:], 2e-4)
