"""One record for each op. test_ops.py makes all of an op's tests from it.

The calls come from the op itself, which lists its `samples`. A record adds what only tests need: a `reference` in
NumPy, which takes the op's own arguments; the calls that must fail; and `more` calls, such as those with empty inputs.

One of `more` is a Sample, or else a Case, which goes through a public function and so has a reference of its own. A
Case's input is an `X`, drawn at random in the dtype under test, or a NumPy array, which is used as it is.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

import formulas
import numpy as np

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.core.op import OPS
from minigrad.nn import functional as F
from minigrad.ops.collective import reduced
from minigrad.ops.define import Sample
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
    special: list  # cases of given floats, such as NaN, at which there may be no derivative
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


def case_of(sample, call, reference):
    make = Positive if sample.positive else X
    inputs = [make(*x) if type(x) is tuple else x for x in sample.tensors.values()]
    return Case(sample.bound(sample.call or call), sample.bound(reference), *inputs)


def record(name, more, errors, dtypes=FLOATS, *, reference=None, call=None, **options):
    """`call` is a public function that takes the op's own arguments. Without one, the samples go to the op itself."""
    assert reference or not OPS[name].samples or name == "cast", f"{name}: its samples need a reference"
    given = [*OPS[name].samples, *more] if reference else more
    cases = [x if type(x) is Case else case_of(x, call or partial(apply, name), reference) for x in given]
    special = [case for case in cases if list in map(type, case.inputs)]
    RECORDS[name] = Record([case for case in cases if case not in special], special, errors, dtypes, **options)


def ids(*values):
    return mg.tensor(values, dtype=mg.int64)


def complex_ones(*shape):
    return ones(*shape, dtype=mg.complex64)


def like_the_first(name, *inputs):
    """Other inputs for the op's first sample."""
    first = OPS[name].samples[0]
    return Sample(*inputs, call=first.call, positive=first.positive, **first.attrs)


def unary(name, reference, call=None, dtypes=FLOATS, **options):
    call = call or getattr(mg, name)
    more = [like_the_first(name, shape) for shape in [(), (0, 2)]]
    bad = (lambda: apply(name, [1.0])) if mg.complex64 in dtypes else lambda: call(complex_ones(2))
    record(name, more, [(TypeError, name, bad)], dtypes, reference=reference, call=call, **options)


def binary(name, call, reference=None, dtypes=REAL, **options):
    more = [like_the_first(name, *shapes) for shapes in [((2, 3), (2, 3)), ((0, 2), ())]]
    if call.__module__ == "_operator":
        more.append(like_the_first(name, True if mg.bool in dtypes else 2, (3,)))
    errors = [(ValueError, "do not broadcast", lambda: call(ones(2, dtype=dtypes[0]), ones(3, dtype=dtypes[0])))]
    record(name, more, errors, dtypes, reference=reference or call, call=call, **options)


# Elementwise

binary("add", operator.add, dtypes=EVERY)
binary("mul", operator.mul, dtypes=EVERY)
binary("sub", operator.sub, dtypes=REAL + COMPLEX)
binary("div", operator.truediv, dtypes=FLOATS)
binary("floor_divide", operator.floordiv)
binary("remainder", operator.mod)
binary("pow", operator.pow)
binary("maximum", mg.maximum, np.maximum, ORDERED)
binary("minimum", mg.minimum, np.minimum, ORDERED)
for name in ("eq", "ne", "lt", "le"):
    binary(name, getattr(operator, name), dtypes=ORDERED, differentiable=False, result=mg.bool)
for name, call in (("and", operator.and_), ("or", operator.or_), ("xor", operator.xor)):
    binary(f"bitwise_{name}", call, dtypes=(*INTEGERS, mg.bool), differentiable=False)
unary("bitwise_not", operator.invert, operator.invert, dtypes=(*INTEGERS, mg.bool), differentiable=False)
unary("neg", operator.neg, dtypes=REAL + COMPLEX)
unary("abs", np.abs, dtypes=REAL)
unary("floor", np.floor, dtypes=REAL)
for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh"):
    unary(name, getattr(np, name))
