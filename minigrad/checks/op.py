"""`mg.opcheck`: run the checks on one call, and cut a failing one down until it is small enough to read."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minigrad.base import pytree
from minigrad.checks.case import MOST_ELEMENTS, Case
from minigrad.checks.compare import Mismatch
from minigrad.checks.steps import Checks
from minigrad.checks.steps import reference as reference_of
from minigrad.core import Device, Switch, Tensor
from minigrad.explain.which_kernel import as_function, watching
from minigrad.plugins import get_device, known_device
from minigrad.plugins.signature import OpFunction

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
    case = case_of(function, (args,) if isinstance(args, Tensor) else args, kwargs)
    given = pytree.flatten((args, kwargs), Tensor)[1]
    chosen = get_device(given[0].device if device is None and given else device)
    if not chosen.holds_data:
        raise ValueError(f"opcheck: the {chosen} device holds no data to check")
    _refuse_a_bad_call(case)
    if reference is not None and isinstance(function, OpFunction):
        reference = function.with_defaults(reference)
    checks, notes = Checks(chosen, reference, tolerance), {}
    for check in CHECKS:
        notes[check] = run_check(name, check, getattr(checks, check), case)
        for larger in filter(_is_computable, case.larger()) if check == "kernel" else ():
            run_check(name, check, functools.partial(checks.kernel, layouts=["contiguous"]), larger)
    return notes


def case_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Case:
    tree, tensors = pytree.flatten((tuple(args), dict(kwargs or {})), Tensor)
    floats = [i for i, x in enumerate(tensors) if x.dtype.is_floating_point]
    arrays = [x.numpy().copy() for x in tensors]
    return Case(function, tree, arrays, [i for i in floats if tensors[i].requires_grad] or floats)


def run_check(name: str, check: str, run: Callable[[Case], str], case: Case) -> str:
    with Switch(autocast=()):
        try:
            return run(case)
        except Exception as error:
            raise _failure(name, check, run, case, error) from (None if isinstance(error, Mismatch) else error)


def _failure(name: str, check: str, run: Callable[[Case], str], case: Case, error: Exception) -> OpcheckError:
    candidates = case.smaller()
    for _ in range(SHRINKING_TRIES):
        if (candidate := next(candidates, None)) and _is_valid(candidate):
            try:
                run(candidate)
            except Exception as other:
                if type(other) is type(error):
                    case, error, candidates = candidate, other, candidate.smaller()
    problem = str(error) if isinstance(error, Mismatch) else f"it raised {type(error).__name__}: {error}"
    message = f"opcheck: {name} fails the {check} check: {problem}\nfor\n{case}".removesuffix("\nfor\n")
    return OpcheckError(message, check, pytree.unflatten(case.tree, case.on(known_device("cpu"))))


def _refuse_a_bad_call(case: Case) -> None:
    """Arguments that `infer_meta` refuses are the caller's fault, and not the op's."""
    with known_device("meta") as meta:
        inputs = case.on(meta)
        with watching() as accepted:
            try:
                case.call(inputs)
            except Exception as error:
                if not accepted and isinstance(error, (TypeError, ValueError, IndexError)):
                    raise


def _is_valid(case: Case) -> bool:
    """Does `infer_meta` accept these sizes?"""
    with contextlib.suppress(Exception), known_device("meta") as meta:
        return sum(y.numel() for y in case.call(case.on(meta))) <= MOST_ELEMENTS
    return False


def _is_computable(case: Case) -> bool:
    with contextlib.suppress(Exception):
        return _is_valid(case) and bool(reference_of(case))
    return False
