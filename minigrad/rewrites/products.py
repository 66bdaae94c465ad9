"""Matmuls that share an operand become one, so that separate layers for q, k and v cost what one packed layer does.

                     as written                     merged
    forward          q = x Wq,  k = x Wk            [q k] = x [Wq Wk]
    x's gradient     dx = dq Wqᵀ + dk Wkᵀ           dx = [dq dk] [Wq Wk]ᵀ
    W's gradients    dWq = xᵀ dq,  dWk = xᵀ dk      [dWq dWk] = xᵀ [dq dk]

A merged product reads x once, and the old results are slices of its result. The price is a copy of the weights at each
call, and `_pays` weighs the two. The backward pass follows the forward's choice, and reuses its joined weights.

The pass does not know which operand is a weight. Of the two, one is *shared* and the others are *joined*: right ones
side by side, and left ones one above the other. So the operand's number, 0 or 1, is also the axis of the join.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from minigrad.base import DType, Shape, dtypes, place
from minigrad.compiler.backend import Backends, own_backend
from minigrad.compiler.graph import Decompose, Graph, Node, Var
from minigrad.compiler.passes import adds_bias, with_addend
from minigrad.rewrites.siblings import Editor, grouped, origin_of_all

LARGEST = 16 << 20  # bytes of joined weights. Larger products keep the machine busy on their own.
WIDEST = 12  # times the shared operand. Merged results are all in memory at once, which those of experts need not be.
COPY = 4  # what a joined byte costs. It is read and written, and a second read of x mostly comes from the cache.
ALIGNED = 8  # elements. A part of another width would shift its neighbours off the boundaries that fast kernels need.


class Matrix(NamedTuple):
    """What an operand holds. It is equal for all the casts and reshapes of x that each layer makes for itself."""

    source: Var
    casts: tuple[DType, ...]
    shape: Shape  # before it is transposed
    transposed: bool

    def along(self, dim: int) -> Hashable:
        """A key for it as a part of a join along this axis. Its transpose has that key along the other axis."""
        return self[:3], dim ^ self.transposed


@dataclass(eq=False)
class Product:
    """A matmul of two matrices, with the bias that it could add as it stores its result."""

    node: Node
    matrices: tuple[Matrix, ...]
    bias: Var | None
    result: Var
    is_merged: bool = False

    def width(self, dim: int) -> int:
        """Its share of a merged result."""
        return self.node.outputs[0].meta.shape[dim]

    def part(self, side: int, dim: int) -> Hashable:
        """The key of one operand, as a part of a join along this axis."""
        return self.matrices[side].along(dim)


@dataclass(eq=False)
class Join:
    """A cat of matrices, and their keys in its order."""

    parts: list[Hashable]
    whole: Var


def merge_products(graph: Graph, backends: Backends = own_backend, decompose: Decompose | None = None) -> Graph:
    """Merge each group of sibling matmuls for which that pays, and the matmuls of its backward pass."""
    g = Editor(graph, backends, decompose)
    matmuls = [node for node in g.old.nodes if node.op.name == "matmul" and node.outputs[0].meta.ndim == 2]
    if len(matmuls) > 1:
        _Merger(g, [product for node in matmuls if (product := _product(node, g))]).run()
    return g.finish()


def _matrix(var: Var, shape: Shape, g: Editor) -> Matrix:
    casts, transposed = [], False
    while node := g.producer(var):
        if node.op.is_cast:
            casts.append(var.meta.dtype)
        elif node.op.name == "permute" and node.attrs["dims"] == (1, 0) and var.meta.shape == shape:
            shape, transposed = shape[::-1], not transposed
        elif not node.only_reshapes:
            break
        var = node.operands[0]
    return Matrix(g.first(var), tuple(casts), shape, transposed)


def _product(matmul: Node, g: Editor) -> Product | None:
    """None for a matmul that is left alone, such as one that runs a user's Python."""
    (result,), dtype = matmul.outputs, matmul.metas[0].dtype
    kernel = g.backends(result.meta.device).kernel_for(matmul)
    if kernel is None or kernel.users_python or not dtype.is_floating_point:
        return None
    matrices, fused = tuple(_matrix(x, x.meta.shape, g) for x in matmul.inputs), with_addend(matmul, g)
    keeps_shape = fused and fused.outputs[0].meta.shape == g.reshaped(result).meta.shape
    if fused and keeps_shape and adds_bias(fused) and result.meta.shape[0] > 1:
        return Product(matmul, matrices, fused.inputs[-1], fused.outputs[0])
    return Product(matmul, matrices, None, result) if result.meta.dtype is dtype else None


