"""What the ranks do together. Each must make the same calls in the same order."""

import enum
from collections.abc import Iterable
from typing import Any

from minigrad.autograd.grad_mode import no_grad
from minigrad.base import dtypes, type_name
from minigrad.core import Device, Tensor
from minigrad.distributed.group import current, is_initialized, place
from minigrad.ops.collective import reduced
from minigrad.ops.common import wide
from minigrad.ops.functions import as_tensor, cat, from_numpy, full_like, zeros_like
from minigrad.plugins import pause


class ReduceOp(enum.Enum):
    """How `all_reduce` combines the ranks' values."""

    SUM, AVG, PRODUCT, MIN, MAX = "sum", "avg", "product", "min", "max"


def _tensor(caller: str, x: object) -> Tensor:
    """A handle that writes to `x` past the tape."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{caller}: expected a tensor, got {type_name(x)}")
    return x.detach()


def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Replace each element by its sum, or other combination, over the ranks. It works in a compiled function."""
    size, x = place("all_reduce").size, _tensor("all_reduce", tensor)
    if not isinstance(op, ReduceOp):
        raise TypeError(f"all_reduce: op must be a ReduceOp, got {op!r}")
    if op is ReduceOp.AVG and not x.dtype.is_floating_point:
        raise TypeError(f"all_reduce: an average needs a floating-point tensor, got {x.dtype}")
    x.copy_(reduced(wide(x)) / size if op is ReduceOp.AVG else reduced(x, op.value))


@no_grad
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Call it after `backward`. The gradients travel in one flat buffer, in one all_reduce.

    A parameter without a gradient counts as zeros if another rank has one for it. If no rank has, it keeps None.
    """
    size = place("average_gradients").size
    if callable(parameters):
        raise TypeError("average_gradients: give the model's parameters()")
    given = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not all(_tensor("average_gradients", p).dtype.category < dtypes.COMPLEX for p in given):
        raise TypeError("average_gradients: parameters must be real")
    if not (is_initialized() and (wanted := [p for p in dict.fromkeys(given) if p.requires_grad])):
        return
    parts = [wide(zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in wanted]
    used = [p.grad is not None for p in wanted]
    # The buffer ends with a count for each parameter: how many ranks have used it.
    flat = reduced(cat([*parts, as_tensor(used, parts[0].dtype, parts[0].device)]))
    *totals, users = flat.split([*(p.numel() for p in wanted), len(wanted)])
    if size > 1 and not all(used):  # a compiled step pauses to read the counts, so they are read only if they matter
        used = users.tolist()
    for p, total, is_used in zip(wanted, totals, used, strict=True):
        if p.grad is not None:
            p.grad.copy_(total.view(p.shape) / size)
        elif is_used:
            p.grad = (total.view(p.shape) / size).to(p.dtype)


def broadcast(tensor: Tensor, src: int = 0) -> None:
    """Give every rank the values that rank `src` has."""
    world, x = current("broadcast"), _tensor("broadcast", tensor)
    pause("broadcast")
    if src not in range(world.size):
        raise ValueError(f"broadcast: src must be a rank from 0 to {world.size - 1}, got {src!r}")
    if world.size > 1:
        x.copy_(from_numpy(world.broadcast(x.numpy(), src)).to(x.device))


def broadcast_together(tensors: list[Tensor]) -> None:
    """`broadcast` from rank 0, in a way that needs no pause: the other ranks add -0.0, which changes no number."""
    is_source = place("broadcast").rank == 0
    groups: dict[tuple[dtypes.DType, Device], list[Tensor]] = {}
    for x in tensors:
        if x.dtype.is_complex:
            broadcast(x)
        else:
            groups.setdefault((x.dtype, x.device), []).append(x.detach())
    for (dtype, _), group in groups.items():
        flat = cat([x.reshape(-1) for x in group]).to(dtypes.uint8 if dtype is dtypes.bool_ else dtype)
        flat = reduced(flat if is_source else full_like(flat, -0.0 if dtype.is_floating_point else 0))
        for x, part in zip(group, flat.split([x.numel() for x in group]), strict=True):
            x.copy_(part.view(x.shape))


def broadcast_parameters(module: Any, src: int = 0) -> None:
    """Give every rank the parameters and buffers that rank `src` has of a Module."""
    if not hasattr(module, "named_buffers"):
        raise TypeError(f"broadcast_parameters: expected a Module, got {type_name(module)}")
    for x in (*module.parameters(), *module.buffers()):
        broadcast(x, src)


def barrier() -> None:
    """Wait until every rank has come here."""
    pause("barrier")
    current("barrier").meet("barrier")
