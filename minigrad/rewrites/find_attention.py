"""Finding attention that is written out by hand, together with its backward pass.

    forward                                  backward
    scores  = q kᵀ                           dq = d_scores k,  dk = d_scoresᵀ q
              scale, mask, add a bias        the same scales and masks, in reverse
    weights = softmax(scores)                d_scores = weights (d_weights - Σ d_weights weights)
              dropout                        the same dropout
    out     = weights v                      d_weights = g vᵀ,  dv = weightsᵀ g

The search starts at a softmax and follows these *paths*. Views and casts may come anywhere on them, which is how `bmm`
and `einsum` appear. To see through the views, each value on a path has a Layout, which says where its elements would
lie in scores of shape [batch, queries, keys]. Every node of the backward pass is checked, and none is assumed. So a
hook that changes a gradient, or a second use of the weights, makes the search fail, and it says why.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minigrad.base import Layout, place
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler.graph import Node, Var
from minigrad.compiler.rewrite import Rewriter

SCALES, BIASES = ("mul", "div"), ("add", "sub")
#: The ops that may come before the softmax, and at which of their inputs the scores may arrive.
_BEFORE_SOFTMAX = {"mul": (0, 1), "div": (0,), "add": (0, 1), "sub": (0,), "where": (1, 2)}
_MOVES = ("reshape", "permute", "cast")
_LONGEST = 24  # ops on one path
_NOT_PLAIN = "its backward pass is not the plain one"


class NoMatch(Exception):
    """Why a softmax is left as it is. Without a reason, it does not look like attention at all."""


class Step(NamedTuple):
    """One op on a path."""

    node: Node
    at: int  # the input at which the path arrives
    layout: Layout  # of its result

    @property
    def other(self) -> Any:
        """The factor, the bias, the value of a hidden score, or dropout's key."""
        return self.node.inputs[3 - self.at if self.node.op.name == "where" else 1 - self.at]


class Matrices(NamedTuple):
    """A batch of matrices: a Var, or its transpose."""

    var: Var
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.var.meta.shape
        return (*batch, columns, rows) if self.transposed else self.var.meta.shape


class Product(NamedTuple):
    """A matmul of [batch, queries, keys] with `other`, which has a row for each key or else for each query."""

    over_keys: bool
    other: Matrices
    result: Matrices


@dataclass
class Match:
    """One attention. Of the four products, the backward pass has only those whose gradient is wanted."""

    softmax: Step
    q: Matrices
    k: Matrices
    product: Node  # of the two
    before: list[Step]  # from there to the softmax
    v: Matrices | None = None
    g: Matrices | None = None
    values_batch: tuple[int, ...] = ()  # of the products with those two
    dropout: list[Step] = field(default_factory=list)
    results: dict[str, Matrices] = field(default_factory=dict)  # of "out", "dq", "dk" and "dv"
    d_scores: Var | None = None  # the gradient of the softmax's input
    stores_d_scores: bool = False  # has it another use than dq and dk, such as the gradient of a bias?
    nodes: list[Node] = field(default_factory=list)  # all that are replaced

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The scores as [batch, queries, keys]."""
        return math.prod(self.product.outputs[0].meta.shape[:-2]), self.q.shape[-2], self.k.shape[-2]


def find_attention(softmax: Node, g: Rewriter) -> Match:
    """The attention around this softmax. Raises NoMatch or NotStridedError if there is none to replace."""
    nodes = _from_product(softmax.inputs[0], g)
    uses = g.readers_past(softmax.outputs[0], lambda node: node.op.name in (*_MOVES, "dropout"))
    is_batched = nodes and min(x.ndim for x in nodes[0][0].metas) > 2
    if not (is_batched or any(node.op.name == "matmul" for node in uses)):
        raise NoMatch
    if nodes is None:
        node = g.producer(softmax.inputs[0])
        while node and (node.op.name in _MOVES or node.op.name in _BEFORE_SOFTMAX):
            node = g.producer(max(reversed(node.operands), key=lambda var: (var.meta.numel, bool(g.producer(var)))))
        raise NoMatch(f"its scores come from {_named(node) if node else 'outside'}, and not straight from a matmul")
    _Search(match := _forward(nodes, softmax, g), g).run()
    return match


def is_written_out_softmax(exp: Node, g: Rewriter) -> bool:
    """Is this the user's `exp` in `e / e.sum()` or `log_softmax(...).exp()`, between two batched matmuls?"""
    log = source if (source := g.producer(exp.inputs[0])) and source.op.name == "log_softmax" else None
    if exp.origin.name != "exp" or not (nodes := _from_product((log or exp).inputs[0], g)):
        return False
    uses = g.readers_past(exp.outputs[0], lambda node: node.op.name in (*_MOVES, *SCALES, "dropout"))
    names = {node.op.name for node in uses if not node.origin.name.endswith("_backward")}
    return nodes[0][0].outputs[0].meta.ndim > 2 and "matmul" in names and bool(log or "sum" in names)


