"""The command line: `minigrad train`, `generate`, `graph` and `devices`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import itertools
import math
import os
import shlex
import shutil
import sys
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad import models, routes
from minigrad.core.device import DEVICES, device_names, known_device
from minigrad.models import hub, pretrained
from minigrad.training import checkpoint, loop, recipe, text
from minigrad.training.progress import show_progress
from minigrad.training.recipe import PRESETS

__all__ = ["main"]

SAMPLE_TOKENS, SAMPLE_TEMPERATURE = 300, 0.8
RUN_ACTIVATIONS = 1 << 20  # `graph` runs a step only if its layers hold no more elements than this
SIZES = {
    "layers": "transformer blocks",
    "width": "features of a token",
    "heads": "attention heads",
    "hidden": "features inside the MLP",
    "context": "characters in a window",
    "batch": "windows in a step",
}


def _at_least(low: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(given: str) -> Any:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(given)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"must be a {'whole ' * (kind is int)}number of at least {low}, got {given!r}")

    return number


def _share(given: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (value := float(given)) <= 1:
            return value
    raise argparse.ArgumentTypeError(f"must be a number above 0 and at most 1, got {given!r}")


def _name(given: str) -> str:
    if not given:
        raise argparse.ArgumentTypeError("the path is empty")
    return given


def _path(given: str) -> Path:
    return Path(_name(given))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="minigrad", description="Train and sample small transformers.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"minigrad {mg.__version__}")
    commands = parser.add_subparsers(title="commands", required=True)

    def command(run: Callable[[argparse.Namespace], None]) -> Callable[..., Any]:
        own = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        own.set_defaults(run=run)
        return own.add_argument

    option = training = command(train)
    option("--data", type=_path, metavar="FILE", help="UTF-8 text (default: Python's language reference)")
    option("--preset", choices=PRESETS, default="nano", help="model and batch size (default: nano)")
    option("--steps", type=_at_least(1), default=1000, metavar="N", help="optimizer steps (default: 1000)")
    option("--validate-every", type=_at_least(1), metavar="N", help="steps (default: a tenth of the run, at least 20)")
    option("--seed", type=_at_least(0), default=0, metavar="N", help="for weights, batches and dropout (default: 0)")
    option("--deterministic", action="store_true", help="on a GPU too, a seed then gives the same losses twice")
    option("--out", type=_path, metavar="DIR", help="folder for the results (default: a new one under runs/)")
    option("--overwrite", action="store_true", help="replace an earlier run in --out")
    for name, meaning in SIZES.items():
        option(f"--{name}", type=_at_least(1), metavar="N", help=f"{meaning} (default: the preset's)")
    option("--lr", type=_at_least(0, float), help="peak learning rate (default: the preset's)")
    option("--dropout", type=_at_least(0, float), metavar="P", help="dropout probability (default: 0)")

    option = sampling = command(generate)
    option(
        "--model",
        type=_name,
        required=True,
        metavar="NAME",
        help="the --out folder of a training run, or a Llama model: its folder, or its hub name (owner/model)",
    )
    option("--prompt", required=True, metavar="TEXT", help="the text to continue")
    option("--max-new-tokens", type=_at_least(0), default=SAMPLE_TOKENS, metavar="N", help="default: %(default)s")
    option(
        "--temperature",
        type=_at_least(0, float),
        default=SAMPLE_TEMPERATURE,
        metavar="T",
        help="0 is greedy (default: %(default)s)",
    )
    option("--top-k", type=_at_least(1), metavar="K", help="draw from the K likeliest only (default: from all)")
    option("--top-p", type=_share, metavar="P", help="draw from the fewest likeliest that add up to P (default: 1)")
    option("--seed", type=_at_least(0), metavar="N", help="makes the sample repeatable")
    option("--chat", action="store_true", help="ask the prompt as a question, in a pretrained model's chat template")
    option("--quantize", choices=("int8", "int4"), help="store a pretrained model's weights in that type")
    option(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="that a pretrained model computes in (default: bfloat16 on a GPU, else float32)",
    )

    for option in (training, sampling):
        option("--device", metavar="D", help="cpu, cuda, xpu or a plug-in's (default: cuda if there is a GPU)")
        option("--strict", action="store_true", help="make a fallback to the CPU an error")
        option("--eager", action="store_true", help="run op by op, without compiling")

    option = command(graph)
    option("-o", "--out", type=_path, metavar="FILE", help=".svg, .png, .pdf, .dot or .html (default: print as text)")
    option("--preset", choices=PRESETS, default="nano", help="model and batch size (default: nano)")
    option("--device", metavar="D", help="it need not be present (default: cuda if there is a GPU)")
    option("--view", choices=("forward", "backward", "fusion"), default="forward", help="default: %(default)s")
    option("--depth", type=_at_least(0), metavar="N", help="levels of modules to open (default: what fits a screen)")
    for name, meaning in (SIZES | {"vocabulary": "distinct tokens"}).items():
        option(f"--{name}", type=_at_least(1), metavar="N", help=f"{meaning} (default: the preset's)")
    option("--dropout", type=_at_least(0, float), metavar="P", help="dropout probability (default: 0)")

    option = command(devices)
    option("--ops", action="store_true", help="print how each device computes each op, by dtype")
    option("--check", metavar="D", help="run the conformance check on a device")
    return parser


def _say(words: str, end: str = "\n", file: Any = None) -> None:
    """Print users' text as text: a control character in it must not steer the terminal."""
    safe = (ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in words)
    print("".join(safe), end=end, file=file, flush=True)


