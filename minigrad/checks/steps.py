"""The checks that `opcheck` makes, in order. Each relies on those before it, so the first to fail names the culprit.

The reference is the op's own `forward`, on the CPU, with every kernel switched off.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.autograd.gradients import grad
from minigrad.base import MetaError, pytree
from minigrad.base.errors import NoGradientError
from minigrad.checks.case import LAYOUTS, Case, is_float, readable
from minigrad.checks.compare import Arrays, Compute, Mismatch, check_gradient, first_difference, upstream
from minigrad.core import OPS, Device, Switch, Tensor, as_tuple, intercepting
from minigrad.explain.which_kernel import watching
from minigrad.memory.copying import from_data
from minigrad.nn.compiled_function import Compiled
from minigrad.plugins import Watcher, known_device
from minigrad.plugins.kernels import disable_kernels


class NotRepeatable(Mismatch):
    pass


@contextlib.contextmanager
def _as_reference() -> Iterator[Device]:
    with known_device("cpu") as cpu, disable_kernels(device=cpu), intercepting({Watcher: None}):
        yield cpu


def _arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [x.numpy().copy() for x in tensors]


def _gradients(case: Case, inputs: list[Tensor], layout: str = "contiguous") -> list[Tensor]:
    inputs = [x.detach().requires_grad_(i in case.varying) for i, x in enumerate(inputs)]
    leaves, (store, view) = [inputs[i] for i in case.varying], LAYOUTS[layout]
    with Switch(grad=True):
        outputs = [(y, n) for n, y in enumerate(case.call(inputs)) if y.requires_grad and y.dtype.is_floating_point]
    seeds = [view(from_data(store(upstream(y.shape, n)), y.dtype, y.device)) for y, n in outputs]
    found = grad([y for y, _ in outputs], leaves, seeds, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return [from_data(np.zeros(x.shape), x.dtype, x.device) if g is None else g for g, x in pairs]


def _run(case: Case, device: Device, layout: str = "contiguous") -> list[np.ndarray]:
    stored = case.on(device, layout)
    before = _arrays(stored)
    results = _arrays(case.call(case.views(stored, layout)))
    for number, (old, new) in enumerate(zip(before, _arrays(stored), strict=True)):
        if old.tobytes() != new.tobytes():
            raise Mismatch(f"the call wrote to input tensor {number}")
    return results


def reference(case: Case) -> list[np.ndarray]:
    with _as_reference() as cpu:
        return _arrays(case.call(case.on(cpu)))


def _reference_gradients(case: Case) -> list[np.ndarray]:
    with _as_reference() as cpu:
        return _arrays(_gradients(case, case.on(cpu)))


def _gradients_or_why_not(case: Case) -> list[np.ndarray] | str:
    if not (case.varying and any(map(is_float, reference(case)))):
        return "it has no floating-point inputs and outputs"
    try:
        return _reference_gradients(case)
    except NoGradientError:
        return "the op has no backward"


def _precise(case: Case) -> Case:
    """In the widest floats that the op takes."""
    for dtype in (np.float64, np.float32):
        with contextlib.suppress(TypeError, ValueError, MetaError):
            if all(a.dtype == dtype for a in reference(case.widened(dtype)) if is_float(a)):
                return case.widened(dtype)
    return case


class Checks(NamedTuple):
    """Each public method raises, or gives a note on what it checked."""

    device: Device
    formula: Callable[..., Any] | None
    tolerance: float | None

    def _compare(
        self, case: Case, got: Arrays, wanted: Arrays, sources: tuple[str, str], compute: Compute | None = reference
    ) -> None:
        if [a.shape for a in got] != [a.shape for a in wanted]:
            shapes = [[list(a.shape) for a in group] for group in (got, wanted)]
            raise Mismatch(f"the results have shapes {shapes[0]} {sources[0]}, but {shapes[1]} {sources[1]}")
        if found := first_difference(case, got, wanted, self.tolerance, compute):
            (number, at), of_gradients = found, compute is _reference_gradients
            what = f"the gradient of input tensor {case.varying[number]}" if of_gradients else f"output {number}"
            a, b = readable(got[number])[at], readable(wanted[number])[at]
            kind = NotRepeatable if compute is None else Mismatch
            raise kind(f"{what}{list(at)} is {a:.6g} {sources[0]}, but {b:.6g} {sources[1]}")

    def meta(self, case: Case) -> str:
        """Dispatch compares what each op gives with what its `infer_meta` promised."""
        try:
            results = reference(case)
        except MetaError as error:
            raise Mismatch(str(error)) from None
        except Exception:  # which is the next check's to report
            return ""
        return ", ".join(f"{a.dtype}{list(a.shape)}" for a in results)

    def forward(self, case: Case) -> str:
        with _as_reference() as cpu:
            if not (first := _run(case, cpu)):
                raise Mismatch("the call gives no tensor")
            self._compare(case, _run(case, cpu), first, ("at the second call", "at the first"), None)
            for layout in ("transposed", "sliced", "reversed"):
                self._compare(case, _run(case, cpu, layout), first, (f"for {layout} inputs", "for contiguous ones"))
        if self.formula is None:
            return "it repeats, leaves its inputs alone and reads any layout; no reference= was given"
        args, kwargs = pytree.unflatten(case.tree, [a.copy() for a in case.widened(np.float64).arrays])
        expected = [*map(np.asarray, as_tuple(self.formula(*args, **kwargs)))]
        self._compare(case, first, expected, ("by forward", "by the reference"))
        return "it equals the reference, in any layout"

    def gradients(self, case: Case) -> str:
        case = _precise(case)
        if isinstance(found := _gradients_or_why_not(case), str):
            return f"skipped: {found}"
        for i, gradient in zip(case.varying, found, strict=True):
            check_gradient(case, i, gradient, reference)
        return f"they equal finite differences in {case.arrays[case.varying[0]].dtype}"

    def kernel(self, case: Case, layouts: Sequence[str] = tuple(LAYOUTS)) -> str:
        """The device's way against the reference, forward and backward."""
        expected, slopes = reference(case), _gradients_or_why_not(case)
        with self.device, watching() as seen:
            for layout in layouts:
                sources = f"on {self.device} for {layout} inputs", "by the reference"
                results = _run(case, self.device, layout)
                if layout == "broadcast":
                    self._compare(case.repeating(), results, reference(case.repeating()), sources)
                    continue
                self._compare(case, results, expected, sources)
                if not isinstance(slopes, str):
                    found = _arrays(_gradients(case, case.views(case.on(self.device, layout), layout), layout))
                    # It may round as the reference does, or better.
                    if first_difference(case, found, slopes, self.tolerance, _reference_gradients):
                        self._compare(case, found, _reference_gradients(_precise(case)), sources, _reference_gradients)
        ways = [
            f"{choice.op} by {repr(choice.kernel.name) if choice.kernel else choice.route}"
            + "".join(f" ({kernel.name!r} declined: {why})" for kernel, why in choice.declined if not choice.kernel)
            for choice, inside in seen
            if not inside and choice.route != "copy" and OPS[choice.op].kind != "view"
        ]
        return "; ".join(dict.fromkeys(ways)) or "only views"

    def compiled(self, case: Case) -> str:
        differentiable = not isinstance(_gradients_or_why_not(case), str)

        def everything() -> list[list[Tensor]]:
            results = [[y.detach() for y in case.call(case.views(stored[layout], layout))] for layout in stored]
            return [*results, _gradients(case, stored["contiguous"])] if differentiable else results

        with self.device:
            stored = {layout: case.on(self.device, layout) for layout in ("contiguous", "transposed")}
            eager, step = everything(), Compiled(everything, check=False)
            computes = reference, reference, _reference_gradients
            for call in ("compiled", "at the second compiled call"):
                for compute, got, wanted in zip(computes, step(), eager, strict=False):
                    self._compare(case, _arrays(got), _arrays(wanted), (call, "eager"), compute)
        return "it equals eager mode" if step.compilations else f"skipped: {self.device} runs compiled steps eagerly"
