"""Running one call in both libraries, on arguments that PyTorch made, and comparing the results and the gradients.

A call is a function `call(library, *args, **kwargs)`. PyTorch runs it on the CPU, and minigrad on the default device.
The two lists below are all that may disagree. docs/pytorch.md has each of their entries.
"""

import copy
import functools
import itertools
import re
from typing import Any, NamedTuple

import numpy as np
from helpers import required

import minigrad as mg
from minigrad.base import dtypes

# Each entry is searched for in a line such as "sort: results[1] holds 0 for 5, from True | (bool[8000],) {}".
DIFFERENCES = {
    "ties go to the lower index": r"(topk|sort): (results.1.|gradients.0.) holds.* \| \((bool|u?int|b?float16)"
    r"|argsort: results.0. holds.* \| \((bool|u?int|b?float16)",
    "a 0-norm has a gradient of zeros, not None": r"norm: gradients.0. is .* for None \| .*(\], 0\b|grad, 0\b|ord: 0)",
    "polar has its true derivative at a radius that is not positive": r"polar: gradients.0. holds .*, from (-|0.0 )",
    "the gradient at a NaN, on which PyTorch's kernels disagree": r"(elu6?|hardtanh): gradients.0. holds .*, from nan ",
    "a float past an integer's range has no defined result": r"(byte|int|long): .* from \(?-?(inf|nan|\S+e\+(19|20))",
    "a GPU's attention kernel differentiates from its rounded result": r"attention: gradients.[01]. holds -?0.0\d+ for "
    r"-?0.0\d+, .* \| \(bfloat16",
    "there is no int16 or complex32": r"is (int32|complex64)\[.*\]\S* for (int16|complex32)",
    "complex arithmetic that overflows is NumPy's": r"(add|sub|mul|square): \S+ holds \(.*(inf|nan).*\) for .*complex",
}
REFUSED = {
    "complex numbers have few ops": r"TypeError: .*complex(64|128)",
    "a dtype or a layout is absent": r"Absent: |TypeError: (complex|view_as_complex): .*float16",
    "arithmetic needs a tensor": r"TypeError: \w+: expected a tensor, got (bool|int|float|complex);",
    "a stored number must fit": r"ValueError: full: -\d+ does not fit in uint8",
    "a fraction is no factor for integers": r"TypeError: \w+: a factor must be a whole number",
    "clip takes no bools": r"TypeError: clip: expected a floating-point or integer tensor, got bool",
    "clip's bounds must be in order": r"ValueError: clip: bounds must not be NaN, and min must not exceed max",
    "linear takes only floats": r"TypeError: linear: x must be floating-point, got u?int",
    "index_* need an axis": r"ValueError: index_\w+: expected a tensor with axes and a vector of indices, got \(\)",
    "gather needs equal ranks": r"ValueError: gather: an index of shape (\(.*\b0\b.*\) does not|.* not fit \(\))",
    "batch_norm needs channels": r"ValueError: batch_norm: input must be \[N, C, ...\], got shape \(0,\)",
    "unique takes no dim": r"TypeError: unique: dim",
    "no norm needs singular values": r"ValueError: norm: .*('nuc'|order -?2 over 2 axes)",
    "scatter only adds": r"ValueError: scatter: reduce must be None or 'add', got 'multiply'",
    "float() and its like take no memory_format": r"TypeError: .* unexpected keyword argument 'memory_format'",
    "Embedding has fewer options": r"NotImplementedError: [Ee]mbedding: (max_norm|scale_grad_by_freq|sparse)",
}
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-4, "complex64": 1e-4, "float64": 1e-7, "complex128": 1e-7}


@functools.cache
def pytorch():
    """Its samples take seconds to import, so no test file asks for them while it is collected."""
    torch = required("torch")
    required("expecttest")
    return torch


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def their_dtypes(supported):
    return [dtype for ours in dtypes.ALL if (dtype := getattr(pytorch(), ours.name)) in supported]


def mapped(function, x):
    if isinstance(x, dict):
        return {key: mapped(function, item) for key, item in x.items()}
    if isinstance(x, (list, tuple)):
        return (list if isinstance(x, list) else tuple)(mapped(function, item) for item in x)
    return function(x)


