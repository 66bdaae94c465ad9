"""A trace that also learns what values are called, so that a report can say `h` and not %12.

Before each op it looks through the variables of the functions that are running. The user's own come first. A value
that only an op's code names gets that name after the op's: `attention.scores`. A gradient is named after its value.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from minigrad.base import Scope
from minigrad.base.source import is_users
from minigrad.compiler import Var
from minigrad.compiler.graph import walk
from minigrad.core import Call, Observer, Tensor, Value, modes, tape
from minigrad.explain.dry_run import DryRun
from minigrad.jit.arguments import Arguments
from minigrad.jit.proof.watch import Watch
from minigrad.jit.tracing.numbers import Site
from minigrad.plugins import Tracer, untraced

_DESCRIPTIVE = ("minigrad.ops.", "minigrad.optim.", "minigrad.nn.utils")  # library code with names worth having
OPS, LAYERS, USERS, MEMBERS, GIVEN = range(1, 6)  # whose name it is; a later one here replaces an earlier one
Named = list[tuple[str, Any]]  # variables, and what they hold


def variables(frame: FrameType) -> Named:
    """A frame's own variables, and the globals that its code mentions."""
    mentioned = [(name, frame.f_globals[name]) for name in frame.f_code.co_names if name in frame.f_globals]
    return [(name, x) for name, x in (*frame.f_locals.items(), *mentioned) if str(name)[:1].isalpha()]


