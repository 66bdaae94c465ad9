"""A Trace is the interceptor that notes ops in place of running them. Each op becomes a Node of the compiler's graph.

Finding a call's plan takes only the list of its ops, so a real call notes `softmax` as one `Closed` node, which is
quick. Building a plan takes more. Then the trace *opens* each composite: it calls its forward, and keeps the ops that
this calls as the node's body.
"""

import copy
import functools
from dataclasses import replace
from types import CodeType
from typing import Any

import numpy as np

from minigrad.compiler import Node, Origin, Var
from minigrad.compiler.graph import defines_all, walk
from minigrad.core import Call, Value, dispatch, modes, user_line
from minigrad.core.op import Op
from minigrad.jit.originals import replaced_methods
from minigrad.jit.proof.plug_ins import hidden_plug_ins
from minigrad.jit.tracing.pending import Closed, Pending, temporarily
from minigrad.plugins import Tracer
from minigrad.plugins.profile import bytes_of


class Trace(Tracer):
    opens = True  # do all composites get their bodies at once?
    outermost: CodeType | None = None  # the code that calls the user's function. None wherever no op may cause a pause.

    def __init__(self) -> None:
        self._plug_ins = hidden_plug_ins()
        self._stateful = frozenset(x for x, has_state in self._plug_ins.items() if has_state)
        self._disabled = modes.disabled
        self._inside = False  # is a call being opened?
        self.begin(Pending())

    def begin(self, pending: Pending) -> None:
        """Start a piece: the ops up to the next pause."""
        self.pending, self._first_var, self._first_node = pending, pending.count, len(pending.nodes)
        self.inputs: dict[Value, Var] = {}
        self.eager_launches: dict[int, int] = {}  # by position: the bytes that eager mode would move, for reports

    @property
    def stateful(self) -> list[str]:
        """The user's code with state that built-in ops may call. If there is any, composites are opened at once."""
        return [f"Tensor.{name}" for name in replaced_methods()] or sorted(x.name for x in self._stateful)

    def run(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Note a call. `inputs` are Values, numbers and Nones."""
        op, kernel, attrs = call.op, call.kernel, call.attrs
        may_hide_something = not op.built_in or "index" in attrs or (op.composite and self.stateful)
        if not (may_hide_something or self.opens or self._inside or modes.disabled is not self._disabled):
            return self._note(Closed, call, inputs)
        outermost = self.outermost if kernel is None and may_hide_something else None  # may a part of it pause?
        with temporarily(self, "outermost", outermost), temporarily(self, "_inside", True):
            return self._open(call, inputs, is_pure=not may_hide_something)

    def _open(self, call: Call, inputs: list[Any], is_pure: bool) -> list[Value]:
        """Note a call with all that the compiler may use for it: its kernel, a body that can be fused, or both.

        A composite that `is_pure` is the library's own code, and does nothing but call ops on its inputs.
        """
        op, kernel = call.op, call.kernel
        if not op.composite and (kernel is None or op.kind == "opaque" or kernel.in_compiled == "never"):
            return self._primitive(call, inputs)
        if kernel is not None and (kernel.in_compiled == "always" or (op.composite and replaced_methods())):
            return self._primitive(replace(call, op=op.as_opaque), inputs)
        pending = self.pending
        first, position, first_value = len(pending.nodes), pending.position, len(pending.values)
        if op.composite:
            parts = [x._cell.value for x in dispatch.decompose(call, dispatch.as_tensors(inputs), False)]
            # The CPU has no shorter exp. There a changed op would only keep equal nodes from being merged.
            if op.short_exp and call.metas[0].device.type != "cpu" and op.short_exp(*(x.meta for x in inputs)):
                pending.nodes[first:] = map(_with_short_exp, pending.nodes[first:])
        else:
            parts = self._primitive(call, inputs)
        body = tuple(self.pending.nodes[first:])
        if kernel is not None:  # which eager mode would launch instead
            self.not_launched(position)
            results = self._primitive(replace(call, op=op.as_opaque), inputs)
            if self._stateful and any(self._stateful & {x.kernel, x.op} for x in walk(body)):
                return results  # as in eager mode, which does not call the code with state
            del results
            has_paused = self.pending is not pending or self._first_node > first
            if is_pure or not (has_paused or {*pending.alive(first_value)} - {*parts}):  # has it kept a tensor?
                self._enclose(body, parts)
        elif is_pure:
            self._note(Node, call, inputs)
            if not self._enclose(body, parts):
                pending.nodes.pop()
            pending.count -= len(call.metas)  # the node has the body's outputs, not these
        return parts

    def _enclose(self, body: tuple[Node, ...], results: list[Value]) -> bool:
        """Move the nodes that come just before the last one into it, if they are fit to be its body.

        They are not if they read a tensor that it does not, or if it returns an input. Then they stay in the trace.
        """
        nodes, outputs = self.pending.nodes, tuple([value.data for value in results])
        own = {*nodes[-1].operands, *(var for part in body for var in part.outputs)}
        makes_outputs = all(type(x) is Var for x in outputs) and defines_all(body, outputs)
        if is_fit := makes_outputs and all(own.issuperset(part.operands) for part in body):
            nodes[-len(body) - 1 :] = [nodes[-1]._replace(outputs=outputs, body=body)]
        return is_fit

    def _primitive(self, call: Call, inputs: list[Any]) -> list[Value]:
        if not call.op.built_in:  # the user may change a list later
            call = replace(call, attrs={name: _frozen(x) for name, x in call.attrs.items()})
        values = self._note(Node, call, inputs, call.op.checks_indices)
        if call.op.kind != "view":
            node = self.pending.nodes[-1]
            read, written = [var.meta.nbytes for var in node.operands], sum(meta.nbytes for meta in call.metas)
            self.eager_launches[node.origin.position] = bytes_of(call.op, read, written)
        return values

    def _note(self, kind: type[Node], call: Call, inputs: list[Any], checks: bool = False) -> list[Value]:
        pending, var, new = self.pending, self.var, tuple.__new__  # a named tuple's own constructor is slower
        operands = tuple([var(x) if type(x) is Value else x for x in inputs])
        outputs = tuple(map(pending.new_var, call.metas))
        origin = new(Origin, (pending.position, modes.within or call.op.name, user_line(), checks, ()))
        pending.nodes.append(new(kind, (call.op, operands, call.attrs, outputs, origin, call.kernel, ())))
        return [*map(pending.value_of, outputs)]

    def var(self, value: Value) -> Var:
        """The Var for a Value. One from outside, or from an earlier piece, becomes an input."""
        data = value.data
        if type(data) is Var and data.owner is self.pending and data.number >= self._first_var:
            return data
        if (var := self.inputs.get(value)) is None:
            var = self.inputs[value] = self.pending.var(value)
        return var

    def not_launched(self, first: int) -> None:
        """Eager mode would not run the nodes from this position on."""
        for position in range(first, self.pending.position):
            self.eager_launches.pop(position, None)


def _with_short_exp(node: Node) -> Node:
    """The node with the shorter exp. The choice is made for a node, so every kernel that computes it agrees."""
    return node._replace(op=_shortened(node.op), body=(*map(_with_short_exp, node.body),))


@functools.cache
def _shortened(op: Op) -> Op:
    formula = (op.expression or "").replace("mg_exp{f}", "mg_short_exp{f}")
    return op if formula == (op.expression or "") else replace(op, expression=formula)


def _frozen(attr: Any) -> Any:
    if type(attr) is tuple:
        return tuple(map(_frozen, attr))
    return copy.deepcopy(attr) if isinstance(attr, (list, dict, set, np.ndarray)) else attr