def _named(node: Node) -> str:
    return f"{node.origin.name} at {place(node.origin.source)}"


def _from_product(var: Any, g: Rewriter, left: int = _LONGEST) -> list[tuple[Node, int]] | None:
    """The nodes from a matmul to `var`, each with the input at which the one before arrives."""
    if (node := g.producer(var)) is None or not left:
        return None
    if node.op.name == "matmul":
        return [(node, 0)]
    for at in (0,) if node.op.name in _MOVES else _BEFORE_SOFTMAX.get(node.op.name, ()):
        x = node.inputs[at]
        if type(x) is Var and x.meta.numel == var.meta.numel and ("no product", x) not in g.memo:
            if nodes := _from_product(x, g, left - 1):
                return [*nodes, (node, at)]
            g.memo["no product", x] = True
    return None


def _matrices(var: Var, transposed: bool, g: Rewriter) -> Matrices:
    """Transposes are taken off, so that a matmul's operand and the one in its backward rule compare equal."""
    swap = (*range(var.meta.ndim - 2), var.meta.ndim - 1, var.meta.ndim - 2)
    while (node := g.producer(var)) and node.op.name == "permute" and node.attrs["dims"] == swap:
        var, transposed = node.inputs[0], not transposed
    return Matrices(var, transposed)


def _readings(nodes: list[tuple[Node, int]], g: Rewriter) -> Iterator[tuple[Matrices, Matrices, list[Step], Layout]]:
    """A path from a matmul, read as a bᵀ and as its transpose: a, b, the steps, and the layout at their end."""
    product = nodes[0][0]
    left, right = _matrices(product.inputs[0], False, g), _matrices(product.inputs[1], True, g)
    for a, b, transposed in (left, right, False), (right, left, True):
        batch = math.prod(product.outputs[0].meta.shape[:-2])
        layout, steps = _layout((batch, a.shape[-2], b.shape[-2]), transposed), []
        for node, at in nodes[1:]:
            layout = node.relayout(layout)
            steps.append(Step(node, at, layout))
        yield a, b, steps, layout


def _layout(sizes: tuple[int, int, int], transposed: bool) -> Layout:
    return Layout.row_major(sizes).permute(sizes, dims=(0, 2, 1) if transposed else (0, 1, 2))


def _forward(nodes: list[tuple[Node, int]], softmax: Node, g: Rewriter) -> Match:
    """The part up to the softmax. The keys are whichever side of the product the softmax runs along."""
    shape, dim = softmax.outputs[0].meta.shape, softmax.attrs["dim"]
    if not shape or 0 in (*shape, *nodes[0][0].metas[0].shape) or shape[dim] == 1:
        raise NoMatch
    for q, k, steps, layout in _readings(nodes, g):
        if layout.split(shape)[dim] == [(k.shape[-2], 1)]:
            return Match(Step(softmax, 0, layout), q, k, nodes[0][0], steps)
    raise NoMatch("its softmax does not run along the keys")


def _effects(path: list[Step], *names: str) -> list[Any]:
    """What the steps with these ops do to the elements. It is the same for an op and for its backward rule."""
    effects = []
    for step in (step for step in path if step.node.op.name in names):
        node = step.node
        operand = (node.inputs[0], step.at) if node.op.name == "where" else step.other
        operand = operand if type(operand) in (Var, tuple) else fingerprint(operand)
        effects.append((node.op.name, operand, node.attrs, step.layout, node.outputs[0].meta.shape))
    return effects


