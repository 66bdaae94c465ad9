"""Seeded programs that read and change Python state in random ways, compiled and plain.

MINIGRAD_RANDOM_PROGRAMS=2000 widens the search.
"""

import os
import random

import pytest
from scripts import PRELUDE, assert_same, flat

import minigrad as mg

SET_UP = """
@dataclasses.dataclass(slots=True)
class Slots: v: object
class Plain:
    shared = 1.5
    def __init__(self): self.v, self.inner, self._p = 1, types.SimpleNamespace(v=2), 0.25
    p = property(lambda self: self._p, lambda self, v: setattr(self, "_p", v))
def make():
    v = 1
    def put(new):
        nonlocal v
        v = new
    return (lambda: v), put
def helper(y): return y
get, put = make()
g, h, obj, slots, given = 1, 0.5, Plain(), Slots(1), Plain()
table, items, queue, array = {"a": 1, "b": {"c": [2]}}, [1, 2], collections.deque([1]), np.ones(2)
m, log, rng, count = Scaled(v=1, t=mg.ones(3)), [], random.Random(0), itertools.count()
m.register_buffer("b", mg.ones(3))
t, base, tensors = mg.ones(3), mg.ones(2, 3), [mg.ones(3)]
row, w = base[0], nn.Parameter(mg.ones(3))
opt = mg.optim.SGD([w], lr=0.125, momentum=0.5)
"""
NUMBERS = [
    *("g", "h", "obj.v", "obj.inner.v", "obj.p", "obj.shared", "Plain.shared", "slots.v", "c.v", "m.v", "table['a']"),
    *("table['b']['c'][0]", "items[-1]", "queue[0]", "array[1]", "vars(obj)['v']", "opt.param_groups[0]['lr']"),
]
READ_ONLY = ["get()", "len(items)", "len(log)", "getattr(m, 'extra', 1)", "hasattr(obj, 'flag')", "m.training"]
OPAQUE = ["rng.randrange(3)", "next(count) % 3", "round(y.sum().item())"]
TENSORS = ["t", "m.t", "m.b", "tensors[0]", "row", "base[1]", "x", "w.data"]


def number(rng):
    return rng.choice(OPAQUE if rng.random() < 0.06 else NUMBERS + READ_ONLY)


def change(rng, inside):
    """A statement that changes some state."""
    place, tensor, value = rng.choice(NUMBERS), rng.choice(TENSORS), rng.choice(["0", "1", "2", "0.5", "-0.25", "1.0"])
    new = "(y * 0.5).detach()" if inside else f"mg.full((3,), {value} * 1.0)"
    return rng.choice([
        *[f"{place} = {value}", f"{place} = {place} * 0.5 + 0.25", f"{tensor}.mul_(0.5).add_({new})"] * 3,
        *[f"{rng.choice(TENSORS[:4])} = {new}", f"h = h * 0.5 + {value}"] * 2,
        f"{tensor}.copy_({rng.choice(TENSORS)})",
        f"{rng.choice(TENSORS[:4])} = {tensor}",
        f"{rng.choice(TENSORS[:4])}.data = {new}",
        f"put({value})",
        f"items.append({value})",
        f"queue.appendleft({value})",
        f"log.append({new})",
        f"m.extra = {value}",
        "obj.flag = True",
        "vars(obj).pop('flag', None)",
        "m.train(not m.training)",
        "m.eval()",
        "obj = Plain()",
        f"helper = lambda y: y + {value}",
        f"table['b'] = {{'c': [{value}]}}",
        "w.grad = None",
    ])  # fmt: skip


def statement(rng):
    kind = rng.random()
    if kind < 0.15:
        return change(rng, inside=True)
    return rng.choice([
        f"y = y * {number(rng)}",
        f"y = y + {number(rng)} * x",
        "y = y - h",
        f"y = y + {rng.choice(TENSORS)}",
        f"y = y + 1 if {number(rng)} > 0.75 else y.sin()",
        f"if {number(rng)} > 0.75: {change(rng, inside=True)}",
        "y = helper(y).tanh()",
        "y = y * w",
        "(y.detach() * w).sin().sum().backward()",
        f"if {number(rng)} > 0.75: opt.step(); opt.zero_grad()",
    ])  # fmt: skip


def program(seed):
    rng = random.Random(seed)
    lines = ["def f(x, c):", "    global g, h, t, obj, helper", "    y = x * 1"]
    lines += [f"    {statement(rng)}" for _ in range(rng.randint(2, 6))]
    lines += [f"    return y, {rng.choice([*TENSORS, 'y[1:]', number(rng)])}", "c = given"]
    habit = rng.choice(["pass", "pass", "h = h * 0.75 + 0.125", change(rng, inside=False)])
    for _ in range(6):
        lines += [f"for _ in range({rng.randint(1, 5)}):", "    call()", f"    {habit}", change(rng, inside=False)]
    return "\n".join(lines)


def observe(text, wrap):
    names, observed, function = {}, [], []

    def call():
        function[:] = function or [wrap(names["f"])]
        y, other = function[0](names["x"], names["c"])
        if y.requires_grad:
            y.sum().backward()
        state = [eval(place, names) for place in NUMBERS + READ_ONLY + TENSORS]
        observed.extend(flat([y, other, state, names["log"], names["w"].grad]))

    names["call"] = call
    exec(PRELUDE + SET_UP + text, names)
    return observed, function[0]


COUNT = int(os.environ.get("MINIGRAD_RANDOM_PROGRAMS", "120"))


@pytest.mark.parametrize("first", range(0, COUNT, 20))
@pytest.mark.slow
def test_compiled_equals_plain(device, first):
    """The XPU needs no C compiler, so it takes most of the programs."""
    replayed = 0
    for seed in range(first, first + (20 if device == "xpu" else 2)):
        text = program(seed)
        (wanted, _), (got, function) = observe(text, lambda function: function), observe(text, mg.compile)
        assert_same(got, wanted, f"seed {seed}:\n{text}")
        replayed += function._jit.history.counts["replayed"]
    assert replayed > 20 or device != "xpu"
