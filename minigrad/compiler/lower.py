"""Lowering: from a graph of ops to loops and calls.

Each value stays an expression for as long as it can, and grows as elementwise ops and views are applied to
it. It is stored in a buffer, by a loop, only for a reason, which is noted. Lowering stores generously, for
instance after every reduction, because `fuse` then joins loops and drops the stores that nobody needs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from minigrad.base import dtypes
from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Meta, Shape, contiguous_strides
from minigrad.base.window import Window
from minigrad.compiler import expr as exprs
from minigrad.compiler.backend import Backends
from minigrad.compiler.epilogue import Epilogue, find_epilogues
from minigrad.compiler.expr import Expr, GraphBuffer, load, nests
from minigrad.compiler.graph import Graph, Node, Origin, Var
from minigrad.compiler.loops import ExternCall, Loop, repeated
from minigrad.compiler.native import NativeKernel
from minigrad.core.modes import user_line
from minigrad.core.op import OPS

# The highest cost, in simple operations, at which an expression is...
RECOMPUTE_COST = 16  # computed again by each consumer, provided it reads at most one full-size tensor
BROADCAST_COST = 3  # computed again for each element it is broadcast to
TREE_COST = 64  # allowed to grow further
MASKED_PIECES = 4  # a cat of more pieces is stored piece by piece
RESULT = "{} is wanted after the call"


class Lazy(NamedTuple):
    expr: Expr
    origins: frozenset[Origin] = frozenset()

    def relaid(self, change: Callable[[Layout], Layout]) -> Lazy:
        return Lazy(self.expr.relaid(change), self.origins)


class Lowering:
    """After construction: `work` in program order, and a buffer for each graph input and output."""

    def __init__(self, graph: Graph, backends: Backends) -> None:
        self.backends = backends
        self.work: list[Loop | ExternCall] = []
        self.inputs = {var: GraphBuffer(var.meta, is_input=True, var=var) for var in graph.inputs}
        self._values = {var: Lazy(load(buffer)) for var, buffer in self.inputs.items()}
        self._views: dict[Var, Node] = {}
        self._checks: set[Hashable] = {None}  # one that repeats an earlier one cannot be the first to fail
        self._uses, self._results = _count_uses(graph), set(graph.outputs)
        epilogues = find_epilogues(graph, backends)
        absorbed = {var for each in epilogues.values() for var in each.inner}
        for node in graph.nodes:
            if node.outputs[0] in epilogues:
                self._matmul_with(epilogues[node.outputs[0]])
            elif node.outputs[0] not in absorbed:
                self._lower(node)
        self.outputs = [self._own_buffer(var) for var in graph.outputs]
        self.work = _without_dead_work(self.work, set(self.outputs))

    def _fusible(self, *metas: Meta) -> bool:
        return all(self.backends(meta.device).computes_in(meta.dtype) for meta in metas)

    def _fuses(self, node: Node) -> bool:
        metas = [var.meta for var in (*node.outputs, *node.operands)]
        one_expression = len(node.outputs) == 1 and not any(x is None for x in node.inputs)
        return one_expression and self._fusible(*metas) and self.backends(metas[0].device).fuses(node.op)

    def _lower(self, node: Node) -> None:
        out, kind = node.outputs[0], node.op.kind
        if kind == "constant" or not any(var.meta.numel for var in node.outputs):
            for var in node.outputs:
                self._values[var] = Lazy(load(GraphBuffer(var.meta, constant=node.attrs.get("array"), var=var)))
        elif kind in ("opaque", "transfer") or not self._fuses(node):
            self._call(node)
        elif kind == "view":
            self._views[out] = node
        else:
            lazy = getattr(self, f"_{kind}")(node, out.meta)
            if lazy.expr.kind != "load":
                lazy = _from(node, lazy.expr._replace(label=out.name) if lazy.expr.args else lazy.expr, lazy)
            self._values[out] = lazy
            if why := self._reason_to_store(out, lazy.expr):
                self._store(out, why)

    def _reason_to_store(self, var: Var, expr: Expr) -> str | None:
        if var in self._results:
            return RESULT
        if expr.checks_indices:
            return "{} holds indices, which are checked before they are used"
        if expr.cost > TREE_COST:
            return "the expression for {} grew too long"
        if self._uses[var] > 1:
            if var.meta.numel == 1 and expr.cost:  # so a chain of them, like the random counter, forms one kernel
                return "{} is a single number with several readers"
            large = sum(layout.distinct * 4 > var.meta.numel for _, layout in expr.loads())
            if large > 1 or expr.cost > RECOMPUTE_COST:
                return "{} is used more than once, and costs more to compute again than to read"
        return None

    # Reading and storing values

    def _chain(self, var: Var) -> list[Var]:
        """From the nearest value that is not a view, through the views, to `var`."""
        chain = [var]
        while chain[-1] not in self._values:
            chain.append(self._views[chain[-1]].operands[0])
        return chain[::-1]

    def _lazy(self, var: Var) -> Lazy:
        chain = self._chain(var)
        lazy = self._values[chain[0]]
        for parent, view in itertools.pairwise(chain):
            lazy = self._through(parent, _relayout(self._views[view]), view.meta.numel > parent.meta.numel, lazy)
        return lazy

    def _through(
        self, var: Var, change: Callable[[Layout], Layout], grows: bool = False, lazy: Lazy | None = None
    ) -> Lazy:
        """`var` seen through a view, which is pushed down to its loads if possible."""
        lazy = lazy or self._lazy(var)
        if grows and lazy.expr.cost > BROADCAST_COST:
            return self._store(var, "{} is broadcast, and would be computed again for each copy").relaid(change)
        try:
            return lazy.relaid(change)
        except NotStridedError:
            return self._store(var, "no strides describe the view that is taken of {}").relaid(change)

    def _store(self, var: Var, why: str) -> Lazy:
        """Make `var` a plain load of a whole buffer."""
        lazy = self._lazy(var)
        buffer = lazy.expr.buffer
        if buffer is None or lazy.expr != load(buffer) or buffer.meta.numel != var.meta.numel:
            buffer = GraphBuffer(var.meta, why, var=var)
            self.work.append(Loop(lazy.expr, var.meta.numel, None, buffer, _whole(var.meta), lazy.origins))
        self._values[var] = Lazy(load(buffer))
        return self._values[var]

    def _own_buffer(self, var: Var) -> GraphBuffer:
        """An output never stays in an input's memory, which the step may overwrite."""
        buffer = self._store(var, RESULT).expr.buffer
        assert buffer is not None
        if buffer.is_input:
            source, buffer = buffer, GraphBuffer(var.meta, RESULT, var=var)
            self.work.append(self.copy(source, buffer))
        return buffer

    def copy(self, source: GraphBuffer, target: GraphBuffer) -> Loop | ExternCall:
        meta, origin = target.meta, Origin(-1, "copy", user_line())
        if meta.numel and self._fusible(meta):
            return Loop(load(source), meta.numel, None, target, _whole(meta), frozenset([origin]))
        attrs = {"dtype": meta.dtype}
        node = Node(OPS["cast"], (), attrs, (), origin, meta.device.find_kernel("cast", [meta], attrs))
        return ExternCall(node, [_operand(load(source), meta)], [_operand(load(target), meta)], kernel=None)

    # One method for each kind of op

    def _fill(self, node: Node, meta: Meta) -> Lazy:
        return Lazy(exprs.constant(node.attrs["value"], meta.dtype))

    def _index(self, node: Node, meta: Meta) -> Lazy:
        return Lazy(exprs.index(_whole(meta), meta.dtype))

    def _elementwise(self, node: Node, meta: Meta) -> Lazy:
        def operand(x: Any) -> Lazy:
            if type(x) is not Var:
                dtype = dtypes.from_numpy(x.dtype) if isinstance(x, np.generic) else dtypes.result_type(meta, x)
                return Lazy(exprs.constant(x, dtypes.widened(dtype)))
            if x.meta.numel == meta.numel:
                return self._lazy(x)
            return self._through(x, lambda layout: layout.expand(x.meta.shape, meta.shape), grows=True)

        parts = [operand(x) for x in node.inputs]
        if not nests(set().union(*(part.expr.cuts() for part in parts))):
            for var in node.operands:
                self._store(var, "{} is combined with a value whose views walk memory another way")
            parts = [operand(x) for x in node.inputs]
        args = tuple(part.expr for part in parts)
        return _from(node, exprs.apply(node.op, node.attrs, meta.dtype, args), *parts)

    def _concat(self, node: Node, meta: Meta) -> Lazy:
        dim, pieces, start = node.attrs["dim"], [], 0
        for var in node.operands:
            if var.meta.numel:
                pieces.append((self._through(var, functools.partial(_split_check, var.meta.shape)), var.meta, start))
                start += var.meta.shape[dim]
        if len(pieces) <= MASKED_PIECES:
            with contextlib.suppress(NotStridedError):
                expr = _joined([(lazy.expr, piece.shape, start) for lazy, piece, start in pieces], dim, meta.shape)
                return _from(node, expr, *(lazy for lazy, _, _ in pieces))
        buffer = GraphBuffer(meta, "the pieces of {} are stored one by one", var=node.outputs[0])
        for lazy, piece, start in pieces:
            window = _whole(meta).slice(meta.shape, dim, start, piece.shape[dim])
            self.work.append(Loop(lazy.expr, piece.numel, None, buffer, window, lazy.origins | {node.origin}))
        return Lazy(load(buffer))

    def _reduction(self, node: Node, meta: Meta) -> Lazy:
        (var,), dims = node.operands, node.attrs["dims"]
        assert node.op.identity is not None
        shape, rows, columns = var.meta.shape, meta.numel, var.meta.numel // meta.numel
        identity = exprs.constant(node.op.identity(meta.dtype), meta.dtype)
        if columns <= 1:
            return self._lazy(var) if columns else Lazy(identity)
        order = (*(dim for dim in range(len(shape)) if dim not in dims), *dims)
        across = max(dim for dim, size in enumerate(shape) if size > 1) not in dims  # neighbouring rows are adjacent

        def reduce(body: Expr, result: Meta, length: int, why: str) -> Expr:
            numbers, label = exprs.numbers_in(node.attrs), node.outputs[0].name
            expr = Expr("reduce", result.dtype, (body, identity), node.op.name, node.op, numbers, label=label)
            buffer, store = GraphBuffer(result, why, var=node.outputs[0]), repeated(_whole(result), length)
            self.work.append(Loop(expr, result.numel * length, length, buffer, store, lazy.origins | {node.origin}))
            return load(buffer)

        if across and (folded := self._folded(node, identity)):
            columns = folded.meta.numel // rows
            lazy = Lazy(load(folded).relaid(functools.partial(_swap_leading, (columns, rows, 1))))
        else:
            lazy = self._through(var, lambda layout: layout.permute(shape, order))
        # A few long rows would leave most threads idle: reduce chunks first, then the chunks' results.
        while split := _chunked(lazy.expr, rows, columns, across, identity):
            body, parts, chunk = split
            if across:
                body = body.relaid(functools.partial(_swap_leading, (rows, parts, chunk)))
            partial = Meta((rows * parts,), dtypes.widened(meta.dtype), meta.device)
            body = reduce(body, partial, chunk, "{} is a long reduction, which runs in stages")
            lazy = Lazy(body.relaid(functools.partial(_swap_leading, (parts, rows, 1))) if across else body)
            columns = parts
        return Lazy(reduce(lazy.expr, meta, columns, "{} is a reduction, complete only at the end of its row"))

    def _folded(self, node: Node, identity: Expr) -> GraphBuffer | None:
        """The first stage of a reduction over the leading axes, in a loop that can join the kernel of its operand."""
        (var,), (out,), dims = node.operands, node.outputs, node.attrs["dims"]
        lazy, width, rows = self._lazy(var), out.meta.numel, var.meta.numel // out.meta.numel
        if math.prod(var.meta.shape[: max(dims) + 1]) != rows or not out.meta.dtype.is_floating_point:
            return None
        ideal, cuts = self.backends(out.meta.device).rows_to_combine(rows, width), lazy.expr.cuts() | {width}
        choices = [n for n in range(max(2, ideal // 2), 2 * ideal) if rows % n == 0 and nests(cuts | {n * width})]
        if not (run := min(choices, key=lambda n: abs(math.log(n / ideal)), default=0)) or run == rows:
            return None
        partial = Meta((rows // run * width,), dtypes.widened(out.meta.dtype), out.meta.device)
        buffer = GraphBuffer(partial, "{} combines many rows, which it does in stages", var=out)
        expr = Expr(
            "column_reduce", partial.dtype, (lazy.expr, identity), node.op.name, node.op, exprs.numbers_in(node.attrs)
        )
        store = Layout.of([(rows // run, width), (run, 0), (width, 1)])
        self.work.append(Loop(expr, var.meta.numel, width, buffer, store, lazy.origins | {node.origin}))
        return buffer

    def _matmul_with(self, epilogue: Epilogue) -> None:
        addend = self._store(epilogue.addend, "a matmul adds {} to its result").expr.buffer
        call = self._call(epilogue.matmul)
        assert addend is not None
        call.inputs.append(Window(addend, epilogue.window.shape, epilogue.window.dtype, epilogue.window.strides))
        call.absorbed, call.writes[0].var = epilogue.origins, epilogue.result
        self._values[epilogue.result] = self._values[epilogue.matmul.outputs[0]]

    def _call(self, node: Node) -> ExternCall:
        kernel = self.backends(node.outputs[-1].meta.device).kernel_for(node)
        if kernel and (check := kernel.checks(node)) not in self._checks:
            self._checks.add(check)
            node = node._replace(origin=node.origin._replace(checks=True))
        inputs = [self._operand(x, kernel, node.metas) if type(x) is Var else x for x in node.inputs]
        metas = [var.meta for var in node.outputs]
        strides = kernel.result_strides(inputs, metas) if kernel else [contiguous_strides(x.shape) for x in metas]
        results = [*map(_new_window, node.outputs, strides)]
        self.work.append(call := ExternCall(node, inputs, results, kernel))
        self._values.update((var, Lazy(_load(x))) for var, x in zip(node.outputs, results, strict=True))
        return call

    def _operand(self, var: Var, kernel: NativeKernel | None, metas: list[Any]) -> Window:
        """A window that the call can read. Store as early in the chain of views as will do, so that a value and
        its transpose share one buffer.
        """
        chain = self._chain(var)

        def fits(x: Window) -> bool:
            return kernel.can_read(x, metas) if kernel else x.is_contiguous

        def window(expr: Expr, at: int) -> Window | None:
            with contextlib.suppress(NotStridedError):
                for view in chain[at + 1 :]:
                    expr = expr.relaid(_relayout(self._views[view]))
                if expr.kind == "load" and not expr.args and fits(operand := _operand(expr, var.meta)):
                    return operand
            return None

        if found := window(self._values[chain[0]].expr, 0):
            return found
        at = next(at for at, link in enumerate(chain) if link is var or window(load(GraphBuffer(link.meta)), at))
        stored, why = chain[at], "a call reads {} from memory"
        if kernel and (strides := kernel.padded_strides(stored.meta.shape, metas)) != contiguous_strides(
            stored.meta.shape
        ):
            lazy, padded = self._lazy(stored), _new_window(stored, strides, why)
            if nests(lazy.expr.cuts() | padded.layout.cuts()) and (found := window(_load(padded), at)):
                self.work.append(Loop(lazy.expr, stored.meta.numel, None, padded.buffer, padded.layout, lazy.origins))
                self._values[stored] = Lazy(_load(padded))
                return found
        self._store(stored, why)
        return _operand(self._lazy(var).expr, var.meta)


def _count_uses(graph: Graph) -> Counter[Var]:
    """How many ops consume each value, looking through views. Calls count as one: the first has it stored."""
    uses, called = Counter(graph.outputs), set()
    for node in reversed(graph.nodes):
        out, is_view = node.outputs[0], node.op.kind == "view"
        for var in set(node.operands):
            if node.op.kind == "opaque" or (is_view and out in called):
                called.add(var)
            if node.op.kind != "opaque":
                uses[var] += uses[out] if is_view else 1
    return uses + Counter(called)


def _without_dead_work(work: list[Loop | ExternCall], live: set[GraphBuffer]) -> list[Loop | ExternCall]:
    """An empty result reads nothing, which can leave its operands unread."""
    kept = []
    for item in reversed(work):
        if live.intersection(item.writes):
            live |= item.reads
            kept.append(item)
    return kept[::-1]


def _from(node: Node, expr: Expr, *parts: Lazy) -> Lazy:
    return Lazy(expr, frozenset([node.origin]).union(*(part.origins for part in parts)))


def _whole(meta: Meta) -> Layout:
    return Layout.contiguous(meta.numel)


def _relayout(view: Node) -> Callable[[Layout], Layout]:
    relayout = view.op.relayout
    assert relayout is not None
    return lambda layout: relayout(layout, view.inputs[0].meta.shape, **view.attrs)


def _split_check(shape: Shape, layout: Layout) -> Layout:
    layout.split(shape)
    return layout


def _swap_leading(shape: Shape, layout: Layout) -> Layout:
    return layout.permute(shape, (1, 0, 2))


def _operand(expr: Expr, meta: Meta) -> Window:
    assert expr.buffer is not None and expr.layout is not None
    strides = expr.layout.strides(meta.shape) if meta.numel else (0,) * meta.ndim
    return Window(expr.buffer, meta.shape, meta.dtype, strides, expr.layout.offset)


def _load(window: Window) -> Expr:
    return load(window.buffer)._replace(layout=window.layout) if window.meta.numel else load(window.buffer)


def _new_window(var: Var, strides: Shape, why: str = "") -> Window:
    """A buffer for `var`. It is longer than the value if the strides leave gaps."""
    room = max((size * stride for size, stride in zip(var.meta.shape, strides, strict=True)), default=1)
    meta = var.meta if room == var.meta.numel or not var.meta.numel else var.meta.with_shape((room,))
    return Window(GraphBuffer(meta, why, var=var), var.meta.shape, var.meta.dtype, strides)


def _joined(pieces: list[tuple[Expr, Shape, int]], dim: int, shape: Shape) -> Expr:
    """One expression that picks among (expr, shape, start) pieces by the position along `dim`."""
    runs = [(size, int(d == dim)) for d, size in enumerate(shape)]
    position = exprs.index(Layout.of(runs), dtypes.int32 if shape[dim] < 2**31 else dtypes.int64)
    result = None
    for expr, piece, start in sorted(pieces, key=lambda piece: piece[0].kind != "constant"):
        bounds = (exprs.constant(bound, position.dtype) for bound in (start, start + piece[dim]))
        inside = Expr("in_range", dtypes.bool_, (position, *bounds), "inside", cost=1)
        stretch = functools.partial(_stretch, piece, dim, -start, shape[dim])
        shifted = expr.relaid(stretch).masked(inside)
        if result is None or (expr.kind == "constant" and expr == result):
            result = shifted
        else:
            result = Expr("select", expr.dtype, (inside, shifted, result), "cat", cost=2 + shifted.cost + result.cost)
    if result is None or not nests(result.cuts()):
        raise NotStridedError
    return result


def _stretch(shape: Shape, dim: int, start: int, length: int, layout: Layout) -> Layout:
    return layout.slice(shape, dim, start, length)


def _chunked(expr: Expr, rows: int, columns: int, across: bool, identity: Expr) -> tuple[Expr, int, int] | None:
    """The expression, the chunks a row and their length, if the rows should be cut into chunks."""
    if columns <= (256 if across and rows < 2**16 else 2**14 if rows < 128 else 2**17):
        return None
    ideal, cuts = (64 if across else 4096), expr.cuts() | {columns}
    lengths = [n for n in range(ideal // 4, ideal * 2 + 1) if columns % n == 0 and nests(cuts | {n})]
    if lengths:
        chunk = min(lengths, key=lambda n: abs(math.log(n / ideal)))
        return expr, columns // chunk, chunk
    parts = -(-columns // ideal)  # no divisor: pad the rows with the identity
    with contextlib.suppress(NotStridedError):
        padding = identity, (rows, parts * ideal - columns), columns
        padded = _joined([(expr, (rows, columns), 0), padding], 1, (rows, parts * ideal))
        if nests(padded.cuts() | {ideal}):
            return padded, parts, ideal
    return None