class _Merger:
    def __init__(self, g: Editor, products: list[Product]) -> None:
        self.g, self.products = g, products
        uses = [(product, side) for product in products for side in (0, 1)]
        #: The products that sum over an axis of a matrix, and which of their operands it is.
        self.summing = grouped(uses, lambda use: use[0].part(use[1], 1 - use[1]))
        sums = [(_matrix_summed(node, g), node) for node in g.old.nodes if node.op.name == "sum"]
        self.column_sums = grouped([(x, node) for x, node in sums if x], lambda found: found[0].along(1))
        ends = {node.outputs[0] for x, node in sums if x} | {product.result for product in products}
        self.levels, self.totals, self.roles = g.levels(ends), _totals(g), _roles(g)
        self.joins: dict[Hashable, Join] = {}  # by the key of each part
        self.awaited: set[Hashable] = set()  # the outlines of the groups that are the merged ones' gradients
        self.dropped: set[Var] = set()  # the terms and partial sums that have been taken out of their sums

    def run(self) -> None:
        """Go through the groups in program order, so that the forward pass decides."""
        uses = [(product, dim) for product in self.products for dim in (1, 0)]
        for siblings in grouped(uses, lambda use: self._kinship(*use)).values():
            left = [(x, dim) for x, dim in siblings if not x.is_merged]
            for join, found in grouped(left, lambda use: self.joins.get(use[0].part(use[1], use[1]))).items():
                group, dim = [x for x, _ in found], found[0][1]
                if not 1 < len(group) == len({x.matrices[dim] for x in group}):
                    continue
                if len(group) == len(join.parts) if join else _outline(group, dim, dim) in self.awaited:
                    self._merge(group, dim)
                elif not join:
                    if pays := self._pays(group, dim):
                        self._merge(sorted(group, key=lambda x: self.roles.get(x.node.outputs[0], 0)), dim)
                    self._report(group, pays)

    def _report(self, group: list[Product], pays: bool) -> None:
        """The backward pass follows the forward, so it needs no word of its own."""
        if not (origin := group[0].node.origin).name.endswith("_backward") and pays == group[0].is_merged:
            outcome = "are merged" if pays else "stay apart, since merging them would not pay"
            self.g.note(f"{len(group)} matmuls from {place(origin.source)} on share an operand, and {outcome}")

    def _kinship(self, product: Product, dim: int) -> Hashable:
        """Equal for products that may be merged along this axis."""
        bias = self.g.first(product.bias) if product.bias and dim == 0 else None  # rows cannot have their own biases
        kind = product.matrices[dim].transposed, product.width(dim) % ALIGNED == 0
        return dim, product.matrices[1 - dim], bias, kind, self.levels[product.result]

    def _pays(self, group: list[Product], dim: int) -> bool:
        """Does merging save more bytes than it copies? A launch counts as the bytes that could be moved in its time."""
        first, shared = group[0], group[0].node.metas[1 - dim]
        joined, results = sum(x.node.metas[dim].nbytes for x in group), sum(x.result.meta.nbytes for x in group)
        backend, inner = self.g.backends(shared.device), shared.shape[dim]
        # Each further product reads x once. Its gradients read x again, and read and write the sum that is dx.
        depth, across = self.levels[first.result].before, self.summing[first.part(1 - dim, 1 - dim)]
        trips = 4 if any(self.levels[x.result].before > depth for x, _ in across) else 1
        if joined > min(LARGEST, trips * (shared.nbytes + results)) or results > WIDEST * shared.nbytes:
            return False
        if all(x.width(dim) > max(2 * inner, backend.widest_merge(shared.dtype)) for x in group):
            return False
        launch = backend.limits.launch_seconds * backend.limits.bytes_a_second
        saved = trips * (len(group) - 1) * (shared.nbytes + launch)
        return saved > COPY * joined + 2 * sum(x.result.meta.nbytes for x in group if self._needs_own_pass(x.result))

    def _needs_own_pass(self, var: Var) -> bool:
        """As a slice, would it be copied for the caller, or miss a sum that its matmul could have made?"""
        reader = self.g.only_reader(var := self.g.reshaped(var))
        return None in self.g.readers[var] or (reader is not None and _adds_equals(reader))

    def _merge(self, group: list[Product], dim: int) -> None:
        g, first, is_new = self.g, group[0], group[0].part(dim, dim) not in self.joins
        g.origin = origin_of_all(x.node for x in group)
        group, joined = self._join(group, dim, dim)
        shared, bias = first.node.inputs[1 - dim], self._joined_bias(group) if dim else first.bias
        a, b = (shared, joined) if dim else (joined, shared)
        if (result := self._matmul(first, a, b, wide=bias is not None)) is None:
            return
        if bias is not None:
            bias = g.call("cast", g.call("reshape", bias, shape=(bias.meta.numel,)), dtype=result.meta.dtype)
            result = g.call("cast", g.call("add", result, bias), dtype=shared.meta.dtype)
        g.define_parts([x.result for x in group], result, dim, [x.width(dim) for x in group])
        for product in group:
            product.is_merged = True
        self.awaited.add(_outline(group, dim, 1 - dim))
        self._merge_column_sums(group, dim)
        if is_new:
            self._merge_terms(group, dim)

    def _matmul(self, like: Product, a: Var, b: Var, wide: bool = False) -> Var | None:
        """None if another kernel would run it, as a user's does that accepts only some shapes."""
        result, backend = self.g.call("matmul", a, b, wide=wide), self.g.backends(a.meta.device)
        return result if backend.kernel_for(self.g.nodes[-1]) is backend.kernel_for(like.node) else None

    def _join(self, group: list[Product], side: int, dim: int) -> tuple[list[Product], Var]:
        """The cat of one operand of each product, and the products in its order. An earlier cat is used again."""
        g, transposed = self.g, group[0].matrices[side].transposed
        by_part = {x.part(side, dim): x for x in group}

        def turned(var: Var) -> Var:
            """The parts are joined as they lie, so that the copy does not transpose them."""
            if transposed and (node := g.producer(var)) and node.op.name == "permute" and node.attrs["dims"] == (1, 0):
                return node.inputs[0]
            return g.call("permute", var, dims=(1, 0)) if transposed else var

        join = self.joins.get(group[0].part(side, dim))
        if join is None or {*join.parts} != by_part.keys():
            join = Join([*by_part], g.call("cat", *(turned(x.node.inputs[side]) for x in group), dim=dim ^ transposed))
            self.joins.update(dict.fromkeys(by_part, join))
        return [by_part[part] for part in join.parts], turned(join.whole)

    def _joined_bias(self, group: list[Product]) -> Var | None:
        """A product without a bias gets -0.0, which changes no number that it is added to."""
        if all(x.bias is None for x in group):
            return None
        g, parts = self.g, []
        for x in group:
            meta = x.result.meta.with_shape((x.width(1),))
            parts.append(g.call("reshape", x.bias or g.call("full", value=-0.0, meta=meta), shape=meta.shape))
        return g.call("cat", *parts, dim=0)

    def _merge_terms(self, group: list[Product], dim: int) -> None:
        """In each later sum that has a product with every joined part, the last of those stands for them all."""
        g, depth = self.g, self.levels[group[0].result].before
        found = [use for x in group for use in self.summing[x.part(dim, dim)] if use[0].result in self.totals]
        found = [(x, side) for x, side in found if self.levels[x.result].before > depth and not (x.is_merged or x.bias)]

        def sum_of(use: tuple[Product, int]) -> Hashable:
            term, side = use
            return (
                self.totals[term.result],
                self.levels[term.result].seeds,
                side,
                *(x.transposed for x in term.matrices),
            )

        for uses in grouped(found, sum_of).values():
            terms, side = [x for x, _ in uses], uses[0][1]
            if {len(terms), *(len({x.matrices[each] for x in terms}) for each in (0, 1))} != {len(group)}:
                continue  # a missing term cannot be made up with zeros, since 0 * inf is NaN
            g.origin = origin_of_all(x.node for x in terms)
            terms, weights = self._join(terms, side, 1 - side)
            ordered, gradients = self._join(terms, 1 - side, side)
            operands = (gradients, weights) if side else (weights, gradients)
            if ordered == terms and (total := self._matmul(terms[0], *operands)):
                *others, last = sorted(terms, key=lambda x: x.node.origin.position)
                g.define(last.result, total)
                self._drop([x.result for x in others])
                for term in terms:
                    term.is_merged = True

    def _drop(self, terms: list[Var]) -> None:
        """Take these out of their sum, which must keep another term."""
        for var in terms:  # which grows
            self.dropped.add(var)
            (node,) = filter(None, self.g.readers[var])
            if rest := [x for x in node.operands if x not in self.dropped]:
                self.g.define(node.outputs[0], rest[0])
            else:
                terms += node.outputs

    def _merge_column_sums(self, group: list[Product], dim: int) -> None:
        """The biases' gradients become one sum, which fuses with the copy that joins the gradients.

        If there is no such copy, each sum is better off in the kernel that computes its gradient.
        """
        g, parts = self.g, [x.matrices[dim] for x in group]
        makers = [g.producer(g.base(x.source)) for x in parts]
        if dim == parts[0].transposed or all(node and not node.op.multiplies_matrices for node in makers):
            return
        start, level, total = 0, self.levels[group[0].result], None
        for part in parts:
            for _, node in self.column_sums[part.along(dim)]:
                if self.levels[node.outputs[0]]._replace(after=level.after) == level:
                    g.origin = node.origin
                    total = total or g.call("sum", self.joins[part.along(dim)].whole, dims=(0,))
                    g.define(node.outputs[0], g.slice(total, 1, start, part.shape[1]))
            start += part.shape[1]


