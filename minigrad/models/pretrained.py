"""Llama models in the hub's format: config.json, and safetensors in one file or in shards."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minigrad.base import DType, dtypes
from minigrad.base.files import replacing
from minigrad.models import hub
from minigrad.models.llama import Llama
from minigrad.models.llama_config import LlamaConfig
from minigrad.models.memory import require_memory
from minigrad.models.tokenizer import Tokenizer
from minigrad.nn.module import Module
from minigrad.ops.functions import Where, tensor
from minigrad.plugins import get_device
from minigrad.utils import tensorfile

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
QUANTIZED_BITS = {"int8": 8, "int4": 4}
MAX_LAYERS = 1000  # the largest Llama has 126


def load_config(name: hub.Name) -> LlamaConfig:
    fields = hub.read_json(hub.folder_with(name, ["config.json"]) / "config.json")
    try:
        if (config := LlamaConfig.from_hub(fields)).num_hidden_layers > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers is {config.num_hidden_layers:,}, and the limit is {MAX_LAYERS:,}")
        return config
    except ValueError as error:
        raise ValueError(f"cannot load {name}: in config.json, {error}") from None


def load_llama(
    name: hub.Name, *, device: Where = None, dtype: DType = dtypes.float32, quantize: str | None = None
) -> Llama:
    """A model from a folder or by its hub name, in eval mode. `quantize` is "int8" or "int4".

    Layers are quantized as they are read, so the float model never has to fit in memory.
    """
    if quantize is not None and quantize not in QUANTIZED_BITS:
        raise ValueError(f"load_llama: quantize must be 'int8', 'int4' or None, got {quantize!r}")
    if not dtypes.checked("load_llama", dtype).is_floating_point:
        raise TypeError(f"load_llama: dtype must be floating-point, got {dtype}")
    device, config = get_device(device), load_config(name)
    try:
        with _opened(name) as files:
            if config.num_hidden_layers > len(files):
                raise ValueError(f"it has {len(files)} tensors, too few for {config.num_hidden_layers} layers")
            with get_device("meta"):  # shapes are checked before anything is allocated for them
                model = Llama(config)
            sources = _sources(model, files)
            bits = QUANTIZED_BITS[quantize] if quantize else 8 * dtype.itemsize
            require_memory(f"loading {name}", sum(p.numel() for p in model.parameters()) * bits // 8, device)

            def fill(module: Module) -> None:
                for parameter in module.parameters():
                    if (key := sources.pop(parameter, None)) is not None:
                        parameter.data = tensor(files[key].array(key), dtype, device)

            for layer in model.model.layers:
                fill(layer)
                if quantize:
                    layer.quantize_(bits)
            fill(model)
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None
    return (model.quantize_(bits) if quantize else model).eval()


@contextlib.contextmanager
def _opened(name: hub.Name) -> Iterator[dict[str, tensorfile.Reader]]:
    """For each tensor's name, the open file that holds it."""
    folder, shards = hub.folder_with(name, [WEIGHTS, INDEX]), [WEIGHTS]
    if not os.path.lexists(folder / WEIGHTS):
        if not os.path.lexists(folder / INDEX):
            raise ValueError(f"it has no {WEIGHTS} and no {INDEX}; pickled weights are not read, since they run code")
        listed = hub.read_json(folder / INDEX).get("weight_map")
        if not (isinstance(listed, dict) and all(isinstance(x, str) and Path(x).name == x for x in listed.values())):
            raise ValueError(f"the weight_map in {INDEX} must name files beside it")
        shards = sorted(set(listed.values()))
        folder = hub.folder_with(name, [*map(glob.escape, shards)])
    files: dict[str, tensorfile.Reader] = {}
    with contextlib.ExitStack() as stack:
        for shard in shards:
            if not (folder / shard).is_file():
                raise ValueError(f"{shard} is missing, or is a link to a file that is")
            file = stack.enter_context(tensorfile.reading(folder / shard, shard))
            if twice := files.keys() & file.names:
                raise ValueError(f"the tensor {min(twice)} is in {shard} and in another shard")
            files.update(dict.fromkeys(file.names, file))
        yield files


def _sources(model: Llama, files: dict[str, tensorfile.Reader]) -> dict[Any, str]:
    """For each parameter, the stored tensor that fits it. Old checkpoints also hold rope's frequencies."""
    stored, sources = {key: key for key in files if not key.endswith("rotary_emb.inv_freq")}, {}
    if model.config.tie_word_embeddings and HEAD in stored:
        if EMBEDDING in stored and not np.array_equal(files[EMBEDDING].array(EMBEDDING), files[HEAD].array(HEAD)):
            raise ValueError(f"tie_word_embeddings is true, but {HEAD} differs from {EMBEDDING}")
        stored[EMBEDDING] = stored.pop(HEAD)
    for name, parameter in model.named_parameters():
        if name not in stored:
            raise ValueError(f"the tensor {name} is missing")
        key = sources[parameter] = stored.pop(name)
        kind, shape = files[key].describe(key)
        if shape != parameter.shape:
            raise ValueError(f"{key} has shape {shape}, but config.json implies {parameter.shape}")
        if kind not in ("BF16", "F16", "F32", "F64"):
            raise ValueError(f"{key} has the type {kind}, which is not supported")
    if stored:
        raise ValueError(f"config.json has no place for the tensor {next(iter(stored))}")
    return sources


def save_llama(model: Llama, folder: hub.Name, tokenizer: Tokenizer | None = None) -> None:
    """Write a new folder that `load_llama` and transformers read. It appears whole or not at all."""
    folder, weights = Path(folder), dict(model.named_parameters())
    if HEAD not in model.state_dict():
        raise ValueError("save_llama: the hub's format has no place for quantized weights; save the float model")
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise ValueError(f"save_llama: {folder} exists and is not empty; choose a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder) as partial:
        partial.mkdir()
        fields = model.config.to_hub() | {"torch_dtype": weights[EMBEDDING].dtype.name}
        fields["tie_word_embeddings"] = HEAD not in weights  # they may have been tied or untied since it was made
        if tokenizer is not None:
            fields |= tokenizer.config_fields
            for path in tokenizer.files:  # transformers reads only plain UTF-8
                (partial / path.name).write_bytes(hub.read_text(path, hub.MAX_TOKENIZER_BYTES).encode())
        (partial / "config.json").write_text(json.dumps(fields, indent=2))
        tensorfile.write(partial / WEIGHTS, {key: x.numpy() for key, x in weights.items()}, {"format": "pt"})
