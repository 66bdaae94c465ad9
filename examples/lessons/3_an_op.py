"""Lesson 3: writing an op, and checking it.

    python examples/lessons/3_an_op.py [FOLDER]

softplus(x) = log(1 + exp(x)) is harmless on paper. Built from three ops, it overflows. As one op it can use a safe
formula, and its derivative, sigmoid(x), saves one value instead of two.
"""

import sys
from pathlib import Path

import numpy as np

import minigrad as mg

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)
mg.manual_seed(0)
x = mg.tensor([-1.0, 0.0, 100.0], requires_grad=True)


def from_parts(x: mg.Tensor) -> mg.Tensor:
    return (x.exp() + 1).log().sum()


# The result is infinite and a gradient is NaN. Anomaly detection says where that began, and so does the picture.
try:
    with mg.autograd.detect_anomaly():
        from_parts(x).backward()
except mg.autograd.AnomalyError as error:
    print(error)
else:
    raise AssertionError("exp(100) does not fit in float32")
print("Saved", mg.viz.graph(from_parts, x, view="backward").save(folder / "op-overflow.svg"))


# An op is three functions.
def infer_meta(x: mg.Meta) -> mg.Meta:
    """Check the call and describe the result, without data."""
    if not x.dtype.is_floating_point:
        raise TypeError(f"softplus: x must be floating-point, got {x}")
    return x


def forward(xp, x):
    """Array code, for NumPy or CuPy."""
    return xp.logaddexp(0, x)


def wrong_backward(ctx, g):
    return ctx.inputs[0].sigmoid()  # it forgets g, which a test through .sum() would never show


def backward(ctx, g):
    """Tensor code, so it runs on every device and fuses."""
    return g * ctx.inputs[0].sigmoid()


def passes(rule) -> bool:
    op = mg.register_op("softplus", infer_meta=infer_meta, forward=forward, backward=rule, replace=True)
    try:
        notes = mg.opcheck(op, (mg.randn(3, 5),), reference=lambda x: np.log1p(np.exp(x)))
    except mg.OpcheckError as error:
        print(f"\n{error}")
        return False
    print("", *(f"{check}: {note}" for check, note in notes.items()), sep="\n")
    return True


assert not passes(wrong_backward) and passes(backward)

softplus = mg.register_op("softplus", infer_meta=infer_meta, forward=forward, backward=backward, replace=True)
y = softplus(x)
loss = y.sum()
loss.backward()
assert y[2].item() == 100 and x.grad[1:].tolist() == [0.5, 1]
print("\nSaved", mg.viz.graph(loss, view="backward").save(folder / "op-softplus.svg"))
