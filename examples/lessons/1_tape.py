"""Lesson 1: the tape on scalars, and why the order of the walk matters.

    python examples/lessons/1_tape.py [FOLDER]

Each op leaves a note on the tape: what it read, and how its result changes with each input. Backward reads the
notes from last to first. Here the tape is written out by hand and walked in two orders, beside minigrad's own.
"""

import sys
from collections import defaultdict
from pathlib import Path

import minigrad as mg

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)

a = mg.tensor(2.0, requires_grad=True)
b = mg.tensor(-3.0, requires_grad=True)
c = a * b
d = c + a
loss = c * d  # c is used twice, so its gradient is a sum of two parts
loss.backward()

# The same tape by hand, oldest first. result: [(input, d result / d input), ...]
TAPE = {
    "c": [("a", b.item()), ("b", a.item())],
    "d": [("c", 1.0), ("a", 1.0)],
    "loss": [("c", d.item()), ("d", c.item())],
}


def walk(order: list[str]) -> tuple[float, float]:
    """The chain rule: each op hands its gradient, times its own derivative, to its inputs."""
    grad = defaultdict(float, loss=1.0)
    for result in order:
        for source, derivative in TAPE[result]:
            grad[source] += grad[result] * derivative
    return grad["a"], grad["b"]


youngest_first = walk(["loss", "d", "c"])  # c's turn comes after both of its readers'
depth_first = walk(["loss", "c", "d"])  # c hands on its gradient before d has added to it
print("the gradients of a and b")
print("  minigrad:      ", (a.grad.item(), b.grad.item()))
print("  youngest first:", youngest_first)
print("  depth first:   ", depth_first, "(wrong)")

# loss = a²b² + a²b, whose derivatives are 2ab² + 2ab and 2a²b + a².
assert youngest_first == (a.grad.item(), b.grad.item()) == (24, -20) != depth_first

# Walking c again for each reader would be right too, but 40 doublings have 2^40 paths. In order, they take 40 steps.
x = y = mg.tensor(1.0, requires_grad=True)
for _ in range(40):
    y = y + y
y.backward()
assert x.grad.item() == 2**40

picture = mg.viz.graph(loss)
print(f"\n{picture.backward}\n")
print("Saved", picture.save(folder / "tape-forward.svg"), "and", picture.backward.save(folder / "tape-backward.svg"))
print("To step through it, open", picture.backward.save(folder / "tape.html"))
