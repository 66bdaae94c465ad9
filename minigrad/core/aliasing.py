"""Views, and writes to them, although Values never change.

A view remembers its *base* and the *steps* that lead from there. For `row = x[1]` these are a slice and a reshape.

- A write to the view takes the steps backwards. Each view op has a `write_back`, which gives its input with the viewed
  elements replaced. The last result is a whole new Value, and the base's Cell is pointed at it.
- A read of the view first looks whether the base's Cell still has the Value that the view was made from. If not, it
  takes the steps again. So the view that was written, and every other one, sees the new data.

>>> import minigrad as mg
>>> x = mg.zeros(2, 2)
>>> row, column = x[1], x[:, 0]
>>> [step.op for step in row._view.steps]
['slice', 'reshape']
>>> w = mg.tensor([5.0, 7.0], requires_grad=True)
>>> write(row, w)  # which is what `row.copy_(w)` and `x[1] = w` come to
>>> x.tolist(), column.tolist()
([[0.0, 0.0], [5.0, 7.0]], [0.0, 5.0])

`write_back` is Tensor code, so it goes on the tape like any other, and the base takes the Edge of its result. That is
all that it takes for gradients to pass through a write:

>>> column.sum().backward()
>>> w.grad
tensor([1., 0.])

Copying the whole base for one row would be slow, so memory/in_place.py skips that where nobody can tell.
"""

from typing import Any, NamedTuple

from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Shape
from minigrad.core.dispatch import apply
from minigrad.core.op import OPS
from minigrad.core.switches import Switch, modes
from minigrad.core.tape import Edge
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Value


class Step(NamedTuple):
    """One call of a view op."""

    op: str
    attrs: dict[str, Any]
    input_shape: Shape


class View(NamedTuple):
    """What a view has in `Tensor._view`. The base is never itself a view."""

    base: Tensor
    steps: tuple[Step, ...]
    # The base as it was when the view was last computed:
    cell: Cell
    value: Value
    edge: Edge | None
    layout: Layout | None

    def update(self, x: Tensor, reads: bool) -> None:
        """Compute the view `x` again if its base has changed."""
        base, _, cell, value, edge, _ = self
        if cell.backing is not None:
            cell.backing.serve(x, reads)
        is_written = cell.value is not value and not cell.value.has_same_contents(value)
        has_left_backing = x._cell.backing is not None and cell.backing is None
        if is_written or has_left_backing or base._edge is not edge or base._cell is not cell:
            _catch_up(x, self)


def _catch_up(x: Tensor, view: View) -> None:
    base = base_of(view.base)[0]  # after `unsqueeze_()`, it is a view of its old self
    if base._cell is not view.cell:  # `base.data = ...` gave the base other memory. The view stays with the old.
        base = Tensor._of(None, view.edge)
        base._cell, base._layout, base._maker = view.cell, view.layout, view.base._maker
    fresh = replay(base, view.steps)
    x._cell.value, x._cell.backing = fresh._cell.value, fresh._cell.backing
    link(x, base, view.steps)
    has_hooks = x._edge is not None and x._edge.node.hooks and x._edge.node.hooks.on(x._edge.output)
    if not (has_hooks and base._edge is view.edge):  # or else its old Edge still leads to the right place
        set_edge(x, fresh._edge)


def make_view(x: Tensor, op: str, **attrs: Any) -> Tensor:
    """Call a view op. Unlike the result of `apply`, its result and `x` see each other's writes."""
    result = None
    if root_cell(x).backing is not None and (backing := x._now(reads=False)._cell.backing) is not None:
        result = backing.view_of(x, op, attrs)
    return as_view(apply(op, x, **attrs) if result is None else result, x, op, attrs)


def as_view(result: Tensor, x: Tensor, op: str, attrs: dict[str, Any]) -> Tensor:
    """Mark `result`, which this view op has just given for `x`, as a view of `x`."""
    base, steps = base_of(x)
    if base._edge is not None and not modes.grad:
        base = detach(base)
    step = Step(op, attrs, x._cell.value.meta.shape)
    result._layout = _layout_after(x._layout, step, result)
    return _served(link(result, base, (*steps, step)))


