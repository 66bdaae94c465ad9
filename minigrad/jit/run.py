"""A re-run: a traced call that really happens. At each pause, and at the end, the pending ops are computed.

Mostly the cache has a plan for them. If it has none, they run op by op. Either way each Value that is still alive gets
its data, so the Python finds real tensors wherever it has put them. If the call was watched, it may leave a Replay.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from minigrad.autograd.nodes import label
from minigrad.base import place
from minigrad.compiler import Node, Var
from minigrad.core import Call, Cell, Edge, Observer, Placeholder, Tensor, Value, dispatch, intercepting, user_line
from minigrad.jit.arguments import Arguments
from minigrad.jit.originals import ORIGINAL_METHODS, replaced_methods
from minigrad.jit.plans.cache import Cache, CachedPlan
from minigrad.jit.plans.compiled_autograd import TapedPlan, WalkedNode, put_on_tape
from minigrad.jit.proof.watch import Watch
from minigrad.jit.recipe import recipe_for
from minigrad.jit.replay import Replay
from minigrad.jit.tracing.call_trace import CallTrace, Piece
from minigrad.jit.tracing.capture import collector_paused
from minigrad.jit.tracing.ending import Ending, wind_up
from minigrad.jit.tracing.errors import catches
from minigrad.jit.tracing.pending import Closed, Pending, Subgraph, between_ops, on_the_side, temporarily
from minigrad.jit.tracing.tapes import Subtape
from minigrad.memory import readers
from minigrad.plugins import Profiler, Tracer, is_tracing, untraced
from minigrad.plugins.tracing import SHAPE_FROM_DATA, CompileError


def is_followed() -> bool:
    """Must an outer trace or an observer see each op? Then a compiled function is called as it is."""
    return is_tracing() or Observer.current() is not None


class RealRun(CallTrace):
    is_real, opens = True, False
    has_earned = False  # have the shapes of the arguments just earned a plan?
    keeps_tape = False  # if not, the call becomes one node on the tape where it can

    def __init__(self, cache: Cache, arguments: Arguments | None = None, watch: Watch | None = None) -> None:
        super().__init__(arguments, cache.varying, watch)
        self.cache, self.subgraphs = cache, cache.subgraphs
        self.outermost, self.will_rerun = RealRun.call.__code__, watch is None
        self.replay: Replay | None = None  # that the call has led to
        self.planned = self.unplanned = 0  # how many ops ran in a plan, and op by op
        self.sizes = 0  # a hash of the shapes in all its pieces
        self._sized_piece: Pending | None = None  # the last one in which data decided a shape
        self.why_unplanned = self._last_pause = ""
        self._uncaught: IndexError | None = None  # an error that the wrong `except` may have swallowed
        self._collector = contextlib.ExitStack()
        self._profiler = Profiler.current()

    def call(self, function: Callable[[], Any]) -> Any:
        with self._collector, intercepting({Tracer: self}):
            # What is alive at the end is computed, and that must not depend on when the collector happens to run.
            self._collector.enter_context(collector_paused())
            try:
                with self.watch or contextlib.nullcontext():
                    result = function()
                if self._uncaught is not None:
                    raise self._uncaught
            except Exception:  # what it has done so far stands, as in a plain call
                self._compute(self.cut(), None)
                raise
            if Tracer.current() is self:
                self._end(wind_up(self, result))
        return result

    def checked(self, call: Call, inputs: list[Any]) -> list[Value]:
        """Check the call on the side. If it looks bad, it and all before it run op by op, so that no plan is built."""
        results = None
        with temporarily(self.watch, "looks_away", True) if self.watch else contextlib.nullcontext():
            if self.runs_users_code(call, inputs):
                looks_bad = (results := self._try_early(call, inputs)) is None
            else:
                looks_bad = self.indices.look_bad(call, inputs)
        if not looks_bad:
            values = super().checked(call, inputs)
            if results is not None:  # the next op that runs on the side may need them
                self.pending.known.update(zip(map(self.var, values), results, strict=True))
            return values
        self.must_rerun(why := f"{call.op.name} gets a value that looks bad")
        super().flush(why)
        self._compute(self.cut(), None)  # what came before it stands
        values = super().checked(call, inputs)
        self._compute(self.cut(), None)
        return values

    def _try_early(self, call: Call, inputs: list[Any]) -> list[Value] | None:
        """The results of the user's code, or None if it raises. It has no state, so it may run twice."""
        given, known = [self.pending.var(x) if type(x) is Value else x for x in inputs], self.pending.known
        with on_the_side():
            self.pending.compute([x for x in given if type(x) is Var])
            call.metas[0].device.synchronize()  # a GPU may have an error of an earlier call to report
            with contextlib.suppress(Exception):
                return dispatch.run(call, [known[x] if type(x) is Var else x for x in given])
        return None

    # Pauses

    def with_data(self, value: Value, wanted_for: str) -> Value:
        why = self.needs_data(wanted_for)
        if isinstance(value.data, Placeholder):
            self.flush(why)
        if wanted_for == SHAPE_FROM_DATA:
            self._sized_piece = self.pending
        return value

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
        super().flush(why)
        self._collector.close()  # the call may go on for long
        piece = self.cut(uncopied=True)
        try:
            self._compute(piece, self._plan_for(piece))
        except IndexError as error:  # of an earlier line, so the `except` around this one is not meant for it
            self._uncaught = error if catches(IndexError, RealRun.call.__code__) else None
            raise
        self._last_pause = place(user_line())

    def at_once(self, call: Call, inputs: list[Any]) -> list[Value]:
        if self.runs_users_code(call, inputs):
            with untraced():
                return dispatch.run(call, [x.computed() if type(x) is Value else x for x in inputs])
        with temporarily(self, "_uncaught", self._uncaught):  # the `except` around this line is meant for its error
            values = super().at_once(call, inputs)
        call.metas[0].device.synchronize()  # a GPU reports a bad index only now
        return values

    # The end

    def _end(self, ending: Ending) -> None:
        cached = None
        try:
            cached = self._plan_for(piece := self.cut(ending.fused_tape, uncopied=bool(ending.obstacle)))
        finally:
            if cached is None and ending.fused_tape:  # the tape stays as it is, so it needs its Values back
                ending.tape.replace_saved(Var, self.pending.stand_in)
        if cached is not None and self.watch is not None and (recipe := recipe_for(self, ending, piece)):
            self.replay = Replay(recipe, cached, self.watch, self.arguments)
        saved = self._compute(piece, cached)
        if self.keeps_tape and self.replay is None:
            return
        with untraced():
            if cached is not None and isinstance(cached.plan, TapedPlan):
                put_on_tape(cached.plan.node(saved, self._sources(ending.tape)), ending)
            elif ending.obstacle and self.planned > self.unplanned and ending.can_hide():
                sources, tape = self._sources(ending.tape), ending.tape
                traced = functools.partial(_traced, self.cache)  # the node must not hold `self`
                node = WalkedNode(downstream=tape.downstream(), roots=tape.roots, ends=tape.cut_off(), traced=traced)
                node.stand_for(label("compiled", True), sources, tape.root_metas)
                put_on_tape(node, ending)

    def _sources(self, tape: Subtape) -> list[Tensor]:
        """A tensor for each edge at which the call's tape ends."""
        metas: Any = {edge: meta for x in tape.nodes for edge, meta in zip(x.edges, x.input_metas, strict=False)}

        def source(edge: Edge) -> Tensor:
            x, meta = self.outside.get(edge), metas[edge]
            return Tensor._of(x._cell.value if x is not None and x.meta == meta else Value(None, meta), edge)

        return [*map(source, tape.sources)]

    # Computing a piece

    def _plan_for(self, piece: Piece) -> CachedPlan | None:
        if not piece.nodes and (self.paused or not piece.written):
            return None
        piece.after, piece.is_sized_by_data = self._last_pause, self._sized_piece is self.pending
        if self.paused:
            self.sizes = hash((self.sizes, *[node.outputs[0].meta.shape for node in piece.nodes]))
        has_earned, self.has_earned = self.has_earned, False  # after a pause, shapes may depend on data
        given = self.arguments.tensors
        weights = (x for x in self.found if type(x) is not Tensor and all(x is not y for y in given))
        with self._computing(piece):
            # Forget what was computed on the side, since a new plan needs that memory.
            self.pending.known = {var: x for x, var in self.pending.inputs.items() if var in self.pending.known}
            cached = self.cache.plan_for(piece, next(weights, None), has_earned)
        if isinstance(cached, str):
            self.unplanned, self.why_unplanned = self.unplanned + len(piece.nodes), cached
            return None
        self.planned += len(piece.nodes)
        return cached

    def _compute(self, piece: Piece, cached: CachedPlan | None) -> list[Value]:
        """Give each living Value its data, and begin the next piece. Returns what the plan saved for backward."""
        pending, saved = self.pending, []
        try:
            with self._computing(piece):
                if cached is None:
                    pending.fill_all()
                else:
                    saved = self._launch(piece, cached)
            pending.forget()
        finally:
            self.begin(Pending())
        return saved

    def _launch(self, piece: Piece, cached: CachedPlan) -> list[Value]:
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
            values, saved = cached.plan.run_saving([*cells.values()], [*piece.feeds.values()])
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

    @contextlib.contextmanager
    def _computing(self, piece: Piece) -> Iterator[None]:
        """Ops run with the profiles and kernels that held when the call began."""
        outside = between_ops({Profiler: self._profiler}, disabled=self._disabled)
        try:
            with readers.plan_lock, outside, _original_methods(piece.nodes):
                yield
        except Exception:  # as for a bad index. The tensors from outside are left as the piece found them.
            for cell, value in self.cells.items():
                if isinstance(cell.value.data, Placeholder):
                    cell.value = value
            for x, found in self.found.items():
                found.restore(x)
            raise


def _traced(cache: Cache, function: Callable[[], Any]) -> Any:
    return function() if is_followed() else RealRun(cache).call(function)


@contextlib.contextmanager
def _original_methods(nodes: list[Node]) -> Iterator[None]:
    """Put Tensor's own methods back for a block, if these nodes were noted before the user replaced one."""
    replaced = replaced_methods()
    if replaced and not any(type(x) is Subgraph or (type(x) is Closed and x.op.composite) for x in nodes):
        replaced = {}
    try:
        for name in replaced:
            setattr(Tensor, name, ORIGINAL_METHODS[name])
        yield
    finally:
        for name, method in replaced.items():
            setattr(Tensor, name, method)