def _device(name: str | None) -> mg.Device:
    device = mg.device(name if name is not None else "cuda" if mg.cuda.is_available() else "cpu")
    if name is None and device == "cpu" and shutil.which("nvidia-smi"):
        warnings.warn(
            f"using the CPU, because cuda is not available: {DEVICES['cuda'].why_unavailable()}", stacklevel=1
        )
    if not device.holds_data:
        raise ValueError(f"the {device} device holds no data, so it cannot train or sample")
    return device


def _run_folder(args: argparse.Namespace) -> Path:
    if args.out is None:
        numbered = (Path("runs") / f"{args.preset}-{number}" for number in itertools.count(1))
        folder = next(folder for folder in numbered if not os.path.lexists(folder))
        folder.mkdir(parents=True)
        return folder
    if args.out.exists() and not args.out.is_dir():
        raise ValueError(f"--out must be a folder, but {args.out} is a file")
    if not args.overwrite and any((args.out / name).exists() for name in loop.RUN_FILES):
        raise ValueError(f"{args.out} holds an earlier run; choose another --out, or pass --overwrite")
    args.out.mkdir(parents=True, exist_ok=True)
    return args.out


def _continue(model: models.Transformer, alphabet: str, prompt: str, count: int, **options: Any) -> None:
    tokens = models.generate(model.eval(), text.encode(prompt, alphabet).tolist(), count, **options)
    _say(prompt, end="")
    for token in tokens:
        _say(alphabet[token], end="")
    _say("")


def _preset(args: argparse.Namespace) -> recipe.Preset:
    overrides = {name: value for name in (*SIZES, "lr", "dropout") if (value := getattr(args, name, None)) is not None}
    return dataclasses.replace(PRESETS[args.preset], **overrides)


def train(args: argparse.Namespace) -> None:
    """Train a character-level transformer on a text."""
    preset, device = _preset(args), _device(args.device)
    mg.use_deterministic_algorithms(args.deterministic)
    words = text.read_text(args.data)
    corpus = text.Corpus(words, preset.context)
    trainer = loop.Trainer(corpus, preset, device, args.seed, args.eager)
    folder = _run_folder(args)
    size, source = sum(p.numel() for p in trainer.model.parameters()), args.data or "Python's language reference"
    _say(f"Text:  {source}, {len(words):,} characters, {len(corpus.alphabet)} distinct")
    _say(f"Model: {args.preset}, {size:,} parameters, {'eager' if args.eager else 'compiled'} on {device}")
    try:
        show_progress(trainer.run(args.steps, folder, args.validate_every), args.steps, preset.batch * preset.context)
    except KeyboardInterrupt:
        if trainer.metrics:
            trainer.save(folder)
            _say(f"Saved the model so far in {folder}")
        raise
    trainer.save(folder)
    best, last = min(trainer.validations), trainer.validations[-1]
    _say(
        f"Trained for {last.seconds:.1f} s. Best validation loss {best.loss:.4f}, at step {best.step:,} after "
        f"{best.seconds:.1f} s, over {'the whole' if best.whole else 'a sample of the'} split"
    )
    _say(f"Validation loss {trainer.metrics[-1]['val_loss']:.4f}. Saved {', '.join(loop.RUN_FILES)} in {folder}")
    _say(f"For more text: minigrad generate --model {shlex.quote(str(folder))} --prompt TEXT\n\nSample:")
    options = {"temperature": SAMPLE_TEMPERATURE, "seed": args.seed, "eager": args.eager}
    _continue(trainer.model, corpus.alphabet, words[: min(12, preset.context)], SAMPLE_TOKENS, **options)


