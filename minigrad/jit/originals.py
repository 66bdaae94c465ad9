"""Composites and backward rules call Tensor's methods, and a user may replace one, as in `Tensor.exp = ...`.

The rest of the jit is imported when it is first needed, and by then a patch would look like the original. So
`import minigrad` imports this file, and with it the lists in `allowed`.
"""

import functools
import sys
from typing import Any

from minigrad.core import Tensor
from minigrad.jit.proof import allowed

_OWN = (*vars(Tensor).values(),)
ORIGINAL_METHODS = {name: x for base in reversed(Tensor.__mro__[:-1]) for name, x in vars(base).items()}


def replaced_methods() -> dict[str, Any]:
    """The user's replacements for methods that an op could call. No op calls `cuda` or `__repr__`, for example."""
    if (*vars(Tensor).values(),) == _OWN:
        return {}
    changed = {name: x for name, x in vars(Tensor).items() if ORIGINAL_METHODS.get(name, x) is not x}
    return {name: x for name, x in changed.items() if name in _named_by_ops()}


@functools.cache
def _named_by_ops() -> frozenset[str]:
    modules = [x for x in [*sys.modules] if x.startswith(("minigrad.ops", "minigrad.core", "minigrad.methods"))]
    names = {name for name in ORIGINAL_METHODS if name.startswith("__")}
    for code in (x for module in modules for x in allowed.code_of(module)):
        if code.co_flags & 1:  # CO_OPTIMIZED: a function, and not the class that defines the method
            names.update(code.co_names)
    return frozenset(names - {"__repr__", "__str__", "__format__", "backward", "item", "tolist", "numpy"})
