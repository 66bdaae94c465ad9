"""Random programs that make views, ties and arrays of each other and write through them. NumPy plays PyTorch."""

import random
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad.memory import sharing, ties

TENSORS, ARRAYS = [f"t{i}" for i in range(5)], ["a0", "a1"]
VIEWS = ["{}[1:]", "{}[:, :-1]", "{}.T", "{}[::2]", "{}.reshape(1, -1)", "{}[:, 1:]", "{}[ZERO][None]"]


class Model:
    """What a tensor is to PyTorch: a handle to strided memory."""

    def __init__(self, array):
        self.array = array

    data = property(lambda self: Model(self.array), lambda self, other: setattr(self, "array", other.array))
    T = property(lambda self: Model(self.array.T))
    shape = property(lambda self: self.array.shape)

    def __getitem__(self, key):
        return Model(self.array[key].copy(order="C") if isinstance(key, np.ndarray) else self.array[key])

    def __mul__(self, number):
        return Model(self.array * number)

    def reshape(self, *shape):
        return Model(self.array.reshape(shape))

    def contiguous(self):
        return self if self.array.flags.c_contiguous else Model(self.array.copy(order="C"))

    def add_(self, other):
        self.array += getattr(other, "array", other)

    def amax(self):
        return Model(self.array.max())

    def detach(self):
        return self.data

    def numpy(self):
        return self.array[...]

    def tolist(self):
        return self.array.tolist()


def statement(rng, with_arrays, kind=None):
    t, u, a, b, n = *rng.choices(TENSORS, k=2), *rng.choices(ARRAYS, k=2), rng.randrange(1, 9)
    view = rng.choice(VIEWS)
    shrinks = f"if min({u}.shape) > 1: "
    writes = [f"{t}.add_({n})", f"{t}.add_({u}.amax() * -1)", f"{shrinks}{view.format(u)}.add_({n})"]
    reads = [f"out.append({t} * 2)", f"out.append({t}[FIRST])", f"{shrinks}out.append({view.format(u)})"]
    links = [
        f"{shrinks}{t} = {view.format(u)}",
        f"{shrinks}{t} = lib.Parameter({view.format(u)}, False)",
        f"{shrinks}{t}.data = {view.format(u)}",
        *(f"{t} = {u}.detach()", f"{t}.data = {u}", f"{t} = {u} * 1", f"{t} = {u}.contiguous()", f"{t} = fresh()"),
    ]
    if with_arrays:
        writes += [f"{a} += {n}"]
        reads += [f"out.append(lib.from_numpy({a}) * 3)"]
        links += [f"{a} = {t}.numpy()", f"{t} = lib.from_numpy({a})"] * 2 + [f"{a} = {b}.T", f"{a} = {b}.copy()"]
    return rng.choice({"read": reads, "write": writes}.get(kind, links + writes + reads))


def program(seed, with_arrays):
    """A step that is called again and again, with other statements in between. Many steps can be replayed."""
    rng = random.Random(seed)
    kinds = rng.choice([["read"], ["read", "write"], ["read", "write"], [None]])
    body = [statement(rng, with_arrays, rng.choice(kinds)) for _ in range(4)]
    if kinds != [None]:
        body = [line for line in body if not line.startswith("a")]
    lines = [statement(rng, with_arrays) for _ in range(10)]
    given = rng.sample(TENSORS, rng.randrange(3))
    names = ", ".join(name for name in TENSORS + ARRAYS if name not in given)
    lines += ["@wrap", f"def step({', '.join(given)}):", f" global {names}", " out = []"]
    lines += [f" {line}" for line in [*body, "return out"]]
    for _ in range(7):
        lines += [f"kept = step({', '.join(given)})"]
        lines += [statement(rng, with_arrays, rng.choice(["write", None])) for _ in range(rng.randrange(3))]
        lines += ["seen.append([x.tolist() for x in kept])", "del kept"]
    lines += [f"seen.append([x.tolist() for x in [{', '.join(TENSORS + ARRAYS)}, *out]])"]
    return "\n".join(lines)


def outcome(source, lib, wrap):
    def table():
        return np.arange(20.0, dtype=np.float32).reshape(4, 5).copy()

    names = {"lib": lib, "wrap": wrap, "fresh": lambda: lib.tensor(table()), "out": [], "seen": []}
    names |= {"ZERO": lib.index(0), "FIRST": lib.index([0])}
    names |= {name: names["fresh"]() for name in TENSORS} | {name: table() for name in ARRAYS}
    exec(compile(source, "program.py", "exec"), names)
    return names["seen"]


NUMPY = types.SimpleNamespace(
    tensor=Model,
    from_numpy=lambda array: Model(array[...]),
    Parameter=lambda x, _: x.data,
    index=lambda i: np.array(i) if isinstance(i, list) else i,
)
MINIGRAD = types.SimpleNamespace(tensor=mg.tensor, from_numpy=mg.from_numpy, Parameter=mg.nn.Parameter, index=mg.tensor)


def check(seed, with_arrays, wrap):
    source = program(seed, with_arrays)
    assert outcome(source, MINIGRAD, wrap) == outcome(source, NUMPY, lambda step: step), f"seed {seed}:\n{source}"


def test_eager(device):
    for seed in range(40 if device == "cpu" else 6):
        check(seed, device == "cpu", lambda step: step)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 240, 60))
@pytest.mark.devices("cpu", "cuda")
def test_compiled(device, first, monkeypatch):
    for seed in range(first, first + (60 if device == "cpu" else 10)):
        monkeypatch.setattr(sharing, "LARGE", 1 if seed % 3 == 0 else 1 << 22)
        monkeypatch.setattr(ties, "MANY", 1 if seed % 5 == 0 else 8)
        check(seed, device == "cpu" and seed % 4 > 0, mg.compile)
