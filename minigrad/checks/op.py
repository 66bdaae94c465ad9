"""`mg.opcheck`: run the checks on one call, and cut a failing one down until it is small enough to read."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minigrad.checks.case import Case
from minigrad.checks.steps import Checks, Mismatch
from minigrad.compiler import pytree
from minigrad.core.device import Device, get_device, known_device
from minigrad.core.modes import Switch
from minigrad.core.tensor import Tensor
from minigrad.routes import as_function

CHECKS = ("meta", "forward", "gradients", "kernel", "compiled")
SHRINKING_TRIES = 200


class OpcheckError(AssertionError):
    """`check` names the check that failed. `call` has the `(args, kwargs)` of a small call that fails it."""

    def __init__(self, message: str, check: str = "", call: Any = ((), {})) -> None:
        super().__init__(message)
        self.check, self.call = check, call


def opcheck(
    op: str | Callable[..., Any],
    args: Sequence[Any] | Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: str | Device | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
) -> dict[str, str]:
    """Check `op(*args, **kwargs)` on a device: its meta, forward, gradients, kernels, and compiled form.

    `reference` is an independent formula, called with float64 NumPy arrays. The result says what each check did.
    """
    function = as_function("opcheck", op)
    if not isinstance(args, (Tensor, tuple, list)):
        raise TypeError(f"opcheck: args must be a tuple of the op's arguments, got a {type(args).__name__}")
    name = op if isinstance(op, str) else getattr(op, "__name__", "the function")
    args = (args,) if isinstance(args, Tensor) else args
    return run_checks(name, CHECKS, function, args, device, kwargs, reference, tolerance)


def run_checks(
    name: str,
    which: Sequence[str],
    function: Callable[..., Any],
    args: Sequence[Any],
    device: str | Device | None,
    kwargs: Mapping[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    tolerance: float | None = None,
) -> dict[str, str]:
    tree, tensors = pytree.flatten((tuple(args), dict(kwargs or {})))
    chosen = get_device(tensors[0].device if device is None and tensors else device)
    if not chosen.holds_data:
        raise ValueError(f"opcheck: the {chosen} device holds no data to check")
    floats = [i for i, x in enumerate(tensors) if x.dtype.is_floating_point]
    case = Case(function, tree, [x.numpy() for x in tensors], [i for i in floats if tensors[i].requires_grad] or floats)
    checks, notes = Checks(chosen, reference, tolerance), {}
    with Switch(autocast=()):
        for check in which:
            try:
                notes[check] = getattr(checks, check)(case)
            except Exception as error:
                raise _failure(name, check, checks, case, error) from (None if isinstance(error, Mismatch) else error)
    return notes


def _failure(name: str, check: str, checks: Checks, case: Case, error: Exception) -> OpcheckError:
    tries = itertools.count()

    def smaller_failure() -> tuple[Case, Exception] | None:
        for candidate in itertools.takewhile(lambda _: next(tries) < SHRINKING_TRIES, case.smaller()):
            if _is_valid(candidate):
                try:
                    getattr(checks, check)(candidate)
                except Exception as other:
                    if type(other) is type(error):
                        return candidate, other
        return None

    while found := smaller_failure():
        case, error = found
    problem = str(error) if isinstance(error, Mismatch) else f"it raised {type(error).__name__}: {error}"
    message = f"opcheck: {name} fails the {check} check: {problem}\nfor\n{case}".removesuffix("\nfor\n")
    return OpcheckError(message, check, pytree.rebuild(case.tree, case.on(known_device("cpu")).tensors))


def _is_valid(case: Case) -> bool:
    """Does `infer_meta` accept these sizes?"""
    with contextlib.suppress(Exception), known_device("meta") as meta:
        case.call(case.on(meta).views())
        return True
    return False
