"""`mg.viz.graph`, and what it returns."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

from minigrad.base import pytree
from minigrad.core.device import Device
from minigrad.core.tensor import Tensor
from minigrad.explain.naming import variables
from minigrad.nn import Module
from minigrad.plugins.devices import known_device
from minigrad.plugins.tracing import CompileError, is_tracing
from minigrad.viz import dot, page
from minigrad.viz.backward import Backward
from minigrad.viz.files import save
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

    def __init__(self, recording: Recording, view: str, depth: int | None, expand: Collection[str], fold: bool) -> None:
        self._recording, self._name, self._depth, self._expand, self._fold = recording, view, depth, expand, fold
        self._views: dict[str, View] = {}

    def _as(self, view: str) -> Graph:
        other = copy.copy(self)
        other._name = view
        return other

    @property
    def forward(self) -> Graph:
        """Ops, shapes, parameters and modules."""
        return self._as("forward")

    @property
    def backward(self) -> Graph:
        """The gradient's flow, and what each op saved for it."""
        return self._as("backward")

    @property
    def fusion(self) -> Graph:
        """The launches that `mg.compile` makes of the ops."""
        return self._as("fusion")

    def _view(self, name: str) -> tuple[View, frozenset[Box]]:
        if name not in self._views:
            self._views[name] = VIEWS[name](self._recording, self._fold)
        view = self._views[name]
        return view, view.tree.opened(view.budget, self._depth, self._expand, view.reveal)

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
    _check(view, names, depth)
    seen = _variables_around(sys._getframe(1))
    if callable(subject):
        own = vars(subject).get("_module", subject) if isinstance(subject, Module) else subject
        title = getattr(own, "__name__", type(own).__name__).strip("<>")
        recording = record(title, subject, (args, kwargs), seen, names, values)
    else:
        roots = pytree.flatten(subject, Tensor)[1]
        if not roots:
            raise TypeError(f"graph: expected a tensor, a function or a module, got {type(subject).__name__}")
        if args or kwargs:
            raise TypeError(f"graph: a tensor takes no arguments, got {', '.join(kwargs) or 'a second one'}")
        title = next((name for name, x in (*names.items(), *seen) if x is subject), "tensor")
        recording = record(title, Replay(roots, [*names.items(), *seen]), None, seen, names, values)
    recording.target = None if device is None else known_device(device)
    boxes = {name for call in recording.calls for x in call.scope for name in (x.name, recording.scope_names.get(x))}
    if unknown := [name for name in expand if name not in boxes]:
        choices = listed(sorted(filter(None, boxes), key=lambda name: (name[-1].isdigit(), name)), 20) or "none"
        raise ValueError(f"graph: expand opens modules and library functions ({choices}), but got {unknown[0]!r}")
    return Graph(recording, view, depth, expand, fold)


def _variables_around(frame: FrameType) -> list[tuple[str, Any]]:
    """Those of the caller, of its own callers in the same file, and that file's globals."""
    found, at = variables(frame), frame.f_back
    while at is not None and at.f_globals is frame.f_globals:
        found, at = found + variables(at), at.f_back
    return found + [(name, x) for name, x in frame.f_globals.items() if name[:1].isalpha()]


def _check(view: str, names: dict[str, Any], depth: int | None) -> None:
    if is_tracing():
        raise CompileError("graph: call it outside the function that is being compiled or drawn")
    if view not in VIEWS:
        raise ValueError(f"graph: view must be one of {', '.join(VIEWS)}, got {view!r}")
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"graph: depth must be a whole number of at least 0, got {depth!r}")
    for name, x in names.items():
        if not (isinstance(name, str) and isinstance(x, (Tensor, Module))):
            raise TypeError(f"graph: names maps strings to tensors or modules, got {name!r}: {type(x).__name__}")
