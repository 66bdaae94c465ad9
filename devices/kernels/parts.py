"""When a built-in kernel may take the place of a composite's decomposition.

If the user has given `matmul` a kernel, a Linear must call it. So the kernel of `linear` then declines.
"""

import functools

from minigrad.core import OPS, Device, modes
from minigrad.plugins.kernel import Kernel

BUILT_IN_OPS = dict(OPS)
BUILT_IN_KERNELS: set[Kernel] = set()  # filled in once they are all registered


def can_replace(device: Device, parts: frozenset[str]) -> bool | str:
    """Not if the user has changed one of the ops that the decomposition is made of."""
    return _can_replace(device, parts, modes.kernel_generation, modes.disabled)


@functools.lru_cache(64)
def _can_replace(device: Device, parts: frozenset[str], generation: int, disabled: frozenset[Kernel]) -> bool | str:
    for name in sorted(parts):
        if OPS[name] is not BUILT_IN_OPS[name] or {*device.kernels.get(name, ())} - disabled - BUILT_IN_KERNELS:
            return f"{name} has been given code of its own, which the decomposition may call"
    return True
