"""`mg.viz.graph`, and what it returns."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from minigrad.base import pytree
from minigrad.base.files import write_bytes
from minigrad.core import Device, Tensor
from minigrad.explain.naming import variables
from minigrad.jit.arguments import Arguments
from minigrad.nn import Module
from minigrad.plugins import is_tracing, known_device
from minigrad.plugins.tracing import CompileError
from minigrad.viz import dot, page
from minigrad.viz.backward import Backward
from minigrad.viz.fold import Box
from minigrad.viz.forward import Forward
from minigrad.viz.fusion import Fusion
from minigrad.viz.model import Recording
from minigrad.viz.record import record
from minigrad.viz.replay import Replay
from minigrad.viz.scene import Scene, View, listed

VIEWS = {"forward": Forward, "backward": Backward, "fusion": Fusion}
FORMATS = ("svg", "png", "pdf", "dot", "html")


class Graph:
    """A picture in one of three views. `save` it, `print` it, or let a notebook show it."""

    def __init__(self, recording: Recording, views: Callable[[str], tuple[View, frozenset[Box]]], name: str) -> None:
        self._recording, self._view, self._name = recording, views, name

    @property
    def forward(self) -> Graph:
        """Ops, shapes, parameters and modules."""
        return Graph(self._recording, self._view, "forward")

    @property
    def backward(self) -> Graph:
        """The gradient's flow, and what each op saved for it."""
        return Graph(self._recording, self._view, "backward")

    @property
    def fusion(self) -> Graph:
        """The launches that `mg.compile` makes of the ops."""
        return Graph(self._recording, self._view, "fusion")

    def _scene(self) -> Scene:
        view, opened = self._view(self._name)
        return view.scene(opened)

    def _render(self, format: str) -> bytes:
        if format == "html":
            return page.build(self._recording, self._view, self._name).encode()
        source = dot.to_dot(self._scene())
        return source.encode() if format == "dot" else dot.render(source, format)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write .svg, .png, .pdf or .dot; or .html, a page with all three views that opens at this one."""
        return save(path, FORMATS, self._render)

    def __str__(self) -> str:
        return str(self._scene())

    __repr__ = __str__

    def _repr_svg_(self) -> str | None:
        """Without a layout engine, a notebook shows the text form."""
        try:
            return self._render("svg").decode()
        except dot.NoLayoutError as error:
            print(error, file=sys.stderr)
            return None


def graph(
    subject: Any,
    /,
    *args: Any,
    view: str = "forward",
    names: Mapping[str, Any] | None = None,
    values: bool | None = None,
    device: str | Device | None = None,
    depth: int | None = None,
    expand: Collection[str] = (),
    fold: bool = True,
    **kwargs: Any,
) -> Graph:
    """Draw the tape behind a tensor (or several), or a function or module called with the other arguments.

    No weight, gradient or random state changes.

    view:   "forward", "backward" or "fusion".
    names:  {name: tensor or module}. Without it, things are called as the variables that hold them.
    values: whether to run the ops, for values and gradient norms. By default, only if that is cheap.
    device: the device that the fusion view is for, and that stands for "meta". It need not be present.
    depth:  how many levels of modules to open. By default, as many as fit on a screen.
    expand: the names or classes of further boxes to open, such as "cross_entropy".
    fold:   whether repeated layers are drawn once.
    """
    names, expand = dict(names or {}), [expand] if isinstance(expand, str) else list(expand)
    if is_tracing():
        raise CompileError("graph: call it outside the function that is being compiled or drawn")
    if view not in VIEWS:
        raise ValueError(f"graph: view must be one of {', '.join(VIEWS)}, got {view!r}")
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"graph: depth must be a whole number of at least 0, got {depth!r}")
    for name, x in names.items():
        if not (isinstance(name, str) and isinstance(x, (Tensor, Module))):
            raise TypeError(f"graph: names maps strings to tensors or modules, got {name!r}: {type(x).__name__}")
    given, seen = [*names.items()], _variables_around(sys._getframe(1))
    if callable(subject):
        own = vars(subject).get("_module", subject) if isinstance(subject, Module) else subject
        title = getattr(own, "__name__", type(own).__name__).strip("<>")
        recording = record(title, subject, Arguments(args, kwargs), seen, given, values)
    else:
        roots = pytree.flatten(subject, Tensor)[1]
        if not roots:
            raise TypeError(f"graph: expected a tensor, a function or a module, got {type(subject).__name__}")
        if args or kwargs:
            raise TypeError(f"graph: a tensor takes no arguments, got {', '.join(kwargs) or 'a second one'}")
        title = next((name for name, x in given + seen if x is subject), "tensor")
        recording = record(title, Replay(roots, given + seen), None, seen, given, values)
    recording.target = None if device is None else known_device(device)
    boxes = {*recording.scope_names.values(), *(scope.name for scope in recording.scope_names)}
    if unknown := [name for name in expand if name not in boxes]:
        choices = listed(sorted(filter(None, boxes), key=lambda name: (name[-1].isdigit(), name)), 20) or "none"
        raise ValueError(f"graph: expand opens modules and library functions ({choices}), but got {unknown[0]!r}")

    @functools.cache
    def view_named(name: str) -> tuple[View, frozenset[Box]]:
        made = VIEWS[name](recording, fold)
        return made, made.tree.opened(made.budget, depth, expand, made.reveal)

    return Graph(recording, view_named, view)


def _variables_around(frame: FrameType) -> list[tuple[str, Any]]:
    """Those of the caller, of its own callers in the same file, and that file's globals."""
    found, at = variables(frame), frame.f_back
    while at is not None and at.f_globals is frame.f_globals:
        found, at = found + variables(at), at.f_back
    return found + [(name, x) for name, x in frame.f_globals.items() if name[:1].isalpha()]


def save(path: str | os.PathLike[str], formats: Collection[str], render: Callable[[str], bytes]) -> Path:
    """In the format that the file's name asks for."""
    if (suffix := Path(path).suffix.lower()[1:]) not in formats:
        raise ValueError(f"the file's name must end in one of .{', .'.join(formats)}, got {os.fspath(path)!r}")
    if not Path(path).resolve().parent.is_dir():
        raise FileNotFoundError(2, "there is no such folder", os.fspath(Path(path).parent))
    if Path(path).is_dir():
        raise IsADirectoryError(21, "it is a folder", os.fspath(path))
    write_bytes(path, render(suffix))
    return Path(path)
