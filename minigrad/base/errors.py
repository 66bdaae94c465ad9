"""Errors that several layers raise, and the checks that an op's three functions gave what they should."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta

if TYPE_CHECKING:
    from minigrad.core.execute import Call

LESS_MEMORY = "Use a smaller batch or model, drop tensors that are not needed, or try no_grad or checkpoint."


class CompileError(RuntimeError):
    """`mg.compile` cannot do what was asked of it, such as run a function that needs data with `fullgraph=True`."""


class NoGradientError(RuntimeError):
    """The backward pass reached an op without a rule."""


class MetaError(RuntimeError):
    """An op's results are not what its `infer_meta` said."""


def checked_metas(op: str, inferred: Any) -> tuple[Meta, ...]:
    """What an op's `infer_meta` gave, as a tuple."""
    metas = (inferred,) if type(inferred) is Meta else inferred
    if type(metas) not in (tuple, list) or set(map(type, metas)) != {Meta}:
        raise MetaError(f"{op}: infer_meta must give a Meta or a tuple of them, got {inferred!r:.80}")
    if type(metas[0].shape) is not tuple or type(metas[0].device) is str:
        raise MetaError(f"{op}: a Meta needs a tuple and an input's device; x.with_shape(shape) makes one")
    return tuple(metas)


def conformed(call: Call, array: Any, meta: Meta) -> Any:
    """A result as `meta` describes it, or else an error. NumPy gives scalars for 0-d arrays, for example."""
    if call.array_type is None:  # nothing is known about this device's arrays
        return array
    if type(array) is not call.array_type:
        xp = meta.device.xp
        if not isinstance(array, (call.array_type, np.ndarray, np.generic, dtypes.Number) if xp else call.array_type):
            hint = " (Tensor code needs composite=True)" if not call.kernel and hasattr(array, "requires_grad") else ""
            raise broken_promise(call, f"{meta} on {meta.device}", f"a {type(array).__name__}{hint}")
        array = xp.asarray(array) if xp else array
    if meta.dtype in dtypes.FLOATS16 and array.dtype == np.float32 and meta.device.xp:
        array = dtypes.QUIET.copy().run(array.astype, meta.dtype.numpy)
    if array.shape != meta.shape or array.dtype != meta.dtype.numpy:
        raise broken_promise(call, meta, f"{array.dtype}{list(array.shape)}")
    return array


def broken_promise(call: Call, promised: object, got: object) -> MetaError:
    """The error for results that are not what `infer_meta` said."""
    culprit = "forward" if call.kernel is None else f"the kernel {call.kernel.name!r}"
    return MetaError(f"{call.op.name}: infer_meta promised {promised}, but {culprit} gave {got}")


def check_gradient_count(op: str, gradients: Sequence[Any], inputs: Sequence[Meta | None]) -> None:
    """At the end of its results, a backward rule may add Nones, or leave out integer inputs."""
    too_few = any(meta and meta.dtype.category >= dtypes.FLOATING for meta in inputs[len(gradients) :])
    if too_few or any(extra is not None for extra in gradients[len(inputs) :]):
        problem = f"must give a gradient or None for each of its {len(inputs)} inputs, got {len(gradients)}"
        raise RuntimeError(f"{op}: backward {problem}")
