"""Lesson 2: broadcasting, and the gradients of tensors.

    python examples/lessons/2_broadcasting.py [FOLDER]

A gradient has the shape of its value. Broadcasting uses each element of a value many times, and lesson 1 showed that
the gradients of several uses add up. So the backward of a broadcast is a sum, and that of a sum is a broadcast.
"""

import sys
from pathlib import Path

import minigrad as mg

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)

x = mg.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
w = mg.tensor([[1.0, 0.0, -1.0], [0.0, 1.0, 2.0]], requires_grad=True)
bias = mg.tensor([1.0, -1.0, 0.0], requires_grad=True)  # [3]: the same for each row
scale = mg.tensor([[2.0], [-1.0]], requires_grad=True)  # [2, 1]: the same for each column

product = x @ w
shifted = product + bias
y = shifted * scale
loss = y.sum()
loss.backward()

# The same by hand, from the last op to the first.
d_y = mg.ones(2, 3)  # the sum's one gradient, broadcast
d_shifted = d_y * scale.detach()
by_hand = {
    "scale": (scale, (d_y * shifted).sum(1, keepdim=True)),  # summed along the axis that was broadcast
    "bias": (bias, d_shifted.sum(0)),  # and along the axis that was missing
    "w": (w, x.T @ d_shifted),  # each row of x used all of w; the product sums over them
    "x": (x, d_shifted @ w.T),
}
for name, (value, gradient) in by_hand.items():
    print(f"{name:5} shape {value.shape!s:7} gradient {value.grad.tolist()}")
    assert value.grad.shape == value.shape and value.grad.tolist() == gradient.tolist()

# Finite differences know no rules, and agree.
inputs = [value.detach().double().requires_grad_() for value in (x, w, bias, scale)]
assert mg.gradcheck(lambda x, w, bias, scale: (x @ w + bias) * scale, inputs)

print("\nSaved", mg.viz.graph(loss, view="backward").save(folder / "broadcasting.svg"))
