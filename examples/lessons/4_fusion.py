"""Lesson 4: why fusion wins, counted on the XPU and timed on the CPU.

    python examples/lessons/4_fusion.py [FOLDER]

An elementwise op does one operation for every eight bytes that it moves, so it spends its time waiting for memory.
Run one by one, each op writes a tensor that the next reads back. Fused, those values stay in registers.
A matrix product can take in the ops that follow it, for the same reason.
"""

import sys
import timeit
from pathlib import Path

import minigrad as mg
from minigrad.nn import functional as F

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)
mg.manual_seed(0)


def gate(x: mg.Tensor, y: mg.Tensor) -> mg.Tensor:
    cube = x * x * x
    inner = (x + 0.044715 * cube) * 1.5958
    gelu = x * inner.sigmoid()
    return gelu * y


fused = mg.compile(gate)

# The emulated XPU counts every byte that its cores copy in and out.
x, y = (mg.randn(256, 1024).to("xpu") for _ in range(2))
with mg.profile() as one_by_one:
    expected = gate(x, y)
with mg.profile() as together:
    result = fused(x, y)
assert (result - expected).abs().max().item() < 1e-5
for name, counted in (("one by one", one_by_one), ("fused", together)):
    tensors = counted.bytes_moved / x.meta.nbytes
    print(f"XPU, {name:10}: launches {counted.launches}, {counted.bytes_moved / 1e6:.1f} MB = {tensors:g} tensors")

# Fused, it reads x and y and writes the result, and no program could do less. The report knows so without running.
report = fused.explain(x, y)
assert (report.launches, report.bytes_moved) == (together.launches, together.bytes_moved) == (1, 3 * x.meta.nbytes)
assert (report.eager_launches, report.eager_bytes_moved) == (one_by_one.launches, one_by_one.bytes_moved)

# On a real processor, with tensors too large for its caches:
x, y = (mg.ones(4096, 1024) * number for number in (0.5, 2.0))
fused(x, y)  # compiles it
slow, fast = (min(timeit.repeat(lambda f=f: f(x, y), number=1, repeat=3)) for f in (gate, fused))
print(f"CPU: {slow * 1e3:.0f} ms one by one, {fast * 1e3:.0f} ms fused: {slow / fast:.1f} times as fast\n")
print(fused.explain(x, y).source())


# A matrix product needs whole rows and columns of its operands, so the ops before it must finish first. But it makes
# its result tile by tile, and the ops after it can work on each tile while that is still in fast memory. They are then
# the matmul's epilogue. Here a tile takes the same columns of both halves, and `both` is never stored.
def swiglu(x: mg.Tensor, w: mg.Tensor) -> mg.Tensor:
    both = x @ w
    return gate(*both.chunk(2, dim=-1))


x, w, down = ((mg.randn(*shape) / 4).to("xpu") for shape in ((256, 64), (64, 512), (256, 64)))
product, gated, carried = mg.compile(mg.matmul), mg.compile(lambda both: gate(*both.chunk(2, -1))), mg.compile(swiglu)
with mg.profile() as apart:
    expected = gated(product(x, w))
with mg.profile() as inside:
    result = carried(x, w)
assert (result - expected).abs().max().item() < 1e-5
print(f"\n{carried.explain(x, w).kernels[0]}\n")
# The XPU counts more than the report, because it reads the operands again for each tile.
for name, counted in (("matmul, then a kernel", apart), ("matmul with epilogue", inside)):
    print(f"XPU, {name:21}: launches {counted.launches}, {counted.bytes_moved / 1e6:.2f} MB")
assert (apart.launches, inside.launches) == (2, 1)
assert apart.bytes_moved - inside.bytes_moved == 2 * (x @ w).meta.nbytes  # one write and one read of `both`


def layer(x: mg.Tensor, w: mg.Tensor, down: mg.Tensor) -> mg.Tensor:
    normed = F.rms_norm(x, (64,))
    h = swiglu(normed, w)
    return x + h @ down


picture = mg.viz.graph(layer, x, w, down, view="fusion", values=False)
print("\nSaved", picture.save(folder / "fusion.svg"))