def _outline(group: list[Product], dim: int, axis: int) -> Hashable:
    """The shared operand along one of its axes, and the parts' widths. The weights' gradients sum over the other."""
    return group[0].part(1 - dim, axis), *sorted(x.width(dim) for x in group)


def _matrix_summed(node: Node, g: Editor) -> Matrix | None:
    """The matrix whose rows this sum adds up, if it does that."""
    (x,), (total,) = node.operands, node.outputs
    if x.meta.ndim < 2 or not x.meta.numel or node.attrs["dims"] != tuple(range(x.meta.ndim - 1)):
        return None
    matrix = _matrix(x, (x.meta.numel // total.meta.numel, total.meta.numel), g)
    return matrix if total.meta.dtype is x.meta.dtype and not matrix.transposed else None


def _adds_equals(node: Node) -> bool:
    """Does it add two tensors of the same shape and dtype?"""
    return node.op.is_add and [var.meta for var in node.operands] == [node.outputs[0].meta] * 2


def _totals(g: Editor) -> dict[Var, Var]:
    """For a Var that is only a term of a sum: that sum. Reshapes and widening casts may come between the additions."""
    totals: dict[Var, Var] = {}
    for node in reversed(g.old.nodes):
        out = node.outputs[0]
        if not (_adds_equals(node) or out in totals):
            continue
        widens = node.op.is_cast and dtypes.promote_types(node.metas[0].dtype, out.meta.dtype) is out.meta.dtype
        if _adds_equals(node) or widens or node.only_reshapes:
            totals.update((var, totals.get(out, out)) for var in node.operands if g.only_reader(var))
    return totals


def _roles(g: Editor) -> dict[Var, int]:
    """0, 1 or 2 for a value on the way from a matmul to attention's q, k or v.

    In this order the heads' queries lie side by side, then their keys and their values, and `join_heads` copies none.
    """
    roles: dict[Var, int] = {}
    for node in reversed(g.old.nodes):
        if node.op.name == "attention":
            roles.update(zip(node.inputs[:3], range(3), strict=True))
        elif len(node.outputs) == len(node.operands) > 1:  # such as rope, which turns q and k together
            roles.update((x, roles[y]) for x, y in zip(node.operands, node.outputs, strict=True) if y in roles)
        elif node.outputs[0] in roles and node.op.name != "matmul":
            roles.update(dict.fromkeys(node.operands, roles[node.outputs[0]]))
    return roles
