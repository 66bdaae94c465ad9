"""Replacing attention that is written out by hand with the `attention` op, whose kernels never store the scores.

The op computes softmax(q kᵀ scale + mask) v. What hand-written code does to the scores is brought into that form:

- A factor that is a number joins `scale`. One that is a tensor multiplies q instead.
- Masks and biases are applied, by the very same ops, to scores of zero. The result is the op's mask.
- A row whose keys are all hidden gives zeros in the op. By hand it gives NaN if they were filled with -inf, so its
  mask becomes NaN, and backward is told to send nothing through it. If they were filled with -1e9 it gets equal
  weights, so its q becomes zero.
"""

import math
from typing import Any

from minigrad.base import Layout, Meta, NotStridedError, Shape, dtypes, place
from minigrad.base.layout import inverse
from minigrad.compiler.graph import Node, Var, walk
from minigrad.compiler.rewrite import Rewriter, rewrite
from minigrad.rewrites.find_attention import (
    BIASES,
    SCALES,
    Match,
    Matrices,
    NoMatch,
    Step,
    find_attention,
    is_written_out_softmax,
)
from minigrad.rewrites.siblings import origin_of_all

#: A fill this low hides a key as -inf does, because a score of that size would have no digits after the point.
HIDES, HIDES_IN_16_BITS = -(2.0**25), -(2.0**13)
QUERIES_A_KEY = 64  # with more, the scores are small, and the kernels would have too few keys to share out


@rewrite
def use_attention(node: Node, g: Rewriter) -> Var | None:
    """Plan the replacement at a softmax, and make it when the turn of one of its results comes."""
    if node.op.name == "softmax":
        try:
            replacement = _Replacement(find_attention(node, g), g)
        except NotStridedError:
            g.note(f"attention at {place(node.origin.source)} is not recognised: its views mix the axes of the scores")
        except NoMatch as reason:
            if str(reason):
                g.note(f"attention at {place(node.origin.source)} is not recognised: {reason}")
        else:
            g.note(f"attention at {place(node.origin.source)} is recognised")
            g.memo.update(dict.fromkeys(replacement.names, replacement))
    elif node.op.name == "exp" and is_written_out_softmax(node, g):
        g.note(f"attention at {place(node.origin.source)} is not recognised: its weights come from exp; call softmax")
    found = g.memo.get(node.outputs[0])
    return found and found.result(node.outputs[0])


def _in_memory_order(step: Step) -> Shape:
    """The axes of a step's result, in the order [batch..., queries, keys]."""
    shape = step.node.outputs[0].meta.shape
    strides = step.layout.full_strides(shape)
    return tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))


def _scores_shape(match: Match, g: Rewriter) -> Shape:
    """[batch, heads, queries, keys]. `bmm` joins the heads with the batch, but a mask or q may tell them apart."""
    count, rows, keys = match.sizes
    shapes = [
        tuple(x.node.outputs[0].meta.shape[d] for d in _in_memory_order(x)) for x in (match.softmax, *match.before)
    ]
    shapes = [shape for shape in shapes if shape[1:] and shape[-1] == keys and rows % shape[-2] == 0] or [(rows, keys)]
    q = match.q.var
    while not match.q.transposed and (node := g.producer(q)) and node.op.name in ("reshape", "cast", *SCALES):
        q = max(node.operands, key=lambda var: var.meta.numel)
        if q.meta.shape[-2:] == match.q.shape[-2:]:
            shapes.append((*q.meta.shape[:-1], keys))
    *outer, queries, _ = max(shapes, key=len)
    batch = math.gcd(outer[0], count) if outer else 1
    return batch, count * rows // (batch * queries), queries, keys


def _number(x: Any, g: Rewriter) -> float | None:
    """Its value, if it is a number or a tensor that is made from one."""
    if type(x) is not Var:
        return float(x)
    if (node := g.producer(x)) is None:
        return None
    if node.op.is_cast or node.op.kind == "view":
        return _number(node.inputs[0], g)
    if node.op.kind == "constant" and x.meta.numel == 1:
        return float(node.attrs["array"].item())
    return float(node.attrs["value"]) if node.op.kind == "fill" else None


