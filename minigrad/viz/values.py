"""The numbers in a picture. A traced graph is a pure function, so running it here changes no tensor."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from minigrad.autograd.anomaly import anomaly, array_of, non_finite, writes_infinity
from minigrad.compiler import Var
from minigrad.core import Value
from minigrad.jit.tracing.pending import between_ops, evaluate
from minigrad.plugins import Profiler
from minigrad.viz.model import Anomaly, OpCall, Recording, Summary, Wire

FEW_ELEMENTS = 6  # are written out


def number(x: Any) -> str:
    if isinstance(x, (float, np.floating)):
        return "NaN" if x != x else f"{x + 0.0:.4g}"
    return f"{x:.3g}" if isinstance(x, (complex, np.complexfloating)) else str(x)


def _nested(x: Any) -> str:
    return f"[{', '.join(map(_nested, x))}]" if isinstance(x, list) else number(x)


def summarize(value: Value) -> Summary:
    xp, array = array_of(value)
    if 0 < value.meta.numel <= FEW_ELEMENTS:
        text, norm = _nested(array.tolist()), math.hypot(*map(abs, array.ravel().tolist()))
    else:
        with np.errstate(all="ignore"):
            sizes = abs(array.astype(np.result_type(array.dtype, np.float64)))
            largest = float(sizes.max()) if sizes.size else 0.0  # dividing by it keeps the squares in range
            in_range = 0 < largest < math.inf
            text, norm = "", largest * float(xp.sqrt(xp.square(sizes / largest).sum())) if in_range else largest
    return Summary(text, norm, () if math.isfinite(norm) else non_finite(value))


def fill_in(recording: Recording, known: dict[Var, Value]) -> bool:
    """Summarize each value and gradient, and find the first that is not finite. Could all be computed?"""
    wanted = {wire.var for wire in recording.wires if wire.role != "hidden"}
    wanted.update(var for step in recording.steps for sent in step.sent for var in (sent.gradient, sent.total))
    with between_ops({Profiler: None}):
        for var, value in evaluate(recording.nodes, known, wanted):
            if var in wanted and value.meta.device.holds_data:
                recording.summaries[var] = summarize(value)
    recording.anomaly = next(_anomalies(recording), None)
    return len(recording.summaries) == len(wanted)


def _anomalies(recording: Recording) -> Iterator[Anomaly]:
    """By the rule of `detect_anomaly`. An input that is not known may have been a mask."""

    def kinds(var: Var, unknown: tuple[str, ...] = ()) -> tuple[str, ...]:
        return recording.summaries[var].non_finite if var in recording.summaries else unknown

    written: set[Wire] = set()
    for event in recording.events:
        if isinstance(event, OpCall):
            for wire in event.outputs if event.op and not event.in_rule else ():
                if not (made := kinds(wire.var)):
                    continue
                given = (kinds(x.var, ("-inf",)) if type(x) is Wire else non_finite(x) for x in event.inputs)
                is_written = writes_infinity(event.inputs, event.attrs) or not written.isdisjoint(event.wires)
                if kind := anomaly(made, given, is_written):
                    yield Anomaly(event, kind, False, next((x for x in event.wires if kind in kinds(x.var)), None))
                if is_written:
                    written.add(wire)
        elif event.call is not None:
            yield from (Anomaly(event.call, found[0], True) for sent in event.sent if (found := kinds(sent.total)))