unary("atan", np.vectorize(math.atan, otypes=[float]))
unary("rsqrt", lambda x: x**-0.5)
unary("erf", formulas.erf)
unary("sigmoid", lambda x: 1 / (1 + np.exp(-x)))
unary("relu", lambda x: np.maximum(x, 0), dtypes=REAL)
unary("silu", formulas.silu, F.silu)
unary("gelu", formulas.gelu, F.gelu)
RECORDS["gelu"].errors.append((ValueError, "approximate", lambda: F.gelu(ones(2), "fast")))
record(
    "integer_power",
    [Sample((0,), exponent=2)],
    [(TypeError, "floating-point", lambda: apply("integer_power", ids(1), exponent=2))],
    reference=lambda x, exponent: x**exponent,
    call=lambda x, exponent: x**exponent,
)
MASK = np.array([[True, False, True], [False, False, True]])
record(
    "where",
    [Sample(MASK, True, (2, 1)), Sample(MASK[:0], (3,), ())],
    [(TypeError, "bool tensor", lambda: mg.where(ones(2), ones(2), ones(2)))],
    EVERY,
    reference=np.where,
    call=mg.where,
)
record(
    "overwrite",
    [
        Case(lambda old, new: old.clone().copy_(new), lambda old, new: np.broadcast_to(new, old.shape), X(n, 3), X(3))
        for n in (2, 0)
    ],
    [(ValueError, "does not broadcast", lambda: ones(2).copy_(ones(3)))],
    EVERY,
    reference=lambda old, new: new,
)
record(  # its sample rounds, and so has no finite differences; test_xpu.py casts between all the other dtypes
    "cast",
    [Case(lambda x: x.to(mg.complex128).clone(), lambda x: x + 0j, X(*shape)) for shape in [(2, 3), (0,)]],
    [(TypeError, "dtype must be", lambda: ones(2).to(np.float32))],
    EVERY,
    result=mg.complex128,
)
record(
    "view_as_real",
    [Sample(()), Sample((0,))],
    [(TypeError, "complex tensor", lambda: mg.view_as_real(ones(2)))],
    COMPLEX,
    result={mg.complex64: mg.float32, mg.complex128: mg.float64}.get,
    reference=lambda x: np.stack([x.real, x.imag], -1),
    call=mg.view_as_real,
)
record(
    "view_as_complex",
    [Sample((2,)), Sample((0, 2))],
    [(ValueError, "size 2", lambda: mg.view_as_complex(ones(3)))],
    (mg.float32, mg.float64),
    result={mg.float32: mg.complex64, mg.float64: mg.complex128}.get,
    reference=lambda x: x[..., 0] + 1j * x[..., 1],
    call=mg.view_as_complex,
)
record(
    "complex",
    [Sample((), ()), Sample((0, 2), (2,))],
    [(TypeError, "both be float32", lambda: apply("complex", ones(2), ones(2).double()))],
    (mg.float32, mg.float64),
    result={mg.float32: mg.complex64, mg.float64: mg.complex128}.get,
    reference=lambda a, b: a + b * 1j,
    call=mg.complex,
)
for name in ("real", "imag", "conj"):
    record(
        name,
        [Sample(()), Sample((0,))],
        [(TypeError, "complex tensor", partial(lambda name: apply(name, ones(2)), name))],
        COMPLEX,
        reference=getattr(np, name),
        call=getattr(mg, name),
        result=None if name == "conj" else {mg.complex64: mg.float32, mg.complex128: mg.float64}.get,
    )

# Creation

