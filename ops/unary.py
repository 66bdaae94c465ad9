"""Functions of one float, such as exp. To add one, write its definition here and its record in the tests.

A definition is all there is to such an op. It gives `x.exp()`, `x.exp_()` and `mg.exp(x)`, on every device.

>>> x = mg.tensor(0.0, requires_grad=True)
>>> x.sigmoid().backward()
>>> x.grad.item()
0.25
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minigrad.core.op import parameters_of
from minigrad.methods.publish import publish, unary_method
from minigrad.ops.define import Context, Sample, Tensor
from minigrad.ops.elementwise import elementwise


def _unary(name: str, doc: str, c: str, rule: Callable[[Tensor, Tensor], Tensor], **traits: Any) -> Callable[..., Any]:
    """Register the op and publish it. `c` is its expression, and `forward` is NumPy's function unless it is given.

    `rule(g, x)` gives the gradient from the input, and `rule(g, y)` from the result. That name decides which is saved.
    """

    @functools.wraps(rule)  # so that a picture shows the formula
    def backward(ctx: Context, g: Tensor) -> Tensor:
        return rule(g, (ctx.outputs or ctx.inputs)[0])

    saves = {"x": "inputs", "y": "outputs"}[[*parameters_of(rule)][1]]
    elementwise(name, traits.pop("forward", None) or getattr(np, name), c, backward, saves=saves, **traits)
    return publish(unary_method(name, doc), in_place=True)


_ERF_GRID = 256
_ERF_TABLE = np.array([math.erf(i / _ERF_GRID) for i in range(6 * _ERF_GRID + 1)])


def _erf(xp: Any, x: Any) -> Any:
    """NumPy has no erf. Start from the tabulated point `a` below |x|, and add its Taylor series in `h`."""
    size = xp.minimum(xp.abs(x), x.dtype.type(6))
    cell = (xp.where(size == size, size, 0) * _ERF_GRID).astype(np.int32)
    a = cell.astype(x.dtype) / _ERF_GRID
    h = size - a
    before, term, series = 0, h, h  # term n is (-1)^n Hermite_n(a) h^(n+1) / n!
    for n in range(1, 7 if x.dtype == np.float64 else 3):
        before, term = term, -2 * h * (a * term + h * before) / n
        series = series + term / (n + 1)
    start = xp.asarray(_ERF_TABLE.astype(x.dtype))[cell]
    return xp.copysign(start + 2 / math.sqrt(math.pi) * xp.exp(-a * a) * series, x)


_rsqrt = lambda xp, x: 1 / xp.sqrt(x)
_sigmoid = lambda xp, x: 1 / (1 + xp.exp(-x))
_erf_rule = lambda g, x: g * (2 / math.sqrt(math.pi)) * (-x * x).exp()

# An op that levels off also gets a sample from far out, where a careless formula overflows.
_level = functools.partial(_unary, samples=[Sample([-200, 200, -math.inf])])
_log = functools.partial(_unary, autocast="float32", positive=True)

exp = _unary("exp", "e to the power x.", "mg_exp{f}({0})", lambda g, y: g * y, autocast="float32")
expm1 = _unary("expm1", "exp(x) - 1, precise near 0.", "expm1{f}({0})", lambda g, y: g * (y + 1), autocast="float32")
log = _log("log", "The natural logarithm.", "mg_log{f}({0})", lambda g, x: g / x)
log1p = _log("log1p", "log(1 + x), precise near 0.", "log1p{f}({0})", lambda g, x: g / (x + 1))
sqrt = _unary("sqrt", "The square root.", "sqrt{f}({0})", lambda g, y: g / (2 * y), positive=True)
rsqrt = _unary("rsqrt", "1 / sqrt(x).", "1 / sqrt{f}({0})", lambda g, y: -0.5 * g * y**3, forward=_rsqrt, positive=True)
sin = _unary("sin", "The sine of an angle in radians.", "sin{f}({0})", lambda g, x: g * x.cos())
cos = _unary("cos", "The cosine of an angle in radians.", "cos{f}({0})", lambda g, x: -g * x.sin())
atan = _unary("atan", "The arctangent.", "atan{f}({0})", lambda g, x: g / (1 + x * x), forward=np.arctan)
tanh = _level("tanh", "The hyperbolic tangent.", "mg_tanh{f}({0})", lambda g, y: g * (1 - y * y))
erf = _level("erf", "The error function.", "mg_erf{f}({0})", _erf_rule, forward=_erf)
sigmoid = _level(
    "sigmoid", "1 / (1 + exp(-x)).", "mg_invert{f}(1 + mg_exp{f}(-{0}))", lambda g, y: g * y * (1 - y), forward=_sigmoid
)
