"""A compiled function's plans, and the rule by which a kind of call earns one.

Building a plan takes as long as dozens of calls. A new sequence of ops gets one at once, since a program has few of
those. But it may have endless shapes, as when each batch has another length. So a call that differs from an earlier one
only in its shapes runs op by op until it has come back often enough, and so do ops whose shapes depend on data. The
rule counts calls and reads no clock, so a program gets the same plans, and rounds alike, in every run.
"""

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from minigrad.base import place
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler import Backend, Node, Var
from minigrad.compiler.graph import walk
from minigrad.compiler.passes import PASSES
from minigrad.core import Tensor, modes
from minigrad.jit.history import History, difference
from minigrad.jit.plans.compiled_autograd import TapedPlan
from minigrad.jit.plans.opening import captured
from minigrad.jit.plans.plan import Plan
from minigrad.jit.proof.plug_ins import is_from_plug_in
from minigrad.jit.recent import remember, without
from minigrad.jit.tracing import numbers
from minigrad.jit.tracing.call_trace import Piece, Subgraphs
from minigrad.jit.tracing.capture import Capture
from minigrad.jit.tracing.pending import Closed, Subgraph
from minigrad.jit.tracing.tapes import attrs_key
from minigrad.rewrites import REWRITES

MAX_PLANS = 16
FREE_PLANS = 8  # how many new sequences of ops get a plan without earning it
OFTEN, VERY_OFTEN = 8, 128  # how many calls earn a plan: within a short time, or in all
REMEMBERED = 1024  # how many kinds of call are being counted


@dataclass(eq=False)
class CachedPlan:
    plan: Plan
    nodes: list[Node]  # of the piece that it was built for
    hashes: tuple[int, int]  # of its primitives, for `explain`
    settings: list[tuple[Backend, Hashable]]  # that it was built with
    passes: list[Any]  # likewise
    has_collective: bool
    used: int = 0  # at which call it last ran; -1 once it has been dropped
    owner: weakref.ref[Tensor] | None = None  # the first weight that it was last run with

    def applies(self) -> bool:
        is_current = self.used >= 0 and self.passes == REWRITES + PASSES
        return is_current and all(backend.settings() == then for backend, then in self.settings)

    def failed_cleanly(self, error: Exception) -> bool:
        """Is the error this run's own, from before it changed anything or met other ranks? Then it may be redone."""
        if self.has_collective:
            return False
        if (is_from_op := is_from_plug_in(error)) is not None:
            return is_from_op  # other code of the user's is a signal's handler, which can come after a write
        backends = [backend for backend, _ in self.settings]
        if isinstance(error, IndexError):
            return not any(backend.reports_late for backend in backends)
        return any(isinstance(error, x.refusals) for x in backends) and not isinstance(error, MemoryError)


