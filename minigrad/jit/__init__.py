"""`mg.compile`: deciding, call by call, how to get the plain call's outcome from a few fused kernels.

A call goes one of these ways, and `calls` chooses among them:

- It *re-runs*. The Python runs as always, but `trace` only notes its ops, in `pending`. At the end `run` looks them up
  in the `cache` and launches their `plan`. Where the Python needs data, or `call_trace` finds that an op must run
  `at_once` or have its `indices` checked, it *pauses*: the same happens early.
- It *replays*. An earlier call was followed by `watch`, which listed in `guards` all that its Python could read.
  While none of that changes, `replay` launches the plan and skips the Python.
- It runs op by op, because a plan would not pay yet.

`numbers` turns a number that keeps changing into a tensor. `tapes`, `backward` and `compiled_autograd` give a call a
fused backward pass. `dry_run` and `naming` trace a call without changing anything, for reports and pictures.

Nothing here is public, and none of it is `torch.jit`.
"""

from typing import TYPE_CHECKING

from minigrad.base.missing import missing_in

if not TYPE_CHECKING:
    __getattr__ = missing_in(__name__)
