"""Every public function, class and method of these modules has a docstring, and shows its real signature."""

import inspect
import operator

import pytest

import minigrad as mg

# fmt: off
MODULES = [
    "accelerator", "amp", "cuda", "cuda.amp", "distributed", "models", "nn", "nn.attention", "nn.functional",
    "nn.init", "nn.parallel", "nn.parameter", "nn.utils", "nn.utils.rnn", "optim", "optim.lr_scheduler", "utils.data",
    "viz", "xpu",
]
# fmt: on
# These are meant to take anything, because a subclass or a wrapped module decides what their arguments are.
TAKE_ANYTHING = {"Module.forward", "Identity", "DistributedDataParallel.forward"}


def callables_of(path):
    """The module's functions and classes, and the methods and properties that the classes have from minigrad."""
    module = operator.attrgetter(path)(mg)
    for x in filter(callable, (getattr(module, name) for name in module.__all__)):
        yield x
        for name in dir(x) if inspect.isclass(x) and not issubclass(x, mg.Tensor) else ():
            member = getattr(x, name)
            function = member.fget if isinstance(member, property) else member
            is_ours = str(getattr(function, "__module__", "")).startswith("minigrad.")
            if is_ours and inspect.isroutine(function) and not name.startswith("_"):
                yield function


@pytest.mark.parametrize("path", MODULES)
def test_docstrings(path):
    """A method that overrides another may inherit its docstring. A class may not, nor use a dataclass's default."""

    def has_one(x):
        text = (x.__doc__ if inspect.isclass(x) else inspect.getdoc(x)) or ""
        return bool(text) and not text.startswith(f"{x.__name__}(")

    assert sorted({x.__qualname__ for x in callables_of(path) if not has_one(x)}) == []


@pytest.mark.parametrize("path", MODULES)
def test_signatures(path):
    def hides_its_arguments(x):
        if inspect.isclass(x) and not inspect.isfunction(x.__init__):
            return False  # such as an exception
        parameters = [p for p in inspect.signature(x).parameters.values() if p.name != "self"]
        return any(p.name in ("args", "kwargs") for p in parameters[:1])

    assert {x.__qualname__ for x in callables_of(path) if hides_its_arguments(x)} <= TAKE_ANYTHING
