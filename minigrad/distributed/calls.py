"""What the ranks do together. Each must make the same calls in the same order."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from minigrad.core import dtypes
from minigrad.core.missing import type_name
from minigrad.core.modes import no_grad, pause
from minigrad.core.tensor import Tensor
from minigrad.distributed.group import current, is_initialized
from minigrad.functions import cat, from_numpy, zeros_like
from minigrad.nn.module import Module
from minigrad.ops.collective import reduced
from minigrad.ops.common import wide


class ReduceOp(enum.Enum):
    SUM, AVG, PRODUCT, MIN, MAX = "sum", "avg", "product", "min", "max"


def _tensor(caller: str, x: object) -> Tensor:
    """A handle that writes to `x` past the tape."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller}: expected a tensor, got {type_name(x)}")
    return x.detach()


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace each element by its sum, or other combination, over the ranks. It works in a compiled function."""
    size, x = current("all_reduce").size, _tensor("all_reduce", tensor)
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, got {op!r}")
    if op is ReduceOp.AVG and not x.dtype.is_floating_point:
        raise TypeError(f"all_reduce: an average needs a floating-point tensor, got {x.dtype}")
    x.copy_(reduced(wide(x)) / size if op is ReduceOp.AVG else reduced(x, op.value))


@no_grad
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Call it after `backward`. The gradients travel in one flat buffer, in one all_reduce.

    A parameter that has none on this rank counts as zeros, since other ranks may have used it.
    """
    size = current("average_gradients").size
    if isinstance(parameters, Module):
        raise TypeError("average_gradients: give the model's parameters()")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not all(_tensor("average_gradients", p).dtype.category < dtypes.COMPLEX for p in given):
        raise TypeError("average_gradients: parameters must be real")
    if not (is_initialized() and (wanted := [p for p in dict.fromkeys(given) if p.requires_grad])):
        return
    flat = reduced(cat([wide(zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in wanted]))
    for p, total in zip(wanted, flat.split([p.numel() for p in wanted]), strict=True):
        p.grad = (total.view(p.shape) / size).to(p.dtype)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Give every rank the values that rank `src` has."""
    world, x = current("broadcast"), _tensor("broadcast", tensor)
    pause("broadcast")
    if src not in range(world.size):
        raise ValueError(f"broadcast: src must be a rank from 0 to {world.size - 1}, got {src!r}")
    if world.size > 1:
        x.copy_(from_numpy(world.broadcast(x.numpy(), src)).to(x.device))


def broadcast_parameters(module: Module, src: int = 0) -> None:
    """Give every rank the parameters and buffers that rank `src` has."""
    if not isinstance(module, Module):
        raise TypeError(f"broadcast_parameters: expected a Module, got {type_name(module)}")
    for x in (*module.parameters(), *module.buffers()):
        broadcast(x, src)


def barrier() -> None:
    pause("barrier")
    current("barrier").meet("barrier")