def generate(args: argparse.Namespace) -> None:
    """Continue a prompt with a trained or pretrained model."""
    device = _device(args.device)
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed", "eager")}
    if hub.is_hub_name(args.model) or (Path(args.model) / "config.json").exists():
        return _continue_pretrained(args, device, options)
    if Path(args.model).name == "config.json":
        raise ValueError(f"--model takes a pretrained model's folder, such as {Path(args.model).parent}")
    model, alphabet = checkpoint.load(Path(args.model), device)
    if flag := next((name for name in ("chat", "quantize", "dtype") if getattr(args, name)), None):
        raise ValueError(f"--{flag} is for pretrained models, and {args.model} is a run of `minigrad train`")
    _continue(model, alphabet, args.prompt, args.max_new_tokens, **options)


def _continue_pretrained(args: argparse.Namespace, device: mg.Device, options: dict[str, Any]) -> None:
    """What can be refused is refused before the weights are fetched."""
    config, tokenizer = pretrained.load_config(args.model), models.Tokenizer(args.model)
    prompt = tokenizer.chat([{"role": "user", "content": args.prompt}]) if args.chat else tokenizer.encode(args.prompt)
    context = config.max_position_embeddings
    if not 0 < len(prompt) <= context:
        raise ValueError(f"the prompt must have from 1 to {context:,} tokens, and has {len(prompt):,}")
    if max(prompt) >= config.vocab_size:
        raise ValueError(f"the tokenizer gives the id {max(prompt):,}, but vocab_size is {config.vocab_size:,}")
    dtype = getattr(mg, args.dtype or ("bfloat16" if device.type == "cuda" else "float32"))
    model = models.load_llama(args.model, device=device, dtype=dtype, quantize=args.quantize)
    tokens = models.generate(model, prompt, args.max_new_tokens, stop_ids=tokenizer.stop_ids, **options)
    tokens, counted = itertools.tee(tokens)
    _say("" if args.chat else args.prompt, end="")
    for piece in tokenizer.stream(tokens, after=() if args.chat else prompt):
        _say(piece, end="")
    _say("")
    if context - len(prompt) < len(list(counted)) < args.max_new_tokens:
        warnings.warn(f"stopped at the end of the model's context of {context:,} tokens", stacklevel=1)


def graph(args: argparse.Namespace) -> None:
    """Draw a preset's training step: forward, backward and fusion."""
    preset, device = _preset(args), _device(None) if args.device is None else known_device(args.device)
    vocabulary = args.vocabulary or recipe.VOCABULARIES[args.preset]
    elements = preset.batch * preset.context * preset.width * preset.layers
    runs = elements <= RUN_ACTIVATIONS and device.why_unavailable() is None
    mg.manual_seed(0)
    with device if runs else mg.device("meta"):
        model = models.Transformer(preset.config(vocabulary))
        ids, targets = (mg.randint(vocabulary, (preset.batch, preset.context)) for _ in range(2))
    step = recipe.make_step(model, recipe.make_optimizer(model, preset.lr), half=device.type == "cuda")
    step.__name__ = f"{args.preset} step"
    picture = mg.viz.graph(step, ids, targets, view=args.view, depth=args.depth, device=device)
    _say(str(picture) if args.out is None else f"Saved {picture.save(args.out)}")


def devices(args: argparse.Namespace) -> None:
    """Say which devices are available, and why not."""
    if args.check is not None:
        _say(str(mg.check_device(args.check)))
        if not args.ops:
            return
    names, loaded = device_names(), []
    for name in names:
        try:
            loaded.append(device := known_device(name))
            reason = device.why_unavailable()
            state = f"not available: {reason}" if reason else f"available: {device.describe()}"
        except Exception as error:  # a plug-in's own code; the other devices are still worth listing
            state = f"not available: {error}"
        _say(f"{name:{max(5, *map(len, names))}} {state}")
    if args.ops:
        _say("\n" + routes.table([device for device in loaded if device.holds_data]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    if not (argv := sys.argv[1:] if argv is None else argv):
        parser.print_help()
        return 2
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), mg.strict(getattr(args, "strict", False)):
            warnings.showwarning = lambda message, *where, **more: _say(f"minigrad: {message}", file=sys.stderr)
            args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except MemoryError as error:
        smaller = (
            "--quantize, or a smaller model" if args.run is generate else "a smaller --batch, --context or --preset"
        )
        return _fail(f"out of memory ({error}); try {smaller}")
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, RuntimeError, mg.OpcheckError) as error:
        return _fail(str(error))
    return 0


def _fail(cause: str) -> int:
    _say(f"minigrad: {cause}", file=sys.stderr)
    return 1
