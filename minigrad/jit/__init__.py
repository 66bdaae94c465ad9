"""`mg.compile`: getting the results and effects of the plain call from a few fused kernels.

A call's Python runs as always, but a trace puts its ops off, and then one *plan* computes them all. That is a *re-run*.
If the Python is proved to do the same again, later calls skip it and only launch the plan. That is a *replay*.

>>> import minigrad as mg
>>> scale = [2]
>>> step = mg.compile(lambda x: (x * scale[0]).sum())
>>> x = mg.ones(3)
>>> [step(x).item() for _ in range(3)], step.explain(x).mode
([6.0, 6.0, 6.0], 'replay')
>>> scale[0] = 5  # a guard sees this, so the Python runs again
>>> step(x).item()
15.0

Read in this order. The first three are all that a re-run needs.

    tracing/    noting a call's ops
    plans/      building and keeping the plans
    run         a re-run: trace, and launch the plan at each pause and at the end
    proof/      watching a call, and guarding all that its Python can read
    recipe      what a replay of that call must do
    replay      checking the guards, and doing it
    calls       choosing how each call goes; with `arguments`, `threads` and `history`

`mg.compile` itself is in nn/compiled.py, and its reports are in explain/. Nothing here is public, or `torch.jit`.
"""

from typing import TYPE_CHECKING

from minigrad.base.missing import missing_in

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