def flattened(x):
    found = []
    mapped(found.append, x)
    return found


def converted(function, arguments):
    """A tensor that is passed twice stays one tensor."""
    once = {id(x): function(x) for x in flattened(arguments)}
    return mapped(lambda x: once[id(x)], arguments)


def is_tensor(x):
    return isinstance(x, (mg.Tensor, pytorch().Tensor))


def is_module(x):
    return isinstance(x, (mg.nn.Module, pytorch().nn.Module))


def describe(x):
    if is_module(x):
        return type(x).__name__
    return f"{name_of(x.dtype)}{list(x.shape)}{'+grad' if x.requires_grad else ''}" if is_tensor(x) else x


# The arguments, for each run


class Absent(NotImplementedError):
    """The sample holds something that minigrad does not have."""


def to_array(x):
    if isinstance(x, mg.Tensor):
        return x.detach().cpu().numpy().astype(dtypes.widened(x.dtype).numpy)
    return (x.float() if name_of(x.dtype) in ("bfloat16", "float16") else x).numpy(force=True)


def to_ours(x):
    torch = pytorch()
    if isinstance(x, (torch.dtype, torch.memory_format, torch.layout)):
        if not hasattr(mg, name_of(x)):
            raise Absent(f"there is no {x}")
        return getattr(mg, name_of(x))
    if isinstance(x, torch.device) or (isinstance(x, str) and x == "cpu"):
        return mg.get_default_device()
    if isinstance(x, torch.nn.Module):
        return to_our_module(x)
    if not isinstance(x, torch.Tensor):
        return getattr(mg.nn.functional, x.__name__) if callable(x) else x
    if x.layout is not torch.strided:
        raise Absent(f"there is no {x.layout}")
    dtype = to_ours(x.dtype)
    made = mg.tensor(to_array(x), dtype=dtype)
    if not x.is_contiguous():
        made = mg.stack([made, made], -1)[..., 0]
    return made.requires_grad_(x.requires_grad)


def to_our_module(module):
    """`module.arguments` are those of its constructor."""
    args, kwargs = converted(to_ours, module.arguments)
    ours = getattr(mg.nn, type(module).__name__)(*args, **kwargs).train(module.training)
    ours.load_state_dict(mapped(to_ours, module.state_dict()), assign=True)
    return ours


def to_fresh(x):
    return x.detach().requires_grad_(x.requires_grad) if is_tensor(x) else copy.deepcopy(x) if is_module(x) else x


def to_precise(x):
    if isinstance(x, pytorch().dtype):
        return pytorch().float64 if x.is_floating_point else x
    if is_module(x):
        return to_fresh(x).double()
    return to_fresh(x.double() if is_tensor(x) and x.is_floating_point() else x)


# Running and comparing


class Outcome(NamedTuple):
    results: list[Any]
    gradients: list[Any]


def upstream(library, like):
    """Multiples of 1/4, which every dtype holds exactly."""
    array = np.resize([1, -0.5, 2, 0.75, -1.25, 1.5, -1], tuple(like.shape)) * (1 + 0.5j if like.is_complex() else 1)
    return library.tensor(array, dtype=like.dtype, device=like.device)


def run(library, call, arguments, backward):
    args, kwargs = arguments
    results = flattened(call(library, *args, **kwargs))
    given = flattened(mapped(lambda x: sorted(x.named_parameters()) if is_module(x) else x, arguments))
    inputs = [x for x in given if backward and is_tensor(x) and x.requires_grad]
    outputs = [y for y in results if is_tensor(y) and y.requires_grad]
    if not (inputs and outputs):
        return Outcome(results, [None] * len(inputs))
    seeds = [upstream(library, y) for y in outputs]
    return Outcome(results, [*library.autograd.grad(outputs, inputs, seeds, allow_unused=True)])


