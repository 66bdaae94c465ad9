"""One record for each op. test_ops.py makes all of an op's tests from it.

A case is a call, a NumPy reference, and its inputs. An input is an `X`, drawn at random in the dtype under
test, or a NumPy array, which is used as it is.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

import formulas
import numpy as np

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.nn import functional as F
from minigrad.ops.collective import reduced
from minigrad.ops.rope import Options

FLOATS = (mg.float64, mg.float32, mg.float16, mg.bfloat16)
INTEGERS = (mg.int64, mg.int32, mg.int8, mg.uint8)
COMPLEX = (mg.complex128, mg.complex64)
REAL, ORDERED = FLOATS + INTEGERS, (*FLOATS, *INTEGERS, mg.bool)
EVERY = ORDERED + COMPLEX


class X:
    def __init__(self, *shape, low=-2.0, high=2.0):
        self.shape, self.low, self.high = shape, low, high


class Case:
    def __init__(self, call, reference, *inputs):
        self.call, self.reference, self.inputs = call, reference, inputs


@dataclass
class Record:
    cases: list
    errors: list  # (exception, words in its message, call)
    dtypes: tuple = FLOATS
    differentiable: bool = True
    result: object = None  # the first output's dtype, or a function of the dtype under test; None for the same
    slack: float = 1.0  # times the dtype's tolerance
    floor: float = 1e-10  # the tolerance of float64; higher where the reference is a finite difference


RECORDS = {}
Positive = partial(X, low=0.3)
ones = mg.ones
KEY = np.array(-1234567890123456789)


def record(name, cases, errors, dtypes=FLOATS, **options):
    RECORDS[name] = Record(cases, errors, dtypes, **options)


def ids(*values):
    return mg.tensor(values, dtype=mg.int64)


def complex_ones(*shape):
    return ones(*shape, dtype=mg.complex64)


def unary(name, reference, call=None, make=X, dtypes=FLOATS, **options):
    call = call or getattr(mg, name)
    cases = [Case(call, reference, make(*shape)) for shape in [(2, 3), (), (0, 2)]]
    bad = (lambda: apply(name, [1.0])) if mg.complex64 in dtypes else lambda: call(complex_ones(2))
    record(name, cases, [(TypeError, name, bad)], dtypes, **options)


def binary(name, call, reference=None, dtypes=REAL, make=X, number=2, **options):
    reference = reference or call
    cases = [Case(call, reference, make(*a), make(*b)) for a, b in [((2, 3), (2, 3)), ((2, 1), (3,)), ((0, 2), ())]]
    if number is not None:
        cases.append(Case(lambda x: call(x, number), lambda x: reference(x, number), make(3)))
    if number is not None and call.__module__ == "_operator":
        cases.append(Case(lambda x: call(number, x), lambda x: reference(number, x), make(3)))
    errors = [(ValueError, "do not broadcast", lambda: call(ones(2, dtype=dtypes[0]), ones(3, dtype=dtypes[0])))]
    record(name, cases, errors, dtypes, **options)


# Elementwise

binary("add", operator.add, dtypes=EVERY, number=True)
binary("mul", operator.mul, dtypes=EVERY, number=True)
binary("sub", operator.sub, dtypes=REAL + COMPLEX)
binary("div", operator.truediv, dtypes=FLOATS, make=Positive)
binary("floor_divide", operator.floordiv)
binary("remainder", operator.mod)
binary("pow", operator.pow, make=Positive, number=4)
binary("maximum", mg.maximum, np.maximum, ORDERED, number=None)
binary("minimum", mg.minimum, np.minimum, ORDERED, number=None)
for name in ("eq", "ne", "lt", "le"):
    binary(name, getattr(operator, name), dtypes=ORDERED, number=1, differentiable=False, result=mg.bool)
for name, call in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    binary(f"bitwise_{name}", call, dtypes=(*INTEGERS, mg.bool), number=True, differentiable=False)
unary("bitwise_not", operator.invert, operator.invert, dtypes=(*INTEGERS, mg.bool), differentiable=False)
unary("neg", operator.neg, dtypes=REAL + COMPLEX)
unary("abs", np.abs, dtypes=REAL)
unary("floor", np.floor, dtypes=REAL)
for name in ("exp", "expm1", "sin", "cos", "tanh"):
    unary(name, getattr(np, name))
for name in ("log", "log1p", "sqrt"):
    unary(name, getattr(np, name), make=Positive)
unary("rsqrt", lambda x: x**-0.5, make=Positive)
unary("erf", formulas.erf)
unary("sigmoid", lambda x: 1 / (1 + np.exp(-x)))
unary("relu", lambda x: np.maximum(x, 0), dtypes=REAL)
unary("silu", lambda x: x / (1 + np.exp(-x)), F.silu)
unary("gelu", lambda x: x * (1 + formulas.erf(x / math.sqrt(2))) / 2, F.gelu)
RECORDS["gelu"].cases.append(
    Case(
        partial(F.gelu, approximate="tanh"),
        lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
        X(5),
    )
)
RECORDS["gelu"].errors.append((ValueError, "approximate", lambda: F.gelu(ones(2), "fast")))
record(
    "integer_power",
    [Case(lambda x, n=n: x**n, lambda x, n=n: x**n, X(*shape)) for n, shape in [(2, (2, 3)), (3, (4,)), (2, (0,))]],
    [(TypeError, "floating-point", lambda: apply("integer_power", ids(1), exponent=2))],
)
MASK = np.array([[True, False, True], [False, False, True]])
record(
    "where",
    [
        Case(mg.where, np.where, MASK, X(2, 3), X(3)),
        Case(lambda mask, x: mg.where(mask, True, x), lambda mask, x: np.where(mask, True, x), MASK, X(2, 1)),
        Case(mg.where, np.where, MASK[:0], X(3), X()),
    ],
    [(TypeError, "bool tensor", lambda: mg.where(ones(2), ones(2), ones(2)))],
    EVERY,
)
record(
    "overwrite",
    [
        Case(lambda old, new: old.clone().copy_(new), lambda old, new: np.broadcast_to(new, old.shape), X(n, 3), X(3))
        for n in (2, 0)
    ],
    [(ValueError, "does not broadcast", lambda: ones(2).copy_(ones(3)))],
    EVERY,
)
record(
    "cast",
    [Case(lambda x: x.to(mg.complex128).clone(), lambda x: x + 0j, X(*shape)) for shape in [(2, 3), (0,)]],
    [(TypeError, "dtype must be", lambda: ones(2).to(np.float32))],
    EVERY,
    result=mg.complex128,
)
record(
    "view_as_real",
    [Case(mg.view_as_real, lambda x: np.stack([x.real, x.imag], -1), X(*shape)) for shape in [(2, 3), (), (0,)]],
    [(TypeError, "complex tensor", lambda: mg.view_as_real(ones(2)))],
    COMPLEX,
    result={mg.complex64: mg.float32, mg.complex128: mg.float64}.get,
)
record(
    "view_as_complex",
    [Case(mg.view_as_complex, lambda x: x[..., 0] + 1j * x[..., 1], X(*shape)) for shape in [(3, 2), (2,), (0, 2)]],
    [(ValueError, "size 2", lambda: mg.view_as_complex(ones(3)))],
    (mg.float32, mg.float64),
    result={mg.float32: mg.complex64, mg.float64: mg.complex128}.get,
)
record(
    "complex",
    [Case(mg.complex, lambda a, b: a + b * 1j, X(*a), X(*b)) for a, b in [((2, 1), (3,)), ((), ()), ((0, 2), (2,))]],
    [(TypeError, "both be float32", lambda: apply("complex", ones(2), ones(2).double()))],
    (mg.float32, mg.float64),
    result={mg.float32: mg.complex64, mg.float64: mg.complex128}.get,
)
for name in ("real", "imag", "conj"):
    record(
        name,
        [Case(getattr(mg, name), getattr(np, name), X(*shape)) for shape in [(2, 3), (), (0,)]],
        [(TypeError, "complex tensor", partial(lambda name: apply(name, ones(2)), name))],
        COMPLEX,
        result=None if name == "conj" else {mg.complex64: mg.float32, mg.complex128: mg.float64}.get,
    )

# Creation

record(
    "full",
    [Case(partial(mg.full_like, fill_value=1), np.ones_like, X(*shape)) for shape in [(2, 3), (), (0,)]],
    [(ValueError, "negative", lambda: ones(-1)), (TypeError, "must be a number", lambda: mg.full((2,), "1"))],
    EVERY,
    differentiable=False,
)
record(
    "iota",
    [
        Case(lambda x: mg.arange(1, 2 * len(x) + 1, 2, dtype=x.dtype), lambda x: np.arange(len(x)) * 2 + 1, X(n))
        for n in (5, 0)
    ],
    [(ValueError, "arange", lambda: mg.arange(0, 5, -1))],
    REAL,
    differentiable=False,
)
record(
    "constant",
    [Case(lambda x: mg.tensor([1, 0][: len(x)], x.dtype), lambda x: np.array([1, 0][: len(x)]), X(n)) for n in (2, 0)],
    [
        (TypeError, "expected numbers", lambda: mg.tensor(["a"])),
        (TypeError, "no int16", lambda: mg.tensor(np.int16(1))),
    ],
    EVERY,
    differentiable=False,
)
record(
    "transfer",
    [Case(lambda x: apply("transfer", x.cpu(), device=x.device), np.copy, X(*shape)) for shape in [(2, 3), (), (0,)]],
    [(ValueError, "no data", lambda: ones(2, device="meta").cpu())],
    EVERY,
)

# Reductions


def reduction(name, reference, errors, dtypes, dims=(None, 0, -1, (0, 2)), **options):
    call = getattr(mg, name)
    cases = [Case(partial(call, dim=dim), partial(reference, axis=dim), X(2, 3, 2)) for dim in dims]
    cases.append(Case(partial(call, axis=1, keepdim=True), partial(reference, axis=1, keepdims=True), X(0, 3)))
    cases.append(Case(call, reference, X()))
    record(name, cases, [*errors, (IndexError, "dim must be", lambda: call(ones(2), 1))], dtypes, **options)


reduction(
    "sum",
    np.sum,
    [(ValueError, "twice", lambda: ones(2).sum((0, 0)))],
    EVERY,
    result=lambda d: d if d in FLOATS + COMPLEX else mg.int64,
)
RECORDS["sum"].cases.append(Case(partial(mg.sum, dim=0), partial(np.sum, axis=0), X(0, 3)))
reduction("mean", np.mean, [(TypeError, "floating-point", lambda: ids(1).mean())], FLOATS)
for name in ("amax", "amin", "argmax", "argmin"):
    positional = {"dims": (None, 0, -1), "differentiable": False, "result": mg.int64} if "arg" in name else {}
    empty = ValueError, "empty axis", partial(lambda name: getattr(ones(0), name)(), name)
    reduction(name, getattr(np, name), [empty], ORDERED, **positional)

# Views


def view(name, pairs, error, shapes=((2, 3, 2), (0, 3, 2))):
    record(name, [Case(call, reference, X(*shape)) for call, reference in pairs for shape in shapes], [error], EVERY)


view("reshape", [(lambda x: x.reshape(-1, 3),) * 2], (ValueError, "cannot make shape", lambda: ones(5).reshape(2, -1)))
view(
    "permute",
    [(lambda x: x.permute(1, -1, 0), lambda x: x.transpose(1, 2, 0))],
    (ValueError, "each axis", lambda: ones(2, 2).permute(0, 0)),
)
view(
    "expand",
    [(lambda x: x.expand(2, -1, 3), lambda x: np.broadcast_to(x, (2, len(x), 3)))],
    (ValueError, "does not broadcast", lambda: ones(2).expand(3)),
    shapes=((2, 1), (0, 1)),
)
view("flip", [(lambda x: x.flip(0, -1), lambda x: x[::-1, :, ::-1])], (IndexError, "dim", lambda: ones(2).flip(1)))
view(
    "slice",
    [(lambda x: x[:, 1:],) * 2, (lambda x: x[:, ::2, 1],) * 2, (lambda x: x[:, 3:],) * 2],
    (IndexError, "do not fit", lambda: ones(3).narrow(0, 2, 2)),
)
view(
    "split",
    [
        (lambda x: x.split([1, 0, 2], 1), lambda x: np.split(x, [1, 1], 1)),
        (lambda x: x.unbind(1)[1], lambda x: x[:, 1]),
        (lambda x: x.chunk(2, -1), lambda x: np.split(x, 2, -1)),
    ],
    (ValueError, "do not add up", lambda: ones(3).split([4, -1])),
)
record(
    "cat",
    [
        Case(lambda *xs: mg.cat(xs, -1), lambda *xs: np.concatenate(xs, -1), X(2, 1), X(2, 0), X(2, 3)),
        Case(lambda a, b: mg.stack([a, b] * 3, 1), lambda a, b: np.stack([a, b] * 3, 1), X(2), X(2)),
    ],
    [
        (ValueError, "shapes must match", lambda: mg.cat([ones(2, 2), ones(2, 3)])),
        (ValueError, "empty", lambda: mg.cat([])),
    ],
    EVERY,
)

# Rows

IDS, NO_IDS = np.array([[2, 0], [2, 2]]), np.zeros(0, np.int64)


def added(rows, at):
    return np.stack([rows[at == i].sum(0) for i in range(3)])


def written(table, at, rows):
    table = table.copy()
    table[at] = rows
    return table


def assign(table, at, rows):
    table = table.clone()
    table[at] = rows
    return table


record(
    "check_index",
    [Case(lambda x: apply("check_index", x, low=-9, high=9), np.copy, X(n)) for n in (4, 0)],
    [(IndexError, "out of range", lambda: apply("check_index", ids(0, 3), low=0, high=3))],
    (mg.int64,),
    differentiable=False,
)
record(
    "take_rows",
    [Case(operator.getitem, operator.getitem, X(3, 2), at) for at in (IDS, IDS - 3, NO_IDS)],
    [(IndexError, "out of range", lambda: ones(3)[ids(3)]), (IndexError, "integers", lambda: ones(3)[ones(1)])],
    EVERY,
)
record(
    "pick",
    [Case(lambda x, at: x[:, at], lambda x, at: x[:, at], X(n, 3, 2), np.array(-2)) for n in (2, 0)],
    [(IndexError, "out of range", lambda: ones(3)[mg.tensor(3)])],
    EVERY,
)
record(
    "add_rows",
    [Case(partial(apply, "add_rows", count=3), added, X(*at.shape, 2), at) for at in (IDS, NO_IDS)],
    [(ValueError, "do not start with", lambda: apply("add_rows", ones(3, 2), ids(0), count=3))],
    (mg.int64, *FLOATS, *COMPLEX),
)
record(
    "put_rows",
    [Case(assign, written, X(3, 2), at, X(len(at), 2)) for at in (np.array([2, 0]), NO_IDS)],
    [(IndexError, "out of range", lambda: assign(ones(3), ids(-4), 0))],
    EVERY,
)
record(
    "gather",
    [
        Case(lambda x, at: x.gather(1, at), lambda x, at: np.take_along_axis(x[: len(at)], at, 1), X(3, 3), at)
        for at in (IDS, IDS[:0])
    ],
    [
        (IndexError, "out of range", lambda: ones(2).gather(0, ids(-1))),
        (ValueError, "does not fit", lambda: ones(2, 2).gather(0, ids(0))),
    ],
    ORDERED,
)
record(
    "embedding",
    [Case(F.embedding, lambda at, weight: weight[at], at, X(3, 2)) for at in (IDS, IDS.astype(np.int32), NO_IDS)],
    [
        (IndexError, "out of range", lambda: F.embedding(ids(-1), ones(3, 2))),
        (TypeError, "integers", lambda: F.embedding(ones(1), ones(3, 2))),
    ],
)

# Products

PRODUCTS = [
    ((2, 3), (3, 2)),
    ((2, 2, 3), (3, 2)),
    ((2, 1, 2, 2), (2, 2, 1)),
    ((3,), (3,)),
    ((2, 0), (0, 3)),
    ((0, 2), (2,)),
]
record(
    "matmul",
    [Case(operator.matmul, operator.matmul, X(*a), X(*b)) for a, b in PRODUCTS],
    [
        (ValueError, "cannot multiply", lambda: ones(2, 3) @ ones(2, 3)),
        (TypeError, "dtypes must match", lambda: ones(2, 2) @ ones(2, 2).double()),
    ],
    (*FLOATS, mg.int64),
)
record(
    "linear",
    [Case(F.linear, lambda x, w, b: x @ w.T + b, X(*shape), X(2, 3), X(2)) for shape in [(2, 2, 3), (3,), (0, 3)]]
    + [Case(F.linear, lambda x, w: x @ w.T, X(2, 3), X(2, 3))],
    [(ValueError, "weight must be", lambda: F.linear(ones(2, 3), ones(3, 2)))],
)

# Normalisation and loss

for name, reference in (
    ("softmax", formulas.softmax),
    ("log_softmax", lambda x, axis: np.log(formulas.softmax(x, axis))),
):
    record(
        name,
        [
            Case(partial(getattr(F, name), dim=dim), partial(reference, axis=dim), X(*shape))
            for dim, shape in [(-1, (2, 3)), (0, (3, 2)), (1, (2, 0)), (1, (0, 2))]
        ],
        [(TypeError, "floating-point", partial(lambda name: getattr(F, name)(ids(1), 0), name))],
    )
NORMS = [((2, 4), (4,)), ((2, 2, 2), (2, 2)), ((0, 3), (3,))]
record(
    "rms_norm",
    [
        Case(lambda x, w: F.rms_norm(x, w.shape, w, 1e-3), partial(formulas.norm, centre=False), X(*a), X(*b))
        for a, b in NORMS
    ],
    [(ValueError, "must end in", lambda: F.rms_norm(ones(2, 3), (2,)))],
)
record(
    "layer_norm",
    [
        Case(
            lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-3),
            partial(formulas.norm, centre=True),
            X(*a),
            X(*b),
            X(*b),
        )
        for a, b in NORMS
    ],
    [(ValueError, "bias must have shape", lambda: F.layer_norm(ones(2, 3), (3,), ones(3), ones(2)))],
)


def added_norm(x, w, b, bias=0, residual=0):
    h = x + bias + 0.5 * residual
    return formulas.norm(h, w, b, centre=True), h


def fused_norm(x, w, b, bias=None, residual=None):
    return F.fused_layer_norm(x, w, b, 1e-3, bias=bias, residual=residual, residual_alpha=0.5)


record(
    "fused_layer_norm",
    [
        Case(fused_norm, added_norm, X(2, 4), X(4), X(4), X(4), X(2, 4)),
        Case(fused_norm, added_norm, X(0, 4), X(4), X(4)),
    ],
    [(ValueError, "residual must have shape", lambda: fused_norm(ones(2, 3), ones(3), ones(3), None, ones(3)))],
    slack=2,
)
record(
    "weight_quantize",
    [Case(F.weight_quantize, lambda w: formulas.levels_and_scales(w, 8), X(rows, 6)) for rows in (3, 0)],
    [
        (ValueError, "bits must be 8 or 4", lambda: F.weight_quantize(ones(2, 4), 2)),
        (ValueError, "group_size must divide", lambda: F.weight_quantize(ones(2, 4), 4, 3)),
    ],
    differentiable=False,
    result=mg.int8,
)
BYTES, NIBBLES = np.array([[3, -127, 0, 5], [-1, 2, 64, 9]], np.int8), np.array([[0x7F, 0x92], [0x01, 0xA0]], np.uint8)
LEVELS = np.array([[-1, 2, 7, -7], [1, 0, 0, -6]])  # of NIBBLES
record(
    "weight_only_linear",
    [
        Case(F.weight_only_linear, lambda x, q, s: x @ (q.T * s), X(3, 4), BYTES, X(2, low=-0.02, high=0.02)),
        Case(F.weight_only_linear, lambda x, q, s: x @ (q.T * s), X(0, 4), BYTES, X(2)),
        Case(
            F.weight_only_linear,
            lambda x, q, s, b: (LEVELS * s.repeat(2, 1)) @ x + b,
            *(X(4), NIBBLES, X(2, 2, low=-0.2, high=0.2), X(2)),
        ),
    ],
    [
        (TypeError, "from weight_quantize", lambda: F.weight_only_linear(ones(4), ones(2, 4), ones(2))),
        (ValueError, "does not fit 4-bit", lambda: F.weight_only_linear(ones(2), mg.tensor(NIBBLES), ones(2))),
        (ValueError, "scale must be", lambda: F.weight_only_linear(ones(4), mg.tensor(BYTES), ones(2, 3))),
        (ValueError, "have bits 8, not 4", lambda: F.weight_only_linear(ones(4), mg.tensor(BYTES), ones(2), bits=4)),
    ],
    dtypes=FLOATS[:2],
)


def attention_up_to(q, k, v, positions):
    scores = np.einsum("bthd,bsd->bths", q, k[:, :, 0]) / 2
    seen = np.arange(k.shape[1]) <= positions[..., None, None]
    return np.einsum("bths,bsd->bthd", formulas.softmax(np.where(seen, scores, -np.inf)), v[:, :, 0])


cached_attention = partial(apply, "cached_attention", scale=0.5)
record(
    "cached_attention",
    [
        Case(cached_attention, attention_up_to, X(1, at.size, 2, 4), X(1, 3, 1, 4), X(1, 3, 1, 4), at)
        for at in (np.array([[1, 5]]), np.zeros((1, 0), np.int64))
    ],
    [(ValueError, "positions", lambda: cached_attention(*[ones(1, 2, 1, 4)] * 3, ids(0, 1)))],
)
record(
    "cross_entropy",
    [
        Case(
            partial(F.cross_entropy, reduction="none"),
            lambda x, t: np.where(t < 0, 0, -np.log(formulas.softmax(x))[np.arange(len(t)), t.clip(0)]),
            X(len(target), 4),
            target,
        )
        for target in (np.array([3, -100, 0]), NO_IDS)
    ],
    [
        (IndexError, "out of range", lambda: F.cross_entropy(ones(1, 3), ids(3))),
        (ValueError, "need targets", lambda: F.cross_entropy(ones(2, 3), ids(0))),
    ],
)

# Gradients that are ops. The references are finite differences.


def gradient(name, cases, bad):
    """A case is the op's call, the forward formula, the upstream gradient, and the forward's inputs."""
    cases = [
        Case(call, lambda g, *xs, formula=formula: formulas.finite_gradient(formula, xs, 0, g), *inputs)
        for call, formula, *inputs in cases
    ]
    record(name, cases, [(ValueError, "g must", bad)], slack=4, floor=1e-8)


for name, attrs in (("silu", [{}]), ("gelu", [{"approximate": "none"}, {"approximate": "tanh"}])):
    gradient(
        f"{name}_grad",
        [
            (partial(apply, f"{name}_grad", **each), RECORDS[name].cases[-i].reference, X(n, 3), X(n, 3))
            for i, each in enumerate(attrs)
            for n in (2, 0)
        ],
        partial(lambda name, attrs: apply(name, ones(2), ones(3), **attrs), f"{name}_grad", attrs[0]),
    )


def norm_grad(g, x, weight, centre=False):
    return apply("norm_grad", g, x, weight, centre=centre, needs=(True, False), shape=weight.shape, eps=1e-3)[0]


gradient(
    "norm_grad",
    [
        (partial(norm_grad, centre=centre), partial(formulas.norm, centre=centre), X(n, 4), X(n, 4), X(4))
        for centre, n in ((False, 2), (True, 2), (False, 0))
    ],
    lambda: norm_grad(ones(1, 2), ones(2, 2), ones(2)),
)
loss_grad = partial(apply, "cross_entropy_grad", ignore_index=-100)
gradient(
    "cross_entropy_grad",
    [(loss_grad, case.reference, X(len(case.inputs[1])), *case.inputs) for case in RECORDS["cross_entropy"].cases],
    lambda: loss_grad(ones(2), ones(1, 3), ids(0)),
)

# Updates

record(
    "total_norm",
    [
        Case(
            partial(apply, "total_norm", order=order),
            lambda *xs, order=order: np.linalg.norm(np.concatenate([x.ravel() for x in xs]), order),
            *(X(*shape) for shape in shapes),
        )
        for order, shapes in [(2.0, [(2, 3), (), (0,)]), (3.0, [(2,)] * 5), (math.inf, [(2, 2), (3,)])]
    ],
    [(TypeError, "floating-point", lambda: apply("total_norm", ids(1), order=2.0))],
    result=lambda dtype: mg.promote_types(dtype, mg.float32),
)


def adam(w, g, lr, t, m, v, *peak, betas, eps, decay, decoupled, maximize):
    g = (-g if maximize else g) + (0 if decoupled else decay * w)
    t, m, v = t + 1, betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g**2
    moments = [m, v, *(np.maximum(x, v) for x in peak)]
    change = m / (1 - betas[0] ** t) / (np.sqrt(moments[-1] / (1 - betas[1] ** t)) + eps)
    return [w - lr * (change + decoupled * decay * w), t, *moments]


ADAM = {"betas": (0.8, 0.9), "eps": 0.01, "decay": 0.1}
record(
    "adam",
    [
        Case(
            *(partial(f, **ADAM, decoupled=not other, maximize=other) for f in (partial(apply, "adam"), adam)),
            *(X(n), X(n), Positive(), Positive(), X(n), *[Positive(n)] * (1 + other)),
        )
        for n, other in ((3, False), (3, True), (0, False))
    ],
    [(ValueError, "must be 0-d", lambda: apply("adam", *[ones(2)] * 6, **ADAM, decoupled=True, maximize=False))],
    FLOATS[:2],
    slack=4,
)

# Random numbers and attention

record(  # of one rank; test_distributed.py has two
    "all_reduce",
    [Case(reduced, np.copy, X(*shape)) for shape in [(2, 3), (), (0, 2)]],
    [(TypeError, "all_reduce", lambda: reduced(ones(2) > 0)), (ValueError, "op must", lambda: reduced(ones(2), "or"))],
    REAL,
    differentiable=False,
)
record(
    "draw_key",
    [Case(partial(apply, "draw_key"), formulas.draw_key, counter) for counter in (KEY, IDS, NO_IDS)],
    [(TypeError, "int64", lambda: apply("draw_key", ones(())))],
    (mg.int64,),
    differentiable=False,
)
record(
    "uniform",
    [Case(partial(apply, "uniform"), formulas.uniform, KEY, at) for at in (np.array([[0, 1], [7, 2**40 + 5]]), NO_IDS)],
    [(TypeError, "int64", lambda: apply("uniform", ones(()), ids(0)))],
    (mg.float32,),
    differentiable=False,
)
record(
    "dropout",
    [
        Case(partial(apply, "dropout", p=0.4), lambda x, key: x * formulas.kept(key, x.shape, 0.4), X(n, 4), KEY)
        for n in (3, 0)
    ],
    [(ValueError, "between 0 and 1", lambda: F.dropout(ones(2), 1.5))],
)
attend = partial(F.scaled_dot_product_attention, enable_gqa=True)
QKV = X(1, 2, 2, 2), X(1, 1, 3, 2), X(1, 1, 3, 1)


def attention_grad(g, q, k, v):
    options = {"causal": True, "scale": q.shape[-1] ** -0.5, "dropout": 0.0}
    saved = apply("attention", q, k, v, None, None, **options)
    return apply("attention_grad", g, None, *saved, q, k, v, None, None, mask_grad=False, **options)


record(
    "attention",
    [
        Case(partial(attend, is_causal=True), partial(formulas.attention, causal=True), *[X(2, 3, 2)] * 3),
        Case(attend, formulas.attention, *QKV, MASK & [[True], [False]]),
        Case(attend, formulas.attention, *QKV, X(2, 3)),
        Case(
            lambda q, k, v, key: apply("attention", q, k, v, None, key, causal=False, scale=0.5**0.5, dropout=0.3)[0],
            lambda q, k, v, key: formulas.attention(q, k, v, keep=formulas.kept(key, (1, 2, 2, 3), 0.3)),
            *QKV,
            KEY,
        ),
        Case(attend, formulas.attention, X(1, 0, 2), X(1, 2, 2), X(1, 2, 2)),
        Case(attend, formulas.attention, X(1, 2, 2), X(1, 0, 2), X(1, 0, 2)),
    ],
    [
        (ValueError, "must divide", lambda: attend(ones(3, 2, 2), ones(2, 2, 2), ones(2, 2, 2))),
        (ValueError, "head size", lambda: attend(ones(1, 2, 2), ones(1, 2, 3), ones(1, 2, 2))),
        (TypeError, "mask must be", lambda: attend(*[ones(1, 2, 2)] * 3, ids(1))),
    ],
    slack=2,
)
record(
    "attention_grad",
    [
        Case(
            attention_grad,
            lambda g, *qkv: [
                formulas.finite_gradient(partial(formulas.attention, causal=True), qkv, i, g) for i in range(3)
            ],
            X(n, 2, 2, 1),
            *(X(n, *x.shape[1:]) for x in QKV),
        )
        for n in (1, 0)
    ],
    [(ValueError, "do not belong", lambda: attention_grad(ones(1, 3, 2), *[ones(1, 2, 2)] * 3))],
    slack=4,
    floor=1e-8,
)

# rope, clip, partial_concat and topk


def rope_cases(back):
    def case(x, table=None, at=None, others=(), pairing="adjacent", width=None, time_major=False, base=1e4):
        def unpack(inputs):
            inputs = list(inputs)
            sin, cos = (inputs.pop(), inputs.pop()) if table else (None, None)
            return sin, cos, (None if at is None else inputs.pop()), inputs

        def call(*inputs):
            sin, cos, at, xs = unpack(inputs)
            if back:
                return apply("rope_grad", sin, cos, at, *xs, options=Options(pairing, width, time_major, base))
            return mg.rope(
                *xs,
                sin=sin,
                cos=cos,
                position_ids=at,
                pairing=pairing,
                rotary_dim=width,
                time_major=time_major,
                base=base,
            )

        def reference(*inputs):
            *given, xs = unpack(inputs)
            return [
                formulas.rope(x, *given, pairing=pairing, width=width, time_major=time_major, base=base, back=back)
                for x in xs
            ]

        return Case(call, reference, x, *others, *([] if at is None else [at]), *([X(*table)] * 2 if table else []))

    return [
        case(X(1, 2, 2, 4), others=[X(1, 2, 1, 4)] * 2, pairing="half", base=100.0),
        case(X(2, 2, 1, 4), at=IDS),
        case(X(1, 2, 1, 4), (3, 4), others=[X(1, 2, 2, 4)]),
        case(X(2, 1, 1, 5), (1, 1, 3, 2), np.array([2, 2]), pairing="half", width=4, time_major=True),
        case(X(2, 2, 1, 2), (2, 3, 1, 2), IDS, pairing="half"),
        case(X(0, 2, 1, 4), (1, 2, 1, 2)),
    ]


def bad_rope(**options):
    return lambda: mg.rope(ones(1, 2, 1, 4), **{k: v() if callable(v) else v for k, v in options.items()})


def table():
    return ones(2, 4)


record(
    "rope",
    rope_cases(back=False),
    [
        (ValueError, "head_dim must be even", lambda: mg.rope(ones(2, 8, 4, 7))),
        (ValueError, "four axes", lambda: mg.rope(ones(2, 4))),
        (ValueError, "both sin and cos", bad_rope(sin=table)),
        (ValueError, "both sin and cos", bad_rope(sin=table, cos=lambda: ones(3, 4))),
        (TypeError, "tables must be", bad_rope(sin=lambda: table().half(), cos=lambda: table().half())),
        (ValueError, "must agree", bad_rope(k=lambda: ones(1, 3, 1, 4))),
        (ValueError, "pairing", bad_rope(pairing="neox")),
        (IndexError, "out of range", bad_rope(position_ids=lambda: ids(0, -1))),
        (IndexError, "out of range", bad_rope(position_ids=lambda: ids(0, 2), sin=table, cos=table)),
    ],
)
record(
    "rope_grad",
    rope_cases(back=True),
    [
        (
            ValueError,
            "even",
            lambda: apply("rope_grad", None, None, None, ones(1, 1, 1, 3), options=Options("half", None, False, 1e4)),
        )
    ],
)


def row_gradients(*gs_and_xs, pairing, width):
    """By the formula's linearity in the tables: a table of ones and one of zeros isolate each term."""
    gs, xs = gs_and_xs[::2], gs_and_xs[1::2]
    one, zero = np.ones((xs[0].shape[1], width)), np.zeros((xs[0].shape[1], width))
    turned = partial(formulas.rope, pairing=pairing, width=width)
    return [
        sum((g * turned(x, *tables))[..., :width].sum(2) for g, x in zip(gs, xs, strict=True))
        for tables in ((one, zero), (zero, one))
    ]


