"""PyTorch's own samples, for every function and method that minigrad has: values, dtypes, shapes and gradients.

The tests are made from minigrad's names, so a new function gets its samples with no change here.
"""

import contextlib
import functools
import inspect
import operator
import random
import re

import pytest
from opinfo import (
    Absent,
    Sample,
    assert_agree,
    assert_agree_compiled,
    describe,
    flattened,
    is_listed,
    is_tensor,
    mapped,
    pytorch,
    run,
    their_dtypes,
)

import minigrad as mg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# The names that PyTorch has no samples for: settings, questions, tools, and minigrad's own.
UNSAMPLED = re.compile(
    r"(is|get|set|register|are|use|from|as|fused|weight|retain)_.*|.*(seed|_grad_?|_mode|_kernels?|check)|[fi]info"
    r"|autocast|backward|check_device|compile|copy_|cpu|cuda|detach_?|dim|element_size|fill_|load|ndimension|nelement|new"
    r"|new_tensor|numel|numpy|partial_concat|pin_memory|promote_types|rand|randperm|rope|save|size|strict|stride|tensor"
    r"|tolist|type|type_as"
)
OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "matmul")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
}
SAMPLED_AS = {f"__{form}{name}__": op for name, op in OPERATORS.items() for form in ("", "r", "i")}
SAMPLED_AS |= {"relu": "nn.functional.relu", "__getitem__": "__getitem__", "__setitem__": "__getitem__"}
RANDOM = re.compile(r"rand.*|normal|uniform|exponential|bernoulli|multinomial|(new_)?empty.*")
SIGNED = re.compile(r"round|sign|ceil|floor|trunc|abs|neg|mul|div|sqrt|reciprocal|sin|tanh|expm1|log1p|where")
LARGEST = 20_000  # elements in a sample


def every_name():
    spaces = {"": mg, "linalg.": mg.linalg, "nn.functional.": mg.nn.functional}
    names = [prefix + name for prefix, space in spaces.items() for name in space.__all__ if name in vars(space)]
    names += [f"Tensor.{name}" for name in dir(mg.Tensor) if name[0] != "_" or name in SAMPLED_AS]
    names = [name for name in names if inspect.isroutine(operator.attrgetter(name)(mg))]
    names += ["Tensor.T", "Tensor.mT", "Tensor.real", "Tensor.imag"]
    return [name for name in names if not UNSAMPLED.fullmatch(name.rpartition(".")[2])]


NAMES = every_name()
# One spelling of each: the function, or else the method. These also take PyTorch's larger set of samples.
MAIN_NAMES = [name for name in NAMES if name.removeprefix("Tensor.").rstrip("_") not in set(NAMES) - {name}]
MAIN_NAMES = [name for name in MAIN_NAMES if "__" not in name or "item" in name]


@functools.cache
def database():
    pytorch()
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def entries_for(name):
    """The places in the database of its OpInfos."""
    short = name.removeprefix("Tensor.")
    short = SAMPLED_AS.get(short) or SAMPLED_AS.get(short.removesuffix("_"), short)
    wanted = {short, short.removesuffix("_")}
    return [i for i, info in enumerate(database()) if wanted & {info.name, *(alias.name for alias in info.aliases)}]


def call_of(name, info):
    """`call(library, *args, **kwargs)`, for a sample's arguments."""
    short = name.rpartition(".")[2]
    writes = re.fullmatch(r".*[^_]_|__i(?!nvert).*", short)
    swapped = short in ("einsum", "embedding") or name == "where" or info.variant_test_name == "number_mean"

    def call(library, first, *args, **kwargs):
        function = operator.attrgetter(name)(library)
        if name.startswith("Tensor.") and not isinstance(first, library.Tensor):
            raise TypeError("a method needs a tensor")
        if short in SAMPLED_AS and short != "relu" and kwargs:
            raise TypeError("an operator takes no keywords")
        if not callable(function):
            return getattr(first, short)
        if short == "__setitem__":
            target, picked = first.clone(), first[args[0]]
            target[args[0]] = ~picked if picked.dtype is library.bool else picked * 3
            return target
        if writes:
            target = first.clone()
            assert function(target, *args, **kwargs) is target
            return target
        result = function(args[0], first, *args[1:], **kwargs) if swapped else function(first, *args, **kwargs)
        assert result is not NotImplemented
        return result

    return call


@functools.lru_cache(maxsize=64)
def inputs_of(entry, dtype, thorough):
    info = database()[entry]
    make = (thorough and info.reference_inputs_func) or info.sample_inputs_func
    pytorch().manual_seed(0), random.seed(0)
    differentiates = info.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    try:
        made = [*make(info, "cpu", dtype, differentiates)]
    except ValueError:  # some of the larger sets ask for the gradient of an integer
        made = [*info.sample_inputs_func(info, "cpu", dtype, differentiates), *make(info, "cpu", dtype, False)]
    found = [((x.input, *x.args), x.kwargs) for x in made]
    return [x for x in found if all(y.numel() <= LARGEST for y in flattened(x) if is_tensor(y))]