class _Search:
    """Follows the paths after the softmax, and fills in a Match."""

    def __init__(self, match: Match, g: Rewriter) -> None:
        self.match, self.g = match, g
        self.nodes = match.nodes = [match.product, *(step.node for step in match.before), match.softmax.node]
        self.dropouts: list[list[Step]] = []  # on each path that has the weights or their gradient

    def run(self) -> None:
        match, others = self.match, []
        masks = [i for i, step in enumerate(match.before) if step.node.op.name in ("where", *BIASES)]
        shifts = [step for i, step in enumerate(match.before) if i in masks[:1] + masks[-1:] and self._is_shift(step)]
        match.before = [step for step in match.before if step not in shifts]
        shifted = [step.node.inputs[0] for step in shifts]
        for var in (node.outputs[0] for node in self.nodes[:-1]):
            self._require_readers(var, "the scores", 1 + (var in shifted))
        for node, at, path, layout in self._ends(match.softmax, ("dropout",)):
            if product := node and self._product(node, at, path, layout):
                self.dropouts.append([step for step in path if step.node.op.name == "dropout"])
                self._note(product)
            elif node and node.op.name == "matmul":
                raise NoMatch("its two matmuls do not agree on which axes are the batch, the queries and the keys")
            else:
                others.append((node, at, path, layout))
        if others:
            self._softmax_backward(others)
        if match.v is None:
            raise NoMatch("its weights are never multiplied by values")
        match.dropout = self.dropouts[0]
        if len(match.dropout) > 1 or any(step.layout != _layout(match.sizes, False) for step in match.dropout):
            raise NoMatch("its dropout does not come once, on weights in the order [batch, queries, keys]")
        if any(_effects(path, "dropout") != _effects(match.dropout, "dropout") for path in self.dropouts):
            raise NoMatch("its weights are used both with and without dropout")
        self._check_operands()

    def _is_shift(self, step: Step) -> bool:
        """Is it `scores - scores.amax(-1, keepdim=True).detach()`, which makes no difference to a softmax?

        It would between two masks, since it lifts a row that the first has hidden above the second's fill.
        """
        peak = self.g.producer(step.other) if step.node.op.name == "sub" else None
        if not (peak and peak.op.name == "amax" and peak.inputs[0] is step.node.inputs[0]):
            return False
        axes, keys = step.layout.split(peak.metas[0].shape), self.match.sizes[2]
        return [axes[dim] for dim in peak.attrs["dims"]] == [[(keys, 1)]] and bool(self.g.only_reader(step.other))

    def _require_readers(self, var: Var, what: str, count: int = 1) -> None:
        if len(readers := self.g.readers[var]) > count:
            others = [reader for reader in readers if not any(reader is own for own in self.nodes)]
            raise self._wanted(what, (others or readers)[-1])

    @staticmethod
    def _wanted(what: str, reader: Node | None) -> NoMatch:
        use = f"read by {_named(reader)}" if reader else "kept after the call or a pause"
        return NoMatch(f"{what} are also {use}")

    def _ends(self, start: Step, through: tuple[str, ...]) -> list[tuple[Any, int, list[Step], Layout]]:
        """Where the paths from a step end: the node, the input at which they arrive, the steps, and the layout."""
        ends, pending = [], [(start, list[Step]())]
        for last, path in pending:  # which grows
            var = last.node.outputs[0]
            for node in self.g.readers[var]:
                at = node.inputs.index(var) if node else 0
                is_step = node and node.op.name in (*_MOVES, *through) and at in _BEFORE_SOFTMAX.get(node.op.name, (0,))
                if node and is_step and len(path) < _LONGEST and node.outputs[0].meta.numel == var.meta.numel:
                    pending.append((step := Step(node, at, node.relayout(last.layout)), [*path, step]))
                else:
                    ends.append((node, at, path, last.layout))
        return ends

    def _product(self, node: Node, at: int, path: list[Step], layout: Layout) -> Product | None:
        batch, queries, keys = sizes = self.match.sizes
        if node.op.name != "matmul" or math.prod(node.outputs[0].meta.shape[:-2]) != batch:
            return None
        for transposed, shape in (False, (queries, keys)), (True, (keys, queries)):
            if layout == _layout(sizes, transposed) and node.metas[at].shape[-2:] == shape:
                self.nodes += [*(step.node for step in path), node]
                other, result = _matrices(node.inputs[1 - at], bool(at), self.g), Matrices(node.outputs[0], bool(at))
                return Product(transposed == bool(at), other, result)
        return None

    def _note(self, product: Product) -> None:
        """It is a product with the weights."""
        name, other = ("out", "v") if product.over_keys else ("dv", "g")
        node = self.g.producer(product.result.var)
        if node and name == "dv" and node.origin.name != "matmul_backward":
            raise NoMatch(f"{_named(node)} sums the weights over another axis than the softmax does")
        if name in self.match.results:
            raise self._wanted("the weights", node)
        self.match.results[name] = product.result
        self._agree("values_batch", product.result.shape[:-2])
        self._agree(other, product.other)

    def _agree(self, name: str, found: Any) -> None:
        if getattr(self.match, name) not in (None, (), found):
            raise NoMatch(_NOT_PLAIN)
        setattr(self.match, name, found)

    def _softmax_backward(self, ends: list[tuple[Any, int, list[Step], Layout]]) -> None:
        """These uses of the weights y must be the two in `y * (dy - (dy * y).sum(dim))`."""
        g, softmax = self.g, self.match.softmax
        for node, _, path, _ in ends:
            is_plain = all(step.node.op.is_cast for step in path)
            if not (node and is_plain and node.op.name == "mul" and node.origin.name == "softmax_backward"):
                raise self._wanted("the weights", node)
        first, at, *_ = min(ends, key=lambda end: end[0].origin.position)
        chain = [first]
        while len(chain) < 4 and (reader := g.only_reader(chain[-1].outputs[0])):
            chain.append(reader)
        if [node.op.name for node in chain] != ["mul", "sum", "sub", "mul"] or len(ends) != 2:
            raise NoMatch(_NOT_PLAIN)
        dy, again = first.inputs[1 - at], chain[2].inputs[0]
        if dy is not again:  # each use widens a 16-bit gradient for itself
            dy, again = (node.inputs[0] if (node := g.producer(x)) and node.op.is_cast else x for x in (dy, again))
        is_along_keys = chain[1].attrs["dims"] == (softmax.node.attrs["dim"],)
        if dy is not again or not is_along_keys or not any(end[0] is chain[3] for end in ends):
            raise NoMatch(_NOT_PLAIN)
        if len(g.readers[dy]) > 2:
            raise NoMatch("the gradient of the weights is wanted too")
        self.nodes += chain
        self._weights_gradient(dy)
        self._scores_gradient(Step(chain[3], 0, softmax.layout))

    def _weights_gradient(self, var: Var) -> None:
        """It must come straight from g vᵀ."""
        nodes: list[tuple[Node, int]] = []
        while (node := self.g.producer(var)) and node.op.name in (*_MOVES, "dropout"):
            nodes, var = [(node, 0), *nodes], node.inputs[0]
            self._require_readers(var, "the gradients of the weights")
        for g, v, path, layout in _readings([(node, 0), *nodes], self.g) if node and node.op.name == "matmul" else ():
            if layout == self.match.softmax.layout and (g.shape[-2], v.shape[-2]) == self.match.sizes[1:]:
                self.nodes += [*filter(None, [node]), *(step.node for step in path)]
                self.dropouts.append([step for step in path if step.node.op.name == "dropout"])
                self._agree("values_batch", var.meta.shape[:-2])
                self._agree("g", g)
                self._agree("v", v)
                return
        raise NoMatch(_NOT_PLAIN)

    def _scores_gradient(self, start: Step) -> None:
        """It goes back through the scales and masks to dq and dk. Any other use, such as a bias's, needs it stored."""
        ops, match = (*SCALES, "where"), self.match
        match.d_scores = start.node.outputs[0]
        for node, at, path, layout in self._ends(start, (*ops, "sum")):  # a sum over axes of size 1
            fills = [step.other for step in path if step.node.op.name == "where"]
            is_reverse = _effects(path, *ops) == _effects(match.before, *ops)[::-1] and all(x == 0 for x in fills)
            product = self._product(node, at, path, layout) if node and is_reverse else None
            name, other = ("dq", match.k) if product and product.over_keys else ("dk", match.q)
            if product and product.other == other and name not in match.results:
                match.results[name] = product.result
            else:
                match.stores_d_scores = True

    def _check_operands(self) -> None:
        match, results = self.match, self.match.results
        if "dv" in results:  # which could belong to another product, whose own result is not used
            out, dv = (self.g.producer(results.get(name, results["dv"]).var) for name in ("out", "dv"))
            assert out and dv and match.g and match.v
            if dv.origin.position < out.origin.position or match.g.shape[-1] != match.v.shape[-1]:
                raise self._wanted("the weights", dv)
        if rounding := next((node for node in self.nodes if not node.outputs[0].meta.dtype.is_floating_point), None):
            raise NoMatch(f"{_named(rounding)} gives {rounding.outputs[0].meta.dtype}")
