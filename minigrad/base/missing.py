"""What a PyTorch program hears when it asks for a name that is not here."""

import sys
from collections.abc import Callable
from typing import NoReturn


def not_supported(name: str) -> str:
    return f"{name} is not supported; docs/pytorch.md lists what minigrad has"


def type_name(x: object) -> str:
    """For an error about something that is not a tensor. Another library's may be called Tensor too."""
    kind = type(x)
    return f"{kind.__module__}.{kind.__name__}" if kind.__name__ in ("Tensor", "Parameter") else kind.__name__


def not_a_tensor(op: str, x: object, advice: str = "mg.tensor() makes one") -> TypeError:
    return TypeError(f"{op}: expected a tensor, got {type_name(x)}; {advice}")


def not_an_input(op: str, x: object, tensor: type) -> TypeError:
    """The same for what reaches an op, where a string or a list of `tensor` points to a mistake in its definition."""
    if isinstance(x, (list, tuple)) and x and isinstance(x[0], tensor):
        return not_a_tensor(op, x, "an op that takes a list names it in register_op(lists=...)")
    return not_a_tensor(op, x, "an op's attributes are keyword-only") if isinstance(x, str) else not_a_tensor(op, x)


def refuse(owner: str, name: str) -> NoReturn:
    """An AttributeError, so that `hasattr` works and Python suggests a close name."""
    if name.startswith("_"):
        raise AttributeError(f"{owner} has no attribute {name!r}")
    raise AttributeError(not_supported(f"{owner}.{name}"))


def missing_in(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Assign it under `if not TYPE_CHECKING`, or type checkers would accept any name."""
    return lambda name: refuse(module, name)


def refuse_in_public_modules() -> None:
    """Give `missing_in` to each public module that has been imported. A public module is one with an `__all__`."""
    for name, module in list(sys.modules.items()):
        if name.startswith("minigrad.") and "__all__" in vars(module):
            vars(module).setdefault("__getattr__", missing_in(name))


class MissingImports:
    """Says the same for `import minigrad.jit` and `from minigrad.nn import Conv2d`.

    Python asks the finders in `sys.meta_path` in turn. This one comes last, and so hears only of what does not exist.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("minigrad.") and not name.rpartition(".")[2].startswith("__"):
            raise ModuleNotFoundError(not_supported(name))  # without `name=`, or `from` would put its own words