def table_grad(*inputs, pairing="half", width=None):
    return apply("rope_table_grad", *inputs, options=Options.of(pairing, width))


record(
    "rope_table_grad",
    [
        Case(partial(table_grad, **options), partial(row_gradients, **options), *(X(*shape) for shape in shapes * 2))
        for options, shapes in [
            ({"pairing": "adjacent", "width": 4}, [(1, 2, 2, 5)] * 2),
            ({"pairing": "half", "width": 4}, [(2, 1, 2, 4)]),
            ({"pairing": "half", "width": 2}, [(0, 1, 1, 2)]),
        ]
    ],
    [(ValueError, "followed by an input", lambda: table_grad(ones(1, 1, 1, 2), ones(1, 1, 2, 2)))],
    result=lambda dtype: mg.promote_types(dtype, mg.float32),
)
record(
    "clip",
    [
        Case(partial(mg.clip, min=0, max=1), lambda x: x.clip(0, 1), X(2, 4)),
        Case(partial(mg.clamp, max=1), lambda x: x.clip(None, 1), X(4)),
        Case(mg.clip, lambda x, low, high: np.minimum(np.maximum(x, low), high), X(2, 4), X(4), X(2, 1)),
        Case(partial(mg.clip, min=0), np.copy, X(0)),
    ],
    [(ValueError, "must not exceed", lambda: ones(2).clip(1, 0)), (ValueError, "NaN", lambda: ones(2).clip(math.nan))],
    REAL,
)
record(
    "clip_grad",
    [
        Case(lambda g, x: apply("clip_grad", g, x, 0, 1), lambda g, x: g * ((x >= 0) & (x <= 1)), X(n, 4), X(n, 4))
        for n in (3, 0)
    ],
    [(ValueError, "g must be", lambda: apply("clip_grad", ones(2), ones(3), 0, 1))],
    (*FLOATS, mg.int32, mg.int64),
)
WINDOWS = [(2, 1, 2, slice(1, 3)), (2, -3, -1, slice(1, 4)), (2, 0, 0, slice(0)), (0, 1, 2, slice(1, 3))]
record(
    "partial_concat",
    [
        Case(
            lambda a, b, start=start, length=length: mg.partial_concat([a, b, a], start, length),
            lambda a, b, window=window: np.hstack([a[:, window], b[:, window], a[:, window]]),
            *[X(rows, 4)] * 2,
        )
        for rows, start, length, window in WINDOWS
    ],
    [
        (ValueError, "start_index", lambda: mg.partial_concat([ones(2, 4)], 4)),
        (IndexError, "pass the width", lambda: mg.partial_concat([ones(2, 4)], 3, 2)),
        (ValueError, "empty", lambda: mg.partial_concat([])),
        (ValueError, "one shape and dtype", lambda: mg.partial_concat([ones(2, 4), ones(2, 4).double()])),
    ],
    (*FLOATS, mg.int32, mg.int64, *COMPLEX),
)
concat_grad = partial(mg.ops.partial_concat_grad, count=2, width=4, start_index=1, length=2)
record(
    "partial_concat_grad",
    [
        Case(concat_grad, lambda g: [np.pad(part, ((0, 0), (1, 1))) for part in np.hsplit(g, 2)], X(n, 4))
        for n in (2, 0)
    ],
    [(ValueError, "does not hold", lambda: concat_grad(ones(2, 3)))],
    (*FLOATS, mg.int32, mg.int64, *COMPLEX),
)
record(
    "topk",
    [
        Case(
            partial(mg.topk, k=k, dim=dim, largest=largest),
            partial(formulas.topk, k=k, axis=dim, largest=largest),
            X(*shape),
        )
        for k, dim, largest, shape in [
            (2, -1, True, (2, 5)),
            (3, 0, False, (3, 2)),
            (0, 0, True, (3,)),
            (1, 1, True, (0, 2)),
        ]
    ]
    + [Case(partial(mg.topk, k=1), lambda x: (x, np.array(0)), X())],
    [(ValueError, "k must be", lambda: ones(2).topk(3)), (ValueError, "k must be", lambda: ones(2).topk(-1))],
    REAL,
)


record(
    "topk_grad",
    [
        Case(
            partial(mg.ops.topk_grad, shape=shape, dim=0),
            partial(formulas.topk_grad, shape=shape, axis=0),
            X(*at.shape),
            at,
        )
        for at, shape in ((np.array([[1, 2], [2, 0]]), (3, 2)), (IDS[:, :0], (3, 0)))
    ],
    [(ValueError, "do not come from", lambda: apply("topk_grad", ones(2), ids(0), shape=(3,), dim=0))],
    (*FLOATS, mg.int32, mg.int64),
)