def samples_of(name, *, thorough=False, shuffled=False, most=None, among=None):
    """Those that PyTorch accepts, in each dtype that both libraries have."""
    pairs = [(entry, dtype) for entry in entries_for(name) for dtype in their_dtypes(database()[entry].dtypes)]
    pairs = [(entry, dtype) for entry, dtype in pairs if among is None or dtype in among]
    inputs = [(database()[entry], *x) for entry, dtype in pairs for x in inputs_of(entry, dtype, thorough)]
    if shuffled:
        random.Random(0).shuffle(inputs)
    for info, args, kwargs in inputs[:most]:
        drops = kwargs.get("dropout_p") or (info.name.endswith("dropout") and kwargs.get("training", True))
        traits = {"random": bool(drops or RANDOM.fullmatch(info.name)), "signed": bool(SIGNED.fullmatch(info.name))}
        sample = Sample(info.name, call_of(name, info), args, kwargs, **traits)
        if sample.expected is not None:
            yield sample


@pytest.mark.parametrize("name", NAMES)
def test_eager(device, name):
    """The emulated XPU is slow, and takes a part of the samples."""
    if device.type == "xpu":
        assert_agree(samples_of(name, shuffled=True, most=40))
    else:
        assert_agree(samples_of(name, thorough=name in MAIN_NAMES))


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_compiled(device, name):
    assert_agree_compiled(samples_of(name, shuffled=True), 4)


def test_a_result_is_row_major_or_lies_as_pytorchs():
    """For inputs that are stored with their last two axes swapped. The order decides whether `reshape` aliases."""

    def swapped(x):
        return x.detach().mT.contiguous().mT if is_tensor(x) and x.ndim > 1 else x

    def strides(x):
        return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]

    wrong, kept = set(), set()
    for name in MAIN_NAMES:
        for sample in samples_of(name, shuffled=True, most=40, among=(pytorch().float32,)):
            if not sample.fault():
                given = {mg: sample.our_arguments(), pytorch(): sample.arguments}
                runs = (run(library, sample.call, mapped(swapped, x), False).results for library, x in given.items())
                with contextlib.suppress(ValueError, RuntimeError):  # `view` and its like refuse such inputs
                    for ours, theirs in zip(*runs, strict=True):
                        if is_tensor(ours) and ours.numel() and not ours.is_contiguous():
                            (kept if strides(ours) == strides(theirs) else wrong).add(name)
    assert not wrong and len(kept) > 80, (sorted(wrong), len(kept))


def test_autocast_is_never_less_precise():
    """The CPU keeps in float32 what PyTorch keeps only on a GPU. PyTorch's CPU widens `pad`, which adds no digit."""
    harmless, count = re.compile(r"is float32\[.*\]\S* for bfloat16|pad: results.0. is bfloat16"), 0

    def under_autocast(call, library, *args, **kwargs):
        with library.autocast("cpu", dtype=library.bfloat16):
            return call(library, *args, **kwargs)

    for name in MAIN_NAMES:
        for plain in samples_of(name, shuffled=True, most=10, among=(pytorch().float32, pytorch().bfloat16)):
            call = functools.partial(under_autocast, plain.call)
            sample = Sample(plain.name, call, *plain.arguments, random=plain.random, backward=False)
            fault = sample.expected and sample.fault()
            assert not fault or harmless.search(fault) or is_listed(fault)
            count += fault is None and sample.expected is not None
    assert count > 1000


# Where PyTorch refuses and minigrad does the obvious thing. No script that runs in PyTorch can meet these.
ACCEPTED = re.compile(r"(logical_\w+|maximum|minimum): .*\]', 2\)|masked_fill: .*complex|narrow: .*bool|roll: .*32\[\]")


@pytest.mark.devices("cpu", "cuda")
def test_what_pytorch_refuses_is_refused(device):
    refused, accepted = 0, []
    for name in MAIN_NAMES:
        for info in (database()[entry] for entry in entries_for(name)):
            for error in info.error_inputs_func(info, "cpu") if info.error_inputs_func else ():
                given = error.sample_input
                sample = Sample(name, call_of(name, info), (given.input, *given.args), given.kwargs)
                if sample.expected is not None or "out" in given.kwargs:
                    continue
                try:
                    sample.ours(sample.our_arguments())
                    device.synchronize()
                except Absent:
                    continue
                except (TypeError, ValueError, IndexError, NotImplementedError):
                    refused += 1
                else:
                    accepted.append(f"{name}: {error.error_regex} | {mapped(describe, sample.arguments)}")
    assert not (unlisted := [line for line in accepted if not ACCEPTED.search(line)]), "\n".join(unlisted)
    assert refused > 150
