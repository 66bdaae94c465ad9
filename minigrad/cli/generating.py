"""`minigrad generate`."""

import argparse
import dataclasses
import itertools
import warnings
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad import models
from minigrad.cli.terminal import choose_device, say
from minigrad.models import hub, pretrained
from minigrad.training import checkpoint, tokens

SAMPLE_TOKENS, SAMPLE_TEMPERATURE = 300, 0.8
SHORTEST_WINDOW = 1024


def continue_text(
    model: models.Transformer, tokenizer: tokens.Tokenizer, prompt: str, count: int, **options: Any
) -> None:
    prompt = prompt.replace("\r\n", "\n")  # as in the training text
    ids = tokenizer.encode(prompt.encode()).tolist()
    # Each token costs a whole window, padding included. One that the text never fills gives the same logits.
    window = max(SHORTEST_WINDOW, 1 << (len(ids) + count).bit_length())
    model.config = dataclasses.replace(model.config, context=min(model.config.context, window))
    following = models.generate(model.eval(), ids, count, **options)
    for piece in itertools.chain([prompt], tokenizer.decode(following), "\n"):
        say(piece, end="")


def generate(args: argparse.Namespace) -> None:
    """Continue a prompt with a trained or pretrained model."""
    try:
        args.prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid Unicode: it holds bytes that are not text in this locale") from None
    device = choose_device(args.device)
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed", "eager")}
    path = Path(args.model)
    if hub.is_hub_name(args.model) or ((path / "config.json").exists() and not checkpoint.holds_run(path)):
        return _continue_pretrained(args, device, options)
    if path.name == "config.json":
        raise ValueError(f"--model takes a pretrained model's folder, such as {path.parent}")
    run, model = checkpoint.load_model(path)
    if flag := next((name for name in ("chat", "quantize", "dtype") if getattr(args, name)), None):
        raise ValueError(f"--{flag} is for pretrained models, and {args.model} is a run of `minigrad train`")
    continue_text(model.to(device), run.tokenizer, args.prompt, args.max_new_tokens, **options)


def _continue_pretrained(args: argparse.Namespace, device: mg.Device, options: dict[str, Any]) -> None:
    """What can be refused is refused before the weights are fetched."""
    config, tokenizer = pretrained.load_config(args.model), models.Tokenizer(args.model)
    prompt = tokenizer.chat([{"role": "user", "content": args.prompt}]) if args.chat else tokenizer.encode(args.prompt)
    context = config.context
    if not 0 < len(prompt) <= context:
        raise ValueError(f"the prompt must have from 1 to {context:,} tokens, and has {len(prompt):,}")
    if max(prompt) >= config.vocab_size:
        raise ValueError(f"the tokenizer gives the id {max(prompt):,}, but vocab_size is {config.vocab_size:,}")
    dtype = getattr(mg, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    model = models.load_llama(args.model, device=device, dtype=dtype, quantize=args.quantize)
    found = models.generate(model, prompt, args.max_new_tokens, stop_ids=tokenizer.stop_ids, **options)
    found, counted = itertools.tee(found)
    say("" if args.chat else args.prompt, end="")
    for piece in tokenizer.stream(found, after=() if args.chat else prompt):
        say(piece, end="")
    say("")
    if context - len(prompt) < len(list(counted)) < args.max_new_tokens:
        warnings.warn(f"stopped at the end of the model's context of {context:,} tokens", stacklevel=1)