class Cache:
    def __init__(self, every_shape: bool, history: History) -> None:
        self.calls = 0
        self.varying: frozenset[numbers.Site] = frozenset()  # where numbers have changed from call to call
        self.subgraphs: Subgraphs = {}
        self._every_shape, self._history = every_shape, history
        self._earned = 0  # how many plans have been earned
        self._lifted = ""  # which number has begun to vary since the last plan was built
        self._plans: dict[Hashable, list[CachedPlan]] = {}
        self._forms: dict[Hashable, list[Node]] = {}  # for each sequence of ops, the last piece that had no plan
        self._counts: dict[int, tuple[int, int]] = {}  # by a kind's hash: the first call that had it, and how many

    @property
    def plans(self) -> list[CachedPlan]:
        return [cached for plans in self._plans.values() for cached in plans]

    def would_earn(self, kind: Hashable) -> bool:
        """With one more call, has this kind come often, and does it make up a fair share of the calls?"""
        first, count = self._counts.get(hash(kind), (self.calls, 0))
        count, needed = count + 1, min(OFTEN << self._earned // 4, VERY_OFTEN)  # each plan makes the next dearer
        return self._every_shape or count >= VERY_OFTEN or (count >= needed and 16 * count >= self.calls - first)

    def earns(self, kind: Hashable) -> bool:
        """Count a call of this kind, and tell whether it gets a plan."""
        has_earned, (first, count) = self.would_earn(kind), self._counts.pop(hash(kind), (self.calls, 0))
        if not has_earned:
            remember(self._counts, hash(kind), (first, count + 1), REMEMBERED)
            return False
        if len(plans := self.plans) >= MAX_PLANS and min(cached.used for cached in plans) >= first:
            return False  # every plan has been used meanwhile, and one that made room would only be built again
        self._earned += 1
        return True

    def plan_for(self, piece: Piece, owner: Tensor | None, has_earned: bool) -> CachedPlan | str:
        """The piece's plan, built if need be, or why it has none. `owner` is the first weight that the piece uses."""
        key = _key(piece)
        known = [cached for cached in self._plans.get(key, ()) if cached.applies()]
        owners = [cached.owner and cached.owner() for cached in known]
        cached = next((known[i] for wanted in (owner, None) for i, x in enumerate(owners) if x is wanted), None)
        if cached is None and known:  # other weights live in its memory, and would have to move out at each call
            has_room = len(self.plans) < MAX_PLANS
            if not (has_room and (len(self.plans) < FREE_PLANS or self.earns((key, id(owner))))):
                cached = known[0]
        elif cached is None and (why := self._why_not(piece, key, has_earned)):
            return why
        cached = cached or self._build(piece, key, bool(known))
        cached.used, cached.owner = self.calls, None if owner is None else weakref.ref(owner)
        return cached

    def _why_not(self, piece: Piece, key: Hashable, has_earned: bool) -> str:
        """Why the piece gets no plan yet, or "" if it does."""
        devices = {var.meta.device for var in (*piece.feeds, *piece.cells, *(x.outputs[0] for x in piece.nodes))}
        if lacking := [device for device in devices if device.backend() is None]:
            return f"the {lacking[0]} device builds no plans"
        last = self._forms.get(form := _form(piece))
        remember(self._forms, form, piece.nodes, 4 * MAX_PLANS)
        if last is not None and (sites := numbers.changed_sites(last, piece.nodes) - self.varying):
            self.varying |= sites
            source, op = min(sites)
            what = "that is made a tensor" if op in ("full", "constant") else f"in {op}"
            self._lifted = f"a number {what} at {place(source)} changes"
            return f"{self._lifted}; from now on it is an argument of its kernel"
        is_free = last is None and len(self.plans) < FREE_PLANS and not piece.is_sized_by_data
        if has_earned or is_free or self.earns(key):
            return ""
        return f"this kind of call has not come often enough to earn a plan ({self._news(piece)})"

    def _build(self, piece: Piece, key: Hashable, for_other_weights: bool) -> CachedPlan:
        why = "the same ops on other weights" if for_other_weights else self._news(piece)
        if self._lifted:
            why, self._lifted = f"{self._lifted}, and is now an argument of its kernel", ""
        if len(plans := self.plans) >= MAX_PLANS:
            min(plans, key=lambda cached: cached.used).used = -1
            self._plans = without(self._plans, lambda cached: cached.used < 0)
        capture, backward = captured(piece)
        if backward is not None:
            plan: Plan = TapedPlan(capture, piece, backward, self._history.built)
        else:
            plan = Plan(capture, [*piece.cells.values()], piece.values)
        nodes = [*walk(capture.graph.nodes)]
        devices = {var.meta.device for var in (*capture.graph.inputs, *(node.outputs[0] for node in nodes))}
        settings = [(device.backend(), device.backend().settings()) for device in devices]
        has_collective = any(node.op.name == "all_reduce" for node in nodes)
        cached = CachedPlan(plan, piece.nodes, _hashes(capture), settings, REWRITES + PASSES, has_collective)
        self._plans.setdefault(key, []).append(cached)
        self._history.built(why)
        return cached

    def _news(self, piece: Piece) -> str:
        """How the piece differs from the plan that is most like it."""
        if not (plans := self.plans):
            return "the first call"
        shared, news = max((difference(cached.nodes, piece.nodes) for cached in plans), key=lambda found: found[0])
        return f"the ops after the pause at {piece.after}" if piece.after and not shared else news

    def lacks_plan_for(self, capture: Capture) -> bool:
        """Is there a plan with the ops of this dry run's capture, but only for other numbers or sizes?"""
        (ops, exact), known = _hashes(capture), [cached.hashes for cached in self.plans]
        return not self._every_shape and (ops, exact) not in known and any(ops == others for others, _ in known)


def _node_key(node: Node) -> Hashable:
    inputs = [x.number if type(x) is Var else x if x is None else fingerprint(x) for x in node.inputs]
    if type(node) is Closed:
        return node.op, node.kernel, *inputs, *attrs_key(node.attrs)
    if type(node) is Subgraph:
        return id(node.attrs["body"]), *inputs  # the plan's nodes keep the body, and so its id, alive
    outputs = tuple([(x.number, x.meta) for x in node.outputs])
    return node.op, node.kernel, *inputs, fingerprint(node.attrs), outputs, *map(_node_key, node.body)


def _key(piece: Piece) -> Hashable:
    """Equal for two pieces that one plan can compute."""
    # Results that are not copied need a plan for each thread, or each run would move the other thread's results out.
    thread = (piece.uncopied or piece.tape is not None) and threading.get_ident()
    return (
        tuple(map(_node_key, piece.nodes)),
        tuple([(var.number, var.meta) for var in piece.feeds]),
        tuple([(var.number, var.meta) for var in piece.cells]),
        tuple([(old.number, new.number) for old, new in piece.written.items()]),
        tuple([var.number for var in piece.results]),
        piece.tape and piece.tape.key(lambda var: var.number),
        (thread, modes.kernel_generation, modes.disabled),
    )


def _form(piece: Piece) -> Hashable:
    """The key without its sizes and numbers."""
    inputs = tuple((var.meta.ndim, *var.meta[1:]) for var in (*piece.feeds, *piece.cells))
    ops = tuple((node.op, node.outputs[0].meta.dtype) for node in piece.nodes)
    counts = len(piece.feeds), len(piece.written), len(piece.results), piece.tape and len(piece.tape.nodes)
    backends = tuple(device.backend().settings() for device in dict.fromkeys(device for _, _, device in inputs))
    passes = *REWRITES, *PASSES
    return inputs, ops, counts, backends, passes, threading.get_ident(), modes.kernel_generation, modes.disabled


def _hashes(capture: Capture) -> tuple[int, int]:
    """Hashes of the capture's primitives, without and with their sizes and numbers."""
    nodes = [node for node in walk(capture.graph.nodes) if not node.body]
    ops = hash(tuple((node.op.name, len(node.operands), node.outputs[0].meta.dtype) for node in nodes))
    constants = fingerprint([[x for x in node.inputs if type(x) is not Var] for node in nodes])
    return ops, hash((constants, *((x.outputs[0].meta, attrs_key(x.attrs)) for x in nodes if x.op.built_in)))