record(
    "full",
    [Sample(shape, call=partial(mg.full_like, fill_value=1)) for shape in [(), (0,)]],
    [(ValueError, "negative", lambda: ones(-1)), (TypeError, "must be a number", lambda: mg.full((2,), "1"))],
    EVERY,
    differentiable=False,
    reference=np.ones_like,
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
    reference=lambda x: np.arange(x.size).reshape(x.shape),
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


def reduction(name, function, errors, dtypes, dim=(0, -1), **options):
    def reference(x, dims):
        return function(x, axis=dims[0] if len(dims) == 1 else None, keepdims=True)

    call = getattr(mg, name)
    more = [
        Case(partial(call, dim=dim), partial(function, axis=dim), X(2, 3, 2)),
        Case(partial(call, axis=1, keepdim=True), partial(function, axis=1, keepdims=True), X(0, 3)),
        Case(call, function, X()),
    ]
    errors = [*errors, (IndexError, "dim must be", lambda: call(ones(2), 1))]
    record(name, more, errors, dtypes, reference=reference, **options)


reduction(
    "sum",
    np.sum,
    [(ValueError, "twice", lambda: ones(2).sum((0, 0)))],
    EVERY,
    result=lambda d: d if d in FLOATS + COMPLEX else mg.int64,
)
reduction("mean", np.mean, [(TypeError, "floating-point", lambda: ids(1).mean())], FLOATS)
for name in ("amax", "amin", "argmax", "argmin"):
    positional = {"dim": -1, "differentiable": False, "result": mg.int64} if "arg" in name else {}
    empty = ValueError, "empty axis", partial(lambda name: getattr(ones(0), name)(), name)
    reduction(name, getattr(np, name), [empty], ORDERED, **positional)

# Views


def view(name, reference, pairs, error, shapes=((0, 3, 2),)):
    more = [Case(call, expected, X(*shape)) for call, expected in pairs for shape in shapes]
    record(name, more, [error], EVERY, reference=reference)


view(
    "reshape",
    lambda x, shape: x.reshape(shape),
    [(lambda x: x.reshape(-1, 3),) * 2],
    (ValueError, "cannot make shape", lambda: ones(5).reshape(2, -1)),
)
view(
    "permute",
    lambda x, dims: x.transpose(dims),
    [(lambda x: x.permute(1, -1, 0), lambda x: x.transpose(1, 2, 0))],
    (ValueError, "each axis", lambda: ones(2, 2).permute(0, 0)),
)
view(
    "expand",
    np.broadcast_to,
    [(lambda x: x.expand(2, -1, 3), lambda x: np.broadcast_to(x, (2, len(x), 3)))],
    (ValueError, "does not broadcast", lambda: ones(2).expand(3)),
    shapes=((0, 1),),
)
view(
    "flip",
    lambda x, dims: np.flip(x, dims),
    [(lambda x: x.flip(0, -1), lambda x: x[::-1, :, ::-1])],
    (IndexError, "dim", lambda: ones(2).flip(1)),
)
view(
    "slice",
    lambda x, dim, start, length, step: x.take(start + step * np.arange(length), dim),
    [(lambda x: x[:, 1:],) * 2, (lambda x: x[:, ::2, 1],) * 2],
    (IndexError, "do not fit", lambda: ones(3).narrow(0, 2, 2)),
    shapes=((2, 3, 2), (0, 3, 2)),
)
view(
    "split",
    lambda x, dim, sizes: np.split(x, np.cumsum(sizes)[:-1], dim),
    [(lambda x: x.unbind(1)[1], lambda x: x[:, 1]), (lambda x: x.chunk(2, -1), lambda x: np.split(x, 2, -1))],
    (ValueError, "do not add up", lambda: ones(3).split([4, -1])),
    shapes=((2, 3, 2), (0, 3, 2)),
)
record(
    "cat",
    [Case(lambda a, b: mg.stack([a, b] * 3, -1), lambda a, b: np.stack([a, b] * 3, -1), X(2), X(2))],
    [
        (ValueError, "shapes must match", lambda: mg.cat([ones(2, 2), ones(2, 3)])),
        (ValueError, "empty", lambda: mg.cat([])),
    ],
    EVERY,
    reference=lambda *xs, dim: np.concatenate(xs, dim),
    call=lambda *xs, dim: mg.cat(xs, dim),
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
    [Sample((3, 2), IDS - 3), Sample((3, 2), NO_IDS)],
    [(IndexError, "out of range", lambda: ones(3)[ids(3)]), (IndexError, "integers", lambda: ones(3)[ones(1)])],
    EVERY,
    reference=operator.getitem,
    call=operator.getitem,
)
record(
    "pick",
    [Case(lambda x, at: x[:, at], lambda x, at: x[:, at], X(n, 3, 2), np.array(-2)) for n in (2, 0)],
    [(IndexError, "out of range", lambda: ones(3)[mg.tensor(3)])],
    EVERY,
    reference=operator.getitem,
)
record(
    "add_rows",
    [Case(partial(apply, "add_rows", count=3), added, X(*at.shape, 2), at) for at in (IDS, NO_IDS)],
    [(ValueError, "do not start with", lambda: apply("add_rows", ones(3, 2), ids(0), count=3))],
    (mg.int64, *FLOATS, *COMPLEX),
)
record(
    "index_add",
    [Sample((3, 2), NO_IDS, (0, 2))],
    [(ValueError, "expected rows", lambda: apply("index_add", ones(3, 2), ids(0), ones(2, 2)))],
    reference=lambda table, ids, rows: table + np.einsum("ia,ib->ab", np.eye(3)[ids.ravel()], rows.reshape(-1, 2)),
)
record(
    "put_rows",
    [Sample((3, 2), NO_IDS, (0, 2))],
    [(IndexError, "out of range", lambda: assign(ones(3), ids(-4), 0))],
    EVERY,
    reference=written,
)
record(
    "gather",
    [Sample((3, 3), at, dim=1) for at in (IDS, IDS[:0])],
    [
        (IndexError, "out of range", lambda: ones(2).gather(0, ids(-1))),
        (ValueError, "does not fit", lambda: ones(2, 2).gather(0, ids(0))),
    ],
    ORDERED,
    reference=lambda x, at, dim: np.take_along_axis(x[: len(at)], at, dim),
    call=lambda x, at, dim: x.gather(dim, at),
)
record(
    "embedding",
    [Sample(at, (3, 2)) for at in (IDS.astype(np.int32), NO_IDS)],
    [
        (IndexError, "out of range", lambda: F.embedding(ids(-1), ones(3, 2))),
        (TypeError, "integers", lambda: F.embedding(ones(1), ones(3, 2))),
    ],
    reference=lambda at, weight, padding_idx=None: weight[at],
    call=F.embedding,
)

# Products

record(
    "matmul",
    [Sample((2, 3), (3, 2)), Sample((2, 2, 3), (3, 2)), Sample((3,), (3,)), Sample((0, 2), (2,))],
    [
        (ValueError, "cannot multiply", lambda: ones(2, 3) @ ones(2, 3)),
        (TypeError, "dtypes must match", lambda: ones(2, 2) @ ones(2, 2).double()),
    ],
    (*FLOATS, mg.int64),
    reference=np.matmul,
    call=operator.matmul,
)
record(
    "linear",
    [Sample((3,), (2, 3), (2,)), Sample((0, 3), (2, 3), (2,)), Sample((2, 3), (2, 3))],
    [(ValueError, "weight must be", lambda: F.linear(ones(2, 3), ones(3, 2)))],
    reference=lambda x, w, b=0: x @ w.T + b,
    call=F.linear,
)
record(  # it rounds, and so has no finite differences; test_changing_rows.py checks its gradients
    "autocast_linear",
    [Sample((0, 3), (2, 3), (2,))],
    [(TypeError, "expected float32", lambda: apply("autocast_linear", ones(3), ones(2, 3).half(), None))],
    (mg.float32,),
    reference=lambda x, w, b: (x, w, x @ w.T + b),
    result=mg.bfloat16,
    differentiable=False,
    slack=2,
)
for _name, _reference in ("mixed_add", np.add), ("mixed_mul", np.multiply):
    record(  # test_changing_rows.py checks it on operands of two dtypes
        _name,
        [Sample((0, 3), (0, 1))],
        [(ValueError, "broadcast", partial(lambda name: apply(name, ones(2), ones(3).half()), _name))],
        (mg.float32,),
        reference=_reference,
        differentiable=False,
    )
record(
    "scaled_rows_grad",
    [Sample((0, 3), (0, 3), (0, 1))],
    [(ValueError, "a number for each row", lambda: apply("scaled_rows_grad", ones(2, 3), ones(2, 3), ones(3)))],
    (mg.float32,),
    reference=lambda g, x, scale: (g * scale, (g * x).sum(-1, keepdims=True)),
    differentiable=False,
)
record(
    "sum_rows",
    [Sample((0, 2), shape=(2,)), Sample((3, 1, 2), shape=(1, 2))],
    [(ValueError, "expected rows", lambda: apply("sum_rows", ones(2, 3), shape=(2,)))],
    reference=lambda *xs, shape: [x.reshape(-1, *shape).sum(0) for x in xs],
    result=lambda dtype: mg.float64 if dtype is mg.float64 else mg.float32,
)

# Normalisation and loss

for name, reference in (
    ("softmax", lambda x, dim: formulas.softmax(x, dim)),
    ("log_softmax", lambda x, dim: np.log(formulas.softmax(x, dim))),
):
    record(
        name,
        [Sample((2, 0), dim=-1), Sample((0, 2), dim=1)],
        [(TypeError, "floating-point", partial(lambda name: getattr(F, name)(ids(1), 0), name))],
        reference=reference,
        call=getattr(F, name),
    )
NORMS = [((2, 2, 2), (2, 2)), ((0, 3), (3,))]
record(
    "rms_norm",
    [
        Case(lambda x, w: F.rms_norm(x, w.shape, w, 1e-3), partial(formulas.norm, centre=False), X(*a), X(*b))
        for a, b in NORMS
    ],
    [(ValueError, "must end in", lambda: F.rms_norm(ones(2, 3), (2,)))],
    reference=lambda x, w, shape, eps: formulas.norm(x, w, centre=False),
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
    reference=lambda x, w, b, shape, eps: formulas.norm(x, w, b, centre=True),
)


def added_norm(x, w, b, bias=0, residual=0, *, eps=1e-3, alpha=0.5):
    h = x + bias + alpha * residual
    return formulas.norm(h, w, b, centre=True), h


def fused_norm(x, w, b, bias=None, residual=None, *, eps=1e-3, alpha=0.5):
    return F.fused_layer_norm(x, w, b, eps, bias=bias, residual=residual, residual_alpha=alpha)


record(
    "fused_layer_norm",
    [Sample((0, 4), (4,), (4,))],
    [(ValueError, "residual must have shape", lambda: fused_norm(ones(2, 3), ones(3), ones(3), None, ones(3)))],
    slack=2,
    reference=added_norm,
    call=fused_norm,
)


def quantized(w, bits, group_size):
    levels, scale = formulas.levels_and_scales(w.reshape(len(w), -1, group_size) if group_size else w, bits)
    if bits == 8:
        return levels, scale
    low, high = np.hsplit(levels.reshape(w.shape) % 16, 2)
    return low + 16 * high, scale


record(
    "weight_quantize",
    [Case(F.weight_quantize, lambda w: formulas.levels_and_scales(w, 8), X(rows, 6)) for rows in (3, 0)],
    [
        (ValueError, "bits must be 8 or 4", lambda: F.weight_quantize(ones(2, 4), 2)),
        (ValueError, "group_size must divide", lambda: F.weight_quantize(ones(2, 4), 4, 3)),
    ],
    differentiable=False,
    result=mg.int8,
    reference=quantized,
)
BYTES, NIBBLES = np.array([[3, -127, 0, 5], [-1, 2, 64, 9]], np.int8), np.array([[0x7F, 0x92], [0x01, 0xA0]], np.uint8)


def quantized_linear(x, q, scale, bias=None):
    levels = (np.hstack([q % 16, q // 16]).astype(int) + 8) % 16 - 8 if q.dtype == np.uint8 else q
    scale = scale.reshape(len(q), -1)
    return x @ (levels * scale.repeat(x.shape[-1] // scale.shape[1], 1)).T + (0 if bias is None else bias)


record(
    "weight_only_linear",
    [
        Case(F.weight_only_linear, quantized_linear, X(3, 4), BYTES, X(2, low=-0.02, high=0.02)),
        Sample((0, 4), BYTES, (2,)),
    ],
    [
        (TypeError, "from weight_quantize", lambda: F.weight_only_linear(ones(4), ones(2, 4), ones(2))),
        (ValueError, "does not fit 4-bit", lambda: F.weight_only_linear(ones(2), mg.tensor(NIBBLES), ones(2))),
        (ValueError, "scale must be", lambda: F.weight_only_linear(ones(4), mg.tensor(BYTES), ones(2, 3))),
        (ValueError, "have bits 8, not 4", lambda: F.weight_only_linear(ones(4), mg.tensor(BYTES), ones(2), bits=4)),
    ],
    dtypes=FLOATS[:2],
    reference=quantized_linear,
    call=F.weight_only_linear,
)


def attention_up_to(q, k, v, positions, scale):
    scores = np.einsum("bthd,bsd->bths", q, k[:, :, 0]) * scale
    seen = np.arange(k.shape[1]) <= positions[..., None, None]
    return np.einsum("bths,bsd->bthd", formulas.softmax(np.where(seen, scores, -np.inf)), v[:, :, 0])


cached_attention = partial(apply, "cached_attention", scale=0.5)
record(
    "cached_attention",
    [
        Sample((1, at.size, 2, 4), (1, 3, 1, 4), (1, 3, 1, 4), at, scale=0.5)
        for at in (np.array([[1, 5]]), np.zeros((1, 0), np.int64))
    ],
    [(ValueError, "positions", lambda: cached_attention(*[ones(1, 2, 1, 4)] * 3, ids(0, 1)))],
    reference=attention_up_to,
)


def losses(x, target, ignore_index=-100):
    return np.where(target == ignore_index, 0, -np.log(formulas.softmax(x))[np.arange(len(x)), target.clip(0)])


record(
    "cross_entropy",
    [Sample((3, 4), np.array([3, -100, 0])), Sample((0, 4), NO_IDS)],
    [
        (IndexError, "out of range", lambda: F.cross_entropy(ones(1, 3), ids(3))),
        (ValueError, "need targets", lambda: F.cross_entropy(ones(2, 3), ids(0))),
    ],
    reference=losses,
    call=partial(F.cross_entropy, reduction="none"),
)

# Gradients that are ops. The references are finite differences.


def gradient(name, cases, bad):
    """A case is the op's call, the forward formula, the upstream gradient, and the forward's inputs."""
    cases = [
        Case(call, lambda g, *xs, formula=formula: formulas.finite_gradient(formula, xs, 0, g), *inputs)
        for call, formula, *inputs in cases
    ]
    record(name, cases, [(ValueError, "g must", bad)], slack=4, floor=1e-8)


for name, formula, attrs in (
    ("silu", formulas.silu, [{}]),
    ("gelu", formulas.gelu, [{"approximate": "none"}, {"approximate": "tanh"}]),
):
    gradient(
        f"{name}_grad",
        [
            (partial(apply, f"{name}_grad", **each), partial(formula, **each), X(n, 3), X(n, 3))
            for each in attrs
            for n in (2, 0)
        ],
        partial(lambda name, attrs: apply(name, ones(2), ones(3), **attrs), f"{name}_grad", attrs[0]),
    )


def norm_grad(g, x, weight, centre=False):
    return apply("norm_grad", g, x, weight, centre=centre, needs=(True, False), shape=weight.shape, eps=1e-3)[0]


def linear_grads(g, x, weight):
    return g @ weight, np.einsum("abo,abi->oi", g, x), g.sum((0, 1))


def linear_grad(g, x, weight):
    return apply("linear_grad", g, x, weight, wanted=(g.dtype,) * 3)


record(
    "linear_grad",
    [Case(linear_grad, linear_grads, X(n, 2, 4), X(n, 2, 3), X(4, 3)) for n in (2, 0)],
    [(ValueError, "is not the gradient", lambda: linear_grad(ones(1, 4), ones(2, 3), ones(4, 3)))],
)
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
    [(loss_grad, case.reference, X(len(case.inputs[1])), *case.inputs) for case in RECORDS["cross_entropy"].cases[1:]],
    lambda: loss_grad(ones(2), ones(1, 3), ids(0)),
)

# Updates

record(
    "total_norm",
    [Sample((), (0,), order=2.0), Sample(*[(2,)] * 5, order=3.0), Sample((2, 2), (3,), order=math.inf)],
    [(TypeError, "floating-point", lambda: apply("total_norm", ids(1), order=2.0))],
    result=lambda dtype: mg.promote_types(dtype, mg.float32),
    reference=lambda *xs, order: np.linalg.norm(np.concatenate([x.ravel() for x in xs]), order),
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
        for n, other in ((3, True), (0, False))
    ],
    [(ValueError, "must be 0-d", lambda: apply("adam", *[ones(2)] * 6, **ADAM, decoupled=True, maximize=False))],
    FLOATS[:2],
    slack=4,
    reference=adam,
)

# Random numbers and attention

record(  # of one rank; test_distributed.py has two
    "all_reduce",
    [Sample(()), Sample((0, 2))],
    [(TypeError, "all_reduce", lambda: reduced(ones(2) > 0)), (ValueError, "op must", lambda: reduced(ones(2), "or"))],
    REAL,
    differentiable=False,
    reference=np.copy,
    call=reduced,
)
record(
    "draw_key",
    [Sample(KEY), Sample(IDS), Sample(NO_IDS)],
    [(TypeError, "int64", lambda: apply("draw_key", ones(())))],
    (mg.int64,),
    differentiable=False,
    reference=formulas.draw_key,
)
record(
    "uniform",
    [Sample(KEY, np.array([[0, 1], [7, 2**40 + 5]])), Sample(KEY, NO_IDS)],
    [(TypeError, "int64", lambda: apply("uniform", ones(()), ids(0)))],
    (mg.float32,),
    differentiable=False,
    reference=formulas.uniform,
)
record(
    "dropout",
    [Sample((0, 4), KEY, p=0.4)],
    [(ValueError, "between 0 and 1", lambda: F.dropout(ones(2), 1.5))],
    reference=lambda x, key, p: x * formulas.kept(key, x.shape, p),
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
    reference=lambda q, k, v, mask, key, causal, scale, dropout: formulas.attention(q, k, v, mask, causal=causal),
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


def rotated(sin, cos, at, *xs, options):
    return [formulas.rope(x, sin, cos, at, pairing=options.pairing) for x in xs]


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
    reference=rotated,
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
    return apply("rope_table_grad", *inputs, options=Options(pairing, width))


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
    [Sample((4,), None, 1), Case(partial(mg.clamp, min=0), np.copy, X(0))],
    [(ValueError, "must not exceed", lambda: ones(2).clip(1, 0)), (ValueError, "NaN", lambda: ones(2).clip(math.nan))],
    REAL,
    reference=lambda x, low, high: np.minimum(x if low is None else np.maximum(x, low), high),
    call=mg.clip,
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
WINDOWS = [(2, -3, -1, slice(1, 4)), (2, 0, 0, slice(0)), (0, 1, 2, slice(1, 3))]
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
    reference=lambda *xs, start, length: np.hstack([x[:, start : start + length] for x in xs]),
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
        Sample((3, 2), k=3, dim=-2, largest=False),
        Sample((3,), k=0, dim=0, largest=True),
        Sample((0, 2), k=1, dim=1, largest=True),
        Case(partial(mg.topk, k=1), lambda x: (x, np.array(0)), X()),
    ],
    [(ValueError, "k must be", lambda: ones(2).topk(3)), (ValueError, "k must be", lambda: ones(2).topk(-1))],
    REAL,
    reference=lambda x, k, dim, largest: formulas.topk(x, k, dim, largest),
    call=mg.topk,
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
