"""Composites and backward rules call Tensor's methods, and a user may replace one, as in `Tensor.exp = ...`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from minigrad.compiler.graph import Node
from minigrad.core.tensor import Tensor
from minigrad.jit import originals
from minigrad.jit.proof.bytecode import code_of
from minigrad.jit.tracing.pending import Closed, Subgraph


def replaced_methods() -> dict[str, Any]:
    """The user's replacements for methods that an op could call. No op calls `cuda` or `__repr__`, for example."""
    if (*vars(Tensor).values(),) == originals.OWN_METHODS:
        return {}
    changed = {name: x for name, x in vars(Tensor).items() if originals.METHODS.get(name, x) is not x}
    return {name: x for name, x in changed.items() if name in _named_by_ops()}


@contextlib.contextmanager
def original_methods(nodes: list[Node]) -> Iterator[None]:
    """Put the original methods back for a block, if these nodes were noted before the user replaced one."""
    replaced = replaced_methods()
    if replaced and not any(type(x) is Subgraph or (type(x) is Closed and x.op.composite) for x in nodes):
        replaced = {}
    try:
        for name in replaced:
            setattr(Tensor, name, originals.METHODS[name])
        yield
    finally:
        for name, method in replaced.items():
            setattr(Tensor, name, method)


@functools.cache
def _named_by_ops() -> frozenset[str]:
    modules = [
        name for name in [*sys.modules] if name.startswith(("minigrad.ops", "minigrad.core", "minigrad.methods"))
    ]
    names = {name for name in originals.METHODS if name.startswith("__")}
    for code in (x for module in modules for x in code_of(module)):
        if code.co_flags & 1:  # CO_OPTIMIZED: a function, and not the class that defines the method
            names.update(code.co_names)
    return frozenset(names - {"__repr__", "__str__", "__format__", "backward", "item", "tolist", "numpy"})
