"""How one definition becomes `x.exp()`, `x.exp_()` and `mg.exp(x)`.

Each of the three is made from the definition, and so has its name, its parameters and its docstring.

>>> x = mg.tensor([4.0, 9.0])
>>> x.sqrt().tolist(), mg.sqrt(x).tolist(), x.sqrt_() is x, x.tolist()
([2.0, 3.0], [2.0, 3.0], True, [2.0, 3.0])
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from minigrad.autograd.nodes import scoped
from minigrad.base import accepts_axis, dtypes, not_a_tensor
from minigrad.core import Tensor, aliasing, apply, modes
from minigrad.memory import layouts
from minigrad.memory.in_place import write

Function = TypeVar("Function", bound=Callable[..., Any])

#: What `minigrad/__init__.py` adds to the `mg` namespace.
FUNCTIONS: dict[str, Callable[..., Any]] = {}


def public(function: Function) -> Function:
    """Put a function in the `mg` namespace."""
    FUNCTIONS[function.__name__] = function
    return function


def extends_tensor(methods: type) -> Any:
    """A class decorator: what the class defines becomes a part of Tensor."""
    for name, method in vars(methods).items():
        if name not in ("__dict__", "__doc__", "__module__", "__weakref__", "__annotations__"):
            setattr(Tensor, name, method)
            if getattr(method, "__qualname__", "") == f"{methods.__name__}.{name}":
                method.__qualname__ = f"Tensor.{name}"  # which Python's errors show
    return methods


def add_method(method: Function, *, in_place: bool = False) -> Function:
    """Make a function a method of Tensor. With `in_place`, add the form that ends in an underscore too."""
    setattr(Tensor, method.__name__, method)
    if in_place:
        setattr(Tensor, f"{method.__name__}_", in_place_form(method))
    return method


def named(method: Any, name: str, doc: str) -> Any:
    """Give a generated method its name and its docstring."""
    method.__name__, method.__qualname__, method.__doc__ = name, f"Tensor.{name}", doc
    return method


def unary_method(op: str, doc: str) -> Any:
    """The method that passes its tensor straight to an op."""

    def method(self: Tensor) -> Tensor:
        return apply(op, self)

    return named(method, op, doc)


def binary_method(op: str, doc: str) -> Any:
    """The same for an op of two operands."""

    def method(self: Tensor, other: Any) -> Tensor:
        return apply(op, self, other)

    return named(method, op, doc)


def in_place_form(method: Callable[..., Tensor]) -> Any:
    """`x.exp_()` from `x.exp()`. It computes a new value and points the tensor at it."""
    name = method.__name__

    @functools.wraps(method)
    def write_back(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = getattr(self, name)(*args, **kwargs)  # by name, because the user may have replaced the method
        if result.meta != self.meta:
            if result.shape != self.shape:
                raise ValueError(f"{name}_: a result of shape {result.shape} does not fit in {self.shape}")
            if result.dtype.category > self.dtype.category:
                raise TypeError(f"{name}_: a {result.dtype} result cannot be written to a {self.dtype} tensor")
            result = result.to(self)
        write(self, result)
        return self

    return named(write_back, f"{name}_", f"`{name}`, in place: it writes the result to this tensor, and returns that.")


def as_function(method: Callable[..., Any], *, number_first: bool = False) -> Callable[..., Any]:
    """`mg.exp(x)` from `x.exp()`. Arithmetic may have a number first, as in `mg.pow(2, x)`."""

    @functools.wraps(method)
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(input, Tensor):
            return method(input, *args, **kwargs)
        number = input.item() if isinstance(input, np.generic) else input
        other = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
        if not (number_first and isinstance(number, dtypes.Number) and other is not None):
            raise not_a_tensor(method.__name__, input)
        dtype = dtypes.result_type(other, number)
        result = method(other.new_tensor(number, dtype=dtypes.widened(dtype)), *args, **kwargs)
        return result.to(dtype) if dtype in dtypes.FLOATS16 else result  # the number is not rounded to a half

    signature = inspect.signature(method)
    first, *rest = signature.parameters.values()
    vars(function)["__signature__"] = signature.replace(parameters=[first.replace(name="input"), *rest])
    function.__qualname__ = method.__name__
    return function


def as_functions(*methods: Any, number_first: bool = False) -> list[Callable[..., Any]]:
    return [as_function(method, number_first=number_first) for method in methods]


def publish(method: Any, *, in_place: bool = False, number_first: bool = False) -> Callable[..., Any]:
    """Add a method to Tensor, and its function to `mg`. It returns that function."""
    return public(as_function(add_method(method, in_place=in_place), number_first=number_first))


def derived(
    *, function: bool = True, method: bool = True, in_place: bool = False, pointwise: bool = False
) -> Callable[[Function], Function]:
    """A decorator for a *derived* function: a few lines of Tensor code, whose first argument is a tensor.

    Being Tensor code, it runs on every device, differentiates and fuses with no further work. Its result never aliases
    an input. The keywords say which forms it has, and whether the result is laid out like the inputs.
    """

    def decorate(formula: Function) -> Function:
        run = scoped(accepts_axis(formula))

        @functools.wraps(formula)
        def call(*args: Any, **kwargs: Any) -> Any:
            if args and not isinstance(args[0], Tensor):
                raise not_a_tensor(formula.__name__, args[0])
            y: Any = run(*args, **kwargs)
            if not isinstance(y, Tensor):
                return y
            y = y.clone() if y.is_leaf and y.requires_grad else aliasing.snapshot(y, modes.grad)
            return layouts.laid_out_like(y, args if pointwise else ())

        if method:
            add_method(call, in_place=in_place)
        return cast(Function, public(call) if function else call)

    return decorate