class Sample:
    """One call, and what PyTorch makes of it. `expected` is None where PyTorch itself refuses.

    Of a `random` call, only the dtypes and shapes count. With `signed`, -0 differs from 0 in the results.
    """

    def __init__(self, name, call, args, kwargs, *, random=False, signed=False, backward=True):
        self.name, self.call, self.arguments = name, call, (tuple(args), kwargs)
        self.random, self.signed = random, signed
        for self.backward in (backward, False):  # some calls have no derivative in PyTorch
            self.expected = self._theirs(to_fresh)
            if self.expected is not None:
                break

    def _theirs(self, convert):
        try:
            return run(pytorch(), self.call, converted(convert, self.arguments), self.backward)
        except Exception:
            return None

    @functools.cached_property
    def precise(self):
        """PyTorch rounds between its steps, where minigrad may not. So its result in float64 is right too."""
        return self._theirs(to_precise) or self.expected

    def our_arguments(self):
        return converted(to_ours, self.arguments)

    def ours(self, arguments):
        return run(mg, self.call, arguments, self.backward)

    def fault(self, outcome=None):
        """A line that says what differs, or None. Without an `outcome`, it runs the call eagerly."""
        try:
            outcome = outcome or self.ours(self.our_arguments())
        except Exception as error:
            found = f"{type(error).__name__}: {error}"
        else:
            found = self._difference("results", outcome) or self._difference("gradients", outcome)
        args, kwargs = mapped(describe, self.arguments)
        return found and f"{self.name}: {found} | " + " ".join(f"{args} {kwargs}".replace("'", "").split())

    def _difference(self, kind, outcome):
        ours, theirs = getattr(outcome, kind), getattr(self.expected, kind)
        if len(ours) != len(theirs):
            return f"{len(ours)} {kind} for {len(theirs)}"
        for i, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            if repr(describe(x)) != repr(describe(y)):
                return f"{kind}[{i}] is {describe(x)} for {describe(y)}"
            if self.random or not is_tensor(x):
                continue
            got, wanted = to_array(x), to_array(y)
            if (wrong := self._apart(kind, got, wanted)).any():
                wrong &= self._apart(kind, got, to_array(getattr(self.precise, kind)[i]))
            if self.signed and kind == "results" and got.dtype.kind == "f":
                wrong |= (got == 0) & (wanted == 0) & (np.signbit(got) != np.signbit(wanted))
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0])
                given = [str(to_array(z)[at]) for z in flattened(self.arguments) if is_tensor(z) and z.shape == y.shape]
                return f"{kind}[{i}] holds {got[at]} for {wanted[at]}, from {' '.join(given)}"
        return None

    def _apart(self, kind, got, wanted):
        if got.dtype.kind in "biu":
            return np.asarray(got != wanted)
        tensors = filter(is_tensor, flattened((self.arguments, self.expected.results)))
        tolerance = max(TOLERANCE.get(name_of(x.dtype), 0) for x in tensors)
        if kind == "results" or tolerance < TOLERANCE["float16"]:
            return np.asarray(~np.isclose(got, wanted, tolerance, tolerance, equal_nan=True))
        # A gradient in 16 bits is a sum of rounded terms, which may cancel or overflow.
        finite = np.abs(wanted) < 6e4
        return np.asarray(
            finite & ~np.isclose(got, wanted, tolerance, tolerance * np.abs(wanted[finite]).max(initial=1))
        )


def is_listed(fault):
    return any(re.search(pattern, fault) for pattern in (*DIFFERENCES.values(), *REFUSED.values()))


def assert_agree(samples):
    """Each sample agrees or is in one of the lists, and the lists cannot excuse them all."""
    faults = [sample.fault() for sample in samples]
    unlisted = [fault for fault in faults if fault and not is_listed(fault)]
    assert not unlisted, f"{len(unlisted)} of {len(faults)} samples disagree:\n" + "\n".join(unlisted[:20])
    assert faults.count(None) > len(faults) / 10


def assert_agree_compiled(samples, count):
    """The first `count` of those that agree eagerly, forward and backward, all in one compiled function."""
    chosen = [*itertools.islice((sample for sample in samples if not sample.fault()), count)]
    assert chosen
    step = mg.compile(lambda given: [sample.ours(arguments) for sample, arguments in zip(chosen, given, strict=True)])
    outcomes = step([sample.our_arguments() for sample in chosen])
    faults = [sample.fault(outcome) for sample, outcome in zip(chosen, outcomes, strict=True)]
    assert not [fault for fault in faults if fault and not is_listed(fault)]
