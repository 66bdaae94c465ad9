"""The command line: `minigrad train`, `generate`, `graph` and `devices`. Here, an error becomes one line."""

import argparse
import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import minigrad as mg
from minigrad.base import interrupts, ranks
from minigrad.base.errors import LESS_MEMORY
from minigrad.cli import options
from minigrad.cli.terminal import discard_output, say

__all__ = ["main"]

_SMALLER = {
    "generate": "--quantize, a smaller model, or fewer --max-new-tokens",
    "train": "a smaller --batch, --context, --preset or text",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    argv, launch = sys.argv[1:] if argv is None else argv, ranks.launched()
    with contextlib.ExitStack() as stack:
        if launch and launch.rank and "train" in argv[:1]:  # these ranks speak only of a failure that is theirs alone
            nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
        parser = options.parser()
        if not argv:
            parser.print_help()
            return 2
        status, cause = _run(parser.parse_args(argv))
    if cause is not None and ranks.world.leave(failed=True):
        where = f"rank {ranks.world.rank}: " if ranks.world.rank > 0 else ""
        with contextlib.suppress(OSError):  # such as a log on the disk that is full
            say(f"minigrad: {where}{cause}", file=sys.stderr)
    return status


def _run(args: argparse.Namespace) -> tuple[int, str | None]:
    """The exit status, and the cause of a failure."""
    try:
        with warnings.catch_warnings(), mg.strict(getattr(args, "strict", False)):
            warnings.showwarning = lambda message, *where, **more: say(f"minigrad: {message}", file=sys.stderr)
            return args.run(args) or 0, None
    except KeyboardInterrupt:
        if interrupts.IS_COMMAND:
            ranks.world.leave(failed=True)  # let the others stop their compilers, before mpiexec kills them
            os._exit(130)  # an orderly exit would wait for NVRTC
        return 130, None
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        discard_output()
        return 141, None
    except (MemoryError, OSError, ValueError, RuntimeError, mg.OpcheckError) as error:
        cause = str(error)
        if isinstance(error, MemoryError):
            cause = f"out of memory: {cause}" if cause else "out of memory"
            cause += f"; try {_SMALLER.get(args.run.__name__, 'smaller sizes')}"
        elif isinstance(error, OSError) and error.filename:
            cause = f"{error.filename}: {error.strerror}"
        try:
            say("", end="")  # a flush
        except OSError:
            discard_output()
        return 1, ". ".join([cause, *(note for note in getattr(error, "__notes__", ()) if note != LESS_MEMORY)])