def replay(base: Tensor, steps: tuple[Step, ...]) -> Tensor:
    """The view that these steps lead to."""
    result, layout = base, base._layout
    with Switch(grad=True):
        for step in steps:
            result = apply(step.op, result, **step.attrs)
            result._layout = layout = _layout_after(layout, step, result)
    return _served(link(result, base, steps))


def link(view: Tensor, base: Tensor, steps: tuple[Step, ...]) -> Tensor:
    """Note that `view` is what `steps` give for `base` as it is now."""
    value = base._cell.value
    view._view = View(base, steps, base._cell, value, base._edge, base._layout)
    if value.static is not None:
        value.static.add_view(view)
    return view


def _served(view: Any) -> Tensor:
    """If the base's data really lives elsewhere, its Backing hears of the new view."""
    if (backing := view._view.cell.backing) is not None:
        backing.serve(view, reads=False, is_new=True)
    return view


def _layout_after(layout: Layout | None, step: Step, result: Tensor) -> Layout | None:
    if (layout is None and step.op == "reshape") or not (count := result.numel()):
        return None
    start = layout or Layout.row_major(step.input_shape)
    try:
        return OPS[step.op].relayout(start, step.input_shape, **step.attrs).unless_plain(count)  # type: ignore[misc]
    except NotStridedError:  # a view that PyTorch would have refused; see `Tensor.view`
        return None


def write(x: Tensor, new: Tensor) -> None:
    """Give `x` the data of `new`, which has the same Meta. With the tape on, gradients then go to `new`."""
    base, steps = base_of(x._now())
    if modes.grad and base._edge is not None and base._edge.node.op is None:
        raise RuntimeError("a leaf that requires grad, or a view of one, can only be written under mg.no_grad()")
    value, backing = new._now()._cell.value, x._cell.backing
    if steps and backing is not None and backing.can_store_part() and not (modes.grad and (base._edge or new._edge)):
        return backing.store(x._cell, value)  # a view of a NumPy array can be written by itself
    whole = written_back(base._now(), steps, new)._now() if steps else new
    if base._cell.backing is None:
        base._cell.value = whole._cell.value
    else:
        base._cell.backing.store(base._cell, whole._cell.value)
    if modes.grad and base._edge is not whole._edge:
        set_edge(base._now(reads=False), whole._edge)


def written_back(base: Tensor, steps: tuple[Step, ...], new: Tensor) -> Tensor:
    """`base` with `new` in place of the elements that the steps lead to."""
    parents = [base]
    for step in steps[:-1]:
        parents.append(apply(step.op, parents[-1], **step.attrs))
    for parent, step in zip(reversed(parents), reversed(steps), strict=True):
        new = OPS[step.op].write_back(parent, new, **step.attrs)  # type: ignore[misc]
    return new


def set_edge(x: Tensor, edge: Edge | None) -> None:
    """After a write, the gradient of `x` goes elsewhere."""
    old, x._edge = x._edge, edge
    if old is not None and old.node.hooks and edge is not None and edge != old:
        old.node.hooks.follow(x)


def base_of(x: Tensor) -> tuple[Tensor, tuple[Step, ...]]:
    """Its base and the steps from there. A tensor that is no view is its own base."""
    return (x._view.base, x._view.steps) if x._view else (x, ())


def root_cell(x: Tensor) -> Cell:
    """The Cell that holds its data. For a view, that is its base's."""
    return x._view.cell if x._view else x._cell


def detach(x: Tensor) -> Tensor:
    """A tensor off the tape that shares the data of `x`, also after a write to either."""
    alias = Tensor._of(x._now(reads=False)._cell.value, None)
    alias._layout = x._layout
    if x._view is not None:
        alias._cell.backing = x._cell.backing
        return link(alias, detach(x._view.base), x._view.steps)
    alias._cell = x._cell
    return alias


def snapshot(x: Tensor, taped: bool) -> Tensor:
    """A tensor with the present Value of `x`, which later writes do not reach. It is a copy that copies nothing."""
    return Tensor._of(x._now()._cell.value, x._edge if taped else None)
