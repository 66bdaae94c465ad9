"""The commands and their options."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import minigrad as mg
from minigrad.cli.generating import SAMPLE_TEMPERATURE, SAMPLE_TOKENS, generate
from minigrad.cli.showing import devices, graph
from minigrad.cli.training import train
from minigrad.training import tokens
from minigrad.training.recipe import PRESETS

SIZES = {
    "layers": "transformer blocks",
    "width": "features of a token",
    "heads": "attention heads",
    "hidden": "features inside the MLP",
    "context": "tokens in a window",
    "batch": "windows in a step",
}


def _number(low: float, metavar: str = "N", kind: Callable[[str], Any] = int) -> dict[str, Any]:
    """`add_argument`'s keywords for an option that takes a number of at least `low`."""

    def number(given: str) -> Any:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(given)) < 2**64:
                return value
            if value >= low:
                raise argparse.ArgumentTypeError("must be below 2^64")
        wanted = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {wanted} of at least {low}, got {given!r}")

    return {"type": number, "metavar": metavar}


def _type(convert: Callable[[str], Any], accepts: Callable[[str], Any], complaint: str) -> Callable[[str], Any]:
    """An option's `type`. If `accepts` says no or fails, the complaint is filled in with what was given."""

    def checked(given: str) -> Any:
        with contextlib.suppress(LookupError, ValueError):
            if accepts(given):
                return convert(given)
        raise argparse.ArgumentTypeError(complaint.format(given))

    return checked


_share = _type(float, lambda given: 0 < float(given) <= 1, "must be a number above 0 and at most 1, got {!r}")
_name, _path = _type(str, bool, "the path is empty"), _type(Path, bool, "the path is empty")
_encoding = _type(str, "a".encode, "{!r} is not a text encoding, as utf-8 and cp1252 are")


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("minigrad", description="Train and sample small transformers.", allow_abbrev=False)
    main.add_argument("--version", action="version", version=f"minigrad {mg.__version__}")
    commands = main.add_subparsers(title="commands", required=True)
    on_or_off = argparse.BooleanOptionalAction

    def command(run: Callable[[argparse.Namespace], int | None]) -> Callable[..., Any]:
        own = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        own.set_defaults(run=run)
        return own.add_argument

    # An option of `train` that is not given stays None: its value is a resumed run's, or else the default.
    option = training = command(train)
    meaning = "text files or folders (default: Python's language reference)"
    option("--data", type=_path, nargs="+", action="extend", metavar="PATH", help=meaning)
    option("--encoding", type=_encoding, metavar="NAME", help="of files without a byte-order mark (default: UTF-8)")
    option("--tokenizer", choices=tokens.KINDS, help="default: char")
    option("--vocabulary", **_number(256), help=f"tokens that bpe may learn (default: {tokens.BPE_VOCABULARY})")
    option("--out", type=_path, metavar="DIR", help="folder for the results (default: a new one under runs/)")
    meaning = "go on with the run in --out, with its text and its options, from that checkpoint (default: the newest)"
    option("--resume", nargs="?", const="newest", choices=("newest", "best"), help=meaning)
    option("--overwrite", action="store_true", help="replace an earlier run in --out")
    option("--save-every", **_number(1), help="steps (default: a save each minute)")
    option("--preset", choices=PRESETS, help="model and batch size (default: nano)")
    option("--steps", **_number(1), help="optimizer steps (default: 1000)")
    option("--validate-every", **_number(1), help="steps (default: a tenth of the run, at least 20)")
    option("--seed", **_number(0), help="for weights, batches and dropout (default: 0)")
    option("--deterministic", action=on_or_off, help="on a GPU too, a seed then gives the same losses twice")
    for name, meaning in SIZES.items():
        option(f"--{name}", **_number(1), help=f"{meaning} (default: the preset's)")
    option("--lr", **_number(0, "LR", float), help="peak learning rate (default: the preset's)")
    option("--dropout", **_number(0, "P", float), help="dropout probability (default: 0)")

    option = sampling = command(generate)
    run = "the --out folder of a training run, for its best weights, or its model.safetensors, for the newest"
    pretrained = "a Llama model: its folder, or its hub name (owner/model)"
    option("--model", type=_name, required=True, metavar="NAME", help=f"{run}; or {pretrained}")
    option("--prompt", required=True, metavar="TEXT", help="the text to continue")
    option("--max-new-tokens", **_number(0), default=SAMPLE_TOKENS, help="default: %(default)s")
    meaning = "0 is greedy (default: %(default)s)"
    option("--temperature", **_number(0, "T", float), default=SAMPLE_TEMPERATURE, help=meaning)
    option("--top-k", **_number(1, "K"), help="draw from the K likeliest only (default: from all)")
    option("--top-p", type=_share, metavar="P", help="draw from the fewest likeliest that add up to P (default: 1)")
    option("--seed", **_number(0), help="makes the sample repeatable")
    option("--chat", action="store_true", help="ask the prompt as a question, in a pretrained model's chat template")
    option("--quantize", choices=("int8", "int4"), help="store a pretrained model's weights in that type")
    meaning = "that a pretrained model computes in (default: bfloat16 on a GPU, else float32)"
    option("--dtype", choices=("float32", "bfloat16", "float16"), help=meaning)

    for option, switch in ((training, on_or_off), (sampling, "store_true")):
        option("--device", metavar="D", help="cpu, cuda, xpu or a plug-in's (default: cuda if there is a GPU)")
        option("--strict", action="store_true", help="make a fallback to the CPU an error")
        option("--eager", action=switch, help="run op by op, without compiling")

    option = command(graph)
    option("-o", "--out", type=_path, metavar="FILE", help=".svg, .png, .pdf, .dot or .html (default: print as text)")
    option("--preset", choices=PRESETS, default="nano", help="model and batch size (default: nano)")
    option("--device", metavar="D", help="it need not be present (default: cuda if there is a GPU)")
    option("--view", choices=("forward", "backward", "fusion"), default="forward", help="default: %(default)s")
    option("--depth", **_number(0), help="levels of modules to open (default: what fits a screen)")
    for name, meaning in (SIZES | {"vocabulary": "distinct tokens"}).items():
        option(f"--{name}", **_number(1), help=f"{meaning} (default: the preset's)")
    option("--dropout", **_number(0, "P", float), help="dropout probability (default: 0)")

    option = command(devices)
    option("--ops", action="store_true", help="print how each device computes each op, by dtype")
    option("--check", metavar="D", help="run the conformance check on a device")
    return main
