"""`minigrad train`."""

import argparse
import collections
import contextlib
import errno
import math
import shlex
import signal
import sys
import warnings
from pathlib import Path

import minigrad as mg
from minigrad.base import ranks
from minigrad.cli.generating import SAMPLE_TEMPERATURE, SAMPLE_TOKENS, continue_text
from minigrad.cli.terminal import choose_device, discard_output, say, show_progress
from minigrad.core import DEVICES
from minigrad.distributed.group import join
from minigrad.training import checkpoint, prepare, recipe, settings, text
from minigrad.training.checkpoint import BEST_NAME, FILE_NAME, Run
from minigrad.training.folder import METRICS_NAME, PLOT_NAME, Folder, check_unused, make_numbered, waiting_runs
from minigrad.training.loop import Diverged, Loop
from minigrad.training.stopping import Stop
from minigrad.training.trainer import Trainer

PROMPT_TOKENS = 12


def train(args: argparse.Namespace) -> int:
    """Train a transformer on a text."""
    join()  # first, so that the ranks can agree on who reports a mistake
    with contextlib.ExitStack() as stack:
        trainer, stored, folder = _resume(args, stack) if args.resume else _begin(args, stack)
        run, stop = trainer.run, Stop()
        try:
            with stop.on_signals(announce=folder is not None):
                if folder and not args.resume:
                    folder.begin(run, trainer.state())
                _train(run, trainer, Loop(trainer, stored, folder, stop), stop)
                ranks.world.meet("the last save")
                if (finished := run.settings.steps in run.history.validations) and folder:
                    folder.finish()
        except KeyboardInterrupt:  # a signal that did not wait for a save
            _say_stopped(run, folder)
            if stop.signal in (0, signal.SIGINT):
                raise
            return 128 + stop.signal
        except Exception as error:
            if folder and not args.resume and not run.history.steps:
                folder.abandon()
            if folder and folder.saved is not None:
                smaller = f" --lr {min(run.settings.lr / 3, 1e-3):.1g}" if isinstance(error, Diverged) else ""
                error.add_note(f"The checkpoint of step {folder.saved:,} is intact. {_way_on(run, folder, smaller)}")
            raise
        if not finished:
            _say_stopped(run, folder)
            return 128 + stop.signal
        path = folder.path if folder else None
    if path:
        _conclude(run, path)
        if not stop.signal:
            _sample(run, trainer, path)
    return 0


def _given(args: argparse.Namespace) -> dict[str, object]:
    return {name: value for name in settings.NAMES if (value := getattr(args, name)) is not None}


