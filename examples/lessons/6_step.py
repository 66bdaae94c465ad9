"""Lesson 6: a whole training step of a transformer.

    python examples/lessons/6_step.py [FOLDER]

Forward, backward, clipping and the optimizer are all just ops, so they compile as one program. What is left after
fusion is mostly matrix products and attention. The ops between them run inside the products, as epilogues.
"""

import sys
from pathlib import Path

import minigrad as mg
from minigrad.models import Transformer, TransformerConfig
from minigrad.nn import functional as F

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)
mg.manual_seed(0)

model = Transformer(TransformerConfig(vocabulary=65, layers=4, width=64, heads=4, hidden=192, context=32))
optimizer = mg.optim.AdamW(model.parameters(), lr=0.003)


@mg.compile
def step(ids: mg.Tensor, targets: mg.Tensor) -> mg.Tensor:
    logits = model(ids)
    loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
    loss.backward()
    mg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


ids = mg.randint(65, (8, 32))
targets = (ids + 1) % 65  # something to learn: the next number

# Before any step has run. Drawing changes no weight.
picture = mg.viz.graph(step, ids, targets)
picture.backward.save(folder / "step-backward.svg")
picture.fusion.save(folder / "step-fusion.svg")
print("To explore the step, open", picture.save(folder / "step.html"))

report = step.explain(ids, targets)
print("\n" + str(report).split("\n\n")[0])
print(f"\nThe kernel that moves most:\n{max(report.kernels, key=lambda kernel: kernel.bytes_moved)}\n")

losses = [step(ids, targets).item() for _ in range(30)]
print(f"The loss falls from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps.\n")
assert losses[-1] < losses[0] / 2

# The report predicts; a profile measures. Left of the roof's corner, a kernel gains only by moving fewer bytes.
with mg.profile() as p:
    step(ids, targets)
assert (p.launches, p.bytes_moved, p.flops) == (report.launches, report.bytes_moved, report.flops)
p.export_chrome_trace(folder / "step-trace.json")
plot = mg.viz.roofline(p)
print("\n".join(str(plot).splitlines()[:8]))
print("\nSaved step-backward.svg, step-fusion.svg, step-trace.json and", plot.save(folder / "step-roofline.svg"))
