"""A tiny model in the hub's format, written without minigrad, and its logits by a float64 formula."""

import json

import ml_dtypes
import numpy as np
import safetensors.numpy
from formulas import softmax

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "eos_token_id": 258,
    "transformers_version": "4.42.3",
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}\n"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write(folder, shards=1, **changes):
    """Gives the config and the weights."""
    config, random = CONFIG | changes, np.random.default_rng(0)
    width, hidden, heads = (config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads"))
    size = config.get("head_dim", width // heads)
    shapes = {"model.embed_tokens.weight": (260, width), "model.norm.weight": (width,)}
    shapes |= {} if config["tie_word_embeddings"] else {"lm_head.weight": (260, width)}
    linears = {f"self_attn.{x}": (config["num_key_value_heads"] * size, width) for x in "kv"}
    linears |= {"self_attn.q": (heads * size, width), "self_attn.o": (width, heads * size)}
    linears |= {"mlp.gate": (hidden, width), "mlp.up": (hidden, width), "mlp.down": (width, hidden)}
    for layer in (f"model.layers.{i}." for i in range(config["num_hidden_layers"])):
        shapes |= {f"{layer}{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        for name, shape in linears.items():
            shapes[f"{layer}{name}_proj.weight"] = shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                shapes[f"{layer}{name}_proj.bias"] = shape[:1]
    weights = {
        name: random.normal("norm" in name, 0.2, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    places = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(weights)}
    for file in set(places.values()):
        part = {name: x for name, x in weights.items() if places[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return config, {name: x.astype(np.float64) for name, x in weights.items()}


def write_tokenizer(folder, tokenizers):
    """A token for each byte, and 256 to 259 as special ones. Every text gets <s> in front."""
    level = tokenizers.pre_tokenizers.ByteLevel
    made = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(sorted(level.alphabet()))}, []))
    made.pre_tokenizer, made.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<pad>", "<s>", "</s>", "<unused>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    made.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def logits(config, weights, ids):
    """For one sequence, and rope without scaling."""

    def linear(x, name):
        return x @ weights[f"{name}_proj.weight"].T + weights.get(f"{name}_proj.bias", 0)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def heads(x, turned):
        x = x.reshape(len(ids), -1, size).transpose(1, 0, 2)
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles * turned)
        return np.concatenate([z.real, z.imag], -1).repeat(count // len(x), 0)

    count, x = config["num_attention_heads"], weights["model.embed_tokens.weight"][ids]
    size = config.get("head_dim", x.shape[1] // count)
    angles = np.outer(np.arange(len(ids)), config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    for layer in (f"model.layers.{i}." for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}input_layernorm")
        q, k, v = (heads(linear(h, f"{layer}self_attn.{name}"), name != "v") for name in "qkv")
        mixed = softmax(np.where(np.tri(len(ids)), q @ k.transpose(0, 2, 1) / size**0.5, -np.inf)) @ v
        x = x + linear(mixed.transpose(1, 0, 2).reshape(len(ids), -1), f"{layer}self_attn.o")
        h = norm(x, f"{layer}post_attention_layernorm")
        gate = linear(h, f"{layer}mlp.gate")
        x = x + linear(gate / (1 + np.exp(-gate)) * linear(h, f"{layer}mlp.up"), f"{layer}mlp.down")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T