def _begin(args: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[Trainer, Run, Folder | None]:
    chosen, writes = settings.Settings.new(_given(args)), ranks.world.rank == 0
    if writes and args.out:
        check_unused(args.out, args.overwrite)
    trainer = prepare.new(chosen, args.data, _set_up(chosen, stack))
    if not writes:
        return trainer, trainer.run, None
    made = not (args.out and args.out.exists())
    (path := args.out or make_numbered(Path("runs"), chosen.preset)).mkdir(parents=True, exist_ok=True)
    folder = Folder(path, stack, made)
    check_unused(path, args.overwrite)  # again, now that nobody else can start there
    return trainer, trainer.run, folder


def _resume(args: argparse.Namespace, stack: contextlib.ExitStack) -> tuple[Trainer, Run, Folder | None]:
    """The trainer; its run, without what the options beside --resume have changed; and on rank 0 the folder."""
    if args.overwrite or args.out is None:
        raise ValueError("--resume takes the run's folder as --out, and no --overwrite")
    newest, best = args.out / FILE_NAME, args.out / BEST_NAME
    if not (path := best if args.resume == "best" else newest).is_file():
        if best.is_file() or newest.is_file():
            other = "--resume best" if best.is_file() else "--resume alone"
            raise ValueError(f"there is no {path}; {other} goes on from the checkpoint that is there")
        raise ValueError(f"there is no checkpoint in {args.out}; leave out --resume to start a run")
    folder = Folder(args.out, stack) if ranks.world.rank == 0 else None
    stored, given = checkpoint.load_run(path), _given(args)
    if path == newest and best.exists():
        checkpoint.check_best(best, checkpoint.load_run(best), stored)
    before = stored.settings.device
    if before and not args.device and (before not in DEVICES or DEVICES[before].why_unavailable()):
        warnings.warn(f"the run was on {before}; without --device, it goes on on the default device", stacklevel=1)
        given["device"] = None
    run = prepare.with_settings(stored, given)
    trainer = prepare.resumed(run, args.data, path, _set_up(run.settings, stack))
    if path == best and _has_overtaken(newest, stored, trainer):
        warnings.warn(f"the newest weights are better than those in {best}, so it goes on from them", stacklevel=1)
        stored = checkpoint.load_run(path := newest)
        run = prepare.with_settings(stored, given)
        trainer = prepare.resumed(run, args.data, path, trainer.device)
    if folder and path == best:
        folder.go_back(run, trainer.state())
    if folder:
        folder.resume(run)
    return trainer, stored, folder


def _has_overtaken(newest: Path, best: Run, trainer: Trainer) -> bool:
    """After a kill, the newest weights may never have been compared with the best, which the trainer has."""
    try:
        run, model = checkpoint.load_model(newest)
        checkpoint.check_best(newest, best, run)
    except ValueError:  # a file that is missing or damaged is one reason to go back
        return False
    if run.history.steps in run.history.validations or run.history.steps == best.history.steps:
        return False
    with trainer.using(model.state_dict()):
        found = trainer.validation_loss(math.inf)
    to_beat = trainer.validation_loss(math.inf)
    return found is not None and to_beat is not None and found[0] < to_beat[0]


def _set_up(chosen: settings.Settings, stack: contextlib.ExitStack) -> mg.Device:
    device = choose_device(chosen.device)
    mg.use_deterministic_algorithms(chosen.deterministic)
    if ranks.launched():
        mg.distributed.init_process_group(None if device.type == "cuda" else "mpi")
        stack.callback(mg.distributed.destroy_process_group)
    return device


def _train(run: Run, trainer: Trainer, loop: Loop, stop: Stop) -> None:
    chosen, lines = run.settings, loop.lines()
    try:
        _describe(run, trainer)
        if chosen.steps in run.history.validations:
            say("The run has finished. A larger --steps takes it further.")
        else:
            show_progress(lines, run.history.steps, chosen.steps, chosen.batch * chosen.context * run.ranks)
    except OSError as error:  # if it is the terminal or the pipe that has gone, the run can still be saved
        stop.signal = stop.signal or signal.SIGPIPE
        with contextlib.suppress(KeyboardInterrupt):  # that is how it stops before its first step
            collections.deque(lines, maxlen=0)
        if error.filename or error.errno not in (errno.EPIPE, errno.EIO):
            raise
        discard_output()


def _describe(run: Run, trainer: Trainer) -> None:
    chosen, files = run.settings, run.text["names"]
    name = text.listed(files) if files else "Python's language reference"
    length = len(trainer.corpus.train) + len(trainer.corpus.validation)
    say(f"Text:  {name}, {length:,} {run.tokenizer.unit}s, a vocabulary of {len(run.tokenizer.pieces):,}")
    how = f"{'eager' if chosen.eager else 'compiled'} on {trainer.device}"
    say(f"Model: {chosen.preset}, {recipe.parameters(run.config):,} parameters, {how}")
    if mg.distributed.is_initialized():
        say(f"Ranks: {run.ranks}, by {mg.distributed.get_backend().upper()}, each with a batch of {chosen.batch}")
    if run.history.steps:
        say(f"Resumed at step {run.history.steps:,} of {chosen.steps:,}")


def _say_stopped(run: Run, folder: Folder | None) -> None:
    if folder and folder.saved is not None:
        stopped = "Stopped and saved" if folder.saved == run.history.steps else "Stopped. The last save was"
        with contextlib.suppress(OSError):  # the Ctrl-C has also ended a reader such as tee, and maybe the terminal
            say(f"{stopped} at step {folder.saved:,}. {_way_on(run, folder)}", file=sys.stderr)


def _conclude(run: Run, folder: Path) -> None:
    last, kept = run.history.validations[run.settings.steps], (folder / BEST_NAME).exists()
    best = run.history.best if kept and run.history.best else last
    how = f"at step {best.step:,} after {best.seconds:.1f} s, over {'the whole' if best.whole else 'a sample of the'}"
    say(f"Trained for {last.seconds:.1f} s. Best validation loss {best.loss:.4f}, {how} split")
    names = [FILE_NAME, BEST_NAME, METRICS_NAME, PLOT_NAME] if kept else [FILE_NAME, METRICS_NAME, PLOT_NAME]
    say(f"Validation loss {last.loss:.4f}. Saved {', '.join(names)} in {folder}")
    say(f"For more text: minigrad generate --model {shlex.quote(str(folder))} --prompt TEXT")


def _sample(run: Run, trainer: Trainer, folder: Path) -> None:
    """From the weights that `minigrad generate` would use."""
    if run.history.best and run.history.best.step != run.history.steps and (folder / BEST_NAME).exists():
        trainer.model.load_state_dict(checkpoint.load_model(folder / BEST_NAME)[1].state_dict())
    say("\nSample:")
    start = trainer.corpus.train[: min(PROMPT_TOKENS, run.settings.context)]
    prompt = "".join(run.tokenizer.decode(start))
    prompt = prompt[:-1] if prompt[1:].endswith("\ufffd") else prompt
    options = {"temperature": SAMPLE_TEMPERATURE, "seed": run.settings.seed, "eager": run.settings.eager}
    continue_text(trainer.model, run.tokenizer, prompt, SAMPLE_TOKENS, **options)


def _way_on(run: Run, folder: Folder, options: str = "") -> str:
    """What is kept, and the command that resumes the run."""
    try:
        path = folder.path
    except ValueError as error:
        return str(error)
    launcher, kept = f"mpiexec -n {ranks.world.size} " if ranks.world.size > 1 else "", ""
    if earlier := waiting_runs(path):
        kept += f"What it overwrites stays in {', '.join(map(str, earlier))} until it finishes. "
    if (best := run.history.best) and best.step != folder.saved:
        kept += f"The best weights are those of step {best.step:,}, which --resume best goes back to. "
    return f"{kept}To go on: {launcher}minigrad train --out {shlex.quote(str(path))} --resume{options}"