class NamingTrace(DryRun):
    def __init__(self, arguments: Arguments | None, varying: frozenset[Site], watch: Watch | None) -> None:
        super().__init__(arguments, varying, watch)
        self.observer = Observer()  # through which the trace also sees its ops in the user's terms
        vars(self.observer).update(after=self.called, sent=self.sent)
        self.modules: dict[int, Any] = {}  # by id: those that were called, or held in a variable
        self.module_names: dict[int, str] = {}
        self.outside_names: dict[Tensor, str] = {}  # of real tensors
        self.ranks: dict[Var, int] = {}
        self._frames: dict[FrameType, tuple[int, str]] = {}  # where each was at the last look, and inside which op
        self._layers: dict[Scope, list[Var]] = {}  # the results of the ops that each module called itself
        self._made_in: dict[Var, str] = {}
        self._inputs_of: dict[tuple[int, int], Var] = {}  # by the time and output of a tape's edge
        self.outside_vars: dict[Tensor, Var] = {}
        self._gradients: dict[Var, Var] = {}  # of which value?

    def touch(self, x: Tensor) -> None:
        super().touch(x)
        if x in self.found and x not in self.outside_vars:
            self.outside_vars[x] = self.pending.var(x._cell.value)

    def _primitive(self, call: Call, inputs: list[Any]) -> list[Value]:
        self._look()
        values = super()._primitive(call, inputs)
        self._made_in.update((value.data, modes.within or "") for value in values)
        return values

    def before_cut(self) -> None:
        self._look()
        self._frames = {frame: (-1, within) for frame, (_, within) in self._frames.items()}

    def called(self, call: Call, inputs: list[Any], outputs: list[Value], node: tape.Node | None) -> None:
        if Tracer.current() is self and modes.scope and modes.scope[-1].module and call.op.name != "cast":
            self._layers.setdefault(modes.scope[-1], []).extend(map(self.pending.var, outputs))
        if node is not None:
            pairs = zip(node.edges, inputs, strict=True)
            self._inputs_of.update(((edge.node.time, edge.output), self.pending.var(x)) for edge, x in pairs if edge)

    def sent(self, node: tape.Node | None, edge: tape.Edge, gradient: Value, total: Value) -> None:
        if (value := self._inputs_of.get((edge.node.time, edge.output))) is not None:
            self._gradients[self.pending.var(total)] = value

    def _look(self) -> None:
        """Only at the frames that have moved on or ended since the last look, outermost first."""
        before, running = self._frames, []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not DryRun.call.__code__:
            if is_users(frame) or frame.f_globals["__name__"].startswith(_DESCRIPTIVE):
                running.append(frame)
            frame = frame.f_back
        self._frames = {frame: (frame.f_lasti, modes.within or "") for frame in reversed(running)}
        for frame, (at, within) in (self._frames | before).items():
            if frame not in before or frame.f_lasti != at or frame not in self._frames:
                self._read(frame, within or modes.within or "")
        for scope in modes.scope:
            if scope.module and (module := scope.module()) is not None:
                self.modules[id(module)] = module

    def learn(self, named: Iterable[tuple[str, Any]]) -> None:
        """Take the user's names for tensors and modules. The first name that a thing gets stays."""
        for name, x in named:
            if issubclass(type(x), Tensor):
                if x._maker is self.token:
                    self.offer(self.var_of(x), name, USERS)
                else:
                    self.outside_names.setdefault(x, name)
            elif hasattr(type(x), "named_modules") and hasattr(x, "_members"):
                self.modules[id(x)] = x
                if name != "self":
                    self.module_names.setdefault(id(x), name)

    def _read(self, frame: FrameType, within: str) -> None:
        if is_users(frame):
            return self.learn(variables(frame))
        if (code := frame.f_code).co_name.startswith("<"):  # a comprehension's variable says nothing
            return None
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for name, x in list(frame.f_locals.items()):
            if type(x) is dict and len(x) < 10:  # such as an optimizer's state
                for key, item in x.items():
                    if isinstance(item, Tensor) and type(key) is str:
                        self.outside_names.setdefault(item, key)
            elif isinstance(x, Tensor) and name not in parameters and self._made_in.get(self.var_of(x)) == within:
                self.offer(self.var_of(x), f"{within}.{name}".lstrip("."), OPS)

    def var_of(self, tensor: Tensor) -> Any:
        """For a tensor from outside that the trace has not touched, this is None."""
        value = tensor._cell.value
        return value.data if type(value.data) is Var else self.pending.inputs.get(value)

    def offer(self, var: Var | None, name: str, rank: int) -> None:
        if var is not None and self.ranks.get(var, 0) < rank:
            var.name, self.ranks[var] = name, rank

    def finish(self, result: Any) -> None:
        self._look()
        self._frames = {}

    def _end(self, *end: Any) -> None:
        super()._end(*end)
        self.give_names()

    def give_names(self) -> None:
        self._frames = {}
        with untraced():
            members = self._member_names()
            self._name_layers()
        for x, var in self.outside_vars.items():
            if name := members.get(x) or self.outside_names.get(x):
                self.offer(var, name, MEMBERS if x in members else USERS)
        self._spread()
        for gradient, value in self._gradients.items():
            if self.ranks.get(value, 0) >= LAYERS:
                self.offer(gradient, f"{value.name}.grad", LAYERS)
        self._spread()

    def _member_names(self) -> dict[Tensor, str]:
        """The path of each parameter and buffer in use. It starts with its module's name only if there are several."""
        inner = {id(part) for module in self.modules.values() for part in module.modules() if part is not module}
        found: dict[Tensor, tuple[int, str]] = {}
        for key, module in self.modules.items():
            for path, tensor in (*module.named_parameters(), *module.named_buffers()) if key not in inner else ():
                if tensor in self.outside_vars and tensor not in found:
                    found[tensor] = key, path
        prefixes = self.module_names if len({key for key, _ in found.values()}) > 1 else {}
        return {x: f"{prefixes[key]}.{path}" if key in prefixes else path for x, (key, path) in found.items()}

    def _name_layers(self) -> None:
        """The result of a layer such as Linear, which is one op, is called after the layer: `gate.out`."""
        names = {id(child): name for module in self.modules.values() for name, child in module.named_children()}
        for scope, results in self._layers.items():
            module: Any = scope.module and scope.module()
            if len(results) == 1 and not names.get(id(module), "0").isdigit() and not any(module.children()):
                self.offer(results[0], f"{names[id(module)]}.out", LAYERS)

    def _spread(self) -> None:
        """What simplifying or a mere change of shape makes of a value keeps its name."""
        for node in reversed([*walk(self.pending.nodes)]):
            var = node.outputs[0]
            if var.name and (node.only_reshapes or (node.op.is_cast and node.metas == [var.meta])):
                self.offer(node.inputs[0], var.name, self.ranks[var])
