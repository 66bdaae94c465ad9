"""`mg.distributed`: data-parallel training. Start a script with `mpiexec -n N`; without that it is one rank."""

from minigrad.base.ranks import RankError
from minigrad.distributed.calls import ReduceOp, all_reduce, average_gradients, barrier, broadcast, broadcast_parameters
from minigrad.distributed.group import (
    destroy_process_group,
    get_backend,
    get_rank,
    get_world_size,
    init_process_group,
    is_available,
    is_initialized,
)

__all__ = [
    "RankError", "ReduceOp", "all_reduce", "average_gradients", "barrier", "broadcast", "broadcast_parameters",
    "destroy_process_group", "get_backend", "get_rank", "get_world_size", "init_process_group", "is_available",
    "is_initialized",
]  # fmt: skip
