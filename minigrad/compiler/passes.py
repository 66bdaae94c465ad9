"""The passes that a graph goes through before it is lowered. `PASSES`, at the end, has them in order.

To add a pass, write a rule and put it in that list. Before `open_composites`, it sees composites as single nodes,
and may make some. A compiled function builds new plans when the list has changed.

>>> from minigrad.compiler.graph import Builder
>>> g = Builder()
>>> x = g.input(8)
>>> y = g.call("silu", x, body=lambda x: g.call("mul", x, g.call("sigmoid", x)))
>>> print(share_subexpressions(open_composites(g.graph(g.call("add", y, g.call("sigmoid", x))))))
%0: float32[8] = input
%1: float32[8] = sigmoid(%0)
%2: float32[8] = mul(%0, %1)
%4: float32[8] = add(%2, %1)
return %4
"""

from minigrad.base import dtypes
from minigrad.base.fingerprint import fingerprint
from minigrad.compiler.graph import Node, Var, opened
from minigrad.compiler.rewrite import Rewriter, rewrite

WORTH_FUSING = 1 / 8  # of the op's bytes; a small table or a list of ids does not decide


@rewrite
def open_composites(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Replace a composite by its body, which can fuse with its neighbours, unless its kernel may be called instead."""
    if not node.body:
        return None
    g.add(*opened([node], Node.must_open))
    return node.outputs


@rewrite
def choose_kernels(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Keep only the kernel or only the body of a composite whose kernel is registered with `in_compiled="alone"`.

    Such a kernel moves its bytes faster than generated code does, but it needs its operands in memory and leaves its
    results there. A body shares those trips with its neighbours, which is worth more unless it has next to none.
    """
    if not node.body:
        return None
    shared = sum(var.meta.nbytes for var in node.operands if not _is_in_memory(var, g))
    shared += sum(var.meta.nbytes for var in node.outputs if not _is_wanted_in_memory(var, g))
    if shared < WORTH_FUSING * sum(var.meta.nbytes for var in (*node.operands, *node.outputs)):
        g.add(node._replace(body=()))
    else:
        g.add(*opened(node.body))
    return node.outputs


def _is_in_memory(var: Var, g: Rewriter) -> bool:
    """Is it an input or the result of a call, or a view of one?"""
    producer = g.producer(g.base(var))
    return producer is None or not _can_fuse(producer)


def _is_wanted_in_memory(var: Var, g: Rewriter) -> bool:
    """Is it used, and only by calls and as an output? Reshapes on the way do not matter."""
    return bool(g.readers[var]) and not any(map(_can_fuse, g.readers_past(var, lambda node: node.only_reshapes)))


def _can_fuse(node: Node) -> bool:
    return bool(node.body) or node.op.kind not in ("opaque", "transfer", "constant")


@rewrite
def drop_identities(node: Node, g: Rewriter) -> list[Var] | None:
    """Skip an op that changes nothing: a cast to the same dtype, a reshape to the same shape, a cat of one piece."""
    only_copies = node.op.is_cast or node.op.kind in ("view", "concat")
    if not only_copies or len(node.inputs) != 1 or node.metas != [var.meta for var in node.outputs]:
        return None
    return node.operands if node.op.kind != "view" or node.only_reshapes else None


@rewrite
def share_subexpressions(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Reuse the results of an equal node. That is right because every op is pure; a random one is given its key."""
    inputs = tuple([g.replaced.get(x, x) if type(x) is Var else fingerprint(x) for x in node.inputs])
    first = g.memo.setdefault((node.op, node.kernel, inputs, fingerprint(node.attrs)), node)
    return None if first is node else first.outputs


@rewrite
def keep_half_weights(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Keep a 16-bit copy of each float32 weight from one step to the next, as one more input that the step updates.

    Under autocast a step begins by rounding every weight, and ends by updating it. This moves the rounding to the end,
    where the new weight is in a register anyway. The caller makes the first copy, and another after any other write.
    Weights that are joined by `cat` share one copy, so that joining them costs nothing.
    """
    if not (casts := _roundings(node, g)):
        return None
    (rounded,) = node.outputs
    if all(reader and reader.op.kind == "concat" and _roundings(reader, g) for reader in g.readers[rounded]):
        return None
    new = {var: g.new_var(var.meta, var.name) for each in (*casts, node) for var in each.outputs}
    for cast in casts:
        new_weight = g.outputs[g.updates[cast.inputs[0]].output]
        g.last.append(cast._replace(inputs=(new_weight,), outputs=(new[cast.outputs[0]],)))
    if not node.op.is_cast:
        g.last.append(node.reading(new)._replace(outputs=(new[rounded],)))
    g.inputs.append(rounded)
    g.update(rounded, new[rounded], rounds=tuple(cast.inputs[0] for cast in casts))
    return node.outputs


def _roundings(node: Node, g: Rewriter) -> list[Node]:
    """The node, if it rounds an updated float32 weight to 16 bits. If it is a cat of such nodes, those."""
    casts = [*map(g.producer, node.inputs)] if node.op.kind == "concat" else [node]
    found = [x for x in casts if x and x.op.is_cast and x.inputs[0] in g.updates and x.metas[0].dtype is dtypes.float32]
    found = [x for x in found if x.outputs[0].meta.dtype in dtypes.FLOATS16 and x.outputs[0].meta.numel]
    return found if len({x.outputs for x in found}) == len(casts) else []


@rewrite
def add_epilogues(node: Node, g: Rewriter) -> tuple[Var, ...] | None:
    """Let a matmul add a bias, a residual or another gradient to its result as it stores it, which saves a trip.

    The matmul takes the place of the sum's last op, with the addend as a third input and a body that says what it
    stands for. Only the latest call is a candidate, since an earlier matmul would have to be put off until after it.
    """
    if node.op.kind == "opaque":
        g.memo["candidate"] = _with_epilogue(node, g)
    elif (fused := g.memo.get("candidate")) is not None and node is fused.body[-1]:
        g.add(fused)
        g.memo[node.outputs[0]] = "is stored by a matmul"
        return node.outputs
    return None


def _with_epilogue(matmul: Node, g: Rewriter) -> Node | None:
    """The matmul `with_addend`, if the backend can run that and it saves a trip."""
    if not matmul.op.multiplies_matrices or matmul.op.composite or not (fused := with_addend(matmul, g)):
        return None
    addend, product = fused.inputs[-1], g.reshaped(matmul.outputs[0])
    if not (adds_bias(fused) or (addend.meta.shape == product.meta.shape and _is_stored_anyway(addend, g))):
        return None
    kernel = g.backends(addend.meta.device).kernel_for(matmul)
    return fused if kernel and kernel.adds and kernel.adds(*matmul.metas) else None


def with_addend(matmul: Node, g: Rewriter) -> Node | None:
    """One node for a product of two matrices, any reshapes of it and the add that follows, if one does."""
    body, dtype = [matmul], matmul.metas[0].dtype
    while (add := g.only_reader(body[-1].outputs[0])) and add.only_reshapes:
        body.append(add)
    if add is None or not add.op.is_add or len(add.operands) != 2 or matmul.outputs[0].meta.ndim != 2:
        return None
    product = body[-1].outputs[0]
    (addend,) = [var for var in add.operands if var is not product]
    body.append(add)
    if dtype in dtypes.FLOATS16:  # it rounds as eager mode does only if the addition is in float32, as in `linear`
        widening, rounding = g.producer(addend), g.only_reader(add.outputs[0])
        casts = [node.outputs[0].meta.dtype for node in (widening, rounding) if node and node.op.is_cast]
        if not (widening and rounding and casts == [dtypes.float32, dtype]):
            return None
        addend, body = widening.inputs[0], [widening, *body, rounding]
    last = body[-1]
    if addend.meta.dtype is not dtype or last.outputs[0].meta.numel != product.meta.numel:
        return None
    return matmul._replace(inputs=(*matmul.inputs, addend), outputs=last.outputs, origin=last.origin, body=(*body,))


def adds_bias(fused: Node) -> bool:
    """Is the addend one row, which is added to each row of the product?"""
    _, weight, addend = fused.metas
    return addend.shape[-1:] == fused.outputs[0].meta.shape[-1:] == weight.shape[-1:] == (addend.numel,)


def _is_stored_anyway(var: Var, g: Rewriter) -> bool:
    """If it is not, the add is better off in the kernel that computes `var`."""
    while (producer := g.producer(var)) and producer.only_reshapes and g.only_reader(var):
        var = producer.inputs[0]
    if producer is None or producer.op.kind == "opaque" or var in g.memo:
        return True
    return producer.op.kind != "view" and not g.only_reader(var)


PASSES = [open_composites, choose_kernels, drop_identities, share_subexpressions, keep_half_weights, add_epilogues]
