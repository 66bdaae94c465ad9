"""A traced call that really happens: at each pause, and at the end, the pending ops are computed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from minigrad.autograd.nodes import CustomNode, label
from minigrad.base.text import place
from minigrad.compiler.graph import Var
from minigrad.core import dispatch
from minigrad.core.execute import Call
from minigrad.core.intercept import Observer, intercepting
from minigrad.core.modes import modes, user_line
from minigrad.core.tape import Edge
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Placeholder, Value
from minigrad.jit import threads
from minigrad.jit.plans.cache import Cache, CachedPlan
from minigrad.jit.plans.compiled_autograd import TapedPlan, WalkedNode, put_on_tape
from minigrad.jit.proof.watch import Watch
from minigrad.jit.tracing.at_once import catches
from minigrad.jit.tracing.call_trace import CallTrace
from minigrad.jit.tracing.capture import collector_paused
from minigrad.jit.tracing.ending import Leftovers, can_hide, wind_up
from minigrad.jit.tracing.methods import original_methods
from minigrad.jit.tracing.pending import Pending, between_ops
from minigrad.jit.tracing.trace import Piece
from minigrad.plugins.profile import Profiler
from minigrad.plugins.tracing import CompileError, Tracer, is_tracing, untraced


class Run(CallTrace):
    is_real = True

    def __init__(self, cache: Cache, watch: Watch | None, fullgraph: bool, has_earned: bool) -> None:
        super().__init__(cache.varying, watch)
        self.cache, self.subgraphs, self.fullgraph, self.has_earned = cache, cache.subgraphs, fullgraph, has_earned
        self.outermost, self.will_rerun = Run.call.__code__, watch is None
        self.paused = self._last_pause = ""  # where it first did, and why; where it last did
        self.planned = self.unplanned = 0  # how many ops ran in a plan, and op by op
        self.why_unplanned = ""
        self._uncaught: IndexError | None = None
        self.keeps_tape = False  # if not, the call becomes one node where it can
        self._collector = contextlib.ExitStack()
        self._outer = {Profiler: Profiler.current()}, modes.disabled

    def call(
        self, function: Callable[[], Any], ended: Callable[[Any, Piece, CachedPlan, Leftovers], None] | None
    ) -> Any:
        """`ended` is shown a call that a single plan can repeat, just before that plan runs."""
        with self._collector, intercepting({Tracer: self}):
            # What is alive at the end is computed, and that must not depend on when the collector happens to run.
            self._collector.enter_context(collector_paused())
            try:
                with self.watch or contextlib.nullcontext():
                    result = function()
            except Exception:  # what it has done so far stands, as in a plain call
                self._compute(self.cut(), None)
                raise
            if self._uncaught is not None:
                self._compute(self.cut(), None)
                raise self._uncaught
            if Tracer.current() is self:
                self._end(result, ended)
        return result

    def checked(self, call: Call, inputs: list[Any]) -> list[Value]:
        """A bad batch builds no plan: all up to the op, and the op itself, run one by one."""
        results = None
        with self.watch.looking_away() if self.watch else contextlib.nullcontext():
            if self.runs_users_code(call, inputs):
                looks_bad = (results := self._on_the_side(call, inputs)) is None
            else:
                looks_bad = self.indices.look_bad(call, inputs)
        if not looks_bad:
            values = super().checked(call, inputs)
            if results is not None:  # the next op that runs on the side may need them
                self.pending.known.update(zip(map(self.var, values), results, strict=True))
            return values
        self.must_rerun(why := f"{call.op.name} gets a value that looks bad")
        self.paused = self.paused or f"{place(user_line())}: {why}"
        self._compute(self.cut(), None)  # what came before it stands
        values = super().checked(call, inputs)
        self._compute(self.cut(), None)
        return values

    def _on_the_side(self, call: Call, inputs: list[Any]) -> list[Value] | None:
        """The results of the user's code, or None if it raises. It has no state, so it may run twice."""
        given, known = [self.pending.var(x) if type(x) is Value else x for x in inputs], self.pending.known
        with between_ops({Profiler: None}):
            self.pending.compute([x for x in given if type(x) is Var])
            call.metas[0].device.synchronize()  # a GPU may have an error of an earlier call to report
            with contextlib.suppress(Exception):
                return dispatch.run(call, [known[x] if type(x) is Var else x for x in given])
        return None

    # Pauses

    def data_of(self, value: Value, wanted_for: str) -> Any:
        why = self.needs_data(wanted_for)
        if isinstance(value.data, Placeholder):
            self.flush(why)
        return value.data

    def text_of(self, x: Tensor) -> str:
        self.must_rerun("it prints a tensor")
        if isinstance(x._cell.value.data, Placeholder):
            self.flush("it prints a tensor")
        with untraced():
            return Tensor.__repr__(x)

    def pause(self, why: str) -> None:
        if self.fullgraph:
            raise CompileError(f"{user_line()}: {why} makes the function pause, which fullgraph=True forbids")
        self.must_rerun(f"it calls {why}")
        self.flush(f"it calls {why}")

    def stop(self, why: str) -> None:
        self.pause(why)
        Tracer.swap(None)

    def flush(self, why: str) -> None:
        self.paused = self.paused or f"{place(user_line())}: {why}"
        self._collector.close()  # the call may go on for long
        piece = self.cut(housed=True)
        try:
            self._compute(piece, self._entry_for(piece))
        except IndexError as error:  # of an earlier line, so the `except` around this one is not meant for it
            self._uncaught = error if catches(IndexError, Run.call.__code__) else None
            raise
        self._last_pause = place(user_line())

    def at_once(self, call: Call, inputs: list[Any]) -> list[Value]:
        if self.runs_users_code(call, inputs):
            with untraced():
                return dispatch.run(call, [x.computed() if type(x) is Value else x for x in inputs])
        uncaught = self._uncaught
        try:
            values = super().at_once(call, inputs)
        finally:
            self._uncaught = uncaught
        call.metas[0].device.synchronize()  # a GPU reports a bad index only now
        return values

    # The end

    def _end(self, result: Any, ended: Callable[..., None] | None) -> None:
        left, tape, obstacle = wind_up(self, bool(self.paused), result)
        entry = None
        try:
            entry = self._entry_for(piece := self.cut(tape, housed=bool(obstacle)))
        finally:
            if tape is not None and entry is None:  # the tape stays as it is
                tape.replace_saved(Var, self.pending.stand_in)
        if entry is not None and ended is not None and not self.paused:
            ended(result, piece, entry, left)
        saved = self._compute(piece, entry)
        if self.keeps_tape:
            return
        with untraced():
            if entry is not None and isinstance(entry.plan, TapedPlan):
                put_on_tape(entry.plan.node(saved, self._sources(left)), left.tape, left.differentiable)
            elif obstacle and self.planned > self.unplanned and can_hide(left, result):
                put_on_tape(self._walked_node(left), left.tape, left.differentiable)

    def _sources(self, left: Leftovers) -> list[Tensor]:
        """A tensor for each edge at which the call's tape ends."""
        metas = {
            edge: meta for node in left.tape.nodes for edge, meta in zip(node.edges, node.input_metas, strict=False)
        }

        def source(edge: Edge) -> Tensor:
            x, meta = self.outside.get(edge), metas[edge]
            assert meta is not None
            return Tensor._of(x._cell.value if x is not None and x.meta == meta else Value(None, meta), edge)

        return [*map(source, left.tape.sources)]

    def _walked_node(self, left: Leftovers) -> CustomNode:
        cache, tape = self.cache, left.tape

        def traced(function: Callable[[], Any]) -> Any:
            if is_tracing() or Observer.current() is not None:
                return function()
            return Run(cache, None, fullgraph=False, has_earned=False).call(function, None)

        sources, downstream = self._sources(left), tape.downstream()
        node = WalkedNode(downstream=downstream, roots=tape.roots, ends=tape.cut_off(), traced=traced)
        node.stand_for(label("compiled", True), sources, tape.root_metas)
        return node

    # Computing a piece

    def _entry_for(self, piece: Piece) -> CachedPlan | None:
        if not piece.nodes and (self.paused or not piece.written):
            return None
        piece.after = self._last_pause
        has_earned, self.has_earned = self.has_earned, False  # after a pause, shapes may depend on data
        weights = (x for x in self.found if type(x) is not Tensor and all(x is not y for y in self.arguments))
        try:
            with threads.plan_lock, self._as_outside(), original_methods(piece.nodes):
                self.pending.drop_early_values()  # a new plan needs their memory
                entry = self.cache.entry_for(piece, next(weights, None), has_earned)
        except Exception:
            self._take_back()
            raise
        if isinstance(entry, str):
            self.unplanned, self.why_unplanned = self.unplanned + len(piece.nodes), entry
            return None
        self.planned += len(piece.nodes)
        return entry

    def _compute(self, piece: Piece, entry: CachedPlan | None) -> list[Value]:
        """Give each living Value its data, and begin the next piece. Returns what the plan saved for backward."""
        pending, saved = self.pending, []
        try:
            with threads.plan_lock, self._as_outside(), original_methods(piece.nodes):
                if entry is None:
                    pending.fill_all()
                else:
                    saved = self._launch(piece, entry)
            pending.forget()
        except Exception:
            self._take_back()
            raise
        finally:
            self.begin(Pending())
        return saved

    def _launch(self, piece: Piece, entry: CachedPlan) -> list[Value]:
        """The plan works on cells of its own, since another thread may be using the tensors meanwhile."""
        pending, cells = self.pending, dict(zip(piece.cells, map(Cell, piece.values), strict=True))
        for var, cell in cells.items():
            cell.static = piece.cells[var].static
        # An old Value that is still alive is copied before its memory is overwritten, so the trace lets go of them.
        for var in piece.written:
            del self.cells[piece.cells[var]]
        read = [(cell.value, cell) for var, cell in cells.items() if var not in piece.written]
        self.inputs, self._held, pending.inputs, pending.known, piece.values = {}, set(), {}, {}, []
        try:
            values, saved = entry.plan.run_saving([*cells.values()], [*piece.feeds.values()])
        except BaseException:  # what does not depend on the failure can still be computed, if it is asked for
            pending.known = {var: cell.value for var, cell in cells.items()} | piece.feeds
            for var in piece.written:
                piece.cells[var].value = cells[var].value
            raise
        for value, cell in read:
            if cell.value is not value:  # it has moved into a StaticBuffer
                value.become(cell.value)
        for var, cell in piece.cells.items():
            cell.static = cells[var].static
            if var in piece.written and cell.value.data is piece.written[var]:
                cell.value = cells[var].value
        computed = dict(zip(piece.results, values, strict=False))
        computed.update((new, cells[old].value) for old, new in piece.written.items())
        for value in pending.alive():
            value.become(computed[value.data])
        return saved

    def _as_outside(self) -> intercepting:
        """The profiles and the kernels that held when the call began."""
        profiler, disabled = self._outer
        return between_ops(profiler, disabled=disabled)

    def _take_back(self) -> None:
        """An op has failed, say on a bad index. The tensors from outside are left as the piece found them."""
        for cell, value in self.cells.items():
            if isinstance(cell.value.data, Placeholder):
                cell.value = value
        for x, found in self.found.items():
            found.restore(x)
