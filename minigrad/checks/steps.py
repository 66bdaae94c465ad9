"""The checks that `opcheck` makes, in order. Each relies on those before it, so the first to fail names the culprit.

The reference is the op's own `forward`, on the CPU, with every kernel switched off.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from minigrad.checks.case import LAYOUTS, Case, Stored, readable
from minigrad.compiler import pytree
from minigrad.compiler.compiled import Compiled
from minigrad.core import autograd, dtypes
from minigrad.core.device import Device, known_device
from minigrad.core.execute import MetaError, as_tuple
from minigrad.core.kernels import disable_kernels
from minigrad.core.modes import Switch
from minigrad.core.registry import OPS
from minigrad.core.tensor import Tensor, from_data
from minigrad.routes import watching

# By the least precise dtype in the call, as a part of the largest value in the result.
TOLERANCE = {dtypes.bfloat16: 3e-2, dtypes.float16: 4e-3, dtypes.float32: 5e-5, dtypes.complex64: 5e-5}
PROBED_ELEMENTS = 8  # of each input, by finite differences; one more probe moves them all
GRADIENT = "gradient of input tensor"
Arrays = Sequence[np.ndarray]


class Mismatch(Exception):
    pass


@contextlib.contextmanager
def _as_reference() -> Iterator[Device]:
    with known_device("cpu") as cpu, disable_kernels(device=cpu):
        yield cpu


def _arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [x.numpy() for x in tensors]


def _upstream(y: Tensor | np.ndarray, number: int) -> np.ndarray:
    """Uneven and signed, because ones would hide a rule that ignores them. Halves hold these exactly."""
    return (np.random.default_rng(number).integers(-8, 8, y.shape) + 0.5) / 4


def _gradients(case: Case, inputs: list[Tensor], layout: str = "contiguous") -> list[Tensor]:
    inputs = [x.detach().requires_grad_(i in case.varying) for i, x in enumerate(inputs)]
    leaves, (store, view) = [inputs[i] for i in case.varying], LAYOUTS[layout]
    with Switch(grad=True):
        outputs = [(y, n) for n, y in enumerate(case.call(inputs)) if y.requires_grad and y.dtype.is_floating_point]
    seeds = [view(from_data(store(_upstream(y, n)), y.dtype, y.device)) for y, n in outputs]
    found = autograd.grad([y for y, _ in outputs], leaves, seeds, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return [from_data(np.zeros(x.shape), x.dtype, x.device) if g is None else g for g, x in pairs]


class Checks(NamedTuple):
    """Each method raises, or gives a note on what it checked."""

    device: Device
    formula: Callable[..., Any] | None
    tolerance: float | None

    def _compare(self, case: Case, what: str, got: Arrays, wanted: Arrays, sources: tuple[str, str]) -> None:
        if [a.shape for a in got] != [a.shape for a in wanted]:
            shapes = [[list(a.shape) for a in group] for group in (got, wanted)]
            raise Mismatch(f"the {what}s have shapes {shapes[0]} {sources[0]}, but {shapes[1]} {sources[1]}")
        limit = max(TOLERANCE.get(dtypes.from_numpy(a.dtype), 1e-9) for a in (*case.arrays, *got))
        limit = limit if self.tolerance is None else self.tolerance
        for number, (a, b) in enumerate(zip(got, wanted, strict=True)):
            a, b = readable(a), readable(b) if b.dtype.kind == "V" else b
            with np.errstate(all="ignore"):
                scale = np.abs(b[np.isfinite(b)]).max(initial=0) if a.dtype.kind in "fc" else None
                close = a == b if scale is None else np.isclose(a, b, 0, limit * max(float(scale), 0.1), True)
            if not close.all():
                at = np.unravel_index(np.argmin(close), a.shape)
                place = f"{what} {case.varying[number] if what == GRADIENT else number}{[*map(int, at)]}"
                raise Mismatch(f"{place} is {a[at]:.6g} {sources[0]}, but {b[at]:.6g} {sources[1]}")

    def _run(self, case: Case, device: Device, layout: str = "contiguous") -> list[np.ndarray]:
        stored = case.on(device, layout)
        before = _arrays(stored.tensors)
        results = _arrays(case.call(stored.views()))
        for number, (old, new) in enumerate(zip(before, _arrays(stored.tensors), strict=True)):
            if old.tobytes() != new.tobytes():
                raise Mismatch(f"the call wrote to input tensor {number}")
        return results

    def _reference(self, case: Case) -> list[np.ndarray]:
        with _as_reference() as cpu:
            return _arrays(case.call(case.on(cpu).views()))

    def meta(self, case: Case) -> str:
        """Dispatch compares what each op gives with what its `infer_meta` promised."""
        try:
            results = self._reference(case)
        except MetaError as error:
            raise Mismatch(str(error)) from None
        except Exception:  # which is the next check's to report
            return ""
        return ", ".join(f"{a.dtype}{list(a.shape)}" for a in results)

    def forward(self, case: Case) -> str:
        with _as_reference() as cpu:
            first = self._run(case, cpu)
            if not first:
                raise Mismatch("the call gives no tensor")
            self._compare(case, "output", self._run(case, cpu), first, ("at the second call", "at the first"))
            for layout in ("transposed", "sliced", "reversed"):
                sources = f"for {layout} inputs", "for contiguous ones"
                self._compare(case, "output", self._run(case, cpu, layout), first, sources)
        if self.formula is None:
            return "it repeats, leaves its inputs alone and reads any layout; no reference= was given"
        args, kwargs = pytree.rebuild(case.tree, [a.copy() for a in case.in_float64().arrays])
        expected = [*map(np.asarray, as_tuple(self.formula(*args, **kwargs)))]
        self._compare(case, "output", first, expected, ("by forward", "by the reference"))
        return "it equals the reference, in any layout"

    def _precise(self, case: Case) -> Case:
        """In float64, if the op takes that."""
        with contextlib.suppress(TypeError, ValueError, MetaError):
            if all(a.dtype.kind in "biuc" or a.dtype == np.float64 for a in self._reference(case.in_float64())):
                return case.in_float64()
        return case

    def _reference_gradients(self, case: Case) -> list[np.ndarray] | None:
        """None if there are none to check."""
        with _as_reference() as cpu, contextlib.suppress(autograd.NoGradientError):
            if case.varying and any(dtypes.from_numpy(a.dtype) in dtypes.FLOATS for a in self._reference(case)):
                return _arrays(_gradients(case, case.on(cpu).views()))
        return None

    def gradients(self, case: Case) -> str:
        """Of the sum of the outputs times their upstream gradients, along a few directions."""
        case = self._precise(case)
        if (found := self._reference_gradients(case)) is None:
            return "skipped: no floating-point input has a gradient"
        precise = all(case.arrays[i].dtype == np.float64 for i in case.varying)
        step, limit, random = *((1e-6, 1e-5) if precise else (2**-6, 5e-2)), np.random.default_rng(0)

        def moved(i: int, offset: np.ndarray) -> list[np.ndarray]:
            point = np.asarray(case.arrays[i] + offset).astype(case.arrays[i].dtype)
            return self._reference(case.with_arrays([*case.arrays[:i], point, *case.arrays[i + 1 :]]))

        for i, gradient in zip(case.varying, found, strict=True):
            gradient, directions = gradient.astype(np.float64), {}
            for flat in np.sort(random.permutation(gradient.size)[:PROBED_ELEMENTS]):
                at = [*map(int, np.unravel_index(flat, gradient.shape))]
                directions[f"{at}"] = (np.arange(gradient.size) == flat).reshape(gradient.shape) * 1.0
            directions[", along a random direction,"] = random.choice([-1.0, 1.0], gradient.shape)
            for where, direction in directions.items():
                ends = enumerate(zip(moved(i, step * direction), moved(i, -step * direction), strict=True))
                with np.errstate(all="ignore"):
                    slopes = [
                        np.where(up == down, 0, up.astype(float) - down.astype(float)) * _upstream(up, n) / (2 * step)
                        for n, (up, down) in ends
                        if dtypes.from_numpy(up.dtype) in dtypes.FLOATS
                    ]
                    numeric = sum(x.sum() for x in slopes)
                    analytic = gradient[direction != 0] @ direction[direction != 0]
                    size = max(1.0, float(np.sqrt(sum(np.square(x).sum() for x in slopes))))
                if np.isfinite(numeric) and not abs(analytic - numeric) <= limit * size:
                    raise Mismatch(
                        f"the gradient of input tensor {i}{where} is {analytic:.6g} by backward, "
                        f"but {numeric:.6g} by finite differences"
                    )
        return f"they equal finite differences in {'float64' if precise else 'the given dtype'}"

    def kernel(self, case: Case) -> str:
        """The device's way against the reference, forward and backward."""
        expected, slopes = self._reference(case), self._reference_gradients(self._precise(case))
        repeated = self._reference(case.repeating())
        with self.device, watching() as seen:
            for layout in LAYOUTS:
                sources = f"on {self.device} for {layout} inputs", "by the reference"
                results = self._run(case, self.device, layout)
                self._compare(case, "output", results, repeated if layout == "broadcast" else expected, sources)
                if slopes is not None and layout != "broadcast":
                    found = _arrays(_gradients(case, case.on(self.device, layout).views(), layout))
                    self._compare(case, GRADIENT, found, slopes, sources)
        ways = [
            f"{choice.op} by {repr(choice.kernel.name) if choice.kernel else choice.route}"
            + "".join(f" ({kernel.name!r} declined: {why})" for kernel, why in choice.declined * (not choice.kernel))
            for choice, inside in seen
            if not inside and choice.route != "copy" and OPS[choice.op].kind != "view"
        ]
        return "; ".join(dict.fromkeys(ways)) or "only views"

    def compiled(self, case: Case) -> str:
        differentiable = self._reference_gradients(case) is not None

        def everything(layouts: list[Stored]) -> list[list[Tensor]]:
            results = [[y.detach() for y in case.call(stored.views())] for stored in layouts]
            return [*results, _gradients(case, layouts[0].views())] if differentiable else results

        with self.device:
            layouts = [case.on(self.device, layout) for layout in ("contiguous", "transposed")]
            eager, step = everything(layouts), Compiled(lambda: everything(layouts), check=False)
            for _ in range(2):  # the second call replays
                for what, got, wanted in zip(("output", "output", GRADIENT), step(), eager, strict=False):
                    self._compare(case, what, _arrays(got), _arrays(wanted), ("compiled", "eager"))
        return "it equals eager mode" if step.compilations else f"skipped: {self.device} runs compiled steps eagerly"