class _Replacement:
    """The new nodes for one Match. Making one checks that the op can do the job, and adds nothing yet."""

    def __init__(self, match: Match, g: Rewriter) -> None:
        assert match.v is not None
        self.match, self.g, self.shape = match, g, _scores_shape(match, g)
        self.made: dict[str, Var] = {}
        self.dtype = dtypes.promote_types(match.q.var.meta.dtype, match.v.var.meta.dtype)
        self.scale, self.factors = 1.0, list[Step]()
        self.fills: list[float] = []  # as they reach the softmax
        self.has_bias = False
        self.blind: Var | None = None  # the *blind* rows see no key, so a finite fill is their highest score
        self.filled: Var | None = None  # the rows whose scores are all a fill of -inf
        for step in match.before:
            self._take(step)
        is_half = any(x.node.outputs[0].meta.dtype in dtypes.FLOATS16 for x in (*match.before, match.softmax))
        limit = HIDES_IN_16_BITS if is_half or match.product.outputs[0].meta.dtype in dtypes.FLOATS16 else HIDES
        if weak := [fill for fill in self.fills if not fill <= limit]:
            raise NoMatch(f"a fill of {weak[0]:g} may not hide a key; use -inf")
        dropout = match.dropout[0] if match.dropout else None
        self.key = dropout and dropout.other
        p = dropout.node.attrs["p"] if dropout else 0.0
        self.attrs: dict[str, Any] = {"causal": False, "scale": self.scale, "dropout": p}
        self._require_kernel(match.v.shape[-1])
        for node in walk(match.nodes):
            if not node.op.built_in or (node.kernel is not None and node.kernel.in_compiled != "never"):
                raise NoMatch(f"{node.op.name} has been given code of its own")
        self.names = self._replaced()

    def _replaced(self) -> dict[Var, str]:
        """The Vars that the op's results replace.

        `masked_fill` sends no gradient to the scores that it hides, but the op adds a mask, which sends one to all.
        Usually a hidden score's gradient is 0 anyway. But if a bias is as low as a finite fill, as with left padding,
        the hidden keys get a share of the weight. Then the op gives only the scores' gradient, and the old nodes make
        dq and dk from it.
        """
        match = self.match
        names = {x.var: name for name, x in match.results.items()}
        if may_tie := self.has_bias and any(map(math.isfinite, self.fills)):
            names = {var: name for var, name in names.items() if name not in ("dq", "dk")}
        if match.d_scores is not None and (may_tie or match.stores_d_scores):
            names[match.d_scores] = "d_scores"
        return names

    def _take(self, step: Step) -> None:
        name = step.node.op.name
        for x in step.node.operands if name in ("where", *BIASES) else ():
            self._axes(x, step)  # which raises if it cannot be given the op's axes
        if name in BIASES:
            self.has_bias = True
        elif name == "where":
            if (fill := _number(step.other, self.g)) is None:
                raise NoMatch("the value of a hidden score is a tensor, or a number that changes")
            self.fills.append(fill)
        elif name in SCALES and type(step.other) is Var:
            if any(map(math.isfinite, self.fills)):
                raise NoMatch("a finite fill is scaled by a tensor, or by a number that changes")
            if self._axes(step.other, step)[-1]:
                raise NoMatch(f"{name} at {place(step.node.origin.source)} does not scale all keys alike")
            self.factors.append(step)
        elif name in SCALES:
            factor = float(step.other) if name == "mul" else 1 / float(step.other or math.nan)
            self.scale, self.fills = self.scale * factor, [fill * factor for fill in self.fills]

    def _require_kernel(self, value_width: int) -> None:
        batch, heads, queries, keys = self.shape
        if self.match.sizes[1] > QUERIES_A_KEY * keys:
            raise NoMatch("it has so few keys that the scores are small")
        device, width, key_heads = self.match.q.var.meta.device, self.match.q.shape[-1], self.match.sizes[0] // batch
        shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
        metas: list[Any] = [Meta((batch, *shape), self.dtype, device) for shape in shapes]
        mask = Meta(self.shape, dtypes.float32, device) if self.fills or self.has_bias else None
        metas += mask, self.key and self.key.meta
        if (kernel := device.find_kernel("attention", metas, self.attrs)) is None or kernel.in_compiled == "never":
            reasons = [kernel.declines(metas, self.attrs) for kernel in device.kernels.get("attention", ())]
            raise NoMatch(f"the kernel declines: {reasons[0]}" if any(reasons) else f"{device} has no kernel for it")

    # From the model's shapes to the op's, and back

    def _axes(self, x: Var, step: Step) -> list[bool]:
        """Along which of [batch, heads, queries, keys] an operand of this step varies."""
        shape = step.node.outputs[0].meta.shape
        layout = Layout.row_major(x.meta.shape).expand(x.meta.shape, shape).permute(shape, dims=_in_memory_order(step))
        return [any(stride for _, stride in axis) for axis in layout.split(self.shape)]

    def _operand(self, x: Any, step: Step) -> Any:
        """A mask, a bias or a factor, with the op's four axes. It stays as small as it is."""
        if type(x) is not Var or not x.meta.ndim:
            return x
        g, varies = self.g, self._axes(x, step)
        x = g.call("permute", g.call("expand", x, shape=step.node.outputs[0].meta.shape), dims=_in_memory_order(step))
        x = g.call("reshape", x, shape=self.shape)
        for axis in (axis for axis in range(4) if not varies[axis]):
            x = g.slice(x, axis, 0, 1)
        return x

    def _cast(self, x: Var, dtype: dtypes.DType) -> Var:
        return x if x.meta.dtype is dtype else self.g.call("cast", x, dtype=dtype)

    def _transposed(self, x: Var) -> Var:
        return self.g.call("permute", x, dims=(*range(x.meta.ndim - 2), x.meta.ndim - 1, x.meta.ndim - 2))

    def _heads(self, x: Matrices | None, batch: Shape, rows: int) -> Var:
        """An operand of a matmul with this batch, as [batch, heads, rows, features]."""
        assert x is not None
        var = self._transposed(x.var) if x.transposed else x.var
        var = self.g.call("expand", var, shape=(*batch, *x.shape[-2:]))
        heads = var.meta.numel // (self.shape[0] * rows * x.shape[-1])
        return self._cast(self.g.call("reshape", var, shape=(self.shape[0], heads, rows, x.shape[-1])), self.dtype)

    def result(self, old: Var) -> Var:
        """What takes the place of one of the Match's results."""
        g, name, softmax = self.g, self.names[old], self.match.softmax
        if not self.made:
            self._forward()
        if name not in self.made:
            self._backward()
        new = self._cast(self.made[name], old.meta.dtype)
        if name == "d_scores":
            order = _in_memory_order(softmax)
            new = g.call("reshape", new, shape=tuple(old.meta.shape[axis] for axis in order))
            return g.call("permute", new, dims=inverse(order))
        new = g.call("reshape", new, shape=(matrices := self.match.results[name]).shape)
        return self._transposed(new) if matrices.transposed else new

    # The new nodes

    def _forward(self) -> None:
        match, (*_, queries, keys) = self.match, self.shape
        batch = match.product.outputs[0].meta.shape[:-2]
        if (mask := self._mask()) is not None:
            mask.name = "mask"
        q = self._adjusted(self._heads(match.q, batch, queries))
        v = self._heads(match.v, match.values_batch, keys)
        self.inputs = q, self._heads(match.k, batch, keys), v, mask, self.key
        self.made["out"], self.made["log_total"] = self._call("attention", *self.inputs)

    def _backward(self) -> None:
        g, match, made, log_total = self.g, self.match, self.made, self.made["log_total"]
        if self.filled is not None:
            filled = g.call("reshape", self.filled, shape=self.filled.meta.shape[:3])
            log_total = g.call("where", filled, -math.inf, log_total)
        saved = self._heads(match.g, match.values_batch, self.shape[2]), None, made["out"], log_total
        results = self._call("attention_grad", *saved, *self.inputs, mask_grad="d_scores" in self.names.values())
        made.update(zip(("dq", "dk", "dv", "d_scores"), results, strict=False))
        made["dq"] = self._adjusted(made["dq"])

    def _call(self, op: str, *inputs: Any, **attrs: Any) -> tuple[Var, ...]:
        """In reports and pictures, the call stands for all the ops that it replaces."""
        g, is_backward = self.g, op != "attention"
        nodes = [node for node in self.match.nodes if node.origin.name.endswith("_backward") == is_backward]
        before, g.origin = g.origin, origin_of_all(x for x in walk(nodes) if x.op.kind != "view")._replace(name=op)
        results, g.origin = g.call(op, *inputs, **self.attrs, **attrs), before
        return results

    def _adjusted(self, x: Var) -> Var:
        """q or its gradient, times the factors that are tensors, and with zeros in the blind rows."""
        if not (self.factors or self.blind):
            return x
        g, wide = self.g, dtypes.widened(self.dtype)

        def by_position(x: Any) -> Any:  # the order in which a model wants the result, which is laid out like q
            return g.call("permute", x, dims=(0, 2, 1, 3)) if x.meta.ndim else x

        x = self._cast(by_position(x), wide)
        for step in self.factors:
            x = g.call(step.node.op.name, x, by_position(self._cast(self._operand(step.other, step), wide)))
        if self.blind is not None:
            x = g.call("where", by_position(self.blind), 0.0, x)
        return by_position(self._cast(x, self.dtype))

    def _mask(self) -> Var | None:
        """The op's mask. It also sets `blind` and `filled`."""
        g, scores, shown = self.g, self.match.product.outputs[0].meta, None
        if not (self.fills or self.has_bias):
            return None
        g.origin = next(step.node.origin for step in self.match.before if step.node.op.name in ("where", *BIASES))
        mask, is_zero = g.call("full", value=0, meta=scores.with_shape((1, 1, 1, 1))), True
        for step in self.match.before:
            node, name = step.node, step.node.op.name
            if name == "cast":
                mask = self._cast(mask, node.attrs["dtype"])
            elif name in ("where", *BIASES) or (name in SCALES and not is_zero):
                is_zero, g.origin = False, node.origin
                inputs = [mask if i == step.at else self._operand(x, step) for i, x in enumerate(node.inputs)]
                mask = g.call(name, *inputs)
                if name == "where":
                    passes = inputs[0] if step.at == 1 else g.call("eq", inputs[0], False)
                    shown = passes if shown is None else g.call("bitwise_and", shown, passes)
        dtype, mask = mask.meta.dtype, self._cast(mask, dtypes.float32)
        highest = g.call("amax", mask, dims=(3,))
        zero_or_nan = g.call("sub", highest, highest)
        if shown is not None and -math.inf in self.fills:
            shows_none = g.call("eq", g.call("amax", self._cast(shown, dtypes.float32), dims=(3,)), 0.0)
            self.filled = g.call("bitwise_and", shows_none, g.call("eq", highest, -math.inf))
        if any(map(math.isfinite, self.fills)):  # which hide their keys, unless the row has nothing higher
            self.blind = g.call("lt", g.call("amax", g.call("where", shown, mask, -math.inf), dims=(3,)), highest)
            counts = g.call("bitwise_or", g.call("bitwise_or", shown, self.blind), g.call("eq", mask, highest))
            mask = g.call("where", counts, mask, -math.inf)
        elif not self.has_bias:
            dtype = dtypes.bfloat16  # which is enough for 0, -inf and NaN
        return self._cast(g.call("add", mask, zero_or_nan), dtype)
